"""Sorts finished runs into groups whose numbers mean the same thing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path

from cspbench.errors import UserError
from cspbench.report import labels
from cspbench.report.pooling import Entry, Row
from cspbench.report.variants import Found, added, variant_keys
from cspbench.result import Result, Setup
from cspbench.scoring import SCORES
from cspbench.store import Record, RunFolder, find_runs

Keys = Mapping[RunFolder, str]


@dataclass(frozen=True)
class Group:
    rows: list[Row]
    """Best first by exact-match ACC_a, and then the bounds."""
    shared_databases_only: bool
    """Whether EX was taken again, over the rows that every run could execute."""

    @property
    def entries(self) -> list[Entry]:
        return [entry for row in self.rows for entry in row.entries]

    @property
    def setup(self) -> Result:
        return self.rows[0].setup


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    left_out: list[str]
    """Why each other run is not in a group."""


def compare(
    paths: Iterable[Path | str] = ("runs",),
    *,
    beside: Iterable[Path] = (),
    read_predictions: bool = False,
) -> Comparison:
    """Of the runs `beside`, only those join that can stand in one table with a run of `paths`.
    With `read_predictions`, a run whose predictions are damaged is left out too."""
    left_out: list[str] = []
    runs = _finished(map(Path, paths), left_out)
    wanted = {conditions(result) for _, result in runs}
    extra = [run for run in _finished(beside, left_out) if conditions(run[1]) in wanted]
    keys = variant_keys(runs + extra)
    made = {_run_key(run, keys) for run in runs}
    runs += [run for run in extra if _run_key(run, keys) not in made]

    alike: dict[object, list[Found]] = defaultdict(list)
    for folder, result in _distinct(runs, keys, left_out):
        alike[conditions(result), tuple(result.order)].append((folder, result))
    groups = (_group(found, keys, left_out, read_predictions) for found in alike.values())
    return Comparison([group for group in groups if group.rows], left_out)


def conditions(setup: Setup) -> object:
    """All that two runs must share to be ranked together, apart from their order."""
    # A rounded copy of a checkpoint still ranks with the checkpoint.
    rounded = isinstance(setup, Result) and setup.environment.get("model_rounded_to")
    return (
        (setup.stream, setup.data.fingerprint, setup.split, setup.input),
        (setup.model, None if rounded else setup.model_files),
        (setup.recipe, setup.limit, setup.epochs, tuple(sorted(setup.versions.items()))),
    )


def _run_key(run: Found, keys: Keys) -> object:
    folder, setup = run
    return conditions(setup), tuple(setup.order), keys[folder], setup.seed


def _finished(paths: Iterable[Path], left_out: list[str]) -> list[Found]:
    runs = []
    for folder in find_runs(paths):
        try:
            runs.append((folder, finished_result(folder)))
        except UserError as error:
            left_out.append(str(error))
    return runs


def finished_result(folder: RunFolder) -> Result:
    result = folder.result()
    count, done = len(result.order), result.finished_tasks
    if result.status != "complete":
        state = "failed" if result.status == "failed" else "is unfinished"
        raise UserError(f"{folder.path} {state}, with {done} of {count} tasks done.")
    for score in SCORES:
        matrix, metrics = result.matrix.get(score, []), result.metrics.get(score)
        numbers = [x for row in (*matrix, astuple(metrics) if metrics else ()) for x in row]
        square = done == count > 0 and list(map(len, matrix)) == [count] * count
        if not (metrics and square and all(math.isfinite(x or 0) for x in numbers)):
            raise UserError(f"{folder.path} is damaged (its {score} scores are not whole).")
    return result


def _distinct(runs: list[Found], keys: Keys, left_out: list[str]) -> Iterable[Found]:
    """A copy of a run is no second seed. The one with the most databases stays: of those a run
    before a record, and then the latest record."""

    def merit(run: Found) -> tuple[int, bool, str]:
        return len(run[1].data.databases), not isinstance(run[0], Record), added(run[1])

    kept: dict[object, Found] = {}
    for folder, result in sorted(runs, key=merit, reverse=True):
        first, _ = kept.setdefault(_run_key((folder, result), keys), (folder, result))
        if first is not folder:
            left_out.append(f"{folder.path} is the same run as {first.path}.")
    return sorted(kept.values(), key=lambda run: (run[1].stream, run[1].order))


def _group(runs: list[Found], keys: Keys, left_out: list[str], read_predictions: bool) -> Group:
    databases = [set(result.data.databases.items()) for _, result in runs]
    shared = frozenset(name for name, _ in set.intersection(*databases))
    pools: dict[str, list[Entry]] = defaultdict(list)
    for folder, result in sorted(runs, key=lambda run: run[1].seed):
        entry = Entry(folder, result, shared)
        try:
            if read_predictions or shared != result.data.databases.keys():
                _check_rows(entry)
            pools[keys[folder]].append(entry)
        except UserError as error:
            left_out.append(str(error))

    names = [labels.label(entries[0].result) for entries in pools.values()]
    rows = []
    for (key, entries), name in zip(pools.items(), names, strict=True):
        # Two versions of a method's code have the same name.
        suffix = f" #{key[:6]}" if names.count(name) > 1 else ""
        rows.append(Row(key, (labels.variant(entries[0].result) + suffix).strip(), entries))
    rows.sort(key=lambda row: (row.setup.bound, -(row.metric("em", "acc_a").mean or 0), row.label))
    return Group(rows, any(len(own) != len(shared) for own in databases))


def _check_rows(entry: Entry) -> None:
    for step, rows in enumerate(entry.steps):
        if sum(row.task <= step for row in rows) != sum(entry.stored.test_sizes[: step + 1]):
            raise UserError(f"{entry.folder.path} is damaged (it lacks some predictions).")
