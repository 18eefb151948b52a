"""The forward and backward pass: replayed from a CUDA graph, or accumulated over micro-batches."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cspbench.backend import graphs
from cspbench.backend.batches.packing import (
    DeviceBatch,
    PackedBatch,
    Shape,
    TokenizedRow,
    min_shape,
    round_up,
)
from cspbench.backend.inference.runner import ModelRunner
from cspbench.backend.kernels.cpu import CpuKernels
from cspbench.backend.models.backbone import Backbone, Network
from cspbench.backend.models.flat import FlatGrads, FlatReader, FlatWeights
from cspbench.backend.models.prepacked import PrepackedReader
from cspbench.backend.peft import layouts
from cspbench.backend.peft.bank import ExpertBank
from cspbench.backend.training import threads
from cspbench.backend.training.distillation import Distillation
from cspbench.backend.training.mixture import Mixture
from cspbench.values.experts import Expert
from cspbench.values.lessons import Observe

CAPTURE_COST_IN_TOKENS = 30_000
"""A tighter shape gets its own graph once padding has cost as much time as a capture does."""
MAX_CACHED_STEPS = 4
"""How many kinds of step keep their CUDA graphs and gradient buffers on the GPU."""
MIN_PARALLEL_MICRO_BATCHES = 3
"""With fewer, a second gradient buffer costs a CPU as much time as the second worker saves."""


def add_gradients(
    loss: Tensor, grads: Mapping[Tensor, Tensor], experts: Sequence[Tensor] = ()
) -> Tensor:
    """Add the loss's gradient for each tensor to its buffer. The loss must depend on `experts`."""
    found = torch.autograd.grad(loss, list(grads), allow_unused=True)
    for (tensor, grad), gradient in zip(grads.items(), found, strict=True):
        if gradient is not None:
            grad.add_(gradient)
        elif any(tensor is expert for expert in experts):
            raise ValueError("`loss` ignores the expert. Use `backend.loss(batch, expert=expert)`.")
    return loss.detach()


class MethodCode(NamedTuple):
    """What a method runs inside a pass. No CUDA graph follows that, so its step must be `eager`."""

    grads: Mapping[Tensor, Tensor] = {}
    """Buffers for the method's own parameters, which the pass adds to."""
    mixture: Mixture | None = None
    """The rows' routes, in place of the step's experts."""
    observe: Observe | None = None


NO_METHOD_CODE = MethodCode()


class TrainStep:
    """A forward and backward pass, with static tensors for every input and result.

    Its CUDA graphs can therefore outlive a task: other experts of the same kind are copied in.
    """

    def __init__(
        self,
        backbone: Backbone,
        weights: FlatWeights,
        experts: Sequence[Expert],
        *,
        frozen: bool,
        dropout: float,
        distillation: Distillation | None = None,
        eager: bool = False,
        fp32_grads: bool = False,
    ) -> None:
        self._distillation, self.uses_graphs = distillation, backbone.hardware.graphs and not eager
        self._backbone, self._weights, self._dropout = backbone, weights, dropout
        self._hardware = hardware = backbone.hardware
        self._kernels = hardware.kernels.for_dropout() if dropout else hardware.kernels
        over = tuple(map(_static_copy, experts[0].over)) if experts else ()
        self._experts = [replace(_static_copy(expert), over=over) for expert in experts]
        self._loss = weights.master.new_zeros(())
        self.expert_losses = weights.master.new_zeros(len(experts))
        """Each expert's part of the loss, if there are several."""
        self._captured: dict[Shape, tuple[PackedBatch, graphs.StepFunction | None]] = {}
        self._padding_cost: Counter[Shape] = Counter()
        self.expert_grads = [torch.zeros_like(expert.weights) for expert in experts]
        bf16 = self.uses_graphs or (hardware.device.type == "cpu" and not fp32_grads)
        self.backbone_grads = None if frozen else FlatGrads(weights, bf16=hardware.bf16 and bf16)
        self._prepacked: FlatReader | None = None
        self._fp32_grads = fp32_grads

    def prepack(self) -> None:
        """Speed up the many steps to come, in which the backbone stays frozen."""
        if self._kernels.prepacks_weights:
            self._prepacked = PrepackedReader(self._weights)

    def load_frozen(self, experts: Sequence[Expert]) -> None:
        """Copy in the weights of the frozen experts that these are built over."""
        if experts:
            _copy(self._experts[0].over, experts[0].over)

    def refresh(self, experts: Sequence[Expert]) -> None:
        """Update the step's copies of weights, after a method has changed the originals."""
        self.load_frozen(experts)
        self._weights.sync_bf16()
        self._prepacked = None
        if self._distillation:
            self._distillation.weights.sync_bf16()

    def grads(self, experts: Sequence[Expert]) -> dict[Tensor, Tensor]:
        """Return the gradient buffer of each trained parameter, and of these experts' weights."""
        grads = dict(zip((x.weights for x in experts), self.expert_grads, strict=True))
        return grads | self.backbone_grads.by_parameter() if self.backbone_grads else grads

    def named_grads(self) -> dict[str, Tensor]:
        """Return the gradient buffers, named as in `Backend.parameters` and `Backend.tensors`."""
        model, grads = self._backbone.model, self.grads(self._experts)
        named = {name: grads[x] for name, x in model.named_parameters() if x in grads}
        for expert in self._experts:
            named |= layouts.named_views(expert.kind, grads[expert.weights], self._backbone)
        return named

    def __call__(
        self,
        rows: Sequence[TokenizedRow],
        experts: Sequence[Expert],
        code: MethodCode = NO_METHOD_CODE,
    ) -> Tensor:
        """Return the rows' loss, and leave its gradient in the gradient buffers."""
        _copy(self._experts, experts)
        if self.uses_graphs:
            self._replay(rows)
            return self._loss
        if self.backbone_grads and self._is_data_parallel(rows, code):
            self._compute_in_halves(rows, self.backbone_grads)
            return self._loss
        # The teacher runs only for the micro-batches that it teaches.
        groups = ([row for row in rows if row.distilled == taught] for taught in (False, True))
        parts = (part for group in groups if group for part in self._backbone.parts(group))
        batches = (self._backbone.pack(part, self._kernels) for part in parts)
        if code.mixture:
            self._compute_mixed(batches, code.mixture, experts, code)
        else:
            self._compute(batches, code)
        return self._loss

    def _is_data_parallel(self, rows: Sequence[TokenizedRow], code: MethodCode) -> bool:
        """Return whether this is plain fine-tuning on a CPU, with enough rows for two workers.

        Dropout's random numbers, and whatever a method's code records, would depend on timing.
        """
        backbone = self._backbone
        extras = self._experts, self._dropout, self._distillation, backbone.attached, any(code)
        return (
            isinstance(self._kernels, CpuKernels)
            and backbone.is_thread_safe
            and threads.can_halve()
            and not any(extras)
            and len(backbone.parts(rows)) >= MIN_PARALLEL_MICRO_BATCHES
        )

    def _compute_in_halves(self, rows: Sequence[TokenizedRow], grads: FlatGrads) -> None:
        """Give every other row by length to a second step, and add its gradient to `grads`."""
        backbone, other = self._backbone, self._second_step
        rows = sorted(rows, key=lambda row: len(row.source))
        first, second = (
            [backbone.pack(part, self._kernels) for part in backbone.parts(half)]
            for half in (rows[::2], rows[1::2])
        )
        threads.run_both(partial(self._compute, first), partial(other._compute, second))
        self._loss += other._loss
        assert other.backbone_grads
        grads.add(other.backbone_grads)

    @cached_property
    def _second_step(self) -> "TrainStep":
        return TrainStep(
            self._backbone, self._weights, (), frozen=False, dropout=0, fp32_grads=self._fp32_grads
        )

    def _compute_mixed(
        self,
        batches: Iterable[DeviceBatch],
        mixture: Mixture,
        experts: Sequence[Expert],
        code: MethodCode,
    ) -> None:
        """Sum the gates' gradient over the micro-batches, and take it through the router once."""
        gates, grad = mixture.gates.detach().requires_grad_(), torch.zeros_like(mixture.gates)
        own = {x.weights: y for x, y in zip(experts, self.expert_grads, strict=True)}
        grads = {**code.grads, **own, gates: grad}
        self._compute(batches, MethodCode(grads, replace(mixture, gates=gates), code.observe))
        if mixture.gates.requires_grad:
            add_gradients((mixture.gates * grad).sum(), {**code.grads, **self.grads(experts)})

    def _compute(self, batches: Iterable[DeviceBatch], code: MethodCode = NO_METHOD_CODE) -> None:
        backbone, hardware, grads = self._backbone, self._hardware, self.backbone_grads
        torch._foreach_zero_([self._loss, *self.expert_grads])
        if len(self._experts) > 1:
            self.expert_losses.zero_()
        if grads:
            grads.clear()
        for batch in batches:
            reader = self._prepacked or FlatReader(self._weights, grads)
            experts = [
                replace(x, weights=x.weights.detach().requires_grad_()) for x in self._experts
            ]
            with hardware.autocast():
                if mixture := code.mixture:
                    mixture.fill(batch)
                    bank = ExpertBank(backbone, mixture.experts, exact=mixture.exact)
                else:
                    bank = ExpertBank(backbone, experts)
                network = backbone.network(reader, bank, self._dropout, self._kernels)
                with _observed(network, batch, code.observe) if code.observe else nullcontext():
                    logits = network.logits(batch)
                losses = self._kernels.cross_entropy(logits, batch.labels)
                if self._distillation and (self.uses_graphs or batch.distilled.any()):
                    losses = losses + self._distillation.token_losses(logits, batch, self._kernels)
                del logits  # As large as the vocabulary, and the backward pass does not need it.
                losses = losses * batch.label_weights
            if len(experts) > 1:
                owners = batch.gates.index_select(0, batch.label_rows)
                self.expert_losses.addmv_(owners.T, losses.detach().sum(1))
            # The layers of a peft tuner read their own parameters, and not the reader's leaves.
            buffers = {**self.grads(experts), **reader.leaves, **code.grads}
            self._loss += add_gradients(losses.sum(), buffers)

    def _replay(self, rows: Sequence[TokenizedRow]) -> None:
        hardware = self._hardware
        shape = self._shape_for(min_shape(rows, hardware.kernels))
        if shape not in self._captured:
            batch = PackedBatch(rows, hardware.kernels, hardware.device, shape)
            step = partial(self._compute, [batch])
            if _widths(shape) not in map(_widths, self._captured):
                graphs.warm_up(step)
            self._captured[shape] = batch, graphs.capture(step, hardware)
        batch, replay = self._captured[shape]
        batch.refill(rows)
        if replay:
            replay()
        else:
            self._compute([batch])

    def _shape_for(self, needed: Shape) -> Shape:
        """Return the cheapest captured shape that fits, unless a new capture would pay off."""
        wanted = _bucketed(needed)
        fitting = (shape for shape in self._captured if all(map(int.__ge__, shape, needed)))
        if (best := min(fitting, key=_cost, default=None)) is None:
            return wanted
        self._padding_cost[wanted] += max(0, _cost(best) - _cost(wanted))
        return wanted if self._padding_cost[wanted] > CAPTURE_COST_IN_TOKENS else best


class StepCache:
    """Keeps a model's latest `TrainStep`s, so that their CUDA graphs are reused in later tasks."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._steps: dict[object, TrainStep] = {}
        runner.before_new_buffers = self._steps.clear

    def get(
        self,
        experts: Sequence[Expert],
        *,
        frozen: bool,
        dropout: float,
        distillation: Distillation | None = None,
        nested: bool = False,
        eager: bool = False,
        fp32_grads: bool = False,
    ) -> TrainStep:
        """Return a step that trains these experts, and the backbone too unless it is `frozen`.

        A `nested` step has its own gradient buffers, so it can run in the middle of another.
        `fp32_grads` keeps a CPU's gradients in fp32, where a small penalty is not rounded away.
        """
        backbone, weights = self._runner.backbone, self._runner.weights()
        kinds = tuple((x.kind, tuple(below.kind for below in x.over)) for x in experts)
        trained = None if frozen else tuple(x.requires_grad for x in weights.parameters)
        eager = eager or bool(backbone.attached or (distillation and distillation.has_modules))
        key = kinds, trained, dropout, nested, bool(distillation), eager
        step = self._steps.pop(key, None) or TrainStep(
            backbone,
            weights,
            experts,
            frozen=frozen,
            dropout=dropout,
            distillation=distillation,
            eager=eager,
            fp32_grads=fp32_grads,
        )
        if step.uses_graphs and not distillation:  # Its graphs read one teacher's weights.
            self._steps[key] = step
            if len(self._steps) > MAX_CACHED_STEPS:
                del self._steps[next(iter(self._steps))]
        step.load_frozen(experts)
        return step


@contextmanager
def _observed(network: Network[Any, Any], batch: DeviceBatch, observe: Observe) -> Iterator[None]:
    """Show the layers to `observe` inside the block, and not when checkpointing runs them again."""
    after_layer = network.bank.after_layer

    def shown(site: str, x: Tensor, y: Tensor) -> Tensor:
        y = after_layer(site, x, y)
        if site in network.backbone.projections:
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                # This drops padding, and repeats a token that several rows share.
                tokens = torch.repeat_interleave(network.counts(batch, site).long())
                observe(site, *(layouts.upcast(side.index_select(0, tokens)) for side in (x, y)))
        return y

    network.bank.after_layer = shown
    try:
        yield
    finally:
        network.bank.after_layer = after_layer


def _static_copy(expert: Expert) -> Expert:
    return Expert(expert.kind, torch.zeros_like(expert.weights))


@torch.no_grad()
def _copy(static: Sequence[Expert], experts: Sequence[Expert]) -> None:
    if experts:
        torch._foreach_copy_([x.weights for x in static], [x.weights for x in experts])


def _bucketed(shape: Shape) -> Shape:
    """Round a shape up, by at most an eighth of its tokens, so that many batches share it."""

    def tokens(count: int, least_step: int) -> int:
        return round_up(count, max(least_step, 1 << max(0, count.bit_length() - 4)))

    return shape._replace(
        source_tokens=tokens(shape.source_tokens, 256),
        target_tokens=tokens(shape.target_tokens, 128),
        source_width=round_up(shape.source_width, 64),
        target_width=round_up(shape.target_width, 64),
        examples=round_up(shape.examples, 64),
    )


def _cost(shape: Shape) -> int:
    """Estimate the cost in source tokens. A target token adds cross-attention and the LM head."""
    return shape.source_tokens + shape.target_tokens * 3 // 2


def _widths(shape: Shape) -> tuple[int, int]:
    """Return the part of a shape that kernels are compiled for."""
    return shape.source_width, shape.target_width
