from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import NonNegativeFloat, PositiveInt

from cspbench import Example, Task
from cspbench_methods.common.shared_module import SFT_RECIPES, GradientOptions, SharedModule

if TYPE_CHECKING:
    from torch import Tensor


class Ewc(SharedModule):
    """Fine-tune with a penalty for moving the weights that earlier tasks rely on."""

    title = "EWC"
    recipes = SFT_RECIPES | {"paper": {"strength": 1.0, "normalise": False}}
    grid = {"strength": (0.001, 0.01, 0.1)}

    class Options(GradientOptions):
        strength: NonNegativeFloat = 0.01
        """The paper's lambda: the weight of the penalty."""
        normalise: bool = True
        """Scale each task's Fisher to a mean of 1. Unscaled, a well-learned task's is near 0."""
        samples: PositiveInt = 15
        """How many examples of each task are used to estimate its Fisher information."""

    class State(SharedModule.State):
        """A sum of quadratics is a quadratic, so one Fisher and one anchor cover all tasks."""

        fisher: dict[str, Tensor] = {}
        anchor: dict[str, Tensor] = {}

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        state = self.state
        self.train(task, task.train, penalty=self.penalty if state.fisher else None)
        sample = self.rng.sample(task.train, min(self.options.samples, len(task.train)))
        weights = self.weights()
        for name, fisher in self.fisher(sample).items():
            weight = weights[name].detach()
            state.fisher[name] = total = fisher + state.fisher.get(name, 0)
            share = (fisher / total).nan_to_num(1.0)
            state.anchor[name] = state.anchor.get(name, weight).lerp(weight, share)

    def weights(self) -> dict[str, Tensor]:
        """Return the weights that later tasks train: the module's, or else the backbone's."""
        module = self.state.module
        return {"module": module.weights} if module else self.backend.parameters()

    def penalty(self) -> Tensor:
        from cspbench_methods.common.quadratic import quadratic

        state, weights = self.state, self.weights()
        in_order = ([x[name] for name in weights] for x in (weights, state.anchor, state.fisher))
        return self.options.strength * quadratic(*in_order)

    def fisher(self, examples: list[Example]) -> dict[str, Tensor]:
        """Return the diagonal Fisher: the mean of the squared per-example gradients."""
        import torch

        module, weights = self.state.module, self.weights()
        if module:  # Outside training, an expert's own weights take no gradient.
            module = module.copy()
            weights = {"module": module.weights.requires_grad_()}
        means = [torch.zeros_like(weight) for weight in weights.values()]
        for example in examples:
            loss = self.backend.loss([example], expert=module)
            grads = torch.autograd.grad(loss, list(weights.values()))
            for mean, grad in zip(means, grads, strict=True):
                mean.addcmul_(grad, grad, value=1 / len(examples))
        average = sum(float(x.sum()) for x in means) / sum(x.numel() for x in means)
        if self.options.normalise and average:
            means = [mean / average for mean in means]
        return dict(zip(weights, means, strict=True))
