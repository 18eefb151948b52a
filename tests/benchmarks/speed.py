"""Times our backend beside plain transformers and peft, on rows of the combined stream.

`ratio` is against the papers' way, and `ratio_careful` against a careful user's best. All three
train with the same dropout. The first use trains a model to decode with, and caches it.
"""

import argparse
import json
import random
import sys
import time
from functools import cache, partial

from cspbench.cli import use_huge_pages

use_huge_pages()  # As the command does, and for the baselines too. It must come before torch.

import torch  # noqa: E402
from baselines import PAPERS, Plain, careful  # noqa: E402

from cspbench import Config, Lora  # noqa: E402
from cspbench.backend.hardware import find_hardware  # noqa: E402
from cspbench.backend.model import Backend  # noqa: E402
from cspbench.backend.reuse import Memo, Shelf  # noqa: E402
from cspbench.backend.runtime import Runtime  # noqa: E402
from cspbench.files import home  # noqa: E402
from cspbench.plan import make_plan  # noqa: E402
from cspbench_methods.vectors import by_nearest, cosines, kmeans  # noqa: E402

EXPERTS_PER_TASK = 5
TEACHING_ROWS, TEACHING_EPOCHS = 60, 4
"""Of each task: enough for the model to write queries of the usual length, and end them."""


class Benchmark:
    def __init__(self, arguments):
        self.hardware = find_hardware(arguments.device, mixed_precision=not arguments.fp32)
        on_gpu = self.hardware.device.type == "cuda"
        self.model = arguments.model or f"google-t5/t5-{'base' if on_gpu else 'small'}"
        self.rows = arguments.rows or (1600 if on_gpu else 140)
        plan = make_plan(Config("apex", "combined", model=self.model))
        self.tasks, self.options = plan.tasks, plan.options

    def backend(self):
        shelf = Shelf(home() / "cache" / "work")
        return Backend(self.model, Runtime(self.hardware, self.options, shelf=shelf))

    def sample(self, rows):
        return random.Random(0).sample(rows, min(self.rows, len(rows)))

    def train_full(self):
        rows = self.sample([row for task in self.tasks for row in task.train])
        settings, backend = self.options.backbone.but(epochs=1), self.backend()
        backend.runtime.shelf = Shelf(None)
        papers, tuned = (Plain(backend, way) for way in self.ways(settings))
        return rows, [partial(x.train, settings=settings) for x in (backend, papers, tuned)]

    def train_experts(self):
        rows = self.sample(list(self.tasks[0].train))
        settings, backend = self.options.expert.but(epochs=1), self.backend()
        backend.runtime.shelf = Shelf(None)
        vectors = backend.features([row.input for row in rows])
        centres, _ = kmeans(vectors, EXPERTS_PER_TASK)
        clusters = by_nearest(rows, vectors, centres)
        experts = [backend.new_expert(Lora()) for _ in clusters]

        def shares(some):
            return [[row for row in cluster if row in some] for cluster in clusters]

        def together(some):
            backend.train_experts(
                experts, shares(set(some)), [[]] * len(experts), settings=settings
            )

        def in_turn(plain, some):
            for expert, share in zip(experts, shares(set(some)), strict=True):
                plain.train(share, settings, expert)

        plains = (Plain(backend, way, experts) for way in self.ways(settings))
        return rows, [together, *(partial(in_turn, plain) for plain in plains)]

    def decode_greedy(self):
        return self.decode(beams=1)

    def decode_beam(self):
        return self.decode(beams=4)

    def decode(self, beams):
        backend, route, plains = routed_model(self)
        decoding = self.options.decoding.but(beams=beams)
        backend.runtime.options = self.options.but(decoding=decoding)

        def ours(some):
            backend.runtime.memo = Memo()
            return backend.generate(some, [route[row] for row in some])

        def theirs(plain, some):
            return plain.generate(some, [route[row] for row in some], decoding)

        return list(route), [ours, *(partial(theirs, plain) for plain in plains)]

    def ways(self, settings):
        return PAPERS, careful(settings.batch_size, self.hardware)

    def measure(self, name):
        rows, works = getattr(self, name)()
        speeds, answers = [], []
        for work in works:
            work(rows[: max(4, len(rows) // 12)])
            started = self.clock()
            answers.append(work(rows))
            speeds.append(len(rows) / (self.clock() - started))
        found = {
            "name": name,
            "ratio": speeds[0] / speeds[1],
            "ratio_careful": speeds[0] / speeds[2],
        }
        found |= dict(zip(("rows_a_second", "papers", "careful"), speeds, strict=True))
        if name.startswith("decode"):
            found["same_text"] = sum(map(str.__eq__, *answers[:2])) / len(rows)
        where = {"device": self.hardware.name, "precision": self.hardware.precision}
        return (
            found
            | {"rows": len(rows), "model": self.model, "threads": torch.get_num_threads()}
            | where
        )

    def clock(self):
        if self.hardware.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


@cache
def routed_model(benchmark):
    """A trained backend, each test row's expert out of five for each task, and the baselines."""
    backend, tasks = benchmark.backend(), benchmark.tasks
    taught = [random.Random(0).sample(task.train, TEACHING_ROWS) for task in tasks]
    print("Training the model that decodes, unless it is cached.", file=sys.stderr)
    settings = benchmark.options.backbone.but(epochs=TEACHING_EPOCHS)
    backend.train([row for rows in taught for row in rows], settings=settings)

    vectors = (backend.features([row.input for row in rows]) for rows in taught)
    keys = torch.cat([kmeans(own, EXPERTS_PER_TASK)[0] for own in vectors])
    experts = [backend.new_expert(Lora()) for _ in keys]
    for expert in experts:  # A fresh one changes nothing, and could not show a mix-up.
        noise = torch.randn(expert.weights.shape, generator=torch.Generator().manual_seed(0))
        expert.weights.add_(1e-3 * noise.to(expert.weights.device))
    rows = benchmark.sample([row for task in tasks for row in task.test])
    nearest = cosines(backend.features([row.input for row in rows]), keys).argmax(1).tolist()
    route = {row: experts[index] for row, index in zip(rows, nearest, strict=True)}
    return backend, route, [Plain(backend, way, experts) for way in benchmark.ways(settings)]


def main():
    names = ["train_full", "train_experts", "decode_greedy", "decode_beam"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--model", help="by default t5-base on a GPU, and t5-small on a CPU")
    parser.add_argument("--rows", type=int, help="by default 1600 on a GPU, and 140 on a CPU")
    parser.add_argument("--device")
    parser.add_argument("--fp32", action="store_true", help="as on a processor without bf16")
    arguments = parser.parse_args()
    benchmark, results = Benchmark(arguments), []
    for name in arguments.only:
        results.append(found := benchmark.measure(name))
        line = (
            "{name:14} {rows_a_second:7.1f} rows a second: {ratio:5.2f} times the papers' way, "
            "{ratio_careful:5.2f} times a careful user's"
        )
        print(line.format(**found), file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
