"""A toy stream and a tiny T5 that learns it in seconds, for testing methods with no download."""

from cspbench.testing.toy import TOY, after_each_task, toy_config, toy_model

__all__ = ["TOY", "after_each_task", "toy_config", "toy_model"]
