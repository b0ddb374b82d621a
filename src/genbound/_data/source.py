"""Moved to `rows.py`."""

from genbound._data.rows import Chunk, Sample, check_counts, numbered_row, shifted, with_labels

__all__ = ["Chunk", "Sample", "check_counts", "numbered_row", "shifted", "with_labels"]
