"""The notes of a table's runs, so that no number is shown without its warning."""

from collections.abc import Sequence

from cspbench.report import labels
from cspbench.report.pooling import Row


class Footnotes:
    """Numbers each distinct note, in the order in which rows ask."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def mark(self, rows: Sequence[Row]) -> str:
        """What to write after the name of a line that shows these rows, which may be nothing."""
        numbers = [self._numbers.setdefault(x, len(self._numbers) + 1) for x in notes_of(rows)]
        listed = ", ".join(map(str, sorted(numbers)))
        return f" (note{'s' * (len(numbers) > 1)} {listed})" if numbers else ""

    def lines(self) -> list[str]:
        return [labels.printable(f"Note {n}: {note}") for note, n in self._numbers.items()]


def notes_of(rows: Sequence[Row]) -> list[str]:
    """Each once. One that only some of the runs have says which."""
    results = [entry.result for row in rows for entry in row.entries]
    notes = []
    for note in dict.fromkeys(note for result in results for note in result.notes):
        runs = [f"{labels.order(x)}, seed {x.seed}" for x in results if note in x.notes]
        notes.append(note if len(runs) == len(results) else f"{note} ({'; '.join(runs)})")
    return notes
