"""T5's forward pass over packed tokens, on the weights of a transformers model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cspbench.backend import kernels
from cspbench.backend.bank import Bank
from cspbench.backend.hardware import Hardware
from cspbench.backend.packing import Packed, Side

SelfAttention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""From a block's number and its flat queries, keys and values."""
CrossAttention = Callable[[int, Tensor], Tensor]
"""From a block's number and its flat queries."""


def round_weights(t5: Any, hardware: Hardware) -> dict[str, Tensor]:
    """The linear layers' weights in bf16, by site. Autocast would round them at every step."""
    layers = t5.named_modules() if hardware.bf16 else ()
    return {site: x.weight.detach().bfloat16() for site, x in layers if type(x) is nn.Linear}


@dataclass(frozen=True)
class Network:
    t5: Any
    bank: Bank
    dropout: float = 0.0
    frozen: bool = False
    """Whether the backbone is kept out of the gradient."""
    plain: bool = False
    """Whether to use only operations that have second derivatives."""
    substitutes: Mapping[int, Tensor] = field(default_factory=dict)
    """Tensors to use in place of parameters, by the parameter's `id`, so that ties hold."""
    rounded: Mapping[str, Tensor] = field(default_factory=dict)
    """From `round_weights`, while the backbone does not change."""

    @property
    def heads(self) -> int:
        return int(self.t5.config.num_heads)

    def loss(self, batch: Packed) -> Tensor:
        log_probabilities = self.logits(batch).log_softmax(-1).gather(1, batch.labels)
        return -(log_probabilities * batch.label_weights).sum()

    def logits(self, batch: Packed) -> Tensor:
        """Teacher-forced, as [target token, vocabulary]."""
        source, target = batch.source, batch.target
        memory = self.memory(self.encode(batch), batch)
        bias = self.position_bias(self.t5.decoder, batch.shape.target_width)
        within = self._within(target, bias + kernels.mask(target.sees(target).tril()))
        source_mask = kernels.rounded(kernels.mask(target.sees(source)))

        def across(block: int, q: Tensor) -> Tensor:
            k, v = (source.to_grid(x, self.heads) for x in memory[block])
            return target.from_grid(self.attend(target.to_grid(q, self.heads), k, v, source_mask))

        gates = batch.gates.index_select(0, target.example)
        return self.decode(target.tokens, gates, within, across)

    def encode(self, batch: Packed) -> Tensor:
        source = batch.source
        x = F.embedding(source.tokens, self._weight(self.t5.encoder.embed_tokens))
        if (prompts := self.bank.prompts(batch.gates)) is not None:
            length = prompts.shape[1]
            slots = source.example * length + source.position.clamp(max=length - 1)
            in_prompt = (source.position < length)[:, None]
            x = torch.where(in_prompt, prompts.flatten(0, 1).index_select(0, slots), x)
        bias = self.position_bias(self.t5.encoder, batch.shape.source_width)
        within = self._within(source, bias + kernels.mask(source.sees(source)))
        return self._stack("encoder", x, batch.gates.index_select(0, source.example), within)

    def memory(self, encoded: Tensor, batch: Packed) -> list[tuple[Tensor, ...]]:
        """The flat cross-attention keys and values of each decoder block."""
        gates = batch.gates.index_select(0, batch.source.example)
        encoded = kernels.rounded(encoded)
        return [
            tuple(
                self._linear(
                    f"decoder.block.{block}.layer.1.EncDecAttention.{part}", encoded, gates
                )
                for part in "kv"
            )
            for block in range(len(self.t5.decoder.block))
        ]

    def decode(
        self, tokens: Tensor, gates: Tensor, within: SelfAttention, across: CrossAttention
    ) -> Tensor:
        """The logits of the token after each of `tokens`."""
        x = F.embedding(tokens, self._weight(self.t5.decoder.embed_tokens))
        x = self._stack("decoder", x, gates, within, across)
        if self.t5.config.scale_decoder_outputs:
            x = x * self.t5.config.d_model**-0.5
        return self._linear("lm_head", x, gates)

    def position_bias(self, stack: Any, length: int) -> Tensor:
        """[head, query, key]. It depends on distance alone, so packed examples can share it."""
        attention = stack.block[0].layer[0].SelfAttention
        table = self._weight(attention.relative_attention_bias)
        buckets = attention._relative_position_bucket(
            torch.arange(1 - length, length, device=table.device),
            bidirectional=not attention.is_decoder,
            num_buckets=attention.relative_attention_num_buckets,
            max_distance=attention.relative_attention_max_distance,
        )
        by_distance = table.index_select(0, buckets).T.contiguous()
        return by_distance.unfold(1, length, 1).flip(1).contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return kernels.attend(q, k, v, bias, self.dropout, plain=self.plain)

    def _within(self, side: Side, bias: Tensor) -> SelfAttention:
        bias = kernels.rounded(bias)

        def within(block: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (side.to_grid(x, self.heads) for x in (q, k, v))
            return side.from_grid(self.attend(q, k, v, bias))

        return within

    def _stack(
        self,
        name: str,
        x: Tensor,
        gates: Tensor,
        within: SelfAttention,
        across: CrossAttention | None = None,
    ) -> Tensor:
        stack = getattr(self.t5, name)
        x = self._drop(x)
        for number, block in enumerate(stack.block):
            for index, layer in enumerate(block.layer):
                site = f"{name}.block.{number}.layer.{index}"
                h = kernels.rounded(self._norm(layer.layer_norm, x))
                if index == 0:
                    q, k, v = (self._linear(f"{site}.SelfAttention.{p}", h, gates) for p in "qkv")
                    h = self._linear(f"{site}.SelfAttention.o", within(number, q, k, v), gates)
                elif index == 1 and across:
                    q = self._linear(f"{site}.EncDecAttention.q", h, gates)
                    h = self._linear(f"{site}.EncDecAttention.o", across(number, q), gates)
                else:
                    h = self._feed_forward(f"{site}.DenseReluDense", layer.DenseReluDense, h, gates)
                h = self._drop(h)
                x = x + self.bank.add(site, h, h, gates)
        return self._drop(self._norm(stack.final_layer_norm, x))

    def _feed_forward(self, site: str, dense: Any, x: Tensor, gates: Tensor) -> Tensor:
        if self.t5.config.is_gated_act:
            h = dense.act(self._linear(f"{site}.wi_0", x, gates))
            h = h * self._linear(f"{site}.wi_1", x, gates)
        else:
            h = dense.act(self._linear(f"{site}.wi", x, gates))
        return self._linear(f"{site}.wo", self._drop(h), gates)

    def _linear(self, site: str, x: Tensor, gates: Tensor) -> Tensor:
        if site in self.rounded:
            y = F.linear(x, self.rounded[site])
        elif type(layer := self.t5.get_submodule(site)) is nn.Linear:
            y = kernels.linear(x, self._weight(layer), plain=self.plain)
        else:  # Wrapped by a peft tuner.
            y = layer(x)
        return self.bank.add(site, x, y, gates)

    def _norm(self, norm: Any, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self._weight(norm), norm.variance_epsilon)

    def _drop(self, x: Tensor) -> Tensor:
        return kernels.dropout(x, self.dropout)

    def _weight(self, layer: Any) -> Tensor:
        weight: Tensor = self.substitutes.get(id(layer.weight), layer.weight)
        return weight.detach() if self.frozen else weight
