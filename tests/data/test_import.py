import json
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest

from cspbench import UserError
from cspbench.catalog import imported_databases, imported_folder
from cspbench.data import find_stream
from cspbench.data.importing import import_paths
from cspbench_streams.sources import SPIDER
from data.copies import (
    as_folder,
    as_tar,
    as_zip,
    c3_files,
    cspbench,
    files_in,
    spider_files,
    wikisql_files,
)


@pytest.mark.parametrize("pack", [as_zip, as_tar, as_folder])
@pytest.mark.parametrize("order", [*permutations([c3_files, spider_files, wikisql_files])])
def test_any_packing_in_any_order_gives_a_stream_that_runs(tmp_path, pack, order):
    for number, files in enumerate(order):
        assert cspbench("data", "import", pack(tmp_path / f"nameless{number}", files())) == 0

    tasks = find_stream("combined").load()
    present, absent = tasks[1].test
    assert tasks[0].test[0].input == "as published | Which?"
    assert tasks[0].test[0].database.path.is_file()
    with closing(sqlite3.connect(present.database.path)) as connection:
        assert connection.execute(present.sql).fetchall() == [("petrel",)]
    assert absent.database.path is None
    assert absent.database.tables[0].columns == ("Ferry_name", "Length_(m)")
    assert set(imported_databases()) == {"shed", "lost", "1-1-1", "1-1-2"}


@pytest.mark.parametrize("top", ["", "spider/", "downloads/spider_data/"])
@pytest.mark.parametrize("pack", [as_zip, as_folder])
def test_only_what_is_needed_is_taken_from_the_full_spider(tmp_path, home, pack, top):
    extra = [
        f"{top}test_database/shed/shed.sqlite",
        f"{top}database/shed/notes (3:11 PM).csv",
        f"{top}database/shed/._shed.sqlite",
        f"__MACOSX/{top}train_spider.json",
    ]
    copy = pack(tmp_path / "copy", spider_files(top) | dict.fromkeys(extra, b"junk"))
    assert cspbench("data", "import", copy) == 0
    assert set(files_in(home / "data")) == {*spider_files("spider/"), "spider/source.json"}


def test_a_clone_of_c3_with_stray_spider_files_is_only_c3_and_is_left_alone(tmp_path):
    files = c3_files("") | {".git/HEAD": b"ref", "datasets/spider/train_spider.json": b"[]"}
    clone = as_folder(tmp_path / "C3", files)
    assert cspbench("data", "import", clone) == 0
    assert imported_folder("c3") and not imported_folder("spider")
    assert files_in(clone) == files


def test_a_folder_of_archives(tmp_path):
    folder = as_folder(tmp_path / "downloads", {"README.md": b"hello", "empty": b""})
    as_zip(folder / "a.zip", spider_files())
    as_tar(folder / "b.tar.bz2", wikisql_files())
    assert cspbench("data", "import", folder) == 0
    assert imported_folder("spider") and imported_folder("wikisql")


@pytest.mark.parametrize("pack", [as_zip, as_tar])
@pytest.mark.parametrize("escape", ["../../../../", "..\\..\\", "{tmp}/", "C:/"])
def test_a_member_that_points_outside_is_refused(tmp_path, capsys, pack, escape):
    files = spider_files() | {escape.format(tmp=tmp_path) + "tables.json": b"[]"}
    assert cspbench("data", "import", pack(tmp_path / "copy", files)) == 2
    assert "points outside" in capsys.readouterr().err
    assert set(files_in(tmp_path)) == {"copy"}


def test_links_in_an_archive_are_not_followed(tmp_path, home):
    (tmp_path / "private").write_text("private")
    with tarfile.open(tmp_path / "copy.tar", "w") as archive:
        archive.add(as_folder(tmp_path / "files", spider_files("")), "spider")
        link = tarfile.TarInfo("spider/train_others.json")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "private")
        archive.addfile(link)
    assert cspbench("data", "import", tmp_path / "copy.tar") == 0
    assert not (home / "data/spider/train_others.json").exists()


def test_a_table_id_cannot_escape_either(tmp_path, capsys):
    files = c3_files() | wikisql_files()
    files = {name: content.replace(b"1-1-1", b"../../x") for name, content in files.items()}
    assert cspbench("data", "import", as_zip(tmp_path / "both.zip", files)) == 2
    assert "cannot name a file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"holiday.txt": b"sun"}, "holds none of the data sets"),
        ({"train_spider.json": b"[]"}, "looks like the spider data, but lacks dev.json and 2 more"),
        (spider_files("") | {"tables.json": b"[\n{"}, "copy.zip/tables.json:2: not valid JSON"),
        (spider_files("") | {"database/shed/shed.sqlite": b"pointer"}, "is not a SQLite database"),
        ({"train.tables.jsonl": b'{"id": "1"}'}, "train.tables.jsonl:1: this is not a WikiSQL"),
    ],
)
def test_a_wrong_archive_is_explained(tmp_path, home, capsys, files, message):
    assert cspbench("data", "import", as_zip(tmp_path / "copy.zip", files)) == 2
    assert message in capsys.readouterr().err
    assert not files_in(home)


@pytest.mark.parametrize("pack", [as_zip, as_tar])
@pytest.mark.parametrize("damage", [lambda b: b[:200], lambda b: b[:99] + b"?" * 9 + b[108:]])
def test_a_damaged_archive_is_explained(tmp_path, home, capsys, pack, damage):
    archive = pack(tmp_path / "copy", spider_files())
    archive.write_bytes(damage(archive.read_bytes()))
    assert cspbench("data", "import", archive) == 2
    assert "ownload it again" in capsys.readouterr().err
    assert not files_in(home)


def test_an_interrupted_import_keeps_the_one_before(tmp_path, home, monkeypatch):
    archive = as_zip(tmp_path / "copy.zip", spider_files())
    import_paths([archive], [SPIDER], print)
    before = files_in(home)

    def interrupt(folder):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_paths([archive], [replace(SPIDER, prepare=interrupt)], print)
    assert files_in(home) == before

    rename = Path.rename
    monkeypatch.setattr(
        Path, "rename", lambda old, new: interrupt(old) if old.name == "draft" else rename(old, new)
    )
    with pytest.raises(KeyboardInterrupt):
        import_paths([archive], [SPIDER], print)
    assert files_in(home) == before


def test_after_a_killed_import_several_processes_import_at_once(tmp_path, home):
    spider = as_zip(tmp_path / "spider.zip", spider_files())
    die_halfway = f"""
import dataclasses, os, pathlib
from cspbench.data.importing import import_paths
from cspbench_streams.sources import SPIDER
source = dataclasses.replace(SPIDER, prepare=lambda folder: os._exit(9))
import_paths([pathlib.Path({str(spider)!r})], [source], print)
"""
    assert subprocess.run([sys.executable, "-c", die_halfway]).returncode == 9
    assert not imported_databases()

    command = [sys.executable, "-c", "from cspbench.cli import main; main()", "data", "import"]
    others = as_zip(tmp_path / "c3", c3_files()), as_tar(tmp_path / "wikisql", wikisql_files())
    processes = [subprocess.Popen([*command, other, spider]) for other in others]
    assert [process.wait() for process in processes] == [0, 0]
    assert imported_databases()["1-1-1"].path and imported_databases()["shed"].path
    assert not (home / "data/.scratch").exists()


def test_a_folder_of_the_users_own_is_not_replaced(tmp_path, home, capsys):
    as_folder(home, {"data/spider/thesis.tex": b"mine"})
    assert cspbench("data", "import", as_zip(tmp_path / "copy.zip", spider_files())) == 2
    assert "was not made by cspbench" in capsys.readouterr().err
    assert files_in(home) == {"data/spider/thesis.tex": b"mine"}


def test_data_in_a_later_format_is_refused(tmp_path, home):
    cspbench("data", "import", as_zip(tmp_path / "copy.zip", spider_files()))
    manifest = home / "data/spider/source.json"
    assert json.loads(manifest.read_text())["format"] == 1
    manifest.write_text('{"format": 2}')
    with pytest.raises(UserError, match="Upgrade cspbench"):
        imported_databases()
