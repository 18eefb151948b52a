"""Small made-up data in the layouts of the real archives, and a way to run the command."""

import io
import json
import sqlite3
import sys
import tarfile
import zipfile
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from cspbench.cli import main
from cspbench_streams.sources import C3

SHED = """
CREATE TABLE owner (id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE tool (id INTEGER, label VARCHAR(9), owner_id INT REFERENCES owner);
INSERT INTO owner VALUES (1, 'Ada');
INSERT INTO tool VALUES (1, 'saw', 1), (2, 'awl', 1);
"""


def cspbench(*arguments):
    """Run the command, and return its exit status."""
    with patch.object(sys, "argv", ["cspbench", *map(str, arguments)]):
        try:
            main()
        except SystemExit as exit:
            return exit.code


def sqlite_bytes(script=SHED):
    with TemporaryDirectory() as folder:
        with closing(sqlite3.connect(path := Path(folder, "file"))) as connection:
            connection.executescript(f"PRAGMA synchronous = OFF; {script}")
        return path.read_bytes()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def spider_files(top="spider_data/"):
    schema = {
        "db_id": "shed",
        "table_names_original": ["owner", "tool"],
        "column_names_original": [
            [-1, "*"],
            *([0, name] for name in ("id", "name")),
            *([1, name] for name in ("id", "label", "owner_id")),
        ],
        "column_types": ["text", "number", "text", "number", "text", "number"],
        "foreign_keys": [[5, 1]],
    }
    return {
        f"{top}tables.json": json.dumps([schema, schema | {"db_id": "lost"}]).encode(),
        f"{top}train_spider.json": b"[]",
        f"{top}dev.json": b"[]",
        f"{top}database/shed/shed.sqlite": sqlite_bytes(),
    }


def c3_files(top="C3-main/"):
    def row(database, query):
        example = {"db_id": database, "question": "Which?", "query": query}
        return {"text": "as published | Which?", "sql": query, "example": example}

    spider = lines(row("shed", "SELECT label FROM tool"))
    wikisql = lines(
        row("1-1-1", 'SELECT Ferry_name FROM 1-1-1 WHERE Length_(m) = "120"'),
        row("1-1-2", "SELECT Ferry_name FROM 1-1-2"),
    )
    files = {
        top + name: wikisql if "combine1_perm_1/task_1/" in name else spider for name in C3.required
    }
    schemas = [
        {
            "db_id": table_id,
            "table_names_original": [],
            "column_names_original": [[-1, "*"], [0, "Ferry name"], [0, "Length (m)"]],
            "column_types": ["text", "number"],
            "foreign_keys": [],
        }
        for table_id in ("1-1-1", "1-1-2")
    ]
    return files | {f"{top}datasets/wikisql/tables.json": json.dumps(schemas).encode()}


def wikisql_files(top="data/"):
    table = {"header": ["Ferry name", "Length (m)"], "rows": [["Petrel", "120"], ["Tern", 80]]}
    return {
        f"{top}train.tables.jsonl": lines(table | {"id": "9-9-9"}),
        f"{top}dev.tables.jsonl": lines(table | {"id": "1-1-1"}),
        f"{top}train.db": b"not needed",
    }


def as_folder(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def as_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def as_tar(path, files):
    with tarfile.open(path, "w:bz2") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}
