"""The demo stream: four small model-written tasks that ship with the package."""

import json
import sqlite3
from contextlib import closing
from importlib.resources import files
from pathlib import Path

from cspbench.catalog import read_database
from cspbench.files import digest, home, replacing
from cspbench.stream import Example, Question, Splits, Stream

__all__ = ["DEMO"]

_DATABASE_OF_TASK = {
    "filters": "plants",
    "aggregates": "boxes",
    "ordering": "hotels",
    "grouping": "sales",
}


def _read(filename: str) -> str:
    return files(__name__).joinpath(filename).read_text(encoding="utf-8")


def _database_file(database_id: str) -> Path:
    script = _read(f"{database_id}.sql")
    path = home() / "cache" / "demo" / digest(script) / f"{database_id}.sqlite"
    if not path.exists():
        # Built in memory, so a crash leaves no journal and a full disk is a plain OSError.
        with closing(sqlite3.connect(":memory:")) as connection, replacing(path) as draft:
            connection.executescript(script)
            draft.write_bytes(connection.serialize())
    return path


def _load_task(name: str, database_id: str) -> Splits:
    database = read_database(_database_file(database_id))
    labelled: dict[str, list[Example]] = {"train": [], "dev": [], "test": []}
    unlabelled: list[Question] = []
    for line in _read(f"{database_id}.jsonl").splitlines():
        row = json.loads(line)
        split, text = row["split"], row["question"]
        parser_input = database.input_for(text)
        if split == "unlabelled":
            unlabelled.append(Question(text=text, input=parser_input, database=database))
            continue
        labelled[split].append(
            Example(
                id=f"{name}/{split}/{len(labelled[split])}",
                text=text,
                input=parser_input,
                database=database,
                sql=row["query"],
            )
        )
    return Splits(
        name=name,
        train=tuple(labelled["train"]),
        dev=tuple(labelled["dev"]),
        test=tuple(labelled["test"]),
        unlabelled=tuple(unlabelled),
    )


def _load() -> list[Splits]:
    return [_load_task(name, database_id) for name, database_id in _DATABASE_OF_TASK.items()]


DEMO = Stream(
    name="demo",
    summary="Four small model-written tasks, one SQL skill each; needs no download",
    load=_load,
    cold_start=(2, 1, 0, 3),
    default_recipe="quick",
)
