from collections.abc import Sequence
from typing import Literal

from cspbench import PETS, Expert, Method, Question, Task
from cspbench_methods.warmup import PAPER_WARMUP, WarmupOptions, synthesise


class Sft(Method):
    """Fine-tune on each task in turn, and do nothing about forgetting."""

    recipes = {"paper": PAPER_WARMUP}

    class Options(WarmupOptions):
        pet: Literal["full", "lora", "adapter"] = "full"

    class State(Method.State):
        module: Expert | None = None

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        if task.position == 0 or self.options.pet == "full":
            self.backend.train(task.train + synthesise(self, task), task.dev)
        else:
            self.state.module = self.state.module or self.backend.new_expert(PETS[self.options.pet])
            self.backend.train_expert(self.state.module, task.train, task.dev)

    def predict(self, questions: Sequence[Question]) -> list[str]:
        return self.backend.generate(questions, self.state.module)
