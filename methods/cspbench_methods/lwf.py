"""LwF, from "Learning without Forgetting"."""

from pydantic import NonNegativeFloat, PositiveFloat

from cspbench import Method, Task, Teacher
from cspbench_methods.common.shared_module import SFT_RECIPES


class Lwf(Method):
    """Fine-tune, and stay near what the previous model predicts on the new task's rows."""

    title = "LwF"
    recipes = SFT_RECIPES
    grid = {"strength": (0.1, 0.3, 1.0)}

    class Options(Method.Options):
        strength: NonNegativeFloat = 1.0
        """The paper's lambda: the weight of the KL divergence from the previous model."""
        temperature: PositiveFloat = 2.0
        """The softmax temperature of both models in that KL divergence."""

    options: Options

    def learn(self, task: Task) -> None:
        options, teacher = self.options, None
        if task.position > 0:
            # A `Teacher` multiplies its term by the temperature's square, and LwF does not.
            weight = options.strength / options.temperature**2
            teacher = Teacher(self.backend.copy(), temperature=options.temperature, weight=weight)
        self.backend.train(task.train, task.dev, teacher=teacher)
