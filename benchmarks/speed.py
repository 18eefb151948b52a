"""Times our backend beside transformers with peft, compiled or not, and beside CTranslate2.

Each does the same rows with the same dropout. Loading, converting, compiling and warming up are
off the clock, and are reported as `setup_seconds`. A ratio above 1 means that we are faster.
Training is timed on its last epoch. Decoding is timed with a model that has learned the tasks,
which the first use trains and caches, and each baseline gets the batch size that suits it best.
Each timing is printed as soon as it is made. A decoder-only --model meets the baselines that can
run it.
"""

import multiprocessing
import random
import signal
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from statistics import mean

from cspbench.backend.process import avoid_page_faults

avoid_page_faults()  # As the command does, and for the baselines too. It must come before torch.

import baselines  # noqa: E402
import torch  # noqa: E402
from measuring import Bench, Stopwatch, failure, matmul_peak, model_flags, now, report  # noqa: E402

from cspbench import Config, Decoding, Training  # noqa: E402
from cspbench.backend.cache.entries import work_folder  # noqa: E402
from cspbench.backend.cache.reuse import DiskCache, RowCache  # noqa: E402
from cspbench.backend.model import Backend  # noqa: E402
from cspbench.backend.runtime import Runtime  # noqa: E402
from cspbench.protocol.plan import make_plan  # noqa: E402
from cspbench.values.progress import Progress  # noqa: E402
from cspbench_methods.common.vectors import by_nearest, kmeans  # noqa: E402

WORKS = {
    "train_full": lambda works: works.train_full(),
    "train_experts": lambda works: works.train_experts(),
    "decode_greedy": lambda works: works.decode(beams=1, routed=True),
    "decode_beam": lambda works: works.decode(beams=4, routed=True),
    "decode_greedy_one_model": lambda works: works.decode(beams=1, routed=False),
    "decode_beam_one_model": lambda works: works.decode(beams=4, routed=False),
}
BASELINES = "careful", "papers", "compiled", "ctranslate2", "mixed"
BY_FAMILY = {"t5": BASELINES[:4], "decoder-only": ("careful", "mixed")}
ROWS_AN_EXPERT = 46
"""The most that are routed, as `apex` ends `combined` with 1,626 test rows and 35 experts."""
TASKS = {"combined": (4, 6)}
"""The tasks that the decoding model learns. On any other stream they are the first two."""
PRETRAINING_ROWS = 1000
PRETRAINING_EPOCHS = {"t5": 6, "decoder-only": 2}


class EpochClock(Progress):
    """Notes the time at which each epoch ends."""

    def __init__(self):
        self.ends = {}

    def epoch_finished(self, epoch):
        self.ends[epoch.epoch] = now()

    @property
    def last_epoch(self):
        *_, before, last = self.ends.values()
        return last - before


@dataclass(frozen=True)
class Work:
    backend: Backend
    shares: dict
    """The rows of each expert, or under None of the bare model."""
    settings: Training | Decoding
    baselines: tuple[str, ...]

    @property
    def rows(self):
        return list(chain(*self.shares.values()))

    def do(self):
        """Do the work with our backend."""
        experts, shares = list(self.shares), list(self.shares.values())
        if isinstance(self.settings, Decoding):
            runtime = self.backend.runtime
            runtime.row_cache = RowCache()
            runtime.options = runtime.options.but(decoding=self.settings)
            routes = [expert for expert, rows in zip(experts, shares, strict=True) for _ in rows]
            return self.backend.generate(list(chain(*shares)), routes)
        if None in self.shares:
            self.backend.train(*shares, settings=self.settings)
        else:
            self.backend.train_experts(experts, shares, [[]] * len(experts), settings=self.settings)
        return None

    def flops(self, texts):
        """Count the linear layers' arithmetic, without padding, attention or LoRAs."""
        model, runner = self.backend.model, self.backend.runner
        sizes = {
            n: x.weight.numel() for n, x in model.named_modules() if type(x) is torch.nn.Linear
        }
        if model.config.is_encoder_decoder:
            of_source = "EncDecAttention.k", "EncDecAttention.v"
            read = sum(sizes[n] for n in sizes if n.startswith("encoder") or n.endswith(of_source))
            written = sum(sizes.values()) - read
        else:
            written = sum(sizes.values())
            read = written - model.get_output_embeddings().weight.numel()
        sources = sum(len(runner.source(row.input)) for row in self.rows)
        targets = sum(len(runner.tokens(x)) for x in texts or (row.target for row in self.rows))
        if texts:
            return 2 * (read * sources + written * targets * self.settings.beams)
        return (6 if None in self.shares else 4) * (read * sources + written * targets)


class Works:
    def __init__(self, bench, arguments):
        self.bench, self.experts = bench, arguments.experts
        self.rows = arguments.rows or (768 if bench.on_gpu else 200)
        self.training_rows = arguments.rows or (768 if bench.on_gpu else 96)
        self.plan = make_plan(
            Config("apex", arguments.stream, recipe="standard", model=bench.model)
        )
        self.options = self.plan.options.but(mixed_precision=bench.mixed_precision)
        self.learned = [self.plan.tasks[x] for x in TASKS.get(arguments.stream, (0, 1))]
        self.pretraining_epochs = arguments.pretraining_epochs
        if self.pretraining_epochs is None:
            self.pretraining_epochs = PRETRAINING_EPOCHS[self.plan.setup.family]
        self.epochs = 1 + (baselines.CAPTURE_PASSES if bench.on_gpu else 1)

    def train_full(self):
        shares = {None: sample_rows(self.plan.tasks, "train", self.training_rows)}
        settings = self.options.backbone.but(epochs=self.epochs)
        return Work(self.new_backend(adapt_rank=None), shares, settings, BASELINES[:3])

    def train_experts(self):
        backend, rows = (
            self.new_backend(),
            sample_rows(self.plan.tasks[:1], "train", self.training_rows),
        )
        shares = route(backend, rows, new_pool(backend, rows, self.experts))
        return Work(backend, shares, self.options.expert.but(epochs=self.epochs), BASELINES[:3])

    def decode(self, *, beams, routed):
        backend, pool = self._trained
        settings = self.options.decoding.but(beams=beams)
        rows = sample_rows(self.learned, "dev", self.rows)
        rows += sample_rows(self.learned, "test", self.rows - len(rows))
        if not routed:
            return Work(backend, {None: rows}, settings, ("careful", "ctranslate2"))
        shares = route(backend, rows[: ROWS_AN_EXPERT * self.experts], pool)
        return Work(backend, shares, settings, ("careful", "papers", "ctranslate2", "mixed"))

    @cached_property
    def _trained(self):
        print("Training the model that decodes, unless it is cached.", file=sys.stderr)
        backend, rows = self.new_backend(), [row for task in self.learned for row in task.train]
        if len(rows) > PRETRAINING_ROWS:
            rows = sample_rows(self.learned, "train", PRETRAINING_ROWS)
        backend.runtime.disk_cache = DiskCache(work_folder())
        if epochs := self.pretraining_epochs:
            backend.train(rows, settings=self.options.backbone.but(epochs=epochs, batch_size=8))
        rows = sample_rows(self.learned, "train", 8 * self.experts)
        pool = new_pool(backend, rows, self.experts)
        # A fresh expert changes nothing, and could not show a mix-up.
        settings = self.options.expert.but(epochs=1, lr=self.options.expert.lr / 10)
        Work(backend, route(backend, rows, pool), settings, ()).do()
        backend.runtime.disk_cache = DiskCache(None)
        return backend, pool

    def new_backend(self, **changes):
        options, language = self.options.but(**changes), self.plan.language
        runtime = Runtime(self.bench.hardware, options, language=language)
        return Backend(self.plan.model.location, runtime)


def sample_rows(tasks, split, count):
    """Sample rows with distinct inputs, since our cache would answer a repeat for free."""
    rows = {row.input: row for task in tasks for row in getattr(task, split)}
    return random.Random(0).sample(list(rows.values()), min(count, len(rows)))


def new_pool(backend, rows, count):
    """Return fresh experts, and their keys."""
    keys, _ = kmeans(backend.features([row.input for row in rows]), count)
    return [backend.new_expert(baselines.LORA) for _ in keys], keys


def route(backend, rows, pool):
    experts, keys = pool
    shares = by_nearest(rows, backend.features([row.input for row in rows]), keys)
    return {expert: share for expert, share in zip(experts, shares, strict=True) if share}


class Contest:
    """Baselines run in another process, where even a crash or a CUDA error stops nothing else."""

    def __init__(self, bench, wanted, batch_sizes, scratch):
        self.bench, self.wanted, self.scratch = bench, wanted, scratch
        self.batch_sizes = batch_sizes or bench.batch_sizes
        self._peak = matmul_peak(bench.hardware)
        self._process = None
        self._files, self._failures = {}, {}

    def measure(self, work):
        """Yields each timing as soon as it is made."""
        ours, texts = self._ours(work)
        yield {"by": "ours"} | ours
        job = self._job(work)
        for name in filter(self.wanted.__contains__, work.baselines):
            yield {"by": name} | (found := self._theirs(name, job, work, ours, texts))
            if name == "compiled" and "error" in found and self.bench.on_gpu:
                name = "compiled_without_graphs"
                yield {"by": name} | self._theirs(name, job, work, ours, texts)

    def close(self):
        if self._process:
            self._process.shutdown()
        self._process = None

    def _ours(self, work):
        texts, rows = None, len(work.rows)
        with Stopwatch() as whole:
            if isinstance(work.settings, Training):
                work.backend.runtime.progress = clock = EpochClock()
                work.do()
                seconds = clock.last_epoch
            else:
                for _ in range(baselines.CAPTURE_PASSES if self.bench.on_gpu else 1):
                    work.do()
                with Stopwatch() as watch:
                    texts = work.do()
                seconds = watch.seconds
        found = {"rows": rows, "rows_a_second": rows / seconds, "peak_gflops": self._peak / 1e9}
        found["share_of_peak"] = work.flops(texts) / seconds / self._peak
        if texts:
            tokens, canonical = work.backend.runner.tokens, work.backend.runtime.language.canonical
            found["tokens_an_answer"] = mean(len(tokens(x)) for x in texts)
            pairs = zip(texts, work.rows, strict=True)
            found["gold_text"] = mean(canonical(x) == canonical(row.target) for x, row in pairs)
        return found | {"setup_seconds": whole.seconds - seconds}, texts

    def _theirs(self, name, job, work, ours, our_texts):
        if name in self._failures:  # Each failure costs a new process, so none is tried twice.
            return self._failures[name]
        self._process = self._process or ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), baselines.start_process
        )
        try:
            timed, setup_seconds = self._process.submit(baselines.perform, name, job).result()
        except Exception as error:
            self.close()
            return self._failures.setdefault(name, failure(error))
        found = {"precision": "bf16" if timed.bf16 else "fp32", "setup_seconds": setup_seconds}
        found |= timed.settings
        with Stopwatch() as detokenising:  # Our time includes turning tokens into text.
            texts = list(map(work.backend.runner.tokenizer.decode, timed.written or ()))
        if texts:
            found["same_text"] = mean(map(str.__eq__, texts, our_texts))
        speed = ours["rows"] / (timed.seconds + detokenising.seconds)
        return {"rows_a_second": speed, "ratio": ours["rows_a_second"] / speed} | found

    def _job(self, work):
        """Describe the work for a baseline. Its experts are those that our turn has trained."""
        backend, hardware = work.backend, self.bench.hardware
        source, target = backend.runner.source, backend.runner.tokens
        shares = [
            baselines.Share(
                [(source(row.input), target(row.target)) for row in rows],
                expert and self._file(expert, backend.tensors(expert)),
            )
            for expert, rows in work.shares.items()
        ]
        decodes = isinstance(work.settings, Decoding)
        weights = self._file("trained", backend.parameters()) if decodes else None
        family = not backend.model.config.is_encoder_decoder, backend.runner.backbone.end_token
        how = work.settings, hardware.device, hardware.bf16, *family, self.batch_sizes
        return baselines.Job(backend.name, weights, shares, *how)

    def _file(self, owner, tensors):
        if owner not in self._files:
            self._files[owner] = path = self.scratch / f"{len(self._files)}.pt"
            torch.save({name: x.detach().to("cpu", copy=True) for name, x in tensors.items()}, path)
        return self._files[owner]


def timings(name, works, contest):
    """Yield each timing with the kernels and graphs that we used, which a ratio depends on."""
    try:
        work = WORKS[name](works)
        for found in contest.measure(work):
            hardware = work.backend.runtime.hardware
            graphs = hardware.graphs and ("partly" if hardware.fallbacks.capture_error else True)
            yield found | {"kernels": hardware.kernels.name, "graphs": graphs}
    except Exception as error:  # The other kinds of work may still run.
        traceback.print_exc()
        yield {"by": "ours"} | failure(error)


def describe(found):
    if "error" in found:
        return "{name}, {by}: {error}".format(**found)
    parts = ["{name}, {by}: {rows_a_second:.1f} rows a second in {precision}"]
    if "ratio" in found:
        parts.append("ratio {ratio:.2f}")
    if "share_of_peak" in found:
        parts.append("{share_of_peak:.0%} of the matmul peak of {peak_gflops:.0f} GFLOP/s")
    if "gold_text" in found:
        parts.append("{gold_text:.0%} of answers are gold's text")
    if "batch_size" in found:
        parts.append("at a batch of {batch_size}")
    if "workers" in found:
        parts.append("{workers} at once")
    if "same_text" in found:
        parts.append("{same_text:.0%} same text")
    ending = ", {setup_seconds:.0f} s of setup (our kernels: {kernels}, graphs: {graphs})"
    return (", ".join(parts) + ending).format(**found)


def main():
    parser = model_flags(__doc__, WORKS)
    parser.add_argument(
        "--rows", type=int, help="768 on a GPU; on a CPU, 96 to train, 200 to decode"
    )
    parser.add_argument("--pretraining-epochs", type=int, help="0 if --model has learned the tasks")
    parser.add_argument("--batch-sizes", nargs="+", type=int, help="that a baseline decodes with")
    parser.add_argument("--experts", type=int, default=5)
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    arguments = parser.parse_args()
    bench = Bench(arguments)
    works = Works(bench, arguments)
    wanted = [name for name in arguments.baselines if name in BY_FAMILY[works.plan.setup.family]]
    has_failed = False
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Contest(bench, wanted, arguments.batch_sizes, Path(scratch))) as contest,
    ):
        for name in arguments.only:
            for timing in timings(name, works, contest):
                found = {"name": name} | bench.conditions | timing
                report(arguments, found, describe(found))
                has_failed |= found["by"] == "ours" and "error" in found
    return int(has_failed)


def stop(number, _):
    """Exit without waiting for a baseline, but still remove the gigabytes of scratch files."""
    for child in multiprocessing.active_children():
        child.kill()
    sys.exit(128 + number)


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    sys.exit(main())
