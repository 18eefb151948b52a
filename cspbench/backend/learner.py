"""A method at work on its backend: seeded, timed, measured and saved, one task at a time."""

import os
import platform
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from cspbench.backend import VERSION
from cspbench.backend.hardware import find_hardware
from cspbench.backend.model import Backend
from cspbench.backend.reuse import Memo, Shelf
from cspbench.backend.runtime import Runtime
from cspbench.backend.snapshot import Restored, Snapshot, StateFiles
from cspbench.errors import RunError, UserError
from cspbench.files import Writer, home
from cspbench.llm import LLM, Usage
from cspbench.method import Prediction
from cspbench.observer import Observer
from cspbench.plan import Plan
from cspbench.result import Cost
from cspbench.stopwatch import Stopwatch
from cspbench.stream import Question, Task


class Learner:
    def __init__(self, plan: Plan, observer: Observer, stopwatch: Stopwatch | None = None) -> None:
        self._plan, self.stopwatch, self.writer = plan, stopwatch or Stopwatch(), Writer()
        hardware = find_hardware(plan.config.device, mixed_precision=plan.options.mixed_precision)
        hardware.reset_peak_memory()
        cache = home() / "cache" if plan.config.reuse else None
        self._llm = LLM(plan.llm, cache and cache / "llm", observer) if plan.llm else None
        shares_device = bool(os.environ.get("CSPBENCH_SHARED_DEVICE"))
        self._runtime = Runtime(
            hardware,
            plan.options,
            plan.config.seed,
            plan.config.epochs,
            observer,
            Shelf(cache and cache / "work", hardware.peak_memory, self.writer, shares_device),
            self._llm,
            self.stopwatch,
        )
        backend = Backend(plan.model.location, self._runtime)
        self.method = plan.method(plan.options, backend, len(plan.tasks))
        self.cost = Cost()
        self._seconds = 0.0

    @property
    def truncated_inputs(self) -> int:
        return len(self._runtime.truncated)

    @property
    def shared_device(self) -> bool:
        """Whether any of the run's seconds were taken beside other runs."""
        return self._runtime.shelf.shares_device or self._runtime.shelf.charged_shared_time

    @property
    def llm_usage(self) -> Usage | None:
        return self._llm.usage if self._llm else None

    @property
    def notes(self) -> list[str]:
        return self.method.notes + (self._llm.warnings if self._llm else [])

    def close(self) -> None:
        self.writer.close()
        self._runtime.release_llm()

    def environment(self) -> dict[str, Any]:
        hardware = self._runtime.hardware
        return {
            "device": hardware.name,
            "precision": hardware.precision,
            "kernels": hardware.kernels.name,
            "shared_device": self.shared_device,
            "threads": torch.get_num_threads(),
            "platform": platform.platform(),
            "python": platform.python_version(),
            **{package: version(package) for package in ("cspbench", "torch", "transformers")},
            "backend": VERSION,
            "model_fingerprint": self.method.backend.pretrained_fingerprint,
            "model_rounded_to": self._plan.model.rounded_to,
        }

    def learn(self, task: Task) -> None:
        self._runtime.start_task()
        self.method.rng = self._runtime.start_stage(task.position, "learn")
        started = time.perf_counter()
        with self.stopwatch.timing("method"):
            self.method.learn(task)
        self._seconds = time.perf_counter() - started

    def answer(self, position: int, questions: Sequence[Question]) -> list[Prediction]:
        """The method meets the questions shuffled, so that their order says nothing."""
        shuffler = self._runtime.start_stage(position, "shuffle")
        order = shuffler.sample(range(len(questions)), len(questions))
        self.method.rng = self._runtime.start_stage(position, "predict")
        started = time.perf_counter()
        with self.stopwatch.timing("method"):
            answers = list(self.method.predict([questions[index] for index in order]))
        self._seconds += time.perf_counter() - started + self._runtime.seconds_saved
        if len(answers) != len(questions):
            raise UserError(
                f"{self.method.name} gave {len(answers)} predictions for {len(order)} questions."
            )
        by_index = dict(zip(order, map(self._as_prediction, answers), strict=True))
        return [by_index[index] for index in range(len(questions))]

    def answer_untrained(self, questions: Sequence[Question]) -> list[str]:
        """The pretrained model's answers. They are the harness's, and no method pays for them."""
        return self.method.backend.untouched().generate(questions)

    def snapshot(self, path: Path) -> StateFiles:
        """Add the task just done to the cost, and take a copy of all that resuming needs."""
        method, runtime = self.method, self._runtime
        snapshot = Snapshot(self._plan.databases)
        snapshot.add("backend", method.backend)
        for name, value in vars(method.state).items():
            snapshot.add(f"state.{name}", value)
        if snapshot.questions and not method.needs.replay:
            raise UserError(
                f"{method.name} keeps {len(snapshot.questions)} examples between tasks. "
                "Declare `needs = Needs(replay=True)`, so that tables can show it."
            )
        stored = snapshot.parameters + runtime.tally.frozen_encoder_parameters
        peaks = runtime.hardware.peak_memory(), runtime.shelf.peak_memory
        self.cost = replace(
            self.cost,
            seconds=self.cost.seconds + self._seconds,
            steps=self.cost.steps + runtime.tally.steps,
            peak_memory=max(self.cost.peak_memory or 0, *peaks) or None,
            trained_parameters=runtime.tally.trained_parameters,
            stored_parameters=stored if method.learns else 0,
            stored_examples=len(snapshot.questions),
        )
        snapshot.add("cost", asdict(self.cost))
        snapshot.add("memo", runtime.memo.current)
        snapshot.add("truncated", runtime.truncated)
        snapshot.add("counts", dict(method.counts))
        snapshot.add("llm", self._llm and self._llm.bill)
        return snapshot.files(path)

    def restore(self, path: Path) -> None:
        try:
            saved = Restored(path, self.method.backend, self._plan.databases).values
        except (FileNotFoundError, ValueError, SafetensorError) as error:
            raise RunError(
                f"Cannot resume from {path}: {error}. Remove the run's folder to start again."
            ) from error
        self.method.backend = saved["backend"]
        for name in vars(self.method.state):
            setattr(self.method.state, name, saved[f"state.{name}"])
        self.cost = Cost(**saved["cost"])
        self._runtime.memo = Memo(saved["memo"])
        self._runtime.truncated = saved["truncated"]
        self.method.counts = Counter(saved["counts"])
        if self._llm:
            self._llm.bill = saved["llm"]

    def _as_prediction(self, answer: object) -> Prediction:
        prediction = Prediction(answer) if isinstance(answer, str) else answer
        if not isinstance(prediction, Prediction) or not isinstance(prediction.sql, str):
            raise UserError(f"{self.method.name} predicted {answer!r}, where SQL text belongs.")
        return prediction
