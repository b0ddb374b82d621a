"""The old home of `Columns`."""

from genbound._data.evidence import Columns

__all__ = ["Columns"]
