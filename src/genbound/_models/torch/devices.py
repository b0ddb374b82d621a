"""torch's devices, and their random state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from genbound._base.errors import InputError, argument, check_choice, check_count, reraise
from genbound._models.kinds.module import full_precision as full_precision

_RANDOM_STATE = threading.RLock()


def open_device(name: str | torch.device) -> torch.device:
    """The CPU, or a CUDA device that is present."""
    check_choice("device", str(name).partition(":")[0], ("cpu", "cuda"))
    with reraise(f"Cannot use the device {name}"):
        device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"torch finds no CUDA device {name} here. Use {argument('device', 'cpu')}."
        )
    return device


@contextmanager
def seeded(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed torch's generators inside the block, and put them back after it.

    Initialisers and dropout take no generator, so threads take turns at the global one.
    """
    place, seed = torch.device(device), check_count("seed", seed, 0, 2**64 - 1)
    gpus = [place] if place.type == "cuda" else []
    with _RANDOM_STATE, torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def evaluating() -> Iterator[None]:
    """No gradients, full precision, and only convolutions that give the same result each time."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        with torch.no_grad(), full_precision():
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
