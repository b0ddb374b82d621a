"""Moved to `_holdout`."""

from genbound.theory._holdout import _joint_levels, disagreement_bound

__all__ = ["_joint_levels", "disagreement_bound"]
