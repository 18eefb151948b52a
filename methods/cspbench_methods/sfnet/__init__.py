"""SFNet, from "Learn from Yesterday"."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, TypeVar

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from cspbench import (
    STANDARD,
    Example,
    Lesson,
    Needs,
    Question,
    Step,
    Task,
    shuffled_batches,
)
from cspbench_methods.common.options import SqlOptions
from cspbench_methods.common.replay import Replay, equal_shares
from cspbench_methods.sfnet.memory import for_student, for_teacher

if TYPE_CHECKING:
    from cspbench.backend.model import Backend

T = TypeVar("T")

QUERY = re.compile(r"select\s.+\sfrom\s+\S", re.IGNORECASE)


class Sfnet(Replay):
    """A self-trained teacher pseudo-labels unlabelled questions for a student that replays."""

    title = "SFNet"
    needs = Needs(replay=True, unlabelled=True)
    recipes = {
        "quick": {
            "memory": 3,
            "teacher_epochs": 6,
            "self_training_epochs": 2,
            "backbone.epochs": 8,
            "backbone.first_check": 6,
        },
        "small": {"teacher_epochs": 6, "self_training_epochs": 6},
        "paper": {
            "teacher_epochs": 20,
            "self_training_epochs": 15,
            "backbone.epochs": 20,
            "backbone.first_check": 11,
            "backbone.patience": 10,
        },
    }

    class Options(Replay.Options, SqlOptions):
        memory: NonNegativeInt = 15
        """How many labelled examples of each task are kept, with as many pseudo-labelled ones."""
        candidates: PositiveInt = 50
        """How many examples of each memory, the closest in schema, the teacher chooses among."""
        pseudo_share: NonNegativeFloat = 0.3
        """The pseudo-labelled examples drawn each epoch, as a share of the other training rows."""
        teacher_epochs: PositiveInt = STANDARD.epochs
        """The most epochs for which the teacher trains on labelled examples alone."""
        self_training_epochs: PositiveInt = STANDARD.epochs
        """The most epochs for which the teacher then trains on its own pseudo-labels too."""

        @property
        def language_reason(self) -> str:
            return "It chooses its memory by SQL keywords and schemas. emr replays any language."

    options: Options

    def learn(self, task: Task) -> None:
        labels = pseudo_labelled(self.teacher(task), task.unlabelled) if task.unlabelled else []
        pseudo = [Lesson.of(label, weight=1.0) for label in labels]
        known = [*task.train, *chain(*self.state.memories)]
        self.backend.train(
            known, task.dev, sampler=lambda _: self.steps([*known, *self.draw(pseudo, len(known))])
        )
        memories, size = self.state.memories, self.options.memory
        if budget := self.options.memory_budget:
            self.fit_budget([*memories, [*task.train, *pseudo]], budget)
        else:
            memories.append(
                for_student(task.train, size, self.rng) + for_student(pseudo, size, self.rng)
            )

    def choose(self, examples: Sequence[Example], size: int) -> list[Example]:
        """Fill a task's share of the budget, half with labelled and half with pseudo-labelled."""
        labelled = [x for x in examples if not isinstance(x, Lesson)]
        pseudo = [x for x in examples if isinstance(x, Lesson)]
        pseudo_size, size = equal_shares([len(pseudo), len(labelled)], size)
        return for_student(labelled, size, self.rng) + for_student(pseudo, pseudo_size, self.rng)

    def teacher(self, task: Task) -> Backend:
        """Return a copy of the student that is trained, and then self-trained, for this task."""
        teacher, options = self.backend.copy(), self.options
        known = list(task.train)
        for memory in self.state.memories:
            size = math.ceil(len(memory) / 2) if options.memory_budget else options.memory
            known += for_teacher(memory, task.unlabelled, options.candidates, size)

        def with_own_labels(_: object) -> list[Step]:
            questions = self.draw(task.unlabelled, len(task.train))
            return self.steps([*known, *pseudo_labelled(teacher, questions)])

        warm_up = options.backbone.but(epochs=options.teacher_epochs)
        self_training = options.backbone.but(epochs=options.self_training_epochs, first_check=1)
        teacher.train(known, task.dev, settings=warm_up)
        teacher.train(known, task.dev, settings=self_training, sampler=with_own_labels)
        return teacher

    def draw(self, pool: Sequence[T], labelled: int) -> list[T]:
        return self.rng.sample(pool, min(len(pool), round(self.options.pseudo_share * labelled)))

    def steps(self, examples: Sequence[Example]) -> list[Step]:
        size = self.options.backbone.batch_size
        return [[batch] for batch in shuffled_batches(examples, size, self.rng)]


def pseudo_labelled(teacher: Backend, questions: Sequence[Question]) -> list[Lesson]:
    """Return the teacher's answers that look like queries, each weighted by its probability."""
    return [
        Lesson(**vars(question), id=f"pseudo/{question.input}", sql=sql, weight=math.exp(score))
        for question, (sql, score) in zip(questions, teacher.search(questions), strict=True)
        if QUERY.match(sql)
    ]
