"""The device, its precision, and CUDA graphs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Generic, TypeVar

import torch

from cspbench.errors import RunError, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bf16: bool = False
    graphs: bool = False
    """Whether steps keep a fixed shape, to be recorded once and replayed."""

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    @property
    def precision(self) -> str:
        return "bf16" if self.bf16 else "fp32"

    def autocast(self) -> AbstractContextManager[object]:
        # A cached cast would be replayed by a graph after the weights have changed.
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def repeated(self, step: Callable[[], T]) -> Callable[[], T]:
        """Speed up a step that takes all its input from tensors that stay in place."""
        return _Replayed(step) if self.graphs else step

    def reset_peak_memory(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)

    def peak_memory(self) -> int:
        """Bytes of the GPU since the reset. On a CPU, of this process since it began."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if sys.platform == "win32":
            return 0
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def find_hardware(name: str | None = None, *, mixed_precision: bool = True) -> Hardware:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        bf16 = mixed_precision and torch.cpu._is_avx512_bf16_supported()
        return Hardware(torch.device("cpu"), bf16=bf16)
    card = "cuda:0" if name == "cuda" else name
    check_card(card)
    torch.cuda.set_device(card)
    # T5 overflows in fp16, so a card without bf16 runs in fp32.
    bf16 = mixed_precision and torch.cuda.is_bf16_supported(including_emulation=False)
    return Hardware(torch.device(card), bf16=bf16, graphs=True)


def check_card(name: str) -> None:
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in cards:
        raise UserError(f"There is no device {name!r} here. Use {' or '.join(['cpu', *cards])}.")


@contextmanager
def explaining_memory(setting: str, value: int) -> Iterator[None]:
    """Name the setting to lower when memory runs out. Nothing is retried with a smaller batch,
    because that would change the experiment."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not exhausted and "DefaultCPUAllocator" not in str(error):
            raise
        raise RunError(
            f"Out of memory with {setting}={value}. "
            f"Try --set {setting}={max(1, value // 2)}, or a smaller --model."
        ) from error


class _Replayed(Generic[T]):
    """Runs the first call as it is, to warm up, then records the step and replays it."""

    def __init__(self, step: Callable[[], T]) -> None:
        self._step = step
        self._warm = False
        self._replay: Callable[[], T] | None = None

    def __call__(self) -> T:
        if not self._warm:
            self._warm = True
            return warm_up(self._step)
        self._replay = self._replay or record(self._step)
        return self._replay()


@cache
def _recording_stream(card: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(card)


def warm_up(step: Callable[[], T]) -> T:
    stream = _recording_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = step()
    torch.cuda.current_stream().wait_stream(stream)
    return result


def record(step: Callable[[], T]) -> Callable[[], T]:
    """Recording runs nothing. Each replay overwrites the tensors of the same result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_recording_stream(torch.cuda.current_device())):
        result = step()

    def replay() -> T:
        graph.replay()
        return result

    return replay
