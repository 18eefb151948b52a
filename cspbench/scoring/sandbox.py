"""Runs untrusted queries: read-only, within limits, and without ever raising for their faults.

SQLite looks for an interrupt only between its steps, and one step can last for hours. So queries
run in a process of their own, which the system ends when their time is up.
"""

import marshal
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cspbench.errors import RunError
from cspbench.scoring import limits
from cspbench.scoring.limits import Effort
from cspbench.scoring.sql_text import is_query

Value = int | float | str | bytes | None
Row = tuple[Value, ...]

_WORKER = Path(__file__).with_name("worker.py")
_CAUSED_BY_A_QUERY = ("SIGPROF", "SIGSEGV")


@dataclass(frozen=True)
class Result:
    rows: list[Row]
    width: int
    spent: Effort


class Sandbox:
    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None

    def run(
        self, path: Path, sql: str, effort: Effort, max_rows: int = limits.MAX_ROWS
    ) -> Result | None:
        """The query's rows, or None if it is no query, fails, or passes a limit."""
        if len(sql) > limits.MAX_CHARACTERS or not is_query(sql):
            return None
        try:
            answer = self._ask((str(path.absolute()), sql, *effort, max_rows))
        except BaseException:  # After Ctrl-C, its late answer must not meet the next question.
            self.close()
            raise
        if answer is None:
            return None
        rows, width, *spent = answer
        return Result(rows, width, Effort(*spent))

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            with suppress(BrokenPipeError), worker:
                worker.kill()

    def _ask(self, request: tuple[Any, ...]) -> Any:
        worker = self._worker = self._worker or _start()
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError, EOFError):
            worker.stdin.write(marshal.dumps(request))
            worker.stdin.flush()
            return marshal.loads(marshal.load(worker.stdout))
        status = worker.wait()
        self.close()
        if status < 0 and signal.Signals(-status).name in _CAUSED_BY_A_QUERY:
            return None
        raise RunError(f"The process that runs queries ended with status {status}.")


def _start() -> subprocess.Popen[bytes]:
    sizes = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    return subprocess.Popen(
        [sys.executable, "-I", "-S", _WORKER, marshal.dumps(sizes).hex()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C is for the parent to handle.
    )
