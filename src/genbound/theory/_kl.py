"""Moved to `_binomial`."""

from genbound.theory._binomial import kl_inverse, kl_inverse_estimate

__all__ = ["kl_inverse", "kl_inverse_estimate"]
