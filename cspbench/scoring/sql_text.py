"""SQL text as SQLite splits it, for the few questions that need no parser."""

import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""(?P<comment> --[^\n]* | /\*.*?(?:\*/|\Z) )
      | '(?:[^']|'')*+' | "(?:[^"]|"")*+" | `[^`]*+` | \[[^\[\]]*+\]
      | [\w$]+ | \S""",
    re.VERBOSE | re.DOTALL,
)


def tokens(sql: str) -> Iterator[re.Match[str]]:
    """Words, quoted texts and marks, without comments."""
    return (token for token in _TOKEN.finditer(sql) if not token["comment"])


def outermost_tokens(sql: str) -> Iterator[re.Match[str]]:
    """The statement's tokens that no bracket encloses."""
    depth = 0
    for token in tokens(sql):
        depth -= token[0] == ")"
        if depth == 0 and token[0] != ";":
            yield token
        depth += token[0] == "("


def is_query(sql: str) -> bool:
    first = next(tokens(sql), None)
    return first is not None and first[0].lower() in ("select", "with", "values")


def canonical(sql: str) -> str:
    """The text by which two queries count as the same: case, spacing and quote marks aside."""
    return " ".join(token[0] for token in tokens(sql) if token[0] != ";").lower().replace('"', "'")
