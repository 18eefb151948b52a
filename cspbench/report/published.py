"""Figures quoted from Tables 1 and 5 of the APEX paper, "Discarding the Crutches"."""

import csv
from dataclasses import dataclass
from importlib.resources import files

from cspbench.report.labels import METRICS

CREDIT = (
    'Quoted rows are from Tables 1 and 5 of the APEX paper, "Discarding the Crutches". They have '
    "another backbone (an lm-adapt T5, or the LLM named) and a far longer recipe, and use all rows."
)


@dataclass(frozen=True)
class Quoted:
    stream: str
    order_name: str
    backbone: str
    method: str
    variant: str
    metrics: dict[str, dict[str, float | None]]
    """By `em_paper` and `ex_paper`, then by metric."""
    acc_w_note: str


def quoted_beside(stream: str, model: str) -> list[Quoted]:
    """The rows of the T5 nearest in size to ours, and those of methods that it has no row for."""
    with files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
        rows = [_quoted(row) for row in csv.DictReader(file) if row["stream"] == stream]
    size = "t5-large" if "large" in model else "t5-base"
    at_size = {row.method for row in rows if row.backbone == size}
    return [row for row in rows if row.backbone == size or row.method not in at_size]


def _quoted(row: dict[str, str]) -> Quoted:
    metrics = {
        f"{score}_paper": {
            metric: float(text) if (text := row[f"{metric}_{score}"]) else None
            for metric in METRICS
        }
        for score in ("em", "ex")
    }
    stream, order, backbone, method, variant, *_, note = row.values()
    return Quoted(stream, order, backbone, method, variant, metrics, note)
