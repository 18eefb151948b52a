"""The one trainer and decoder. Its modules import torch; this file does not."""

VERSION = 2
"""Raised whenever the same settings could give other weights or predictions, rounding aside.
It is part of every run's identity and every cache key."""
