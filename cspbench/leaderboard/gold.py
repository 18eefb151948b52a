"""Finds again the rows that a run was made on. A record holds only their ids."""

from typing import cast

from cspbench import data
from cspbench.catalog import imported_folder
from cspbench.config import Split
from cspbench.errors import UserError
from cspbench.plugins import installed
from cspbench.recipes import RECIPES
from cspbench.result import Setup
from cspbench.selection import fingerprint, row_limits, select_rows
from cspbench.stream import InputStyle, Splits


def gold_rows(setup: Setup, *, fetch: bool) -> list[Splits]:
    """Its tasks, in run order. With `fetch`, missing data is downloaded."""
    # Only by name: a record may come from anyone, and must not point at a folder.
    if not (stream := installed().streams.get(setup.stream)):
        raise UserError(f"Its stream, {setup.stream!r}, is not installed.")
    if fetch:
        data.ensure(stream.sources)
    elif not all(map(imported_folder, stream.sources)):
        raise UserError(f"The data of {stream.name} has not been imported.")
    loaded = stream.load()
    if setup.recipe not in RECIPES or not set(setup.order) <= set(range(len(loaded))):
        raise UserError(f"Its recipe or order is not one that {stream.name} can be run with.")
    limits = row_limits(setup.recipe, setup.limit)
    split, style = cast(Split, setup.split), cast(InputStyle, setup.input)
    tasks = {number: select_rows(loaded[number], limits, split, style) for number in setup.order}
    if fingerprint(tasks) != setup.data.fingerprint:
        raise UserError(f"It was not made on the rows that {stream.name} has here.")
    return list(tasks.values())
