"""Our own method. docs/methods.md describes it, and the controls to compare it with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from cspbench import STANDARD, Expert, Method, Prediction, Question, Routing, Task, Training
from cspbench_methods.common.options import BACKBONE_GRID
from cspbench_methods.schema_experts import context_routing, quantization, routing, signatures
from cspbench_methods.warmup import PAPER_WARMUP, WarmupOptions, synthesise

if TYPE_CHECKING:
    from torch import Tensor

    from cspbench.backend.model import Backend


class SchemaExpertsOptions(WarmupOptions):
    backbone: Training = STANDARD.but(later_lr=STANDARD.lr)
    warmup: Literal["llm", "templates", "none"] = "templates"
    warmup_later_rows: NonNegativeInt = 300
    warmup_patterns: Literal["basic", "wide"] = "wide"

    rank: PositiveInt | None = None  # type: ignore[assignment]
    """If set, a task's weight delta is stored as a LoRA of this rank, not in 2 bits a weight.
    With `quantize` there is no delta: that LoRA itself is trained, with `backbone`'s settings."""
    layers: Literal["qv", "all"] = "all"
    expert: Training = STANDARD.but(epochs=4)
    """With a `rank`, how the LoRA is trained to recover what the truncation lost. Keep its
    learning rate near 1e-3: on all layers of t5-base, 6e-3 has diverged."""

    start: Literal["earlier", "fresh"] = "earlier"
    """Which model a task starts from. "earlier" is the most general one with similar schemas,
    and "fresh" is the first task's."""
    router: routing.Router = "both"
    """What picks the task's model that answers: the schema, the question's words, or both.
    "context" needs no schema. It reads the words of the context and the question, and takes the
    previous task's model as the "earlier" one."""
    unseen: routing.Unseen = "alike"
    """Which model answers on an unseen schema. "alike" is the most general one with similar
    schemas, and "backbone" is the first task's."""

    @model_validator(mode="after")
    def _only_a_lora_is_shaped(self) -> Self:
        for name in ("alpha", "layers"):
            if not self.rank and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect unless rank is set")
        return self

    @model_validator(mode="after")
    def _a_frozen_backbone_needs_loras(self) -> Self:
        if self.quantize and not self.rank:
            raise ValueError(
                "it stores each task's change to every weight, which quantize does not give. "
                "Use --set rank=16, and it trains a LoRA for each task"
            )
        return self

    @model_validator(mode="after")
    def _only_a_schema_is_unseen(self) -> Self:
        if self.router == "context" and self.unseen != "alike":
            raise ValueError("unseen is about schemas, and has no effect with router=context")
        return self

    @property
    def required_language(self) -> str | None:
        return super().required_language if self.router == "context" else "sql"

    @property
    def language_reason(self) -> str:
        if self.router == "context":
            return super().language_reason
        return f"With router={self.router} it compares schemas. Use --set router=context."


class SchemaExperts(Method):
    """Keep fine-tuning, store each task's weight delta compactly, and route by the schema."""

    Options = SchemaExpertsOptions
    recipes = {
        "quick": {"expert.lr": 1e-3, "expert.batch_size": 8, "expert.epochs": 3},
        "small": {"backbone.later_lr": 1e-3, "expert.epochs": 4},
        "paper": PAPER_WARMUP,
    }
    grid = BACKBONE_GRID
    without_sql = {"warmup": "none", "router": "context"}
    always_shown = ("warmup",)

    class State(Method.State):
        """Each list has one entry for each task. The backbone stays as the first task left it."""

        parents: list[int] = []
        """The earlier task whose model this task's fine-tuning started from."""
        changes: list[quantization.QuantizedDelta | None] = []
        """The weight delta from that parent's model, quantised to two bits."""
        experts: list[Expert | None] = []
        """With a `rank`, the delta as a LoRA instead, stacked on the parent's LoRAs."""
        signatures: list[Tensor] = []
        breadths: list[int] = []
        """How general the task's model is: the columns seen by it and by all its ancestors."""

    options: SchemaExpertsOptions
    state: State

    def learn(self, task: Task) -> None:
        options, state = self.options, self.state
        rows = task.train + synthesise(self, task)
        signature, parent, breadth = self.place(task)
        change, expert = None, None
        if task.position == 0:
            self.backend.train(rows, task.dev)
        elif options.quantize:
            below, settings = state.experts[parent], options.backbone
            expert = self.backend.new_expert(options.lora, over=[below] if below else [])
            settings = settings.but(lr=settings.later_lr or settings.lr)
            self.backend.train_expert(expert, rows, task.dev, settings=settings)
        else:
            # Start from the parent as stored, so that quantisation errors do not accumulate.
            before = self.model_after(parent)
            after = before.copy()
            after.train(rows, task.dev)
            if options.rank:
                expert = after.as_lora(options.lora, before.parameters())
                before.train_expert(expert, rows, task.dev)
                if below := state.experts[parent]:
                    expert = replace(expert, over=(*below.over, below))
            else:
                change = quantization.quantize_delta(before.parameters(), after.parameters())
        state.parents.append(parent)
        state.changes.append(change)
        state.experts.append(expert)
        state.signatures.append(signature)
        state.breadths.append(breadth)

    def place(self, task: Task) -> tuple[Tensor, int, int]:
        """Return the task's signature, the parent that it starts from, and its breadth."""
        options, state = self.options, self.state
        continues = task.position > 0 and options.start == "earlier"
        if options.router == "context":
            return context_routing.signature(task.train), task.position - 1 if continues else 0, 0
        signature = signatures.of(task.train)
        parent = routing.parent(signature, state.signatures, state.breadths) if continues else 0
        inherited = state.breadths[parent] if task.position > 0 else 0
        return signature, parent, inherited + int(signature[signatures.COLUMNS].count_nonzero())

    def model_after(self, position: int, spare: Backend | None = None) -> Backend:
        """Rebuild the model as it was after that task, in `spare` or else in a new copy."""
        if change := self.state.changes[position]:
            model = self.model_after(self.state.parents[position], spare)
            quantization.add_delta(model.parameters(), change)
            return model
        model = spare or self.backend.copy()
        model.load(self.backend.parameters())
        if expert := self.state.experts[position]:
            model.merge(expert)
        return model

    def predict(self, questions: Sequence[Question]) -> list[Prediction]:
        options, state = self.options, self.state
        if options.router == "context":
            self.notes.append("Questions were routed by their words and context, with no schema.")
            choices = context_routing.choose(questions, state.signatures)
        else:
            choices = routing.choose(
                questions, state.signatures, state.breadths, options.router, options.unseen
            )
        answers = self.answer(questions, [choice.expert for choice in choices])
        return [
            Prediction(answer, Routing([x], [1.0], True, known, routing.SEEN))
            for answer, (x, known) in zip(answers, choices, strict=True)
        ]

    def answer(self, questions: Sequence[Question], positions: list[int]) -> list[str]:
        """Answer each question with the model of the task at its position."""
        if self.options.quantize:
            return self.backend.generate(questions, [self.state.experts[x] for x in positions])
        spare, answers = self.backend.copy(), {}
        for position in sorted(set(positions)):
            own = [x for x, to in zip(questions, positions, strict=True) if to == position]
            answers[position] = iter(self.model_after(position, spare).generate(own))
        return [next(answers[position]) for position in positions]

    @staticmethod
    def migrate(state: dict[str, Any]) -> dict[str, Any]:
        """Read a first-release state, which had only LoRAs. Task 0's replaces any it dropped."""
        if not (tasks := state.get("tasks")):
            return state
        kept = [tasks.index(x) if x in tasks else 0 for x in range(tasks[-1] + 1)]
        by_task = {name: [state[name][x] for x in kept] for name in ("experts", "signatures")}
        return by_task | {
            "parents": [0] * len(kept),
            "changes": [None] * len(kept),
            "breadths": kept,
        }
