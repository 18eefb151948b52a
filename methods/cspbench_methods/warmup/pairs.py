from typing import NamedTuple

from cspbench import Database


class Pair(NamedTuple):
    """What a generator makes."""

    database: Database
    question: str
    sql: str
