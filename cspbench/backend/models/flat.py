"""A model's weights as views of one buffer, and the two ways in which a network reads them.

In one buffer, q, k and v are one matrix, and an optimiser's step is one pass over memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cspbench.backend.kernels import matmul
from cspbench.backend.kernels.base import ParameterBlock, Weight
from cspbench.backend.peft.layouts import PROJECTIONS, upcast


class FlatWeights:
    """The fp32 `master` weights and their `bf16` copy. The blocks' matrices come first in each.

    Weights that the model itself holds in bf16 are never trained, and stay where they are.
    """

    def __init__(self, model: Any, *, bf16: bool) -> None:
        matrices = [
            layer.weight
            for site, layer in model.named_modules()
            if type(layer) is nn.Linear
            and site.rpartition(".")[2] in PROJECTIONS
            and layer.weight.dtype != torch.bfloat16
        ]
        self.parameters: list[Tensor] = list(dict.fromkeys([*matrices, *_master_parameters(model)]))
        starts = [0, *accumulate(x.numel() for x in self.parameters)]
        self.starts = dict(zip(self.parameters, starts, strict=False))
        self.matrices_end = sum(x.numel() for x in matrices)
        self.master = upcast(next(model.parameters()).new_empty(0)).new_empty(starts[-1])
        for parameter in self.parameters:
            parameter.data = self.view(self.master, [parameter]).copy_(parameter.detach())
        self.bf16 = torch.empty_like(self.master, dtype=torch.bfloat16) if bf16 else None

    def holds(self, model: Any) -> bool:
        """Return False if the model has gained a parameter, or one has moved to other memory."""
        base, size = self.master.data_ptr(), self.master.element_size()
        places = {x: (x.data_ptr() - base) / size for x in _master_parameters(model)}
        return places == self.starts

    def sync_bf16(self) -> None:
        if self.bf16 is not None:
            self.bf16.copy_(self.master)

    def view(self, buffer: Tensor, adjacent: Sequence[Tensor], offset: int = 0) -> Tensor:
        """Return these parameters as one stacked tensor, from a buffer that begins at `offset`."""
        start, size = self.starts[adjacent[0]] - offset, sum(x.numel() for x in adjacent)
        return buffer[start : start + size].view(-1, *adjacent[0].shape[1:])


def _master_parameters(model: Any) -> list[Tensor]:
    return [x for x in model.parameters() if x.dtype != torch.bfloat16 and x.numel()]


class FlatGrads:
    """Gradient buffers for flat weights. The matrices' may be bf16."""

    def __init__(self, weights: FlatWeights, *, bf16: bool) -> None:
        self._weights, cut = weights, weights.matrices_end
        precision = torch.bfloat16 if bf16 else None
        self._matrices = torch.zeros_like(weights.master[:cut], dtype=precision)
        self._rest = torch.zeros_like(weights.master[cut:])

    def of(self, adjacent: Sequence[Tensor]) -> Tensor:
        if self._is_matrix(adjacent[0]):
            return self._weights.view(self._matrices, adjacent)
        return self._weights.view(self._rest, adjacent, self._weights.matrices_end)

    def by_parameter(self) -> dict[Tensor, Tensor]:
        """Return the gradient buffer of each parameter that is trained."""
        return {x: self.of([x]) for x in self._weights.parameters if x.requires_grad}

    def clear(self) -> None:
        """Zero the buffers that a backward pass adds to. On a GPU it overwrites one in bf16."""
        for buffer in (self._matrices, self._rest):
            if buffer.is_cpu or buffer.dtype != torch.bfloat16:
                buffer.zero_()

    def add(self, other: "FlatGrads") -> None:
        self._matrices += other._matrices
        self._rest += other._rest

    def blocks(self) -> list[ParameterBlock]:
        """Return the trained parameters, in as few contiguous blocks as possible."""
        weights, end, blocks = self._weights, self._weights.matrices_end, []
        runs = groupby(weights.parameters, lambda x: (x.requires_grad, self._is_matrix(x)))
        for (trained, is_matrix), run in runs:
            if trained:
                first, *_ = members = list(run)
                start, size = weights.starts[first], sum(x.numel() for x in members)
                own, offset = (self._matrices, 0) if is_matrix else (self._rest, end)
                bf16 = None if weights.bf16 is None else weights.bf16.narrow(0, start, size)
                master = weights.master.narrow(0, start, size)
                blocks.append(ParameterBlock(master, own.narrow(0, start - offset, size), bf16))
        return blocks

    def _is_matrix(self, parameter: Tensor) -> bool:
        return self._weights.starts[parameter] < self._weights.matrices_end


class WeightReader(ABC):
    @abstractmethod
    def weight(self, parameter: Tensor) -> Weight:
        """Return a parameter in full precision."""

    @abstractmethod
    def linear(self, x: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        """Multiply by these adjacent matrices in one matmul, with the results concatenated."""

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight(table).value)


@dataclass(frozen=True)
class LiveReader(WeightReader):
    """Reads the parameters themselves, so autograd can differentiate any number of times."""

    substitutes: Mapping[Tensor, Tensor]

    def weight(self, parameter: Tensor) -> Weight:
        return Weight(self.substitutes.get(parameter, parameter))

    def linear(self, x: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        first, *rest = (self.weight(matrix).value for matrix in matrices)
        return F.linear(x, torch.cat([first, *rest]) if rest else first.to(x.dtype))


@dataclass(frozen=True)
class FlatReader(WeightReader):
    """Reads the flat buffers, for one pass. With no `grads`, the backbone is frozen."""

    weights: FlatWeights
    grads: FlatGrads | None = None
    leaves: dict[Tensor, Tensor] = field(default_factory=dict)
    """Maps each autograd leaf of this pass to the buffer that its gradient is added to."""

    def weight(self, parameter: Tensor) -> Weight:
        return self._read(self.weights.master, [parameter])

    def linear(self, x: Tensor, matrices: Sequence[Tensor]) -> Tensor:
        bf16 = self.weights.bf16
        weight = self._read(self.weights.master if bf16 is None else bf16, matrices)
        if bf16 is None and weight.value.dtype != x.dtype:  # The processor has no bf16.
            weight = Weight(weight.value.to(x.dtype))
        return matmul.linear(x, weight)

    def embed(self, tokens: Tensor, table: Tensor) -> Tensor:
        embedded: Tensor = _Embedding.apply(tokens, *self.weight(table))  # type: ignore[no-untyped-call]
        return embedded

    def _read(self, buffer: Tensor, adjacent: Sequence[Tensor]) -> Weight:
        if adjacent[0].dtype == torch.bfloat16:
            return Weight(adjacent[0].detach())
        value = self.weights.view(buffer, adjacent)
        if self.grads is None or not any(x.requires_grad for x in adjacent):
            return Weight(value)
        leaf = value.detach().requires_grad_()
        self.leaves[leaf] = self.grads.of(adjacent)
        return Weight(leaf, self.leaves[leaf])


class _Embedding(torch.autograd.Function):
    """An embedding lookup whose backward pass allocates no gradient as large as the table."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor, grad: Tensor | None) -> Tensor:
        ctx.tokens, ctx.grad = tokens, grad
        return F.embedding(tokens, table)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        ctx.grad.index_add_(0, ctx.tokens, gradients[0])
        return None, None, None
