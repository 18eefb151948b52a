"""A step's forward and backward pass: replayed from a CUDA graph, or on a CPU taken in parts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from cspbench.backend.hardware import Hardware
from cspbench.backend.network import Network
from cspbench.backend.packing import Packed, Row, Shape, aligned, pack

Gradients = tuple[Tensor, Sequence[Tensor | None]]
"""A loss, and its gradient for each parameter."""
CPU_TOKENS = 1024
"""About how many source tokens a CPU takes in one pass. More are slower, and take more memory."""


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
            parts = _by_length(rows) if device.type == "cpu" else [rows]
            return reduce(_add, (self._compute(pack(part).to(device)) for part in parts))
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


def _by_length(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Even parts. Attention's grid is as wide as a part's longest row, so like goes with like."""
    total = sum(len(row.source) for row in rows)
    count = max(1, round(total / CPU_TOKENS))
    parts: list[list[Row]] = [[] for _ in range(count)]
    before = 0
    for row in sorted(rows, key=lambda row: len(row.source)):
        parts[before * count // total].append(row)
        before += len(row.source)
    return filter(None, parts)


def _add(total: Gradients, part: Gradients) -> Gradients:
    """Which parameters a loss reaches does not depend on the rows."""
    for held, new in zip(total[1], part[1], strict=True):
        if held is not None and new is not None:
            held += new
    return total[0] + part[0], total[1]


def _roomier(needed: Shape, old: Shape) -> Shape:
    def grown(size: int, before: int) -> int:
        return before if size == before else aligned(size + size // 8)

    return needed._replace(
        source_tokens=grown(needed.source_tokens, old.source_tokens),
        target_tokens=grown(needed.target_tokens, old.target_tokens),
    )
