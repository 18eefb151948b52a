"""A run's identity follows the code that really runs."""

import importlib
import sys

import pytest

from cspbench.plugins import find_method
from cspbench.source_code import code_digest

IDEA = """
from cspbench import Method

WORDS = {"SELECT"}

def finish(sql, end=";"):
    return sql + end

class Idea(Method):
    TABLE = "items"

    @staticmethod
    def column():
        return "age"

    def learn(self, task):
        pass

    def predict(self, questions):
        return [finish(f"{min(WORDS)} {self.column()} FROM {self.TABLE}") for _ in questions]
"""


@pytest.fixture(autouse=True)
def forget_modules(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in ("edited_idea", "idea_helper"):
        sys.modules.pop(name, None)


def in_notebook(code):
    cell = {"__name__": "a_notebook"}
    exec(code, cell)
    return code_digest(cell["Idea"])


@pytest.mark.parametrize("part", ['"SELECT"', '";"', "sql + end", '"items"', '"age"', "min(WORDS)"])
def test_any_edit_in_a_notebook_counts(part):
    assert in_notebook(IDEA) == in_notebook(IDEA) != in_notebook(IDEA.replace(part, "'other'"))


def test_a_class_keeps_the_identity_of_the_text_it_was_imported_from(tmp_path):
    sys.path.append(str(tmp_path))
    (tmp_path / "edited_idea.py").write_text(IDEA)
    module = importlib.import_module("edited_idea")
    old, before = module.Idea, code_digest(module.Idea)
    (tmp_path / "edited_idea.py").write_text(IDEA.replace("age", "size"))
    assert code_digest(old) == before
    assert code_digest(importlib.reload(module).Idea) != before


def test_a_file_may_import_one_beside_it_and_that_counts(tmp_path):
    (tmp_path / "idea.py").write_text("import idea_helper" + IDEA)
    digests = set()
    for value in (1, 2):
        (tmp_path / "idea_helper.py").write_text(f"VALUE = {value}")
        sys.modules.pop("idea_helper", None)
        digests.add(code_digest(find_method(str(tmp_path / "idea.py"))))
    assert len(digests) == 2
