"""Our own method. docs/schema-experts.md has its results and ablations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from pydantic import PositiveFloat, PositiveInt

from cspbench import Expert, Lora, Method, Prediction, Question, Routing, Task
from cspbench_methods.schema_experts import merging, routing, signatures
from cspbench_methods.warmup import PAPER_WARMUP, WarmupOptions, synthesise

if TYPE_CHECKING:
    from torch import Tensor

LINEAR_LAYERS = ("q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo")
"""Of both T5 families."""


class SchemaExperts(Method):
    """One expert for each task, on every linear layer, chosen by the question's schema."""

    recipes = {"paper": PAPER_WARMUP}
    always_shown = ("warmup",)

    class Options(WarmupOptions):
        warmup: Literal["llm", "templates", "none"] = "templates"
        layers: Literal["all", "qv"] = "all"
        rank: PositiveInt = 16
        alpha: PositiveFloat = 16
        router: routing.Router = "both"
        unseen: routing.Unseen = "alike"
        max_experts: PositiveInt | None = None

    class State(Method.State):
        experts: list[Expert | None] = []
        """The first is None: the backbone itself learns the first task."""
        signatures: list[Tensor] = []
        tasks: list[list[int]] = []
        """Which tasks each expert learned. It is reported, and plays no part in routing."""

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        backend, options, state = self.backend, self.options, self.state
        expert = None
        if task.position == 0:
            backend.train(task.train + synthesise(self, task), task.dev)
        else:
            layers = LINEAR_LAYERS if options.layers == "all" else ("q", "v")
            expert = backend.new_expert(Lora(options.rank, options.alpha, layers))
            backend.train_expert(expert, task.train, task.dev)

        state.experts.append(expert)
        state.signatures.append(signatures.of(task.train))
        state.tasks.append([task.position])
        if options.max_experts and len(state.experts[1:]) > options.max_experts:
            self._merge_closest()

    def predict(self, questions: Sequence[Question]) -> list[Prediction]:
        options, state = self.options, self.state
        choices = routing.choose(questions, state.signatures, options.router, options.unseen)
        queries = self.backend.generate(questions, [state.experts[x.expert] for x in choices])
        return [
            Prediction(sql, Routing(state.tasks[expert][-1:], [1.0], True, known))
            for sql, (expert, known) in zip(queries, choices, strict=True)
        ]

    def _merge_closest(self) -> None:
        state = self.state
        pool = {index: expert for index, expert in enumerate(state.experts) if expert}
        older, newer = merging.closest(self.backend, pool)
        state.experts[newer] = merging.mean(self.backend, [pool[older], pool[newer]], [1, 1])
        state.signatures[newer] = state.signatures[older] + state.signatures[newer]
        state.tasks[newer] = sorted(state.tasks[older] + state.tasks[newer])
        del state.experts[older], state.signatures[older], state.tasks[older]
