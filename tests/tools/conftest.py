import re
import signal
import sys
from typing import NamedTuple

import pytest

from cspbench.cli import main
from cspbench.protocol import run
from cspbench.testing import TOY


class Printed(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process, which saves importing torch again."""

    def cli(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["cspbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Printed(stop.value.code, *capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield cli
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def brief_run(toy):
    """Trains too briefly to be right, on two tasks. Returns the run's folder."""
    brief = {"order": [2, 0], "limit": 6, "epochs": 1}
    return lambda method, **changes: run(toy(method, **brief | changes)).folder.path


@pytest.fixture
def farm(toy):
    """A database of the toy stream's task 0."""
    return TOY.load()[0].test[0].database.path


@pytest.fixture
def code_blocks():
    """The language, file name and code of each fenced block of a page."""
    fence = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
    return lambda page: fence.findall(page.read_text(encoding="utf-8"))
