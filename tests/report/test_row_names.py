"""How tables name, choose and rename rows, on the leaderboard's own records."""

import json
import shutil

import pytest

from cspbench.errors import UserError
from cspbench.leaderboard import installed_board
from cspbench.report import View, compare, frames, render
from cspbench.report.analysis.differences import lead
from cspbench.report.formats.tables import GAP, OURS, PAPER, ranking_table

RECORDS = {
    "apex": "apex-combined-cold-standard-seed0-3517656feb",
    "peft": "peft-combined-cold-standard-seed0-65a97796d2",
    "sft": "sft-combined-cold-standard-seed0-36551484c8",
}


def cold_start(**choices):
    groups = compare([installed_board()], **choices).groups
    wanted = "combined", "cold", "standard"
    return next(x for x in groups if (x.setup.stream, x.setup.order_name, x.setup.recipe) == wanted)


def labels_of(group):
    return [group.names[row].label for row in group.rows]


@pytest.fixture
def copy(tmp_path, amend):
    """Copies a record into a folder of its own, with changes."""

    def copy(name, **changes):
        folder = tmp_path / "board" / f"{name}-{len(list(tmp_path.glob('board/*')))}"
        return amend(shutil.copytree(installed_board() / RECORDS[name], folder), **changes).parent

    return copy


def test_a_label_has_the_title_and_only_what_tells_rows_apart():
    group = cold_start(methods=["apex", "peft"])
    assert labels_of(group) == [
        "APEX",
        "APEX backbone.lr=0.0003",
        "APEX experts_per_task=1 top_n=1",
        "APEX warmup=none",
        "PEFT",
        "PEFT warmup=templates",
        "PEFT expert.lr=0.002",
    ]
    assert group.names.notes == ["APEX has warmup=templates, except where a row says otherwise."]


def test_options_that_tell_no_rows_apart_move_to_a_note():
    group = cold_start(methods=["apex:warmup=none", "sft:backbone.lr=0.0001"])
    assert labels_of(group) == ["APEX", "SFT"]
    assert group.names.notes == ["APEX has warmup=none.", "SFT has backbone.lr=0.0001."]


def test_methods_with_one_title_are_told_apart(copy):
    copy("sft")
    (group,) = compare([copy("sft", method="mine", title="SFT")]).groups
    assert sorted(labels_of(group)) == ["SFT (mine)", "SFT (sft)"]


@pytest.mark.parametrize("form", ["table", "md", "latex"])
def test_synthetic_rows_stand_beside_each_row_that_had_them(form):
    comparison = compare([installed_board()], methods=["peft"])
    shown = " ".join(render(View(comparison, score="em"), form).replace("]", " ").split())
    assert shown.count("1,500") == shown.count("synthetic") == 1
    assert shown.index("warmup=templates") < shown.index("1,500") < shown.index("expert.lr")


def test_data_keeps_its_names_and_counts_synthetic_rows(command):
    flags = "--methods=apex:warmup=none,peft:warmup=templates", "--rename=apex=Ours"
    rows = json.loads(command("compare", installed_board(), "--format=json", *flags).out)
    assert [(x["method"], x["variant"], x["label"], x["synthetic_rows"]) for x in rows] == [
        ("apex", "warmup=none", "Ours", 0),
        ("peft", "warmup=templates", "PEFT", 1500),
    ]
    results = frames.results(installed_board()).fillna({"warmup": "none"})
    counts = results.groupby("warmup")["synthetic_rows"].agg(set)
    assert counts.to_dict() == {"none": {0}, "templates": {1500, 3300}}


def test_without_variants_each_name_means_one_row():
    group = cold_start(methods=["APEX", "apex:warmup=none", "sft"], variants=False)
    assert labels_of(group) == ["APEX", "APEX warmup=none", "SFT"]


def test_a_renamed_row_says_what_it_is_and_answers_to_both_names(command):
    flags = ["--methods=apex:warmup=none,apex", "--no-variants", "--score=em", "--format=md"]
    flags += ["--rename=apex=Ours", "--rename=apex:warmup=none=No warm-up (k=0)"]
    shown = command("compare", installed_board(), *flags).out
    assert "| Ours |  | 1,500 synthetic rows |" in shown and "|  | No warm-up (k=0) |  |" in shown
    assert '"No warm-up (k=0)" is Ours warmup=none.' in shown
    for name in ("apex:warmup=none", "No warm-up (k=0)"):
        shown = command("compare", installed_board(), *flags, "--against", name).out
        assert "Difference from No warm-up (k=0): combined, cold start" in shown


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--methods=apex,emra", "Unknown method 'emra'. Did you mean emar?"),
        ("--methods=apex:warmup=nome", "Did you mean apex warmup=none?"),
        ("--methods=,", "--methods takes names"),
        ("--rename=apex", "--rename takes ROW=NAME"),
        ("--rename=apex:warmup=none", "--rename takes ROW=NAME"),
        ("--rename=apex=", "is empty"),
        ("--rename=apx=Ours", "Unknown row to rename 'apx'"),
        ("--rename=apex:warmup=none=EMAR", "Two rows of one table would be called 'EMAR'"),
        ("--all-figures", "needs --figures"),
    ],
)
def test_a_name_that_does_not_work_is_refused(command, flag, message):
    refused = command("compare", installed_board(), flag)
    assert refused.status == 2 and message in " ".join(refused.err.split())


def test_one_string_is_not_taken_for_a_list_of_methods():
    with pytest.raises(UserError, match="takes a list"):
        compare([installed_board()], methods="sft,emar")


def test_a_new_name_stays_text(hostile):
    view = View(compare([installed_board()], methods=["sft"], rename={"sft": hostile}))
    assert r"\input" not in render(view, "latex") and "\x1b" not in render(view, "table")
    assert r"\<img" in render(view, "md") and ",'=1+1" in render(view, "csv")


def test_the_verdict_names_extra_data_and_warns_only_of_baselines_that_are_weak(copy, amend):
    copy("apex", options={"warmup": "templates"}, overrides={}, counts={"synthetic_rows": 1200})
    board = copy("sft", metrics={"em_paper": {"acc_a": 29.9}, "ex_paper": {"acc_a": 36.0}})
    (group,) = compare([board]).groups
    verdict = lead(group, "em").verdict  # The paper's SFT has 39.9 by EM, and 36.4 by EX.
    assert verdict.startswith("APEX [1,200 synthetic rows] has the best")
    assert "by EM, SFT is 10.0 points weaker here than in the APEX paper" in verdict
    assert "another backbone" in verdict and "weaker" not in lead(group, "ex").verdict


def test_a_second_score_has_its_reason_in_its_heading():
    comparison = compare([installed_board()], methods=["sft"])
    for published, columns in ((False, [OURS, PAPER, GAP]), (True, [PAPER, GAP])):
        view = View(comparison, published=published, score="em")
        table = ranking_table(comparison.groups[:1], view, with_gaps=True)
        assert table.columns[4:] == columns and "cannot parse the gold" in " ".join(table.notes)
    assert "scoring" in OURS and "backbone" in GAP


def test_a_run_with_the_papers_backbone_and_recipe_is_not_said_to_differ(copy):
    board = copy("sft", model="google/t5-base-lm-adapt", recipe="paper")
    shown = render(View(compare([board]), published=True, score="em"), "md")
    assert "| Paper | Gap |" in shown and "less that in the APEX paper. " in shown
