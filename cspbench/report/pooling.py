"""One run as a comparison sees it, and a row: the seeds of one variant of one method."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from cspbench.result import Metrics, Result, Scored
from cspbench.store import Record, RunFolder
from cspbench.summary import with_step


class Pooled(NamedTuple):
    mean: float | None
    std: float | None = None
    """The sample standard deviation over seeds, where there are two or more."""


def pooled(values: Iterable[float | None]) -> Pooled:
    known = [value for value in values if value is not None]
    return Pooled(fmean(known) if known else None, stdev(known) if len(known) > 1 else None)


def is_timed(result: Result) -> bool:
    """The seconds of a run that ever shared its device say nothing about its method."""
    machines = [result.environment, *result.environment.get("earlier", ())]
    return not any(machine.get("shared_device") for machine in machines)


@dataclass(frozen=True)
class Entry:
    folder: RunFolder
    stored: Result
    databases: frozenset[str]
    """Those that every run of its group had. EX is taken over these alone."""

    @cached_property
    def steps(self) -> list[list[Scored]]:
        """The predictions after each task."""
        steps = [self.folder.predictions(n) for n in range(self.stored.finished_tasks)]
        for row in (row for rows in steps for row in rows if row.db_id not in self.databases):
            row.ex = row.ex_paper = None
        return steps

    @cached_property
    def result(self) -> Result:
        """As it would have been with only `databases` to execute on."""
        if self.databases == self.stored.data.databases.keys():
            return self.stored
        again = self.stored.model_copy(deep=True, update={"finished_tasks": 0, "routing": []})
        for rows in self.steps:
            again = with_step(again, rows)
        for part in again.slices.values():  # Which rows they hold is not stored.
            part.accuracy.update(ex=None, ex_paper=None)
        return again

    @property
    def metrics(self) -> dict[str, Metrics]:
        return self.result.metrics


@dataclass(frozen=True)
class Row:
    key: str
    """The same for this variant's rows in other groups."""
    variant: str
    entries: Sequence[Entry]
    """One for each seed."""

    @property
    def setup(self) -> Result:
        return self.entries[0].result

    @property
    def label(self) -> str:
        return f"{self.setup.method} {self.variant}".strip()

    @property
    def is_recorded(self) -> bool:
        """Whether it is wholly from a leaderboard."""
        return all(isinstance(entry.folder, Record) for entry in self.entries)

    def pool(self, value: Callable[[Result], float | None]) -> Pooled:
        return pooled(value(entry.result) for entry in self.entries)

    def metric(self, score: str, name: str) -> Pooled:
        return self.pool(lambda result: getattr(result.metrics[score], name))

    def novel_sql(self, score: str) -> Pooled:
        parts = (entry.result.slices.get("novel_sql") for entry in self.entries)
        return pooled(part.accuracy.get(score) for part in parts if part)

    @property
    def seconds(self) -> Pooled:
        return self.pool(lambda result: result.cost.seconds if is_timed(result) else None)

    @property
    def stored_parameters(self) -> Pooled:
        return self.pool(lambda result: result.cost.stored_parameters)
