"""Reads a dataset as someone brought it into normalised rows and a report. Knows nothing of Django.

A container (`containers.py`) turns a file into records, a shape (`shapes.py`) turns a record into a row,
and `reading.py` joins the two and keeps the tally.
"""

from .limits import Limits
from .mapping import Mapping, UnclearShape
from .reading import Reading, columns
from .report import Bar, Finding, LeftOut, Report

__all__ = ["Bar", "Finding", "LeftOut", "Limits", "Mapping", "Reading", "Report", "UnclearShape", "columns"]
