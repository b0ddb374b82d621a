"""Moved to `_registry`."""

from genbound.theory._registry import BOUNDS

__all__ = ["BOUNDS"]
