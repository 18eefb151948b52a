"""The page's tables and its ledger, made from altered copies of one full-size record."""

import json
import re
import shutil
from itertools import count
from pathlib import Path

import pytest

from cspbench.identity.source_code import code_digest
from cspbench.leaderboard import installed_board
from cspbench.leaderboard.page import page
from cspbench.options import flatten, resolve
from cspbench.plugins import installed
from cspbench.report.published import quoted_beside

RECORD = "sft-combined-cold-standard-seed0-36551484c8"
FRONT, OTHERS, ABLATIONS = "Methods", "Other streams", "Ablations"
LEDGER, NOT_RUN = "Ours against", "Not yet run"


@pytest.fixture
def add(tmp_path, amend):
    """Each record is later than the one before, and at today's defaults unless changed."""
    numbers = count()

    def add(score=25.0, **changes):
        number = next(numbers)
        folder = shutil.copytree(installed_board() / RECORD, tmp_path / f"record-{number}")
        metrics = {name: {"acc_a": score} for name in ("em", "em_paper")}
        amend(folder, metrics=metrics, environment={"added": str(number)})
        method = installed().methods.get(changes.get("method", "sft"), installed().method("emar"))
        options = flatten(resolve(method, "standard", changes.get("overrides", {})))
        result = json.loads((path := folder / "result.json").read_text())
        result |= {"options": options, "method_code": code_digest(method)}
        path.write_text(json.dumps(result))
        amend(folder, **changes)

    return add


def table(text, heading):
    """The cells of the first table under a heading, by line."""
    first = re.search(rf"# {heading}.*?\n(\|.*?\|)\n(?!\|)", text, re.S)[1]
    return [[x.strip() for x in line.split("|")[1:-1]] for line in first.splitlines()[2:]]


def test_the_front_has_each_method_once_and_the_rest_is_below(add, tmp_path):
    add(25.0), add(27.0, seed=1, method_code="later"), add(46.0, method="emar")
    add(32.0, overrides={"backbone.lr": 0.0123}, notes=["Tried on test rows."])
    add(44.0, order=list(range(7)), order_name="warm")
    add(99.0, limit=24)
    text = page(tmp_path)
    assert [x[:2] for x in table(text, FRONT)] == [["EMAR", "46.0"], ["SFT (note 1)", "26.0 ±1.4"]]
    assert [x[:2] for x in table(text, OTHERS)] == [["SFT", "44.0"]]
    assert [x[0] for x in table(text, ABLATIONS)] == [
        "**SFT** (note 1)",
        "SFT backbone.lr=0.0123 (note 2)",
    ]
    assert "may since have changed. (cold start, seed 1)" in text
    assert "Note 2: Tried on test rows." in text and "Minutes" not in text


def test_a_former_default_has_the_front_only_until_a_record_has_todays(add, tmp_path):
    def figures(heading):
        return [x[4 if heading == LEDGER else 1] for x in table(page(tmp_path), heading)]

    add(40.0, options={"backbone.lr": 0.0123})
    assert table(page(tmp_path), FRONT)[0][:2] == ["SFT", "40.0"]
    assert "SFT has backbone.lr=0.0123." in page(tmp_path)
    assert "Made when backbone.lr was 0.0123 by default" in page(tmp_path)
    add(30.0, seed=1), add(40.0, seed=2, options={"backbone.lr": 0.0123})
    assert figures(FRONT) == figures(LEDGER) == ["30.0"]
    assert figures(ABLATIONS) == ["30.0", "40.0 ±0.0"]


def test_the_latest_record_of_a_method_that_is_not_installed_has_the_front(add, tmp_path):
    add(40.0, method="mine", options={"k": 1}), add(30.0, method="mine", options={"k": 2})
    assert [x[:2] for x in table(page(tmp_path), FRONT)] == [["mine", "30.0"]]
    assert "mine has k=2." in page(tmp_path)


def test_what_is_true_of_every_record_is_said_once(add, tmp_path):
    add(method_code="old"), add(method="emar", method_code="old")
    add(method_code="old", order=list(range(7)), order_name="warm")
    text = page(tmp_path)
    assert text.count("Made by an earlier release") == 1 and "(note" not in text


def test_the_ledger_has_matches_misses_and_what_is_not_run(add, tmp_path):
    add(36.9), add(30.8, overrides={"pet": "lora"}), add(10.0, method="mine")
    add(39.9, overrides={"backbone.lr": 0.0123})
    add(39.9, model="google-t5/t5-small"), add(39.9, limit=24)
    text = page(tmp_path)
    assert table(text, LEDGER) == [
        ["SFT", "combined, cold", "no", "matches", "36.9", "39.9", "-3.0"],
        ["SFT pet=lora", "combined, cold", "no", "**misses**", "30.8", "27.7", "+3.1"],
        ["mine (note 1)", "combined, cold", "no", "not in the paper", "10.0", "-", "-"],
    ]
    assert ["SFT", "", "51.0", "49.6", "51.9"] in table(text, NOT_RUN)
    assert ["AdapterFusion pet=adapter", "22.0", "35.0", "25.7", "41.1"] in table(text, NOT_RUN)


def test_a_miss_is_split_into_learning_and_forgetting(add, tmp_path):
    # The paper has 39.9 and a BWT of -25.9, over seven tasks.
    add(metrics={"em_paper": {"acc_a": 29.9, "bwt": -32.9}})
    (line,) = table(page(tmp_path), "Gaps")
    assert line[:5] == [
        "SFT",
        "combined, cold",
        "-10.0",
        "-4.0",
        "-6.0",
    ]


def test_a_tuned_run_is_its_methods_row_even_where_it_scores_less(add, tuning, tmp_path):
    add(40.0), add(46.0, method="emar")
    add(38.0, overrides={"backbone.lr": 0.0123}, tuning=tuning({"backbone.lr": 0.0123}))
    text = page(tmp_path)
    assert [(x[0], x[1], x[-1]) for x in table(text, FRONT)] == [
        ("EMAR", "46.0", "no"),
        ("SFT (note 1)", "38.0", "yes"),
    ]
    assert "Note 1: Tuned on dev rows: backbone.lr=0.0123 was the best of 2 trials." in text
    assert table(text, LEDGER)[1][2:5] == ["yes", "matches", "38.0"]
    assert [x[:2] for x in table(text, ABLATIONS)][1] == ["SFT", "40.0"]


def test_help_that_any_method_could_have_is_never_on_the_front_or_in_the_ledger(add, tmp_path):
    add(25.0), add(60.0, method="emar", overrides={"decoding.check": True})
    add(70.0, method="emar", input="values")
    text = page(tmp_path)
    assert [x[0] for x in table(text, FRONT)] == [x[0] for x in table(text, LEDGER)] == ["SFT"]
    assert "published input, checked decoding" in text and "values input" in text


def test_a_method_without_the_unlabelled_rows_that_it_needs_says_so(add, tmp_path):
    add(method="sfnet", needs={"unlabelled": True})
    for heading in (FRONT, LEDGER, "Gaps"):
        assert "(no unlabelled rows)" in table(page(tmp_path), heading)[0][0]


def test_the_papers_figure_stands_beside_our_run_of_the_same(add, command, tmp_path):
    add(36.9), add(50.0, overrides={"backbone.lr": 0.0123})
    shown = command(
        "compare", tmp_path, "--no-leaderboard", "--published", "--score=em", "--format=md"
    )
    own, variant, *_ = table(shown.out, "combined")
    assert (own[3], own[-2:], variant[-2:]) == ("36.9", ["39.9", "-3.0"], ["", ""])


def test_a_records_words_stay_text(add, tmp_path, hostile):
    add(method=hostile, notes=[hostile])
    assert not re.search(r"(?<!\\)<|\x1b", page(tmp_path))


def test_the_readme_quotes_the_page():
    text = page(installed_board())
    on_the_page = {
        (name.strip("*").split()[0], "synthetic rows" in name, em, ex, bwt, seeds)
        for name, em, ex, _, bwt, _, _, seeds, _ in table(text, FRONT) + table(text, ABLATIONS)
    }
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    rows = table(readme, "Results")
    quoted = {(name.split()[0], "synthetic rows" in has, *rest) for name, has, *rest in rows}
    assert len(quoted) > 5 and quoted <= on_the_page, "Update the README's results."


def test_the_readme_quotes_every_method_of_the_small_recipe():
    rows = table(page(installed_board()), "Methods on a CPU")
    on_the_page = [
        (name.split()[0], em, ex, bwt, tuned) for name, em, ex, _, bwt, *_, tuned in rows
    ]
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    quoted = [(name.split()[0], *rest) for name, _, *rest in table(readme, "Results on a CPU")]
    assert quoted == [row for row in on_the_page if row[1]], "Update the README's results."


def test_the_small_recipe_has_its_own_table_and_says_how_it_orders_the_methods(add, tmp_path):
    for method, full, small in ("sft", 20.0, 15.0), ("emar", 40.0, 10.0), ("oracle", 60.0, 50.0):
        add(full, method=method)
        add(small, method=method, recipe="small", model="google-t5/t5-small")
    add(30.0, method="emr", recipe="small", model="google-t5/t5-small")
    text = page(tmp_path)
    assert [x[1] for x in table(text, "Methods on a CPU")] == ["50.0", "30.0", "15.0", "10.0"]
    assert "3 of these methods also have a record with google-t5/t5-base" in text
    assert "put 2 of their 3 pairs in the same order" in text
    assert len(table(text, LEDGER)) == 3 and OTHERS not in text


def test_a_gap_is_split_between_spider_and_wikisql(add, tmp_path):
    paper = next(x for x in quoted_beside("combined", "t5-base") if is_cold_sft(x))
    # 10 points are lost on each of Spider's four tasks, which have 1,201 of the 1,626 rows.
    acc_a = paper.metric("em_paper", "acc_a") - 10 * 4 / 7
    acc_w = paper.metric("em_paper", "acc_w") - 10 * 1201 / 1626
    add(metrics={"em_paper": {"acc_a": acc_a, "acc_w": acc_w}})
    ((*_, spider, wikisql),) = table(page(tmp_path), "Gaps that remain")
    assert (float(spider), float(wikisql)) == pytest.approx((-10, 0), abs=0.3)


def is_cold_sft(quoted):
    return (quoted.method, quoted.order_name, quoted.variant) == ("sft", "cold", "")
