"""Whether the text that a model reads lacks something that the gold query needs."""

import re
from bisect import bisect_left

from cspbench.data.skills import tables_in
from cspbench.database import Table
from cspbench.fitting import TokenCounter
from cspbench.stream import Example


def lacks_table(row: Example, count: TokenCounter, limit: int) -> bool:
    """`row` is as the method gets it, so already fitted if the run's input is "full"."""
    if row.database.rules == "wikisql":  # It has one table, which the input need not name.
        return False
    schema, start = row.input.removesuffix(row.text), _first_read(row.input, count, limit)
    return any(not _heading(table).search(schema, start) for table in _needed_tables(row))


def _needed_tables(row: Example) -> list[Table]:
    names = tables_in(row.sql)
    return [table for table in row.database.tables if table.name.lower() in names]


def _heading(table: Table) -> re.Pattern[str]:
    return re.compile(rf"(?:^|(?<=; )){re.escape(table.name)}: ", re.IGNORECASE)


def _first_read(text: str, count: TokenCounter, limit: int) -> int:
    """Where the first whole word is, once the backend has kept only the last `limit` tokens."""
    if count(text) <= limit:
        return 0
    starts = [*(word.start() for word in re.finditer(r"\S+", text)), len(text)]
    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: count(text[at:]) <= limit)
    return starts[first]
