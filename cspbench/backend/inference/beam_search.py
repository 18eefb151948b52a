"""Beam search with a KV cache (`KVCache` in kernels/base.py). One beam is greedy search.

It follows the rules of transformers' `generate` with a length penalty of 1.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cspbench.backend import graphs
from cspbench.backend.batches.packing import DeviceBatch, round_up
from cspbench.backend.kernels import matmul
from cspbench.backend.kernels.plain import MASKED, mask
from cspbench.backend.models.backbone import Network
from cspbench.backend.process import release_freed_memory
from cspbench.values.settings import Decoding

STEPS_BETWEEN_SYNCS = 4
"""Checking whether any question is unfinished makes the CPU wait for the GPU."""
CPU_QUESTION_STEP = 4
"""On a CPU, a batch shrinks to a multiple of this, since each new size of matmul is slow once."""
CPU_BEAMS_AT_ONCE = 64
"""A CPU normalises this many beams' logits at a time, so that they stay in its cache."""
CPU_LARGE_KV_CACHE = 2**14
"""Past this many tokens in all beams, the memory that the cache has outgrown is given back."""


class Hypothesis(NamedTuple):
    tokens: list[int]
    log_probability: float


def search(
    network: Network[Any, Any], parts: Sequence[DeviceBatch], settings: Decoding, leave: int = 0
) -> list[list[Hypothesis]]:
    """Return each question's best beam, and with `settings.check` its others too, best first.

    The search stops once at most `leave` questions are unfinished, and those get no beams.
    Shapes are fixed for a segment of steps. Between segments, finished questions leave the batch.
    The sub-batches in `parts` share every matmul, and each has its own KV cache.
    """
    beams, limit = _BeamSearch(network, parts, settings), settings.max_tokens
    hardware = network.backbone.hardware
    # Each segment is captured as a CUDA graph, so a GPU has few.
    ends = [32, 64, 96, 144, *range(256, limit, 256)] if hardware.graphs else range(4, limit, 4)
    found: dict[int, list[Hypothesis]] = {}
    start = 0
    for end in [*(end for end in ends if end < limit), limit]:
        # Growing by a share of the length leaves fewer holes in a CPU's heap than even steps do.
        spare = 16 if hardware.graphs else max(16, 2 ** (end - 1).bit_length() // 4)
        beams.grow_to(min(round_up(end, spare), limit))
        if hardware.graphs and start == 0:
            graphs.warm_up(beams.step)
            start = 1
        replay = graphs.capture(beams.step, hardware) if hardware.graphs and start < end else None
        step = replay or beams.step
        for length in range(start + 1, end + 1):
            step()
            if not (hardware.graphs and length % STEPS_BETWEEN_SYNCS) and not beams.open.any():
                break
        found |= beams.pop_finished()
        if int(beams.open.sum()) <= leave:
            break
        start = end
    return [found.get(question, []) for question in range(sum(len(x.gates) for x in parts))]


class _BeamSearch:
    """The state of a search. Its tensors are [question, ...], and `step` changes them in place."""

    def __init__(
        self, network: Network[Any, Any], parts: Sequence[DeviceBatch], settings: Decoding
    ) -> None:
        self.network, self.settings = network, settings
        self.sizes = [len(part.gates) for part in parts]
        count, width, device = sum(self.sizes), settings.beams, parts[0].gates.device
        self.end_token = network.backbone.end_token
        prefilled = [network.prefill(part, settings.max_tokens) for part in parts]
        self.kv_caches = [kv_cache for _, kv_cache in prefilled]
        self.slots = torch.arange(width, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)

        self.question = torch.arange(count, device=device)
        self.gates = matmul.autocast(torch.cat([part.gates for part in parts]))
        self.latest = torch.cat([x for x, _ in prefilled]).long()[:, None].repeat(1, width)
        self.tokens = torch.zeros(count, width, 0, dtype=torch.long, device=device)
        self.ancestors = self.tokens.clone()
        # The beams start alike, so only the first may be continued.
        self.scores = mask(self.slots == 0).repeat(count, 1)
        self.finished_scores = torch.full((count, width), -torch.inf, device=device)
        self.wanted = width if settings.check else 1
        self.best_tokens = self.tokens[:, : self.wanted].clone()
        self.best_log_probability = self.finished_scores[:, : self.wanted].clone()
        self.open = torch.ones(count, dtype=torch.bool, device=device)

    def grow_to(self, length: int) -> None:
        if extra := length - self.tokens.shape[2]:
            self.tokens = F.pad(self.tokens, (0, extra))
            self.best_tokens = F.pad(self.best_tokens, (0, extra))
            self.ancestors = F.pad(self.ancestors, (0, extra), value=-1)
            for kv_cache in self.kv_caches:
                kv_cache.grow(extra * len(self.slots))
            if self.tokens.is_cpu and self.tokens.numel() > CPU_LARGE_KV_CACHE:
                release_freed_memory()

    def pop_finished(self) -> dict[int, list[Hypothesis]]:
        """Remove the finished questions and return their answers."""
        done = ~self.open
        answers = (x[done].tolist() for x in (self.best_tokens, self.best_log_probability))
        found = {}
        for question, *beams in zip(self.question[done].tolist(), *answers, strict=True):
            best, *others = (Hypothesis(self._trim(x), y) for x, y in zip(*beams, strict=True))
            found[question] = [best, *(x for x in others if x.log_probability > MASKED / 2)]
        if found:
            self._keep_open()
        return found

    def _trim(self, tokens: list[int]) -> list[int]:
        return tokens[: tokens.index(self.end_token) + 1] if self.end_token in tokens else tokens

    def _keep_open(self) -> None:
        kept = self.open
        if kept.is_cpu:  # A finished question that stays no longer changes its answers.
            kept = kept | ((~kept).cumsum(0) <= -int(kept.sum()) % CPU_QUESTION_STEP)
        if kept.all():
            return
        remaining = [part.nonzero()[:, 0] for part in kept.split(self.sizes)]
        for kv_cache, own in zip(self.kv_caches, remaining, strict=True):
            kv_cache.keep(own)
        self.kv_caches = list(compress(self.kv_caches, map(len, remaining)))
        self.sizes = [len(own) for own in remaining if len(own)]
        rows = kept.nonzero()[:, 0]
        for name, value in vars(self).items():
            if isinstance(value, Tensor) and name not in ("slots", "position"):
                setattr(self, name, value.index_select(0, rows))

    def step(self) -> None:
        width, length = len(self.slots), self.position + 1
        logits = self._next_logits()
        size = -(-CPU_BEAMS_AT_ONCE // width) if logits.is_cpu else len(logits)
        found = map(self._candidates, logits.split(size), self.scores.split(size))
        scores, choices = (torch.cat(pieces) for pieces in zip(*found, strict=True))
        parents, latest = choices // logits.shape[2], choices % logits.shape[2]
        tokens = _pick(self.tokens, parents).index_copy_(2, self.position, latest[:, :, None])
        ends = (latest == self.end_token) | (length == self.settings.max_tokens)
        self._finish(tokens[:, :width], scores[:, :width], ends[:, :width] & self.open[:, None])

        scores, kept = scores.masked_fill(ends, -torch.inf).topk(width)
        self.scores.copy_(scores)
        self.latest.copy_(latest.gather(1, kept))
        self.tokens.copy_(_pick(tokens, kept))
        self.ancestors.copy_(_pick(self.ancestors, parents.gather(1, kept)))
        self.open &= scores[:, 0] / length > self.finished_scores[:, -1]
        # Scores only fall, so past this point no length could lift a beam among the best.
        self.open &= (
            scores[:, 0] / self.settings.max_tokens > self.finished_scores[:, self.wanted - 1]
        )
        self.position += 1

    def _candidates(self, logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = logits.log_softmax(-1, torch.float32)
        too_short = self.position < self.settings.min_tokens
        log_probs[:, :, self.end_token].masked_fill_(too_short, -torch.inf)
        # Twice the width, so that enough remain when every beam's best token ends it.
        return _best_continuations(scores, log_probs, 2 * len(self.slots))

    def _finish(self, tokens: Tensor, scores: Tensor, ends: Tensor) -> None:
        """Rank the beams that just ended, by their mean log-probability, among those before."""
        means = (scores / (self.position + 1)).masked_fill(~ends, -torch.inf)
        best = torch.cat([self.finished_scores[:, : self.wanted], means], 1).topk(self.wanted)[1]
        self.best_tokens.copy_(_pick(torch.cat([self.best_tokens, tokens], 1), best))
        sums = torch.cat([self.best_log_probability, scores.masked_fill(~ends, -torch.inf)], 1)
        self.best_log_probability.copy_(sums.gather(1, best))
        merged = torch.cat([self.finished_scores, means], dim=1)
        self.finished_scores.copy_(merged.topk(len(self.slots)).values)

    def _next_logits(self) -> Tensor:
        """Run one decoder step, and return logits as [question, beam, vocabulary]."""
        count, width, _ = self.ancestors.shape
        self.ancestors.index_copy_(2, self.position, self.slots.expand(count, -1)[:, :, None])
        states = zip(self.ancestors.split(self.sizes), self.open.split(self.sizes), strict=True)
        steps = [x.at(self.position, *own) for x, own in zip(self.kv_caches, states, strict=True)]
        rows = [size * width for size in self.sizes]
        gates = self.gates[:, None].expand(-1, width, -1).flatten(0, 1)
        logits = self.network.step(self.latest.flatten(), gates, steps, rows)
        return logits.view(count, width, -1)


def _pick(rows: Tensor, beams: Tensor) -> Tensor:
    """Select these beams of each question from a tensor of [question, beam, step]."""
    return rows.gather(1, beams[:, :, None].expand(-1, -1, rows.shape[2]))


def _best_continuations(scores: Tensor, log_probs: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each question's `k` best sums of a beam's score and a token's, with flat indices.

    It is exact, in two stages: the best k lie in the k chunks with the best maxima.
    """
    count, width, vocabulary = log_probs.shape
    size = math.gcd(vocabulary, 128)
    maxima = (log_probs.view(count, width, -1, size).amax(3) + scores[:, :, None]).flatten(1)
    chunks = maxima.topk(min(k, maxima.shape[1])).indices
    totals = log_probs.view(count, -1, size).gather(1, chunks[:, :, None].expand(-1, -1, size))
    totals = totals + scores.gather(1, chunks // (vocabulary // size))[:, :, None]
    best, inner = totals.flatten(1).topk(k)
    return best, chunks.gather(1, inner // size) * size + inner % size
