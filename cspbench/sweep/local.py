"""Runs a sweep on this machine, each job as a `cspbench run` of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from cspbench.config import Config
from cspbench.errors import UserError
from cspbench.sweep.job import Job, Runner


class Slot(NamedTuple):
    name: str
    environment: dict[str, str]


class Local(Runner):
    seconds_between_polls = 0.2

    def __init__(self, gpus: Sequence[int] = (), each: int = 1) -> None:
        """`each` runs at once on each of these cards, or on the default device if none is named."""
        slots = [_card(gpu) for _ in range(each) for gpu in gpus] or [Slot("", {})] * each
        self._free = slots
        self._running: dict[Job, tuple[subprocess.Popen[bytes], Slot]] = {}
        # Runs that each took every core would all be slower.
        threads = str(max(1, _cores() // len(slots)))
        self._environment = {"OMP_NUM_THREADS": threads} if len(slots) > 1 else {}

    def poll(self, jobs: Sequence[Job]) -> None:
        for job, (process, slot) in list(self._running.items()):
            if (status := process.poll()) is not None:
                del self._running[job]
                self._free.append(slot)
                job.end()
                if status < 0 and job.log:
                    with job.log.open("a") as log:
                        log.write(f"\nKilled by signal {-status}. Memory may have run out.\n")
        for job in jobs:
            if job.state == "waiting" and self._free:
                self._start(job, self._free.pop(0))

    def close(self) -> None:
        for process, _ in self._running.values():
            process.terminate()
        for process, _ in self._running.values():
            process.wait()

    def _start(self, job: Job, slot: Slot) -> None:
        job.log = job.folder.path.parent / "logs" / f"{job.folder.path.name}.log"
        job.log.parent.mkdir(parents=True, exist_ok=True)
        with job.log.open("ab") as log:
            process = subprocess.Popen(
                # -P, so that no file of the user's in this folder hides a library.
                [sys.executable, "-P", "-u", "-m", "cspbench", *arguments(job.config)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment | dict(os.environ) | slot.environment,
            )
        self._running[job] = process, slot
        job.state, job.where = "running", slot.name


def arguments(config: Config) -> list[str]:
    """The command that makes this run."""
    if not all(isinstance(x, str | None) for x in (config.method, config.stream, config.llm)):
        raise UserError("A sweep takes methods, streams and LLMs by their names or paths.")
    names = ("stream", "recipe", "model", "seed", "limit", "epochs", "split", "input", "llm")
    flags = {name: getattr(config, name) for name in (*names, "device", "out")}
    flags["order"] = config.order and ",".join(map(str, config.order))
    words = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    for key, value in config.options.items():
        words.append(f"--set={key}={value if isinstance(value, str) else json.dumps(value)}")
    return ["run", *words, "--", str(config.method)]


def _card(gpu: int) -> Slot:
    """Cards are numbered as this process sees them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = visible.split(",")[gpu] if visible else str(gpu)
    return Slot(f"gpu {gpu}", {"CUDA_VISIBLE_DEVICES": card})


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
