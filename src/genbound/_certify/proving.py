"""Old names, until their callers have moved."""

from genbound._certify.recipe import RANDOM_SPLIT

__all__ = ["RANDOM_SPLIT"]
