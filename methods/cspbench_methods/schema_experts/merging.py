"""Compares and merges LoRA experts by their updates, downᵀ·up, without building those.

Factors cannot stand in for updates: many pairs of factors give the same one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING

from cspbench import Expert

if TYPE_CHECKING:
    from torch import Tensor

    from cspbench.backend.model import Backend

    Factors = list[tuple[Tensor, Tensor]]
    """For each layer, views of down [rank, input] and up [rank, output]."""


def closest(backend: Backend, experts: Mapping[int, Expert]) -> tuple[int, int]:
    """The pair whose updates are the least distance apart, in order."""
    factors = {key: _factors(backend, expert) for key, expert in experts.items()}
    sizes = {key: _inner(one, one) for key, one in factors.items()}

    def squared_distance(pair: tuple[int, int]) -> float:
        i, j = pair
        return sizes[i] + sizes[j] - 2 * _inner(factors[i], factors[j])

    return min(combinations(experts, 2), key=squared_distance)


def mean(backend: Backend, experts: Sequence[Expert], shares: Sequence[float]) -> Expert:
    """The expert of the same rank that is nearest to the weighted mean of these updates."""
    import torch

    merged = experts[0].copy()
    weights = shares
    for (down, up), *parts in zip(*(_factors(backend, x) for x in (merged, *experts)), strict=True):
        downs, ups = zip(*parts, strict=True)
        basis, mix = torch.linalg.qr(torch.cat(downs).T)
        weighted = torch.cat([weight * one for weight, one in zip(weights, ups, strict=True)])
        left, values, right = torch.linalg.svd(mix @ weighted, full_matrices=False)
        # `up` takes all the scale, as in a new expert, so that every rank can still learn.
        kept = min(len(down), len(values))
        up.zero_()
        down[:kept], up[:kept] = (basis @ left).T[:kept], (values[:, None] * right)[:kept]
    return merged


def _factors(backend: Backend, expert: Expert) -> Factors:
    tensors = backend.tensors(expert)
    sites = [name.removesuffix(".down") for name in tensors if name.endswith(".down")]
    return [(tensors[f"{site}.down"], tensors[f"{site}.up"]) for site in sites]


def _inner(one: Factors, other: Factors) -> float:
    pairs = zip(one, other, strict=True)
    return float(sum(((a @ c.T) * (b @ d.T)).sum() for (a, b), (c, d) in pairs))
