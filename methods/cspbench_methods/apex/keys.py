"""The losses that shape an expert's key: matching its queries, and contrast with other keys."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cspbench import shuffled_batches
from cspbench_methods.vectors import cosines

if TYPE_CHECKING:
    from torch import Tensor

    from cspbench_methods.apex import Apex
    from cspbench_methods.apex.options import ApexOptions

HIDDEN, PROJECTED = 512, 256


def new_projection(width: int) -> list[Tensor]:
    """The weights and biases of linear, ReLU, linear."""
    from torch import nn

    layers = nn.Linear(width, HIDDEN), nn.Linear(HIDDEN, PROJECTED)
    return [parameter.detach() for layer in layers for parameter in layer.parameters()]


def loss(
    queries: Tensor, keys: list[Tensor], own: int, projection: list[Tensor], options: ApexOptions
) -> Tensor:
    """The match loss is a sum over the batch and the contrastive loss a mean, as in APEX's code."""
    import torch

    def project(x: Tensor) -> Tensor:
        first, first_bias, second, second_bias = projection
        return (x @ first.T + first_bias).relu() @ second.T + second_bias

    match = -cosines(queries, keys[own][None]).sum()
    logits = cosines(project(queries), project(torch.stack(keys))) / options.temperature
    contrast = -logits.log_softmax(1)[:, own].mean()
    return options.match_weight * match + options.mcl_weight * contrast


def train(apex: Apex, own: int, queries: Tensor, epochs: int) -> None:
    """Move one key and the projection. Every other key is a fixed negative."""
    options, keys, projection = apex.options, apex.state.keys, apex.state.projection
    losses = (
        loss(queries[batch], keys, own, projection, options)
        for _ in range(epochs)
        for batch in shuffled_batches(range(len(queries)), options.expert.batch_size, apex.rng)
    )
    rates = {keys[own]: options.key_lr} | dict.fromkeys(projection, options.projection_lr)
    apex.backend.minimise(losses, rates)
