"""A lane is one thing being trained: the backbone, or one of several experts."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers.optimization import Adafactor

from cspbench.lessons import Sampler, Step, Trained, shuffled_batches
from cspbench.settings import Training
from cspbench.stream import Example


@dataclass(eq=False)
class Lane:
    """It shares nothing with other lanes: not batches, clipping, moments or its best weights."""

    parameters: list[Tensor]
    examples: Sequence[Example]
    dev: Sequence[Example]
    settings: Training
    epochs: int
    rng: random.Random
    sampler: Sampler | None = None
    epoch: int = 0
    steps: int = 0
    _optimizer: torch.optim.Optimizer = field(init=False)
    _best: list[Tensor] | None = None
    _best_score: float = -math.inf
    _best_epoch: int = 0
    _worse_checks: int = 0

    @property
    def active(self) -> bool:
        patient = self._worse_checks != self.settings.patience
        return bool(self.examples) and self.epoch < self.epochs and patient

    def start_epoch(self) -> Sequence[Step]:
        if self.epoch == 0 or self.settings.restart_optimizer:
            self._optimizer = _optimizer(self.parameters, self.settings)
        self.epoch += 1
        batches = shuffled_batches(self.examples, self.settings.batch_size, self.rng)
        return self.sampler(batches) if self.sampler else [[batch] for batch in batches]

    def update(self, gradients: Sequence[Tensor | None], through_epoch: float) -> Tensor:
        """Take one optimiser step, and return the gradient's norm."""
        settings = self.settings
        self.steps += 1
        rate = settings.lr * min(1, self.steps / (settings.warmup_steps or 1))
        if settings.decay:
            rate *= 1 - (self.epoch - 1 + through_epoch) / self.epochs
        self._optimizer.param_groups[0]["lr"] = rate
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            # The fused optimiser reads memory in order, whatever the strides say.
            parameter.grad = None if gradient is None else gradient.contiguous()
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, settings.clip, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    @property
    def check_is_due(self) -> bool:
        if not self.dev:
            return False
        if self.epoch == self.epochs:
            return self._best is not None
        since_first = self.epoch - self.settings.first_check
        return since_first >= 0 and since_first % self.settings.check_every == 0

    def judge(self, score: float) -> None:
        """A tie counts as an improvement."""
        if score < self._best_score:
            self._worse_checks += 1
            return
        self._best = [parameter.detach().clone() for parameter in self.parameters]
        self._best_score, self._best_epoch, self._worse_checks = score, self.epoch, 0

    def finish(self) -> Trained:
        """Go back to the best weights."""
        if self._best is None:
            return Trained(self.epoch, self.epoch, self.steps)
        for parameter, best in zip(self.parameters, self._best, strict=True):
            parameter.detach().copy_(best)
        return Trained(self.epoch, self._best_epoch, self.steps)


def _optimizer(parameters: list[Tensor], settings: Training) -> torch.optim.Optimizer:
    lr, decay = settings.lr, settings.weight_decay
    if settings.optimizer == "adam":
        return torch.optim.AdamW(parameters, lr, weight_decay=decay, fused=True)
    return Adafactor(parameters, lr, weight_decay=decay, relative_step=False, scale_parameter=False)
