"""Prompt tuning as C3 does it, which `peft` and `c3` share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from cspbench import STANDARD, Expert, Prompt, Task, Training
from cspbench_methods.common.options import FrozenBackboneOptions, paper_training, small_training

if TYPE_CHECKING:
    from cspbench.backend.model import Backend


class PromptOptions(FrozenBackboneOptions):
    prompt_length: PositiveInt = 150
    """The number of vectors in each soft prompt."""
    prompt: Training = STANDARD.but(lr=3.0, batch_size=12, optimizer="adafactor", clip=1)
    """How a prompt is trained on the frozen backbone."""
    joint_optimizer: Literal["adam", "adafactor"] = "adam"
    """The optimizer of the first task, on which the backbone and the prompt train together."""


QUICK_PROMPTS: dict[str, object] = {
    "prompt_length": 20,
    "prompt.batch_size": 4,
    "prompt.epochs": 10,
    "prompt.first_check": 6,
}
PROMPT_RECIPES: dict[str, dict[str, object]] = {
    "quick": QUICK_PROMPTS,
    "small": small_training("prompt"),
    "paper": {
        "joint_optimizer": "adafactor",
        **paper_training(
            "prompt", lr=0.3, epochs=20_000, first_check=1000, check_every=50, patience=10
        ),
    },
}


def first_prompt(backend: Backend, task: Task, options: PromptOptions) -> Expert:
    """Train the backbone together with a prompt, which every later prompt starts from."""
    prompt = backend.new_expert(Prompt(options.prompt_length))
    settings = options.backbone.but(optimizer=options.joint_optimizer)
    backend.train(task.train, task.dev, settings=settings, expert=prompt)
    return prompt
