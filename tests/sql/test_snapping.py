from dataclasses import replace

import pytest

from cspbench.sql.checking.snapping import snap_values
from cspbench.sql.language import Sql
from cspbench.values.stream import Question

JOINED = "FROM author AS T1 JOIN book AS T2 ON T1.id = T2.writer"


@pytest.mark.parametrize(
    ("written", "snapped"),
    [
        ("land = 'peru'", "land = 'Peru'"),
        ('land != "Perou"', "land != 'Peru'"),
        ("(LAND <> 'Peruvian' OR T2.title == 'slat')", "(LAND <> 'Peru' OR T2.title == 'Salt')"),
        ("T1.land NOT IN ('Fiji', 'Perou')", "T1.land NOT IN ('Fiji', 'Peru')"),
        (
            "EXISTS (SELECT 1 FROM note WHERE land = 'peru')",
            "EXISTS (SELECT 1 FROM note WHERE land = 'Peru')",
        ),
    ],
)
def test_a_miscopied_string_becomes_the_cell_that_the_question_mentions(library, written, snapped):
    before, after = (f"SELECT name {JOINED} WHERE {x}" for x in (written, snapped))
    assert snap_values(library, "Who from Peru wrote Salt?", before) == after


@pytest.mark.parametrize(
    ("question", "condition"),
    [
        ("Who is from Chan?", "land = 'Chan'"),
        ("Who is from Chan or Chad?", "land = 'Chan' OR land = 'Chad'"),
        ("Who is from Peru?", "land = 'Fiji'"),
        ("Who is from Nippon?", "land = 'Japan'"),
        ("Who is from Peru?", "name = 'peru'"),
        ("Who is from Peru?", "lower(land) = 'peru' OR land LIKE 'peru' OR land >= 'Per'"),
        ("Who is from Peru?", "land = 'Per' || 'u' OR name || land = 'APeru'"),
        ("Who is from Peru?", "land = 'peru' COLLATE NOCASE AND land = '"),
    ],
)
def test_a_string_that_may_be_meant_stays(library, question, condition):
    sql = f"SELECT name FROM author WHERE {condition}"
    assert snap_values(library, question, sql) == sql


def test_without_rows_nothing_is_snapped(library):
    sql = "SELECT name FROM author WHERE land = 'peru'"
    assert snap_values(replace(library, path=None), "Who is from Peru?", sql) == sql


def test_wikisql_ignores_case_and_a_cells_quote_stays_text(races):
    question, start = "How many laps did Pat O'Day drive?", "SELECT Laps FROM data WHERE Driver = "
    assert snap_values(races, question, right := start + "'Pat O''Day'") == right
    assert snap_values(races, question, start + "'pat day'") == start + "'pat o''day'"


def test_checked_decoding_repairs_names_and_then_snaps(library):
    question = Question(text="Who is from Peru?", input="", database=library)
    answer = Sql().choose_answer(question, ["SELECT names FROM author WHERE lands = 'Perou'"])
    assert answer == "SELECT name FROM author WHERE land = 'Peru'"
