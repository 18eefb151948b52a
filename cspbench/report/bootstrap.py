"""The interval of a difference between two methods, by a paired bootstrap over databases."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cspbench.result import Scored

RESAMPLES = 4000
Run = Sequence[Sequence[Scored]]
"""The predictions after each task."""


class Place(NamedTuple):
    task: int
    database: str
    row: str


class Difference(NamedTuple):
    value: float
    low: float
    high: float


def difference(
    ours: Sequence[Run], theirs: Sequence[Run], score: str, metric: str
) -> Difference | None:
    """Ours less theirs, each averaged over its seeds, with a 95% interval.
    None where either lacks the metric."""
    a, b = (_mean_shares(runs, score, metric) for runs in (ours, theirs))
    gaps = {place: a[place] - b[place] for place in sorted(a.keys() & b.keys())}
    return interval(gaps, by_task=metric != "acc_w") if gaps else None


def interval(gaps: Mapping[Place, float], *, by_task: bool) -> Difference:
    """The rows' mean in percent, or the mean of each task's mean. Tasks are never resampled."""
    strata = _strata(gaps)
    clusters = [cluster for stratum in strata for cluster in stratum]
    sums, counts = np.zeros((2, len(clusters), 1 + max(place.task for place in gaps)))
    for index, cluster in enumerate(clusters):
        for place in cluster:
            sums[index, place.task * by_task] += 100 * gaps[place]
            counts[index, place.task * by_task] += 1

    def means(weights: NDArray[np.float64]) -> NDArray[np.float64]:
        rows = weights @ counts
        each = (weights @ sums) / np.where(rows > 0, rows, 1)
        return np.asarray(each.sum(-1) / (rows > 0).sum(-1))

    rng = np.random.default_rng(0)
    drawn = np.hstack([_weights(len(stratum), rng) for stratum in strata])
    low, high = np.percentile(means(drawn), [2.5, 97.5])
    return Difference(float(means(np.ones(len(clusters)))), float(low), float(high))


def _weights(size: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """Rao and Wu's draw of one fewer than there are. A full draw understates the variance of the
    handful of databases that a task has."""
    draws = max(1, size - 1)
    counts = rng.multinomial(draws, np.full(size, 1 / size), RESAMPLES)
    return counts.astype(np.float64) * size / draws


def _strata(places: Iterable[Place]) -> list[list[list[Place]]]:
    """Each task's databases, or its rows if it has just one. Tasks that share any are as one."""
    databases: dict[str, list[Place]] = defaultdict(list)
    for place in places:
        databases[place.database].append(place)
    shared = any(len({place.task for place in rows}) > 1 for rows in databases.values())
    strata: dict[int, list[list[Place]]] = defaultdict(list)
    for rows in databases.values():
        strata[0 if shared else rows[0].task].append(rows)
    return [x if len(x) > 1 else [[place] for place in x[0]] for x in strata.values()]


def _mean_shares(runs: Sequence[Run], score: str, metric: str) -> dict[Place, float]:
    shares = [_shares(run, score, metric) for run in runs]
    common = set(shares[0]).intersection(*shares)
    return {place: fmean(own[place] for own in shares) for place in common}


def _shares(run: Run, score: str, metric: str) -> dict[Place, float]:
    """What each row adds to the metric: every one of them is a mean of these."""

    def verdicts(rows: Iterable[Scored]) -> dict[Place, float]:
        judged = ((row, getattr(row, score)) for row in rows)
        return {Place(x.task, x.db_id, x.id): float(y) for x, y in judged if y is not None}

    made = [(step, row) for step, rows in enumerate(run) for row in rows]
    if metric == "bwt":
        after = verdicts(run[-1])
        before = verdicts(row for step, row in made if row.task == step < len(run) - 1)
    elif metric == "fwt":
        after = verdicts(row for step, row in made if row.task > step and not row.untrained)
        before = verdicts(row for _, row in made if row.untrained)
    else:
        return verdicts(run[-1])
    return {place: after[place] - before[place] for place in before.keys() & after.keys()}
