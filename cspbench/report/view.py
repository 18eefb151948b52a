"""A comparison, and what the user asked to see of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cspbench.errors import unknown
from cspbench.report.comparison import Comparison
from cspbench.report.differences import Differences, against

EXTRA_COLUMNS = {"novel": "Novel SQL", "time": "Minutes", "parameters": "Stored (M)"}


@dataclass(frozen=True)
class View:
    comparison: Comparison
    columns: Sequence[str] = ()
    """Any of `EXTRA_COLUMNS`."""
    against: str | None = None
    published: bool = False

    def __post_init__(self) -> None:
        for column in self.columns:
            if column not in EXTRA_COLUMNS:
                raise unknown("column", column, EXTRA_COLUMNS)

    @property
    def scores(self) -> tuple[str, str]:
        return ("em_paper", "ex_paper") if self.published else ("em", "ex")

    @cached_property
    def differences(self) -> list[Differences | None]:
        """One for each group."""
        if self.against is None:
            return [None] * len(self.comparison.groups)
        return against(self.comparison, self.against, self.scores)
