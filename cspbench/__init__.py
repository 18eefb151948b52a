"""A benchmark harness for continual text-to-SQL parsing. This is the API that plugins use."""

from cspbench.database import Database, ForeignKey, Table
from cspbench.errors import RunError, UserError
from cspbench.hooks import hookimpl
from cspbench.stream import Example, Question, Splits, Stream, Task

__all__ = [
    "Database",
    "Example",
    "ForeignKey",
    "Question",
    "RunError",
    "Splits",
    "Stream",
    "Table",
    "Task",
    "UserError",
    "hookimpl",
]
