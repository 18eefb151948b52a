"""Scores a run's stored predictions again, and checks that its numbers follow from them."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from cspbench import scoring
from cspbench.errors import UserError
from cspbench.leaderboard.gold import gold_rows
from cspbench.report.comparison import finished_result
from cspbench.result import Result, Scored, Setup
from cspbench.scoring import Scorer
from cspbench.selection import database_digests
from cspbench.store import RunFolder
from cspbench.stream import Example, Splits
from cspbench.summary import slices, with_step

_DERIVED = ("matrix", "untrained", "scored_rows", "metrics", "routing", "slices")


def verify(folder: RunFolder, scorer: Scorer) -> int:
    """Raises `UserError` if the numbers do not follow. Returns how many test rows' EX had to be
    taken on trust, because their database is absent here or is another copy."""
    result = finished_result(folder)
    try:
        return _verify(folder, result, scorer)
    except UserError as error:
        raise UserError(f"{folder.path} is refused. {error}") from None


def _verify(folder: RunFolder, result: Result, scorer: Scorer) -> int:
    if result.split != "test":
        raise UserError("It was scored on dev rows.")
    if result.versions.get("scoring") != scoring.VERSION:
        raise UserError("Another version of the scorer made it. Verify it with that release.")
    tasks = gold_rows(result, fetch=True)
    if result.test_sizes != [len(task.test) for task in tasks]:
        raise UserError("Its test sizes are not the stream's.")
    here, theirs = database_digests(tasks), result.data.databases
    trusted = {name for name in theirs if here.get(name) != theirs[name]}
    tasks = [_with_only(task, theirs.keys() - trusted) for task in tasks]

    again = Result(**{name: getattr(result, name) for name in Setup.model_fields})
    for step in range(len(tasks)):
        rows = _scored_again(folder.predictions(step), step, tasks, result, trusted, scorer)
        again = with_step(again, rows)
    again.slices = slices(tasks, rows, scorer)
    if trusted:
        again.slices["gold_returns_rows"] = result.slices["gold_returns_rows"]
    for name in _DERIVED:
        claimed, found = (x.model_dump(include={name}) for x in (result, again))
        if _rounded(claimed) != _rounded(found):
            raise UserError(f"Its {name} cannot be had from its predictions.")
    return sum(row.database.id in trusted for task in tasks for row in task.test)


def _with_only(task: Splits, databases: set[str]) -> Splits:
    def kept(row: Example) -> Example:
        absent = replace(row.database, path=None)
        return row if row.database.id in databases else replace(row, database=absent)

    return replace(task, test=tuple(map(kept, task.test)))


def _scored_again(
    stored: Sequence[Scored],
    step: int,
    tasks: Sequence[Splits],
    result: Result,
    trusted: set[str],
    scorer: Scorer,
) -> list[Scored]:
    asked = {
        (number, row.id, untrained): row
        for number, task in enumerate(tasks[: step + 1 + result.looks_ahead])
        for untrained in {False, number > step}
        for row in task.test
    }
    if sorted((row.task, row.id, row.untrained) for row in stored) != sorted(asked):
        raise UserError(f"After step {step + 1} it does not have one prediction for each question.")
    rows = []
    for row in stored:
        gold = asked[row.task, row.id, row.untrained]
        found = asdict(scorer.score(gold.database, gold.sql, row.pred))
        found |= {"db_id": gold.database.id}
        if gold.database.id in trusted:
            del found["ex"], found["ex_paper"]
        for name, value in found.items():
            if getattr(row, name) != value:
                raise UserError(f"After step {step + 1}, {name} of the row {row.id} is {value}.")
        rows.append(row.model_copy(update={"gold": gold.sql}))
    return rows


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return round(value, 6) if isinstance(value, float) else value
