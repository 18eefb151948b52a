"""The routing ablations of schema-experts, on dev rows.

python tests/benchmarks/routing.py          how often each router finds the task; it trains nothing
python tests/benchmarks/routing.py RUN      a run's accuracy on the tasks that it has not learned
"""

import argparse
from statistics import mean
from typing import get_args

from cspbench.asking import TrainedRun
from cspbench.config import Config
from cspbench.plan import make_plan
from cspbench.scoring import Scorer
from cspbench_methods.schema_experts import routing, signatures


def seen_schemas():
    for stream in ("spider", "combined", "spider-clean", "spider-skills"):
        tasks = make_plan(Config("schema-experts", stream)).tasks
        pool = [signatures.of(task.train) for task in tasks]
        for router in get_args(routing.Router):
            right = mean(
                choice.expert == number
                for number, task in enumerate(tasks)
                for choice in routing.choose(task.dev, pool, router, "alike")
            )
            print(f"{stream} router={router}: {right:.1%} to the right task")


def unseen_schemas(folder, numbers, limit):
    run = TrainedRun(folder)
    method = run.method
    config = Config("schema-experts", run.result.stream, order=numbers, limit=limit)
    rows = [row for task in make_plan(config).tasks for row in task.dev]
    answers = {}
    for unseen in get_args(routing.Unseen):
        vars(method)["options"] = method.options.but(unseen=unseen)
        answers[f"unseen={unseen}"] = [x.sql for x in method.predict(rows)]
    with Scorer() as scorer:
        for name, queries in answers.items():
            pairs = zip(rows, queries, strict=True)
            verdicts = [scorer.score(row.database, row.sql, sql) for row, sql in pairs]
            em, ex = ([getattr(x, score) for x in verdicts] for score in ("em", "ex"))
            ex = [x for x in ex if x is not None]
            print(f"{name}: {mean(em):.1%} EM, {mean(ex):.1%} EX of {len(rows)} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", nargs="?")
    parser.add_argument("--tasks", type=int, nargs="+", default=[0, 6])
    parser.add_argument("--limit", type=int, default=160)
    arguments = parser.parse_args()
    if arguments.run:
        unseen_schemas(arguments.run, arguments.tasks, arguments.limit)
    else:
        seen_schemas()
