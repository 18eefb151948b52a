"""Trains one set of weights through the whole stream: the backbone's, or one shared module's."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import model_validator

from cspbench import Example, Expert, Method, Question, Task, Training
from cspbench_methods.common.options import PetOptions

SFT_RECIPES: dict[str, dict[str, object]] = {"small": {"backbone.later_lr": 3e-4}}
"""The rate that tuning `sft` chose, for the methods that also fine-tune with no replay."""


class SharedModule(Method):
    """The base of `sft`, `ewc` and the other methods whose `pet` is "full" by default."""

    recipes = SFT_RECIPES

    class Options(PetOptions):
        # Restores `later_lr`, which `ExpertOptions` leaves out.
        backbone: Training = Method.Options.model_fields["backbone"].default
        pet: Literal["full", "lora", "adapter"] = "full"
        """What is trained after the first task: the whole model, or one shared module."""

    class State(Method.State):
        module: Expert | None = None

    options: Options
    state: State

    def train(self, task: Task, examples: Sequence[Example], **hooks: Any) -> None:
        """Train what `pet` names, with the `hooks` that `Backend.train` takes."""
        backend, options, state = self.backend, self.options, self.state
        if options.pet == "full":
            backend.train(examples, task.dev, **hooks)
            return
        if state.module is None:
            backend.train(examples, task.dev)
            state.module = backend.new_expert(options.kind(options.pet))
        backend.train_expert(state.module, examples, task.dev, **hooks)

    def predict(self, questions: Sequence[Question]) -> list[str]:
        return self.backend.generate(questions, self.state.module)

    @staticmethod
    def migrate(state: dict[str, Any]) -> dict[str, Any]:
        """Read a state that `ewc` or `a-gem` saved before they could train a module."""
        return {"module": None} | state


class GradientOptions(SharedModule.Options):
    """For a method that works on the gradients of the weights that `pet` names."""

    @model_validator(mode="after")
    def _has_its_gradients(self) -> Self:
        if self.pet == "full" and (self.adapt_rank or self.quantize):
            raise ValueError(
                "with pet=full it works on every weight's gradient, which "
                f"{'quantize' if self.quantize else 'adapt_rank'} does not give. "
                "Use --set pet=lora, and it works on one LoRA's"
            )
        return self
