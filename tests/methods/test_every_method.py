"""What must hold for each built-in method, whatever it does."""

from itertools import product

import pytest

from cspbench import UserError
from cspbench.backend.model import Backend
from cspbench.cli.commands.listing import describe
from cspbench.contract.recipes import RECIPES
from cspbench.options import flatten, resolve
from cspbench.protocol import run
from cspbench.protocol.observer import Observer
from cspbench.testing import check
from cspbench_methods import cspbench_methods

METHODS = {method.name: method for method in cspbench_methods()}
LEARNERS = [name for name, method in METHODS.items() if method.learns]
VARIANTS = [
    *((name, {}) for name in METHODS),
    ("apex", {"pet": "adapter", "fusion": "exact", "calibrate": 0.5}),
    ("apex", {"warmup": "llm"}),
    ("c3", {"teacher_kind": "llm"}),
    ("schema-experts", {"rank": 4, "layers": "qv", "start": "fresh"}),
    ("schema-experts", {"router": "context"}),
    ("sft", {"pet": "lora"}),
    ("ewc", {"pet": "lora"}),
    ("a-gem", {"pet": "adapter", "memory_budget": 6}),
    ("emr", {"replay": "mixed", "memory_budget": 6}),
    ("magmax", {"merge": "ties"}),
    ("lecsp", {"writer": "llm"}),
    ("peft", {"pet": "prompt", "warmup": "templates"}),
    ("dg-maml", {"objective": "fmaml", "domains": "specific", "target": "similar-to-different"}),
]


class StopAfterEachTask(Observer):
    def task_finished(self, result):
        raise KeyboardInterrupt


@pytest.mark.parametrize(("name", "options"), VARIANTS)
@pytest.mark.slow
def test_it_resumes_to_the_same_matrix(toy, tmp_path, name, options):
    options = options | {"backbone.dropout": True, "expert.dropout": True}
    settings = {"options": options, "epochs": 3, "limit": 12, "reuse": False}
    calm = run(toy(name, **settings))
    disturbed = toy(name, out=tmp_path / "disturbed", **settings)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            run(disturbed, StopAfterEachTask())
    resumed = run(disturbed)
    assert resumed.result.matrix == calm.result.matrix
    assert resumed.result.counts == calm.result.counts
    assert resumed.result.llm_usage == calm.result.llm_usage
    assert resumed.folder.predictions(2) == calm.folder.predictions(2)
    # So little training could leave the text equal by chance, but not the weights.
    weights = [
        {path.name: path.read_bytes() for path in x.folder.path.glob("state/*.safetensors")}
        for x in (resumed, calm)
    ]
    assert weights[0] == weights[1]


@pytest.mark.parametrize("name", METHODS)
def test_it_keeps_the_rules(toy, name):
    report = check(name)
    assert report.passed, report.broken


@pytest.mark.parametrize("name", METHODS)
def test_its_own_recipes_take_effect_and_quick_is_the_shortest(name):
    method = METHODS[name]
    resolved = {recipe: flatten(resolve(method, recipe, {})) for recipe in RECIPES}
    for recipe, own in method.recipes.items():
        assert {key: resolved[recipe][key] for key in own} == own
    del resolved["small"]  # It has fewer epochs, of ten times the rows.
    for key in (key for key in resolved["quick"] if key.endswith((".epochs", "_epochs"))):
        assert resolved["quick"][key] == min(values[key] for values in resolved.values()), key


@pytest.mark.parametrize("name", METHODS)
def test_each_of_its_options_is_described(name):
    options = METHODS[name].Options()
    meanings = describe(options)
    assert meanings.keys() >= flatten(options).keys()
    assert not [key for key, meaning in meanings.items() if not meaning]


@pytest.mark.parametrize("name", LEARNERS)
def test_its_grid_is_three_valid_trials(name):
    method = METHODS[name]
    trials = [dict(zip(method.grid, x, strict=True)) for x in product(*method.grid.values())]
    assert len({resolve(method, "standard", trial).model_dump_json() for trial in trials}) == 3
    if "backbone.later_lr" in method.grid:
        assert method.Options().backbone.later_lr


@pytest.mark.parametrize("name", LEARNERS)
def test_it_has_a_later_rate_only_if_it_fine_tunes_again(toy_steps, monkeypatch, name):
    stages, train = [], Backend.train

    def watched(backend, *rows, settings=None, **how):
        stages.append(settings)
        return train(backend, *rows, settings=settings, **how)

    steps = toy_steps(name, epochs=1, limit=4)
    options = next(steps).options
    monkeypatch.setattr(Backend, "train", watched)
    next(steps)
    again = any(not x or x.lr == options.backbone.lr for x in stages)  # Not a teacher's settings.
    assert resolve(METHODS[name], "standard", {}).backbone.later_lr == (1e-3 if again else None)


@pytest.mark.parametrize(
    "name", ["a-gem", "apex", "ewc", "l2p", "peft", "random-pet", "sft", "soup"]
)
def test_a_lora_is_sized_by_the_shared_options_which_no_other_pet_takes(
    toy_steps, monkeypatch, name
):
    kinds, new_expert = set(), Backend.new_expert
    monkeypatch.setattr(
        Backend, "new_expert", lambda backend, kind: kinds.add(kind) or new_expert(backend, kind)
    )
    sizes = {"rank": 3, "alpha": 5, "layers": "all"}
    *_, method = toy_steps(name, epochs=1, limit=4, order=[0, 1], options=sizes | {"pet": "lora"})
    (kind,) = kinds
    assert (kind.rank, kind.alpha) == (3, 5) and "wo" in kind.targets
    for key, value in sizes.items():
        with pytest.raises(UserError, match=f"{key} is for pet=lora"):
            resolve(type(method), "standard", {"pet": "adapter", key: value})
