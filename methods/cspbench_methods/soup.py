from collections.abc import Sequence
from typing import Literal

from cspbench import Expert, Method, Question, Task
from cspbench_methods.common.options import EXPERT_GRID, PetOptions


class Soup(Method):
    """One module for each task, and their average for every question."""

    title = "Soup"
    recipes = {"small": {"expert.lr": 1e-3}}  # The rate that tuning `l2p` chose.
    grid = EXPERT_GRID

    class Options(PetOptions):
        pet: Literal["adapter", "lora"] = "adapter"

    class State(Method.State):
        start: Expert
        """The initial weights of every module. Averaging needs a shared initialisation."""
        modules: list[Expert] = []

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        if task.position == 0:
            self.backend.train(task.train, task.dev)
            self.state.start = self.backend.new_expert(self.options.kind(self.options.pet))
        self.state.modules.append(self.state.start.copy())
        self.backend.train_expert(self.state.modules[-1], task.train, task.dev)

    def predict(self, questions: Sequence[Question]) -> list[str]:
        first, *rest = modules = self.state.modules
        mean = sum((module.weights for module in rest), first.weights) / len(modules)
        return self.backend.generate(questions, Expert(first.kind, mean))
