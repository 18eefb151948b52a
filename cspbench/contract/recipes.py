"""The budgets that a run can have. Each is the same for every method."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class RowLimits(NamedTuple):
    """The most rows kept of each task. Unlabelled questions follow `train`."""

    train: int
    dev: int
    test: int


@dataclass(frozen=True)
class Recipe:
    model: str
    rows: RowLimits | None = None
    options: Mapping[str, object] = field(default_factory=dict)
    caps_synthetic_rows: bool = True
    """Whether the cap on training rows also holds for the rows that a method writes itself."""


DECODER_LR_SCALE = 0.1
"""Learning rates are given for T5. A decoder-only model has smaller weights, so it scales them."""
DECODER_OPTIONS = {"decoding.batch_size": 64}
DECODER_ADAPT_RANK = 16
"""The default `adapt_rank` of a method that fine-tunes the backbone once, so has no `later_lr`."""

RECIPES = {
    "quick": Recipe(
        model="google-t5/t5-small",
        rows=RowLimits(train=40, dev=12, test=30),
        options={
            "backbone.later_lr": None,
            "backbone.batch_size": 8,
            "backbone.epochs": 10,
            "backbone.first_check": 6,
            "expert.lr": 5e-3,
            "expert.batch_size": 2,
            "expert.epochs": 10,
            "expert.first_check": 6,
            "decoding.beams": 1,
            "decoding.batch_size": 64,
        },
    ),
    "small": Recipe(
        model="google-t5/t5-small",
        rows=RowLimits(train=400, dev=100, test=250),
        options={
            "backbone.lr": 2e-3,
            "backbone.batch_size": 8,
            "backbone.epochs": 6,
            "backbone.first_check": 6,
            # A row costs an expert less, and it needs more steps to learn a task.
            "expert.batch_size": 4,
            "expert.epochs": 10,
            "expert.first_check": 10,
            "decoding.beams": 1,
        },
        caps_synthetic_rows=False,
    ),
    "standard": Recipe(model="google-t5/t5-base"),
    "paper": Recipe(
        model="google/t5-base-lm-adapt",
        options={
            "backbone.lr": 1e-4,
            "backbone.batch_size": 8,
            "backbone.epochs": 150,
            "backbone.first_check": 51,
            "backbone.check_every": 1,
            "backbone.patience": 11,
            "backbone.dev_score": "decoded",
            "backbone.decay": False,
            "backbone.dropout": True,
            "expert.lr": 1e-3,
            "expert.batch_size": 8,
            "expert.epochs": 300,
            "expert.first_check": 52,
            "expert.check_every": 1,
            "expert.patience": 31,
            "expert.dev_score": "decoded",
            "expert.decay": False,
            "expert.dropout": True,
            # The papers' 5 to 256 tokens include the decoder's start token.
            "decoding.min_tokens": 4,
            "decoding.max_tokens": 255,
        },
    ),
}
