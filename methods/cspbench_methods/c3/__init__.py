"""C3, from "Parameterizing Context"."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from cspbench import (
    STANDARD,
    Example,
    Expert,
    Lesson,
    Method,
    Needs,
    Question,
    Reply,
    Sampling,
    SoftTargets,
    Task,
    Training,
    UserError,
)
from cspbench.llm import FEW
from cspbench_methods.c3 import llm_teacher
from cspbench_methods.common import sql_prompting
from cspbench_methods.common.options import PROMPT_GRID
from cspbench_methods.common.prompt_tuning import PROMPT_RECIPES, PromptOptions, first_prompt
from cspbench_methods.common.vectors import cosines

if TYPE_CHECKING:
    from cspbench.backend.model import Backend

MAX_SIMILARITY = 5


class C3(Method):
    """One prompt for each task, distilled from a teacher that sees demonstrations."""

    title = "C3"
    needs = Needs(task_id=True)
    recipes = {
        **PROMPT_RECIPES,
        "quick": {
            **PROMPT_RECIPES["quick"],
            "teacher.later_lr": None,
            "teacher.batch_size": 8,
            "teacher.epochs": 6,
            "teacher.first_check": 5,
            "teacher.check_every": 1,
        },
        "small": {
            **PROMPT_RECIPES["small"],
            "teacher.lr": 2e-3,
            "teacher.batch_size": 8,
            "teacher.epochs": 6,
            "teacher.first_check": 6,
        },
        "paper": {
            **PROMPT_RECIPES["paper"],
            "demonstrations": 1,
            "teacher_model": "google/t5-large-lm-adapt",
            "teacher.optimizer": "adafactor",
            "teacher.lr": 1e-4,
            "teacher.batch_size": 12,
            "teacher.epochs": 300,
            "teacher.first_check": 20,
            "teacher.check_every": 5,
            "teacher.clip": 1,
            "teacher.patience": 5,
            "teacher.dev_score": "decoded",
            "teacher.decay": False,
            "teacher.dropout": True,
        },
    }
    with_llm = {"teacher_kind": "llm"}
    grid = PROMPT_GRID

    class Options(PromptOptions):
        teacher_kind: Literal["t5", "llm"] = "t5"
        """"t5" is a second model that is fine-tuned task after task, and "llm" is `--llm`."""
        teacher_model: str | None = None
        """The teacher's checkpoint, with the student's vocabulary. By default, `--model`."""
        teacher: Training = STANDARD.but(later_lr=STANDARD.lr)
        """How the teacher is fine-tuned."""
        threshold: float = Field(default=4.0, ge=0, le=MAX_SIMILARITY)
        """How similar another question must be, from 0 to 5, to serve as a demonstration."""
        demonstrations: NonNegativeInt = 4
        """The most demonstrations shown to an LLM teacher. A fine-tuned teacher is shown one."""
        top_k: int = Field(default=5, ge=0, le=20)
        """How many of the teacher's top tokens form a soft target. 0 means hard targets."""
        teacher_max_tokens: PositiveInt = 256
        """The most tokens in an LLM teacher's reply."""
        teacher_thinking: bool = False
        """Whether a reasoning LLM may think first. Raise `teacher_max_tokens` with it."""

        @model_validator(mode="after")
        def _has_targets(self) -> Self:
            if not self.top_k and not self.uses_llm:
                raise ValueError("only an LLM teacher can have top_k=0")
            return self

        @property
        def uses_llm(self) -> bool:
            return self.teacher_kind == "llm"

        @property
        def required_language(self) -> str | None:
            return "sql" if self.uses_llm else None

        @property
        def language_reason(self) -> str:
            return "Its LLM teacher is shown a schema and writes SQL. Use --set teacher_kind=t5."

    class State(Method.State):
        prompts: list[Expert] = []
        teacher: Backend | None = None

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        backend, options, state = self.backend, self.options, self.state
        if task.position == 0:
            if options.uses_llm:  # Fail before training if it gives no log-probabilities.
                self.ask_llm(task.train[:1])
            state.teacher = None if options.uses_llm else self.new_teacher(task)
            state.prompts.append(first_prompt(backend, task, options))
        if state.teacher:
            self.train_teacher(state.teacher, task)
        if task.position > 0:
            state.prompts.append(state.prompts[0].copy())
            lessons = self.lessons(task.train)
            backend.train_expert(state.prompts[-1], lessons, task.dev, settings=options.prompt)

    def predict(self, questions: Sequence[Question]) -> list[str]:
        prompts = [self.state.prompts[question.task or 0] for question in questions]
        return self.backend.generate(questions, prompts)

    def new_teacher(self, task: Task) -> Backend:
        student = self.backend
        teacher = student.pretrained(self.options.teacher_model)
        alike = all(teacher.tokens(x.target) == student.tokens(x.target) for x in task.train)
        if not alike or teacher.vocabulary_size != student.vocabulary_size:
            raise UserError(f"teacher_model={teacher.name} does not have the student's vocabulary.")
        return teacher

    def train_teacher(self, teacher: Backend, task: Task) -> None:
        """Fine-tune the teacher on each example, with and without its demonstration."""
        shown = self.with_demonstration(task.train, task.train)
        both_ways = task.train + [x for x, bare in zip(shown, task.train, strict=True) if x != bare]
        dev = self.with_demonstration(task.dev, task.train)
        teacher.train(both_ways, dev, settings=self.options.teacher)

    def lessons(self, examples: Sequence[Example]) -> list[Lesson]:
        options, teacher = self.options, self.state.teacher
        if teacher is None:
            return llm_teacher.lessons(self, examples, self.ask_llm(examples))
        top = teacher.top_logits(self.with_demonstration(examples, examples), options.top_k)
        return [
            Lesson.of(example, soft=SoftTargets(tokens, logits.softmax(-1)), summed=True)
            for example, (tokens, logits) in zip(examples, top, strict=True)
        ]

    def ask_llm(self, examples: Sequence[Example]) -> list[Reply]:
        """Ask the LLM about each example, with the most similar others as demonstrations."""
        options = self.options
        sampling = Sampling(
            top_logprobs=options.top_k,
            max_tokens=options.teacher_max_tokens,
            thinking=options.teacher_thinking,
        )
        shown = self.similar(examples, examples, options.demonstrations)
        prompts = [sql_prompting.prompt(*pair) for pair in zip(examples, shown, strict=True)]
        answers = self.llm.ask(prompts, sampling, may_fail=FEW)
        if sampling.top_logprobs and any(x.text and not x.tokens for x in answers):
            raise UserError(
                f"{self.name} learns from log-probabilities, and the LLM's server gives none. "
                "Use one that does, such as vLLM or llama.cpp, or --set top_k=0 for hard targets."
            )
        return answers

    def with_demonstration(
        self, examples: Sequence[Example], pool: Sequence[Example]
    ) -> list[Example]:
        """Put the most similar other example before each input, if it passes `threshold`."""
        return [
            replace(x, input="".join(f"{y.text} | {y.target} || " for y in shown) + x.input)
            for x, shown in zip(examples, self.similar(examples, pool, 1), strict=True)
        ]

    def similar(
        self, examples: Sequence[Example], pool: Sequence[Example], count: int
    ) -> list[list[Example]]:
        """Return for each example the `count` most similar others that pass `threshold`."""
        vectors = (self.backend.features([row.text for row in rows]) for rows in (examples, pool))
        index_of = {example.id: index for index, example in enumerate(pool)}
        matrix, shown = MAX_SIMILARITY * cosines(*vectors), []
        for example, similarities in zip(examples, matrix, strict=True):
            if example.id in index_of:
                similarities[index_of[example.id]] = -math.inf
            best = similarities.argsort(descending=True, stable=True)[:count].tolist()
            shown.append([pool[x] for x in best if similarities[x] >= self.options.threshold])
        return shown
