"""Which SQL constructs a query uses, and which tables."""

import re

_QUOTED = r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|\[[^\]]*\]"""
_QUOTED_OR_COMMENT = re.compile(rf"({_QUOTED})|--[^\n]*|/\*.*?\*/", re.DOTALL)

# In the order they are taught.
SKILLS = {
    "select": r"",
    "aggregate": r"\b(count|sum|avg|min|max|total|group_concat)\s*\(",
    "order": r"\border\s+by\b|\blimit\b",
    "group": r"\bgroup\s+by\b",
    "join": r"\bjoin\b|\bfrom\s+[\w.]+(\s+(as\s+)?\w+)?\s*,",
    "subquery": r"\(\s*select\b",
    "set": r"\b(union|intersect|except)\b",
}


def skill_of(sql: str) -> str:
    """The last skill that a query needs, so that no task uses the construct of a later one."""
    bare = _QUOTED_OR_COMMENT.sub(lambda found: " quoted " if found[1] else " ", sql).lower()
    return next(skill for skill in reversed(SKILLS) if re.search(SKILLS[skill], bare))


def tables_in(sql: str) -> set[str]:
    """The names after FROM and JOIN, in lower case."""
    names = re.findall(rf"{_QUOTED}|\b(?:from|join)\s+({_QUOTED}|\w+)", sql.lower())
    return {name.strip("'\"`[]") for name in names if name}
