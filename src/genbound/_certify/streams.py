"""Random streams: one for each purpose, and the same on every machine and device."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def stream(seed: int, purpose: str, after: bytes = b"") -> np.random.Generator:
    """A generator that nothing else uses. It cannot be known until the bytes `after` are fixed."""
    digest = hashlib.sha256(after).digest() if after else b""
    return np.random.default_rng([seed, *purpose.encode(), *digest])


def normal(rng: np.random.Generator, shape: Sequence[int], device: torch.device) -> Tensor:
    """Standard normal noise. It is drawn on the host, so that `verify` meets the same draws."""
    return torch.from_numpy(rng.standard_normal(tuple(shape), np.float32)).to(device)
