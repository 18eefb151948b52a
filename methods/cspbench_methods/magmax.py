"""MagMax, from "Leveraging Model Merging for Seamless Continual Learning", and TIES merging."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveFloat

from cspbench import Method, Task
from cspbench_methods.common.shared_module import SFT_RECIPES

if TYPE_CHECKING:
    from torch import Tensor

    from cspbench.backend.model import Backend

SCALES = {"max": 0.5, "ties": 0.55}
TIES_DENSITY = 0.2


class Magmax(Method):
    """Fine-tune in turn, and answer with each weight's largest change so far."""

    title = "MagMax"
    recipes = {"small": SFT_RECIPES["small"] | {"base": "first_task", "scale": 0.75}}
    grid = {"scale": (0.5, 0.75, 1.0)}

    class Options(Method.Options):
        needs_full_weights = True

        merge: Literal["max", "ties"] = "max"
        """How the task vectors are merged. "max" takes each weight's largest change. "ties"
        averages the changes that are in their task's top 20% and have the sign of their sum."""
        scale: PositiveFloat | None = None
        """The factor on the merged task vector. By default 0.5, or 0.55 for "ties"."""
        base: Literal["pretrained", "first_task"] = "pretrained"
        """The model that task vectors start from. "first_task" keeps all that the first task
        taught, which helps if the pretrained model cannot parse at all."""

    class State(Method.State):
        tuned: Backend
        """The model that is fine-tuned task after task. `self.backend` is the merged one."""
        first_weights: Tensor | None = None
        """The weights after the first task, if they are the `base`."""
        largest: Tensor
        sums: Tensor
        counts: Tensor
        """TIES's running `sums` and `counts` of changes, as [positive or negative, weight]."""

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        options, state, first = self.options, self.state, task.position == 0
        if first:
            state.tuned = self.backend.copy()
        state.tuned.train(task.train, task.dev)

        if first and options.base == "first_task":
            state.first_weights = flat_weights(state.tuned)
        if (base := state.first_weights) is None:
            base = flat_weights(self.backend.untouched())
        merge = self.by_magnitude if options.merge == "max" else self.by_ties
        delta = merge(flat_weights(state.tuned) - base, first)
        merged = base.add(delta, alpha=options.scale or SCALES[options.merge])
        weights = self.backend.parameters()
        pieces = zip(weights, merged.split([x.numel() for x in weights.values()]), strict=True)
        self.backend.load({name: piece.view_as(weights[name]) for name, piece in pieces})

    def by_magnitude(self, delta: Tensor, first: bool) -> Tensor:
        earlier = delta if first else self.state.largest
        self.state.largest = delta.where(delta.abs() >= earlier.abs(), earlier)
        return self.state.largest

    def by_ties(self, delta: Tensor, first: bool) -> Tensor:
        import torch

        state, magnitude = self.state, delta.abs()
        cutoff = magnitude.kthvalue(math.floor(len(magnitude) * (1 - TIES_DENSITY)) + 1).values
        kept = torch.stack([delta > 0, delta < 0]) & (magnitude >= cutoff)
        state.sums = delta * kept + (0 if first else state.sums)
        state.counts = kept.short() + (0 if first else state.counts)
        positive, negative = state.sums / state.counts.clamp(min=1)
        merged: Tensor = positive.where(state.sums.sum(0) >= 0, negative)
        return merged

    @staticmethod
    def migrate(state: dict[str, Any]) -> dict[str, Any]:
        """Read a state that was saved before `base` was an option."""
        return {"first_weights": None} | state


def flat_weights(model: Backend) -> Tensor:
    import torch

    return torch.cat([weight.detach().flatten() for weight in model.parameters().values()])
