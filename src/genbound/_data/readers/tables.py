"""Moved to `tables.py`."""

from genbound._data.tables import Table

__all__ = ["Table"]
