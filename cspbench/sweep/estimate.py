"""Estimates a sweep's disk space and time from the runs that have finished."""

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from cspbench.backend.cache import entries
from cspbench.leaderboard import installed_board
from cspbench.records.result import Result, Setup
from cspbench.records.store import TRIALS
from cspbench.report.analysis.comparison import finished_runs
from cspbench.report.metadata import added
from cspbench.sweep.job import Job

BYTES_PER_PREDICTION = 500


@dataclass(frozen=True)
class Volume:
    """How much one file system's usage grows, in bytes."""

    folders: list[Path]
    free: int
    peak: int
    end: int
    minimum: int
    """The peak with one run at a time, and with all that is uncertain left out."""


@dataclass(frozen=True)
class DiskEstimate:
    volumes: list[Volume]
    model_bytes: int
    evidenced: int
    """How many of the runs have a method that has finished a run with this model."""


@dataclass(frozen=True)
class TimeEstimate:
    seconds: float
    at_once: int
    device: str
    finished_runs: int
    evidenced: int
    """How many of the runs have the method and stream of one that has finished."""


@dataclass(frozen=True)
class Estimate:
    runs: int
    disk: DiskEstimate | None
    time: TimeEstimate | None
    """Either is None if no finished run or model file gives a basis for it."""


def estimate(jobs: Sequence[Job], out: Path, devices: int = 1, each: int = 1) -> Estimate:
    """Estimate for `each` jobs at once per device, from the runs in `out` and the leaderboard."""
    own, recorded = _finished(out, out / TRIALS), _finished(installed_board())
    # Seconds on a GPU that was shared mean something only to whoever shared it.
    alone = [x for x in recorded if x.environment.get("shared_device") is False or _had_one_core(x)]
    time = _time(jobs, own, devices, each) or _time(jobs, alone, devices, each)
    return Estimate(len(jobs), _disk(jobs, own, recorded, out, devices * each), time)


def _finished(*folders: Path) -> list[Result]:
    return [result for _, result in finished_runs(filter(Path.is_dir, folders), left_out=[])]


def _had_one_core(result: Result) -> bool:
    """Such a run takes as long beside others as it does alone."""
    return result.environment.get("device") == "cpu" and result.environment.get("threads") == 1


def _time(jobs: Sequence[Job], runs: list[Result], devices: int, each: int) -> TimeEstimate | None:
    def budget(setup: Setup) -> object:
        return setup.model, setup.recipe, setup.limit, setup.shots, setup.epochs

    wanted, machines = jobs[0].config.device, defaultdict(list)
    budgets = {budget(job.setup) for job in jobs}
    for result in runs:
        device = str(result.environment.get("device"))
        if budget(result) in budgets and (not wanted or (wanted == "cpu") == (device == "cpu")):
            shared = bool(result.environment.get("shared_device")) or _had_one_core(result)
            machines[device, shared].append(result)
    if not machines:
        return None
    device, shared = max(machines, key=lambda key: (key[1] == (each > 1), len(machines[key])))
    seconds_per_task: dict[object, list[float]] = defaultdict(list)
    for result in (finished := machines[device, shared]):
        # A record may have taken work from a cache that this machine does not have.
        charged = result.cost.seconds if added(result) or not result.phases else 0
        per_task = max(sum(result.phases.values()), charged) / len(result.order)
        for key in _similarity_keys(result):
            seconds_per_task[key].append(per_task)

    seconds = 0.0
    for job in jobs:
        nearest = next(key for key in _similarity_keys(job.setup) if key in seconds_per_task)
        done = job.result.finished_tasks if job.result else 0
        seconds += fmean(seconds_per_task[nearest]) * (len(job.setup.order) - done)
    # Runs that had a device to themselves would be slower side by side.
    at_once = min(len(jobs), devices * each if shared else devices)
    evidenced = sum(_similarity_keys(job.setup)[0] in seconds_per_task for job in jobs)
    return TimeEstimate(seconds / at_once, at_once, device, len(finished), evidenced)


def _similarity_keys(setup: Setup) -> list[object]:
    """Return the keys under which to look for a similar finished run, most similar first."""
    return [(setup.method, setup.stream), (setup.method, None), (None, setup.stream), None]


class _Size(NamedTuple):
    """A model's parameters."""

    total: int
    in_blocks: int = 0
    """Those of the blocks' matrices. A run with `quantize` never saves them."""


def _disk(
    jobs: Sequence[Job], own: list[Result], recorded: list[Result], out: Path, slots: int
) -> DiskEstimate | None:
    results = recorded + own
    models = {job.setup.model: job.config.model or job.setup.model for job in jobs}
    sizes = {name: _parameters(place, name, results) for name, place in models.items()}
    if not all(size.total for size in sizes.values()):
        return None
    known = {(result.model, result.method): result for result in results}
    states = [_weights(x.setup, known.get((x.setup.model, x.setup.method)), sizes) for x in jobs]
    predictions = BYTES_PER_PREDICTION * sum(_predictions(job.setup) for job in jobs)
    cache = entries.work_folder()
    room = max(0, entries.cap() - sum(entries.usage(cache).values()))
    together = _existing(out).stat().st_dev == _existing(cache).stat().st_dev

    def growth(states: Sequence[_Weights], at_once: int) -> tuple[int, int, int]:
        """Return the growth of the runs' folder at the end and at the peak, and of the cache."""
        kept = {k: v for x in states for k, v in x.kept.items() if jobs[0].config.keep_weights}
        cached = {k: v for x in states for k, v in x.cached.items()}
        # A run writes each state before it removes the last.
        largest = sorted((sum(x.kept.values()) for x in states), reverse=True)[:at_once]
        transient = sum(largest) * (1 if kept else 2)
        end = predictions + sum(kept.values())
        return end, end + transient, int(min(room, sum(cached.values())))

    made = set(map(_first_fine_tune, own))
    sure = [state.at_least(made) for state in states]
    (end, peak, cached), (_, minimum, min_cached) = growth(states, slots), growth(sure, 1)
    if together:
        volumes = [_volume([out, cache], peak + cached, end + cached, minimum + min_cached)]
    else:
        volumes = [_volume([out], peak, end, minimum), _volume([cache], cached, cached, min_cached)]
    model_bytes = max(_model_bytes(job.setup, sizes[job.setup.model]) for job in jobs)
    return DiskEstimate(volumes, model_bytes, sum(x.is_evidenced for x in states))


@dataclass(frozen=True)
class _Weights:
    """The bytes of a run's weights, by a key that is equal where runs share them."""

    kept: dict[object, int]
    cached: dict[object, int]
    is_evidenced: bool

    def at_least(self, made: set[object]) -> "_Weights":
        """Return the sizes if all that was `made` is reused, and an unknown method adds nothing."""
        parts = self.kept if self.is_evidenced else self.cached, self.cached
        kept, cached = ({key: x[key] for key in x.keys() - made} for x in parts)
        return _Weights(kept, cached, self.is_evidenced)


def _first_fine_tune(setup: Setup) -> object:
    """Return a key that is equal for runs that are likely to share their first fine-tune."""
    settings = {key: value for key, value in setup.options.items() if key.startswith("backbone.")}
    settings.pop("backbone.later_lr", None)
    return setup.model, setup.stream, setup.order[0], setup.seed, str(settings)


def _weights(setup: Setup, earlier: Result | None, sizes: dict[str, _Size]) -> _Weights:
    if not setup.learns:
        return _Weights({}, {}, True)
    size, each = sizes[setup.model], _bytes_per_weight(setup)
    model, run = _model_bytes(setup, size), setup.identity()
    first = {_first_fine_tune(setup): model}
    if not earlier:
        return _Weights({run: model}, first, False)
    if 0 < 2 * earlier.cost.stored_parameters < size.total:  # It leaves the model as it was.
        own: dict[object, int] = {run: each * earlier.cost.stored_parameters}
        return _Weights(own, own, True)
    stored = model + each * (earlier.cost.stored_parameters - size.total)
    trained = each * earlier.cost.trained_parameters
    if 2 * trained > each * size.total:
        return _Weights({run: stored}, first, True)
    # It trains experts on its first fine-tune. `stored` may count an encoder that is not written.
    experts = max(0, min(trained, (stored - model) // len(earlier.order))) * len(setup.order)
    return _Weights(first | {run: experts}, first | {run: experts}, True)


def _model_bytes(setup: Setup, size: _Size) -> int:
    """Return the size of the file of a fine-tuned model."""
    frozen = size.in_blocks if setup.options.get("quantize") else 0
    return _bytes_per_weight(setup) * (size.total - frozen)


def _bytes_per_weight(setup: Setup) -> int:
    """Return 2 for a decoder-only model that is tuned through a LoRA, and so is held in bf16."""
    is_adapted = setup.family != "t5" and setup.options["adapt_rank"]
    return 2 if is_adapted and setup.options["mixed_precision"] else 4


def _predictions(setup: Setup) -> int:
    result = Result(**dict(setup))
    return sum(map(result.rows_after, range(len(setup.order))))


def _parameters(location: str, name: str, results: Sequence[Result]) -> _Size:
    """Count the model's parameters from its files, or else from the smallest run. 0 if neither."""
    from huggingface_hub import try_to_load_from_cache

    total = in_blocks = 0
    with suppress(OSError, ValueError, SafetensorError):
        if not (folder := Path(location).expanduser()).is_dir():
            config = try_to_load_from_cache(location, "config.json")
            folder = Path(config).parent if isinstance(config, str) else folder
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118
                    shape, dtype = (tensor := file.get_slice(key)).get_shape(), tensor.get_dtype()
                    count = math.prod(shape) * (2 if dtype == "U8" else 1)  # Two weights a byte.
                    total += count
                    is_matrix = len(shape) == 2 and ".experts." not in key
                    in_blocks += count if is_matrix and re.search(r"\.\d+\.", key) else 0
    kept = (x.cost.stored_parameters for x in results if x.model == name and not x.other_model)
    return _Size(total, in_blocks) if total else _Size(min(filter(None, kept), default=0))


def _volume(folders: list[Path], peak: int, end: int, minimum: int) -> Volume:
    return Volume(folders, shutil.disk_usage(_existing(folders[0])).free, peak, end, minimum)


def _existing(path: Path) -> Path:
    """Return the folder, or its nearest ancestor that exists."""
    return next(filter(Path.exists, (path, *path.absolute().parents)))
