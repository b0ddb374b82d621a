"""Moved. The names here come from their new modules."""

from genbound._data.examples import Preprocessing as Preprocessing
from genbound._data.examples import find_columns as find_columns
