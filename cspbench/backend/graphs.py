"""CUDA graphs: record a step once, and replay it with no Python.

All graphs share one pool of memory, so a step must leave its results in tensors made before it,
and those must outlive the graph.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

Step = Callable[[], None]


class _Recorder:
    def __init__(self, card: int) -> None:
        self.stream = torch.cuda.Stream(card)
        self.pool: Any = torch.cuda.MemPool()
        self.first: torch.cuda.CUDAGraph | None = None
        """Kept, so that the pool is never without a graph and given up."""


_recorder = cache(_Recorder)


def warm_up(step: Step) -> None:
    """Take the step where it will be recorded, so that libraries set themselves up beforehand."""
    stream = _recorder(torch.cuda.current_device()).stream
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)


def record(step: Step) -> Step:
    """Recording runs nothing."""
    recorder, graph = _recorder(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which waits for the device and empties the allocator each time.
    with torch.cuda.stream(recorder.stream):
        graph.capture_begin(pool=recorder.pool.id, capture_error_mode="relaxed")
        try:
            step()
        finally:
            graph.capture_end()
    recorder.first = recorder.first or graph
    return graph.replay
