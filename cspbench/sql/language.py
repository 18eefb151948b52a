"""Connects SQL's scorer, schema pruning and repair to the `Language` hook."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from cspbench.errors import UserError
from cspbench.language import Language, TokenCounter, hookimpl
from cspbench.sql import text
from cspbench.sql.alternatives import alternatives
from cspbench.sql.background import BackgroundScorer
from cspbench.sql.linking import inputs
from cspbench.sql.linking.schema_pruning import fitted
from cspbench.sql.linking.truncation import lacks_table
from cspbench.sql.replies import extract_query
from cspbench.sql.schemas import database_digest
from cspbench.sql.scorer import SCORES, VERSION, Scorer
from cspbench.values.stream import Example, InputStyle, Q, Question, Splits


class Sql(Language):
    """SQLite queries on each question's `database`, scored by exact match and by execution."""

    name = "sql"
    scores = SCORES
    score_descriptions = {
        "em": "Spider's exact set match: the answer has gold's clauses. It ignores values.",
        "ex": "Execution accuracy: the answer returns the same rows as gold.",
        "em_paper": "Exact set match, with gold that the papers' code cannot parse counted wrong.",
        "ex_paper": "Spider's original execution check, which the continual papers report.",
    }
    version = VERSION
    instruction = "Write the SQLite query for this schema and question.\n"
    answer_label = "SQL"

    def score(self, example: Example, prediction: str) -> Mapping[str, bool | None]:
        with Scorer() as scorer:
            verdicts = scorer.judge(example, prediction)
        return {name: verdicts[name] for name in SCORES}

    def scorer(self, *, background: bool = False) -> Scorer:
        return BackgroundScorer() if background else Scorer()

    def canonical(self, target: str) -> str:
        return text.canonical(target)

    def alternatives(self, target: str) -> list[str]:
        return alternatives(target)

    def training_target(self, target: str) -> str:
        return text.training_target(target)

    def extract_answer(self, reply: str) -> str:
        return extract_query(reply)

    def with_input(self, row: Q, style: InputStyle) -> Q:
        return inputs.with_input_style(row, style)

    def shortened(self, row: Q, count: TokenCounter, limit: int) -> Q:
        return fitted(row, count, limit)

    def lacks_context(self, example: Example, count: TokenCounter, limit: int) -> bool:
        return lacks_table(example, count, limit)

    def choose_answer(self, question: Question, beams: Sequence[str]) -> str:
        from cspbench.sql.checking import repair, snapping  # rapidfuzz is slow to import.

        runnable = repair.first_runnable(question.database, beams)
        return snapping.snap_values(question.database, question.text, runnable)

    def check_tasks(self, stream: str, tasks: Iterable[Splits]) -> None:
        def parses(row: Example) -> bool:
            return scorer.score(replace(row.database, path=None), row.sql, row.sql).em is not None

        def runs(row: Example) -> bool:
            return scorer.gold_status(row.database, row.sql) in ("rows", "empty")

        with Scorer() as scorer:
            for task in tasks:
                if not any(map(parses, task.test)) and not any(map(runs, task.test)):
                    row = task.test[0]
                    fault = "runs on its database" if row.database.path else "has its database here"
                    raise UserError(
                        f"Nothing in task {task.name} of {stream} can be scored: no gold query "
                        f"{fault} or can be parsed for EM. The first is {row.id}, on "
                        f"{row.database.id}: {row.sql!r}. `cspbench data audit` checks every row."
                    )

    def input_versions(self, style: InputStyle) -> Mapping[str, int]:
        return inputs.VERSIONS[style]

    def file_digests(self, rows: Iterable[Question]) -> dict[str, str]:
        paths = {row.database.key: row.database.path for row in rows}
        return {name: database_digest(path) for name, path in sorted(paths.items()) if path}

    def software(self) -> Mapping[str, str]:
        return {"sqlite": sqlite3.sqlite_version}


@hookimpl
def cspbench_languages() -> list[Language]:
    return [Sql()]
