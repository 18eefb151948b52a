"""Keeps work from being done twice, within a run and between runs."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from torch import Tensor

from cspbench.backend.tensor_files import detached, load_tensors, save_tensors
from cspbench.files import Writer

T = TypeVar("T")
Work = tuple[Mapping[str, Tensor], Any]
"""Tensors, and a JSON value."""


@dataclass
class Shelf:
    """Whole pieces of work on disk, shared between runs. With no folder it keeps nothing."""

    folder: Path | None
    measure_memory: Callable[[], int] = lambda: 0
    writer: Writer | None = None
    """With none, new work is written before it is returned."""
    shares_device: bool = False
    """Whether other runs use the device too, so that this one's seconds mean little."""
    charged_shared_time: bool = False
    """Whether any of the work fetched was first done by such a run."""
    peak_memory: int = 0
    """The most that any of the work fetched first needed."""
    seconds_saved: float = 0.0
    """What reused work first cost, less the time to fetch it. Runs are charged this."""

    def fetch(self, key: str, work: Callable[[], Work]) -> Work:
        if self.folder is None:
            return work()
        path = self.folder / key / "work.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        asked = time.perf_counter()
        with ExitStack() as held:
            # A second run that wants the same work waits for the first, and does not repeat it.
            held.enter_context(FileLock(self.folder / f"{key}.lock", thread_local=False))
            try:
                tensors, note = load_tensors(path)
                seconds, memory, shared, value = json.loads(note)
            except (FileNotFoundError, ValueError):
                for leftover in path.parent.iterdir():
                    leftover.unlink()
                started = time.perf_counter()
                made, value = work()
                seconds, tensors = time.perf_counter() - started, dict(made)
                memory, shared = self.measure_memory(), self.shares_device
                note = json.dumps([seconds, memory, shared, value])
                write = partial(_write, path, detached(tensors), note, held.pop_all())
                if self.writer:
                    self.writer.submit(write)
                else:
                    write()
        self.charged_shared_time |= shared
        self.peak_memory = max(self.peak_memory, memory)
        self.seconds_saved += seconds - (time.perf_counter() - asked)
        return tensors, value


def _write(path: Path, copies: dict[str, Tensor], note: str, lock: ExitStack) -> None:
    with lock:
        save_tensors(path, copies, note)


@dataclass
class Memo:
    """Single rows' results from this task of the run and the one before.

    It is saved with the run. A row's last digits depend on its batch, so a resumed run must skip
    the same rows as an undisturbed one.
    """

    current: dict[str, Any] = field(default_factory=dict)
    previous: dict[str, Any] = field(default_factory=dict)

    def next_task(self) -> None:
        self.current, self.previous = {}, self.current

    def fill(self, keys: list[str], compute: Callable[[list[int]], list[T]]) -> list[T]:
        """The value of each key. `compute` gets one position for each key that has none yet."""
        self.current |= {key: self.previous[key] for key in keys if key in self.previous}
        missing = {key: index for index, key in enumerate(keys) if key not in self.current}
        # Sorted, so that batches do not depend on the order in which rows were asked for.
        if wanted := sorted(missing):
            self.current.update(zip(wanted, compute([missing[key] for key in wanted]), strict=True))
        return [self.current[key] for key in keys]
