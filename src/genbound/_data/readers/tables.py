"""Moved to `_data/tables.py` and `_data/sample.py`."""

from typing import Any

from genbound._data import sample
from genbound._data.tables import Table

__all__ = ["Table", "table_of"]


def table_of(data: Any, name: str, label: str | None, encoding: str | None) -> Table | None:
    """The old form of `sample.table_of`."""
    return sample.table_of(data, {"label": label, "encoding": encoding}, name=name)
