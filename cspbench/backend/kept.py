"""Finds the stream's rows in a state that holds them as text or as tokens.

It cannot find a row that was reworded, encoded or learned by heart.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from cspbench.backend.text import Codec
from cspbench.stream import Example, Question

LEAST_WORDS = 3
"""A shorter question could as well be a column's name."""


def kept_rows(
    texts: Mapping[str, str],
    tokens: Mapping[tuple[int, ...], str],
    rows: Iterable[Question],
    codec: Codec,
) -> list[str]:
    """The place of each row that is kept. The state's values come with their places."""
    squeezed = {_squeezed(text): place for text, place in texts.items()}
    everything = "\n".join(squeezed)

    def place_of(text: str, as_tokens: Callable[[], list[int]]) -> str | None:
        if (wanted := _squeezed(text)) in everything and len(text.split()) >= LEAST_WORDS:
            return next(place for held, place in squeezed.items() if wanted in held)
        return tokens.get(tuple(as_tokens())) if tokens else None

    questions, queries = {}, {}
    for row in rows if texts or tokens else ():
        if place := place_of(row.text, partial(codec.source, row.input)):
            questions[row.text] = place
        if isinstance(row, Example) and (
            place := place_of(row.sql, partial(codec.target, row.sql))
        ):
            queries[row.sql] = place
    return list(max(questions, queries, key=len).values())


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())
