"""A convolution in the form that the proofs work on."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from genbound._norms.axis import Axis, axes_of
from genbound._norms.geometry import ConvGeometry
from genbound._norms.rounding import largest_entry, normalized


@dataclass(frozen=True)
class Kernel:
    """Float64 `taps` of shape (height, width, groups, outputs, inputs), and where they read.

    `mass` is the sum of the taps' Frobenius norms, in the group where that is largest. Every
    allowance for rounding is measured in it.
    """

    taps: Tensor
    axes: tuple[Axis, Axis]
    mass: float

    @property
    def unsigned_norm(self) -> float:
        """Bounds the norm of the convolution with the moduli of the taps."""
        return self.mass * math.sqrt(self.axes[0].copies() * self.axes[1].copies())


def kernel_of(weight: Tensor, geometry: ConvGeometry) -> tuple[Kernel, int] | None:
    """The convolution divided by 2^exponent, and that exponent. None if no tap has any effect."""
    down, across = (axis.undilated() for axis in axes_of(geometry, weight.shape[2:]))
    largest = largest_entry(weight)
    taps = weight.detach().unflatten(0, (geometry.groups, -1)).permute(3, 4, 0, 1, 2)
    for dim, axis in enumerate((down, across)):
        live = axis.live_taps()
        if not live:
            return None
        if len(live) < axis.taps:
            dead = torch.ones(axis.taps, dtype=torch.bool, device=taps.device)
            dead[live] = False
            taps = taps.index_fill(dim, dead.nonzero()[:, 0], 0)
            taps = taps.narrow(dim, live[0], live[-1] - live[0] + 1)
            largest = largest_entry(taps)
    if largest == 0:
        return None
    taps, exponent = normalized(taps, largest)
    mass = torch.linalg.vector_norm(taps, dim=(3, 4)).sum((0, 1)).max()
    return Kernel(taps, (down.trimmed(), across.trimmed()), float(mass)), exponent
