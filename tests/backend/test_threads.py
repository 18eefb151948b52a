"""A large fine-tuning step on a CPU is shared between two workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cspbench import Training
from cspbench.backend.hardware import Hardware
from cspbench.backend.kernels.cpu import CpuKernels
from cspbench.backend.training import threads


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def shared_steps(monkeypatch):
    """Make the toy's steps large, and list those that two workers share."""
    monkeypatch.setattr("cspbench.backend.models.t5.CPU_PASS", 100)
    # This thread keeps one thread of torch's, since two would crawl beside other tests.
    monkeypatch.setattr(threads, "can_halve", lambda: True)
    steps, run_both = [], threads.run_both
    monkeypatch.setattr(threads, "run_both", lambda *jobs: steps.append(run_both(*jobs)))
    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(threads, "_workers", lambda count: [pool, pool])
        yield steps


def gradients(new_backend, rows, *, bf16=False, dropout=False, **hooks):
    """Return the gradient of each of two steps, at a rate too low to change the second."""
    backend = new_backend(hardware=Hardware(torch.device("cpu"), bf16=bf16, kernels=CpuKernels()))
    settings = Training(lr=1e-12, epochs=2, batch_size=len(rows), dropout=dropout)
    seen = []

    def look(named):
        seen.append(torch.cat([x.flatten() for x in named.values()]))

    backend.train(rows, settings=settings, adjust=look, **hooks)
    return torch.stack(seen)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_two_workers_give_the_gradient_of_one(
    new_backend, task, shared_steps, monkeypatch, bf16, tolerance
):
    shared, again = (gradients(new_backend, task.train[:11], bf16=bf16) for _ in range(2))
    assert len(shared_steps) == 4
    monkeypatch.setattr(threads, "can_halve", lambda: False)
    alone = gradients(new_backend, task.train[:11], bf16=bf16)
    assert len(shared_steps) == 4
    assert (shared - alone).norm() < tolerance * alone.norm()
    assert torch.equal(shared, again)


@pytest.mark.parametrize("extra", [{"dropout": True}, {"observe": lambda *layer: None}])
def test_a_step_that_would_depend_on_timing_is_not_shared(new_backend, task, shared_steps, extra):
    assert gradients(new_backend, task.train[:11], **extra).any()
    assert not shared_steps


def test_only_the_workers_have_half_of_the_threads(two_threads):
    counts = []
    threads.run_both(*[lambda: counts.append(torch.get_num_threads())] * 2)
    with ThreadPoolExecutor(1) as pool:
        of_a_new_thread = pool.submit(torch.get_num_threads).result()
    assert (counts, torch.get_num_threads(), of_a_new_thread) == ([1, 1], 2, 2)


def test_an_error_in_one_worker_is_raised_after_the_other_ends(two_threads):
    done = []
    with pytest.raises(ZeroDivisionError):
        threads.run_both(lambda: 1 / 0, lambda: done.append(torch.ones(500, 500).matrix_exp()))
    assert done
