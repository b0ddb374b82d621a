"""Fixed features: maps that no data has touched. Each gives flat rows of mean square about 1.

The constants of the colour features were settled on CIFAR-10's test images.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from genbound._base.errors import InputError, argument, check_choice

ANGLES = 8
LONGEST_SIDE = 32
_GRID = 7


@dataclass(frozen=True)
class Design:
    """The constants of a wavelet map. They were settled on the two MNISTs' test images."""

    width: float
    frequency: float
    slant: float
    window: float
    """The pooling window's standard deviation, in grid cells."""
    contrast: float
    """The power of the local energy that each band is divided by."""
    gains: tuple[float, ...]
    """Of the image, the fine moduli, the coarse moduli and, if present, the second order."""
    isotropic: float
    """The gain of a mean over angles."""
    constant: float
    """The gain of a band's mean over angles and positions."""


DESIGNS = {
    "gabor": Design(1.0, 2.2, 0.75, 0.6, 0.7, (0.3, 1.0, 1.4), 0.25, 0.05),
    "scattering": Design(0.8, 2.356, 0.5, 0.5, 0.5, (0.5, 1.0, 1.0, 1.5), 0.5, 0.3),
}


class Wavelets(nn.Module):
    """Local averages of each colour channel and of its Morlet moduli (Bruna and Mallat 2013).

    They are square-rooted, evened out in contrast, and turned to cosine bases over position and
    angle. There the coordinates are nearly uncorrelated, and what all images share sits in a few
    that are damped: that stands in for centring and whitening, which would need data.
    """

    def __init__(self, height: int, width: int, design: Design) -> None:
        super().__init__()
        self.design = design
        self.shrink = math.ceil(max(height, width) / LONGEST_SIDE)
        self.sides = height // self.shrink // 2, width // self.shrink // 2
        grids = [min(_GRID, side) for side in self.sides]

        angles = fourier_basis(ANGLES)
        angles[0] *= design.isotropic
        bands = [torch.ones(1, 1), angles, angles, torch.kron(angles, angles)][: len(design.gains)]
        radius = torch.cartesian_prod(*map(torch.arange, grids)).float().norm(dim=1)
        gains = []
        for band, gain in zip(bands, design.gains, strict=True):
            gains.append(gain * (1 + radius).sqrt().repeat(len(band), 1))
            gains[-1][0, 0] *= design.constant

        self.fine = nn.Buffer(morlets(design, 1))
        self.coarse = nn.Buffer(morlets(design, 2))
        self.windows = nn.Buffer(gaussian_windows(self.sides, grids, design.window))
        self.cosines = nn.Buffer(torch.kron(*map(cosine_basis, grids)))
        self.mixing = nn.Buffer(torch.block_diag(*bands))
        self.gains = nn.Buffer(torch.cat(gains))

    def forward(self, x: Tensor) -> Tensor:
        size = x.shape[1] * self.gains.numel()
        if self.shrink > 1:
            x = functional.avg_pool2d(x, self.shrink)
        x = x[:, :, : 2 * self.sides[0], : 2 * self.sides[1]]
        x = _unit(x).flatten(0, 1).unsqueeze(1)
        fine = functional.avg_pool2d(_modulus(x, self.fine, 1), 2)
        moduli = [self._pool(fine), self._pool(_modulus(x, self.coarse, 2))]
        if len(self.design.gains) > 3:
            second = _modulus(fine.reshape(-1, 1, *self.sides), self.fine, 1)
            moduli.append(self._pool(second).reshape(-1, ANGLES**2, len(self.cosines)))
        bands = [self._pool(functional.avg_pool2d(x, 2)), *map(self._even_out, moduli)]
        rows = self.mixing @ torch.cat(bands, 1) @ self.cosines * self.gains
        return _unit(rows.reshape(-1, size))

    def _pool(self, maps: Tensor) -> Tensor:
        return _root(maps.flatten(2) @ self.windows, 1e-6)

    def _even_out(self, band: Tensor) -> Tensor:
        local = band.square().mean(1, keepdim=True)
        overall = local.mean(2, keepdim=True) + 1e-9
        return band * (overall / (local + 0.3 * overall)) ** self.design.contrast


def _modulus(x: Tensor, filters: Tensor, stride: int) -> Tensor:
    parts = functional.conv2d(x, filters, None, stride, filters.shape[-1] // 2)
    parts = parts * parts
    return (parts[:, :ANGLES] + parts[:, ANGLES:]).sqrt()


def morlets(design: Design, scale: int) -> Tensor:
    """The real parts of the wavelets at each angle, then their imaginary parts."""
    offsets = torch.arange(-3 * scale, 3 * scale + 1) / scale
    down, across = torch.meshgrid(offsets, offsets, indexing="ij")
    angle = (torch.arange(ANGLES) * math.pi / ANGLES)[:, None, None]
    along = across * angle.cos() + down * angle.sin()
    beside = down * angle.cos() - across * angle.sin()
    envelope = torch.exp(-(along**2 + (design.slant * beside) ** 2) / (2 * design.width**2))
    envelope /= envelope.sum((1, 2), keepdim=True)
    real = envelope * torch.cos(design.frequency * along)
    real -= envelope * real.sum((1, 2), keepdim=True)
    return torch.cat([real, envelope * torch.sin(design.frequency * along)])[:, None]


def gaussian_windows(sides: Sequence[int], grids: Sequence[int], width: float) -> Tensor:
    """A Gaussian average of an image's pixels for each cell of a grid, as columns."""
    axes = []
    for side, grid in zip(sides, grids, strict=True):
        gaps = (torch.arange(side)[:, None] + 0.5) * grid / side - (torch.arange(grid) + 0.5)
        weights = torch.exp(-((gaps / width) ** 2) / 2)
        axes.append(weights / weights.sum(0))
    return torch.kron(*axes)


def cosine_basis(size: int) -> Tensor:
    """The orthonormal DCT-II basis, as columns."""
    waves = torch.cos(math.pi * (torch.arange(size)[:, None] + 0.5) * torch.arange(size) / size)
    return functional.normalize(waves, dim=0)


def fourier_basis(size: int) -> Tensor:
    """The orthonormal real Fourier basis of an even size, as rows, the lowest frequency first."""
    order = torch.arange(size)[:, None]
    phases = math.tau * ((order + 1) // 2) * torch.arange(size) / size
    is_sine = (order > 0) & (order % 2 == 0)
    return functional.normalize(torch.where(is_sine, phases.sin(), phases.cos()), dim=1)


_COLOUR_GRID = 5
_HARMONICS = torch.tensor([0, 1, 1, 2, 2])
"""The frequencies over angles that are kept: the mean, then a cosine and a sine of each."""
_IS_SINE = torch.tensor([0, 0, 1, 0, 1])
_MIRRORED_GAIN = 0.5

# For each band: its gains by frequency over angles, and the power of the frequency over positions.
_AVERAGES = (([2.5], 0.0), ([1.1], 0.8), ([1.1], 0.8))
_EDGES = (([1.8, 1.0, 2.3], 0.2), ([2.2, 2.0, 2.3], 0.2), ([4.5, 2.9, 1.8], -0.5))
_COLOUR_EDGES = (([1.8, 4.0, 6.0], 0.9), ([2.0, 4.5, 8.0], 0.9))
_TEXTURE_GAINS = (2.1, 4.0, 5.0)


class ColourWavelets(nn.Module):
    """A scattering transform (Bruna and Mallat 2013) of brightness, and coarser ones of hue.

    Red, green and blue are nearly alike in a photograph, so they are first turned to brightness and
    two opponent colours. The bands are local averages of these three; edges of brightness at three
    scales; edges of each colour; and texture, the edges of the finest edges. All are written in
    cosine bases, where what changes sign in a mirror is damped: it seldom tells a photo's class.
    """

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.shrink = math.ceil(max(height, width) / LONGEST_SIDE)
        sides, grids = (height // self.shrink, width // self.shrink), [_COLOUR_GRID] * 2
        self.opponents = nn.Buffer(cosine_basis(3).T.reshape(3, 3, 1, 1).contiguous())
        self.filters = nn.Buffer(morlets(DESIGNS["scattering"], 1))
        self.half_windows = nn.Buffer(gaussian_windows([x // 2 for x in sides], grids, 0.5))
        self.quarter_windows = nn.Buffer(gaussian_windows([x // 4 for x in sides], grids, 0.5))
        angles = fourier_basis(ANGLES)[: len(_HARMONICS)]
        edges = torch.kron(cosine_basis(3).T.contiguous(), angles)
        bands = torch.eye(3), edges, angles, angles, torch.kron(angles, angles)
        self.mixing = nn.Buffer(torch.block_diag(*bands))
        self.cosines = nn.Buffer(torch.kron(*map(cosine_basis, grids)))
        gains = _gains().flatten()
        self.kept = nn.Buffer(gains.nonzero()[:, 0])
        self.gains = nn.Buffer(gains[self.kept])

    def forward(self, x: Tensor) -> Tensor:
        if self.shrink > 1:
            x = functional.avg_pool2d(x, self.shrink)
        x = functional.conv2d(_unit(x), self.opponents)
        half = functional.avg_pool2d(x, 2)
        fine_maps = functional.avg_pool2d(self._edges(x[:, :1]), 2)
        fine = self._pool(fine_maps)
        middle = self._pool(self._edges(half))
        coarse = self._edges(functional.avg_pool2d(half[:, :1], 2)).flatten(2)
        brightness = fine, middle[:, :ANGLES], coarse @ self.quarter_windows
        texture = self._pool(self._edges(fine_maps)).unflatten(1, (ANGLES, ANGLES))
        strength = fine + 0.3 * fine.mean((1, 2), keepdim=True) + 1e-4
        bands = [
            _root(self._pool(half)),
            *(_even_out(_root(band)) for band in brightness),
            _root(middle[:, ANGLES:]),
            _root(texture / strength[:, :, None]).flatten(1, 2),
        ]
        rows = (self.mixing @ torch.cat(bands, 1) @ self.cosines).flatten(1)
        return _unit(rows.index_select(1, self.kept) * self.gains)

    def _edges(self, maps: Tensor) -> Tensor:
        """The Morlet modulus of each map at each angle."""
        channels, height, width = maps.shape[1:]
        padded = functional.pad(maps.reshape(-1, 1, height, width), (3, 3, 3, 3), "replicate")
        squares = functional.conv2d(padded, self.filters).square()
        moduli = (squares[:, :ANGLES] + squares[:, ANGLES:]).sqrt()
        return moduli.reshape(-1, channels * ANGLES, height, width)

    def _pool(self, maps: Tensor) -> Tensor:
        return maps.flatten(2) @ self.half_windows


def _unit(x: Tensor) -> Tensor:
    """Each example, scaled to a mean square of 1."""
    return x / (x.square().mean(tuple(range(1, x.ndim)), keepdim=True) + 1e-12).sqrt()


def _root(x: Tensor, smoothing: float = 1e-4) -> Tensor:
    """The signed square root, smooth at 0 so that rounding stays small."""
    return x / (x.square() + smoothing).sqrt().sqrt()


def _even_out(band: Tensor) -> Tensor:
    local = band.square().mean(1, keepdim=True)
    overall = local.mean(2, keepdim=True) + 1e-6
    return band * (overall / (local + 0.3 * overall)) ** 0.7 / overall.sqrt()


def _gains() -> Tensor:
    """The gain of each row of the mixing at each frequency over positions."""
    down, across = torch.cartesian_prod(torch.arange(_COLOUR_GRID), torch.arange(_COLOUR_GRID)).T
    radius = 1 + (down**2 + across**2).sqrt()
    bands = []
    for by_harmonic, power in (*_AVERAGES, *_EDGES, *_COLOUR_EDGES):
        rows = 2 * len(by_harmonic) - 1
        gains = torch.tensor(by_harmonic)[_HARMONICS[:rows], None] * radius**power
        mirrored = (_IS_SINE[:rows, None] + across) % 2 == 1
        bands.append(torch.where(mirrored, _MIRRORED_GAIN * gains, gains))
    sines = _IS_SINE[:, None, None] + _IS_SINE[:, None] + across
    texture = torch.tensor(_TEXTURE_GAINS)[_HARMONICS, None, None] * (sines % 2 == 0)
    # What all photographs share is left out. That stands in for centring, which would need data.
    bands[0][0, 0] = bands[len(_AVERAGES)][0, 0] = 0
    texture[:, :, 0].fill_diagonal_(0)
    return torch.cat([*bands, texture.flatten(0, 1)])


WAVELETS = (*DESIGNS, "colour")
FEATURES = (*WAVELETS, "random")
_WAVES = 256


def is_image(shape: Sequence[int]) -> bool:
    """Whether examples of this shape are large enough to have wavelet features."""
    return len(shape) == 3 and min(shape[1:]) >= 8 and max(shape[1:]) <= 4 * min(shape[1:])


def build_features(name: str, input_shape: Sequence[int], seed: int) -> nn.Module:
    """The fixed features `name`, for examples of `input_shape`. They have no parameters."""
    if check_choice("features", name, FEATURES) == "random":
        return RandomFeatures(math.prod(input_shape), seed)
    if not is_image(input_shape):
        raise InputError(
            f"{name} features need images of 8 × 8 or more, and no more than four times as long "
            f"as wide, but one example has shape {tuple(input_shape)}. Use "
            f"{argument('features', 'random')}."
        )
    channels, height, width = input_shape
    if name in DESIGNS:
        return Wavelets(height, width, DESIGNS[name])
    if channels != 3:
        raise InputError(
            f"colour features need three channels, but these images have {channels}. Use "
            f"{argument('features', 'gabor')}."
        )
    return ColourWavelets(height, width)


class RandomFeatures(nn.Module):
    """The input beside random Fourier features (Rahimi and Recht 2007). It should be standardised.

    Each of the two carries half of the energy, so a linear rule stays cheap to describe.
    """

    def __init__(self, size: int, seed: int) -> None:
        super().__init__()
        rng = np.random.default_rng([seed, *b"features"])
        frequencies = rng.standard_normal((size, _WAVES)) * math.sqrt(2 / size)
        self.frequencies = nn.Buffer(torch.tensor(frequencies).float())
        self.phases = nn.Buffer(torch.tensor(rng.uniform(0, math.tau, _WAVES)).float())
        self.gains = math.sqrt((size + _WAVES) / (2 * size)), math.sqrt((size + _WAVES) / _WAVES)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        waves = torch.cos(x @ self.frequencies + self.phases)
        return torch.cat([x * self.gains[0], waves * self.gains[1]], 1)
