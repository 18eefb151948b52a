"""`make leaderboard`, with the toy model on a few rows of the demo."""

import importlib.util
from dataclasses import replace
from pathlib import Path

import pytest

from cspbench.contract.recipes import RECIPES
from cspbench.options import flatten, resolve
from cspbench.plugins import installed
from cspbench.records.store import find_runs
from cspbench.testing import toy_model

SCRIPT = Path(__file__).parents[2] / "tools/leaderboard.py"


@pytest.fixture(scope="module")
def tool():
    spec = importlib.util.spec_from_file_location("make_leaderboard", SCRIPT)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.slow
def test_it_tunes_adds_records_and_then_finds_nothing_missing(tool, tmp_path, capsys):
    brief = {"limit": 2, "epochs": 1, "options": {"decoding.max_tokens": 4}}
    common = replace(tool.COMMON, stream="demo", order="warm", model=str(toy_model()), **brief)
    board = tmp_path / "board"

    def make(out, *methods, dry_run=False):
        tool.make_records(replace(common, out=tmp_path / out), methods, board, dry_run=dry_run)
        return capsys.readouterr().err

    assert "Runs to make: 5 of 5." in make("first", "sft", "soup", dry_run=True)
    assert not find_runs([board])
    make("first", "sft", "soup")
    results = {x.method: x for x in (record.result() for record in find_runs([board]))}
    assert len(results["sft"].tuning.trials) == 3 and results["soup"].tuning is None
    assert "SFT" in (board / "README.md").read_text()
    for out in ("first", "elsewhere"):
        assert "Runs to make: 0 of 5." in make(out, "sft", "soup")
    assert len(find_runs([board])) == 2


def test_no_stage_of_any_method_keeps_the_standard_recipes_epochs():
    for name, method in installed().methods.items():
        options = flatten(resolve(method, "small", {}))
        epochs = {key: x for key, x in options.items() if key.endswith(("_epochs", ".epochs"))}
        assert max(epochs.values()) <= RECIPES["small"].options["expert.epochs"], name
