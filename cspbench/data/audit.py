"""Counts what a reader of a stream's scores should know about its test rows."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from cspbench.catalog import open_read_only
from cspbench.data.skills import tables_in
from cspbench.database import Database
from cspbench.scoring import Scorer, canonical
from cspbench.spelling import quoted
from cspbench.stream import Example, Splits


@dataclass(frozen=True)
class Finding:
    key: str
    label: str
    rows: list[Example]


def audit(tasks: Sequence[Splits]) -> list[Finding]:
    test = [row for task in tasks for row in task.test]
    trained = {task.name: {row.database.id for row in task.train} for task in tasks}
    task_of = {row.id: task.name for task in tasks for row in task.test}
    tasks_using = Counter(database for databases in trained.values() for database in databases)
    seen = {(row.database.id, canonical(row.sql)) for task in tasks for row in task.train}
    is_empty = cache(_is_empty)
    with Scorer() as scorer:
        status = {row.id: scorer.gold_status(row.database, row.sql) for row in test}

    checks: dict[str, tuple[str, Callable[[Example], bool]]] = {
        "test_rows": ("Test rows", lambda row: True),
        "database_in_training": (
            "Their database is in the same task's training rows",
            lambda row: row.database.id in trained[task_of[row.id]],
        ),
        "database_in_other_tasks": (
            "Their database is in another task's training rows",
            lambda row: (
                tasks_using[row.database.id] > (row.database.id in trained[task_of[row.id]])
            ),
        ),
        "sql_in_training": (
            "Their gold SQL is in the training rows (a paraphrase)",
            lambda row: (row.database.id, canonical(row.sql)) in seen,
        ),
        "database_empty": (
            "They are on a database with no rows",
            lambda row: is_empty(row.database),
        ),
        "gold_empty": (
            "Spider gold returns no rows",
            lambda row: status[row.id] == "empty" and row.database.rules == "spider",
        ),
        "wikisql_gold_empty": (
            "WikiSQL gold returns no rows",
            lambda row: status[row.id] == "empty" and row.database.rules == "wikisql",
        ),
        "input_omits_table": ("The input omits a table that gold needs", _input_omits_table),
        "gold_fails": ("Gold does not run (no EX verdict)", lambda row: status[row.id] == "fails"),
        "database_absent": (
            "Their database is not on this machine (no EX verdict)",
            lambda row: status[row.id] == "absent",
        ),
    }
    return [Finding(key, label, [*filter(holds, test)]) for key, (label, holds) in checks.items()]


def _is_empty(database: Database) -> bool:
    if not database.path:
        return False
    listing = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'sqlite_*'"
    with open_read_only(database.path) as connection:
        return not any(
            connection.execute(f"SELECT 1 FROM {quoted(name)} LIMIT 1").fetchone()
            for (name,) in connection.execute(listing).fetchall()
        )


def _input_omits_table(row: Example) -> bool:
    if row.database.rules == "wikisql":  # It has one table, which the input need not name.
        return False
    needed = tables_in(row.sql) & {table.name.lower() for table in row.database.tables}
    return any(not re.search(rf"(^|; ){re.escape(name)}: ", row.input.lower()) for name in needed)
