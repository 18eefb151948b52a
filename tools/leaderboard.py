"""`make leaderboard`: makes the records of the `small` recipe that a leaderboard lacks."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cspbench import Config, RunError, UserError
from cspbench.cli import flags, sweep_display
from cspbench.cli.commands.leaderboard import add
from cspbench.cli.console import say
from cspbench.cli.dispatch import Dispatch
from cspbench.plugins import installed
from cspbench.records.result import Tuning
from cspbench.sweep import Grid, Job, Search
from cspbench.sweep.grid import Planner
from cspbench.sweep.tuning import recording

# The grids have the same spacing, and each ends at the best rate for learning one task.
BACKBONE_RATES = {"backbone.later_lr": (3e-4, 1e-3, 2e-3)}
EXPERT_RATES = {"expert.lr": (1e-3, 3e-3, 6e-3)}
TUNED = {
    "apex": EXPERT_RATES,
    "sft": BACKBONE_RATES,
    "l2p": EXPERT_RATES,
    "emar": BACKBONE_RATES,
    "schema-experts": BACKBONE_RATES,
}
CONTROLS = "apex:warmup_patterns=wide:warmup_later_rows=300", "schema-experts:warmup=none"
"""Each of these two methods with the synthetic rows of the other, or with none."""
COMMON = Config("sft", "combined", order="cold", recipe="small", device="cpu", keep_weights=False)


def make_records(common: Config, methods: Sequence[str], board: Path, *, dry_run: bool) -> None:
    """Run the trials on dev rows, then the runs on test rows, and add whichever have finished."""
    board.mkdir(parents=True, exist_ok=True)
    planner, dispatch = Planner([board]), Dispatch(common, flags.ManyRuns(dry_run=dry_run))
    tuned = [name for name in TUNED if name in methods]
    searches = [Search(replace(common, method=x), TUNED[x], planner=planner) for x in tuned]
    trials = [job for search in searches for job in search.trials]
    variants = [name for name in methods if name not in TUNED]
    variants += [x for x in CONTROLS if x.partition(":")[0] in methods]
    grid = Grid(variants, [str(common.stream)], [str(common.order)])
    untuned = planner.jobs(planner.configs(grid, common)) if variants else []

    # Until its trials end, a search's first rate stands in for the one that it will choose.
    planned = [*trials, *(job for x in searches for job in x.finals([common.seed])), *untuned]
    say(f"Runs to make: {sum(job.is_open for job in planned)} of {len(planned)}.")
    dispatch.forecast(planned)
    if dry_run:
        return sweep_display.summarise(planned)

    dispatch.make(trials)
    tunings: dict[Job, Tuning] = {}
    for search in searches:
        sweep_display.show_trials(search)
        tunings |= dict.fromkeys(search.finals([common.seed]), search.choose())
    jobs = [*tunings, *untuned]
    try:
        with recording(tunings):
            dispatch.finish(jobs)
    finally:
        add_finished(jobs, planner, board)


def add_finished(jobs: Sequence[Job], planner: Planner, board: Path) -> None:
    finished = (job for job in jobs if job.state in ("done", "finished before"))
    new = [x for x in finished if not any(planner.would_make(x.config, y) for y in planner.records)]
    if new:
        add([job.folder.path for job in new], board)


def main() -> None:
    trained = [
        name
        for name, method in installed().methods.items()
        if method.learns and method.Options().required_family != "decoder-only"
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--board", type=Path, default=Path("leaderboard"))
    parser.add_argument("--out", type=Path, default=Path("runs/leaderboard"))
    parser.add_argument("--methods", type=flags.items, default=trained, help="such as sft,apex")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their time")
    given = parser.parse_args()
    try:
        common = replace(COMMON, out=given.out)
        make_records(common, given.methods, given.board, dry_run=given.dry_run)
    except (UserError, RunError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
