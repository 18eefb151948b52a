"""`ModelRunner`: tokenizes rows, and runs a backbone on them in batches, with no gradients."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from cspbench.backend.batches.batching import InferenceRequest, batches, split_by_length
from cspbench.backend.batches.packing import PAD, DeviceBatch, TokenizedRow
from cspbench.backend.hardware import explaining_memory
from cspbench.backend.inference.beam_search import search
from cspbench.backend.models.backbone import Backbone, Network
from cspbench.backend.models.flat import FlatReader, FlatWeights
from cspbench.backend.models.prepacked import PrepackedReader
from cspbench.backend.peft.bank import ExpertBank, prompt_length
from cspbench.backend.process import release_freed_memory
from cspbench.backend.runtime import Runtime
from cspbench.errors import UserError
from cspbench.files import digest
from cspbench.values.experts import Expert, Prompt, Route
from cspbench.values.lessons import Lesson
from cspbench.values.progress import Activity, Progress
from cspbench.values.settings import MAX_TOKENS
from cspbench.values.stream import Example, Q, Question

T = TypeVar("T")
Decoded = tuple[str, float, bool]
"""An answer, its log-probability, and whether it was cut off at `decoding.max_tokens`."""
ROWS_PER_STRAGGLER = 32
"""On a CPU, the last unfinished answer in this many is put off, and begun again in a last batch."""


class SubBatch(NamedTuple):
    """Rows of similar length from one batch, with the requests for them by index."""

    network: Network[Any, Any]
    batch: DeviceBatch
    requests: Mapping[int, InferenceRequest]


class ModelRunner:
    def __init__(self, name: str, backbone: Backbone, runtime: Runtime, pretrained: str) -> None:
        self.name, self.pretrained_fingerprint = name, pretrained
        self.backbone, self.tokenizer, self.runtime = backbone, backbone.tokenizer, runtime
        self.before_new_buffers: Callable[[], None] = lambda: None
        """Called before the weights move to new buffers, to free CUDA graphs that read the old."""
        self._weights = FlatWeights(backbone.model, bf16=backbone.hardware.bf16)

    def copy(self) -> "ModelRunner":
        backbone = self.backbone.copy()
        return ModelRunner(self.name, backbone, self.runtime, self.pretrained_fingerprint)

    def identity(self, fingerprint: str) -> tuple[str, ...]:
        """Return what identifies this model in a cache key, given its weights' fingerprint."""
        config = self.backbone.model.config.to_json_string()  # It has transformers' version too.
        return self.name, config, self.tokenizer.identity, fingerprint

    def weights(self) -> FlatWeights:
        """Return the flat weights, updated for whatever a method has done to the model."""
        self.backbone.check_unmodified()
        if not self._weights.holds(self.backbone.model):
            self.before_new_buffers()
            self._weights = FlatWeights(self.backbone.model, bf16=self.backbone.hardware.bf16)
        self._weights.sync_bf16()
        return self._weights

    def source(self, text: str, expert: Expert | None = None) -> list[int]:
        """Tokenize an input, truncate it on the left, and make room for the expert's prompt."""
        tokens, limit = self.tokenizer.source(text), self.runtime.options.max_input_tokens
        if expert and isinstance(expert.kind, Prompt) and expert.kind.crowds_input:
            limit = max(1, limit - prompt_length(expert))
        if len(tokens) > limit:
            self.runtime.truncated.add(digest(text))
            kept = min(self.tokenizer.prefix_length, limit // 2)
            tokens = tokens[:kept] + tokens[kept - limit :]
        return [PAD] * prompt_length(expert) + tokens

    def length(self, text: str) -> int:
        return len(self.tokenizer.source(text))

    def shorten(self, rows: Sequence[Q]) -> list[Q]:
        """Have the language shorten each input that is too long, if this run allows that."""
        if not self.runtime.shortens_inputs:
            return list(rows)
        limit, found = self.runtime.options.max_input_tokens, []
        for row in rows:
            if (short := self.runtime.language.shortened(row, self.length, limit)) is not row:
                self.runtime.truncated.add(digest(row.input))
            # If the question alone is too long, it is truncated like any other text.
            found.append(short if short is row or self.length(short.input) <= limit else row)
        return found

    def tokens(self, target: str) -> list[int]:
        """Return the tokens that a model is trained to write for this gold target."""
        return self.tokenizer.target(self.runtime.language.training_target(target))

    def target(self, example: Example) -> list[int]:
        tokens = self._target_tokens(example)
        if len(tokens) > MAX_TOKENS:
            raise UserError(
                f"The target of the row {example.id} has {len(tokens):,} tokens, and the most that "
                f"can be learned is {MAX_TOKENS:,}. Shorten or remove that row."
            )
        return tokens

    def request(self, text: str, route: Expert | Route | None = None) -> InferenceRequest:
        route = Route((route,), (1.0,)) if isinstance(route, Expert) else route
        return InferenceRequest(self.source(text, route.experts[0] if route else None), (), route)

    def forced(self, example: Example, route: Expert | Route | None = None) -> InferenceRequest:
        """Return a request with the example's target, for teacher forcing."""
        return replace(self.request(example.input, route), target=self._target_tokens(example))

    def beams(
        self, requests: Sequence[InferenceRequest], activity: Activity | None = None
    ) -> list[list[Decoded]]:
        """Return each request's best beam, followed by its others if `decoding.check` is on."""
        size = self.backbone.questions_at_once(self.runtime.options)
        # An answer that loops would keep each batch going alone, so such answers are made together.
        leave = size // ROWS_PER_STRAGGLER if self._on_cpu and len(requests) > 2 * size else 0
        if self._on_cpu and len(requests) > size // 2:
            release_freed_memory()  # What training freed is in pieces too small for a KV cache.
        found = self._search(requests, activity, leave)
        if left := [index for index, beams in found.items() if not beams]:
            again = self._search([requests[index] for index in left], None, 0)
            found |= zip(left, _in_order(again), strict=True)
        return _in_order(found)

    def _search(
        self, requests: Sequence[InferenceRequest], activity: Activity | None, leave: int
    ) -> dict[int, list[Decoded]]:
        settings, end = self.runtime.options.decoding, self.backbone.end_token
        decode, found = self.tokenizer.decode, {}
        with self.batched(requests, "decode", activity) as batched:
            for parts in batched:
                indices = chain.from_iterable(part.requests for part in parts)
                results = search(parts[0].network, [part.batch for part in parts], settings, leave)
                for index, beams in zip(indices, results, strict=True):
                    found[index] = [(decode(x), score, end not in x) for x, score in beams]
        return found

    @property
    def _on_cpu(self) -> bool:
        return self.backbone.hardware.device.type == "cpu"

    def choose_beam(self, question: Question, beams: Sequence[Decoded]) -> Decoded:
        """Return the best beam, or under `decoding.check` the language's choice or repair."""
        if not self.runtime.options.decoding.check:
            return beams[0]
        with self.runtime.stopwatch.timing("check_answers"):
            text = self.runtime.language.choose_answer(question, [beam[0] for beam in beams])
        return next((beam for beam in beams if beam[0] == text), (text, *beams[0][1:]))

    def embed(self, requests: Sequence[InferenceRequest]) -> list[Tensor]:
        """Return the mean of each source's last hidden states."""
        found: dict[int, Tensor] = {}
        with self.batched(requests, "embed", "embedding") as batched:
            for network, batch, own in chain.from_iterable(batched):
                lengths = [len(request.source) for request in own.values()]
                means = [states.float().mean(0) for states in network.states(batch, lengths)]
                found.update(zip(own, torch.stack(means).cpu(), strict=True))
        return _in_order(found)

    def top_logits(
        self, requests: Sequence[InferenceRequest], k: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Return the `k` best tokens and their logits at each position of each target."""
        found: dict[int, tuple[Tensor, Tensor]] = {}
        with self.batched(requests, "force") as batched:
            for network, batch, own in chain.from_iterable(batched):
                lengths = [len(request.target) for request in own.values()]
                logits, tokens = network.logits(batch)[: sum(lengths)].topk(k)
                pieces = (x.cpu().split(lengths) for x in (tokens, logits.float()))
                found |= {i: (best, values) for i, best, values in zip(own, *pieces, strict=True)}
        return _in_order(found)

    def losses(self, requests: Sequence[InferenceRequest]) -> list[float]:
        """Return each target's mean loss over its tokens."""
        found: dict[int, Tensor] = {}
        with self.batched(requests, "force") as batched:
            for network, batch, own in chain.from_iterable(batched):
                lengths = [len(request.target) for request in own.values()]
                tokens = network.token_losses(batch)[: sum(lengths)].float().cpu()
                found.update(zip(own, tokens.split(lengths), strict=True))
        return [float(row.mean()) for row in _in_order(found)]

    def input_moments(
        self, requests: Sequence[InferenceRequest], sites: Collection[str]
    ) -> dict[str, Tensor]:
        """Return the mean of x xᵀ over the tokens that each of these linear layers reads."""
        sums: dict[tuple[str, ...], tuple[Tensor, Tensor]] = {}

        def accumulate(part: SubBatch, fused: tuple[str, ...], x: Tensor) -> None:
            if any(site in sites for site in fused):
                x, counts = x.float(), part.network.counts(part.batch, fused[0])
                total, tokens = sums.get(fused, (0, 0))
                with torch.autocast(x.device.type, enabled=False):
                    sums[fused] = total + (x.T * counts) @ x, tokens + counts.sum()

        with self.batched(requests, "force") as batched:
            for part in chain.from_iterable(batched):
                replace(part.network, input_hook=partial(accumulate, part)).logits(part.batch)
        found = {site: total for fused, total in sums.items() for site in fused}
        return {site: torch.div(*found[site]) for site in sites}

    def matches(
        self,
        examples: Sequence[Example],
        experts: Sequence[Expert | Route | None],
        *,
        decoded: bool,
    ) -> list[bool]:
        """Return whether the model writes each target, by beam search or by teacher forcing."""
        pairs = list(zip(examples, experts, strict=True))
        if decoded:
            found = self.beams([self.request(x.input, expert) for x, expert in pairs])
            target = self.runtime.language.training_target
            golds = (x.target if _is_verbatim(x) else target(x.target) for x in examples)
            return [
                "".join(beams[0][0].split()) == "".join(gold.split())
                for beams, gold in zip(found, golds, strict=True)
            ]
        requests = [self.forced(x, expert) for x, expert in pairs]
        return [
            best[:, 0].tolist() == request.target
            for (best, _), request in zip(self.top_logits(requests, 1), requests, strict=True)
        ]

    @contextmanager
    def batched(
        self, requests: Sequence[InferenceRequest], phase: str, activity: Activity | None = None
    ) -> Iterator[Iterator[list[SubBatch]]]:
        """Set up for inference, timed as `phase`, and give an iterator over the batches."""
        runtime, backbone = self.runtime, self.backbone
        size = runtime.options.decoding.batch_size
        progress = runtime.progress if activity else Progress()

        def each_batch(reader: FlatReader) -> Iterator[list[SubBatch]]:
            at_once = backbone.questions_at_once(runtime.options)
            for indices in batches(requests, at_once, on_cpu=self._on_cpu):
                indices.sort(key=lambda index: len(requests[index].source))
                yield self._sub_batches(reader, {index: requests[index] for index in indices})
                advance(len(indices))

        with (
            runtime.stopwatch.timing(phase),
            explaining_memory("decoding.batch_size", size),
            progress.working(activity or "decoding", len(requests)) as advance,
            torch.no_grad(),
            backbone.hardware.autocast(),
            _evaluating([backbone.model, *backbone.attached.values()]),
        ):
            prepack = phase == "decode" and backbone.hardware.kernels.prepacks_weights
            yield each_batch((PrepackedReader if prepack else FlatReader)(self.weights()))

    def _target_tokens(self, example: Example) -> list[int]:
        return (self.tokenizer.verbatim if _is_verbatim(example) else self.tokens)(example.target)

    def _sub_batches(
        self, reader: FlatReader, requests: Mapping[int, InferenceRequest]
    ) -> list[SubBatch]:
        """Pack one batch, with a bank of only the experts that it uses."""
        backbone, own, items = self.backbone, list(requests.values()), list(requests.items())
        routes = [request.route for request in own if request.route]
        experts = list(dict.fromkeys(expert for route in routes for expert in route.experts))
        rows = [TokenizedRow(x.source, x.target, _gates(x.route, experts)) for x in own]
        exact = all(route.exact or len(route.experts) == 1 for route in routes)
        network = backbone.network(reader, ExpertBank(backbone, experts, exact=exact))
        parts = split_by_length(own) if self._on_cpu else [slice(None)]
        return [SubBatch(network, backbone.pack(rows[x]), dict(items[x])) for x in parts]


@contextmanager
def _evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Turn dropout off, and then back on, since a method may infer in the middle of a step."""
    training = [module for module in modules if module.training]
    for module in training:
        module.eval()
    try:
        yield
    finally:
        for module in training:
            module.train()


def _is_verbatim(example: Example) -> bool:
    return isinstance(example, Lesson) and example.verbatim


def _gates(route: Route | None, experts: Sequence[Expert]) -> list[float]:
    gates = dict.fromkeys(experts, 0.0)
    for expert, weight in zip(route.experts, route.weights, strict=True) if route else ():
        gates[expert] += weight
    return list(gates.values())


def _in_order(found: Mapping[int, T]) -> list[T]:
    return [found[index] for index in range(len(found))]
