"""The plots of a comparison."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cspbench.files import replacing
from cspbench.report import labels
from cspbench.report.comparison import Group
from cspbench.report.pooling import Row, pooled
from cspbench.report.view import View

MARKERS = "osD^vP"
LONGEST_LABEL = 48


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure


def style() -> AbstractContextManager[None]:
    """Figures are made and saved inside this."""
    return matplotlib.rc_context(
        {
            "text.parse_math": False,  # A `$` in a name is text.
            "text.usetex": False,
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "figure.constrained_layout.use": True,
            "pdf.fonttype": 42,  # Publishers refuse the default Type 3.
            "svg.fonttype": "none",
            "svg.hashsalt": "cspbench",
        }
    )


def write_figures(view: View, folder: Path) -> list[Path]:
    paths, score = [], view.scores[0]
    with style():
        for number, group in enumerate(view.comparison.groups, 1):
            plots = [("", plot) for plot in of_group(group, score)]
            for rank, row in enumerate(group.rows, 1):
                plots += [(f"{rank}-{row.label[:60]}-", plot) for plot in of_row(row, score)]
            setup = group.setup
            for owner, plot in plots:
                name = f"{number}-{setup.stream[:30]}-{setup.order_name}-{owner}{plot.name}"
                for form in ("pdf", "png"):
                    paths.append(folder / (re.sub(r"[^\w-]+", "_", name, flags=re.A) + f".{form}"))
                    with replacing(paths[-1]) as draft:
                        plot.figure.savefig(draft, format=form, dpi=200)
    return paths


def of_group(group: Group, score: str) -> Iterator[Plot]:
    yield Plot("stream", "Accuracy on the tasks so far, after each.", _over_stream(group, score))
    yield Plot("cost", "Final accuracy against cost.", _against_cost(group, score))


def of_row(row: Row, score: str) -> Iterator[Plot]:
    yield Plot("matrix", f"The accuracy matrix ({score}).", _matrix(row, score))
    if any(x.routing for entry in row.entries for x in entry.steps[-1]):
        caption = "Which task's expert came first, in percent of each task's questions, at the end."
        yield Plot("routing", caption, _routing(row))
    if figure := _thresholds(row):
        caption = "How well a threshold on confidence tells learned tasks from the next one."
        yield Plot("gamma", caption, figure)


def _mean_matrix(row: Row, score: str) -> list[list[float | None]]:
    matrices = (entry.result.matrix[score] for entry in row.entries)
    return [
        [pooled(seeds).mean for seeds in zip(*steps, strict=True)]
        for steps in zip(*matrices, strict=True)
    ]


def _look(index: int, row: Row) -> dict[str, Any]:
    """Bounds are hollow and dashed."""
    look = {"color": f"C{index}", "marker": MARKERS[index % len(MARKERS)], "markersize": 5}
    return look | ({"linestyle": "--", "markerfacecolor": "white"} if row.setup.bound else {})


def _short(text: str) -> str:
    text = labels.printable(text)
    return text if len(text) <= LONGEST_LABEL else text[: LONGEST_LABEL - 1] + "…"


def _legend(figure: Figure, axes: Axes, rows: Sequence[Row]) -> None:
    names = [_short(row.label) for row in rows]
    figure.legend(axes.lines, names, loc="outside right center", frameon=False)


def _over_stream(group: Group, score: str) -> Figure:
    figure, order = Figure((7, 3.2)), group.setup.order
    axes = figure.add_subplot(xlabel="After task", ylabel=f"ACC_a so far ({score}, %)")
    for index, row in enumerate(group.rows):
        means = [pooled(x[: step + 1]).mean for step, x in enumerate(_mean_matrix(row, score))]
        axes.plot(np.array(means, float), **_look(index, row))
    _name_tasks(axes.xaxis, order)
    axes.set_ylim(bottom=0)
    axes.grid(axis="y", alpha=0.3)
    _legend(figure, axes, group.rows)
    return figure


def _against_cost(group: Group, score: str) -> Figure:
    figure = Figure((7, 3.2))
    time, size = figure.subplots(1, 2, sharey=True)
    for index, row in enumerate(group.rows):
        accuracy = np.array([row.metric(score, "acc_a").mean], float)
        look = _look(index, row) | {"linestyle": "", "markersize": 7, "clip_on": False}
        time.plot((row.seconds.mean or 0) / 60, accuracy, **look)
        size.plot((row.stored_parameters.mean or 0) / 1e6, accuracy, **look)
    time.set(xlabel="Minutes", ylabel=f"ACC_a ({score}, %)")
    size.set(xlabel="Stored parameters (millions)")
    for axes in (time, size):
        axes.set(xlim=(0, 1.1 * axes.get_xlim()[1]), ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
    _legend(figure, time, group.rows)
    return figure


def _matrix(row: Row, score: str) -> Figure:
    return _heat_map(row, _mean_matrix(row, score), "Blues", "On task", "After task")


def _routing(row: Row) -> Figure:
    counts = np.zeros((len(row.setup.order),) * 2)
    totals = np.zeros(len(counts))
    for x in (x for entry in row.entries for x in entry.steps[-1]):
        totals[x.task] += 1
        if x.routing and x.routing.tasks and (first := x.routing.tasks[0]) is not None:
            counts[x.task, first] += 1
    shares = 100 * counts / totals[:, None]
    return _heat_map(row, shares.tolist(), "Greens", "Expert of task", "Question of task")


def _heat_map(row: Row, values: list[list[float | None]], colours: str, x: str, y: str) -> Figure:
    figure, order = Figure((3.8, 3.3)), row.setup.order
    axes = figure.add_subplot(xlabel=x, ylabel=y, frame_on=False)
    axes.set_title(_short(row.label), fontsize=9)
    cells = np.array(values, float)
    figure.colorbar(axes.imshow(cells, cmap=colours, vmin=0, vmax=100), shrink=0.8)
    _name_tasks(axes.xaxis, order)
    _name_tasks(axes.yaxis, order)
    for (down, across), value in np.ndenumerate(cells if len(order) <= 12 else []):
        if not np.isnan(value):
            colour = "white" if value > 60 else "black"
            axes.text(across, down, f"{value:.0f}", ha="center", va="center", color=colour, size=7)
    return figure


def _name_tasks(axis: Any, order: Sequence[int]) -> None:
    every = 1 + len(order) // 15
    axis.set_ticks(range(len(order))[::every], map(str, order[::every]))


def _thresholds(row: Row) -> Figure | None:
    """Over every step of the run. None if the method reports no confidence."""
    confidences = [
        (x.task <= step, x.routing.confidence)
        for entry in row.entries
        for step, rows in enumerate(entry.steps)
        for x in rows
        if x.routing and x.routing.confidence is not None
    ]
    seen, unseen = (
        np.array([z for own, z in confidences if own == side]) for side in (True, False)
    )
    if not (len(seen) and len(unseen)):
        return None
    gammas = np.linspace(min(*seen, *unseen), max(*seen, *unseen), 200)
    figure = Figure((3.8, 3.3))
    axes = figure.add_subplot(xlabel="\N{GREEK SMALL LETTER GAMMA}", ylabel="Accuracy (%)")
    axes.set_title(_short(row.label), fontsize=9)
    axes.plot(gammas, 100 * (seen[:, None] > gammas).mean(0), label="Seen, above it")
    axes.plot(gammas, 100 * (unseen[:, None] <= gammas).mean(0), label="Unseen, not above it")
    if isinstance(chosen := row.setup.options.get("gamma"), int | float):
        axes.axvline(chosen, color="grey", linestyle=":", label="The option")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
