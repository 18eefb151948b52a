from pydantic import PositiveInt

from cspbench import Example, Method, Needs, Step, Task


class Emr(Method):
    """Fine-tune with a few remembered examples of every earlier task in each step."""

    needs = Needs(replay=True)
    recipes = {"quick": {"memory": 4}}

    class Options(Method.Options):
        memory: PositiveInt = 15
        """Examples kept of each task."""

    class State(Method.State):
        memories: list[list[Example]] = []

    options: Options
    state: State

    def learn(self, task: Task) -> None:
        size = min(self.options.memory, len(task.train))
        self.state.memories.append(self.rng.sample(task.train, size))
        self.backend.train(task.train, task.dev, sampler=self.steps)

    def steps(self, batches: list[list[Example]]) -> list[Step]:
        return [[batch, *self.state.memories[:-1]] for batch in batches]


class Emar(Emr):
    """EMR, and a step on all the memories after each epoch."""

    def steps(self, batches: list[list[Example]]) -> list[Step]:
        return [*super().steps(batches), self.state.memories]
