"""Now in `layers`."""

from genbound._network.layers import last_rows, noisy_logits, sees_one_vector

__all__ = ["last_rows", "noisy_logits", "sees_one_vector"]
