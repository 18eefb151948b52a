"""Fixed shapes, graph replay and bf16: on a CPU with a stand-in for CUDA graphs, and on a GPU."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cspbench import Adapter, Decoding, Lora, Prompt, Training, UserError
from cspbench.backend import hardware, kernels
from cspbench.backend.hardware import Hardware, find_hardware

CPU = torch.device("cpu")
SETTINGS = Training(lr=3e-3, batch_size=5, epochs=5, dropout=False)
NEEDS_THE_HOST = ("_local_scalar_dense", "nonzero", "masked_select", "bincount", "lift_fresh")


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays the same operations on the same tensors with no Python,
    and refuses those that move values to or from the host."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(name in str(operation) for name in NEEDS_THE_HOST), operation
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    @classmethod
    def record(cls, step):
        with cls() as tape:
            pending = [result := step()]
        return lambda: pending.pop() if pending else tape.replay(result)

    @torch.no_grad()
    def replay(self, result):
        Tape.replays += 1
        fresh = {}

        def current(values):
            return tree_map_only(torch.Tensor, lambda x: fresh.get(id(x), x), values)

        for operation, args, kwargs, recorded in self.operations:
            made = operation(*current(args), **current(kwargs))
            fresh |= zip(map(id, tree_leaves(recorded)), tree_leaves(made), strict=True)
        return current(result)


@pytest.fixture(params=["stand-in", "cuda"])
def graphs(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        yield replace(find_hardware(), bf16=False)
        return
    monkeypatch.setattr(hardware, "warm_up", lambda step: step())
    monkeypatch.setattr(hardware, "record", Tape.record)
    monkeypatch.setattr(kernels, "_HAS_ONEDNN", False)
    before = Tape.replays
    yield Hardware(CPU, graphs=True)
    assert Tape.replays > before


@pytest.fixture
def rows(task):
    """Of many lengths, so that the fixed shape has to grow."""
    return [
        replace(x, input="farm " * (i * 7 % 40) + x.input, sql=x.sql + " age" * (i % 3))
        for i, x in enumerate(task.train)
    ]


@pytest.mark.parametrize("kind", [None, Lora(), Adapter(), Prompt(3)])
def test_replayed_training_equals_eager_training(new_backend, graphs, rows, kind):
    logits = []
    for backend in new_backend(), new_backend(hardware=graphs):
        experts = [backend.new_expert(kind) for _ in range(2)] if kind else [None]
        if kind:
            backend.train_experts(experts, [rows[:9], rows[9:]], [[], []], settings=SETTINGS)
        else:
            backend.train(rows, rows[:4], settings=SETTINGS)
        logits.append([backend.top_logits(rows[:1], 1, expert)[0][1] for expert in experts])
    torch.testing.assert_close(*logits, atol=1e-2, rtol=0)


def test_a_graph_is_freed_as_soon_as_its_work_ends(new_backend, graphs, rows, monkeypatch):
    record, made = hardware.record, []

    def watched(step):
        replay = record(step)
        made.append(weakref.ref(replay))
        return replay

    monkeypatch.setattr(hardware, "record", watched)
    backend = new_backend(hardware=graphs)
    gc.disable()
    try:
        backend.train(rows, settings=SETTINGS.but(epochs=2))
        backend.generate(rows)
        assert made and not any(reference() for reference in made)
    finally:
        gc.enable()


@pytest.mark.parametrize("beams", [1, 3])
def test_replayed_search_equals_eager_search(new_backend, random_expert, graphs, rows, beams):
    decoding = Decoding(beams=beams, max_tokens=40)
    eager = new_backend(decoding=decoding)
    eager.train(rows, settings=SETTINGS)
    replayed = new_backend(hardware=graphs, decoding=decoding)
    replayed.load(eager.parameters())
    answers = []
    for backend in eager, replayed:
        experts = [random_expert(backend, Lora(), scale) for scale in (0.01, 0.1, 0.6)]
        answers.append(backend.search(rows[:12], experts * 4))
    assert [x.sql for x in answers[0]] == [x.sql for x in answers[1]]
    scores = [[x.log_probability for x in found] for found in answers]
    assert scores[0] == pytest.approx(scores[1], abs=1e-2)


@pytest.mark.parametrize("kind", [Lora(), Adapter(), Prompt(3)])
def test_bf16_learns_and_keeps_fp32_weights(new_backend, task, kind):
    on_gpu = torch.cuda.is_available()
    backend = new_backend(hardware=find_hardware() if on_gpu else Hardware(CPU, bf16=True))
    backend.train(task.train, settings=SETTINGS.but(epochs=25, batch_size=12, decay=False))
    expert = backend.new_expert(kind)
    backend.train_expert(expert, task.train, task.dev, settings=SETTINGS.but(epochs=8, lr=0.02))
    right = [a == x.sql for a, x in zip(backend.generate(task.dev, expert), task.dev, strict=True)]
    assert sum(right) > len(right) / 2
    assert backend.t5.shared.weight.dtype == expert.weights.dtype == torch.float32


def test_the_default_device_is_cuda_when_there_is_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda card: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert find_hardware() == Hardware(torch.device("cuda:0"), bf16=False, graphs=True)
    with pytest.raises(UserError, match="cpu or cuda:0 or cuda:1"):
        find_hardware("cuda:2")
