"""The process in which a `Sandbox` runs queries.

It is run as a script and imports only the standard library, so that it starts at once. Its
argument holds the sizes in limits.py.
"""

import marshal
import signal
import sqlite3
import sys
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from time import process_time

STEPS_PER_CHECK = 1_000
GRACE_SECONDS = 0.5
"""Time for SQLite to stop by itself, which saves starting a new process."""

READS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
# The first two load code; the others would make a verdict a matter of luck.
FORBIDDEN_FUNCTIONS = {"load_extension", "fts3_tokenizer", "random", "randomblob"}

Rows = list[tuple[object, ...]]


class Worker:
    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes
        self._connections: dict[str, sqlite3.Connection] = {}

    def answer(
        self, path: str, sql: str, steps: int, seconds: float, max_rows: int
    ) -> tuple[Rows, int, int, float] | None:
        """The rows, their width, and the steps and seconds that they took."""
        taken = 0

        def should_stop() -> bool:
            nonlocal taken
            taken += STEPS_PER_CHECK
            return taken > steps or process_time() - started > seconds

        # MemoryError is SQLite's memory limit, and ValueError is text that is not Unicode.
        with suppress(sqlite3.Error, MemoryError, ValueError):
            connection = self._connection(path)
            started = process_time()
            connection.set_progress_handler(should_stop, STEPS_PER_CHECK)
            die_after(seconds + GRACE_SECONDS)
            with closing(connection.execute(sql)) as cursor:
                if (rows := self._fetch(cursor, max_rows)) is not None:
                    return rows, len(cursor.description), taken, process_time() - started
        return None

    def _connection(self, path: str) -> sqlite3.Connection:
        """The least recently used are closed."""
        connection = self._connections.pop(path, None) or self._connect(path)
        self._connections[path] = connection
        if len(self._connections) > self._sizes["MAX_OPEN_DATABASES"]:
            self._connections.pop(next(iter(self._connections))).close()
        return connection

    def _connect(self, name: str) -> sqlite3.Connection:
        # Immutable, SQLite takes no locks and leaves no files, but would miss a write-ahead log.
        path, sizes = Path(name).resolve(), self._sizes
        immutable = not Path(f"{path}-wal").exists()
        # A cached statement would carry its count of steps over to its next run.
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode=ro&immutable={immutable:d}", uri=True, cached_statements=0
        )
        connection.execute(f"PRAGMA hard_heap_limit = {sizes['MAX_SQLITE_BYTES']}")
        # Read the schema now, so that no query is charged for it.
        connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
        connection.text_factory = partial(str, encoding="utf-8", errors="surrogateescape")
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, sizes["MAX_VALUE_BYTES"])
        connection.setlimit(sqlite3.SQLITE_LIMIT_EXPR_DEPTH, sizes["MAX_EXPRESSION_DEPTH"])
        connection.setlimit(sqlite3.SQLITE_LIMIT_COMPOUND_SELECT, sizes["MAX_NESTING"])
        connection.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, sizes["MAX_PATTERN_BYTES"])
        connection.set_authorizer(authorise)
        return connection

    def _fetch(self, cursor: sqlite3.Cursor, max_rows: int) -> Rows | None:
        rows: Rows = []
        size, most = 0, self._sizes["MAX_RESULT_BYTES"]
        # Batches are small enough that one alone cannot be far over the limit.
        batch_rows = max(1, most // self._sizes["MAX_VALUE_BYTES"] // len(cursor.description))
        while batch := list(islice(cursor, min(batch_rows, max_rows + 1))):
            rows += batch
            size += sum(map(sys.getsizeof, chain.from_iterable(batch)))
            if len(rows) > max_rows or size > most:
                return None
        return rows


def authorise(action: int, _table: str | None, name: str | None, *_: str | None) -> int:
    forbidden = action == sqlite3.SQLITE_FUNCTION and name in FORBIDDEN_FUNCTIONS
    return sqlite3.SQLITE_OK if action in READS and not forbidden else sqlite3.SQLITE_DENY


def die_after(processor_seconds: float) -> None:
    """Zero cancels it. Windows has no such timer."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, processor_seconds)


def main() -> None:
    worker = Worker(marshal.loads(bytes.fromhex(sys.argv[1])))
    # Once the parent has gone, closing the pipe here keeps Python from complaining at exit.
    with suppress(EOFError, BrokenPipeError), sys.stdout:
        while True:
            answer = worker.answer(*marshal.load(sys.stdin.buffer))
            die_after(0)
            # Wrapped as bytes, since marshal reads a pipe one value at a time.
            marshal.dump(marshal.dumps(answer), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
