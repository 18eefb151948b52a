import re
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing

import pytest

import cspbench_streams
from cspbench_streams import demo
from cspbench_streams.demo import DEMO

TASKS = ["filters", "aggregates", "ordering", "grouping"]
AGGREGATES = ["avg", "min", "max", "sum", "count"]
OPERATORS = ["=", "!=", ">", ">=", "<", "<="]


@pytest.fixture(params=TASKS)
def task(request):
    return next(task for task in DEMO.load() if task.name == request.param)


@pytest.fixture
def table(task):
    (only,) = task.train[0].database.tables
    return only


@pytest.fixture
def connection(task):
    with closing(sqlite3.connect(task.train[0].database.path)) as opened:
        yield opened


def labelled(task):
    return task.train + task.dev + task.test


def golds(task):
    return sorted({example.sql for example in labelled(task)})


def result(connection, sql):
    """The rows, whose order counts only if the query asks for one."""
    rows = connection.execute(sql).fetchall()
    return tuple(rows) if "ORDER BY" in sql else frozenset(Counter(rows).items())


def mutations(sql, columns):
    """Every query that is one slip away."""
    slips = [
        (rf"\b({'|'.join(columns)})\b", columns),
        (r"[=<>](?= \d)", OPERATORS),
        (r"=(?= ')", ["!="]),
        (r"\w+(?=\(\w)", AGGREGATES),
        (r"ASC|DESC", ["ASC", "DESC"]),
        (r"(?<=LIMIT )\d+", "123456"),
        (r" (WHERE|HAVING) \S+ . \S+", [""]),
        (r" GROUP BY \w+$| LIMIT \d+", [""]),
    ]
    for pattern, replacements in slips:
        for match in re.finditer(pattern, sql):
            for replacement in replacements:
                if replacement != match[0]:
                    yield sql[: match.start()] + replacement + sql[match.end() :]


def shape(sql, columns):
    sql = re.sub(r"'\w+'|\d+", "VALUE", sql)
    sql = re.sub(r"\w+\(\w+\)", "AGGREGATE", sql)
    sql = re.sub(r"ASC|DESC|[=<>]", "WAY", sql)
    return re.sub(rf"\b({'|'.join(columns)})\b", "COLUMN", sql)


def words(text):
    return set(re.findall(r"\w+", text.lower()))


def test_it_is_the_first_built_in_stream_and_needs_no_data():
    assert next(iter(cspbench_streams.cspbench_streams())) is DEMO
    assert (DEMO.name, DEMO.sources, DEMO.default_recipe) == ("demo", (), "quick")
    assert [task.name for task in DEMO.load()] == TASKS


def test_the_cold_start_begins_on_another_task():
    assert sorted(DEMO.cold_start) == [0, 1, 2, 3]
    assert DEMO.cold_start[0] != 0


def test_importing_writes_nothing_and_loads_no_heavy_library(home):
    code = "import sys, cspbench_streams.demo; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "numpy"} & set(modules)
    assert not home.exists()


def test_databases_are_built_once_and_rebuilt_to_the_same_bytes(home):
    paths = [task.train[0].database.path for task in DEMO.load()]
    assert {path for path in (home / "cache").rglob("*") if path.is_file()} == set(paths)
    contents = [path.read_bytes() for path in paths]
    written = [path.stat().st_mtime_ns for path in paths]
    DEMO.load()
    assert [path.stat().st_mtime_ns for path in paths] == written
    shutil.rmtree(home)
    DEMO.load()
    assert [path.read_bytes() for path in paths] == contents


def test_an_edited_script_gets_a_new_database(monkeypatch):
    before = DEMO.load()[0].train[0].database
    read = demo._read
    monkeypatch.setattr(demo, "_read", lambda name: read(name).replace("'rose'", "'reed'"))
    after = DEMO.load()[0].train[0].database
    assert after.id == before.id
    assert after.path.read_bytes() != before.path.read_bytes()


def test_no_question_id_or_database_is_repeated():
    tasks = DEMO.load()
    assert len({row.text.lower() for task in tasks for row in task.rows()}) == 4 * 92
    assert len({example.id for task in tasks for example in labelled(task)}) == 4 * 72
    assert len({row.database.id for task in tasks for row in task.rows()}) == 4


def test_sizes(task, table, connection):
    splits = task.train, task.dev, task.test, task.unlabelled
    assert [len(split) for split in splits] == [40, 12, 20, 20]
    assert len(table.columns) in (4, 5)
    assert 12 <= len(connection.execute(f"SELECT * FROM {table.name}").fetchall()) <= 20
    assert max(len(row.text.split()) for row in task.rows()) <= 12


def test_inputs_show_the_schema_and_unlabelled_rows_hold_no_answer(task):
    assert all(row.input == row.database.input_for(row.text) for row in task.rows())
    assert not any(hasattr(row, "sql") for row in task.unlabelled)


def test_dev_and_test_queries_are_new(task):
    held_out = [example.sql for example in task.dev + task.test]
    assert len(set(held_out)) == len(held_out)
    assert not set(held_out) & {example.sql for example in task.train}


def test_train_covers_every_query_shape(task, table):
    train, dev, test = (
        Counter(shape(example.sql, table.columns) for example in split)
        for split in (task.train, task.dev, task.test)
    )
    assert set(train) == set(dev) == set(test)
    assert len(train) <= 6
    assert min(train.values()) >= 4


def test_train_covers_every_word_that_is_not_copied(task):
    taught = words(" ".join(example.text for example in task.train))
    for example in task.dev + task.test:
        values = words(" ".join(re.findall(r"'\w+'|\d+", example.sql)))
        assert words(example.text) - values <= taught, example.text


def test_values_can_be_copied_from_the_question(task):
    for example in labelled(task):
        values = re.findall(r"'\w+'|\d+", example.sql.removesuffix(" LIMIT 1"))
        assert words(" ".join(values)) <= words(example.text), example.text


def test_every_gold_returns_something(task, connection):
    for sql in golds(task):
        rows = connection.execute(sql).fetchall()
        assert rows and all(all(row) for row in rows), sql


def test_different_golds_give_different_results(task, connection):
    assert len({result(connection, sql) for sql in golds(task)}) == len(golds(task))


def test_no_ordering_has_ties(task, table, connection):
    sort_keys = set(re.findall(r"ORDER BY (\w+)", " ".join(golds(task))))
    assert bool(sort_keys) == (task.name == "ordering")
    for column in sort_keys:
        values = connection.execute(f"SELECT {column} FROM {table.name}").fetchall()
        assert len(set(values)) == len(values), column


def test_any_single_slip_changes_the_result(task, table, connection):
    for sql in golds(task):
        expected = result(connection, sql)
        wrong_queries = list(mutations(sql, table.columns))
        assert len(wrong_queries) >= 6, sql
        for wrong in wrong_queries:
            assert result(connection, wrong) != expected, (sql, wrong)
