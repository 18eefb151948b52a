"""`cspbench score`: judge a file of predictions."""

import json
import sqlite3
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from cspbench.cli.console import out
from cspbench.errors import UserError

if TYPE_CHECKING:
    from cspbench.scoring import GoldStatus, Verdict
    from cspbench.scoring.prediction_files import Pair


def score(
    file: Annotated[
        Path | None, typer.Argument(help="JSON Lines, JSON or CSV with db_id, gold and pred.")
    ] = None,
    gold: Annotated[
        Path | None, typer.Option(help="Spider's gold file: a query, a tab and its db_id a line.")
    ] = None,
    pred: Annotated[Path | None, typer.Option(help="One predicted query a line.")] = None,
    db: Annotated[
        Path | None,
        typer.Option(help="A folder of DB_ID/DB_ID.sqlite. By default, the imported data."),
    ] = None,
    table: Annotated[
        Path | None, typer.Option(help="Spider's tables.json, for schemas and foreign keys.")
    ] = None,
    rows: Annotated[
        Path | None, typer.Option(help="Write each row's verdicts here, as JSON Lines.")
    ] = None,
) -> None:
    """Score predictions by exact match and by execution."""
    from cspbench.scoring.background import score_all
    from cspbench.scoring.prediction_files import Databases, read_official, read_pairs

    if file and not (gold or pred):
        pairs = read_pairs(file, Databases(db, table))
    elif gold and pred and not file:
        pairs = read_official(gold, pred, Databases(db, table))
    else:
        raise UserError("Give either a file of rows, or both --gold and --pred.")
    if rows and rows.exists() and any(map(rows.samefile, filter(None, (file, gold, pred, table)))):
        raise UserError(f"--rows would overwrite the input {rows}. Choose another file.")

    verdicts, statuses = zip(*score_all(pairs), strict=True)
    out.print(_by_hardness(verdicts))
    for note in _coverage(verdicts, Counter(statuses)):
        out.print(note, soft_wrap=True)
    if rows:
        _write_rows(rows, pairs, verdicts)


def _by_hardness(verdicts: Sequence["Verdict"]) -> Table:
    from cspbench.scoring import SCORES
    from cspbench.scoring.hardness import LEVELS

    groups = {level: [each for each in verdicts if each.hardness == level] for level in LEVELS}
    if unparsed := [each for each in verdicts if each.hardness is None]:
        groups["unparsed"] = unparsed
    table = Table("hardness", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("rows", *SCORES):
        table.add_column(heading, justify="right")
    for level, group in (*groups.items(), ("all", verdicts)):
        cells = (_percentage([getattr(each, name) for each in group]) for name in SCORES)
        table.add_row(level, str(len(group)), *cells)
    return table


def _percentage(scores: list[bool | None]) -> str:
    judged = [score for score in scores if score is not None]
    return f"{100 * sum(judged) / len(judged):.1f}" if judged else "-"


def _coverage(verdicts: Sequence["Verdict"], statuses: Counter["GoldStatus"]) -> list[str]:
    """How many rows the percentages stand on, and why not all."""
    total, unparsed = len(verdicts), sum(each.em is None for each in verdicts)
    counts = {
        "Gold is outside Spider's grammar, so no em": unparsed,
        "Database is absent, so no ex": statuses["absent"],
        "Gold does not run, so no ex": statuses["fails"],
        "Gold returns no rows, so ex can be right by chance": statuses["empty"],
    }
    executed = statuses["rows"] + statuses["empty"]
    return [
        f"\nem covers {total - unparsed} of {total} rows, and ex covers {executed}.",
        *(f"{cause}: {count}" for cause, count in counts.items() if count),
        f"Queries ran on SQLite {sqlite3.sqlite_version}.",
    ]


def _write_rows(path: Path, pairs: Sequence["Pair"], verdicts: Sequence["Verdict"]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="\n") as file:
            for (database, gold, prediction), verdict in zip(pairs, verdicts, strict=True):
                row = {"db_id": database.id, "gold": gold, "pred": prediction, **vars(verdict)}
                print(json.dumps(row | {"sqlite": sqlite3.sqlite_version}), file=file)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
