"""Runs a method one task at a time: seeds and times its calls, and checkpoints its state."""

import platform
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from cspbench.backend import VERSION
from cspbench.backend.batches.packing import round_up
from cspbench.backend.cache.reuse import DiskCache, RowCache
from cspbench.backend.hardware import find_hardware
from cspbench.backend.model import Backend
from cspbench.backend.model_usage import ModelUsage
from cspbench.backend.models.memory import check_fits_in_memory
from cspbench.backend.process import release_freed_memory
from cspbench.backend.runtime import Runtime
from cspbench.backend.stopwatch import Stopwatch
from cspbench.contract.method import Method, Prediction
from cspbench.errors import RunError
from cspbench.files import Writer, home
from cspbench.llm import LLM
from cspbench.protocol.guards import assert_state_unchanged, count_kept, predict, snapshot_of
from cspbench.protocol.plan import RunPlan, TestRows
from cspbench.protocol.snapshot import Restored, StateFiles
from cspbench.records.result import Cost, Result
from cspbench.values.experts import Expert
from cspbench.values.progress import Epoch, Progress
from cspbench.values.settings import MAX_TOKENS
from cspbench.values.stream import Q, Question, Task


class Learner:
    def __init__(
        self, plan: RunPlan, progress: Progress, stopwatch: Stopwatch | None = None
    ) -> None:
        self.plan, self.stopwatch, self.writer = plan, stopwatch or Stopwatch(), Writer()
        hardware = find_hardware(plan.config.device, mixed_precision=plan.options.mixed_precision)
        hardware.reset_peak_memory()
        cache = home() / "cache" if plan.config.reuse else None
        self._llm = LLM(plan.llm, cache and cache / "llm", progress) if plan.llm else None
        self._runtime = Runtime(
            hardware,
            plan.options,
            plan.config.seed,
            plan.config.epochs,
            progress,
            DiskCache(cache and cache / "work", hardware.peak_memory, self.writer, hardware.shared),
            self._release_llm,
            self.stopwatch,
            language=plan.language,
            shortens_inputs=plan.setup.input != "published" and _has_input_limit(plan.method),
        )
        if plan.method.learns:
            check_fits_in_memory(plan.model.location, hardware, plan.options)
        backend = Backend(plan.model.location, self._runtime)
        self._answer_tokens = _answer_tokens(plan, backend)
        if self._answer_tokens:
            decoding = plan.options.decoding.but(max_tokens=self._answer_tokens)
            self._runtime.options = plan.options.but(decoding=decoding)
        self.method = plan.method(self._runtime.options, backend, len(plan.tasks), self._llm)
        self._cost = Cost()
        self._cut_answers = 0
        self._other_model: str | None = None
        self._seconds = 0.0
        self._answering: Expert | None = None
        self._searched: list[Backend] = []

    @property
    def epochs(self) -> list[Epoch]:
        """The training curves of the latest task."""
        return self._runtime.stats.epochs

    @property
    def notes(self) -> list[str]:
        fallbacks = self._runtime.hardware.fallbacks.notes
        return fallbacks + self.method.notes + (self._llm.warnings if self._llm else [])

    def close(self) -> None:
        self.writer.close()
        self._release_llm()

    def environment(self) -> dict[str, Any]:
        hardware, cache = self.method.backend.runner.backbone.hardware, self._runtime.disk_cache
        failed = hardware.fallbacks.capture_error
        return {
            "device": hardware.name,
            "precision": hardware.precision,
            "kernels": hardware.kernels.name,
            "graphs": "partly" if hardware.graphs and failed else hardware.graphs,
            "shared_device": cache.shares_device or cache.charged_shared_time,
            "threads": torch.get_num_threads(),
            "platform": platform.platform(),
            "python": platform.python_version(),
            **{package: version(package) for package in ("cspbench", "torch", "transformers")},
            **self.plan.language.software(),
            "backend": VERSION,
            "model_fingerprint": self.method.backend.pretrained_fingerprint,
            "model_rounded_to": self.plan.model.rounded_to,
        }

    def update_result(self, result: Result) -> None:
        """Copy the run's cost, counts, environment and timings so far into its result."""
        result.cost, result.truncated_inputs = self._cost, len(self._runtime.truncated)
        result.counts, result.other_model = dict(self.method.counts), self._other_model
        result.llm_usage = self._llm.usage if self._llm else None
        result.answer_tokens, result.cut_answers = self._answer_tokens, self._cut_answers
        result.environment |= self.environment()
        for phase, seconds in self.stopwatch.take().items():
            result.phases[phase] = round(result.phases.get(phase, 0) + seconds, 3)

    def learn(self, task: Task) -> None:
        self._runtime.start_task()
        if self._llm:
            self._llm.seconds_saved = 0.0
        train, dev = self._shorten(task.train), self._shorten(task.dev)
        task = replace(task, train=train, dev=dev, unlabelled=self._shorten(task.unlabelled))
        self.method.rng = self._runtime.start_stage(task.position, "learn")
        started = time.perf_counter()
        with self.stopwatch.timing("method"):
            self.method.learn(task)
        self._seconds = time.perf_counter() - started

    def answer(self, position: int, rows: TestRows) -> list[Prediction]:
        """Predict each row. The method gets them shuffled, so that their order reveals no task."""
        method, runtime = self.method, self._runtime
        told = method.needs.task_id
        questions = self._shorten([row.question(task if told else None) for task, row in rows])
        order = runtime.start_stage(position, "shuffle").sample(range(len(rows)), len(rows))
        runtime.usage = usage = ModelUsage()
        with (
            assert_state_unchanged(method, self.plan.databases),
            usage.watching_transformers(),
            self.stopwatch.timing("method"),
        ):
            started = time.perf_counter()
            predictions = predict(method, position, [questions[index] for index in order])
            self._seconds += time.perf_counter() - started
        # Work that came from a cache is charged the time that it first took.
        self._seconds += runtime.disk_cache.seconds_saved
        self._seconds += self._llm.seconds_saved if self._llm else 0.0
        self._cut_answers = usage.count_cut(questions)
        self._other_model, self._answering = self._find_other_model(), usage.only_expert
        self._searched = list(usage.searched.values())
        by_index = dict(zip(order, predictions, strict=True))
        return [by_index[index] for index in range(len(rows))]

    def answer_untrained(self, questions: Sequence[Question]) -> Sequence[str] | None:
        """Return the untrained model's answers, FWT's baseline. Their time is not charged."""
        questions = self._shorten(questions)
        if (own := self.method.predict_untrained(questions)) is not None:
            return own
        if not self._other_model:
            # On a CPU, loading it again costs little beside a task, and the memory matters more.
            keep = self._runtime.hardware.device.type != "cpu"
            release_freed_memory()
            return self.method.backend.as_pretrained(keep=keep).generate(questions)
        backend = self._runtime.usage.searched.get(self._other_model)
        return backend.untouched().generate(questions) if backend else None

    def count_lacking_context(self) -> int:
        """Count the test inputs that, as the model reads them, lack something that gold needs."""
        rows = self._shorten([row for task in self.plan.tasks for row in task.test])
        is_bounded = _has_input_limit(type(self.method))
        length = self.method.backend.runner.length
        limit = self.plan.options.max_input_tokens if is_bounded else sys.maxsize
        return sum(self.plan.language.lacks_context(row, length, limit) for row in rows)

    def checkpoint(self, path: Path) -> StateFiles:
        """Add the latest task to the cost, and copy all that resuming needs."""
        method, runtime = self.method, self._runtime
        snapshot = snapshot_of(method, self.plan.databases)
        kept = count_kept(method, (row for x in self.plan.tasks for row in x.rows()))
        # `features` needs a second encoder only once the backbone's own has been fine-tuned.
        stored = snapshot.parameters
        stored += runtime.stats.frozen_encoder_parameters if snapshot.has_trained_model else 0
        peaks = runtime.hardware.peak_memory(), runtime.disk_cache.peak_memory
        self._cost = Cost(
            seconds=self._cost.seconds + self._seconds,
            steps=self._cost.steps + runtime.stats.steps,
            peak_memory=max(self._cost.peak_memory or 0, *peaks) or None,
            trained_parameters=runtime.stats.trained_parameters,
            stored_parameters=stored if method.learns else 0,
            stored_examples=kept,
        )
        snapshot.add("answering", self._answering)
        snapshot.add("rebuilds", not all(map(snapshot.holds, self._searched)))
        self._searched, runtime.usage = [], ModelUsage()  # Frees any model that only these hold.
        snapshot.add("cost", asdict(self._cost))
        snapshot.add("memo", runtime.row_cache.current)
        snapshot.add("truncated", runtime.truncated)
        snapshot.add("counts", dict(method.counts))
        snapshot.add("llm", self._llm and self._llm.bill)
        return snapshot.files(path)

    def restore(self, path: Path) -> None:
        try:
            saved = Restored(
                path, self.method.backend, self.plan.databases, self.plan.method
            ).values
        except (FileNotFoundError, ValueError) as error:
            raise RunError(
                f"Cannot resume from {path}: {error}. Remove the run's folder to start again."
            ) from error
        self.method.backend = saved["backend"]
        for name in vars(self.method.state):
            setattr(self.method.state, name, saved[f"state.{name}"])
        self._cost = Cost(**saved["cost"])
        self._runtime.row_cache = RowCache(saved["memo"])
        self._runtime.truncated = saved["truncated"]
        self.method.counts = Counter(saved["counts"])
        if self._llm:
            self._llm.bill = saved["llm"]

    def _release_llm(self) -> None:
        if self._llm:
            self._llm.engine.release()

    def _shorten(self, rows: Sequence[Q]) -> list[Q]:
        return self.method.backend.runner.shorten(rows)

    @property
    def _has_trained(self) -> bool:
        return bool(self._cost.steps + self._runtime.stats.steps)

    def _find_other_model(self) -> str | None:
        """Name what wrote the latest answers, or return None if the run's own model did."""
        method, usage = self.method, self._runtime.usage
        if method.own_model:
            return method.own_model
        if self._llm and (method.needs.llm or not self._has_trained) and not usage.searched:
            return self._llm.engine.name if method.learns else None
        if writers := usage.writers:
            return None if writers == [self.plan.model.location] else " and ".join(writers)
        # A method that trains the backbone and calls no model must read the weights itself.
        return None if self._has_trained else "a model of its own"


def _has_input_limit(method: type[Method]) -> bool:
    """Whether `max_input_tokens` applies. It does not to a method's own model, or an LLM alone."""
    return not (method.own_model or (method.needs.llm and not method.learns))


def _answer_tokens(plan: RunPlan, backend: Backend) -> int | None:
    """Return a higher `decoding.max_tokens`, if the recipe's would cut a training target."""
    for row in (row for task in plan.tasks for row in task.dev):
        backend.runner.target(row)  # A target that is too long is refused now, not hours later.
    longest = max(len(backend.runner.target(row)) for task in plan.tasks for row in task.train)
    if longest <= plan.options.decoding.max_tokens or "decoding.max_tokens" in plan.setup.overrides:
        return None
    return min(MAX_TOKENS, round_up(longest + longest // 4, 64))
