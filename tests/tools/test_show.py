import subprocess
import sys

import pytest

from cspbench import Method
from cspbench.report.review import review

WRONG = "SELECT '[bold]\x1b[2J'"


class AlwaysMinimum(Method):
    """Right on all of task 1, and on a third of task 0."""

    def learn(self, task):
        pass

    def predict(self, questions):
        return [
            WRONG
            if "top price" in x.text and x.database.id in ("farm", "crop")
            else f"SELECT min({x.text.split()[-1]}) FROM items"
            for x in questions
        ]


@pytest.fixture
def run(brief_run):
    return brief_run(AlwaysMinimum, order=[1, 0], limit=None)


def test_prints_the_matrix_the_slices_and_wrong_predictions(cli, run):
    status, out, _ = cli("show", run)
    assert status == 0
    assert "after 0 100/100 33/33" in " ".join(out.split())
    assert "gold returns rows" in out
    assert "6 of 18 predictions are wrong by em." in out
    assert (
        "task 0 (farm), farm: give the top price\n"
        "  gold  SELECT max(price) FROM items\n"
        "  pred  SELECT '[bold]\\x1b[2J'\n"
    ) in out
    assert cli("show", run, "--wrong", "2").out.count("  gold  ") == 2
    assert (review(run, task="ship").judged, review(run, task=1).wrong) == (9, [])


def test_says_what_is_wrong_with_the_request(cli, run, brief_run, tmp_path):
    assert "Unknown score" in cli("show", run, "--score", "f1").err
    assert "It has 1 (ship), 0 (farm)" in cli("show", run, "--task", "2").err
    assert "no run in" in cli("show", run / "state").err
    brief_run(AlwaysMinimum)
    status, _, err = cli("show", tmp_path / "runs")
    assert status == 2 and "holds 2 runs" in err and str(run) in err


def test_does_not_load_torch(run):
    code = (
        "import sys; from cspbench.cli import app; app(standalone_mode=False);"
        "sys.exit('torch' in sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", code, "show", run], capture_output=True)
    assert shown.returncode == 0
    assert b"6 of 18" in shown.stdout
