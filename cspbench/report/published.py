"""Figures quoted from the papers that used our streams."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from cspbench.plugins import installed
from cspbench.records.result import Setup
from cspbench.report.labels import METRICS, listed
from cspbench.report.metadata import is_checked, is_subsample

POOLED = "pooled"
"""The `order_name` of a figure that is a mean over task orders."""


@dataclass(frozen=True, kw_only=True)
class Paper:
    name: str
    file: str
    language: str
    streams: tuple[str, ...]
    orders: tuple[str, ...]
    """The names of the task orders that it ran."""
    input: str | None = None
    """The `--input` that gives a model what it read there, if the language has several."""
    scores: Mapping[str, str]
    """For each score that it reports, ours that is computed the same way."""
    scoring: str = ""
    """How its way of scoring differs from ours."""
    checkpoint: str | None = None
    """What the name of its backbone has besides the size of T5, where that is known."""
    recipe: str | None = None
    """Our recipe that trains as it did, if there is one."""
    other_recipe: str
    """How its training differs from that of our other recipes."""
    credit: str

    def had_other_backbone(self, setup: Setup) -> bool:
        return self.checkpoint is not None and self.checkpoint not in setup.model

    def with_differences(self, setup: Setup) -> str:
        """Return its name, and what its runs had that this run did not."""
        found = (
            [f"another backbone (T5 {self.checkpoint})"] if self.had_other_backbone(setup) else []
        )
        found += [self.other_recipe] if setup.recipe != self.recipe else []
        return f"{self.name}, which had {listed(found)}" if found else self.name


APEX = Paper(
    name="the APEX paper",
    file="published.csv",
    language="sql",
    streams=("combined", "spider"),
    orders=("cold", "warm"),
    input="published",
    scores={"em": "em_paper", "ex": "ex_paper"},
    scoring=(
        "It counts a row as wrong if its code cannot parse the gold query, and its EX is "
        "Spider's original, stricter check."
    ),
    checkpoint="lm-adapt",
    recipe="paper",
    other_recipe="a far longer recipe",
    credit=(
        'Quoted rows are from Tables 1 and 5 of the APEX paper, "Discarding the Crutches". They '
        "have another backbone (an lm-adapt T5, or the LLM named) and a far longer recipe, and use "
        "all rows."
    ),
)
CPT4DST = Paper(
    name="the CPT4DST paper",
    file="published_cpt4dst.csv",
    language="dst",
    streams=("sgd15",),
    orders=("order1", "order2", "order3", "order4", "order5"),
    scores={"jga": "jga"},
    other_recipe="its own recipe, and perhaps another checkpoint of T5",
    credit=(
        'Quoted rows are from Table 1 of the CPT4DST paper, "Continual Prompt Tuning for Dialog '
        'State Tracking" (CPT). Each is a mean over five task orders, with a small T5 and the '
        "paper's own recipe, on all rows."
    ),
)
PAPERS = APEX, CPT4DST


@dataclass(frozen=True)
class Quoted:
    """One row of a paper's tables."""

    stream: str
    order_name: str
    backbone: str
    method: str
    """The name of our method that is the same, or else the paper's name for it."""
    variant: str
    metrics: dict[str, dict[str, float | None]]
    """By our name for the paper's score, such as `em_paper`, then by metric."""
    acc_w_note: str
    uses: str
    """What it had besides the stream's rows, and what our method of that name declares."""
    is_bound: bool

    @property
    def title(self) -> str:
        method = installed().methods.get(self.method)
        return (method and method.title) or self.method

    def metric(self, score: str, name: str) -> float | None:
        return self.metrics.get(score, {}).get(name)


def paper_of(setup: Setup) -> Paper | None:
    """Return the paper whose way of scoring applies to this run's language."""
    return next((paper for paper in PAPERS if paper.language == setup.language), None)


def paper_score(score: str, setup: Setup) -> str:
    """Return the score that is computed as the paper computes this one."""
    return paper.scores.get(score, score) if (paper := paper_of(setup)) else score


def matches_paper_setting(setup: Setup) -> bool:
    """Whether a run has one of a paper's streams and orders, all its rows and no extra help."""
    if not (paper := paper_of(setup)):
        return False
    is_cut = setup.epochs or setup.shots is not None or setup.partial_tasks
    is_whole = not is_subsample(setup) and not is_cut and setup.split == "test"
    is_published = setup.stream in paper.streams and setup.order_name in paper.orders
    return (
        is_whole and is_published and paper.input in (None, setup.input) and not is_checked(setup)
    )


def quoted_for(*setups: Setup) -> list[Quoted]:
    """Return the paper's rows for the stream that these runs share, in any of their task orders."""
    paper, first = paper_of(setups[0]), setups[0]
    rows = (
        quoted_beside(first.stream, first.model) if paper and first.stream in paper.streams else []
    )
    return [row for row in rows if row.order_name in {POOLED, *(x.order_name for x in setups)}]


@cache
def quoted_beside(stream: str, model: str) -> list[Quoted]:
    """Return the paper's rows for the T5 nearest in size, and for methods never run on that T5."""
    (paper,) = (paper for paper in PAPERS if stream in paper.streams)
    with files(__package__).joinpath(paper.file).open(encoding="utf-8") as file:
        rows = [_quoted(row, paper) for row in csv.DictReader(file) if row["stream"] == stream]
    size = "t5-large" if "large" in model else "t5-base"
    at_size = {row.method for row in rows if row.backbone == size}
    return [row for row in rows if row.backbone == size or row.method not in at_size]


def _quoted(row: dict[str, str], paper: Paper) -> Quoted:
    metrics = {
        ours: {x: float(text) if (text := row.get(f"{x}_{theirs}")) else None for x in METRICS}
        for theirs, ours in paper.scores.items()
    }
    stream, order, backbone, method, variant, *_ = row.values()
    note, is_bound = row.get("acc_w_note", ""), bool(row.get("bound"))
    return Quoted(stream, order, backbone, method, variant, metrics, note, row["uses"], is_bound)
