"""Our own method. docs/schema-experts.md has its results and ablations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from cspbench import Expert, Lora, Method, Prediction, Question, Routing, Task
from cspbench_methods.schema_experts import routing, signatures
from cspbench_methods.warmup import PAPER_WARMUP, WarmupOptions, synthesise

if TYPE_CHECKING:
    from torch import Tensor

LINEAR_LAYERS = ("q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo")
"""Of both T5 families."""


class SchemaExperts(Method):
    """One expert for each task, grown from an earlier one and chosen by the schema."""

    recipes = {"paper": PAPER_WARMUP}
    always_shown = ("warmup",)

    class Options(WarmupOptions):
        warmup: Literal["llm", "templates", "none"] = "templates"
        layers: Literal["all", "qv"] = "all"
        rank: PositiveInt = 16
        alpha: PositiveFloat = 16
        start: Literal["earlier", "fresh"] = "earlier"
        router: routing.Router = "both"
        unseen: routing.Unseen = "alike"
        max_experts: int | None = Field(default=None, ge=2)

    class State(Method.State):
        experts: list[Expert] = []
        """Oldest first. The backbone learns the first task, whose expert stays empty."""
        signatures: list[Tensor] = []
        tasks: list[int] = []
        """Which task trained each expert. It is reported, and plays no part in routing."""

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        backend, options, state = self.backend, self.options, self.state
        signature = signatures.of(task.train)
        if state.experts and options.start == "earlier":
            expert = state.experts[routing.parent(signature, state.signatures)].copy()
        else:
            layers = LINEAR_LAYERS if options.layers == "all" else ("q", "v")
            expert = backend.new_expert(Lora(options.rank, options.alpha, layers))

        if task.position == 0:
            backend.train(task.train + synthesise(self, task), task.dev)
        else:
            backend.train_expert(expert, task.train, task.dev)

        state.experts.append(expert)
        state.signatures.append(signature)
        state.tasks.append(task.position)
        if options.max_experts and len(state.experts) > options.max_experts:
            # The oldest that was trained. Merging two experts loses more than dropping one.
            del state.experts[1], state.signatures[1], state.tasks[1]

    def predict(self, questions: Sequence[Question]) -> list[Prediction]:
        options, state = self.options, self.state
        choices = routing.choose(questions, state.signatures, options.router, options.unseen)
        queries = self.backend.generate(questions, [state.experts[x.expert] for x in choices])
        return [
            Prediction(sql, Routing([state.tasks[expert]], [1.0], True, known))
            for sql, (expert, known) in zip(queries, choices, strict=True)
        ]
