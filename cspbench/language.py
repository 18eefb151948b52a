"""The `Language` hook: everything that depends on what a stream's targets are written in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import pluggy

from cspbench.readers.replies import extract_answer
from cspbench.scoring.scorer import ExampleScorer
from cspbench.values.stream import Example, InputStyle, Q, Question, Splits

hookimpl = pluggy.HookimplMarker("cspbench")
"""Marks a function of a plugin as the implementation of the hook with its name."""

TokenCounter = Callable[[str], int]
"""Gives a text's length in tokens, as the model reads it."""


class Language:
    """A target language, such as SQL. A subclass needs only a `name`: the defaults compare text.

    To add a score, list its name in `scores` and return its verdict from `score`.
    """

    name: ClassVar[str]
    """What a `Stream` calls it."""
    scores: ClassVar[Sequence[str]] = ("em",)
    """The names of its scores. Every language has `em`, which is exact match."""
    score_descriptions: ClassVar[Mapping[str, str]] = {
        "em": "Exact match: the answer is the same text as gold, apart from spacing."
    }
    """One sentence on what each score asks, for reports. A score may have none."""
    version: ClassVar[int] = 1
    """Raise it when a score or a model's text changes, so that older runs are not reused."""
    check_version: ClassVar[int] = 1
    """Raise it when `choose_answer` changes, so that runs with `decoding.check` are not reused."""
    instruction: ClassVar[str] = "Write the meaning representation of this question.\n"
    """What a decoder-only model reads before each input."""
    answer_label: ClassVar[str] = "Answer"
    """What a decoder-only model with no chat template reads after each input."""

    def score(self, example: Example, prediction: str) -> Mapping[str, bool | None]:
        """Return whether the prediction is right by each score, or None if it cannot be judged."""
        golds = map(self.canonical, self.alternatives(example.target))
        return {"em": self.canonical(prediction) in golds}

    def slices(self, example: Example) -> Mapping[str, bool]:
        """Return whether the example is in each named group of rows that gets its own accuracy."""
        return {}

    def scorer(self, *, background: bool = False) -> ExampleScorer:
        """Return a run's scorer. Override it to keep state, or to score in the `background`."""
        return ExampleScorer(self.score, self.slices)

    def canonical(self, target: str) -> str:
        """Normalise a target, so that two that count as the same have equal text."""
        return " ".join(target.split())

    def alternatives(self, target: str) -> list[str]:
        """Return the acceptable answers that one gold target lists. A model learns the first."""
        return [target]

    def training_target(self, target: str) -> str:
        """Return the text that a model is trained to write for a gold target."""
        return target

    def extract_answer(self, reply: str) -> str:
        """Return the answer in the reply of a chat model that was not fine-tuned in this run."""
        return extract_answer(reply, self.answer_label)

    def input_for(self, question: str, context: str = "") -> str:
        """Return what a model reads for a question that has no database."""
        return f"{context} | {question}" if context else question

    def with_input(self, row: Q, style: InputStyle) -> Q:
        """Return the row with the input that a model reads under this value of `--input`."""
        return row

    def shortened(self, row: Q, count: TokenCounter, limit: int) -> Q:
        """Return the row with its input cut to `limit` tokens, or the same object if unchanged."""
        return row

    def lacks_context(self, example: Example, count: TokenCounter, limit: int) -> bool:
        """Whether the input, as the model reads it, lacks something that the target needs."""
        return False

    def choose_answer(self, question: Question, beams: Sequence[str]) -> str:
        """Return the answer under `decoding.check`: one of the beams, or a repair of one."""
        return beams[0]

    def check_tasks(self, stream: str, tasks: Iterable[Splits]) -> None:
        """Raise `UserError` if a run on these tasks could not be scored."""

    def input_versions(self, style: InputStyle) -> Mapping[str, int]:
        """Return the versions of the code that writes inputs, for a run's identity."""
        return {}

    def file_digests(self, rows: Iterable[Question]) -> dict[str, str]:
        """Return a hash of each file that the rows' verdicts depend on, such as a database."""
        return {}

    def software(self) -> Mapping[str, str]:
        """Return the version of any program that scores, for a result's `environment`."""
        return {}
