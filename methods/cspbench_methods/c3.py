"""C3, from "Parameterizing Context", with its T5 teacher."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field, PositiveInt

from cspbench import (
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
            "teacher.lr": 1e-3,
            "teacher.batch_size": 8,
            "teacher.epochs": 6,
            "teacher.dropout": False,
        },
        "paper": {
            **PROMPT_RECIPES["paper"],
            "teacher_model": "google/t5-large-lm-adapt",
            "teacher.optimizer": "adafactor",
            "teacher.lr": 1e-4,
            "teacher.batch_size": 12,
            "teacher.epochs": 150,
            "teacher.first_check": 51,
            "teacher.patience": 5,
            "teacher.dev_score": "decoded",
            "teacher.decay": False,
        },
    }

    class Options(PromptOptions):
        teacher_model: str | None = None
        """A T5 with the student's vocabulary. By default, the run's own checkpoint."""
        teacher: Training = Training(lr=3e-4, batch_size=16, epochs=10, first_check=5)
        threshold: float = Field(default=4.0, ge=0, le=IDENTICAL)
        """How similar another question must be to serve as a demonstration."""
        top_k: PositiveInt = 5

    class State(Method.State):
        prompts: list[Expert] = []
        teacher: Backend

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        backend, options, state = self.backend, self.options, self.state
        if task.position == 0:
            state.teacher = self.new_teacher()
            state.prompts.append(first_prompt(backend, task, options))

        shown = self.demonstrated(task.train, task.train)
        both_ways = task.train + [x for x, bare in zip(shown, task.train, strict=True) if x != bare]
        dev = self.demonstrated(task.dev, task.train)
        state.teacher.train(both_ways, dev, settings=options.teacher)

        if task.position > 0:
            opinions = state.teacher.top_logits(shown, options.top_k)
            lessons = [
                Lesson.of(example, soft=SoftTargets(tokens, logits.softmax(-1)))
                for example, (tokens, logits) in zip(task.train, opinions, strict=True)
            ]
            state.prompts.append(state.prompts[0].copy())
            backend.train_expert(state.prompts[-1], lessons, task.dev, settings=options.prompt)

    def predict(self, questions: Sequence[Question]) -> list[str]:
        prompts = [self.state.prompts[question.task or 0] for question in questions]
        return self.backend.generate(questions, prompts)

    def new_teacher(self) -> Backend:
        teacher = self.backend.pretrained(self.options.teacher_model)
        if teacher.t5.config.vocab_size != self.backend.t5.config.vocab_size:
            raise UserError(f"teacher_model={teacher.name} does not have the student's vocabulary.")
        return teacher

    def demonstrated(self, examples: Sequence[Example], pool: Sequence[Example]) -> list[Example]:
        """Each example with the most similar other one in front of it, if that is close enough."""
        vectors = (self.backend.features([row.text for row in rows]) for rows in (examples, pool))
        place = {example.id: index for index, example in enumerate(pool)}
        shown = []
        for example, similarities in zip(examples, IDENTICAL * cosines(*vectors), strict=True):
            if example.id in place:
                similarities[place[example.id]] = -math.inf
            best = pool[int(similarities.argmax())]
            close = similarities.max() >= self.options.threshold
            text = f"{best.text} | {best.sql} || {example.input}"
            shown.append(replace(example, input=text) if close else example)
        return shown
