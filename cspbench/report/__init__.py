"""Turns run folders into tables. Nothing here imports torch."""

from cspbench.report.comparison import Comparison, Entry, Group, compare

__all__ = ["Comparison", "Entry", "Group", "compare"]
