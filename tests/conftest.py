import os
from pathlib import Path

import pytest

from cspbench.protocol import run
from cspbench.testing import after_each_task, toy_config

# Tiny models are faster on one thread, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test reads or writes the user's own data and caches."""
    monkeypatch.setenv("CSPBENCH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def reference():
    """The folder with the real archives in data/ and the official verdicts in scoring/."""
    if not os.environ.get("CSPBENCH_TEST_DATA"):
        pytest.skip("CSPBENCH_TEST_DATA is not set")
    return Path(os.environ["CSPBENCH_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("shared-home")


@pytest.fixture
def toy(shared_home, tmp_path, monkeypatch):
    """Makes the config of a toy run. These share a cache, so the first task is trained once."""
    monkeypatch.setenv("CSPBENCH_HOME", str(shared_home))
    return lambda method, **changes: toy_config(method, **{"out": tmp_path / "runs"} | changes)


@pytest.fixture
def toy_result(toy):
    return lambda method, **changes: run(toy(method, **changes)).result


@pytest.fixture
def toy_steps(toy):
    """Iterates over a method after each task."""
    return lambda method, **changes: after_each_task(toy(method, **changes))
