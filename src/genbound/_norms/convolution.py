"""The norm of a convolution."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from genbound._base.errors import InputError
from genbound._norms.geometry import ConvGeometry
from genbound._norms.interval import Interval


def conv_norm(weight: Tensor, geometry: ConvGeometry, *, tight: bool = False) -> Interval:
    """Enclose the operator norm of a convolution."""
    if not weight.isfinite().all():
        raise InputError("The weight holds NaN or an infinity.")
    weight = weight.detach().double()
    (top, bottom, left, right), (sh, sw) = geometry.padding, geometry.stride
    (height, width), (dh, dw) = geometry.size, geometry.dilation
    out, channels, kh, kw = weight.shape
    rows, columns = -(-(height + top + bottom) // sh), -(-(width + left + right) // sw)
    kernel = weight.new_zeros(out, channels, rows * sh, columns * sw)
    kernel[:, :, : kh * dh : dh, : kw * dw : dw] = weight
    phases = kernel.view(out, channels, rows, sh, columns, sw).permute(2, 4, 0, 1, 3, 5)
    symbols = torch.fft.rfft2(phases.flatten(3), dim=(0, 1)).unflatten(2, (geometry.groups, -1))
    upper = float(torch.linalg.matrix_norm(symbols, 2).max())
    if geometry.padding_mode != "zeros":
        pixels = torch.arange(height * width).view(1, 1, height, width).double()
        copies = functional.pad(pixels, (left, right, top, bottom), geometry.padding_mode)
        upper *= math.sqrt(int(copies.long().flatten().bincount().max()))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, channels * geometry.groups, height, width, generator=generator).to(weight)
    for _ in range(20):
        image, pull = torch.func.vjp(lambda z: geometry.apply(z, weight), x)[:2]
        x = functional.normalize(pull(image)[0], dim=(1, 2, 3), eps=1e-300)
    return Interval(float(geometry.apply(x, weight).norm()) * (1 - 1e-9), upper * (1 + 1e-9))
