"""What `decoding.check` adds to the final answers of runs: `python benchmarks/repair.py`.

A run keeps only its best beam, so this leaves out what choosing among beams adds.
The runs' data must have been imported.
"""

import argparse
import time
from pathlib import Path
from statistics import mean

from cspbench.data.gold import GoldLoader
from cspbench.records.store import find_runs
from cspbench.report import labels
from cspbench.sql import Scorer
from cspbench.sql.checking.validation import compile_error
from cspbench.sql.language import Sql


def accuracy(verdicts, score):
    return 100 * mean(x for verdict in verdicts if (x := getattr(verdict, score)) is not None)


def figures(scorer, tasks, answers):
    """ACC_a by em and by ex, and how many of the rows that ex judges SQLite cannot prepare."""
    verdicts = [[scorer.score(x.database, x.sql, answers[x.id]) for x in task] for task in tasks]
    em, ex = (mean(accuracy(task, score) for task in verdicts) for score in ("em", "ex"))
    unprepared = sum(
        verdict.ex is False and bool(compile_error(row.database, answers[row.id]))
        for task, judged in zip(tasks, verdicts, strict=True)
        for row, verdict in zip(task, judged, strict=True)
    )
    return em, ex, unprepared


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="*", default=[Path("leaderboard")])
    gold = GoldLoader(fetch=False)
    print("| Run | EM | EX | Do not run | ms an answer |\n|---|--:|--:|--:|--:|")
    with Scorer() as scorer:
        for folder in find_runs(parser.parse_args().runs):
            result = folder.result()
            tasks = [task.test for task in gold.rows(result).tasks.values()]
            before = {x.id: x.pred for x in folder.predictions(len(tasks) - 1)}
            started = time.process_time()
            after = {x.id: Sql().choose_answer(x, [before[x.id]]) for t in tasks for x in t}
            cost = 1000 * (time.process_time() - started) / len(after)
            pairs = zip(figures(scorer, tasks, before), figures(scorer, tasks, after), strict=True)
            cells = " | ".join(f"{round(old, 1)} to {round(new, 1)}" for old, new in pairs)
            name = f"{labels.label(result)}, {result.stream}, {result.order_name}, {result.seed}"
            print(f"| {name} | {cells} | {cost:.2f} |", flush=True)


if __name__ == "__main__":
    main()
