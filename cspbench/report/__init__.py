"""Turns run folders into tables, figures and a page. Nothing here imports torch."""

from cspbench.report.comparison import Comparison, Group, compare
from cspbench.report.formats import render
from cspbench.report.pooling import Entry, Row
from cspbench.report.view import View

__all__ = ["Comparison", "Entry", "Group", "Row", "View", "compare", "render"]
