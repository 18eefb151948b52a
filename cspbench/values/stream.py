"""What a stream is made of: questions, examples and tasks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from cspbench.values.database import Database

InputStyle = Literal["published", "full", "values"]
NO_DATABASE = Database("", ())
EVIDENCE = " Evidence: "


@dataclass(frozen=True, kw_only=True)
class Question:
    """What a method is asked. It never holds the answer."""

    text: str
    """The question. Where its row has evidence, " Evidence: " and that follow."""
    input: str
    """What the model reads: any context, such as a schema, and then the question."""
    database: Database = NO_DATABASE
    """What it is asked about, in a language that has databases."""
    context: str = ""
    """What else the question depends on, such as a dialogue so far. `input` already holds it."""
    task: int | None = None
    """Its task's position in the run, for a method that declares `Needs(task_id=True)`."""

    def question(self, task: int | None = None) -> "Question":
        """Return the question alone, without the id and target that an `Example` adds."""
        return Question(
            text=self.text,
            input=self.input,
            database=self.database,
            context=self.context,
            task=task,
        )


Q = TypeVar("Q", bound=Question)


@dataclass(frozen=True, kw_only=True, init=False)
class Example(Question):
    """A question with its gold answer, which may be given as `target` or as `sql`."""

    id: str
    """Unique in its stream."""
    target: str
    """The gold answer, in the stream's language."""

    def __init__(
        self, *, id: str, target: str | None = None, sql: str | None = None, **question: Any
    ) -> None:
        if target is None and sql is None:
            raise TypeError("An Example needs a `target`.")
        super().__init__(**question)
        # `sql` wins, because `replace(row, sql=...)` passes the old `target` too.
        vars(self).update(id=id, target=target if sql is None else sql)

    @property
    def sql(self) -> str:
        """The `target`, by the name that suits a SQL stream."""
        return self.target


def without_evidence(question: Question) -> str:
    return question.text.partition(EVIDENCE)[0]


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a method learns from at one step of a run."""

    position: int
    """0 for the first task of the run, whatever the order."""
    train: list[Example]
    dev: list[Example]
    unlabelled: list[Question]
    """Empty unless the method declares `Needs(unlabelled=True)`."""
    limit: int | None = None
    """The most rows that a method may write for this task, if the run caps them."""


@dataclass(frozen=True, kw_only=True)
class Splits:
    """All the rows of one task, as the harness holds them."""

    name: str
    train: tuple[Example, ...]
    dev: tuple[Example, ...]
    test: tuple[Example, ...]
    unlabelled: tuple[Question, ...] = ()
    missing_files: tuple[str, ...] = ()
    """The files of its source that this copy lacks. A task that lacks any is marked as partial."""

    def rows(self) -> Iterator[Question]:
        yield from (*self.train, *self.dev, *self.test, *self.unlabelled)


@dataclass(frozen=True, kw_only=True)
class Stream:
    """A sequence of tasks. Plugins register these, so making one must cost nothing."""

    name: str
    summary: str
    load: Callable[[], list[Splits]]
    """Reads the tasks, in their default ("warm") order."""
    sources: tuple[str, ...] = ()
    """The data sources that must be imported before `load` is called."""
    language: str = "sql"
    """The name of the registered `Language` that its targets are written in."""
    cold_start: tuple[int, ...] | None = None
    orders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Published task orders, by the names that `--order` and `--orders` take."""
    default_recipe: str = "standard"
    default_input: InputStyle = "full"
    """"published" keeps each row's own input, "full" shows the whole schema, and "values" adds
    its foreign keys and the cells that the question mentions."""
