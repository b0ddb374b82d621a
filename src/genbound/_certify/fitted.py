"""Old names, until their callers have moved."""

from genbound._certify.fit import fitted_part

__all__ = ["fitted_part"]
