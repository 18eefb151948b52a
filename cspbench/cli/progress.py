"""What a run shows on standard error while it works."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from cspbench.cli.console import err, say
from cspbench.contract.recipes import RECIPES
from cspbench.errors import printable
from cspbench.protocol.observer import Observer
from cspbench.protocol.plan import RunPlan
from cspbench.records.result import Result
from cspbench.report import labels, run_summary
from cspbench.report.analysis.coverage import presentable
from cspbench.report.metadata import main_scores
from cspbench.values.progress import Activity, Epoch
from cspbench.values.stream import Example

SECONDS_BEFORE_FORECAST = 20
SECONDS_BETWEEN_LOG_LINES = 60


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def forecast(
    plan: RunPlan, position: int, examples: Sequence[Example], seconds_per_epoch: float
) -> float:
    """Estimate the seconds of training left, from the speed per character of `examples`.
    Methods differ in what they train, so it assumes the larger of the two limits on epochs."""
    epochs = max(plan.options.backbone.epochs, plan.options.expert.epochs)
    epochs = min(epochs, plan.config.epochs or epochs)
    later = sum(_characters(task.train) for task in plan.tasks[position + 1 :])
    return seconds_per_epoch * epochs * (1 + later / _characters(examples))


def _characters(examples: Sequence[Example]) -> int:
    return sum(len(row.input) + len(row.target) for row in examples)


def _losses(epochs: Sequence[Epoch]) -> Iterator[str]:
    """Yield a line for each stage, with the losses of its first and last epochs."""
    for stage in dict.fromkeys(epoch.stage for epoch in epochs):
        own = [epoch for epoch in epochs if epoch.stage == stage]
        first = f"{own[0].loss:.3g} to " if len(own) > 1 else ""
        line = f"  {stage}: loss {first}{own[-1].loss:.3g} by step {own[-1].steps}"
        scores = [epoch.dev_score for epoch in own if epoch.dev_score is not None]
        yield f"{line}, best dev score {max(scores):.0f}%" if scores else line


def _accuracies(result: Result) -> str:
    """Return one line with the accuracy on the latest task, and the mean over the tasks so far."""
    shown, scores, step = presentable(result), main_scores(result), result.finished_tasks - 1
    latest = "/".join(labels.number(shown.matrix[x][step][step]) for x in scores)
    mean = "/".join(labels.number(shown.metrics[x].acc_a) for x in scores)
    return f"  {labels.scores(scores)}: {latest} on this task, ACC_a {mean}"


class Display(Observer):
    _plan: RunPlan

    def __init__(self) -> None:
        self._position = 0
        self._forecast_is_due = False
        self._started = time.monotonic()
        self._examples: Sequence[Example] = ()
        self._epochs: list[Epoch] = []

    def run_started(self, plan: RunPlan, result: Result, folder: Path) -> None:
        self._plan = plan
        device = result.environment["device"]
        say(printable(f"{labels.label(result)}: {labels.conditions(result)}, on {device}"))
        if result.finished_tasks:
            say(f"Resuming after {result.finished_tasks} of {len(plan.tasks)} tasks.")
        if result.rows_in_training:  # Said now too, while it is cheap to stop.
            say(f"Note: Test rows that are also training or dev rows: {result.rows_in_training}.")
        for name, files in result.partial_tasks.items():
            say(
                printable(f"Note: Task {name} is partial, since its data lacks {', '.join(files)}.")
            )
        self._forecast_is_due = device == "cpu" and result.recipe != "quick"
        if device == "cpu" and not RECIPES[result.recipe].rows:
            say(
                f"The {result.recipe} recipe is made for a GPU. "
                "On a CPU, try --recipe quick, or --recipe small to compare methods."
            )

    def task_started(self, position: int) -> None:
        self._position = position
        task = self._plan.tasks[position]
        say(
            f"\nStep {position + 1} of {len(self._plan.tasks)}: "
            f"task {self._plan.setup.order[position]} ({run_summary.text(task.name)}), "
            f"{len(task.train)} examples"
        )

    def training_started(self, examples: Sequence[Example]) -> None:
        self._examples = examples

    def epoch_finished(self, epoch: Epoch) -> None:
        self._epochs.append(epoch)

    def task_finished(self, result: Result) -> None:
        for line in _losses(self._epochs):
            say(line)
        self._epochs.clear()
        if not err.is_terminal:  # A log would repeat the matrix after every task.
            say(_accuracies(result))
        elif result.status != "complete":  # The last matrix is a result, on standard output.
            err.print(*run_summary.matrix_tables(result))
        if rates := result.routing[-1]:
            say(
                f"Of the questions of learned tasks, {rates.right_task:.0f}% went to the right "
                f"task and {rates.selected_seen:.0f}% to a single expert."
            )
        say(f"{duration(time.monotonic() - self._started)} so far.")

    def note(self, message: str) -> None:
        say(f"Note: {run_summary.text(message)}")

    @contextmanager
    def working(self, activity: Activity, total: float) -> Iterator[Callable[[float], None]]:
        started = logged = time.monotonic()
        done, earlier = 0.0, len(self._epochs)

        def advance(amount: float) -> None:
            nonlocal done, logged
            done += amount
            latest = self._epochs[earlier:][-1:]
            loss = "".join(f", loss {epoch.loss:.3g}" for epoch in latest)
            bar.update(row, advance=amount, description=activity + loss)
            now = time.monotonic()
            pace = (now - started) / done
            if activity == "training" and now - started > SECONDS_BEFORE_FORECAST:
                self._forecast(pace)
            if not err.is_terminal and now - logged > SECONDS_BETWEEN_LOG_LINES:
                logged = now
                left = duration(pace * (total - done))
                say(f"  {activity}: {done / total:.0%}{loss}, {left} left")

        with Progress(
            TextColumn("  {task.description}"),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=err,
            transient=True,
            disable=not err.is_terminal,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=600,
        ) as bar:
            row = bar.add_task(activity, total=total)
            yield advance

    def _forecast(self, seconds_per_epoch: float) -> None:
        if self._forecast_is_due:
            self._forecast_is_due = False
            seconds = forecast(self._plan, self._position, self._examples, seconds_per_epoch)
            say(
                f"At this pace the run will take roughly {duration(seconds)}. "
                "--recipe quick takes minutes."
            )
