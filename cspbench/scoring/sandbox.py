"""Runs untrusted queries: read-only, within limits, and without ever raising for their faults."""

import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from time import thread_time

from cspbench.scoring import limits
from cspbench.scoring.limits import Effort
from cspbench.scoring.sql_text import is_query

Value = int | float | str | bytes | None
Row = tuple[Value, ...]

_STEPS_PER_CHECK = 1_000
_READS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
# The first two load code; the others would make a verdict a matter of luck.
_FORBIDDEN_FUNCTIONS = {"load_extension", "fts3_tokenizer", "random", "randomblob"}
_SQLITE_LIMITS = {
    sqlite3.SQLITE_LIMIT_ATTACHED: 0,
    sqlite3.SQLITE_LIMIT_LENGTH: limits.MAX_VALUE_BYTES,
    sqlite3.SQLITE_LIMIT_EXPR_DEPTH: limits.MAX_EXPRESSION_DEPTH,
    sqlite3.SQLITE_LIMIT_COMPOUND_SELECT: limits.MAX_NESTING,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: limits.MAX_PATTERN_BYTES,
}


@dataclass(frozen=True)
class Result:
    rows: list[Row]
    width: int
    spent: Effort


class Sandbox:
    """Connections to SQLite files, of which the least recently used are closed."""

    def __init__(self) -> None:
        self._connections: dict[Path, sqlite3.Connection] = {}

    def run(
        self, path: Path, sql: str, effort: Effort, max_rows: int = limits.MAX_ROWS
    ) -> Result | None:
        """The query's rows, or None if it is no query, fails, or passes a limit."""
        if len(sql) > limits.MAX_CHARACTERS or not is_query(sql):
            return None
        guard = _Guard(effort)
        try:
            connection = self._connection(path)
            connection.set_authorizer(guard.authorise)
            connection.set_progress_handler(guard.should_stop, _STEPS_PER_CHECK)
            with closing(connection.execute(sql)) as cursor:
                rows = _fetch(cursor, max_rows)
                return None if rows is None else Result(rows, len(cursor.description), guard.spent)
        except sqlite3.Error as error:
            # sqlite3 discards an exception raised in a callback, and only stops the query.
            if _stopped_by_callback(error) and not guard.objected:
                raise KeyboardInterrupt from None
            return None
        except (MemoryError, ValueError):  # SQLite's memory limit; text that is not Unicode
            return None

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def _connection(self, path: Path) -> sqlite3.Connection:
        connection = self._connections.pop(path, None) or _connect(path)
        self._connections[path] = connection
        if len(self._connections) > limits.MAX_OPEN_DATABASES:
            self._connections.pop(next(iter(self._connections))).close()
        return connection


class _Guard:
    """Watches over one query."""

    def __init__(self, allowed: Effort) -> None:
        self._allowed = allowed
        self._started = thread_time()
        self._steps = 0
        self.objected = False

    @property
    def spent(self) -> Effort:
        return Effort(self._steps, thread_time() - self._started)

    def authorise(self, action: int, _table: str | None, name: str | None, *_: str | None) -> int:
        forbidden = action == sqlite3.SQLITE_FUNCTION and name in _FORBIDDEN_FUNCTIONS
        if action in _READS and not forbidden:
            return sqlite3.SQLITE_OK
        self.objected = True
        return sqlite3.SQLITE_DENY

    def should_stop(self) -> bool:
        self._steps += _STEPS_PER_CHECK
        seconds = thread_time() - self._started
        exhausted = self._steps > self._allowed.steps or seconds > self._allowed.seconds
        self.objected |= exhausted
        return exhausted


def _stopped_by_callback(error: sqlite3.Error) -> bool:
    code = getattr(error, "sqlite_errorcode", None)
    refused = code == sqlite3.SQLITE_AUTH or str(error).startswith("not authorized")
    return refused or code == sqlite3.SQLITE_INTERRUPT


def _connect(path: Path) -> sqlite3.Connection:
    # Immutable, SQLite takes no locks and leaves no files behind, but would miss a write-ahead log.
    path = path.resolve()
    immutable = not Path(f"{path}-wal").exists()
    # A cached statement would carry its count of steps over to its next run.
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode=ro&immutable={immutable:d}", uri=True, cached_statements=0
    )
    try:
        connection.execute(f"PRAGMA hard_heap_limit = {limits.MAX_SQLITE_BYTES}")
        # Read the schema now, so that no query is charged for it.
        connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    except sqlite3.Error:
        connection.close()
        raise
    connection.text_factory = partial(str, encoding="utf-8", errors="surrogateescape")
    for category, limit in _SQLITE_LIMITS.items():
        connection.setlimit(category, limit)
    return connection


def _fetch(cursor: sqlite3.Cursor, max_rows: int) -> list[Row] | None:
    rows: list[Row] = []
    size = 0
    # Batches are small enough that one alone cannot be far over the limit.
    batch_rows = max(
        1, limits.MAX_RESULT_BYTES // limits.MAX_VALUE_BYTES // len(cursor.description)
    )
    while batch := list(islice(cursor, min(batch_rows, max_rows + 1))):
        rows += batch
        size += sum(map(sys.getsizeof, chain.from_iterable(batch)))
        if len(rows) > max_rows or size > limits.MAX_RESULT_BYTES:
            return None
    return rows
