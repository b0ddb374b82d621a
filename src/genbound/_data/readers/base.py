"""Moved to `_data/tables.py`."""

from genbound._data.tables import FrameTable, Table, choose_label, find_column

__all__ = ["FrameTable", "Table", "choose_label", "find_column"]
