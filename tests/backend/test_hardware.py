"""Which kernels a machine gets, and the check that it makes of them."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import T5Config

from cspbench import RunError, UserError
from cspbench.backend import selfcheck
from cspbench.backend.hardware import Hardware, find_hardware
from cspbench.protocol import run

SIZES = T5Config(d_model=32, num_heads=1, d_kv=32)


@pytest.fixture
def two_cards(monkeypatch):
    """Call it with what the cards and the system have."""

    def have(*, bf16, compiler=True):
        def target():
            if not compiler:
                raise RuntimeError("Failed to find C compiler.")

        driver = SimpleNamespace(active=SimpleNamespace(get_current_target=target))
        monkeypatch.setattr(pytest.importorskip("triton").runtime, "driver", driver)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "set_device", lambda card: None)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: bf16)

    return have


def test_the_default_device_is_cuda_when_there_is_one(two_cards):
    two_cards(bf16=False)
    assert find_hardware() == Hardware(torch.device("cuda:0"), bf16=False, graphs=True)
    with pytest.raises(UserError, match="cpu or cuda:0 or cuda:1"):
        find_hardware("cuda:2")


def test_triton_runs_only_where_it_can(two_cards, monkeypatch):
    two_cards(bf16=True)
    assert find_hardware().kernels.name == "triton"
    assert find_hardware(mixed_precision=False).kernels.name == "plain"
    assert find_hardware("cpu").kernels.name == "plain"
    two_cards(bf16=True, compiler=False)
    assert find_hardware().kernels.name == "plain"
    monkeypatch.setitem(sys.modules, "triton", None)
    assert find_hardware().kernels.name == "plain"


def test_the_choice_of_kernels_can_be_overruled(two_cards, monkeypatch):
    two_cards(bf16=True)
    monkeypatch.setenv("CSPBENCH_KERNELS", "plain")
    assert find_hardware().kernels.name == "plain"
    monkeypatch.setenv("CSPBENCH_KERNELS", "fast")
    with pytest.raises(UserError, match="plain or triton, not 'fast'"):
        find_hardware()
    monkeypatch.setenv("CSPBENCH_KERNELS", "triton")
    two_cards(bf16=True, compiler=False)
    with pytest.raises(UserError, match="C compiler"):
        find_hardware()
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match="needs TRITON_INTERPRET=1"):
        find_hardware("cpu")


def test_right_kernels_pass_the_check_and_are_not_checked_again(fast, monkeypatch):
    random_state = torch.get_rng_state()
    selfcheck.check_kernels(fast, SIZES)
    assert torch.get_rng_state().equal(random_state)
    monkeypatch.setattr(selfcheck, "compare_kernels", lambda *_: {"the loss": (float("nan"), 0.1)})
    selfcheck.check_kernels(fast, SIZES)
    monkeypatch.setattr(torch, "__version__", "2.99")
    for _ in range(2):
        with pytest.raises(RunError, match=r"torch 2.99.*the loss.*CSPBENCH_KERNELS=plain"):
            selfcheck.check_kernels(fast, SIZES)


def test_wrong_kernels_fail_the_check(fast, monkeypatch):
    from cspbench.backend.kernels import fused

    monkeypatch.setattr(fused._SharedBias, "backward", lambda ctx, _: (ctx.slope.mT, None))
    with pytest.raises(RunError, match=r"disagree.*relative_attention_bias"):
        selfcheck.check_kernels(fast, SIZES)


def test_a_toy_run_through_triton_equals_a_plain_one(toy, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("with a GPU, Triton compiles and does not interpret")
    monkeypatch.setattr(selfcheck, "compare_kernels", lambda *_: {})
    options = {"warmup": "none", "mixed_precision": False, "decoding.max_tokens": 2}
    runs = {}
    for kernels in "triton", "plain":
        monkeypatch.setenv("CSPBENCH_KERNELS", kernels)
        how = {"limit": 2, "epochs": 1, "order": [0], "out": tmp_path / kernels, "reuse": False}
        runs[kernels] = run(toy("apex", options=options, **how))
        assert runs[kernels].result.environment["kernels"] == kernels
    assert runs["triton"].folder.path.name == runs["plain"].folder.path.name
    assert len({tuple(x.pred for x in r.folder.predictions(0)) for r in runs.values()}) == 1


@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 99), (90, 227)])
def test_every_kernel_compiles(capability, kilobytes, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run([sys.executable, script, str(capability)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = [line.split() for line in done.stdout.splitlines()]
    assert {name for name, _ in compiled} == {
        *("attend", "attend_back_to_queries", "attend_back_to_keys", "attend_beams"),
        *("add_norm", "add_norm_back", "adam"),
    }
    # The least shared memory that a card of this generation gives a program.
    assert max(int(shared) for _, shared in compiled) <= kilobytes * 1024
