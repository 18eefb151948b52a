import json

import pytest

from cspbench import UserError
from cspbench.data import find_stream
from data.copies import as_folder, cspbench, lines, sqlite_bytes


def row(query="SELECT label FROM tool", database="shed"):
    return {"db_id": database, "question": "Which?", "query": query}


def task(name):
    return {f"{name}/{split}.jsonl": lines(row()) for split in ("train", "dev", "test")}


ONE_TASK = task("a") | {"database/shed/shed.sqlite": sqlite_bytes()}


def test_a_folder_is_a_stream(tmp_path, monkeypatch):
    files = task("task_10") | {
        "task_2/Train.csv": b"DB_ID,Question,SQL\r\nshed, Who? ,SELECT name FROM owner\r\n",
        "task_2/validation.json": json.dumps([row()]).encode(),
        "task_2/test.jsonl": lines(row()),
        "task_2/unlabeled.csv": b"db_id,question\nshed,How many?",
        "task_2/._test.jsonl": b"\xff",
        "dbs/shed.db": sqlite_bytes(),
        "dbs/test.db": sqlite_bytes(),
        "README.md": b"",
    }
    monkeypatch.chdir(as_folder(tmp_path / "my [stream]", files))
    stream = find_stream(".")
    first, second = stream.load()
    assert (stream.name, first.name, second.name) == ("my [stream]", "task_2", "task_10")
    assert first.train[0].input == "owner: id, name; tool: id, label, owner_id | Who?"
    assert first.train[0].sql == "SELECT name FROM owner"
    assert first.train[0].database.foreign_keys
    assert [question.text for question in first.unlabelled] == ["How many?"]
    assert (first.dev[0].id, second.test[0].id) == ("task_2/dev/0", "task_10/test/0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a/dev.jsonl": lines(row(), row(database="shad"))}, r"dev.jsonl:2: .* mean shed\?"),
        ({"a/dev.jsonl": lines(row(database="../shed"))}, "dev.jsonl:1: there is no"),
        ({"a/dev.jsonl": lines(row(" "))}, "dev.jsonl:1: 'query' is empty"),
        ({"a/dev.jsonl": b"\n"}, "dev.jsonl has no rows"),
        ({"a/dev.jsonl": lines(row("'\ud83d'"))}, "dev.jsonl:1: 'query' holds half"),
        ({"a/dev.csv": b""}, "both hold dev rows"),
        ({"a/unlabelled_2.jsonl": b""}, "unlabelled_2.jsonl would not be read"),
        ({"b/train.xlsx": b""}, "b has no train rows"),
        ({"a/shed.db": sqlite_bytes("CREATE TABLE t (x)")}, "'shed' could be"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        find_stream(str(as_folder(tmp_path / "s", ONE_TASK | change))).load()


def test_what_is_not_a_stream(tmp_path):
    as_folder(tmp_path, {"rows.csv": b""})
    for name, message in [
        ("spidr", "Did you mean spider?"),
        ("", "Unknown stream"),
        (tmp_path / "none", "There is no folder"),
        (tmp_path / "rows.csv", "is a file"),
        (tmp_path, "has no tasks"),
    ]:
        with pytest.raises(UserError, match=message):
            find_stream(str(name)).load()


def test_audit_counts_and_lists(tmp_path, capsys):
    test = lines(
        row("select  LABEL from tool;"),
        row("SELECT nothing FROM tool"),
        row("SELECT id FROM tool WHERE id = 9"),
        row("SELECT label FROM tool", "bare"),
    )
    bare = sqlite_bytes("CREATE TABLE tool (label)")
    folder = as_folder(tmp_path / "s", ONE_TASK | {"a/test.jsonl": test, "bare.sqlite": bare})
    assert cspbench("data", "audit", folder, "--json") == 0
    found = json.loads(capsys.readouterr().out)["rows"]
    assert {key: [int(row_id[-1]) for row_id in ids] for key, ids in found.items() if ids} == {
        "test_rows": [0, 1, 2, 3],
        "database_in_training": [0, 1, 2],
        "question_in_training": [0, 1, 2],
        "sql_in_training": [0],
        "database_empty": [3],
        "gold_empty": [2, 3],
        "gold_fails": [1],
    }
    assert cspbench("data", "audit", folder) == 0
    assert "a/test/1  shed  SELECT nothing FROM tool" in capsys.readouterr().out
