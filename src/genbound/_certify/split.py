"""Old names, until their callers have moved."""

from genbound._certify.recipe import RULES, shuffle, stream

__all__ = ["RULES", "shuffle", "stream"]
