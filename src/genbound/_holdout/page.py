"""The page is in `result`."""

from genbound._holdout.result import missed as missed
