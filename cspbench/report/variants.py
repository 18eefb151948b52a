"""Decides which runs are of one variant of one method, and so may share a row."""

from collections.abc import Sequence

from cspbench.files import digest
from cspbench.result import Result, Setup
from cspbench.store import Record, RunFolder

Found = tuple[RunFolder, Result]

ADDED = "added"
"""The key, in a record's `environment`, of the time when it joined the leaderboard."""


def added(result: Result) -> str:
    """Text that sorts as the times do. It is empty, and so earliest, where there is none."""
    return str(result.environment.get(ADDED, ""))


def variant_keys(runs: Sequence[Found]) -> dict[RunFolder, str]:
    """Equal for runs that differ only in their conditions and seed.

    Someone who edits a method wants to see each version apart. The leaderboard gathers seeds over
    many releases, so its records count as the latest one that has their settings.
    """
    keys, latest = {}, list[Result]()
    for folder, result in sorted(runs, key=lambda run: added(run[1]), reverse=True):
        if isinstance(folder, Record):
            if alike := next((x for x in latest if _same_settings(x, result)), None):
                result = alike
            else:
                latest.append(result)
        keys[folder] = digest(
            result.method, result.method_code, result.options, result.llm, result.llm_files
        )
    return keys


def _same_settings(a: Setup, b: Setup) -> bool:
    """An option that only one of them has came or went with the code, and is at its default."""
    ours, theirs = ((x.method, x.overrides, x.llm, x.llm_files) for x in (a, b))
    shared = a.options.keys() & b.options.keys()
    return ours == theirs and all(a.options[key] == b.options[key] for key in shared)
