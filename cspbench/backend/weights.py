"""Loads T5 checkpoints, and tells one set of weights from another."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, T5ForConditionalGeneration
from transformers.utils import logging

from cspbench.backend.text import Codec
from cspbench.errors import UserError


def load_pretrained(
    name: str, device: torch.device, codec: Codec | None = None
) -> tuple[Any, Codec]:
    """A model from a folder or the Hugging Face Hub, in fp32, and its tokenizer unless given."""
    try:
        config = AutoConfig.from_pretrained(name)
        if config.model_type != "t5":
            raise UserError(f"{name} is a {config.model_type} model. The backbone must be a T5.")
        # A resumed run loads models at other moments, so loading must draw no random numbers.
        with quiet(), torch.random.fork_rng([]):
            loaded: Any = T5ForConditionalGeneration.from_pretrained(
                name, config=config, dtype=torch.float32, output_loading_info=True
            )
        codec = codec or Codec(load_tokenizer(name))
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(
            f"Cannot load the model {name}: {str(error).splitlines()[0]}\n"
            "--model takes a name on the Hugging Face Hub, or a folder with a model and tokenizer."
        ) from error
    t5, report = loaded
    if missing := report["missing_keys"]:
        raise UserError(f"The model {name} has no weights for {min(missing)}.")
    if codec.decode(codec.target("select 1")) != "select 1":
        raise UserError(f"The model {name} has no working tokenizer. Save one in its folder.")
    return t5.to(device), codec


def load_tokenizer(name: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name)
    except TypeError:
        # CodeT5 lists its sentinel tokens in a form that transformers 5 rejects. None is used here.
        return AutoTokenizer.from_pretrained(name, extra_special_tokens=[])


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the loader's bar and its warning about Flan's head. Downloads still show theirs."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(level)


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """A hash of the sums of each matrix's bits by row and by column.

    The sums are exact and are taken where the weights are, so a GPU copies almost nothing.
    """
    sums = []
    for tensor in tensors.values():
        bits = tensor.detach().contiguous().view(torch.int32).long()
        sums += [bits.sum(0), bits.sum(1)] if bits.ndim == 2 else [bits.flatten()]
    layout = [(name, tuple(tensor.shape)) for name, tensor in tensors.items()]
    content = repr(layout).encode() + torch.cat(sums).cpu().numpy().tobytes()
    return hashlib.sha256(content).hexdigest()[:24]
