"""Asks an LLM for the SQL of a question. No paper published its prompt, so this one is ours."""

from collections.abc import Sequence

from cspbench import Example, Question
from cspbench_methods.databases import create_tables


def prompt(question: Question, demonstrations: Sequence[Example] = ()) -> str:
    shown = "".join(f"Question: {x.text}\nSQL: {x.sql}\n\n" for x in demonstrations)
    if shown:
        shown = f"These examples, which may be for other databases, show the style:\n\n{shown}"
    return (
        f"{shown}Here is a SQLite database.\n\n{create_tables(question.database)}\n\n"
        "Write one SQLite query that answers this question, and nothing else.\n\n"
        f"Question: {question.text}"
    )
