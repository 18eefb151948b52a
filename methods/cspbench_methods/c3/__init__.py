"""C3, from "Parameterizing Context"."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from pydantic import Field, NonNegativeInt

from cspbench import (
    STANDARD,
    Example,
    Expert,
    Lesson,
    Method,
    Needs,
    Question,
    SoftTargets,
    Task,
    Training,
    UserError,
)
from cspbench_methods.c3 import llm_teacher
from cspbench_methods.prompts import PROMPT_RECIPES, PromptOptions, first_prompt
from cspbench_methods.vectors import cosines

if TYPE_CHECKING:
    from cspbench.backend.model import Backend

IDENTICAL = 5
"""The top of the scale of similarity between questions."""


class C3(Method):
    """One prompt for each task, distilled from a teacher that sees demonstrations."""

    needs = Needs(task_id=True)
    recipes = {
        **PROMPT_RECIPES,
        "quick": {
            **PROMPT_RECIPES["quick"],
            "teacher.batch_size": 8,
            "teacher.epochs": 6,
            "teacher.first_check": 5,
            "teacher.check_every": 1,
        },
        "paper": {
            **PROMPT_RECIPES["paper"],
            "teacher_model": "google/t5-large-lm-adapt",
            "teacher.optimizer": "adafactor",
            "teacher.lr": 1e-4,
            "teacher.batch_size": 12,
            "teacher.epochs": 150,
            "teacher.first_check": 51,
            "teacher.check_every": 1,
            "teacher.patience": 5,
            "teacher.dev_score": "decoded",
            "teacher.decay": False,
            "teacher.dropout": True,
        },
    }
    with_llm = {"teacher_kind": "llm"}

    class Options(PromptOptions):
        teacher_kind: Literal["t5", "llm"] = "t5"
        teacher_model: str | None = None
        """A T5 with the student's vocabulary. By default, the run's own checkpoint."""
        teacher: Training = STANDARD
        threshold: float = Field(default=4.0, ge=0, le=IDENTICAL)
        """How similar another question must be to serve as a demonstration."""
        demonstrations: NonNegativeInt = 4
        """The most that an LLM is shown. A T5 is shown one."""
        top_k: int = Field(default=5, ge=1, le=20)

        @property
        def uses_llm(self) -> bool:
            return self.teacher_kind == "llm"

    class State(Method.State):
        prompts: list[Expert] = []
        teacher: Backend | None = None

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        backend, options, state = self.backend, self.options, self.state
        if task.position == 0:
            state.teacher = None if options.uses_llm else self.new_teacher()
            state.prompts.append(first_prompt(backend, task, options))
        if state.teacher:
            self.tutor(state.teacher, task)
        if task.position > 0:
            state.prompts.append(state.prompts[0].copy())
            lessons = self.lessons(task.train)
            backend.train_expert(state.prompts[-1], lessons, task.dev, settings=options.prompt)

    def predict(self, questions: Sequence[Question]) -> list[str]:
        prompts = [self.state.prompts[question.task or 0] for question in questions]
        return self.backend.generate(questions, prompts)

    def new_teacher(self) -> Backend:
        teacher = self.backend.pretrained(self.options.teacher_model)
        if teacher.t5.config.vocab_size != self.backend.t5.config.vocab_size:
            raise UserError(f"teacher_model={teacher.name} does not have the student's vocabulary.")
        return teacher

    def tutor(self, teacher: Backend, task: Task) -> None:
        """Fine-tune the T5 teacher on each example, with and without its demonstration."""
        shown = self.demonstrated(task.train, task.train)
        both_ways = task.train + [x for x, bare in zip(shown, task.train, strict=True) if x != bare]
        dev = self.demonstrated(task.dev, task.train)
        teacher.train(both_ways, dev, settings=self.options.teacher)

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        options, teacher = self.options, self.state.teacher
        if teacher is None:
            shown = self.similar(examples, examples, options.demonstrations)
            return llm_teacher.lessons(self, examples, shown, options.top_k)
        opinions = teacher.top_logits(self.demonstrated(examples, examples), options.top_k)
        return [
            Lesson.of(example, soft=SoftTargets(tokens, logits.softmax(-1)))
            for example, (tokens, logits) in zip(examples, opinions, strict=True)
        ]

    def demonstrated(self, examples: Sequence[Example], pool: Sequence[Example]) -> list[Example]:
        """Each example with the most similar other one in front of it, if that is close enough."""
        return [
            replace(x, input="".join(f"{y.text} | {y.sql} || " for y in shown) + x.input)
            for x, shown in zip(examples, self.similar(examples, pool, 1), strict=True)
        ]

    def similar(
        self, examples: Sequence[Example], pool: Sequence[Example], count: int
    ) -> list[list[Example]]:
        """For each example, the most similar others in the pool that are close enough."""
        vectors = (self.backend.features([row.text for row in rows]) for rows in (examples, pool))
        place = {example.id: index for index, example in enumerate(pool)}
        shown = []
        for example, similarities in zip(examples, IDENTICAL * cosines(*vectors), strict=True):
            if example.id in place:
                similarities[place[example.id]] = -math.inf
            best = similarities.argsort(descending=True, stable=True)[:count].tolist()
            shown.append([pool[x] for x in best if similarities[x] >= self.options.threshold])
        return shown
