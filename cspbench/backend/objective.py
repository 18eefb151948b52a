"""What the trainer minimises, and how it scores dev rows."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from torch import Tensor

from cspbench.backend.bank import Bank
from cspbench.backend.gradients import Gradients, PackedGradients, differentiate
from cspbench.backend.lane import Lane
from cspbench.backend.network import Network, round_weights
from cspbench.backend.packing import Row
from cspbench.backend.parser import Parser
from cspbench.experts import Expert, Route
from cspbench.lessons import Batch, Lesson, Step


def training_rows(
    parser: Parser, batch: Batch, expert: Expert | None = None, gates: Sequence[float] = ()
) -> list[Row]:
    """Rows whose summed loss is the batch's mean over tokens."""
    targets = [parser.codec.target(example.sql) for example in batch]
    tokens = sum(map(len, targets))
    rows = []
    for example, target in zip(batch, targets, strict=True):
        weight, soft = (example.weight, example.soft) if isinstance(example, Lesson) else (1, None)
        if soft and len(soft.tokens) != len(target):
            raise ValueError(
                f"{example.id} has {len(target)} tokens and {len(soft.tokens)} soft targets."
            )
        share = weight / (len(batch) if soft else tokens)
        arrays = (
            (soft.tokens.numpy(force=True), soft.probabilities.numpy(force=True)) if soft else None
        )
        rows.append(Row(parser.source(example.input, expert), target, gates, share, arrays))
    return rows


class Objective:
    """Cross-entropy for all lanes in one packed pass, each through its own expert if it has one."""

    def __init__(
        self,
        parser: Parser,
        lanes: Sequence[Lane],
        experts: Sequence[Expert],
        *,
        frozen: bool,
        penalty: Callable[[], Tensor] | None,
        loss: Callable[[Step], Tensor] | None = None,
    ) -> None:
        self._parser, self._penalty, self._loss = parser, penalty, loss
        self._experts = dict(zip(lanes, experts, strict=False))
        self._parameters = [parameter for lane in lanes for parameter in lane.parameters]
        self._settings = lanes[0].settings
        t5, hardware = parser.t5, parser.runtime.hardware
        dropout = t5.config.dropout_rate if self._settings.dropout else 0.0
        rounded = round_weights(t5, hardware) if frozen else {}
        self._packed = PackedGradients(
            lambda: Network(t5, Bank(t5, experts), dropout, frozen, rounded=rounded),
            self._parameters,
            hardware,
        )

    def gradients(self, steps: Mapping[Lane, Step]) -> Gradients:
        if self._parser.t5.training != self._settings.dropout:
            self._parser.t5.train(self._settings.dropout)
        if self._loss:
            (step,) = steps.values()
            loss, slopes = differentiate(self._loss(step), self._parameters)
        else:
            loss, slopes = self._packed(self._rows(steps))
        if self._penalty is None:
            return loss, slopes
        # Outside the packed pass, since a CUDA graph could not follow a method's Python.
        penalty, extras = differentiate(self._penalty(), self._parameters)
        return loss + penalty, [
            extra if slope is None else slope if extra is None else slope + extra
            for slope, extra in zip(slopes, extras, strict=True)
        ]

    def dev_scores(self, lanes: Sequence[Lane]) -> list[float]:
        examples = [example for lane in lanes for example in lane.dev]
        routes = [self._route(lane) for lane in lanes for _ in lane.dev]
        decoded = self._settings.dev_score == "decoded"
        right = iter(self._parser.matches(examples, routes, decoded=decoded))
        return [sum(islice(right, len(lane.dev))) / len(lane.dev) for lane in lanes]

    def _route(self, lane: Lane) -> Route | None:
        return Route((self._experts[lane],), (1.0,)) if self._experts else None

    def _rows(self, steps: Mapping[Lane, Step]) -> list[Row]:
        rows = []
        for lane, step in steps.items():
            gates = [float(other is lane) for other in self._experts]
            for batch in step:
                rows += training_rows(self._parser, batch, self._experts.get(lane), gates)
        return rows
