"""Old names, until their callers have moved."""

from genbound._certify.methods.own_posterior import Gaussian

__all__ = ["Gaussian"]
