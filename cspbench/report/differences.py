"""`--against`: each row of a group less one chosen row."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

from cspbench.errors import UserError, unknown
from cspbench.report.comparison import Comparison, Group
from cspbench.report.labels import METRICS, RECORDED, assignments
from cspbench.report.pooling import Row

if TYPE_CHECKING:
    from cspbench.report.bootstrap import Difference, Shares

COVERS = (
    "In brackets is a 95% paired bootstrap interval over the same test rows, resampled by database "
    "(by row, in a task with one database). It covers which test databases happened to be used, "
    "and not the variation between seeds, which are averaged first."
)


@dataclass(frozen=True)
class Differences:
    baseline: Row
    rows: list[tuple[Row, dict[str, dict[str, Difference | None]]]]
    """Every other row, with its differences by score and metric."""


def against(comparison: Comparison, name: str, scores: tuple[str, ...]) -> list[Differences | None]:
    """One for each group, or None for a group that lacks the method."""
    baselines = [_find(group, name) for group in comparison.groups]
    if not any(baselines):
        known = {row.label for group in comparison.groups for row in group.rows}
        raise unknown("method to compare against", name, known)
    return [
        _differences(group, baseline, scores) if baseline else None
        for group, baseline in zip(comparison.groups, baselines, strict=True)
    ]


def _find(group: Group, name: str) -> Row | None:
    """By its method and any words of its variant. The variant that has them and is nearest to
    today's defaults is meant, a user's own run before the leaderboard's, and then today's code."""
    method, *words = name.replace(":", " ").split() or [""]

    def is_named(row: Row) -> bool:
        own = f"{row.variant} {assignments(row.setup.options)}".split()
        names = row.setup.method, row.setup.method + RECORDED * row.is_recorded
        return method in names and {*words} <= {*own}

    def distance(row: Row) -> tuple[int, bool, int]:
        standing = row.entries[0].standing
        return len(standing.changed), row.is_recorded, len(standing.remarks)

    named = list(filter(is_named, group.rows))
    rows = [row for row in named if distance(row) == min(map(distance, named))]
    if len(rows) > 1:
        raise UserError(f"--against could mean {' or '.join(repr(x.label) for x in rows)}.")
    return rows[0] if rows else None


def _differences(group: Group, baseline: Row, scores: tuple[str, ...]) -> Differences:
    from cspbench.report import bootstrap  # numpy, which a plain table does without.

    def shares(row: Row, score: str, metric: str) -> Shares:
        return bootstrap.mean_shares([entry.steps for entry in row.entries], score, metric)

    of_baseline = cache(partial(shares, baseline))

    def between(row: Row, score: str, metric: str) -> Difference | None:
        if any(x.metric(score, metric).mean is None for x in (row, baseline)):
            return None
        return bootstrap.difference(shares(row, score, metric), of_baseline(score, metric), metric)

    rows = [
        (
            row,
            {
                score: {metric: between(row, score, metric) for metric in METRICS}
                for score in scores
            },
        )
        for row in group.rows
        if row is not baseline
    ]
    return Differences(baseline, rows)
