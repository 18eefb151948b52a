"""Options, tuning grids and recipe entries that several methods share."""

from typing import Self

from pydantic import model_validator

from cspbench import STANDARD, ExpertOptions, Method, Training

# The three trials that `cspbench tune` gives a method whose learning rate matters most.
BACKBONE_GRID = {"backbone.later_lr": (1e-4, 3e-4, 1e-3)}
EXPERT_GRID = {"expert.lr": (1e-3, 3e-3, 6e-3)}
PROMPT_GRID = {"prompt.lr": (0.3, 1.0, 3.0)}


def small_training(option: str) -> dict[str, object]:
    """Return recipe entries that train `option` for as many steps as `small` gives an expert."""
    return {f"{option}.batch_size": 4, f"{option}.epochs": 10, f"{option}.first_check": 10}


def paper_training(option: str, **changes: object) -> dict[str, object]:
    """Return recipe entries that train `option` as APEX's code trains a LoRA, with `changes`."""
    schedule = {"epochs": 300, "first_check": 52, "check_every": 1, "patience": 31}
    settings = {**schedule, "dev_score": "decoded", "decay": False, "dropout": True, **changes}
    return {f"{option}.{name}": value for name, value in settings.items()}


class FrozenBackboneOptions(Method.Options):
    """For a method with no LoRA that freezes its backbone after the first task: no `later_lr`."""

    backbone: Training = STANDARD


class SqlOptions(Method.Options):
    """For a method that works only on SQL streams."""

    @property
    def required_language(self) -> str | None:
        return "sql"


class PetOptions(ExpertOptions):
    """For a method that lets the user choose its parameter-efficient tuning (PET) module."""

    pet: str = "lora"
    """The kind of module that is trained."""

    @model_validator(mode="after")
    def _only_a_lora_is_sized(self) -> Self:
        for name in ("rank", "alpha", "layers"):
            if self.pet != "lora" and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} is for pet=lora, and has no effect with pet={self.pet}")
        return self
