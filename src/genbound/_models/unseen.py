"""Moved. The names here come from their new modules."""

from genbound._models.answers import doubt_if_swapped as doubt_if_swapped
from genbound._models.answers import fits_all as fits_all
from genbound._models.answers import sign_of_having_seen as sign_of_having_seen
