"""Moved. The names here come from their new modules."""

from genbound._models.kinds.module import evaluating as evaluating
from genbound._models.kinds.module import full_precision as full_precision
from genbound._models.kinds.module import open_device as open_device
from genbound._models.model import seeded as seeded
