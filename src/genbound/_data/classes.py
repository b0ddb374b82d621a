"""Moved to `labels.py`."""

from genbound._data.labels import (
    ClassList,
    choose_classes,
    output_indices,
    parse_classes,
    positions,
    shared_classes,
)

__all__ = [
    "ClassList",
    "choose_classes",
    "output_indices",
    "parse_classes",
    "positions",
    "shared_classes",
]
