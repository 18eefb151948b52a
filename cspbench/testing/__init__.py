"""A toy stream and a tiny T5 that learns it in seconds, for testing methods with no download."""

from cspbench.testing.rules import Finding, Report, Rule, check
from cspbench.testing.toy import TOY, after_each_task, toy_config, toy_model

__all__ = [
    "TOY",
    "Finding",
    "Report",
    "Rule",
    "after_each_task",
    "check",
    "toy_config",
    "toy_model",
]
