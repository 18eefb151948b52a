"""The continual-learning metrics, as plain functions of an accuracy matrix.

`matrix[i][j]` is the accuracy on task j after learning task i. A task with no scorable row has
None there and is left out. A metric with nothing to average is None.
"""

from collections.abc import Iterable, Sequence
from statistics import fmean

Accuracies = Sequence[float | None]


def acc_a(matrix: Sequence[Accuracies]) -> float | None:
    """Final accuracy, averaged over tasks."""
    return _mean(matrix[-1])


def acc_w(matrix: Sequence[Accuracies], sizes: Sequence[int]) -> float | None:
    """Final accuracy, averaged over rows."""
    known = [(a, size) for a, size in zip(matrix[-1], sizes, strict=True) if a is not None]
    return fmean([a for a, _ in known], [size for _, size in known]) if known else None


def bwt(matrix: Sequence[Accuracies]) -> float | None:
    """How much each earlier task gained between being learned and the end."""
    return _mean(_less(matrix[-1][j], matrix[j][j]) for j in range(len(matrix) - 1))


def fwt(matrix: Sequence[Accuracies], untrained: Accuracies) -> float | None:
    """Accuracy on each task just before learning it, less the untrained model's."""
    return _mean(_less(matrix[j - 1][j], untrained[j]) for j in range(1, len(matrix)))


def forgetting(matrix: Sequence[Accuracies]) -> float | None:
    """How far each earlier task ended below its best since it was learned."""

    def best(j: int) -> float | None:
        return max((a for row in matrix[j:-1] if (a := row[j]) is not None), default=None)

    return _mean(_less(best(j), matrix[-1][j]) for j in range(len(matrix) - 1))


def percentage(verdicts: Iterable[bool | None]) -> float | None:
    """Of the rows that have a verdict."""
    known = [verdict for verdict in verdicts if verdict is not None]
    return 100 * sum(known) / len(known) if known else None


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _less(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b
