import time
from pathlib import Path

import pytest

PROBE = """
import json
import os
import signal
import sys
import time
from pathlib import Path

from cspbench import Method

PRELOADED = "torch" in sys.modules


class Probe(Method):
    class Options(Method.Options):
        sizes: list[int] = []
        fail: bool = False
        die: bool = False
        deaf: bool = False

    def learn(self, task):
        with Path("learned").open("a") as log:
            print(task.position, os.environ.get("CUDA_VISIBLE_DEVICES"), file=log)
        shared = os.environ.get("CSPBENCH_SHARED_DEVICE")
        seen = {"pid": os.getpid(), "server": os.getppid()}
        seen |= {"preloaded": PRELOADED, "shared": shared}
        if self.options.deaf:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with Path("processes").open("a") as log:
            print(json.dumps(seen), file=log)
        if self.options.die:
            os.kill(os.getpid(), signal.SIGKILL)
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


@pytest.fixture
def wait_for():
    def wait(condition):
        deadline = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.2)

    return wait
