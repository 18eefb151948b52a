"""DG-MAML, with the domains and targets of "Virtual Task Selection in Meta-Learning"."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PositiveInt

from cspbench import Batch, Lesson, Method, Step, Task
from cspbench_methods.common.options import BACKBONE_GRID
from cspbench_methods.common.shared_module import SFT_RECIPES
from cspbench_methods.dg_maml.domains import DomainKind, Domains, find_domains
from cspbench_methods.dg_maml.episodes import Strategy, episode, target_probs

if TYPE_CHECKING:
    from torch import Tensor


class DgMaml(Method):
    """Fine-tune so that a step on one domain of a task also helps another."""

    title = "DG-MAML"
    recipes = SFT_RECIPES | {
        "quick": {"backbone.batch_size": 4, "backbone.epochs": 8, "backbone.first_check": 6},
        "standard": {"backbone.batch_size": 12},
        "paper": {
            "steps_per_epoch": 100,
            "backbone.epochs": 100,
            "backbone.batch_size": 12,
            "backbone.warmup_steps": 500,
            "backbone.decay": True,
            "backbone.patience": None,
        },
    }
    without_sql = {"domains": "question"}
    grid = BACKBONE_GRID

    class Options(Method.Options):
        needs_full_gradients = True

        objective: Literal["maml", "fmaml", "multitask"] = "maml"
        """"maml" differentiates through the inner step (second order), "fmaml" is its
        first-order form, and "multitask" takes no inner step. The first two run in fp32, since
        bf16 would round the inner step away."""
        inner_lr: PositiveFloat = 5e-4
        """The paper's alpha: the learning rate of the inner step. The paper takes one target
        batch. The code that it builds on takes two, and uses 1e-4."""
        steps_per_epoch: PositiveInt | None = None
        """Steps in an epoch. By default, enough to draw as many examples as the task has."""

        domains: DomainKind = "database"
        """What divides a task into domains: its schemas, or clusters of an embedding. "sql"
        clusters the targets, in any language."""
        clusters: PositiveInt | None = None
        """How many clusters to find. By default, the paper's number scaled to the task's size."""
        specific_dimensions: PositiveInt = 32
        """How many domain-specific directions of the embedding `domains=specific` keeps."""

        target: Strategy = "random"
        """How the target domain is drawn, given its similarity s to the source."""
        temperature: PositiveFloat | None = None
        """If set, targets are drawn by softmax(r s / T) in place of softmax(s^r)."""

        @property
        def required_language(self) -> str | None:
            return "sql" if self.language_reason else None

        @property
        def language_reason(self) -> str:
            if self.domains in ("database", "specific"):
                return f"domains={self.domains} groups rows by schema. Use --set domains=question."
            if self.target == "name":
                return "target=name compares the names of databases. Use --set target=similar."
            return ""

    options: Options

    def learn(self, task: Task) -> None:
        options, embed = self.options, self.backend.features
        domains = find_domains(
            task.train, embed, options.domains, options.clusters, options.specific_dimensions
        )
        if len(domains.members) == 1:
            self.notes.append(
                f"With domains={options.domains} a task had only one domain, "
                "so its source and target batches both came from that."
            )
        epochs = self.epochs(task, domains)
        # Multi-task learning is the trainer's own sum of the two batches' losses.
        loss = None if options.objective == "multitask" else self.meta_loss
        self.backend.train(task.train, task.dev, sampler=lambda _: next(epochs), loss=loss)

    def epochs(self, task: Task, domains: Domains) -> Iterator[list[Step]]:
        options, size = self.options, self.options.backbone.batch_size
        length = options.steps_per_epoch or math.ceil(len(task.train) / (2 * size))
        total = length * self.backend.planned_epochs(task.dev)

        def step(number: int) -> Step:
            source = self.rng.randrange(len(domains.members))
            progress = number / total
            probs = target_probs(domains, source, options.target, progress, options.temperature)
            return episode(domains, source, probs, size, self.rng)

        for start in count(step=length):
            yield [step(number) for number in range(start, start + length)]

    def meta_loss(self, step: Step) -> Tensor:
        """Return the source loss plus the target loss after one gradient step on the source."""
        import torch

        source, target = map(self.without_repeats, step)
        weights = self.backend.parameters()
        source_loss = self.backend.loss(source)
        second_order = self.options.objective == "maml"
        grads = torch.autograd.grad(source_loss, list(weights.values()), create_graph=second_order)
        if not second_order:
            # A linear term has the same gradient, and saves a second backward pass of the source.
            pairs = zip(weights.values(), grads, strict=True)
            linear = torch.stack([x.flatten() @ grad.flatten() for x, grad in pairs]).sum()
            source_loss = source_loss.detach() + (linear - linear.detach())
        adapted = {
            name: weight.sub(grad, alpha=self.options.inner_lr)
            for (name, weight), grad in zip(weights.items(), grads, strict=True)
        }
        return source_loss + self.backend.loss(target, adapted)

    def without_repeats(self, batch: Batch) -> Batch:
        """Return a batch with the same mean loss, in which a repeated example is one weighted row.

        A small domain is drawn with replacement. With dropout, each repeat has its own loss.
        """
        counts = Counter(batch)
        if len(counts) == len(batch) or self.options.backbone.dropout:
            return batch
        tokens = {example: len(self.backend.tokens(example.target)) for example in counts}
        scale = sum(tokens.values()) / sum(tokens[example] for example in batch)
        return [Lesson.of(example, weight=scale * times) for example, times in counts.items()]
