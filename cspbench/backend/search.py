"""Beam search with a KV cache. One beam is greedy search.

It follows the rules of transformers' `generate` with a length penalty of 1. A question's beams
are the query positions of one attention call, so they share the source's keys. Their own keys are
never reordered: each beam remembers which slot its ancestor wrote at each step, and masks the rest.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cspbench.backend import kernels
from cspbench.backend.hardware import Hardware
from cspbench.backend.network import Network
from cspbench.backend.packing import PAD, Packed, aligned
from cspbench.settings import Decoding


class Found(NamedTuple):
    tokens: list[int]
    log_probability: float


def search(network: Network, batch: Packed, settings: Decoding, hardware: Hardware) -> list[Found]:
    """Shapes are fixed within a leg of steps. Between legs, finished questions leave."""
    leg = 32 if hardware.graphs else 4
    beams = _Beams(network, batch, settings)
    found: dict[int, Found] = {}
    for start in range(0, settings.max_tokens, leg):
        end = min(start + leg, settings.max_tokens)
        beams.make_room(min(aligned(end), settings.max_tokens))
        step = hardware.repeated(beams.step)
        for _ in range(start, end):
            step()
            if not beams.open.any():
                break
        found |= beams.retire()
        if len(found) == batch.shape.examples:
            break
    return [found[question] for question in range(batch.shape.examples)]


class _Beams:
    """The state of a search. Its tensors are [question, ...], and `step` changes them in place."""

    def __init__(self, network: Network, batch: Packed, settings: Decoding) -> None:
        self.network, self.settings = network, settings
        count, width, device = batch.shape.examples, settings.beams, batch.gates.device
        self.end_token = network.t5.config.eos_token_id
        self.bias = network.position_bias(network.t5.decoder, settings.max_tokens)
        self.slots = torch.arange(width, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)

        self.question = torch.arange(count, device=device)
        self.gates = batch.gates
        self.source_mask, self.memory = _one_row_each(network, batch)
        self.cache = [[x[:, :, :0] for x in pair] for pair in self.memory]
        self.latest = torch.full((count, width), PAD, device=device)
        self.tokens = torch.zeros(count, width, 0, dtype=torch.long, device=device)
        self.ancestors = self.tokens.clone()
        # The beams start alike, so only the first may be continued.
        self.scores = kernels.mask(self.slots == 0).repeat(count, 1)
        self.finished_scores = torch.full((count, width), -torch.inf, device=device)
        self.best_tokens = self.tokens[:, 0].clone()
        self.best_log_probability = torch.zeros(count, device=device)
        self.open = torch.ones(count, dtype=torch.bool, device=device)

    def make_room(self, length: int) -> None:
        if extra := length - self.tokens.shape[2]:
            self.tokens = F.pad(self.tokens, (0, extra))
            self.best_tokens = F.pad(self.best_tokens, (0, extra))
            self.ancestors = F.pad(self.ancestors, (0, extra), value=-1)
            for pair in self.cache:
                pair[:] = [F.pad(x, (0, 0, 0, extra * len(self.slots))) for x in pair]

    def retire(self) -> dict[int, Found]:
        """Remove the finished questions and return their answers."""
        done = ~self.open
        answers = (x[done].tolist() for x in (self.best_tokens, self.best_log_probability))
        found = {}
        for question, tokens, score in zip(self.question[done].tolist(), *answers, strict=True):
            length = tokens.index(self.end_token) + 1 if self.end_token in tokens else len(tokens)
            found[question] = Found(tokens[:length], score)
        if found:
            self._keep(self.open.nonzero()[:, 0])
        return found

    def _keep(self, rows: Tensor) -> None:
        shared = ("bias", "slots", "position")
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and name not in shared:
                setattr(self, name, value.index_select(0, rows))
        for pair in (*self.memory, *self.cache):
            pair[:] = [x.index_select(0, rows) for x in pair]

    def step(self) -> None:
        width, length = len(self.slots), self.position + 1
        log_probabilities = self._next_logits().float().log_softmax(-1)
        too_short = self.position < self.settings.min_tokens
        log_probabilities[:, :, self.end_token].masked_fill_(too_short, -torch.inf)
        # Twice the width, so that enough remain when every beam's best token ends it.
        totals = (self.scores[:, :, None] + log_probabilities).flatten(1)
        scores, choices = totals.topk(2 * width)
        vocabulary = log_probabilities.shape[2]
        parents, latest = choices // vocabulary, choices % vocabulary
        tokens = _pick(self.tokens, parents).index_copy_(2, self.position, latest[:, :, None])
        ends = (latest == self.end_token) | (length == self.settings.max_tokens)
        self._finish(tokens[:, :width], scores[:, :width], ends[:, :width] & self.open[:, None])

        scores, kept = scores.masked_fill(ends, -torch.inf).topk(width)
        self.scores.copy_(scores)
        self.latest.copy_(latest.gather(1, kept))
        self.tokens.copy_(_pick(tokens, kept))
        self.ancestors.copy_(_pick(self.ancestors, parents.gather(1, kept)))
        self.open &= scores[:, 0] / length > self.finished_scores[:, -1]
        # Scores only fall, so past this point no length could give a beam the best mean.
        self.open &= scores[:, 0] / self.settings.max_tokens > self.finished_scores[:, 0]
        self.position += 1

    def _finish(self, tokens: Tensor, scores: Tensor, ends: Tensor) -> None:
        """Rank the beams that just ended, by their mean log-probability, among those before."""
        means = (scores / (self.position + 1)).masked_fill(~ends, -torch.inf)
        top, beam = means.max(1, keepdim=True)
        better = top > self.finished_scores[:, :1]
        self.best_tokens.copy_(_pick(tokens, beam)[:, 0].where(better, self.best_tokens))
        best = scores.gather(1, beam)[:, 0]
        self.best_log_probability.copy_(best.where(better[:, 0], self.best_log_probability))
        merged = torch.cat([self.finished_scores, means], dim=1)
        self.finished_scores.copy_(merged.topk(len(self.slots)).values)

    def _next_logits(self) -> Tensor:
        """[question, beam, vocabulary]"""
        count, width, room = self.ancestors.shape
        self.ancestors.index_copy_(2, self.position, self.slots.expand(count, -1)[:, :, None])
        visible = self.ancestors[:, None, :, :, None] == self.slots
        distances = self.bias.index_select(1, self.position)[:, :, :room, None]
        bias = kernels.rounded(distances + kernels.mask(visible)).flatten(3)
        written = self.position * width + self.slots

        def split(x: Tensor) -> Tensor:
            return x.view(count, width, self.network.heads, -1).transpose(1, 2)

        def attend(q: Tensor, pair: list[Tensor], bias: Tensor) -> Tensor:
            heads = self.network.attend(split(q), pair[0], pair[1], bias)
            return heads.transpose(1, 2).reshape(count * width, -1)

        def within(block: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            for cached, new in zip(self.cache[block], (k, v), strict=True):
                cached.index_copy_(2, written, split(new).to(cached.dtype))
            return attend(q, self.cache[block], bias)

        def across(block: int, q: Tensor) -> Tensor:
            return attend(q, self.memory[block], self.source_mask)

        gates = self.gates[:, None].expand(-1, width, -1).flatten(0, 1)
        logits = self.network.decode(self.latest.flatten(), gates, within, across)
        return logits.view(count, width, -1)


def _pick(rows: Tensor, beams: Tensor) -> Tensor:
    """From [question, beam, step], the given beams of each question."""
    return rows.gather(1, beams[:, :, None].expand(-1, -1, rows.shape[2]))


def _one_row_each(network: Network, batch: Packed) -> tuple[Tensor, list[list[Tensor]]]:
    """Encode the packed sources, then give each a row of its own, so that it can leave alone."""
    source, count = batch.source, batch.shape.examples
    lengths = source.grid_example[source.grid_example >= 0].bincount(minlength=count)[:, None]
    positions = torch.arange(batch.shape.source_width, device=lengths.device)
    present = positions < lengths
    rows = source._replace(grid_token=(lengths.cumsum(0) - lengths + positions) * present)
    memory = [
        [rows.to_grid(x, network.heads).contiguous() for x in pair]
        for pair in network.memory(network.encode(batch), batch)
    ]
    return kernels.rounded(kernels.mask(present))[:, None, None], memory
