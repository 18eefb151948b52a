"""APEX's warm-up, for any method: synthetic examples to learn the first task with."""

from __future__ import annotations

import random
from collections.abc import Iterable
from contextlib import closing

from cspbench import Example, Method, RunError, Task
from cspbench.scoring import canonical
from cspbench_methods.databases import Databases
from cspbench_methods.warmup.options import PAPER_WARMUP, WarmupOptions
from cspbench_methods.warmup.pairs import Pair

__all__ = ["PAPER_WARMUP", "WarmupOptions", "synthesise"]


def synthesise(method: Method, task: Task) -> list[Example]:
    """Examples made as `method.options.warmup` says. There are none after the first task."""
    options = method.options
    if not isinstance(options, WarmupOptions):
        raise TypeError(f"The Options of {method.name} must inherit from WarmupOptions.")
    if task.position > 0 or options.warmup == "none":
        return []
    # These import sqlglot and the grammar, which listing the methods does not need.
    from cspbench_methods.warmup import evolution, templates

    wanted = min(options.warmup_rows, task.limit or options.warmup_rows)
    # Not the run's seed, so that every seed of T5 shares one set of the LLM's replies.
    rng = random.Random(options.warmup_seed)
    with closing(Databases()) as databases:
        if options.warmup == "llm":
            pairs = evolution.Evolution(method, options, task, databases, rng).pairs(wanted)
        else:
            pairs = templates.pairs(task, databases, rng, method.counts, wanted)
        examples = _examples(pairs, wanted)
    method.counts["warmup_kept"] = len(examples)
    if not examples:
        stages = ", ".join(f"{name}: {count}" for name, count in method.counts.items())
        raise RunError(
            f"Nothing survived the warm-up ({stages}). "
            "Try a stronger --llm, or --set warmup=templates."
        )
    return examples


def _examples(pairs: Iterable[Pair], wanted: int) -> list[Example]:
    """The first that differ. Generators are lazy, so no more is made than this takes."""
    kept: dict[tuple[str, str, str], Example] = {}
    for database, question, sql in pairs:
        example = Example(
            id=f"warmup/{len(kept)}",
            text=question,
            input=database.input_for(question),
            database=database,
            sql=sql,
        )
        kept.setdefault((database.id, question, canonical(sql)), example)
        if len(kept) == wanted:
            break
    return list(kept.values())
