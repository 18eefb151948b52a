"""The kernels for a CPU. They are plain torch, arranged for oneDNN and the processor's caches.

oneDNN takes up to 2 ms and 1 MB to prepare each new shape of matmul, and remembers only so many.
So every size is rounded up to one of a few values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cspbench.backend.batches.packing import Array, Places, Shape, Side, round_up
from cspbench.backend.kernels import cpu_attention, matmul
from cspbench.backend.kernels.base import (
    AdamStep,
    Attend,
    Kernels,
    KVCache,
    Moments,
    ParameterBlock,
    SourceKV,
    T5Attentions,
    Weight,
)
from cspbench.backend.kernels.cpu_kv_cache import CpuKVCache
from cspbench.backend.kernels.plain import ALIGN, PlainKernels, adamw

SOURCE_STEP, TARGET_STEP = 64, 32
"""A batch's tokens are padded to a multiple of these, or of more in a large batch."""
ADAM_SPAN = 2**17
"""How many weights for each thread are updated at once, so that their casts stay in the cache."""


@dataclass(frozen=True)
class CpuKernels(PlainKernels):
    name = "cpu"
    prepacks_weights = matmul.HAS_ONEDNN

    def for_dropout(self) -> Kernels:
        """Random numbers are drawn for padding too, so other sizes would change what is dropped."""
        return PlainKernels()

    def min_shape(self, sources: Array, targets: Array) -> Shape:
        return Shape(
            source_tokens=round_up(sources.sum(), SOURCE_STEP * (1 + sources.sum() // 2048)),
            target_tokens=round_up(targets.sum(), TARGET_STEP),
            source_width=round_up(sources.max(), ALIGN),
            target_width=round_up(targets.max(), ALIGN),
        )

    def index(self, sources: Array, targets: Array, shape: Shape) -> Places:
        return [], []

    def self_attention(self, side: Side, bias: Tensor, *, causal: bool, dropout: float) -> Attend:
        assert not dropout
        return cpu_attention.self_attention(side, bias, causal=causal)

    def cross_attention(self, target: Side, source: Side, heads: int, dropout: float) -> Attend:
        assert not dropout
        return cpu_attention.cross_attention(target, source, heads)

    def kv_cache(self, source: Side, memory: SourceKV, bias: Tensor) -> KVCache[T5Attentions]:
        return CpuKVCache(source, memory, bias)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.shape[1] > 1:
            return super().cross_entropy(logits, labels)
        losses: Tensor = _CrossEntropy.apply(logits, labels[:, 0].long())  # type: ignore[no-untyped-call]
        return losses

    def add_norm(
        self, x: Tensor, change: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        if not torch.is_grad_enabled():
            total, _, normed = _add_norm(x, change, weight.value, eps)
            return total, normed
        total, normed = _AddNorm.apply(x, change, weight.value, eps)  # type: ignore[no-untyped-call]
        return total, normed

    def adam(self, blocks: Sequence[ParameterBlock], moments: Moments, step: AdamStep) -> Tensor:
        def spans(x: Tensor) -> tuple[Tensor, ...]:
            return torch.split(x.view(-1), ADAM_SPAN * torch.get_num_threads())

        grads = (x.float() for block in blocks for x in spans(block.grad))
        norm = torch.stack([x @ x for x in grads]).sum().sqrt()
        divisor, count = ((norm + 1e-6) / step.clip).clamp(min=1), norm.new_full((), step.number)
        how = [count], step.lr, step.weight_decay, divisor if divisor > 1 else None
        for (weights, grad, bf16), pair in zip(blocks, moments, strict=True):
            tensors = weights, grad, *pair, weights if bf16 is None else bf16
            for own, gradient, first, second, rounded in zip(*map(spans, tensors), strict=True):
                adamw([own], [gradient.to(own.dtype)], [(first, second)], *how)
                rounded.copy_(own)
        return norm


def _add_norm(
    x: Tensor, change: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    total = x.clone() if change is None else x + change
    scale = torch.linalg.vector_norm(total, dim=1, keepdim=True)
    scale = scale.square_().div_(total.shape[1]).add_(eps).rsqrt_()
    return total, scale, matmul.autocast((total * scale).mul_(weight))


class _AddNorm(torch.autograd.Function):
    """The residual sum and its RMS norm, in half the passes over memory that autograd takes."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, change: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        total, scale, normed = _add_norm(x, change, weight, eps)
        # If the squares overflowed, the gradient is NaN as autograd's is, and training stops.
        ctx.save_for_backward(total, scale.masked_fill_(scale == 0, torch.nan), weight)
        ctx.set_materialize_grads(False)
        ctx.change = None if change is None else change.dtype
        return total, normed

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (d_total, d_normed), (total, scale, weight) = gradients, ctx.saved_tensors
        d_weight = None
        if d_normed is not None:
            scaled = d_normed.to(total.dtype, copy=True).mul_(scale)
            products = scaled * total
            d_weight = products.sum(0) if ctx.needs_input_grad[2] else None
            along = products.mul_(weight).sum(1, keepdim=True).mul_(scale.square() / -len(weight))
            own = scaled.mul_(weight).addcmul_(total, along)
            d_total = own if d_total is None else own.add_(d_total)
        return d_total, ctx.change and d_total.to(ctx.change), d_weight, None


class _CrossEntropy(torch.autograd.Function):
    """Its backward pass turns the log-probabilities into the gradient, and allocates no more."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.log_probs, ctx.places = logits.log_softmax(-1), (torch.arange(len(labels)), labels)
        losses: Tensor = -ctx.log_probs[ctx.places][:, None]
        return losses

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (weights,), log_probs = gradients, ctx.log_probs
        del ctx.log_probs
        # A probability near 1 would lose its distance from 1 if it were rounded first.
        of_labels = log_probs[ctx.places].expm1() * weights[:, 0]
        return log_probs.exp_().mul_(weights).index_put_(ctx.places, of_labels), None
