"""O-LoRA, from "Orthogonal Subspace Learning for Language Model Continual Learning"."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat, PositiveFloat

from cspbench import STANDARD, Expert, ExpertOptions, Method, Question, Task, Training

if TYPE_CHECKING:
    from torch import Tensor


class OLora(Method):
    """One LoRA for each task, on top of the earlier ones and held orthogonal to them."""

    name = "o-lora"
    title = "O-LoRA"
    recipes = {
        "quick": {"expert.lr": 1e-3},
        # With the paper's values, t5-small barely learns a Spider task.
        "small": {"expert.lr": 3e-3, "orthogonality": 0.005},
    }
    grid = {"expert.lr": (3e-4, 1e-3, 3e-3)}

    class Options(ExpertOptions):
        expert: Training = STANDARD.but(lr=1e-3, batch_size=8)
        alpha: PositiveFloat = 32
        orthogonality: NonNegativeFloat = 0.5
        """The weight of the orthogonality penalty on the down-projections. 0 is IncLoRA."""

    class State(Method.State):
        loras: list[Expert] = []

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        backend, earlier = self.backend, self.state.loras
        if task.position == 0:
            backend.train(task.train, task.dev)
        lora = backend.new_expert(self.options.lora, over=earlier)
        penalty = self.penalty(lora) if earlier and self.options.orthogonality else None
        backend.train_expert(lora, task.train, task.dev, penalty=penalty)
        earlier.append(lora)

    def penalty(self, lora: Expert) -> Callable[[], Tensor]:
        """Return the L1 norm of A_old A_new^T, summed over layers and earlier LoRAs."""
        import torch

        below = [torch.cat(x, dim=1) for x in zip(*map(self.downs, lora.over), strict=True)]

        def overlap() -> Tensor:
            pairs = zip(below, self.downs(lora), strict=True)
            terms = [(old @ new.mT).abs().sum() for old, new in pairs]
            return self.options.orthogonality * torch.stack(terms).sum()

        return overlap

    def downs(self, lora: Expert) -> list[Tensor]:
        """Stack the down-projections by shape, as [layer, rank, input], to need few matmuls."""
        import torch

        downs = [x for name, x in self.backend.tensors(lora).items() if name.endswith(".down")]
        shapes = dict.fromkeys(down.shape for down in downs)
        return [torch.stack([x for x in downs if x.shape == shape]) for shape in shapes]

    def predict(self, questions: Sequence[Question]) -> list[str]:
        return self.backend.generate(questions, self.state.loras[-1])
