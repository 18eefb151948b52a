"""How a run reports on itself. This base class stays silent."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from pathlib import Path

    from cspbench.plan import Plan
    from cspbench.result import Result

Activity = Literal["training", "decoding", "embedding", "asking the LLM"]


class Observer:
    def run_started(self, plan: Plan, result: Result, folder: Path) -> None:
        """There is work to do, from task `result.finished_tasks` on."""

    def task_started(self, position: int) -> None:
        pass

    def task_finished(self, result: Result) -> None:
        pass

    def note(self, message: str) -> None:
        pass

    @contextmanager
    def working(self, activity: Activity, total: float) -> Iterator[Callable[[float], None]]:
        """Yields a function to call with each amount done."""
        yield lambda amount: None
