"""Value snapping: replaces a string that is in no cell of its column by the nearest that is.

Only a cell that the question mentions can take its place. Any other would turn a question about
something that the database lacks into one about something that it has.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rapidfuzz import fuzz

from cspbench.sql import wikisql
from cspbench.sql.linking.value_linking import mentioned_cells, normalised
from cspbench.sql.quoting import literal, quoted
from cspbench.sql.schemas import open_read_only
from cspbench.sql.scopes import QueryScopes
from cspbench.sql.text import apply_edits, unquoted
from cspbench.values.database import Database

_STARTS_A_CONDITION = {"where", "on", "having", "when", "and", "or", "not", "("}


def snap_values(database: Database, question: str, sql: str) -> str:
    """Return the query with its strings snapped. With no cell to take its place, one stays."""
    query = QueryScopes(valid := wikisql.to_sqlite(sql, database))
    if not (database.path and (compared := list(_compared_strings(database, query)))):
        return sql
    mentioned = mentioned_cells(database.path, question).items()
    cells = {(table.lower(), column.lower()): own for (table, column), own in mentioned}
    edits = []
    for token, table, column in compared:
        text = unquoted(token[0])
        text = text.lower() if database.rules == "wikisql" else text
        cell = _nearest(text, cells.get((table, column), ()), question)
        if cell and not _has_cell(database.path, table, column, text):
            edits.append((*token.span(), literal(cell)))
    return apply_edits(valid, edits) if edits else sql


def _nearest(text: str, cells: Iterable[str], question: str) -> str | None:
    words, asked = normalised(text), f" {normalised(question)} "
    candidates = (
        cell
        for cell in cells
        # In "Austria or Australia", neither is a misspelling of the other.
        if f" {words} " not in asked.replace(f" {normalised(cell)} ", " | ")
        # Some of Spider's cells are padded with spaces, and its gold queries ignore that.
        and cell.strip() != text
    )
    return max(candidates, key=lambda cell: fuzz.ratio(words, normalised(cell)), default=None)


def _has_cell(path: Path, table: str, column: str, text: str) -> bool:
    with open_read_only(path) as connection:
        lookup = f"SELECT 1 FROM {quoted(table)} WHERE {quoted(column)} = ? LIMIT 1"
        return bool(connection.execute(lookup, [text]).fetchone())


def _compared_strings(
    database: Database, query: QueryScopes
) -> Iterator[tuple[re.Match[str], str, str]]:
    """Yield each string in a test of equality with a bare column, and that table and column."""
    columns = {x.name.lower(): set(map(str.lower, x.columns)) for x in database.tables}
    for at, token in enumerate(query.tokens):
        is_name = token[0][0] == '"' and any(query.name(at) in own for own in columns.values())
        if token[0][0] not in "'\"" or len(token[0]) < 2 or is_name:
            continue
        if query.word(at + 1) in ("|", "collate"):
            continue
        left = _left_side(query, at)
        start = left - 2 * bool(query.qualifier(left))
        if left > 0 and query.word(start - 1) in _STARTS_A_CONDITION:
            name, qualifier = query.name(left), query.qualifier(left)
            sources = (x for x in query.scopes[at].visible() if qualifier in ("", x.alias))
            if table := next((x.table for x in sources if name in columns.get(x.table, ())), None):
                yield token, table, name


def _left_side(query: QueryScopes, at: int) -> int:
    """Return the position before this string's `=`, `!=`, `<>` or `IN (`, or else 0."""
    if (operator := query.word(at - 2) + query.word(at - 1)) in ("==", "!=", "<>"):
        return at - 3
    if query.word(at - 1) == "=":
        return 0 if operator in ("<=", ">=") else at - 2
    while query.word(at - 1) == ",":
        at -= 2
    if query.word(at - 2) + query.word(at - 1) == "in(":
        return at - 3 - (query.word(at - 3) == "not")
    return 0
