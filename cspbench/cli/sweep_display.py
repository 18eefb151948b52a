"""What a sweep shows: one live table while it works, and every run at the end."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.live import Live
from rich.table import Table

from cspbench.cli.console import err, out, say
from cspbench.report import labels
from cspbench.report.coverage import presentable
from cspbench.report.terminal import new_table, text
from cspbench.sweep import Job


@contextmanager
def watching(jobs: Sequence[Job]) -> Iterator[Callable[[], None]]:
    """Where there is no terminal, it prints a line for each change."""
    last = {job: _status(job) for job in jobs}

    def watch() -> None:
        for job in jobs:
            changed, last[job] = last[job] != (status := _status(job)), status
            if changed and not err.is_terminal:
                say(labels.printable(f"{_name(job)}: {status}"))
        if err.is_terminal:
            urgent = sorted(jobs, key=lambda job: (job.state != "running", not job.is_open))
            shown = set(urgent[: max(1, (err.height - 6) // 2)])
            live.update(_table([job for job in jobs if job in shown], jobs), refresh=True)

    with Live(console=err, transient=True, auto_refresh=False) as live:
        yield watch


def summarise(jobs: Sequence[Job]) -> None:
    out.print(_table(jobs, jobs))
    for job in jobs:
        if job.state == "failed":
            say(labels.printable(f"{_name(job)} failed: {job.failure} (see {job.log})"))


def _table(shown: Sequence[Job], jobs: Sequence[Job]) -> Table:
    table = new_table(["Method", "Stream", "Order", "Seed", "State"], ["ACC_a"])
    for job in shown:
        setup, result = job.setup, job.result
        accuracy = ""
        if result and result.status == "complete":
            metrics = presentable(result).metrics
            accuracy = "/".join(labels.number(metrics[x].acc_a) for x in ("em", "ex"))
        order = labels.order(setup).removeprefix("order ").removesuffix(" start")
        cells = labels.label(setup), setup.stream, order, setup.seed, _status(job), accuracy
        table.add_row(*map(text, cells))
    counts = Counter(job.state for job in jobs)
    table.caption = text(", ".join(f"{count} {state}" for state, count in counts.items()))
    table.caption_justify = "left"
    return table


def _name(job: Job) -> str:
    setup = job.setup
    return f"{labels.label(setup)} on {setup.stream}, {labels.order(setup)}, seed {setup.seed}"


def _status(job: Job) -> str:
    done = job.result.finished_tasks if job.result else 0
    words = [job.state, job.where if job.is_open else ""]
    if job.state == "running" or 0 < done < len(job.setup.order):
        words.append(f"{done}/{len(job.setup.order)} tasks")
    return ", ".join(filter(None, words))
