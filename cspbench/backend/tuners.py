"""peft's tuners, such as IA3 and DoRA, which wrap a model's linear layers."""

import copy
from typing import Any

from torch import nn


def wrap(t5: Any, config: Any) -> None:
    from peft import inject_adapter_in_model

    # Tried on a copy with no weights, so that a refusal leaves the model as it was.
    hollow = {id(x): nn.Parameter(x.to("meta"), x.requires_grad) for x in t5.parameters()}
    trial = inject_adapter_in_model(copy.deepcopy(config), copy.deepcopy(t5, hollow))
    for name, layer in _wrapped(trial):
        if type(layer.get_base_layer()) is not nn.Linear:
            raise ValueError(f"A tuner can wrap only linear layers, and {name} is not one.")
    if getattr(config, "modules_to_save", None):
        raise ValueError("A tuner's modules_to_save are not trained. Set their requires_grad.")
    inject_adapter_in_model(config, t5)


def merge(t5: Any) -> Any:
    """Fold the tuner into its linear layers, which leaves a plain T5."""
    for name, layer in _wrapped(t5):
        layer.merge()
        t5.set_submodule(name, layer.get_base_layer())
    vars(t5).pop("peft_config", None)
    return t5


def _wrapped(t5: Any) -> list[tuple[str, Any]]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [(name, x) for name, x in t5.named_modules() if isinstance(x, BaseTunerLayer)]
