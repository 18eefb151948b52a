"""Linear layers and dropout, which use torch's own operations on every device."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cspbench.backend.kernels.base import Weight

HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
CPU_ROWS_AT_ONCE = 2048
"""A CPU adds to a gradient in fp32 in pieces, so that nothing as large as the LM head is made."""


def autocast_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that autocast would give this tensor for a matmul."""
    return torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else x.dtype


def autocast(x: Tensor) -> Tensor:
    """Cast as autocast would, but only once for a tensor that several matmuls read."""
    return x.to(autocast_dtype(x))


def linear(x: Tensor, weight: Weight) -> Tensor:
    """Return x Wᵀ. The weight's gradient goes to `weight.grad`, with no second derivative."""
    output: Tensor = _Linear.apply(autocast(x), *weight)  # type: ignore[no-untyped-call]
    return output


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


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return output


def _matmul(x: Tensor, weight: Tensor) -> Tensor:
    # torch sends fp32 matmuls to MKL, which runs at half of oneDNN's speed on AMD processors.
    if HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32:
        return onednn_linear(x, weight)
    return x @ weight.T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, grad: Tensor | None) -> Tensor:
        ctx.save_for_backward(None if grad is None else x, weight)
        ctx.grad = grad
        return _matmul(x, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, None]:
        (gradient,), (x, weight), grad = gradients, ctx.saved_tensors, ctx.grad
        if grad is not None and grad.dtype == torch.bfloat16 and grad.is_cpu:
            grad.addmm_(gradient.T, x)
        elif grad is not None and grad.dtype == torch.bfloat16:
            torch.mm(gradient.T, x, out=grad)  # A CUDA graph takes a step in one pass.
        elif grad is not None:
            rows = CPU_ROWS_AT_ONCE if grad.is_cpu else len(grad)
            for own, part in zip(grad.split(rows), gradient.T.split(rows), strict=True):
                own.add_(_matmul(part, x.T))
        return _matmul(gradient, weight.T) if ctx.needs_input_grad[0] else None, None, None
