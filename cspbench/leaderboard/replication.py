"""Compares our runs with the APEX paper's numbers, whether or not they agree."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cspbench.report import AggregatedRow, published
from cspbench.report.analysis.aggregation import WITHDRAWN, main_row
from cspbench.report.analysis.paper_gaps import TOLERANCE, counterpart, gap
from cspbench.report.published import APEX, Quoted, quoted_beside

BACKBONE = "t5-base"
SCORE = APEX.scores["em"]
WIKISQL_TASKS = {"combined": {1, 3, 5}}
"""By stream. The other tasks are Spider's."""


class PaperComparison(NamedTuple):
    ours: AggregatedRow
    theirs: Quoted | None

    def values(self, metric: str = "acc_a") -> tuple[float | None, float | None]:
        """Return our mean and the paper's."""
        theirs = self.theirs.metric(SCORE, metric) if self.theirs else None
        return self.ours.metric(SCORE, metric).mean, theirs

    def gap(self, metric: str = "acc_a") -> float | None:
        return gap(*self.values(metric))

    @property
    def is_miss(self) -> bool:
        return abs(self.gap() or 0) > TOLERANCE

    @property
    def parts(self) -> tuple[float | None, float | None]:
        """The gap in the mean accuracy on each task just after learning it, and the rest, which
        arose later. BWT is that rest as a mean over all tasks but the last."""
        whole, bwt, tasks = self.gap(), self.gap("bwt"), len(self.ours.setup.order)
        if whole is None or bwt is None:
            return None, None
        later = round(bwt * (tasks - 1) / tasks, 1)
        return whole - later, later

    @property
    def by_source(self) -> tuple[float | None, float | None]:
        """The gap on Spider's tasks and on WikiSQL's. The paper has no figures by task, but ACC_a
        and ACC_w weight the two differently, which gives two equations."""
        setup, by_task, by_row = self.ours.setup, self.gap(), self.gap("acc_w")
        if setup.stream not in WIKISQL_TASKS:
            return by_task, None
        if by_task is None or by_row is None or (self.theirs and self.theirs.acc_w_note):
            return None, None
        sizes = zip(setup.order, setup.test_sizes, strict=True)
        own = [size for task, size in sizes if task in WIKISQL_TASKS[setup.stream]]
        of_tasks, of_rows = len(own) / len(setup.order), sum(own) / sum(setup.test_sizes)
        difference = (by_task - by_row) / (of_tasks - of_rows)
        on_spider = by_task - of_tasks * difference
        return on_spider, on_spider + difference


class Replication(NamedTuple):
    pairs: list[PaperComparison]
    """Every run of a variant that the paper has, and every method's main row."""
    not_run: list[Quoted]
    other_backbones: list[Quoted]
    """The paper's rows for methods that it has not run with `BACKBONE`."""


def compare_with_paper(rows: Sequence[AggregatedRow]) -> Replication:
    quoted = [x for stream in APEX.streams for x in quoted_beside(stream, BACKBONE)]
    targets = [x for x in quoted if x.backbone == BACKBONE]
    alike: dict[object, list[AggregatedRow]] = defaultdict(list)
    for row in filter(is_full_size, rows):
        setup, theirs = row.setup, counterpart(row)
        if (theirs or not row.chosen) and not setup.other_model and row.section != WITHDRAWN:
            setting = setup.stream, setup.order_name, setup.recipe, setup.model
            alike[setup.method, theirs and theirs.variant, setting].append(row)
    pairs = [PaperComparison(row, counterpart(row)) for row in map(main_row, alike.values())]
    made = [pair.theirs for pair in pairs]
    return Replication(
        pairs, [x for x in targets if x not in made], [x for x in quoted if x not in targets]
    )


def is_full_size(row: AggregatedRow) -> bool:
    is_published = published.matches_paper_setting(row.setup) and row.setup.stream in APEX.streams
    return is_published and BACKBONE in row.setup.model
