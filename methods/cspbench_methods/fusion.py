from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat

from cspbench import STANDARD, Adapter, Expert, Fusion, Method, Question, Task, Training
from cspbench_methods.common.options import FrozenBackboneOptions, paper_training, small_training

if TYPE_CHECKING:
    from torch import Tensor


class AdapterFusion(Method):
    """One adapter for each task, and learned attention over them all."""

    name = "fusion"
    title = "AdapterFusion"
    recipes = {
        "quick": {"fusion.batch_size": 4, "fusion.epochs": 3},
        "small": small_training("fusion") | {"expert.lr": 1e-3},  # The rate of `l2p`.
        "paper": paper_training("fusion", lr=1e-4),
    }
    grid = {"fusion.lr": (1e-4, 3e-4, 1e-3)}

    class Options(FrozenBackboneOptions):
        fusion: Training = STANDARD.but(lr=3e-4, batch_size=8)
        """How the layers that attend over the adapters are trained."""
        identity_weight: NonNegativeFloat = 0.01
        """The weight of the penalty on each value matrix's squared distance from the identity."""

    class State(Method.State):
        adapters: list[Expert] = []
        layers: Expert

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        backend, state = self.backend, self.state
        if task.position == 0:
            backend.train(task.train, task.dev)
        state.adapters.append(backend.new_expert(Adapter()))
        backend.train_expert(state.adapters[-1], task.train, task.dev)
        state.layers = backend.new_expert(Fusion(), over=state.adapters)
        backend.train_expert(
            state.layers, task.train, task.dev, settings=self.options.fusion, penalty=self.penalty
        )

    def penalty(self) -> Tensor:
        import torch

        tensors = self.backend.tensors(self.state.layers)
        values = torch.stack([x for name, x in tensors.items() if name.endswith(".value")])
        identity = torch.eye(values.shape[-1], device=values.device)
        return self.options.identity_weight * (values - identity).square().sum()

    def predict(self, questions: Sequence[Question]) -> list[str]:
        return self.backend.generate(questions, self.state.layers)
