"""The interface that each family of model implements, for the trainer and the beam search."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from cspbench.backend.batches.packing import DeviceBatch, TokenizedRow
from cspbench.backend.cache.weight_hash import hash_weights
from cspbench.backend.hardware import Hardware
from cspbench.backend.kernels.base import Kernels, KVCache
from cspbench.backend.models import modifications
from cspbench.backend.models.flat import WeightReader
from cspbench.backend.models.tokenization import Tokenizer
from cspbench.backend.peft.bank import ExpertBank
from cspbench.backend.peft.layouts import PeftTargets
from cspbench.backend.peft.quantized import quantized_layers
from cspbench.files import digest
from cspbench.values.settings import CommonOptions

CPU_TOKENS = 1024
"""About how many source tokens a CPU takes in one pass. More are slower, and take more memory."""

B = TypeVar("B", bound=DeviceBatch)
S = TypeVar("S")
InputHook = Callable[[tuple[str, ...], Tensor], None]


@dataclass(frozen=True)
class Network(ABC, Generic[B, S]):
    """A forward pass of a backbone with a bank of experts. Tensors are flat: [token, feature]."""

    backbone: Backbone
    reader: WeightReader
    kernels: Kernels
    bank: ExpertBank
    dropout: float = 0.0
    input_hook: InputHook | None = None
    """Called with the names and the input of each group of fused linear layers."""

    def loss(self, batch: B) -> Tensor:
        return (self.token_losses(batch) * batch.label_weights).sum()

    def token_losses(self, batch: B) -> Tensor:
        """Return the cross-entropy, as [target token, candidate]."""
        return self.kernels.cross_entropy(self.logits(batch), batch.labels)

    @abstractmethod
    def logits(self, batch: B) -> Tensor:
        """Return the teacher-forced logits, as [target token, vocabulary]."""

    @abstractmethod
    def states(self, batch: B, lengths: Sequence[int]) -> Sequence[Tensor]:
        """Return the last hidden states of each source's text, given the sources' lengths."""

    @abstractmethod
    def counts(self, batch: B, site: str) -> Tensor:
        """Return how many examples share each token that this linear layer reads."""

    @abstractmethod
    def prefill(self, batch: B, max_tokens: int) -> tuple[Tensor, KVCache[S]]:
        """Read the sources, and return each one's first decoder token and the KV cache."""

    @abstractmethod
    def step(self, tokens: Tensor, gates: Tensor, parts: Sequence[S], rows: list[int]) -> Tensor:
        """Return the logits after each beam's latest token. `rows` has each sub-batch's beams."""


class Backbone(PeftTargets):
    """A transformers model, which holds the weights, with its tokenizer."""

    network_class: Callable[..., Network[Any, Any]]
    is_thread_safe = False
    """Whether two threads can each run a pass at the same time."""
    transposed: Sequence[str] = ()
    """The linear layers whose matrices the checkpoint stores transposed, as GPT-2's does."""
    unused_weights: Mapping[str, Tensor] = {}
    """Weights that were taken out of the model, such as those of a vision encoder."""

    def __init__(self, model: Any, tokenizer: Tokenizer, hardware: Hardware) -> None:
        super().__init__(model, tokenizer.size)
        self.tokenizer, self.hardware = tokenizer, hardware
        """The run's hardware, without any kernels and graphs that the family does not use."""
        self._structure = modifications.structure_of(model)

    def check_unmodified(self) -> None:
        """Refuse any change to the model that our forward pass or our caches would ignore."""
        modifications.check_unmodified(self.model, self._structure)

    def fingerprint(self) -> str:
        """Hash the weights, and the modules that a method has attached."""
        return self.attached.fingerprint(self.weights_fingerprint())

    def weights_fingerprint(self) -> str:
        own = hash_weights(dict(self.model.named_parameters()))
        frozen = [x.matrix.fingerprint for x in quantized_layers(self.model).values()]
        return digest(own, frozen)[: len(own)] if frozen else own

    def checkpoint_weights(self, model: Any) -> dict[str, Tensor]:
        """Return the weights of this model, or of a copy, as an unquantised checkpoint has them."""
        weights: dict[str, Tensor] = dict(model.named_parameters())
        for site, layer in quantized_layers(model).items():
            del weights[f"{site}.merged_down"], weights[f"{site}.merged_up"]
            weights[f"{site}.weight"] = layer.weight.cpu()
        for site in self.transposed:
            weights[f"{site}.weight"] = weights[f"{site}.weight"].T
        return {**self.unused_weights, **weights}

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone.model = copy.deepcopy(self.model)
        clone.attached = copy.deepcopy(self.attached)
        return clone

    def network(
        self,
        reader: WeightReader,
        bank: ExpertBank,
        dropout: float = 0.0,
        kernels: Kernels | None = None,
    ) -> Network[Any, Any]:
        return self.network_class(self, reader, kernels or self.hardware.kernels, bank, dropout)

    @abstractmethod
    def pack(self, rows: Sequence[TokenizedRow], kernels: Kernels | None = None) -> DeviceBatch: ...

    @abstractmethod
    def parts(self, rows: Sequence[TokenizedRow]) -> list[list[TokenizedRow]]:
        """Split a step into micro-batches for gradient accumulation. CUDA graphs do not use it."""

    @property
    @abstractmethod
    def end_token(self) -> int: ...

    @property
    @abstractmethod
    def dropout_rate(self) -> float: ...

    @abstractmethod
    def count_encoder_parameters(self) -> int:
        """Count the parameters that `Network.states` uses."""

    def check_length(self, tokens: int) -> None:
        """Raise UserError if the model cannot run on a row of this many tokens."""

    def questions_at_once(self, options: CommonOptions) -> int:
        """Return how many questions are decoded together."""
        return options.decoding.batch_size * self.batches_at_once(options)

    def batches_at_once(self, options: CommonOptions) -> int:
        """Return how many batches of `decoding.batch_size` are decoded together."""
        return 1


def even_parts(
    rows: Sequence[TokenizedRow], tokens: int, target_cost: int = 0
) -> list[list[TokenizedRow]]:
    """Split the rows, in order, into micro-batches of about this many source tokens.

    A target token counts as `target_cost` of them.
    """
    sizes = [len(row.source) + target_cost * len(row.target) for row in rows]
    total = sum(sizes)
    count = max(1, round(total / tokens))
    parts: list[list[TokenizedRow]] = [[] for _ in range(count)]
    before = 0
    for row, size in zip(rows, sizes, strict=True):
        parts[before * count // total].append(row)
        before += size
    return list(filter(None, parts))


def by_part(attend: Sequence[Callable[..., Tensor]], rows: list[int]) -> Callable[..., Tensor]:
    """Combine the attention functions of a search's sub-batches, which have `rows` rows each."""

    def joined(layer: object, *inputs: Tensor) -> Tensor:
        pieces = zip(attend, *(x.split(rows) for x in inputs), strict=True)
        return torch.cat([own(layer, *piece) for own, *piece in pieces])

    return attend[0] if len(attend) == 1 else joined
