"""The replay memory: a number of examples for each task, or one budget for the whole stream."""

from collections.abc import Sequence
from typing import ClassVar

from pydantic import PositiveInt

from cspbench import Example, Method, Needs, Task
from cspbench_methods.common.options import BACKBONE_GRID


class Replay(Method):
    """The base of every method with a replay memory. Its `learn` calls `remember`."""

    needs = Needs(replay=True)
    recipes: ClassVar[dict[str, dict[str, object]]] = {"quick": {"memory": 4}}
    grid = BACKBONE_GRID

    class Options(Method.Options):
        replaces = {"memory_budget": "memory"}

        memory: PositiveInt | None = 15
        """How many examples of each task are kept for replay. null keeps them all."""
        memory_budget: PositiveInt | None = None
        """The most examples kept for the whole stream, in place of `memory`. The tasks so far
        share it equally, so the earlier ones give up examples to each new one."""

    class State(Method.State):
        memories: list[list[Example]] = []
        """The examples kept of each task."""

    options: Options
    state: State

    def remember(self, task: Task) -> None:
        """Append the task's memory to `state.memories`, and shrink the others to fit a budget."""
        memories, options = self.state.memories, self.options
        if options.memory_budget is None:
            size = len(task.train) if options.memory is None else options.memory
            memories.append(self.choose(task.train, min(size, len(task.train))))
        else:
            self.fit_budget([*memories, task.train], options.memory_budget)

    def fit_budget(self, memories: Sequence[Sequence[Example]], budget: int) -> None:
        """Store at most `budget` of these examples, which have one list for each task."""
        sizes = equal_shares(list(map(len, memories)), budget)
        self.state.memories = list(map(self.choose, memories, sizes))
        if not all(sizes):
            self.notes.append(f"memory_budget={budget} leaves some tasks with no example.")

    def choose(self, examples: Sequence[Example], size: int) -> list[Example]:
        """Return the `size` examples of one task that are kept. By default they are random."""
        return self.rng.sample(examples, size)


def equal_shares(sizes: Sequence[int], budget: int) -> list[int]:
    """Divide a budget equally between tasks of these sizes. A small task leaves others more."""
    shares = [0] * len(sizes)
    smallest_first = sorted(range(len(sizes)), key=sizes.__getitem__)
    for served, task in enumerate(smallest_first):
        shares[task] = min(sizes[task], (budget - sum(shares)) // (len(sizes) - served))
    return shares
