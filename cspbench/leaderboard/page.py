"""The leaderboard's page, in Markdown that is narrow enough for GitHub."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, combinations
from pathlib import Path

from cspbench.leaderboard import replication
from cspbench.leaderboard.overview import overview
from cspbench.leaderboard.replication import SCORE, PaperComparison, Replication
from cspbench.report import AggregatedRow, Comparison, Group, compare, labels
from cspbench.report.analysis.aggregation import WITHDRAWN
from cspbench.report.analysis.names import RowNames
from cspbench.report.analysis.notes import Footnotes, caveats, common_warnings
from cspbench.report.analysis.paper_gaps import TOLERANCE
from cspbench.report.formats.markdown import body, escaped, grid
from cspbench.report.formats.tables import OURS, Cell, TableRow, Value, build_table, paper_headings
from cspbench.report.labels import METRICS, note_marker, number, signed
from cspbench.report.published import APEX, Quoted

PICTURE = "overview.svg"
SIGNATURE = "by `cspbench leaderboard`"
HEADING = f"""\
# Leaderboard

Generated {SIGNATURE} from the records in this folder.
[How they were made, and how to add one](../docs/leaderboard.md).

Scores are exact match (EM) on test rows, in percent, except in the column marked EX (execution
accuracy). ACC_a is the mean accuracy over all tasks at the end of the stream, and ± is the standard
deviation over seeds. Novel SQL is the accuracy on queries that are in no training or dev row. The
[glossary](../docs/glossary.md) explains the other metrics.

Brackets show what a method had besides the current task's training rows. With `replay` it keeps
rows of earlier tasks, and with `task_id` it is told which task each question comes from. Synthetic
rows are extra training data that the method wrote itself. A tuned row uses the options that
[`cspbench tune`](../docs/experiments.md#tune-a-method) chose on dev rows. Any other row uses the
defaults, except for the options that its table names."""
ABLATIONS = "Each method's main row is in bold, above its runs with other options."
ON_A_CPU = """\
These runs use t5-small and the [`small` recipe](../docs/runs.md#recipes), so `make leaderboard` can
repeat them on a laptop. A method that is not tuned takes the learning rate of
[its nearest relative](../docs/leaderboard.md#make-leaderboard) that is."""
GAPS = """\
This table splits each miss in two ways. "In learning" is the gap on a task just after it was
learned, and "In forgetting" is the gap that opens while later tasks are learned. The last two
columns give the gap on the tasks from Spider and on those from WikiSQL. The paper has no figures by
task, so these two are rough estimates from ACC_a and ACC_w, in which one point moves them by about
three.
[How our runs differ from the paper's](../docs/methods.md#against-the-published-baselines)."""
REPLICATION = f"""\
This table sets our runs beside Tables 1 and 5 of the APEX paper, "Discarding the Crutches". Here
ACC_a is computed [as that paper scores it](../docs/scoring.md) (`{SCORE}`): a row counts as wrong
if the paper's code cannot parse its gold query. So it can be lower than in the tables above. The
paper used another backbone, t5-base-lm-adapt, and trained for far longer. A run misses the paper's
figure if it is more than {TOLERANCE:g} points above or below it."""


def page(board: Path) -> str:
    comparison = compare([board])
    groups = sorted(comparison.groups, key=_prominence)
    found = replication.compare_with_paper([row for group in groups for row in group.rows])
    small = [group for group in groups[1:] if group.setup.recipe == "small"]
    said = common_warnings([entry for x in groups if x not in small for entry in x.entries], ())

    def tables(some: Sequence[Group], pick: Callable[[Group], list[AggregatedRow]]) -> list[str]:
        found = (_table(comparison, x, pick(x), () if x in small else said) for x in some)
        return list(chain(*found))

    on_a_cpu = [
        block
        for group in small
        for block in (*tables([group], _main_rows), *_agreement(group, groups[0]))
    ]
    changes = tables(groups, _with_variants)
    left_out = [reason.replace(f"{board}{os.sep}", "") for reason in comparison.left_out]
    picture = (
        [f"![Each method's accuracy after each task]({PICTURE})"] if overview(comparison) else []
    )
    sections = {
        "Methods": picture + tables(groups[:1], _main_rows) + _warning(found),
        "Methods on a CPU": on_a_cpu and [ON_A_CPU, *on_a_cpu],
        "Other streams and orders": tables([x for x in groups[1:] if x not in small], _main_rows),
        "Ablations and other settings": changes and [ABLATIONS, *changes],
        "Ours against the paper": list(_against_the_paper(found, said)),
        "Withdrawn records": tables(groups, _withdrawn),
        "Left out": [f"- {escaped(reason)}" for reason in left_out],
    }
    blocks = [x for title, own in sections.items() if own for x in (f"## {title}", *own)]
    which = "but those of the small recipe" if small else "here"
    of_all = [escaped(" ".join([f"True of every record {which}:", *said]))] if said else []
    return "\n\n".join([HEADING, *of_all, *blocks]) + "\n"


def _prominence(group: Group) -> tuple[object, ...]:
    """Sort full-size groups first, starting with `combined` from a cold start."""
    setup = group.setup
    is_small = not replication.is_full_size(group.rows[0])
    is_unusual = setup.recipe != "standard"
    return is_small, is_unusual, setup.stream, setup.order_name, -len(group.rows), setup.order


def _main_rows(group: Group) -> list[AggregatedRow]:
    """Return a row for each method: tuned, or else at today's defaults, or else at former ones."""
    methods = group.rows_by_method(group.main_scores)
    return [x for x, *_ in methods if not x.chosen and x.section != WITHDRAWN]


def _with_variants(group: Group) -> list[AggregatedRow]:
    """Return all the rows of each method that has more than a main row."""
    main = _main_rows(group)
    methods = (x for x in group.rows_by_method(group.main_scores) if x[-1] not in main)
    return [row for rows in methods for row in rows if row.section != WITHDRAWN]


def _withdrawn(group: Group) -> list[AggregatedRow]:
    return [row for row in group.rows if row.section == WITHDRAWN]


def _table(
    comparison: Comparison, group: Group, rows: Sequence[AggregatedRow], said: Sequence[str]
) -> Iterator[str]:
    """Yield a table's Markdown. Main rows are in bold if it also has other rows."""
    if not rows:
        return
    scores, main = group.main_scores, _main_rows(group)
    bold = [] if {*rows} <= {*main} else main

    def name(line: TableRow) -> list[str]:
        label = f"{line.title} {line.variant}".strip().replace(f" {labels.TUNED}", "")
        text = escaped(label + (line.uses and f" [{line.uses}]"))
        return [(f"**{text}**" if line.rows[0] in bold else text) + note_marker(line.notes)]

    footnotes, cells = Footnotes(rows, scores, said), {row: _cells(row, scores) for row in rows}
    table = build_table(group.title, [group], scores, cells, footnotes, names := RowNames(rows))
    yield from (f"### {escaped(table.title)}", body(table, ["Method"], name))
    yield from map(escaped, footnotes.numbered())
    if unnumbered := caveats(comparison, [group], rows, scores) + names.notes + footnotes.common():
        yield escaped(" ".join(unnumbered))


def _cells(row: AggregatedRow, scores: Sequence[str]) -> dict[str, Cell]:
    """Return ACC_a by every score, and the other metrics by the first alone."""
    first = scores[0]
    names = {x: "ACC_a" if x == first == "em" else f"ACC_a ({labels.score(x)})" for x in scores}
    texts = {METRICS[x]: number(row.metric(first, x).mean) for x in ("acc_w", "bwt", "fwt")}
    texts[labels.novel_column(row.setup)] = number(row.novel_accuracy(first).mean)
    texts |= {"Seeds": str(len(row.entries)), "Tuned": _tuned(row)}
    cells: dict[str, Cell] = {y: (Value.of(row.metric(x, "acc_a")),) for x, y in names.items()}
    return cells | {column: (Value(None, text),) for column, text in texts.items()}


def _tuned(row: AggregatedRow) -> str:
    return "yes" if row.is_tuned else "no"


def _agreement(small: Group, full: Group) -> Iterator[str]:
    """Say how many pairs of methods the two tables put in the same order."""
    if (small.setup.stream, small.setup.order) != (full.setup.stream, full.setup.order):
        return
    here, there = (
        {x.title: x.metric("em", "acc_a").mean or 0 for x in _main_rows(group)}
        for group in (small, full)
    )
    shared = sorted(here.keys() & there.keys(), key=lambda title: (-here[title], title))
    if not (pairs := list(combinations(shared, 2))):
        return
    swapped = [f"{a} is below {b}" for a, b in pairs if there[a] < there[b]]
    yield escaped(
        f"{len(shared)} of these methods also have a record with {full.setup.model}. By EM, "
        f"the two tables put {len(pairs) - len(swapped)} of their {len(pairs)} "
        f"{labels.plural('pair', len(pairs))} in the same order."
        + (f" With the larger model, {labels.listed(swapped)}." if swapped else "")
    )


def _warning(found: Replication) -> list[str]:
    missed = sorted({pair.ours.title for pair in found.pairs if pair.is_miss})
    link = "[miss the paper's figures](#ours-against-the-paper)"
    return [f"Runs of these methods {link}: {escaped(', '.join(missed))}."] if missed else []


def _against_the_paper(found: Replication, said: Sequence[str]) -> Iterator[str]:
    if not found.pairs:
        return
    methods = [pair.ours.setup.method for pair in found.pairs]
    pairs = sorted(found.pairs, key=lambda pair: methods.index(pair.ours.setup.method))
    footnotes = Footnotes([], [SCORE], said)
    lines = [_replication_line(pair, footnotes) for pair in pairs]
    paper, gap = paper_headings([pair.ours.setup for pair in pairs])
    yield REPLICATION
    yield grid(["Method", "Setting", "Tuned", "Result"], [OURS, paper, gap], lines)
    yield from map(escaped, footnotes.numbered())
    if misses := [pair for pair in pairs if pair.is_miss]:
        lines = [[*_names(x), *map(signed, (x.gap(), *x.parts, *x.by_source))] for x in misses]
        columns = [gap, "In learning", "In forgetting", "On Spider", "On WikiSQL"]
        yield from ("### Gaps that remain", GAPS)
        yield grid(["Method", "Setting"], columns, lines)
    if found.not_run:
        yield "### Not yet run"
        yield "We have no run to compare with these figures from the paper."
        yield _not_run(found.not_run)
    others = dict.fromkeys(f"{x.title} ({x.backbone})" for x in found.other_backbones)
    yield f"With other backbones only, the paper also has {' and '.join(others)}."


def _names(pair: PaperComparison) -> tuple[str, str]:
    """Return the names of a pair's method and setting."""
    setup = pair.ours.setup
    name = _quoted_name(pair.theirs) if pair.theirs else pair.ours.title
    name += f" {labels.NO_UNLABELLED}" if labels.NO_UNLABELLED in pair.ours.variant else ""
    name += f" [{uses}]" if (uses := RowNames([pair.ours])[pair.ours].uses) else ""
    recipe = f", {setup.recipe} recipe" if setup.recipe != "standard" else ""
    return escaped(name), escaped(f"{setup.stream}, {setup.order_name}{recipe}")


def _replication_line(pair: PaperComparison, footnotes: Footnotes) -> list[str]:
    row, gap, (name, setting) = pair.ours, pair.gap(), _names(pair)
    verdict = "not in the paper" if gap is None else "**misses**" if pair.is_miss else "matches"
    figures = *map(number, pair.values()), signed(gap)
    return [name + note_marker(footnotes.numbers([row])), setting, _tuned(row), verdict, *figures]


def _not_run(quoted: Sequence[Quoted]) -> str:
    settings = [f"{x}, {y}" for x in APEX.streams for y in APEX.orders]
    cells: dict[str, dict[str, str]] = defaultdict(lambda: dict.fromkeys(settings, ""))
    for x in quoted:
        cells[_quoted_name(x)][f"{x.stream}, {x.order_name}"] = number(x.metric(SCORE, "acc_a"))
    lines = [[escaped(name), *figures.values()] for name, figures in sorted(cells.items())]
    return grid(["Method"], settings, lines)


def _quoted_name(quoted: Quoted) -> str:
    return f"{quoted.title} {quoted.variant}".strip()
