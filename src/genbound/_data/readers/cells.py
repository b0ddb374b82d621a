"""Moved to `_data/labels.py`."""

from genbound._data.labels import number_values

__all__ = ["number_values"]
