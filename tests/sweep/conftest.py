from pathlib import Path

import pytest

PROBE = """
import os
import time
from pathlib import Path

from cspbench import Method


class Probe(Method):
    class Options(Method.Options):
        sizes: list[int] = []
        fail: bool = False

    def learn(self, task):
        with Path("learned").open("a") as log:
            print(task.position, os.environ.get("CUDA_VISIBLE_DEVICES"), file=log)
        if task.position == 0:
            self.backend.train(task.train)
        elif self.options.fail and not Path("mended").exists():
            raise ValueError("broken on purpose")
        while task.position == 1 and Path("hold").exists():
            time.sleep(0.1)
"""


@pytest.fixture
def sweep_flags(command, toy_flags):
    """Those of a toy sweep, in a folder that has the method probe.py."""
    Path("probe.py").write_text(PROBE)
    return ["--streams", *toy_flags[1:], "--epochs=1", "--limit=3"]
