"""A repeated command never returns or resumes a run whose data files have changed."""

import shutil
import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from cspbench import Method, RunError
from cspbench.protocol import run
from cspbench.protocol.observer import Observer
from cspbench.protocol.plan import make_plan
from cspbench.protocol.reopening import Reopened
from cspbench.report import compare
from cspbench.sweep.grid import Planner
from cspbench.testing import toy_model

IDEA = """
import os, sqlite3, tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from safetensors.numpy import load_file
from cspbench import Method
from cspbench.errors import Diverged
HERE = Path(__file__).parent
{module}
class Idea(Method):
    class Options(Method.Options):
        file: str = ""
        files: list[Path] = []

    def __init__(self, *given):
        super().__init__(*given)
        {init}

    def learn(self, task):
        {learn}

    def predict(self, questions):
        {predict}
        return ["SELECT 1"] * len(questions)

    def predict_untrained(self, questions):
        return ["SELECT 1"] * len(questions)
"""


def write(name, text):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({"x": np.array([ord(text)])}, path)
    elif path.suffix == ".db":
        with closing(sqlite3.connect(path)) as database:
            database.execute(f"CREATE TABLE {text} (x)")
    else:
        path.write_text(text)


@pytest.fixture
def idea(toy, tmp_path, monkeypatch):
    """Writes lab/idea.py with these statements, and returns the config of a short run of it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def make(options=(), **statements):
        parts = dict.fromkeys(["module", "init", "learn", "predict"], "pass") | statements
        write("lab/idea.py", IDEA.format(**parts))
        return toy("lab/idea.py", order=[0, 1], limit=2, options=dict(options))

    yield make
    sys.modules.pop("idea_helper", None)


def planned(config):
    return make_plan(config).folder()


@pytest.mark.parametrize("place", ["module", "init", "learn", "predict"])
def test_an_edit_makes_a_run_beside_the_old_one(idea, place):
    write("lab/words.txt", "a")
    config = idea(**{place: "(HERE / 'words.txt').read_text()"})
    old = run(config)
    assert list(old.result.files_read) == ["<method>/words.txt"]
    write("lab/words.txt", "b")
    new = run(config)
    assert new.folder != old.folder and old.folder.result() == old.result
    write("lab/words.txt", "a")
    assert planned(config) == old.folder
    shutil.rmtree(old.folder.path)
    write("lab/words.txt", "b")
    assert planned(config) == new.folder


@pytest.mark.parametrize(
    ("statement", "options", "file"),
    [
        ("open('words.txt').close()", {}, "words.txt"),
        ("(HERE.parent / 'shared' / 'a.txt').read_text()", {}, "shared/a.txt"),
        ("ThreadPoolExecutor().submit(Path('a.txt').read_text).result()", {}, "a.txt"),
        ("sqlite3.connect('file:a%20b.db?mode=ro', uri=True).close()", {}, "a b.db"),
        ("load_file(self.options.file)", {"file": "a.safetensors"}, "a.safetensors"),
        ("load_file(HERE / self.options.file)", {"file": "a.safetensors"}, "lab/a.safetensors"),
        ("load_file(self.options.files[0] / 'a.safetensors')", {"files": ["x"]}, "x/a.safetensors"),
    ],
)
def test_each_way_to_read_a_file_counts(idea, statement, options, file):
    write(file, "a")
    old = run(config := idea(options, learn=statement)).folder
    assert planned(config) == old
    write(file, "b")
    assert planned(config) != old


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("catalog", "read_rows(path, ['query'])"),
        ("data", "read_examples(path, {'farm': farm}, 'extra')"),
    ],
)
def test_rows_that_the_harness_reads_for_a_method_count(idea, module, call):
    write("rows.jsonl", '{"db_id": "farm", "question": "How many?", "query": "SELECT 1"}')
    learn = f"path, farm = Path('rows.jsonl'), task.train[0].database; list({module}.{call})"
    config = idea(module=f"from cspbench import {module}", learn=learn)
    assert list(run(config).result.files_read) == ["rows.jsonl"]


def test_compare_pools_only_the_seeds_that_read_the_same_files(idea):
    config = idea(learn="open('words.txt').close()")
    for text, seed in ("a", 0), ("a", 1), ("b", 0), ("c", 2):
        write("words.txt", text)
        run(replace(config, seed=seed))
    (group,) = compare([config.out]).groups
    seeds = [[entry.stored.seed for entry in row.entries] for row in group.rows]
    assert sorted(seeds) == [[0], [0, 1], [2]]


def test_a_model_folder_that_the_code_names_counts(idea):
    config = idea(learn="self.backend.pretrained('teacher')")
    shutil.copytree(toy_model(), "teacher")
    old = run(config).folder
    assert planned(config) == old
    write("teacher/model.safetensors", "b")
    assert planned(config) != old


def test_what_a_helper_reads_on_import_counts(idea):
    write("words.txt", "a")
    write("lab/idea_helper.py", "WORDS = open('words.txt').read()")
    old = run(config := idea(module="import idea_helper")).folder
    assert list(old.result().files_read) == ["words.txt"] and planned(config) == old
    write("words.txt", "b")
    assert planned(config) != old


def test_a_new_file_counts_only_where_it_would_be_read(idea):
    write("lab/a.txt", "a")
    old = run(config := idea(learn="[x.read_text() for x in HERE.glob('*.txt')]")).folder
    write("lab/notes.md", "a")
    assert planned(config) == old
    write("lab/b.txt", "b")
    assert planned(config) != old


def test_a_copy_of_the_method_goes_by_the_files_beside_it(idea, toy):
    write("lab/words.txt", "a")
    old = run(idea(learn="(HERE / 'words.txt').read_text()")).folder
    shutil.copytree("lab", "copy")
    assert planned(copy := toy("copy/idea.py", order=[0, 1], limit=2)) == old
    write("copy/words.txt", "b")
    assert planned(copy) != old


def test_outputs_and_mere_words_do_not_count(idea):
    for name in "data/other.txt", "trace.txt":
        write(name, "a")
    config = idea(
        {"file": "data", "files": ["trace.txt", "."]},
        learn="open('trace.txt', 'a').write('data'); open('trace.txt').read(); open(os.__file__)",
        predict="with tempfile.TemporaryDirectory() as x: os.link('trace.txt', y := x + '/y'); "
        "open(y).close()",
    )
    assert run(config).result.files_read == {}


def test_a_librarys_search_for_plugins_does_not_count(idea):
    Path("other-1.0.dist-info").mkdir()
    write("other-1.0.dist-info/entry_points.txt", "")
    config = idea(learn="open('other-1.0.dist-info/entry_points.txt').close()")
    assert run(config).result.files_read == {}


def test_built_in_methods_read_no_files(toy_result):
    assert toy_result("apex", epochs=1, limit=3, order=[0]).files_read == {}


class EditAndStop(Observer):
    def task_finished(self, result):
        write("words.txt", "b")
        raise KeyboardInterrupt


def test_a_stopped_run_resumes_only_with_the_files_that_it_read(idea):
    write("words.txt", "a")
    first = planned(config := idea(learn="task.position or open('words.txt').close()"))
    with pytest.raises(KeyboardInterrupt):
        run(config, EditAndStop())
    (job,) = Planner().jobs([config])
    assert run(config).folder == job.folder != first and first.result().finished_tasks == 1
    write("words.txt", "a")
    resumed = run(config)
    assert resumed.folder == first and list(resumed.result.files_read) == ["words.txt"]


def test_a_run_whose_file_changed_under_it_is_never_returned(idea):
    class Edit(Observer):
        def task_started(self, position):
            write("words.txt", "ab"[position])

    mixed = run(config := idea(learn="open('words.txt').close()"), Edit()).folder
    for text in "ab":
        write("words.txt", text)
        assert planned(config) != mixed


def test_a_run_that_diverged_is_tried_again_with_another_file(idea):
    write("words.txt", "a")
    config = idea(learn="raise Diverged(open('words.txt').read())")
    with pytest.raises(RunError):
        run(config)
    assert Planner().jobs([config])[0].has_diverged
    write("words.txt", "b")
    assert not Planner().jobs([config])[0].has_diverged


def test_a_class_that_is_handed_over_counts_its_files_too(idea, toy):
    class Reads(Method):
        def learn(self, task):
            Path("words.txt").read_text()

    write("words.txt", "a")
    old = run(config := toy(Reads, order=[0], limit=2)).folder
    assert planned(config) == old
    write("words.txt", "b")
    assert planned(config) != old


def test_reopening_a_run_names_the_files_that_have_changed(idea):
    write("words.txt", "a")
    reopened = Reopened(run(idea(predict="open('words.txt').close()")).folder.path)
    reopened.method(None)
    write("words.txt", "b")
    reopened.method(None)
    assert reopened.notes == ["These files have changed since the run: words.txt."]
