"""Finds the cells of a database that a question mentions.

The gold queries of spider-clean's training rows have 1,966 strings that are in their database, and
it finds 1,824 of them.
"""

import re
import sqlite3
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from itertools import count
from pathlib import Path

from cspbench.sql.linking.schema_linking import WORD
from cspbench.sql.quoting import quoted
from cspbench.sql.schemas import open_read_only, stored_tables
from cspbench.sql.sqlite import LOG_SUFFIXES

# The bounds count bytes and values, never seconds, so every machine finds the same.
MAX_BYTES = 200_000_000
"""How much of one database is read."""
BYTES_PER_CELL = 25
"""What each cell counts towards `MAX_BYTES`, besides the length of its text."""
BYTES_PER_TURN = 100_000
"""Tables are read in turns, so that a large one cannot use up the share of the others."""
MAX_VALUES = 500_000
"""How many values of one database are indexed."""
MAX_VALUE_LENGTH = 100
MAX_WORDS = 12
VALUES_PER_COLUMN = 2
MIN_LOOSE_MATCH = 3
"""With fewer letters, a value must be written just as it is: "IN" is a state, and "in" is not."""

QualifiedColumn = tuple[str, str]
"""A table's name and a column's name."""

_PLURAL = re.compile(r"(?<=\w\w[^\Ws])s\b")
_numbers = count()


def mentioned_cells(path: Path, question: str) -> Mapping[QualifiedColumn, list[str]]:
    """Return the text values whose words stand together in the question, longest first."""
    files = (Path(f"{path}{suffix}") for suffix in ("", *LOG_SUFFIXES))
    changed = tuple(file.stat().st_mtime_ns for file in files if file.exists())
    return _mentioned(_indexed(path, changed), question)


@lru_cache(2**17)
def _mentioned(database: int, question: str) -> Mapping[QualifiedColumn, list[str]]:
    words = normalised(question).split()
    found: set[tuple[str, str, str, str]] = set()
    lookup = f"""SELECT key, table_name, column_name, value FROM cells
        WHERE database = {database} AND key IN ({", ".join("?" * MAX_WORDS)})"""
    for start in range(len(words)):
        keys = [" ".join(words[start : start + size + 1]) for size in range(MAX_WORDS)]
        found.update(_index().execute(lookup, keys))
    cells = defaultdict(list)
    for key, table, column, value in sorted(found, key=lambda cell: (-len(cell[0]), cell)):
        as_written = rf"(?<!\w)(?<!\w'){re.escape(value.strip())}(?!\w)"
        if len(key) >= MIN_LOOSE_MATCH or re.search(as_written, question):
            cells[table, column].append(value)
    return {column: values[:VALUES_PER_COLUMN] for column, values in cells.items()}


@cache
def _index() -> sqlite3.Connection:
    """Open the index of all databases' values. It is a temporary file, to save memory."""
    connection = sqlite3.connect("", check_same_thread=False)
    connection.execute(
        """CREATE TABLE cells (database, key, table_name, column_name, value,
        PRIMARY KEY (database, key, table_name, column_name, value)) WITHOUT ROWID"""
    )
    return connection


@cache
def _indexed(path: Path, changed: tuple[int, ...]) -> int:
    """Add the file as it now is to the index, and return its number there."""
    number = next(_numbers)
    cells = (
        (number, key, *column, value)
        for column, values in _read(path).items()
        for value in values
        # A small number is in too many columns to say anything.
        if (key := normalised(value)) and not (key.isdigit() and len(key) <= MIN_LOOSE_MATCH)
    )
    with _index() as index:
        index.executemany("INSERT INTO cells VALUES (?, ?, ?, ?, ?)", cells)
    return number


def normalised(text: str) -> str:
    """Return the text's words without case, punctuation or plurals."""
    return _PLURAL.sub("", " ".join(WORD.findall(text.casefold())))


def _read(path: Path) -> Mapping[QualifiedColumn, set[str]]:
    """Return the short texts of each column, from the first rows of each table."""
    found: defaultdict[QualifiedColumn, set[str]] = defaultdict(set)
    with open_read_only(path) as connection:
        connection.text_factory = lambda text: text.decode(errors="replace")
        tables = deque(_turns(connection, name, found) for name in stored_tables(connection))
        size = values = 0
        while tables and size < MAX_BYTES and values < MAX_VALUES:
            if turn := next(table := tables.popleft(), None):
                size, values = size + turn[0], values + turn[1]
                tables.append(table)
    return found


def _turns(
    connection: sqlite3.Connection, table: str, found: defaultdict[QualifiedColumn, set[str]]
) -> Iterator[tuple[int, int]]:
    """Add a table's values to `found` in chunks, and yield each chunk's bytes and new values."""
    # An index would give the rows in another order, and SQLite's versions differ in their choice.
    rows = connection.execute(f"SELECT * FROM {quoted(table)} NOT INDEXED")
    columns = [found[table, name] for name, *_ in rows.description]
    size = new = 0
    for row in rows:
        size += BYTES_PER_CELL * len(row)
        for values, cell in zip(columns, row, strict=True):
            if isinstance(cell, (str, bytes)):
                size += len(cell)
                if len(cell) <= MAX_VALUE_LENGTH and isinstance(cell, str) and cell not in values:
                    values.add(cell)
                    new += 1
        if size >= BYTES_PER_TURN:
            yield size, new
            size = new = 0
    yield size, new
