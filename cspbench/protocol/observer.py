"""The callbacks through which a run reports its progress."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from cspbench.plugins.tracker import Tracker
from cspbench.protocol.plan import RunPlan
from cspbench.records.result import Result
from cspbench.values.progress import Activity, Epoch, Progress
from cspbench.values.stream import Example


class Observer(Progress):
    """Ignores every event. Subclass it to show a run's progress."""

    def run_started(self, plan: RunPlan, result: Result, folder: Path) -> None:
        """Called when a run starts or resumes, at the task `result.finished_tasks`."""

    def task_started(self, position: int) -> None:
        pass

    def task_finished(self, result: Result) -> None:
        pass

    def note(self, message: str) -> None:
        pass


class Tracking(Progress):
    """Passes a run's progress on to its observer, and its epochs to its trackers too."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self._listeners: list[Observer | Tracker] = [observer]

    def training_started(self, examples: Sequence[Example]) -> None:
        self.observer.training_started(examples)

    def epoch_finished(self, epoch: Epoch) -> None:
        for listener in self._listeners:
            listener.epoch_finished(epoch)

    def task_finished(self, result: Result) -> None:
        for listener in self._listeners:
            listener.task_finished(result)

    @contextmanager
    def working(self, activity: Activity, total: float) -> Iterator[Callable[[float], None]]:
        with self.observer.working(activity, total) as advance:
            yield advance

    @contextmanager
    def sending_to(
        self, kinds: Sequence[type[Tracker]], folder: Path, result: Result
    ) -> Iterator[None]:
        with ExitStack() as opened:
            self._listeners += [opened.enter_context(closing(x(folder, result))) for x in kinds]
            yield
