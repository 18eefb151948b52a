import json
from pathlib import Path

import pytest

from cspbench import Config, leaderboard
from cspbench.plugins import installed
from cspbench.sweep import Grid, Local, plan_jobs, run_jobs
from cspbench.testing import TOY


def learned():
    return sorted(line.split() for line in Path("learned").read_text().splitlines())


def test_the_plan_is_the_product_and_is_the_same_each_time(command):
    grid = Grid(
        ["sft", "apex:pet=adapter:gamma=1.5"], ["demo"], ["warm", "random:3", "2-1"], [0, 4]
    )
    jobs, again = (plan_jobs(grid, Config("", "")) for _ in range(2))
    assert [job.folder for job in jobs] == [job.folder for job in again]
    assert len({job.folder for job in jobs}) == 2 * 5 * 2
    assert [job.setup.order_name for job in jobs[:5]] == ["warm", *["custom"] * 4]
    assert jobs[-1].setup.overrides == {"pet": "adapter", "gamma": 1.5}

    shown = command("sweep", "--methods=sft,apex:pet=adapter,sft", "--streams=demo", "--dry-run")
    assert "pet=adapter" in shown.out and "2 waiting" in shown.out
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods=sft,apx", "Did you mean apex?"),
        ("--methods=sft,apex:pett=adapter", "Did you mean pet?"),
        ("--methods=,", "needs a method"),
        ("--orders=hot", "--orders takes"),
        ("--orders=random:99", "other orders"),
        ("--orders=0-9", "no task 9"),
        ("--seeds=a", "--seeds takes numbers"),
        ("--gpus=99", "no device 'cuda:99'"),
        ("--gpus=0 --slurm", "--sbatch"),
        ("--no-wait", "--slurm"),
    ],
)
def test_a_mistake_is_found_before_any_run(command, flags, message):
    shown = command("sweep", "--methods=sft", "--streams=demo", *flags.split())
    assert shown.status == 2 and message in shown.err
    assert not Path("runs").exists()


def test_a_failure_stops_no_other_and_a_repeat_resumes_it(command, sweep_flags, monkeypatch, home):
    monkeypatch.setenv("CSPBENCH_HOME", str(home))
    methods = "--methods=probe.py:fail=true,probe.py:sizes=[1,2]"
    sweep = ["sweep", methods, "--orders=0-1", "--jobs=2", *sweep_flags]
    first = command(*sweep)
    assert first.status == 1 and "1 of 2 runs failed" in first.err
    assert "broken on purpose" in first.err and "1 done" in first.out
    # One fine-tune, and the pretrained model's answers to the second task.
    assert len(list(home.glob("cache/work/*.safetensors"))) == 2

    Path("mended").touch()
    Path("learned").unlink()
    second = command(*sweep)
    assert second.status == 0 and "1 done, 1 finished before" in second.out
    assert [position for position, _ in learned()] == ["1"]
    rows = json.loads(command("compare", "--format=json").out)
    assert sorted(str(row["overrides"].get("sizes")) for row in rows) == ["None", "[1, 2]"]


def test_each_card_gets_its_share(toy, sweep_flags, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6,7")
    common = toy("sft", epochs=1, limit=3)
    jobs = plan_jobs(Grid(["probe.py"], [sweep_flags[1]], ["0"], [0, 1]), common)
    run_jobs(jobs, Local([0, 2], each=2))
    assert [job.state for job in jobs] == ["done"] * 2
    assert learned() == [["0", "5"], ["0", "7"]]


def test_missing_skips_what_the_leaderboard_has(command, sweep_flags, monkeypatch):
    monkeypatch.setitem(installed().streams, "toy", TOY)
    monkeypatch.setattr(leaderboard, "installed_board", lambda: Path("leaderboard"))
    command("run", "sft", "--stream=toy", *sweep_flags[2:], "--out=elsewhere")
    assert command("leaderboard", "add", "elsewhere").status == 0
    plan = ["sweep", "--methods=sft", "--seeds=0,1", *sweep_flags, "--streams=toy", "--dry-run"]
    assert "1 on the leaderboard, 1 waiting" in command(*plan, "--missing").out
    assert "2 waiting" in command(*plan).out
