"""The device that `--device` names."""

import torch

from genbound._base.errors import InputError, blame, check_choice


def open_device(name: str | torch.device) -> torch.device:
    """The CPU, or a CUDA device that is present."""
    check_choice("device", str(name).partition(":")[0], ("cpu", "cuda"))
    with blame(f"Cannot use the device {name}"):
        device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"torch finds no CUDA device {name} here. Use --device cpu.")
    return device
