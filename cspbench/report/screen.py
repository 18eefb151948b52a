"""Lays a sheet out for a terminal, in the plainest way that fits its width."""

from collections.abc import Iterator
from dataclasses import replace

from rich.console import Console
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from cspbench.report.sheets import Cell, Line, Sheet
from cspbench.report.terminal import new_table

WIDEST_NAME = 24


def show(sheet: Sheet, console: Console) -> None:
    console.print(Text(sheet.title, style="bold"))
    for table in _fitted(sheet, console):
        console.print(table)
        console.print()
    for note in sheet.notes:
        console.print(Text(note))
    console.print()


def _fitted(sheet: Sheet, console: Console) -> Iterator[Table]:
    """EM/EX in one cell, or else on two lines, or else each order in a table of its own."""
    unbounded = console.options.update_width(10_000)
    for stacked in (False, True):
        table = _table(sheet, stacked=stacked)
        if Measurement.get(console, unbounded, table).maximum <= console.width:
            yield table
            return
    if len(sheet.orders) == 1:
        yield table
        return
    for order in sheet.orders:
        sections = {
            name: [line for line in lines if order in line.cells]
            for name, lines in sheet.sections.items()
        }
        for table in _fitted(replace(sheet, orders=[order], sections=sections), console):
            table.title, table.title_justify = order, "left"
            yield table


def _table(sheet: Sheet, *, stacked: bool) -> Table:
    headers = []
    for order in sheet.orders:
        above = order.split() if len(sheet.orders) > 1 else []
        for index, column in enumerate(sheet.columns):
            name = "n" if column == "Seeds" and stacked else column.replace(" ", "\n")
            headers.append("\n".join([*above[index : index + 1], name]))
    table = new_table(["Method [uses]", ""] if stacked else ["Method", "Uses"], headers)
    if stacked:
        table.padding, table.columns[0].max_width = 0, WIDEST_NAME
    for name, lines in sheet.sections.items():
        if name and lines:
            table.add_section()
            table.add_row(Text(name, style="italic"))
        for line in lines:
            _add(table, sheet, line, stacked)
    return table


def _add(table: Table, sheet: Sheet, line: Line, stacked: bool) -> None:
    method, variant, uses = line.labels
    cells = sheet.cells(line)
    spread = any(figure.spread for cell in cells for figure in cell)

    def text(cell: Cell) -> Text:
        if stacked:
            parts = [x for figure in cell for x in (figure.text, figure.spread)[: 1 + spread]]
        else:
            parts = ["/".join(x.text for x in cell), "/".join(x.spread for x in cell if x.spread)]
        return Text("\n".join(parts).rstrip())

    name = Text(method) + Text(f" {variant}".rstrip(), style="dim")
    if stacked:
        name.append(f" [{uses}]" if uses else "")
        second = Text("EM" + "\n" * (1 + spread) + "EX", style="dim")
    else:
        second = Text(uses or "-")
    table.add_row(name, second, *map(text, cells))
