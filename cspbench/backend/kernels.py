"""The operations that take most of the time, in their fast and their plain forms."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

MASKED = -1e9
"""Finite, so that a row of padding gives numbers and not NaN."""

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return product


class _OneDnnLinear(torch.autograd.Function):
    """torch sends fp32 products to MKL, which runs at half of oneDNN's speed on AMD processors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _onednn(x, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gradient,), (x, weight) = gradients, ctx.saved_tensors
        for_x, for_weight = ctx.needs_input_grad
        return (
            _onednn(gradient, weight.T) if for_x else None,
            _onednn(gradient.T, x.T) if for_weight else None,
        )


def linear(x: Tensor, weight: Tensor, *, plain: bool) -> Tensor:
    if plain or not (_HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32):
        return F.linear(x, weight)
    if torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight)
    product: Tensor = _OneDnnLinear.apply(x, weight)  # type: ignore[no-untyped-call]
    return product


def rounded(x: Tensor) -> Tensor:
    """As autocast would have it, for a tensor that several products read."""
    return x.bfloat16() if torch.is_autocast_enabled(x.device.type) else x


def dropout(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    if not x.is_cpu:
        return F.dropout(x, rate)
    # A CPU draws random numbers one at a time, so each draw is cut into four.
    draws = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    noise = draws.view(torch.int16)[: x.numel()].view(x.shape)
    kept = noise >= round(rate * 2**16) - 2**15
    return x * kept.to(x.dtype).div_(1 - rate)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, rate: float, *, plain: bool) -> Tensor:
    """T5's unscaled attention, on tensors of [row, head, position, feature]."""
    bias = bias.to(q.dtype)
    # Fused kernels have no second derivative, and at these lengths the CPU's is the slower.
    if plain or q.is_cpu:
        return dropout((q @ k.mT + bias).softmax(-1), rate) @ v
    # cuDNN's kernel is left out because it plans anew for each shape.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, bias, dropout_p=rate, scale=1.0)


def mask(allowed: Tensor) -> Tensor:
    """An attention bias that hides what is not allowed."""
    return ~allowed * MASKED
