"""APEX's options. Each ablation in the paper is one of them."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from cspbench_methods.warmup import WarmupOptions


class ApexOptions(WarmupOptions):
    warmup: Literal["llm", "templates", "none"] = "templates"
    pet: Literal["lora", "adapter"] = "lora"
    experts_per_task: PositiveInt = 5

    routing: Literal["both", "select", "fuse"] = "both"
    gamma: float = 1.6
    """The z-score above which the best expert answers alone."""
    calibrate: float | None = Field(default=None, ge=0, le=1)
    """Instead set gamma after each task, so that this share of its dev questions is selected."""
    top_n: PositiveInt = 3
    fusion: Literal["average", "exact"] = "average"
    """The paper averages the experts' parameters. "exact" averages their outputs."""

    match_weight: NonNegativeFloat = 0.3
    mcl_weight: NonNegativeFloat = 0.1
    temperature: PositiveFloat = 0.07
    key_lr: PositiveFloat = 1e-3
    projection_lr: PositiveFloat = 1e-5
