import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from cspbench.catalog import read_database
from cspbench.scoring import Scorer

LIBRARY = """
CREATE TABLE author (id INTEGER PRIMARY KEY, name TEXT, born INTEGER, land TEXT);
CREATE TABLE book (
    id INTEGER PRIMARY KEY, title TEXT, price REAL, year INTEGER,
    writer INTEGER REFERENCES author (id), editor INTEGER REFERENCES author (id)
);
CREATE TABLE note (body TEXT);
INSERT INTO author VALUES
    (1, 'Ada', 1950, 'Peru'), (2, 'Bo', 1950, 'Chad'), (3, 'Cy', 1970, 'Peru'),
    (4, 'Di', NULL, 'Fiji'), (5, 'Ed', 1970, 'Chad');
INSERT INTO book VALUES
    (1, 'Salt', 0.1, 2001, 1, 2), (2, 'Iron', 0.2, 2001, 1, 3), (3, 'Moss', 0.3, 2005, 3, 1);
INSERT INTO note VALUES (CAST(x'6ee9' AS TEXT)), (CAST(x'6ee8' AS TEXT));
"""
RACES = """
CREATE TABLE data (
    Driver TEXT, Laps REAL, "Time/Retired" TEXT, "Prize_(£)" REAL, "Pos." TEXT, Report TEXT,
    "From" TEXT
);
INSERT INTO data VALUES
    ('émile roy', 9, 'engine', 1500, '1', 'report', 'lyon'),
    ('pat o''day', 10, '+1.5', 900, '2', 'none', 'cork'),
    ('kim lee', 100, 'engine', 20000, '3', 'report', 'seoul');
"""


def create(folder, name, script):
    path = folder / name / f"{name}.sqlite"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return read_database(path)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return create(tmp_path_factory.mktemp("databases"), "library", LIBRARY)


@pytest.fixture(scope="session")
def races(tmp_path_factory):
    made = create(tmp_path_factory.mktemp("tables"), "1-23-4", RACES)
    return replace(made, rules="wikisql")


@pytest.fixture(scope="module")
def scorer():
    with Scorer() as scorer:
        yield scorer
