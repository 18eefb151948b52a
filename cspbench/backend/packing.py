"""Lays a batch out with almost no padding.

Linear layers see one flat list of tokens. Attention alone needs a rectangle, so for it the tokens
are gathered into a grid whose rows each hold as many whole examples as fit. An example has the
same row in the source grid and the target grid, which is what cross-attention needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

PAD = 0
"""T5's padding token, which also starts the decoder."""
ALIGN = 16
"""Sizes are multiples of this: kernels are faster, and fewer have to be compiled."""


@dataclass(frozen=True)
class Row:
    """One example as numbers. A source begins with a `PAD` for each prompt vector."""

    source: Sequence[int]
    target: Sequence[int] = ()
    gates: Sequence[float] = ()
    """Its weight on each expert of the bank."""
    weight: float = 1.0
    """Multiplies the loss of each target token."""
    soft: tuple[ArrayLike, ArrayLike] | None = None
    """Candidates and their probabilities at each position, in place of the target's tokens."""


class Shape(NamedTuple):
    examples: int = 0
    rows: int = 0
    source_tokens: int = 0
    source_width: int = 0
    target_tokens: int = 0
    target_width: int = 0
    candidates: int = 1


class Side(NamedTuple):
    """The sources or the targets of a batch."""

    tokens: Tensor
    example: Tensor
    position: Tensor
    cell: Tensor
    """For each token, its place in the flattened grid."""
    grid_token: Tensor
    """For each cell, the token that it holds."""
    grid_example: Tensor
    """For each cell, its example, or -1 where it is empty."""

    def to_grid(self, x: Tensor, heads: int) -> Tensor:
        """[token, feature] to [row, head, position, feature]."""
        cells = x.index_select(0, self.grid_token.flatten())
        return cells.view(*self.grid_token.shape, heads, -1).transpose(1, 2)

    def from_grid(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(2).flatten(0, 1).index_select(0, self.cell)

    def sees(self, other: Side) -> Tensor:
        """[row, 1, own cell, other's cell]: whether the two belong to one example."""
        return self.grid_example[:, None, :, None] == other.grid_example[:, None, None, :]


class Packed(NamedTuple):
    shape: Shape
    source: Side
    target: Side
    """What the decoder reads: each target, one token late."""
    labels: Tensor
    """[token, candidate]"""
    label_weights: Tensor
    """Zero for padding."""
    gates: Tensor
    """[example, expert]"""

    def tensors(self) -> Iterator[Tensor]:
        yield from (*self.source, *self.target, self.labels, self.label_weights, self.gates)

    def to(self, device: torch.device) -> Packed:
        source, target = (Side(*(x.to(device) for x in s)) for s in (self.source, self.target))
        rest = (x.to(device) for x in (self.labels, self.label_weights, self.gates))
        return Packed(self.shape, source, target, *rest)


def aligned(size: int) -> int:
    return -(-size // ALIGN) * ALIGN


def pack(rows: Sequence[Row], at_least: Shape | None = None) -> Packed:
    """Pack the rows in their order, into a shape no smaller than `at_least`."""
    least = at_least or Shape()
    source_width = max(least.source_width, aligned(max(len(row.source) for row in rows)))
    target_width = max(least.target_width, aligned(max(len(row.target) for row in rows)))
    places = _first_fit(rows, source_width, target_width)
    needed = Shape(
        examples=len(rows),
        rows=1 + max(place.row for place in places),
        source_tokens=aligned(sum(len(row.source) for row in rows)),
        source_width=source_width,
        target_tokens=aligned(sum(len(row.target) for row in rows)),
        target_width=target_width,
        candidates=max(np.shape(row.soft[0])[1] if row.soft else 1 for row in rows),
    )
    shape = Shape(*map(max, needed, least))
    source = _side(
        [row.source for row in rows],
        [place.row * source_width + place.source for place in places],
        shape.source_tokens,
        (shape.rows, source_width),
    )
    target = _side(
        [[PAD, *row.target][:-1] for row in rows],
        [place.row * target_width + place.target for place in places],
        shape.target_tokens,
        (shape.rows, target_width),
    )
    gates = torch.zeros(shape.examples, len(rows[0].gates))
    gates[: len(rows)] = torch.tensor([row.gates for row in rows])
    return Packed(shape, source, target, *_labels(rows, shape), gates)


class _Place(NamedTuple):
    row: int
    source: int
    target: int


def _first_fit(rows: Sequence[Row], source_width: int, target_width: int) -> list[_Place]:
    free: list[_Place] = []
    places = {}
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index].source)):
        source, target = len(rows[index].source), len(rows[index].target)
        for place in free:
            if place.source + source <= source_width and place.target + target <= target_width:
                break
        else:
            place = _Place(len(free), 0, 0)
            free.append(place)
        places[index] = place
        free[place.row] = _Place(place.row, place.source + source, place.target + target)
    return [places[index] for index in range(len(rows))]


def _side(
    sequences: Sequence[Sequence[int]], starts: Sequence[int], size: int, grid: tuple[int, int]
) -> Side:
    lengths = [len(sequence) for sequence in sequences]
    tokens = np.concatenate([np.array(sequence, np.int64) for sequence in sequences])
    example = np.repeat(np.arange(len(sequences)), lengths)
    position = np.concatenate([np.arange(length) for length in lengths])
    cell = np.repeat(starts, lengths) + position
    grid_token, grid_example = np.zeros(grid, np.int64), np.full(grid, -1, np.int64)
    grid_token.flat[cell] = np.arange(len(tokens))
    grid_example.flat[cell] = example
    flat = (np.pad(values, (0, size - len(tokens))) for values in (tokens, example, position, cell))
    return Side(*map(torch.from_numpy, (*flat, grid_token, grid_example)))


def _labels(rows: Sequence[Row], shape: Shape) -> tuple[Tensor, Tensor]:
    labels = np.zeros((shape.target_tokens, shape.candidates), np.int64)
    weights = np.zeros(labels.shape, np.float32)
    start = 0
    for row in rows:
        candidates, probabilities = row.soft or (np.array(row.target)[:, None], 1.0)
        span = np.s_[start : start + len(row.target), : np.shape(candidates)[1]]
        labels[span] = candidates
        weights[span] = row.weight * np.asarray(probabilities)
        start += len(row.target)
    return torch.from_numpy(labels), torch.from_numpy(weights)
