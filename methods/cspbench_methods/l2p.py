from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from cspbench import Expert, Method, Prediction, Question, Routing, Task
from cspbench_methods.common.options import EXPERT_GRID, PetOptions
from cspbench_methods.common.vectors import by_nearest, cosines, epochs_of

if TYPE_CHECKING:
    from torch import Tensor


class L2p(Method):
    """A fixed pool of keyed experts, which later tasks reuse and overwrite."""

    title = "L2P"
    recipes = {
        "small": {"expert.lr": 1e-3},  # Chosen on dev rows.
        "paper": {
            "backbone.batch_size": 12,
            "backbone.first_check": 71,
            "expert.batch_size": 12,
            "expert.epochs": 200,
            "expert.epochs_without_dev": 71,
            "expert.first_check": 51,
            "expert.patience": 21,
            "expert.restart_optimizer": True,
        },
    }
    grid = EXPERT_GRID

    class Options(PetOptions):
        pet: Literal["lora", "adapter"] = "lora"
        experts_per_task: PositiveInt = 5
        """The pool holds this many experts for each task of the stream."""
        match_weight: NonNegativeFloat = 0.3
        """The weight of the loss that draws a key towards its examples."""
        key_lr: PositiveFloat = 1e-3
        """The keys' learning rate."""

    class State(Method.State):
        experts: list[Expert] = []
        keys: Tensor
        tasks: dict[int, int] = {}
        """The task that last trained each expert. It is reported, and plays no part in routing."""

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        backend, options, state = self.backend, self.options, self.state
        queries = backend.features([example.input for example in task.train])
        if task.position == 0:
            backend.train(task.train, task.dev)
            size = options.experts_per_task * self.task_count
            state.experts = [backend.new_expert(options.kind(options.pet)) for _ in range(size)]
            state.keys = queries.new_empty(size, queries.shape[1]).normal_()

        groups = by_nearest(range(len(queries)), queries, state.keys)
        dev = by_nearest(task.dev, backend.features([row.input for row in task.dev]), state.keys)
        chosen = [index for index, group in enumerate(groups) if group]
        trained = backend.train_experts(
            [state.experts[index] for index in chosen],
            [[task.train[row] for row in groups[index]] for index in chosen],
            [dev[index] for index in chosen],
        )
        for index, outcome in zip(chosen, trained, strict=True):
            state.keys[index] = self.train_key(
                state.keys[index], queries[groups[index]], outcome.best_epoch
            )
            state.tasks[index] = task.position

    def train_key(self, key: Tensor, queries: Tensor, epochs: int) -> Tensor:
        """Return the key after training it on the match loss, which pulls it to its queries."""
        key, options = key.clone(), self.options
        self.backend.minimise_over(
            epochs_of(queries, epochs, options.expert.batch_size, self.rng),
            lambda batch, key: -options.match_weight * cosines(batch, key[None]).sum(),
            {key: options.key_lr},
        )
        return key

    def predict(self, questions: Sequence[Question]) -> list[Prediction]:
        state = self.state
        queries = self.backend.features([question.input for question in questions])
        nearest = cosines(queries, state.keys).argmax(1).tolist()
        answers = self.backend.generate(questions, [state.experts[index] for index in nearest])
        return [
            Prediction(answer, Routing([state.tasks.get(index)], [1.0], selected=True))
            for answer, index in zip(answers, nearest, strict=True)
        ]
