"""The built-in methods. They import torch only when they run, so that listing them is quick."""

from cspbench import Method, hookimpl
from cspbench_methods.apex import Apex
from cspbench_methods.sft import Sft


@hookimpl
def cspbench_methods() -> list[type[Method]]:
    return [Apex, Sft]
