"""Two workers that each take half of torch's threads, for data parallelism on a CPU.

The operations of one micro-batch are too small to keep all threads busy, so two at once are faster.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import torch


def can_halve() -> bool:
    return torch.get_num_threads() % 2 == 0


def run_both(first: Callable[[], None], second: Callable[[], None]) -> None:
    """Run the jobs at the same time, and wait for both even if one fails."""
    workers = _workers(torch.get_num_threads())
    running = [worker.submit(job) for worker, job in zip(workers, (first, second), strict=True)]
    wait(running)
    for job in running:
        job.result()


@cache
def _workers(threads: int) -> list[ThreadPoolExecutor]:
    """They are kept, because each thread has its own cache of prepared matmuls."""
    workers = [ThreadPoolExecutor(1) for _ in range(2)]
    for worker in workers:
        worker.submit(_use_threads, threads // 2).result()
    torch.set_num_threads(threads)  # The latest call also sets the number for any new thread.
    return workers


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first use of torch would overwrite the setting.
    torch.set_num_threads(count)
