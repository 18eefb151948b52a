"""LwF, A-GEM and MagMax, which fine-tune the whole model, each do what they claim."""

import pytest
import torch
from torch.testing import assert_close

from cspbench.testing import TOY
from cspbench_methods.a_gem import dot
from cspbench_methods.magmax import Magmax, flat_weights


def test_lwf_keeps_the_previous_models_predictions_on_the_new_tasks_rows(toy_steps):
    rows = TOY.load()[1].train

    def distributions(backend):
        ranked = backend.top_logits(rows, backend.vocabulary_size)
        return torch.cat([x.gather(1, tokens.argsort(1)) for tokens, x in ranked]).softmax(1)

    def drift(**options):
        steps = toy_steps("lwf", order=[0, 1], epochs=8, options=options)
        before = distributions(next(steps).backend)
        return (distributions(next(steps).backend) - before).abs().sum()

    assert drift(strength=100) < drift() < drift(strength=0)


def test_a_gem_removes_just_the_part_of_a_gradient_that_opposes_its_memory(toy_steps):
    *_, method = toy_steps("a-gem", epochs=1, order=[0, 1])
    first, second = method.state.memories
    reference = {x: y.clone() for x, y in method.backend.gradient(first + second).items()}
    other = method.backend.gradient(TOY.load()[2].train)
    along = dot(other, reference) / dot(reference, reference)
    sideways = {name: other[name] - along * x for name, x in reference.items()}
    for given, kept in (-2, 0), (2, 2):
        gradients = {name: sideways[name] + given * x for name, x in reference.items()}
        method.project(gradients)
        expected = {name: sideways[name] + kept * x for name, x in reference.items()}
        assert_close(gradients, expected, atol=1e-4, rtol=1e-3)


def test_a_gem_ends_with_a_lower_loss_on_its_memory_than_sft(toy_steps):
    (*_, a_gem), (*_, sft) = (toy_steps(name, order=[0, 1]) for name in ("a-gem", "sft"))
    memory, _ = a_gem.state.memories
    assert a_gem.backend.loss(memory) < 0.75 * sft.backend.loss(memory)


def by_magnitude(changes):
    changes = changes.flip(0)  # Of two equal magnitudes, the later one wins.
    return 0.5 * changes.gather(0, changes.abs().argmax(0, keepdim=True))[0]


def by_ties(changes):
    kept = changes * (changes.abs() >= changes.abs().quantile(0.8, 1, True, interpolation="higher"))
    agreeing = kept * (kept.sign() == kept.sum(0).sign())
    return 0.55 * agreeing.sum(0) / agreeing.count_nonzero(0).clamp(min=1)


@pytest.mark.parametrize(("merge", "merged"), [("max", by_magnitude), ("ties", by_ties)])
def test_magmax_answers_with_a_merge_of_the_models_that_sft_goes_through(toy_steps, merge, merged):
    changes = []
    steps = toy_steps("magmax", epochs=2, options={"merge": merge}), toy_steps("sft", epochs=2)
    for magmax, sft in zip(*steps, strict=True):
        pretrained = flat_weights(sft.backend.untouched())
        changes.append(flat_weights(sft.backend) - pretrained)
        assert_close(flat_weights(magmax.backend), pretrained + merged(torch.stack(changes)))


def test_magmax_can_measure_its_changes_from_the_model_after_the_first_task(toy_steps):
    weights = []
    steps = (
        toy_steps("magmax", epochs=2, options={"base": "first_task"}),
        toy_steps("sft", epochs=2),
    )
    for magmax, sft in zip(*steps, strict=True):
        weights.append(flat_weights(sft.backend))
        changes = torch.stack(weights) - weights[0]
        assert_close(flat_weights(magmax.backend), weights[0] + by_magnitude(changes))


def test_a_magmax_state_from_before_it_had_a_base_still_opens():
    saved = dict.fromkeys(["tuned", "largest", "sums", "counts"])
    assert Magmax.migrate(saved) == vars(Magmax.State())
