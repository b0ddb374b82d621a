"""The earlier names of what is now in `evaluated.py`."""

from genbound._analyze.evaluated import Data, open_before_data, some_rows

__all__ = ["open_before_data", "open_data", "some_rows"]
open_data = Data
