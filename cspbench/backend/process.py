"""Settings of the whole process that suit torch. They are made before it is imported."""

import atexit
import ctypes
import gc
import os
import platform
from functools import cache
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
"""glibc's numbers for these settings of `mallopt`."""
CACHED_MATMUL_SHAPES = 512
"""Each takes up to 1 MB. Training uses about 650 shapes, and seldom needs the rarest."""


def avoid_page_faults() -> None:
    """Use huge pages, and keep freed memory for the next step, which allocates as much again.

    oneDNN's two caches of matmuls are halved, since they would take a quarter of a run's memory.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(CACHED_MATMUL_SHAPES))
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads this on import.
    if glibc := _glibc():
        glibc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # The most that it allows.
        glibc.mallopt(M_TRIM_THRESHOLD, 2**30)
        glibc.mallopt(M_ARENA_MAX, 1)  # Another thread's arena would give its memory back.


def release_freed_memory() -> None:
    """Give freed memory back to the system, before work that allocates tensors of other sizes."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


def collect_garbage_less_often() -> None:
    """Collect garbage less often: each pass scans torch's and transformers' million objects."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
