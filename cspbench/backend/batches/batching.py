"""Groups inference requests into batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cspbench.values.experts import Expert, Route

MAX_TARGET_TOKENS = 2048
"""The limit for a teacher-forced batch, since each token has logits for the whole vocabulary."""
MAX_LENGTH_RATIO, SHORT_SOURCE = 2, 48
"""On a CPU, a sub-batch's longest source is at most this times its shortest, or a short source."""
CPU_SOURCE_TOKENS, CPU_TARGET_TOKENS = 6144, 480
"""The limits for a sub-batch on a CPU. Its tensors then stay under 32 MB, which malloc reuses."""
CPU_BATCH_TOKENS = 28_000
"""The most source tokens of a batch on a CPU, whose keys and values would set the peak memory."""
MAX_EXPERTS = 64
"""The limit for one batch, since every token goes through each, and the bank copies them."""


@dataclass(frozen=True)
class InferenceRequest:
    """One tokenized input, with its target for teacher forcing and the experts to use."""

    source: list[int]
    target: Sequence[int]
    route: Route | None


def split_by_length(requests: Sequence[InferenceRequest]) -> Iterator[slice]:
    """Split requests, sorted by length, into sub-batches. On a CPU, attention's padding is slow."""
    start = sources = targets = 0
    for end, request in enumerate(requests):
        sources, targets = sources + len(request.source), targets + len(request.target)
        longest = MAX_LENGTH_RATIO * max(SHORT_SOURCE, len(requests[start].source))
        is_full = sources > CPU_SOURCE_TOKENS or targets > CPU_TARGET_TOKENS
        if end > start and (is_full or len(request.source) > longest):
            yield slice(start, end)
            start, sources, targets = end, len(request.source), len(request.target)
    yield slice(start, None)


def batches(
    requests: Sequence[InferenceRequest], size: int, *, on_cpu: bool = False
) -> Iterator[list[int]]:
    """Yield each batch's indices. It has one kind of route, and similar experts and lengths."""
    groups: dict[object, list[int]] = defaultdict(list)
    rank: dict[Expert | None, int] = {}
    order = {}
    for index, request in enumerate(requests):
        first = route.experts[0] if (route := request.route) else None
        order[index] = rank.setdefault(first, len(rank)), len(request.source)
        groups[first and route and (first.kind, first.over, route.exact)].append(index)
    for group in groups.values():
        batch: list[int] = []
        experts: set[Expert] = set()
        tokens = sources = 0
        for index in sorted(group, key=order.__getitem__):
            request = requests[index]
            own = request.route.experts if request.route else ()
            too_many = len(experts.union(own)) > max(MAX_EXPERTS, len(own))
            is_full = len(batch) == size or (on_cpu and sources > CPU_BATCH_TOKENS)
            if batch and (is_full or tokens + len(request.target) > MAX_TARGET_TOKENS or too_many):
                yield batch
                batch, experts, tokens, sources = [], set(), 0, 0
            batch.append(index)
            experts.update(own)
            tokens, sources = tokens + len(request.target), sources + len(request.source)
        yield batch
