"""Moved. The names here come from their new modules."""

from genbound._models.model import without_store as without_store
