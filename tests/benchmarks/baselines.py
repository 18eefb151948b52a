"""The same work in plain transformers and peft: the papers' way, and a careful user's."""

import copy
import random
from collections import defaultdict
from dataclasses import dataclass

import peft
import torch
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Way:
    batch_size: int
    decoding_batch_size: int
    by_length: bool
    bf16: bool
    fused: bool


PAPERS = Way(batch_size=8, decoding_batch_size=32, by_length=False, bf16=False, fused=False)


def careful(batch_size, hardware):
    bf16 = hardware.bf16 and hardware.device.type == "cuda"
    return Way(batch_size, decoding_batch_size=256, by_length=True, bf16=bf16, fused=True)


class Plain:
    """A copy of a backend's model, with each of the experts as a peft adapter."""

    def __init__(self, backend, way, experts=()):
        self.way, self.parser = way, backend.parser
        self.device = backend.runtime.hardware.device
        self.model = copy.deepcopy(backend.t5)
        self.names = {expert: f"expert_{number}" for number, expert in enumerate(experts)}
        for expert, name in self.names.items():
            kind = expert.kind
            config = peft.LoraConfig(
                r=kind.rank, lora_alpha=kind.alpha, target_modules=list(kind.targets)
            )
            if isinstance(self.model, peft.PeftModel):
                self.model.add_adapter(name, config)
            else:
                self.model = peft.get_peft_model(self.model, config, name)
            for key, tensor in backend.tensors(expert).items():
                site, _, part = key.rpartition(".")
                layer = self.model.base_model.model.get_submodule(site)
                own, value = (layer.lora_A, tensor) if part == "down" else (layer.lora_B, tensor.T)
                own[name].weight.data.copy_(value)

    def train(self, examples, settings, expert=None):
        if expert:
            self.model.set_adapter(self.names[expert])
        parameters = [x for x in self.model.parameters() if x.requires_grad]
        optimizer = torch.optim.Adam(parameters, settings.lr, fused=self.way.fused or None)
        self.model.train(settings.dropout)
        for epoch in range(settings.epochs):
            shuffled = random.Random(epoch).sample(examples, len(examples))
            for batch in self._batches(shuffled, self.way.batch_size):
                labels = self._padded([self.parser.codec.target(x.sql) for x in batch], -100)
                with self._autocast():
                    loss = self.model(**self._inputs(batch), labels=labels).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(parameters, settings.clip)
                optimizer.step()
                optimizer.zero_grad()

    def generate(self, questions, experts, decoding):
        """One expert after another, each with the questions that were routed to it."""
        shares, answers = defaultdict(list), {}
        for question, expert in zip(questions, experts, strict=True):
            shares[expert].append(question)
        self.model.eval()
        for expert, share in shares.items():
            self.model.set_adapter(self.names[expert])
            for batch in self._batches(share, self.way.decoding_batch_size):
                with torch.no_grad(), self._autocast():
                    written = self.model.generate(
                        **self._inputs(batch),
                        num_beams=decoding.beams,
                        max_new_tokens=decoding.max_tokens,
                    )
                answers |= zip(batch, map(self.parser.codec.decode, written.tolist()), strict=True)
        return [answers[question] for question in questions]

    def _batches(self, rows, size):
        if self.way.by_length:
            rows = sorted(rows, key=lambda row: len(self.parser.source(row.input)))
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _inputs(self, batch):
        tokens = self._padded([self.parser.source(row.input) for row in batch], 0)
        return {"input_ids": tokens, "attention_mask": tokens != 0}

    def _padded(self, sequences, value):
        tensors = list(map(torch.tensor, sequences))
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(self.device)

    def _autocast(self):
        return torch.autocast(self.device.type, torch.bfloat16, self.way.bf16)
