"""The notes that qualify a number: on one run, on a table's rows, and on a whole table."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from cspbench.errors import printable
from cspbench.records.result import Result, Setup, Tuning
from cspbench.report import labels, published
from cspbench.report.analysis.aggregation import (
    BOUNDS,
    OTHER_MODELS,
    RANKED,
    WITHDRAWN,
    AggregatedRow,
    Entry,
)
from cspbench.report.analysis.comparison import Comparison, edited_databases
from cspbench.report.analysis.coverage import coverage
from cspbench.report.analysis.groups import Group
from cspbench.report.analysis.paper_gaps import TOLERANCE, gap_to_paper
from cspbench.report.metadata import depends_on_databases, is_sql, is_subsample

MAX_NAMES = 3
WHY_UNRANKED = {
    OTHER_MODELS: "Methods that answered with another model are not ranked.",
    BOUNDS: "Bounds are told the task, or keep all the data, and are not ranked.",
    WITHDRAWN: "A withdrawn record does not speak for its method, and is not ranked.",
}


def run_notes(entry: Entry, scores: Sequence[str]) -> list[str]:
    """Return every note on one run: its method's own, how it was tuned, and its warnings."""
    return [*entry.stored.notes, *on_tuning(entry.stored.tuning), *_warnings(entry, scores)]


def row_notes(row: AggregatedRow, scores: Sequence[str]) -> list[str]:
    """Return the notes on all the seeds of a row that is shown by itself."""
    return _merged([(entry, run_notes(entry, scores)) for entry in row.entries])


def common_warnings(entries: Sequence[Entry], scores: Sequence[str]) -> list[str]:
    each = [list(_warnings(entry, scores)) for entry in entries]
    return [x for first in each[:1] for x in first if all(x in own for own in each)]


def _warnings(entry: Entry, scores: Sequence[str]) -> Iterator[str]:
    """Yield warnings on unscored, leaked or truncated rows, and on what has since changed."""
    yield from on_coverage(entry.result, scores)
    if entry.has_other_databases and (affected := list(filter(depends_on_databases, scores))):
        name = "EX" if is_sql(entry.stored) else labels.scores(affected)
        yield f"Made with other databases than the rest, so its {name} is not ranked with theirs."
    yield from (*on_answers(entry.result), *entry.drift.notes)


def on_coverage(result: Result, scores: Sequence[str]) -> list[str]:
    covered = {labels.score(score): coverage(result, score) for score in scores}
    return [x.note(name) for name, x in covered.items() if x.judged < x.rows]


def on_tuning(tuning: Tuning | None) -> Iterator[str]:
    if not tuning or not (scores := tuning.dev_scores):
        return
    chosen, trials = labels.assignments(tuning.chosen), len(tuning.trials)
    failed = f" Trials that failed: {trials - len(scores)}." if len(scores) < trials else ""
    if tuning.is_decisive:
        best = "tied for best" if scores.count(max(scores)) > 1 else "was the best"
        yield f"Tuned on dev rows: {chosen} {best} of {len(scores)} trials.{failed}"
    elif len(scores) > 1:
        yield f"Not tuned: {chosen} was the first of {len(scores)} trials that all tied.{failed}"
    else:
        yield f"Not tuned: {chosen} was the only trial that finished.{failed}"


def on_answers(result: Result) -> Iterator[str]:
    context = "a table" if is_sql(result) else "context"
    counts = {
        "Test rows that are also training or dev rows": result.rows_in_training,
        f"Test rows whose input lacks {context} that gold needs": result.rows_lacking_tables,
        "Answers cut at the limit on tokens": result.cut_answers,
    }
    yield from (f"{what}: {count}." for what, count in counts.items() if count)
    if result.other_model:
        yield f"The answers are by {result.other_model}, not {result.model}."


def on_rows(setup: Setup) -> Iterator[str]:
    """Say which of the stream's rows a run did not have."""
    if setup.shots is not None:
        rows = f"{setup.shots} training {labels.plural('row', setup.shots)}"
        yield f"Each task after the first has {rows} and no dev rows."
    for task, files in setup.partial_tasks.items():
        yield f"The task {task} is partial: it lacks the rows of {labels.listed(files, MAX_NAMES)}."


def on_weak_baselines(groups: Sequence[Group], scores: Sequence[str]) -> Iterator[str]:
    """Warn if rows that the best one beats are clearly below their published figures."""
    if not (score := groups[0].ranking_score(scores) if groups else None):
        return
    shortfalls: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        for row in group.contenders([score])[1:]:
            # A paper reports either the mean over orders, or each order by itself.
            gaps = (gap_to_paper(x, score) for x in (row, *row.orders))
            for gap in (gap for gap in gaps if gap and gap < -TOLERANCE):
                shortfalls[group.names[row].label].append(-gap)
    if shortfalls and (paper := published.paper_of(groups[0].setup)):
        points = sorted(x for own in shortfalls.values() for x in own)
        amount = " to ".join(dict.fromkeys(map(labels.number, (points[0], points[-1]))))
        names, verb = labels.listed(list(shortfalls)), "is" if len(shortfalls) == 1 else "are"
        yield (
            f"The lead may be overstated: by {labels.score(score)}, {names} {verb} {amount} points "
            f"weaker here than in {paper.with_differences(groups[0].setup)}."
        )


class Footnotes:
    """Numbers a table's notes as its rows ask for them. A warning that holds for every run of a
    task order gets no number, and one in `said` is left out, since the page already has it."""

    def __init__(
        self, rows: Sequence[AggregatedRow], scores: Sequence[str], said: Collection[str] = ()
    ) -> None:
        self._scores, self._said = scores, said
        self._numbers: dict[str, int] = {}
        by_order: dict[str, list[Entry]] = defaultdict(list)
        for entry in (entry for row in rows for entry in row.entries):
            by_order[labels.order(entry.stored)].append(entry)
        self._common = {order: common_warnings(own, scores) for order, own in by_order.items()}

    def numbers(self, rows: Sequence[AggregatedRow]) -> list[int]:
        """Return the numbers of the notes on a line that shows these rows."""
        notes: list[tuple[Entry, list[str]]] = []
        for entry in (entry for row in rows for entry in row.entries):
            known = {*self._said, *self._common.get(labels.order(entry.stored), ())}
            notes.append((entry, [x for x in run_notes(entry, self._scores) if x not in known]))
        return sorted(self._numbers.setdefault(x, len(self._numbers) + 1) for x in _merged(notes))

    def common(self) -> list[str]:
        shown = {x: [y for y in own if y not in self._said] for x, own in self._common.items()}
        return list(map(printable, _qualified(list(shown.items()))))

    def numbered(self) -> list[str]:
        return [printable(f"Note {n}: {note}") for note, n in self._numbers.items()]


def _merged(notes: Sequence[tuple[Entry, list[str]]]) -> list[str]:
    return _qualified([(f"{labels.order(x.stored)}, seed {x.stored.seed}", y) for x, y in notes])


def _qualified(sources: Sequence[tuple[str, list[str]]]) -> list[str]:
    """Return each note once. A note that only some of the named sources have lists those."""
    notes = {x: [name for name, own in sources if x in own] for _, each in sources for x in each}
    return [
        x if len(own) == len(sources) else f"{x} ({'; '.join(own)})" for x, own in notes.items()
    ]


def caveats(
    comparison: Comparison,
    groups: Sequence[Group],
    rows: Sequence[AggregatedRow],
    scores: Sequence[str],
) -> list[str]:
    """Return the notes on a table that shows these rows, and is ranked by its first group."""
    setup, found = groups[0].setup, []
    if is_subsample(setup):
        size = f"{sum(setup.test_sizes)} {setup.split} rows"
        found.append(f"A subsample with {size}, not to be read as a full-size result.")
    found += [*on_rows(setup), *groups[0].notes, *_on_same_title(groups[0], comparison)]
    sections, score = [row.section for row in rows], groups[0].ranking_score(scores)
    is_ranking = len({row.label for row in rows if row.section == RANKED}) > 1
    if is_ranking and (score != scores[0] or len(groups) > 1):
        where = f" from the {labels.order(setup)}" if len(groups) > 1 else ""
        found += [f"Ranked by {labels.score(score)}{where}." if score else "Not ranked."]
    found += [why for section, why in WHY_UNRANKED.items() if section in sections]
    found += on_weak_baselines([x.with_rows(rows) for x in groups if {*x.rows} & {*rows}], scores)
    return list(map(printable, found))


def _on_same_title(group: Group, comparison: Comparison) -> Iterator[str]:
    """If another table has this group's title, say how the two differ."""
    setup, alike = group.setup, [x for x in comparison.groups if x.title == group.title]
    if len(alike) < 2:
        return
    own = (row for x in alike for row in x.rows if not row.is_recorded)
    names = sorted(edited_databases(entry.stored for row in own for entry in row.entries))
    listed = f"the {labels.plural('database', len(names))} {', '.join(names)}"
    databases = listed if len(names) <= MAX_NAMES else f"{len(names)} databases"
    versions = f"versions (here {labels.assignments(setup.versions)})"
    differences = {
        "its language": any(x.setup.language != setup.language for x in alike),
        "its rows": any(x.setup.data.fingerprint != setup.data.fingerprint for x in alike),
        "the model's files": any(x.setup.model_files != setup.model_files for x in alike),
        versions: any(x.setup.versions != setup.versions for x in alike),
        f"the contents of {databases}": bool(names),
    }
    what = " and ".join(name for name, differs in differences.items() if differs)
    example = min(group.rows, key=lambda row: row.is_recorded).entries[0].folder.path.name
    yield f"Another table has this title, and differs in {what}. This one has {example}."
