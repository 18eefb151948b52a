from collections.abc import Sequence

from pydantic import PositiveInt

from cspbench import STANDARD, Expert, Method, Prompt, Question, Task, Training
from cspbench_methods.common.options import (
    PROMPT_GRID,
    FrozenBackboneOptions,
    paper_training,
    small_training,
)
from cspbench_methods.common.prompt_tuning import QUICK_PROMPTS


class Progprompt(Method):
    """Each task adds a prompt in front of the frozen earlier ones."""

    title = "ProgPrompt"
    recipes = {
        "quick": QUICK_PROMPTS | {"prompt_length": 10},
        "small": small_training("prompt"),
        "paper": paper_training("prompt", lr=0.3),
    }
    grid = PROMPT_GRID

    class Options(FrozenBackboneOptions):
        prompt_length: PositiveInt = 50
        """The number of vectors in each task's soft prompt."""
        prompt: Training = STANDARD.but(lr=3.0, batch_size=8, weight_decay=1e-5)
        """How each prompt is trained."""
        prompts_crowd_input: bool = False
        """Count prompts against `max_input_tokens`, which is what made the published runs fail."""

    class State(Method.State):
        prompts: list[Expert] = []
        """Newest first."""

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        if task.position == 0:
            self.backend.train(task.train, task.dev)
        kind = Prompt(self.options.prompt_length, self.options.prompts_crowd_input)
        prompt = self.backend.new_expert(kind, over=self.state.prompts)
        self.backend.train_expert(prompt, task.train, task.dev, settings=self.options.prompt)
        self.state.prompts.insert(0, prompt)

    def predict(self, questions: Sequence[Question]) -> list[str]:
        return self.backend.generate(questions, self.state.prompts[0])
