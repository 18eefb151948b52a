"""The rules that every method must keep, and the report on one method."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from tempfile import TemporaryDirectory

from cspbench.method import Method
from cspbench.plugins import find_method


class Rule(Enum):
    PREDICTIONS = "one prediction for each question"
    SEED = "the same result for the same seed"
    RESUME = "the same result after resuming"
    ORDER = "no dependence on the order of the questions"
    STATE = "nothing kept outside its declared state"
    REPLAY = "no examples kept without declaring replay"
    TEST_TIME = "no learning from test questions without declaring test_time"


@dataclass(frozen=True)
class Finding:
    rule: Rule
    kept: bool | None
    """None if another broken rule stood in the way of testing this one."""
    detail: str = ""


@dataclass(frozen=True)
class Report:
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return all(finding.kept for finding in self.findings)

    @property
    def broken(self) -> dict[Rule, str]:
        return {finding.rule: finding.detail for finding in self.findings if finding.kept is False}


def check(
    method: str | type[Method],
    *,
    options: Mapping[str, object] | None = None,
    new_process: bool = False,
) -> Report:
    """Test each rule on the toy stream.

    `new_process` repeats and resumes the run in a second Python, as the command does. That takes
    seconds longer, and also finds what depends on the process, such as the order of a set.
    """
    if isinstance(method, str):
        find_method(method)  # So that a typo does not wait for torch.
    from cspbench.testing.checking import Checker

    with TemporaryDirectory() as folder:
        return Checker(method, options or {}, Path(folder)).report(new_process=new_process)
