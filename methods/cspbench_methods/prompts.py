"""Prompt tuning as C3 does it, which `peft` and `c3` share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from cspbench import Expert, Method, Prompt, Task, Training

if TYPE_CHECKING:
    from cspbench.backend.model import Backend


class PromptOptions(Method.Options):
    prompt_length: PositiveInt = 150
    prompt: Training = Training(
        lr=0.3,
        batch_size=12,
        epochs=40,
        first_check=20,
        check_every=2,
        optimizer="adafactor",
        clip=1,
        decay=False,
    )
    joint_optimizer: Literal["adam", "adafactor"] = "adam"
    """For the first task, on which backbone and prompt train together."""


QUICK_PROMPTS: dict[str, object] = {
    "prompt_length": 20,
    "prompt.lr": 3.0,
    "prompt.batch_size": 4,
    "prompt.epochs": 10,
    "prompt.first_check": 6,
    "prompt.decay": True,
    "prompt.dropout": False,
}
PROMPT_RECIPES: dict[str, dict[str, object]] = {
    "quick": QUICK_PROMPTS,
    "paper": {
        "joint_optimizer": "adafactor",
        "prompt.epochs": 20_000,
        "prompt.first_check": 1000,
        "prompt.check_every": 50,
        "prompt.patience": 10,
        "prompt.dev_score": "decoded",
    },
}


def first_prompt(backend: Backend, task: Task, options: PromptOptions) -> Expert:
    """Train the backbone together with a prompt, which every later prompt starts from."""
    prompt = backend.new_expert(Prompt(options.prompt_length))
    settings = options.backbone.but(optimizer=options.joint_optimizer)
    backend.train(task.train, task.dev, settings=settings, expert=prompt)
    return prompt
