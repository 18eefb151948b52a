"""The progress callbacks of training and decoding. The base class ignores them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from cspbench.values.stream import Example

Activity = Literal["training", "decoding", "embedding", "asking the LLM"]


@dataclass(frozen=True)
class Epoch:
    """One epoch of one model or expert. The loss and the norm are means over its steps."""

    task: int
    """The task's position in the run."""
    stage: str
    """What was trained, such as "backbone" or "expert 2". No two of a task have one name."""
    epoch: int
    steps: int
    """The optimiser steps of the stage so far."""
    loss: float
    rate: float
    """The learning rate of the epoch's last step."""
    gradient_norm: float
    """Measured before gradient clipping."""
    dev_score: float | None
    """The percentage of dev rows that were right, if they were checked."""


class Progress:
    def training_started(self, examples: Sequence[Example]) -> None:
        """Called with the rows of one epoch, which may include rows that the method made."""

    def epoch_finished(self, epoch: Epoch) -> None:
        """Called after each epoch, and for each epoch of training that came from the cache."""

    @contextmanager
    def working(self, activity: Activity, total: float) -> Iterator[Callable[[float], None]]:
        """Yield a function to call with each amount done."""
        yield lambda amount: None
