"""The continual loop: learn a task, answer the test questions, save, and go on."""

from __future__ import annotations

import errno
import gc
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from cspbench.config import Config
from cspbench.errors import RunError
from cspbench.locations import write_locations
from cspbench.method import Prediction
from cspbench.observer import Observer
from cspbench.plan import Plan, make_plan
from cspbench.result import Result, Scored
from cspbench.scoring import Scorer
from cspbench.stopwatch import Stopwatch
from cspbench.store import RunFolder
from cspbench.stream import Example
from cspbench.summary import slices, with_step

if TYPE_CHECKING:
    from cspbench.backend.learner import Learner


@dataclass(frozen=True)
class Run:
    result: Result
    folder: RunFolder


def run(config: Config, observer: Observer | None = None) -> Run:
    """Run a method on a stream, or finish what an earlier call left undone."""
    stopwatch, observer = Stopwatch(), observer or Observer()
    with stopwatch.timing("plan"):
        plan = make_plan(config)
    if config.llm is not None and plan.llm is None:
        observer.note(f"With these options {plan.setup.method} uses no LLM, and is handed none.")
    folder = RunFolder.of(plan.setup, Path(config.out).expanduser())
    if folder.has_result() and (result := folder.result()).status == "complete":
        observer.note("This run had already finished. Remove its folder to make it again.")
        return Run(result, folder)

    with stopwatch.timing("import"), _no_collections():
        from cspbench.backend.learner import Learner  # Imports torch, which takes seconds.

    # Loaded first, so that a wrong --model or --device leaves no folder behind.
    with stopwatch.timing("load"):
        learner = Learner(plan, observer, stopwatch)
    # The writer ends first, so that the folder is never written without its lock.
    with closing(learner), folder.locked(), closing(learner.writer):
        result = folder.result() if folder.has_result() else Result(**dict(plan.setup))
        try:
            if result.status != "complete":
                result = _learn_stream(plan, learner, folder, result, observer)
        except Exception as error:
            learner.writer.close()
            _record_failure(folder, error)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise RunError(
                    f"{error.strerror}, in {folder.path} or the cache. Free some space and repeat "
                    "the command: it resumes from the last finished task."
                ) from error
            raise
    return Run(result, folder)


def _learn_stream(
    plan: Plan, learner: Learner, folder: RunFolder, result: Result, observer: Observer
) -> Result:
    if result.finished_tasks:
        with learner.stopwatch.timing("load"):
            learner.restore(folder.state(result.finished_tasks - 1))
    result.status, result.error = "running", None
    result.environment = _environment(result, learner)
    write_locations(plan, folder.path)
    folder.write_result(result)
    observer.run_started(plan, result, folder.path)
    if plan.method.needs.unlabelled and not result.unlabelled:
        learner.method.notes.append(
            f"{result.stream} has no unlabelled questions, so {result.method} runs without them."
        )
    _pass_on_notes(learner, result, observer)

    timing, writer, saving = learner.stopwatch.timing, learner.writer, None
    with Scorer() as scorer:
        for position in range(result.finished_tasks, len(plan.tasks)):
            observer.task_started(position)
            learner.learn(plan.task(position))
            if saving:  # The task before was written while this one was learned.
                with timing("save"):
                    writer.wait(saving)
            rows = _examine(plan, learner, position, scorer)
            with timing("save"):
                state = learner.snapshot(folder.state(position))

            result = with_step(result, rows)
            result.cost, result.truncated_inputs = learner.cost, learner.truncated_inputs
            result.counts, result.llm_usage = dict(learner.method.counts), learner.llm_usage
            _pass_on_notes(learner, result, observer)
            written = writer.submit(state.write)
            if result.finished_tasks == len(plan.tasks):
                with timing("score"):
                    result.status, result.slices = "complete", slices(plan.tasks, rows, scorer)
                with timing("save"):
                    writer.wait()

            result.phases = _added(result.phases, learner.stopwatch.take())
            saving = writer.submit(
                partial(_finish_task, folder, written, state.paths, rows, result)
            )
            observer.task_finished(result)
    writer.wait()
    return result


def _finish_task(
    folder: RunFolder, written: Future[None], state: list[Path], rows: list[Scored], result: Result
) -> None:
    written.result()  # Without its state, the task is not finished.
    folder.write_predictions(result.finished_tasks - 1, rows)
    folder.write_result(result)
    folder.prune(state)


def _added(before: Mapping[str, float], more: Mapping[str, float]) -> dict[str, float]:
    return {name: round(before.get(name, 0) + more.get(name, 0), 3) for name in {**before, **more}}


def _examine(plan: Plan, learner: Learner, position: int, scorer: Scorer) -> list[Scored]:
    """Ask about every task so far, and about the next if the method can have an FWT."""
    told = plan.method.needs.task_id
    tasks = plan.tasks[: position + 1 + plan.setup.looks_ahead]
    asked = [(number, row) for number, task in enumerate(tasks) for row in task.test]
    questions = [row.question(number if told else None) for number, row in asked]
    predictions = learner.answer(position, questions)
    ahead = [(number, row) for number, row in asked if number > position]
    untrained = learner.answer_untrained([row.question() for _, row in ahead]) if ahead else []
    with learner.stopwatch.timing("score"):
        rows = _score(asked, predictions, scorer)
        return rows + _score(ahead, list(map(Prediction, untrained)), scorer, untrained=True)


def _score(
    asked: Sequence[tuple[int, Example]],
    predictions: Sequence[Prediction],
    scorer: Scorer,
    *,
    untrained: bool = False,
) -> list[Scored]:
    return [
        Scored(
            id=row.id,
            task=task,
            db_id=row.database.id,
            question=row.text,
            gold=row.sql,
            pred=prediction.sql,
            routing=prediction.routing,
            untrained=untrained,
            **asdict(scorer.score(row.database, row.sql, prediction.sql)),
        )
        for (task, row), prediction in zip(asked, predictions, strict=True)
    ]


def _pass_on_notes(learner: Learner, result: Result, observer: Observer) -> None:
    for note in learner.notes:
        if note not in result.notes:
            result.notes.append(note)
            observer.note(note)


def _environment(result: Result, learner: Learner) -> dict[str, object]:
    """This machine, and under "earlier" any other that did some of the tasks."""
    now, before = learner.environment(), dict(result.environment)
    earlier = before.pop("earlier", [])
    if result.finished_tasks and before != now:
        earlier = [*earlier, before | {"until_task": result.finished_tasks}]
    return now | {"earlier": earlier} if earlier else now


@contextmanager
def _no_collections() -> Iterator[None]:
    """Imports make a great many objects that all stay, so looking them over is time lost."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _record_failure(folder: RunFolder, error: Exception) -> None:
    # Read back, since the result in memory may count a task whose files were not all written.
    with suppress(OSError):
        if folder.has_result() and (result := folder.result()).status != "complete":
            result.status, result.error = "failed", f"{type(error).__name__}: {error}"
            folder.write_result(result)
