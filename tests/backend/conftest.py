import pytest
import torch

from cspbench.backend.hardware import Hardware
from cspbench.backend.model import Backend
from cspbench.backend.runtime import Runtime
from cspbench.settings import CommonOptions, Decoding
from cspbench.testing import TOY, toy_model


@pytest.fixture
def task(toy):
    return TOY.load()[0]


@pytest.fixture
def new_backend(toy):
    def make(name=None, *, hardware=None, gated=False, **options):
        options = CommonOptions(**{"decoding": Decoding(max_tokens=12)} | options)
        runtime = Runtime(hardware or Hardware(torch.device("cpu")), options)
        return Backend(name or str(toy_model(gated=gated)), runtime)

    return make


@pytest.fixture
def backend(new_backend):
    return new_backend()


@pytest.fixture
def random_expert():
    """An expert that changes the output, which a fresh LoRA does not."""

    def make(backend, kind, scale=0.1, over=()):
        expert = backend.new_expert(kind, over)
        rng = torch.Generator().manual_seed(backend.runtime.next_seed("test"))
        noise = torch.randn(expert.weights.shape, generator=rng)
        expert.weights.add_(scale * noise.to(expert.weights.device))
        return expert

    return make
