"""Facts about one stored run, read from its record alone. No plugin has to be installed."""

from cspbench.contract.recipes import RECIPES
from cspbench.records.result import Result, Setup, Tuning

ADDED = "added"
"""The key, in a record's `environment`, of the time when it joined the leaderboard."""
CHECK = "decoding.check"
"""Checked decoding helps any method, so it is a condition of a table and not a variant."""


def is_sql(setup: Setup) -> bool:
    return setup.language == "sql"


def main_scores(*results: Result) -> list[str]:
    """Return the scores that tables show, in the language's order, without SQL's `_paper`
    variants. The first one ranks a table."""
    names = (y for x in results for y in x.scores if not (is_sql(x) and y.endswith("_paper")))
    return list(dict.fromkeys([*names, "em"]))


def depends_on_databases(score: str) -> bool:
    """Exact match reads only text. Any other score may depend on the files that a run had."""
    return score not in ("em", "em_paper")


def added(result: Result) -> str:
    """Return when a record joined the leaderboard, as sortable text. It is empty if unknown."""
    return str(result.environment.get(ADDED, ""))


def is_checked(setup: Setup) -> bool:
    return bool(setup.options.get(CHECK))


def is_subsample(setup: Setup) -> bool:
    """Whether `--limit` or the recipe caps the rows of each task."""
    return bool(setup.limit or (setup.recipe in RECIPES and RECIPES[setup.recipe].rows))


def is_timed(result: Result) -> bool:
    """The seconds of a run that ever shared its device say nothing about its method."""
    machines = [result.environment, *result.environment.get("earlier", ())]
    return not any(machine.get("shared_device") for machine in machines)


def synthetic_rows(result: Result) -> int:
    """Count the examples that the method wrote, and trained on besides the stream's rows."""
    return result.counts.get("synthetic_rows", 0)


def tuning_of(setup: Setup) -> Tuning | None:
    """Return the run's hyperparameter search, unless all of its finished trials tied."""
    tuning = setup.tuning if isinstance(setup, Result) else None
    return tuning if tuning and tuning.is_decisive else None


def is_withdrawn(setup: Setup) -> bool:
    """Whether this is a record that is kept, but no longer represents its method."""
    return isinstance(setup, Result) and bool(setup.environment.get("withdrawn"))
