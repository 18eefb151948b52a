"""The tables of a view as text, which every format then lays out in its own way."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from cspbench.plugins import installed
from cspbench.report import labels
from cspbench.report.caveats import caveats
from cspbench.report.comparison import Group
from cspbench.report.differences import COVERS, Differences
from cspbench.report.footnotes import Footnotes
from cspbench.report.labels import METRICS, number, printable
from cspbench.report.pooling import SECTIONS, Pooled, Row, is_timed
from cspbench.report.published import CREDIT, Quoted, quoted_beside
from cspbench.report.view import EXTRA_COLUMNS, View

LABELS = ("Method", "Variant", "Uses")
QUOTED = "Quoted"
UNTIMED = "Runs that shared their device have no time."


class Figure(NamedTuple):
    value: float | None
    text: str
    spread: str = ""
    """A standard deviation or an interval."""


Cell = tuple[Figure, ...]
"""One figure, or one for EM and one for EX. It is empty where there is no run."""


class Line(NamedTuple):
    labels: tuple[str, str, str]
    cells: dict[str, list[Cell]]
    """By order."""


@dataclass
class Sheet:
    title: str
    orders: list[str]
    columns: list[str]
    """Those under each order."""
    sections: dict[str, list[Line]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def cells(self, line: Line) -> list[Cell]:
        missing: list[Cell] = [()] * len(self.columns)
        return [cell for order in self.orders for cell in line.cells.get(order, missing)]


def sheets(view: View) -> Iterator[Sheet]:
    groups = view.comparison.groups
    together: dict[object, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        setup = group.setup
        own_order = tuple(setup.order) if setup.order_name == "custom" else None
        together[group.table, own_order].append(index)
    for indices in together.values():
        indices.sort(key=lambda index: groups[index].setup.order_name != "warm")
        yield _ranking([groups[index] for index in indices], view)
        for index in indices:
            if (differences := view.differences[index]) and differences.rows:
                yield _difference_sheet(differences, view)


def _ranking(groups: Sequence[Group], view: View) -> Sheet:
    """One order's group, or the warm start's beside the cold start's, ranked by the fuller."""
    fullest_first = sorted(groups, key=lambda group: -len(group.rows))
    rows = [row for group in fullest_first for row in group.ranked(view.scores)]
    with_seeds = any(len(row.entries) > 1 for row in rows)
    columns = [*METRICS.values(), *map(EXTRA_COLUMNS.__getitem__, view.columns)]
    sheet = Sheet(
        printable(labels.conditions(groups[0].setup, with_order=len(groups) == 1)),
        [labels.order(group.setup) for group in groups],
        columns + ["Seeds"] * with_seeds,
        notes=list(_notes(fullest_first, view, with_seeds)),
    )
    variants: dict[str, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: SECTIONS.index(row.section)):
        variants[row.key].append(row)
    footnotes = Footnotes(rows, view.scores)
    for own in variants.values():
        line = Line(_labels(own, footnotes), {})
        sheet.sections.setdefault(own[0].section, []).append(line)
        for row in own:
            seeds: Cell = (Figure(len(row.entries), str(len(row.entries))),)
            line.cells[labels.order(row.setup)] = _cells(row, view) + [seeds] * with_seeds
    sheet.notes += _below(rows, footnotes)
    if view.published:
        _quote(sheet, quoted_beside(groups[0].setup.stream, groups[0].setup.model))
    return sheet


def _labels(rows: Sequence[Row], footnotes: Footnotes) -> tuple[str, str, str]:
    """Of a line that shows one variant's rows."""
    variant = (rows[0].variant + footnotes.mark(rows)).strip()
    return printable(rows[0].name), printable(variant), printable(rows[0].uses)


def _below(rows: Sequence[Row], footnotes: Footnotes) -> list[str]:
    legend = [f"{labels.RECORDED} From the leaderboard."] * any(row.mark for row in rows)
    return footnotes.common() + legend + footnotes.numbered()


def _cells(row: Row, view: View) -> list[Cell]:
    extras = {
        "novel": tuple(_figure(row.novel_sql(score)) for score in view.scores),
        "time": (_figure(row.seconds, unit=60),),
        "parameters": (_figure(row.stored_parameters, unit=1e6),),
    }
    metrics = [tuple(_figure(row.metric(score, x)) for score in view.scores) for x in METRICS]
    return metrics + [extras[column] for column in view.columns]


def _figure(pooled: Pooled, unit: float = 1) -> Figure:
    mean, std = (x and x / unit for x in pooled)
    return Figure(mean, number(mean), "" if std is None else f"±{number(std)}")


def _notes(groups: Sequence[Group], view: View, with_seeds: bool) -> Iterator[str]:
    rows = [row for group in groups for row in group.rows]
    seeds = "mean ± standard deviation over seeds" if with_seeds else "of one seed"
    yield f"Scores are {'/'.join(view.scores) if view.published else 'EM/EX'} in percent, {seeds}."
    yield from caveats(view.comparison, groups, rows, view.scores)
    if "time" in view.columns:
        results = [entry.result for row in rows for entry in row.entries]
        if devices := sorted({_device(x.environment) for x in results if is_timed(x)}):
            yield printable(f"Minutes are of learning and predicting, on {' or '.join(devices)}.")
        if not all(map(is_timed, results)):
            yield UNTIMED


def _device(environment: dict[str, object]) -> str:
    device, threads, kernels = map(environment.get, ("device", "threads", "kernels"))
    if device == "cpu":
        return f"{threads} CPU thread{'s' * (threads != 1)}"
    return f"{device} with {kernels} kernels" if kernels else str(device)


def _quote(sheet: Sheet, quoted: Sequence[Quoted]) -> None:
    lines: dict[tuple[str, str, str], Line] = {}
    footnotes: dict[str, None] = {}
    for row in (row for row in quoted if f"{row.order_name} start" in sheet.orders):
        method = installed().methods.get(row.method)
        uses = labels.uses(asdict(method.needs)) if method else ""
        names = row.method, f"{row.variant} {row.backbone}".strip(), uses
        cells: list[Cell] = [()] * len(sheet.columns)
        for index, metric in enumerate(METRICS):
            mark = "*" if metric == "acc_w" and row.acc_w_note else ""
            values = (metrics[metric] for metrics in row.metrics.values())
            cells[index] = tuple(Figure(x, number(x) + mark * (x is not None)) for x in values)
        lines.setdefault(names, Line(names, {})).cells[f"{row.order_name} start"] = cells
        footnotes |= {f"* {row.acc_w_note}": None} if row.acc_w_note else {}
    if lines:
        sheet.sections[QUOTED] = list(lines.values())
    sheet.notes += [CREDIT, *footnotes] if lines else ["The paper has no rows for this table."]


def _difference_sheet(differences: Differences, view: View) -> Sheet:
    baseline, order = differences.baseline, labels.order(differences.baseline.setup)
    title = f"Difference from {baseline.label}: {labels.conditions(baseline.setup)}"
    sheet = Sheet(printable(title), [order], list(METRICS.values()), notes=[COVERS])
    rows = [baseline, *(row for row, _ in differences.rows)]
    footnotes = Footnotes(rows, view.scores)
    sheet.title += footnotes.mark([baseline])
    for row, found in differences.rows:
        cells = [
            tuple(
                Figure(x.value, f"{x.value:+z.1f}", f"[{number(x.low)}, {number(x.high)}]")
                if (x := found[score][metric])
                else Figure(None, "-")
                for score in view.scores
            )
            for metric in METRICS
        ]
        section = sheet.sections.setdefault(row.section, [])
        section.append(Line(_labels([row], footnotes), {order: cells}))
    sheet.notes += _below(rows, footnotes)
    return sheet
