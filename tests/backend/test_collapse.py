"""Training that ends clearly worse than it began is stopped, and other training is not."""

from dataclasses import replace

import pytest

from cspbench import Lesson, Lora, RunError, Training
from cspbench.backend.collapse import Reading, find

SETTINGS = Training(lr=3e-3, batch_size=12, epochs=25, dropout=False)


@pytest.fixture
def trained(backend, task):
    backend.train(task.train, settings=SETTINGS)
    return backend


def test_one_expert_that_collapses_is_not_hidden_by_the_others(trained, task):
    experts = [trained.new_expert(Lora(targets=("o", "wo"))) for _ in range(2)]
    with pytest.raises(RunError, match=r"diverged.*rose from.*expert\.lr=10\b"):
        trained.train_experts(experts, [task.train, []], [[], []], settings=SETTINGS.but(lr=10))


def test_a_backbone_that_collapses_under_a_penalty_is_stopped(trained, task):
    weight = trained.t5.shared.weight
    with pytest.raises(RunError, match=r"diverged.*backbone\.lr=5\b"):
        trained.train(task.train, settings=SETTINGS.but(lr=5), penalty=lambda: 0 * weight.sum())


def test_unlearning_raises_the_loss_on_purpose(trained, task):
    before = trained.loss(task.train).item()
    trained.train([Lesson.of(x, weight=-1) for x in task.train], settings=SETTINGS.but(epochs=8))
    assert trained.loss(task.train).item() > before + 2


def test_rows_that_all_have_one_query_need_no_input(trained, task):
    rows = [replace(x, sql="SELECT max(age) FROM items") for x in task.train]
    trained.train(rows, settings=SETTINGS)
    assert set(trained.generate(task.test)) == {rows[0].sql}


@pytest.mark.parametrize(
    ("after", "fault"),
    [
        (Reading(32, 0.1, 2.0), None),
        (Reading(32, 0.9, 0.5), None),
        (Reading(32, 1.2, 0.5), "rose from 0.8 to 1.2"),
        (Reading(32, float("nan"), 0.5), "to nan"),
        (Reading(32, 0.7, 0.01), "whatever it is asked"),
    ],
)
def test_what_counts_as_clearly_worse(after, fault):
    found = find({"lane": Reading(32, 0.8, 0.9)}, {"lane": after})
    assert fault in found if fault else found is None
