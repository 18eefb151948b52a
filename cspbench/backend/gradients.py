"""One forward and backward pass, replayed from a CUDA graph where there is a GPU."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from cspbench.backend.hardware import Hardware
from cspbench.backend.network import Network
from cspbench.backend.packing import Packed, Row, Shape, aligned, pack

Gradients = tuple[Tensor, Sequence[Tensor | None]]
"""A loss, and its gradient for each parameter."""


def differentiate(loss: Tensor, parameters: Sequence[Tensor]) -> Gradients:
    return loss.detach(), torch.autograd.grad(loss, parameters, allow_unused=True)


class PackedGradients:
    def __init__(
        self, network: Callable[[], Network], parameters: Sequence[Tensor], hardware: Hardware
    ) -> None:
        self._hardware = hardware
        # Not a method: a graph that referred to its owner would hold GPU memory until collected.
        self._compute = partial(_compute, network, parameters, hardware)
        self._shape = Shape()
        self._recorded: tuple[Packed, Callable[[], Gradients]] | None = None

    def __call__(self, rows: Sequence[Row]) -> Gradients:
        device = self._hardware.device
        if not self._hardware.graphs:
            return self._compute(pack(rows).to(device))
        batch = pack(rows, self._shape)
        if self._recorded is None or batch.shape != self._shape:
            # The shape only grows, and with room to spare, so it settles within a few steps.
            self._shape = _roomier(batch.shape, self._shape)
            inputs = pack(rows, self._shape).to(device)
            self._recorded = inputs, self._hardware.repeated(partial(self._compute, inputs))
        else:
            for held, new in zip(self._recorded[0].tensors(), batch.tensors(), strict=True):
                held.copy_(new)
        return self._recorded[1]()


def _compute(
    network: Callable[[], Network], parameters: Sequence[Tensor], hardware: Hardware, batch: Packed
) -> Gradients:
    with hardware.autocast():
        loss = network().loss(batch)
    return differentiate(loss, parameters)


def _roomier(needed: Shape, old: Shape) -> Shape:
    def grown(size: int, before: int) -> int:
        return before if size == before else aligned(size + size // 8)

    return needed._replace(
        source_tokens=grown(needed.source_tokens, old.source_tokens),
        target_tokens=grown(needed.target_tokens, old.target_tokens),
    )
