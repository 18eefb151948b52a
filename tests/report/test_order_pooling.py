"""A mean over task orders, on altered copies of real records and on toy runs."""

import csv
import io
import json
import shutil
from itertools import count
from statistics import fmean, stdev

import pytest

from cspbench.leaderboard import installed_board
from cspbench.records.result import FORMAT
from cspbench.report import View, compare, render
from cspbench.report.analysis.differences import lead
from cspbench.report.labels import METRICS

RECORD = "sft-combined-cold-standard-seed0-36551484c8"


@pytest.fixture
def add(tmp_path, amend):
    """Adds a record whose order is the tasks rotated by `turn`, and returns its folder."""
    numbers = count()

    def add(score, turn, **changes):
        folder = shutil.copytree(installed_board() / RECORD, tmp_path / f"{next(numbers)}")
        order = [(task + turn) % 7 for task in range(7)]
        defaults = {"order": order, "order_name": "custom", "metrics": {"em": {"acc_a": score}}}
        return amend(folder, **defaults | changes)

    return add


def pooled(folder, form="json", **choices):
    text = render(View(compare([folder], pool_orders=True), **choices), form)
    return json.loads(text) if form == "json" else " ".join(text.split())


def test_each_order_weighs_the_same_however_many_seeds_it_has(add, tmp_path):
    add(10.0, 1), add(20.0, 1, seed=1), add(30.0, 1, seed=2), add(40.0, 2), add(60.0, 3)
    (row,) = pooled(tmp_path)
    assert (row["metrics"]["em"]["acc_a"], row["std"]["em"]["acc_a"]) == (40, 20)
    assert (row["order"], row["order_name"], row["seeds"]) == (None, "pooled", [0, 1, 2])
    assert [order[0] for order in row["orders"]] == [1, 2, 3] and len(row["folders"]) == 5
    for form in ("table", "md", "latex"):
        shown = pooled(tmp_path, form, score="em")
        assert all(x in shown for x in ("mean of 3 orders", "40.0", "20.0", "1 to 3"))
        assert "over task orders" in shown and "Note" not in shown
    text = render(View(compare([tmp_path], pool_orders=True)), "csv")
    assert next(csv.DictReader(io.StringIO(text)))["orders"].startswith("1-2-3-4-5-6-0 2-3-")


def test_an_order_that_a_row_lacks_is_left_out_and_named(add, tmp_path):
    for turn in (1, 2, 3):
        add(10.0 * turn, turn)
    add(50.0, 1, method="mine"), add(70.0, 2, method="mine")
    rows = pooled(tmp_path)
    assert [row["metrics"]["em"]["acc_a"] for row in rows] == [60, 15]
    assert "Left out for lack of a run of mine: order 3,4,5,6,0,1,2." in rows[0]["caveats"]


def test_rows_that_share_no_order_give_no_table(add, tmp_path, command):
    add(10.0, 1), add(20.0, 2, method="mine")
    refused = command("compare", tmp_path, "--no-leaderboard", "--pool-orders")
    assert refused.status == 2 and "share no task order" in " ".join(refused.err.split())


def test_a_score_that_one_order_lacks_has_no_mean(add, tmp_path):
    add(10.0, 1), add(None, 2)
    assert pooled(tmp_path)[0]["metrics"]["em"]["acc_a"] is None


def test_orders_that_were_tuned_apart_are_one_row(add, tuning, tmp_path):
    for turn, rate in ((1, 0.01), (2, 0.02)):
        chosen = {"backbone.lr": rate}
        add(10.0 * turn, turn, options=chosen, overrides=chosen, tuning=tuning(chosen))
    (row,) = pooled(tmp_path)
    assert row["tuned"] and row["metrics"]["em"]["acc_a"] == 15


def test_options_that_were_tuned_in_one_order_are_one_row(add, tuning, tmp_path):
    chosen = {"backbone.lr": 0.01}
    add(10.0, 1, options=chosen, overrides=chosen, tuning=tuning(chosen))
    add(30.0, 2, options=chosen, overrides=chosen)
    assert [row["metrics"]["em"]["acc_a"] for row in pooled(tmp_path)] == [20]


def test_few_shot_runs_have_their_own_table(add, tmp_path):
    for turn in (1, 2):
        add(50.0, turn), add(20.0, turn, shots=5)
    rows = pooled(tmp_path)
    assert {row["shots"]: row["metrics"]["em"]["acc_a"] for row in rows} == {None: 50, 5: 20}
    assert len({row["group"] for row in rows}) == 2
    shown = pooled(tmp_path, "md")
    assert shown.count("5-shot") == shown.count("first has 5 training rows") == 1


def test_a_pooled_difference_is_the_mean_of_each_orders_difference():
    choices = {"methods": ["apex", "sft"], "variants": False}
    records = sorted(installed_board().glob("*-standard-*"))
    together, apart = (
        View(compare(records, pool_orders=x, **choices), against="sft", score="em")
        for x in (True, False)
    )
    ((group, (_, rows)),) = together.differences.items()
    each = [next(iter(x.rows.values()))["em"] for x in apart.differences.values()]
    for metric in METRICS:
        found = rows[group.rows[0]]["em"][metric]
        ours, theirs = (row.metric("em", metric).mean for row in group.rows)
        assert found.value == pytest.approx(ours - theirs)
        assert found.value == pytest.approx(fmean(x[metric].value for x in each))
        assert found.high - found.value > stdev(x[metric].value for x in each)
    assert "It is ahead in 2 of 2 orders." in lead(group, "em").verdict
    assert "which task orders" in render(together, "md")


def test_a_test_row_is_paired_with_itself_in_every_order(make, command):
    """These answers do not depend on the order, so more orders must not narrow the interval."""
    for order in ([0, 1, 2], [2, 0, 1]):
        make(order=order), make(answer="max", order=order)

    def interval(*flags):
        rows = json.loads(command("compare", "--against=fixed", "--format=json", *flags).out)
        return rows[1]["difference"]["em"]["acc_a"]

    assert interval("--pool-orders") == pytest.approx(interval())
    assert interval()["low"] < interval()["high"]
    assert command("compare", "--pool-orders", "--format=html", "--figures=plots").status == 0


def test_records_never_cost_a_users_runs_an_order(record, make, command):
    shutil.rmtree("runs")
    make(order=[1, 0, 2]), make(order=[2, 1, 0])
    (row,) = json.loads(command("compare", "--pool-orders", "--format=json").out)
    assert row["orders"] == [[1, 0, 2], [2, 1, 0]]
    assert "Records left out for lack of one of these orders: routed†." in row["caveats"]


def test_sgd15_has_a_gap_only_over_all_five_orders_of_whole_tasks(add, amend, tmp_path):
    def as_dialogues(folder, number):
        result = json.loads((path := folder / "result.json").read_text())
        for key in ("matrix", "untrained", "scored_rows", "metrics"):
            result[key] = {"jga": result[key]["em"], "em": result[key]["em"]}
        result |= {"stream": "sgd15", "language": "dst", "model": "t5-small", "slices": {}}
        path.write_text(json.dumps(result | {"format": FORMAT, "order_name": f"order{number}"}))
        (folder / "predictions.json.xz").unlink()  # So that it is read as a user's run.
        return folder

    folders = [as_dialogues(add(10.0 + n, n), n) for n in range(1, 5)]
    shown = pooled(tmp_path, "md", published=True)
    assert "Scores are JGA/EM" in shown and "| EMR | memory=50 t5-small | replay | 58.6 /" in shown
    assert "CPT4DST" in shown and "Gap" not in shown
    folders.append(as_dialogues(add(15.0, 5), 5))
    assert "| 14.3 | -1.3 |" in pooled(tmp_path, "md", published=True, score="jga")
    for folder in folders:
        amend(folder, partial_tasks={"flights_1": ["dialogues_037.json"]})
    shown = pooled(tmp_path, "md", published=True)
    assert "sgd15 (partial)" in shown and "flights_1 is partial" in shown and "Gap" not in shown
