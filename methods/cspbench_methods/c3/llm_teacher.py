"""C3's LLM teacher: its SQL where that is right, and its doubts wherever T5 cuts the text alike."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from cspbench import Example, Lesson, Method, Sampling, SoftTargets
from cspbench.llm import Token
from cspbench.scoring import Scorer
from cspbench_methods import asking_for_sql, replies

if TYPE_CHECKING:
    from cspbench.backend.text import Codec

Span = tuple[int, int, bool]
"""A token's start and end, not counting white space, and whether it begins with some."""


def lessons(
    method: Method, examples: Sequence[Example], shown: Sequence[Sequence[Example]], top_k: int
) -> list[Lesson]:
    """`shown` has each example's demonstrations."""
    prompts = [asking_for_sql.prompt(*pair) for pair in zip(examples, shown, strict=True)]
    answers = method.llm.ask(prompts, Sampling(top_logprobs=top_k))
    if any(x.text for x in answers) and not any(x.tokens for x in answers):
        method.notes.append("The LLM gave no log-probabilities, so all its targets are one-hot.")
    taught = []
    with Scorer() as scorer:
        for example, answer in zip(examples, answers, strict=True):
            sql = replies.answer(answer)
            right = bool(sql and scorer.score(example.database, example.sql, sql).em)
            method.counts["teacher_right" if right else "teacher_wrong"] += 1
            target = replace(example, sql=sql) if right else example
            soft = align(method.backend.parser.codec, target.sql, answer.tokens if right else ())
            taught.append(Lesson.of(target, soft=soft))
    return taught


def align(codec: Codec, sql: str, tokens: Sequence[Token]) -> SoftTargets:
    """A T5 token with the span of one of the LLM's inherits its alternatives, as far as T5 has
    them, and without renormalising. Every other is one-hot."""
    import torch

    target = codec.target(sql)
    pieces = [codec.piece(token) for token in target[:-1]]
    written = [codec.spell(token.text) for token in tokens]
    start = _squeezed("".join(written)).find(_squeezed("".join(pieces)))
    by_span = dict(zip(_spans(written, 0), tokens, strict=True)) if start >= 0 else {}

    rows = [[(token, 1.0)] for token in target]
    for index, span in enumerate(_spans(pieces, start)):
        if span[0] < span[1] and span in by_span:
            mapped = ((codec.token(codec.spell(x)), p) for x, p in by_span[span].alternatives)
            known = [(token, math.exp(score)) for token, score in mapped if token is not None]
            rows[index] = known or rows[index]
    width = max(map(len, rows))
    padded = [row + [(0, 0.0)] * (width - len(row)) for row in rows]
    return SoftTargets(*(torch.tensor([[x[n] for x in row] for row in padded]) for n in (0, 1)))


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _spans(texts: Sequence[str], start: int) -> Iterator[Span]:
    for text in texts:
        end = start + len(_squeezed(text))
        yield start, end, text[:1].isspace()
        start = end
