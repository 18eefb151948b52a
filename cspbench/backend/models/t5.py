"""T5 as a backbone: its forward pass over packed tokens, on a transformers model's weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.t5.modeling_t5 import T5Attention

from cspbench.backend.batches.packing import PAD, PackedBatch, Side, TokenizedRow, round_up
from cspbench.backend.kernels import matmul
from cspbench.backend.kernels.base import (
    CrossAttention,
    Kernels,
    KVCache,
    SelfAttention,
    T5Attentions,
)
from cspbench.backend.kernels.plain import PlainKernels
from cspbench.backend.models.backbone import Backbone, Network, by_part, even_parts
from cspbench.backend.peft.layouts import PROJECTIONS, fused_with
from cspbench.backend.peft.quantized import count_parameters
from cspbench.values.settings import CommonOptions

LONG_TARGET = 512
"""On a CPU, a row with a longer target than this is a micro-batch of its own."""
CPU_PASS, TARGET_COST = 2304, 4
"""The size of a micro-batch on a CPU, in source tokens. A target token counts as several."""
CPU_PASS_TARGETS = 440
"""About the most target tokens of one. Its logits then stay under the 32 MB that malloc reuses."""
MAX_CPU_BEAMS = 256
"""A CPU is no faster with more beams in a batch, and their KV cache would set its peak memory."""
MAX_BATCHES_AT_ONCE, MAX_KV_CACHE_SHARE = 4, 0.4
"""A large GPU decodes several batches at once, if their KV caches fit this share of its memory."""


@dataclass(frozen=True)
class T5Network(Network[PackedBatch, T5Attentions]):
    @property
    def t5(self) -> Any:
        return self.backbone.model

    def logits(self, batch: PackedBatch) -> Tensor:
        target, memory = batch.target, self.memory(batch)
        heads = self.t5.config.num_heads
        attend = self.kernels.cross_attention(target, batch.source, heads, self.dropout)
        return self.decode(
            target.tokens,
            _gates(batch, target),
            self._self_attention(self.t5.decoder, target),
            lambda block, q: attend(q, *memory[block]),
        )

    def states(self, batch: PackedBatch, lengths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(self.encode(batch)[: sum(lengths)], list(lengths))

    def counts(self, batch: PackedBatch, site: str) -> Tensor:
        of_memory = site.endswith(("EncDecAttention.k", "EncDecAttention.v"))
        side = batch.source if site.startswith("encoder.") or of_memory else batch.target
        return torch.arange(len(side.tokens), device=side.tokens.device) < side.spans[:, 1].sum()

    def prefill(self, batch: PackedBatch, max_tokens: int) -> tuple[Tensor, KVCache[T5Attentions]]:
        bias = self.position_bias(self.t5.decoder, round_up(max_tokens, 64))
        kv_cache = self.kernels.kv_cache(batch.source, self.memory(batch), bias)
        return torch.full((batch.shape.examples,), PAD, device=bias.device), kv_cache

    def step(
        self, tokens: Tensor, gates: Tensor, parts: Sequence[T5Attentions], rows: list[int]
    ) -> Tensor:
        self_attention, cross_attention = (by_part(own, rows) for own in zip(*parts, strict=True))
        return self.decode(tokens, gates, self_attention, cross_attention)

    def encode(self, batch: PackedBatch) -> Tensor:
        source = batch.source
        x = self.reader.embed(source.tokens, self.t5.encoder.embed_tokens.weight)
        x = self.bank.with_prompts(x, batch.gates, source.example, source.position)
        self_attention = self._self_attention(self.t5.encoder, source)
        return self._stack("encoder", x, _gates(batch, source), self_attention)

    def memory(self, batch: PackedBatch) -> list[tuple[Tensor, ...]]:
        """Encode the sources, and return each decoder block's cross-attention keys and values."""
        encoded, gates = self.encode(batch), _gates(batch, batch.source)
        return [
            self._project(f"decoder.block.{block}.layer.1.EncDecAttention.k", encoded, gates)
            for block in range(len(self.t5.decoder.block))
        ]

    def decode(
        self,
        tokens: Tensor,
        gates: Tensor,
        self_attention: SelfAttention,
        cross_attention: CrossAttention,
    ) -> Tensor:
        """Return the logits of the token after each of `tokens`."""
        x = self.reader.embed(tokens, self.t5.decoder.embed_tokens.weight)
        x = self._stack("decoder", x, gates, self_attention, cross_attention)
        if self.t5.config.scale_decoder_outputs:
            x = x * self.t5.config.d_model**-0.5
        return self._project("lm_head", x, gates)[0]

    def position_bias(self, stack: Any, length: int) -> Tensor:
        """Return [head, query, key]. It depends only on distance, so packed examples share it."""
        attention = stack.block[0].layer[0].SelfAttention
        table = self.reader.weight(attention.relative_attention_bias.weight).value
        buckets = _buckets(
            length,
            table.device,
            bidirectional=not attention.is_decoder,
            num_buckets=attention.relative_attention_num_buckets,
            max_distance=attention.relative_attention_max_distance,
        )
        by_distance = table.index_select(0, buckets).T.contiguous()
        return by_distance.unfold(1, length, 1).flip(1).contiguous()

    def _self_attention(self, stack: Any, side: Side) -> SelfAttention:
        bias = self.position_bias(stack, side.width)
        causal = stack is self.t5.decoder
        attend = self.kernels.self_attention(side, bias, causal=causal, dropout=self.dropout)
        return lambda block, q, k, v: attend(q, k, v)

    def _stack(
        self,
        name: str,
        x: Tensor,
        gates: Tensor,
        self_attention: SelfAttention,
        cross_attention: CrossAttention | None = None,
    ) -> Tensor:
        stack = getattr(self.t5, name)
        x, change = self._dropout(x), None
        for number, block in enumerate(stack.block):
            for index, layer in enumerate(block.layer):
                site = f"{name}.block.{number}.layer.{index}"
                x, h = self._add_norm(x, change, layer.layer_norm)
                if index == 0:
                    h = self_attention(number, *self._project(f"{site}.SelfAttention.q", h, gates))
                    output = "SelfAttention.o"
                elif index == 1 and cross_attention:
                    (q,) = self._project(f"{site}.EncDecAttention.q", h, gates)
                    h = cross_attention(number, q)
                    output = "EncDecAttention.o"
                else:
                    h = self._mlp_hidden(f"{site}.DenseReluDense", layer.DenseReluDense, h, gates)
                    output = "DenseReluDense.wo"
                h = self._dropout(*self._project(f"{site}.{output}", h, gates))
                change = self.bank.adapt(site, h, gates)
        return self._dropout(self._add_norm(x, change, stack.final_layer_norm)[1])

    def _mlp_hidden(self, site: str, dense: Any, x: Tensor, gates: Tensor) -> Tensor:
        config = self.t5.config
        h, *linear = self._project(f"{site}.{'wi_0' if config.is_gated_act else 'wi'}", x, gates)
        # transformers spells this GELU out in eight operations.
        h = F.gelu(h, approximate="tanh") if config.dense_act_fn == "gelu_new" else dense.act(h)
        return self._dropout(h * linear[0] if linear else h)

    def _project(self, site: str, x: Tensor, gates: Tensor) -> tuple[Tensor, ...]:
        """Return the outputs of this linear layer and of those that are fused with it."""
        sites = fused_with(site)
        if self.input_hook:
            self.input_hook(sites, x)
        layers = [self._layers[name] for name in sites]
        if all(type(layer) is nn.Linear for layer in layers):
            y = self.reader.linear(x, [layer.weight for layer in layers])
        else:
            y = torch.cat([self._unfused(layer, x) for layer in layers], dim=1)
        y = self.bank.add_low_rank(sites, x, y, gates)
        outputs = y.chunk(len(sites), dim=1) if len(sites) > 1 else (y,)
        return tuple(map(self.bank.after_layer, sites, repeat(x), outputs))

    @cached_property
    def _layers(self) -> dict[str, Any]:
        return dict(self.t5.named_modules(remove_duplicate=False))

    def _unfused(self, layer: Any, x: Tensor) -> Tensor:
        if type(layer) is nn.Linear:
            return self.reader.linear(x, [layer.weight])
        return matmul.autocast(layer(x))  # In 4 bits, or wrapped by a peft tuner.

    def _add_norm(self, x: Tensor, change: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
        weight = self.reader.weight(norm.weight)
        return self.kernels.add_norm(x, change, weight, norm.variance_epsilon)

    def _dropout(self, x: Tensor) -> Tensor:
        return matmul.dropout(x, self.dropout)


class T5(Backbone):
    network_class = T5Network
    is_thread_safe = True

    def pack(self, rows: Sequence[TokenizedRow], kernels: Kernels | None = None) -> PackedBatch:
        return PackedBatch(rows, kernels or self.hardware.kernels, self.hardware.device)

    def parts(self, rows: Sequence[TokenizedRow]) -> list[list[TokenizedRow]]:
        """Group rows by length, since attention pads a micro-batch to its longest row."""
        if self.hardware.device.type != "cpu":
            return [list(rows)]
        alone = [[row] for row in rows if len(row.target) > LONG_TARGET]
        rest = [row for row in rows if len(row.target) <= LONG_TARGET]
        rest.sort(key=lambda row: len(row.source))
        targets = sum(len(row.target) for row in rest)
        total = sum(len(row.source) for row in rest) + TARGET_COST * targets
        size = min(CPU_PASS, total // (1 + targets // CPU_PASS_TARGETS))
        return even_parts(rest, max(1, size), TARGET_COST) + alone

    @property
    def end_token(self) -> int:
        return int(self.model.config.eos_token_id)

    @property
    def dropout_rate(self) -> float:
        return float(self.config.dropout_rate)

    def count_encoder_parameters(self) -> int:
        return count_parameters(self.model.encoder)

    @staticmethod
    def roles_of(site: str, layer: nn.Linear, width: int) -> tuple[str, ...]:
        name = site.rpartition(".")[2]
        return (name,) if name in PROJECTIONS else ()

    def find_adapter_sites(self) -> list[str]:
        return [
            site
            for site, layer in self.model.named_modules()
            if hasattr(layer, "SelfAttention") or hasattr(layer, "DenseReluDense")
        ]

    def questions_at_once(self, options: CommonOptions) -> int:
        if self.hardware.device.type != "cpu":
            return super().questions_at_once(options)
        # Every batch ends in steps for a few long answers, so two batches share those.
        return max(1, min(2 * options.decoding.batch_size, MAX_CPU_BEAMS) // options.decoding.beams)

    def batches_at_once(self, options: CommonOptions) -> int:
        config, decoding, hardware = self.model.config, options.decoding, self.hardware
        # Plain attention's scores take more memory than the KV cache, and other runs need theirs.
        if isinstance(hardware.kernels, PlainKernels) or hardware.shared:
            return 1
        tokens = options.max_input_tokens + decoding.beams * decoding.max_tokens
        token_bytes = 2 * 2 * config.num_decoder_layers * config.num_heads * config.d_kv
        fit = MAX_KV_CACHE_SHARE * hardware.memory() / (decoding.batch_size * tokens * token_bytes)
        return max(1, min(MAX_BATCHES_AT_ONCE, int(fit)))


@cache
def _buckets(length: int, device: torch.device, **how: Any) -> Tensor:
    """Return each relative position's bucket. CUDA graphs read these, so none is ever freed."""
    buckets: Tensor = T5Attention._relative_position_bucket(torch.arange(1 - length, length), **how)
    return buckets.to(device)


def _gates(batch: PackedBatch, side: Side) -> Tensor:
    """Return the gates as [token, expert]."""
    return matmul.autocast(batch.gates).index_select(0, side.example)
