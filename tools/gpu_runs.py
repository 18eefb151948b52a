"""The leaderboard's missing runs, most valuable first, made within a time and a disk."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

from filelock import FileLock, Timeout
from gpu_results import Results

from cspbench import Config
from cspbench.files import home
from cspbench.leaderboard import installed_board
from cspbench.plugins import installed
from cspbench.sweep import Grid, Job, Local, plan_jobs
from cspbench.sweep.local import IMPORTS_LOG

FIRST_METHODS = ("apex", "sft", "l2p", "peft", "soup", "emar", "oracle")
MOST_CACHE_BYTES = 15 * 10**9


def methods_by_value() -> list[str]:
    others = (name for name, method in installed().methods.items() if not method.needs.llm)
    return list(dict.fromkeys([*FIRST_METHODS, *others]))


def missing_jobs(grid: Grid, common: Config, results: Results, deadline: float) -> Iterator[Job]:
    """Planned a few at a time, so that the card does not wait for the whole plan. Those that
    have failed before come last."""
    failed: list[Job] = []
    for seed, method in product(grid.seeds, grid.methods):
        if time.monotonic() > deadline:
            return
        part = replace(grid, methods=[method], seeds=[seed])
        jobs = plan_jobs(part, common, recorded=[installed_board(), results.records])
        for job in (job for job in jobs if job.state != "on the leaderboard"):
            if results.failure_log(job.folder).exists():
                failed.append(job)
            else:
                yield job
    yield from failed


def make_runs(
    missing: Iterator[Job], cards: Sequence[int], each: int, results: Results, deadline: float
) -> list[Job]:
    """Returns those that failed."""
    jobs: list[Job] = []
    failed: list[Job] = []
    planned_ahead = max(1, len(cards)) * each + 1
    with closing(Local(cards, each)) as runner:
        while time.monotonic() < deadline:
            jobs += islice(missing, planned_ahead - len(jobs))
            if not jobs:
                break
            runner.poll(jobs)
            for job in [job for job in jobs if not job.is_open]:
                jobs.remove(job)
                _collect(job, results)
                if job.state == "failed":
                    failed.append(job)
            trim_cache(work_cache(), MOST_CACHE_BYTES)
            time.sleep(runner.seconds_between_polls)
    return failed


def work_cache() -> Path:
    return home() / "cache" / "work"


def trim_cache(cache: Path, most_bytes: int) -> None:
    """Removes the work that was used longest ago, unless a run is reading it."""
    files = {path: path.stat() for path in cache.glob("*/work.safetensors")}
    size = sum(stat.st_size for stat in files.values())
    for path in sorted(files, key=lambda path: files[path].st_atime):
        if size > most_bytes:
            with suppress(Timeout), FileLock(path.parent.with_suffix(".lock"), timeout=0):
                path.unlink()
                size -= files[path].st_size


def _collect(job: Job, results: Results) -> None:
    """Its weights go only once the archive has its record, or its log."""
    if job.state == "failed" and job.log:
        results.keep_failure(job.folder, job.log)
        print(f"{job.folder.path.name}: failed: {job.failure}")
    else:
        results.keep_record(job.folder, results.records)
        print(f"{job.folder.path.name}: done")
    if job.log:
        shutil.copy(job.log.with_name(IMPORTS_LOG), results.folder)
    results.pack()
    shutil.rmtree(job.folder.path, ignore_errors=True)
