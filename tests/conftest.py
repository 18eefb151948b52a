import os
from pathlib import Path

import pytest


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
