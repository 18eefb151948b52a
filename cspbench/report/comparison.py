"""Sorts finished runs into groups whose numbers mean the same thing."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cspbench.errors import UserError
from cspbench.result import Metrics, Result
from cspbench.store import RunFolder, find_runs
from cspbench.summary import with_step


@dataclass(frozen=True)
class Entry:
    folder: RunFolder
    result: Result
    metrics: dict[str, Metrics]
    """The result's own, unless the runs of its group had different databases."""


@dataclass(frozen=True)
class Group:
    entries: list[Entry]
    """Best first, by exact-match ACC_a."""
    shared_databases_only: bool
    """Whether EX was taken again, over the rows that every run could execute."""


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]
    left_out: list[str]
    """Why each other run is not in a group."""


def compare(paths: Iterable[Path | str] = ("runs",)) -> Comparison:
    alike: dict[object, list[tuple[RunFolder, Result]]] = defaultdict(list)
    left_out = []
    for folder in find_runs(map(Path, paths)):
        try:
            result = _finished(folder)
            alike[_conditions(result)].append((folder, result))
        except UserError as error:
            left_out.append(str(error))
    groups = [_group(runs, left_out) for runs in alike.values()]
    return Comparison([group for group in groups if group.entries], left_out)


def _finished(folder: RunFolder) -> Result:
    result = folder.result()
    if result.status != "complete":
        state = "failed" if result.status == "failed" else "is unfinished"
        done = f"{result.finished_tasks} of {len(result.order)} tasks"
        raise UserError(f"{folder.path} {state}, with {done} done.")
    if not {"em", "ex"} <= result.metrics.keys():
        raise UserError(f"{folder.path} is damaged (it has no metrics).")
    return result


def _conditions(result: Result) -> object:
    # A rounded copy of a checkpoint still ranks with the checkpoint.
    files = None if result.environment.get("model_rounded_to") else result.model_files
    return (
        (result.stream, result.data.fingerprint, tuple(result.order), result.split, result.input),
        (result.model, files, result.recipe, result.limit, result.epochs),
        tuple(sorted(result.versions.items())),
    )


def _group(runs: list[tuple[RunFolder, Result]], left_out: list[str]) -> Group:
    databases = [set(result.data.databases.items()) for _, result in runs]
    shared = set.intersection(*databases)
    entries = []
    for (folder, result), own in zip(runs, databases, strict=True):
        try:
            metrics = result.metrics if own == shared else _over(folder, result, dict(shared))
            entries.append(Entry(folder, result, metrics))
        except UserError as error:
            left_out.append(str(error))
    entries.sort(key=lambda entry: -(entry.metrics["em"].acc_a or 0))
    return Group(entries, any(own != shared for own in databases))


def _over(folder: RunFolder, result: Result, databases: Iterable[str]) -> dict[str, Metrics]:
    """The metrics that a run would have had with only these databases to execute on."""
    again = result.model_copy(update={"finished_tasks": 0})
    for position in range(result.finished_tasks):
        rows = folder.predictions(position)
        for row in rows:
            if row.db_id not in databases:
                row.ex = row.ex_paper = None
        again = with_step(again, rows)
    return again.metrics
