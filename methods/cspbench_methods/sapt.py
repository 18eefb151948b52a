"""SAPT-LoRA, from "SAPT: A Shared Attention Framework for Parameter-Efficient Continual Learning
of Large Language Models"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from cspbench import (
    STANDARD,
    Expert,
    ExpertOptions,
    Lesson,
    Method,
    Prediction,
    Question,
    Route,
    Routing,
    Task,
    Training,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

PROJECTION_WIDTH, TOP_K = 100, 20
GENERATOR_INPUT = "Write an input."
CHARACTERS_PER_TOKEN = 4


class Sapt(Method):
    """One LoRA and key for each task. A learned attention over the keys mixes all the LoRAs."""

    title = "SAPT"
    recipes = {
        "quick": {"expert.lr": 1e-3, "generator.batch_size": 2, "pseudo_inputs": 16},
        "small": {"expert.lr": 3e-3},  # The rate of `o-lora`, whose LoRAs are the same.
    }
    grid = {"expert.lr": (3e-4, 1e-3, 3e-3)}

    class Options(ExpertOptions):
        expert: Training = STANDARD.but(lr=1e-3, batch_size=8)
        alpha: PositiveFloat = 32
        reflection: NonNegativeFloat = 0.5
        """The weight of the KL divergence that holds the attention on earlier tasks' inputs."""
        generator: Training = STANDARD.but(lr=3e-3, batch_size=8, epochs=4)
        """How the LoRA that writes a task's pseudo-inputs is trained."""
        pseudo_inputs: PositiveInt = 64
        """How many inputs the generator writes for each task."""
        pseudo_tokens: int = Field(default=512, ge=1, le=512)
        """The most tokens of a pseudo-input. The generator learns the end of a longer input."""

    class State(Method.State):
        loras: list[Expert] = []
        keys: list[Tensor] = []
        projection: nn.Module
        reflections: list[tuple[Tensor, Tensor]] = []
        """Each earlier task's pooled pseudo-inputs, and its mean attention when it was learned."""

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        import torch
        from torch import nn

        backend, options, state = self.backend, self.options, self.state
        width = backend.model.get_input_embeddings().embedding_dim
        if task.position == 0:
            backend.train(task.train, task.dev)
            state.projection = nn.Sequential(
                nn.Linear(width, PROJECTION_WIDTH, bias=False),
                nn.Linear(PROJECTION_WIDTH, width, bias=False),
                nn.SiLU(),
                nn.LayerNorm(width),
            )
        state.loras.append(backend.new_expert(options.lora))
        state.keys.append(torch.empty(width).uniform_(-1, 1).to(backend.device))
        backend.train_expert(
            state.loras[-1],
            task.train,
            task.dev,
            routes=self.routes,
            parameters=[state.keys[-1], *state.projection.to(backend.device).parameters()],
            penalty=self.reflection_loss if state.reflections else None,
        )
        if options.reflection and task.position + 1 < self.task_count:
            usual = self.scores(self.pooled([x.input for x in task.train])).softmax(1).mean(0)
            state.reflections.append((self.pooled(self.pseudo_inputs(task)), usual.detach()))

    def pooled(self, inputs: Sequence[str]) -> Tensor:
        """Return the maximum of each input's token embeddings, as [input, feature]."""
        import torch

        backend, table = self.backend, self.backend.model.get_input_embeddings()
        tokens = (torch.tensor(backend.input_tokens(x), device=backend.device) for x in inputs)
        return torch.stack([table(x).detach().amax(0) for x in tokens]).float()

    def scores(self, pooled: Tensor) -> Tensor:
        """Return the attention's logits, as [input, task]."""
        import torch

        keys = torch.stack([key.to(self.backend.device) for key in self.state.keys])
        queries: Tensor = self.state.projection.to(keys.device)(pooled.to(keys.device))
        return (queries @ keys.T).div(keys.shape[1] ** 0.5)

    def routes(self, questions: Sequence[Question]) -> list[Route]:
        attention = self.scores(self.pooled([x.input for x in questions])).softmax(1)
        return [Route(tuple(self.state.loras), weights) for weights in attention]

    def reflection_loss(self) -> Tensor:
        """Return KL(stored attention ‖ today's) on the pseudo-inputs, summed over earlier tasks."""
        import torch

        terms = []
        for pooled, usual in self.state.reflections:
            now = self.scores(pooled).log_softmax(1)[:, : len(usual)]  # Later keys should get 0.
            terms.append(torch.nn.functional.kl_div(now, usual.to(now), reduction="batchmean"))
        return self.options.reflection * torch.stack(terms).sum()

    def pseudo_inputs(self, task: Task) -> list[str]:
        """Train a LoRA to write the task's inputs, and sample from it. The LoRA is not kept."""
        backend, options = self.backend, self.options
        ends = {x.id: x.input[-CHARACTERS_PER_TOKEN * options.pseudo_tokens :] for x in task.train}
        rows = [
            Lesson(id=id, text="", input=GENERATOR_INPUT, target=text, verbatim=True)
            for id, text in ends.items()
        ]
        generator = backend.new_expert(options.but(layers="all").lora)
        backend.train_expert(generator, rows, settings=options.generator)
        longest = max(len(backend.input_tokens(x.input)) for x in task.train)
        count, limit = options.pseudo_inputs, min(options.pseudo_tokens, longest)
        (samples,) = backend.sample(
            [GENERATOR_INPUT], generator, count=count, top_k=TOP_K, max_tokens=limit
        )
        self.counts["synthetic_rows"] += count
        return [sample.text for sample in samples]

    def predict(self, questions: Sequence[Question]) -> list[Prediction]:
        routes = [route.detached() for route in self.routes(questions)] if questions else []
        answers = self.backend.generate(questions, routes)
        return list(map(Prediction, answers, map(routing, routes)))


def routing(route: Route) -> Routing:
    weights = list(map(float, route.weights))
    tasks = sorted(range(len(weights)), key=weights.__getitem__, reverse=True)
    return Routing(tasks, [weights[task] for task in tasks], selected=False)
