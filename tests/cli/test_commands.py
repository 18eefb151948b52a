import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from cspbench.cli import progress
from cspbench.protocol import run
from cspbench.protocol.plan import make_plan
from cspbench.protocol.reopening import Reopened
from cspbench.records.store import find_run
from cspbench.testing import TOY, toy_model

CONSTANT = """
from cspbench import Method, Needs

class Constant(Method):
    class Options(Method.Options):
        answer: str = "min"
        sizes: list[int] = []

    def learn(self, task):
        pass

    def predict(self, questions):
        self.backend.generate([])  # So that it counts as the backbone's.
        return [f"SELECT {self.options.answer}({x.text.split()[-1]}) FROM items" for x in questions]
"""


@pytest.fixture
def constant(command, toy_flags):
    Path("constant.py").write_text(CONSTANT)

    def run_with(*more):
        replaced = ("--set", *(flag.partition("=")[0] for flag in more))
        flags = [flag for flag in toy_flags if not flag.startswith(replaced)]
        return command("run", "constant.py", *flags, *more)

    return run_with


def compared(command):
    return json.loads(command("compare", "--format=json").out)


def test_a_run_prints_results_on_stdout_and_progress_on_stderr(constant):
    shown = constant()
    assert shown.status == 0
    assert "Step 2 of 3" in shown.err and "Step" not in shown.out
    assert "after 1" in shown.out and "after 1" not in shown.err
    assert ["ex", "44.4", "44.4", "0.0", "50.0", "0.0", "27", "of", "27"] in [
        line.split() for line in shown.out.splitlines()
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run apx --stream demo", "Did you mean apex?"),
        ("run apex --stream combind", "Did you mean combined?"),
        ("run apex --stream demo --recipe quik", "Did you mean quick?"),
        ("run apex --stream demo --set gama=1", "Did you mean gamma?"),
        ("run apex --stream demo --set lr=1", "Did you mean backbone.lr or expert.lr?"),
        ("run apex --stream demo --set top_n=0", "top_n=0: Input should be greater than 0"),
        ("run apex --stream demo --set gamma=nan", "finite"),
        ("run apex --stream demo --set pet=prompt", "'lora' or 'adapter'"),
        ("run apex --stream demo --set gamma", "KEY=VALUE"),
        ("run apex --stream demo --set gamma=1 --set gamma=2", "gamma is given as '1' and '2'"),
        ("check apex --set gamma=1 --set gamma=2", "gamma is given as '1' and '2'"),
        ("run apex --stream demo --seed 1 --seed=2", "--seed is given more than once"),
        ("leaderboard add runs --board a --board b", "--board is given more than once"),
        ("run apex --stream demo --order 0,9", "tasks 0 to 3, and no task 9"),
        ("run apex --stream demo --order 1,1", "more than once"),
        ("run apex --stream demo --order a,b", "task numbers"),
        ("run apex --stream demo --order 1 --cold-start", "Give one"),
        ("run apex --stream demo --limit 0", "--limit must be at least 1"),
        ("run apex --stream demo --device tpu", "no device 'tpu'"),
        ("run apex --stream demo --model ./no/such/folder", "Cannot load the model"),
        ("run nothing.py --stream demo", "no file nothing.py"),
        ("compare nowhere", "nowhere does not exist"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(command, arguments, message):
    shown = command(*arguments.split())
    assert (shown.status, shown.out) == (2, "")
    assert message in shown.err
    assert not Path("runs").exists()


def test_options_are_parsed_by_their_type(constant, command):
    sets = ["answer=1e3", "sizes=[1, 2]", "backbone.decay=False", "expert.patience=null"]
    constant("--order=0", *(f"--set={text}" for text in sets), "--set=decoding.beams=1")
    (result,) = compared(command)
    assert result["overrides"] == {"answer": "1e3", "sizes": [1, 2], "backbone.decay": False}


def test_editing_a_method_starts_a_new_run_and_a_comment_does_not(constant):
    constant("--order=0")
    Path("constant.py").write_text(CONSTANT + "# A comment.\n")
    constant("--order=0")
    assert len(list(Path("runs").iterdir())) == 1
    Path("constant.py").write_text(CONSTANT.replace("FROM", "from"))
    constant("--order=0")
    assert len(list(Path("runs").iterdir())) == 2


def test_a_run_that_was_hashed_the_first_way_is_not_said_to_be_edited(constant):
    constant("--order=0")
    folder, reopened = find_run("runs"), Reopened("runs")
    assert reopened.method(None).name == "constant" and not reopened.notes
    folder.write_result(folder.result().model_copy(update={"method_code": "72e0c04db526aa36cee3"}))
    reopened = Reopened("runs")
    assert reopened.method(None).name == "constant"
    (note,) = reopened.notes
    assert "hashed code in another way" in note


def test_a_method_file_that_does_not_load_is_the_users_mistake(constant):
    Path("constant.py").write_text("class Constant(Method:")
    shown = constant()
    assert shown.status == 2 and "constant.py, line 1" in shown.err


def test_runs_of_another_backend_version_rank_apart(constant, command, monkeypatch):
    constant("--order=0")
    monkeypatch.setattr("cspbench.backend.VERSION", 99)
    constant("--order=0")
    assert [row["group"] for row in compared(command)] == [0, 1]
    assert "backend=99" in command("compare").out


def test_a_rounded_model_is_recorded_under_its_origin(constant, command):
    shutil.copytree(toy_model(), "unpacked")
    Path("unpacked/origin.json").write_text('{"name": "lab/t5", "rounded_to": "bfloat16"}')
    constant("--order=0", "--model=unpacked")
    (result,) = compared(command)
    assert result["model"] == "lab/t5"
    assert find_run("runs").result().environment["model_rounded_to"] == "bfloat16"


def test_compare_ranks_like_with_like_and_names_the_rest(constant, command):
    constant("--set=answer=x[bold]\x1b")
    constant()
    constant("--order=1,0")
    Path("runs/broken").mkdir()
    Path("runs/broken/result.json").write_text("{")
    shown = command("compare")
    assert "broken/result.json is damaged" in shown.err
    assert shown.out.index("44.4/44.4") < shown.out.index(r"answer=x[bold]\x1b")
    assert max(map(len, shown.out.splitlines())) <= 80
    groups = [(row["group"], row["order"]) for row in compared(command)]
    assert groups == [(0, [0, 1, 2]), (0, [0, 1, 2]), (1, [1, 0])]


def test_a_run_that_lacked_a_database_keeps_its_own_ex_and_is_not_ranked_by_it(toy, command):
    def without_ships():
        tasks = TOY.load()
        rows = {
            split: tuple(
                replace(row, database=replace(row.database, path=None))
                for row in getattr(tasks[1], split)
            )
            for split in ("train", "dev", "test", "unlabelled")
        }
        return [tasks[0], replace(tasks[1], **rows), tasks[2]]

    Path("constant.py").write_text(CONSTANT)
    whole = run(toy("constant.py")).result
    part = run(toy("constant.py", stream=replace(TOY, load=without_ships), seed=1)).result
    assert part.scored_rows["ex"] == [9, 0, 9] and part.scored_rows["em"] == [9, 9, 9]
    assert whole.metrics["ex"].acc_a > part.metrics["ex"].acc_a == pytest.approx(100 / 6)
    shown = [row["metrics"]["ex"]["acc_a"] for row in compared(command)]
    assert shown == [whole.metrics["ex"].acc_a, part.metrics["ex"].acc_a]
    assert "its EX is not ranked with theirs" in " ".join(command("compare").out.split())


def test_a_full_size_run_on_a_cpu_forecasts_its_time(command, toy_flags, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_FORECAST", 0)
    toy_flags[toy_flags.index("--recipe=quick")] = "--recipe=standard"
    # With its own seed, so that no other test has left this training in the cache.
    shown = command("run", "sft", *toy_flags, "--epochs=1", "--seed=71")
    first_task = shown.err.partition("Step 2")[0]
    assert "the run will take roughly" in first_task and "--recipe quick" in first_task


def test_the_forecast_scales_with_the_tasks_that_remain(toy):
    plan = make_plan(toy("sft", epochs=10))
    assert progress.forecast(plan, 0, plan.tasks[0].train, 2.0) == pytest.approx(60)
    assert progress.forecast(plan, 2, plan.tasks[2].train, 2.0) == pytest.approx(20)
    with_synthetic_rows = plan.tasks[0].train * 5
    assert progress.forecast(plan, 0, with_synthetic_rows, 10.0) == pytest.approx(100 + 40)


def in_new_process(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )


def test_listing_and_comparing_load_no_heavy_library(constant):
    constant("--order=0")
    shown = in_new_process(
        "import sys\nfrom cspbench.cli import app\n"
        "for command in 'methods', 'streams', 'compare': app([command], standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'numpy', 'sklearn'} & set(sys.modules)"
    )
    assert shown.returncode == 0, shown.stderr
    assert "apex" in shown.stdout and "ACC_a" in shown.stdout


def test_a_broken_plugin_is_named_and_stops_nothing(tmp_path):
    hook = "\nfrom cspbench import hookimpl\n@hookimpl\ndef cspbench_methods(): return [Constant]\n"
    plugins = {
        "good": CONSTANT + hook,
        "crashes": "import a_missing_library",
        "misspelt": CONSTANT + hook.replace("cspbench_methods", "cspbench_method"),
        "usurper": CONSTANT + "Constant.name = 'apex'" + hook,
    }
    for name, code in plugins.items():
        (tmp_path / f"{name}.py").write_text(code)
    (info := tmp_path / "extras-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: extras\nVersion: 1\n")
    entries = "".join(f"{name} = {name}\n" for name in plugins)
    (info / "entry_points.txt").write_text(f"[cspbench]\n{entries}")
    shown = in_new_process(
        "from cspbench.cli import app; app(['methods', '--json'])", PYTHONPATH=str(tmp_path)
    )
    listed = {method["name"]: method for method in json.loads(shown.stdout)}
    assert "gamma" in listed["apex"]["options"] and "constant" in listed
    assert [line.split()[2] for line in shown.stderr.splitlines()] == [*plugins][1:]
    assert "a_missing_library" in shown.stderr
