"""Runs several experts in one batch.

Each example has a gate on each expert. The experts' projections are stacked into two thin
matrices, so no weights are built for an example, and an expert outside the batch costs nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cspbench.backend.layouts import layout, unflatten
from cspbench.experts import Expert, Fusion, Lora, Prompt


def prompt_length(expert: Expert | None) -> int:
    """How many positions of the encoder's input an expert takes."""
    if expert is None or not isinstance(expert.kind, Prompt):
        return 0
    return sum(len(prompt.weights) for prompt in (expert, *expert.over))


class Bank:
    """Experts of one kind, stacked. With none, it leaves the backbone as it is."""

    def __init__(self, t5: Any, experts: Sequence[Expert] = (), *, exact: bool = True) -> None:
        self._exact = exact
        self._first = experts[0] if experts else None
        self._sites: dict[str, dict[str, Tensor]] = {}
        if self._first is None:
            return
        stacked = torch.stack([expert.weights.flatten() for expert in experts])
        for name, tensor in unflatten(stacked, layout(self._first.kind, t5)).items():
            site, _, part = name.rpartition(".")
            self._sites.setdefault(site, {})[part] = tensor.contiguous()
        if isinstance(self._first.kind, Fusion):
            if len(experts) > 1:
                raise ValueError("Fusion layers are trained and used one at a time.")
            self._adapters = Bank(t5, self._first.over)

    def prompts(self, gates: Tensor) -> Tensor | None:
        """[example, position, feature], from gates of [example, expert]."""
        if self._first is None or "prompt" not in self._sites:
            return None
        vectors = self._sites["prompt"]["vectors"]
        mixed = (gates[:, :, None, None] * vectors).sum(1)
        frozen = [prompt.weights.expand(len(gates), -1, -1) for prompt in self._first.over]
        return torch.cat([mixed, *frozen], dim=1)

    def add(self, site: str, x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
        """`y` plus what the experts at this site make of `x`. Gates are [token, expert]."""
        if self._first is None or site not in self._sites:
            return y
        kind, parts = self._first.kind, self._sites[site]
        if isinstance(kind, Fusion):
            return y + _fuse(x, parts, self._adapters._sites[site])
        hidden = _down(x, parts)
        gates = gates.to(hidden.dtype)
        if not self._exact:
            hidden = (hidden * gates[:, :, None]).sum(1, keepdim=True)
        if isinstance(kind, Lora):
            gated = (hidden * gates[:, :, None]).flatten(1)
            return torch.addmm(y, gated, parts["up"].flatten(0, 1), alpha=kind.alpha / kind.rank)
        gated = (hidden.relu() * gates[:, :, None]).flatten(1)
        return y + gated @ parts["up"].flatten(0, 1) + gates @ parts["up_bias"]


def _down(x: Tensor, parts: dict[str, Tensor]) -> Tensor:
    """[token, expert, rank]"""
    bias = parts["down_bias"].flatten() if "down_bias" in parts else None
    hidden: Tensor = F.linear(x, parts["down"].flatten(0, 1), bias)
    return hidden.view(len(x), *parts["down"].shape[:2])


def _fuse(h: Tensor, fusion: dict[str, Tensor], adapters: dict[str, Tensor]) -> Tensor:
    changes = torch.einsum("ter,erf->tef", _down(h, adapters).relu(), adapters["up"])
    changes = changes + adapters["up_bias"]
    # Qh·Kz is (KᵀQh)·z, and V commutes with the weighted sum, so no matrix meets each adapter.
    query = F.linear(h, fusion["query"][0], fusion["query_bias"][0]) @ fusion["key"][0]
    attention = (changes * query[:, None]).sum(-1).softmax(-1)
    return F.linear((attention[:, :, None] * changes).sum(1), fusion["value"][0])
