"""The built-in architectures, and the grammar of `--arch`, as in `mlp:600,600`."""

import copy
import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, check_choice, reraise
from genbound._base.options import load_function
from genbound._data.examples import Shape
from genbound._models.model import seeded
from genbound._models.torch.features import build_features, cosine_basis, is_image

DEFAULT_WIDTHS = {
    "linear": (),
    "mlp": (256, 256),
    "cnn": (32, 64, 64),
    "photonet": (32, 128, 192),
    "orthogonal": (384, 384, 384),
    "orthogonal-cnn": (48, 96, 192),
}
ORTHOGONAL = ("orthogonal", "orthogonal-cnn")
LOGIT_SCALE, LONGEST_SIDE = 1 / 9, 48
"""`photonet` starts with its last layer scaled down, and shrinks larger images."""
MOST_LAYERS, MOST_WIDTH, _MOST_WEIGHTS = 1000, 2**20, 10**9
_CNN_HEAD, _ORTHOGONAL_CNN_HEAD = 128, (256, 256)
_STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}

NamedLayers = Iterator[tuple[str, nn.Module]]


@dataclass(frozen=True)
class Arch:
    """A parsed ARCH. `family` is its name, or "factory"; `widths` is `None` if left out."""

    family: str
    widths: tuple[int, ...] | None = None
    file: str = ""


def parse(arch: str) -> Arch:
    """Read an ARCH, without running anything.

    >>> parse("mlp:600,600").widths
    (600, 600)
    """
    if (file := arch.rpartition(":")[0]).endswith(".py"):
        return Arch("factory", file=file)
    if arch.endswith(".py"):
        raise InputError(f"Name the function that builds the model too: {arch}:factory.")
    family, colon, listed = arch.partition(":")
    check_choice("architecture", family, [*DEFAULT_WIDTHS, "file.py:factory"])
    if not colon:
        return Arch(family)
    widths = [width.strip() for width in listed.split(",")]
    if family == "linear" or not all(width.isdecimal() and float(width) for width in widths):
        raise InputError(
            f"Cannot read the architecture {arch!r}. Widths are positive whole numbers, as in "
            "mlp:600,600, and linear takes none."
        )
    sizes = list(map(float, widths))  # int() refuses thousands of digits.
    if len(sizes) > MOST_LAYERS or max(sizes) > MOST_WIDTH:
        raise InputError(
            f"{argument('arch')} asks for too large a network. The limits are {MOST_LAYERS:,} "
            f"hidden layers, each of width {MOST_WIDTH:,}."
        )
    if family in ORTHOGONAL and any(size % 2 for size in sizes):
        raise InputError(f"The widths of {family} must be even, since it sorts its units in pairs.")
    return Arch(family, tuple(map(int, sizes)))


def build(
    arch: str,
    input_shape: Sequence[int],
    classes: int,
    *,
    features: str | None = None,
    bias: bool = True,
    normalize: nn.Module | None = None,
    seed: int = 0,
) -> nn.Module:
    """A new model with `classes` outputs, initialised from `seed` and from no data.

    Fixed `features` come first, then `normalize`, then the layers. A factory takes no arguments,
    and its model is returned with the weights that it was given.
    """
    parsed, shape = parse(arch), tuple(input_shape)
    front: OrderedDict[str, nn.Module] = OrderedDict()
    if features is not None:
        front["features"] = build_features(features, shape, seed)
        with torch.no_grad():
            shape = tuple(front["features"](torch.zeros(2, *shape)).shape[1:])
    if normalize is not None:
        front["normalize"] = normalize
    _check_weights(parsed, shape, classes)
    with seeded(seed):
        if parsed.family == "factory":
            if not bias:
                flag = argument("no_bias", True)
                raise InputError(f"{flag} cannot change {arch}: leave the biases out there.")
            with reraise(f"Cannot build {arch}"):
                model = load_function(arch)()
            if not isinstance(model, nn.Module):
                raise InputError(f"{arch} returned a {type(model).__name__}, not an nn.Module.")
            return nn.Sequential(OrderedDict(front, model=model)) if front else model
        widths = parsed.widths or DEFAULT_WIDTHS[parsed.family]
        layers = _FAMILIES[parsed.family](shape, widths, classes, bias)
        return nn.Sequential(OrderedDict([*front.items(), *layers]))


def _check_weights(arch: Arch, shape: Shape, classes: int) -> None:
    """Refuse widths that no memory would hold, before any is asked for."""
    if arch.widths is None:
        return
    dense = arch.family in ("mlp", "orthogonal")
    sizes = (math.prod(shape if dense else shape[:1]), *arch.widths, classes)
    weights = sum(a * b for a, b in pairwise(sizes)) * (1 if dense else 9)
    if weights > _MOST_WEIGHTS:
        raise InputError(
            f"{argument('arch')} asks for about {weights:,} weights. The limit is "
            f"{_MOST_WEIGHTS:,}."
        )


def reinitialize(module: nn.Module, seed: int) -> nn.Module:
    """A copy of `module` on the CPU in float32, whose parameters depend on `seed` alone.

    Each layer resets itself, BatchNorm's statistics included. A parameter that no layer resets is
    drawn as a dense weight would be, or is 0 for a shift and 1 for a scale. `kept_buffers` names
    what is carried over.
    """
    with reraise("Cannot copy the model"):
        fresh = copy.deepcopy(module).to("cpu", torch.float32)
    with seeded(seed), torch.no_grad():
        for name, parameter in fresh.named_parameters():
            parameter.grad = None
            if parameter.ndim > 1:
                nn.init.kaiming_uniform_(parameter, a=math.sqrt(5))
            else:
                parameter.fill_(0 if name.endswith(("bias", "beta", "shift")) else 1)
        for layer in fresh.modules():
            # A BatchNorm that was told to stop tracking goes on using what it has, and skips its
            # own reset.
            for name, buffer in _statistics(layer).items():
                buffer.fill_(_STATISTICS[name])
                vars(layer)["track_running_stats"] = True
            if callable(reset := getattr(layer, "reset_parameters", None)):
                reset()
    return fresh


def kept_buffers(module: nn.Module) -> tuple[str, ...]:
    """The buffers and array attributes that `reinitialize` keeps, which data may have set."""
    names: list[str] = []
    for path, layer in module.named_modules():
        own = [
            key for key, _ in layer.named_buffers(recurse=False) if key not in _statistics(layer)
        ]
        own += [key for key, x in vars(layer).items() if isinstance(x, torch.Tensor | np.ndarray)]
        names += [f"{path}.{key}".lstrip(".") for key in own]
    return tuple(names)


def _statistics(layer: nn.Module) -> dict[str, torch.Tensor]:
    """The running statistics of a BatchNorm or an InstanceNorm."""
    buffers = layer.named_buffers(recurse=False) if hasattr(layer, "reset_running_stats") else ()
    return {name: buffer for name, buffer in buffers if name in _STATISTICS}


def _mlp(shape: Shape, widths: Sequence[int], outputs: int, bias: bool) -> NamedLayers:
    yield "flatten", nn.Flatten()
    size = math.prod(shape)
    for index, width in enumerate(widths, 1):
        yield f"fc{index}", nn.Linear(size, width, bias)
        yield f"relu{index}", nn.ReLU()
        size = width
    yield f"fc{len(widths) + 1}", nn.Linear(size, outputs, bias)


def _cnn(shape: Shape, widths: Sequence[int], outputs: int, bias: bool) -> NamedLayers:
    """3 × 3 convolutions, pooled down to under 8 × 8, then one hidden dense layer.

    BatchNorm supplies the convolutions' biases, so a network without biases has none.
    """
    if len(shape) == 2:
        yield "channel", nn.Unflatten(1, (1, shape[0]))
        shape = (1, *shape)
    if len(shape) != 3:
        raise InputError(f"cnn needs images, but one example has shape {shape}. Use mlp.")
    channels, height, width = shape
    for index, filters in enumerate(widths, 1):
        conv = nn.Conv2d(channels, filters, 3, padding=1, bias=False)
        if channels == 1:  # This weight is contiguous in either order of its axes.
            conv.weight.data = _channels_last(conv.weight.data)
        yield f"conv{index}", conv
        if bias:
            yield f"norm{index}", nn.BatchNorm2d(filters)
        if (side := min(height, width)) >= 8:
            window = side // 8 + 1 if index == len(widths) else 2
            yield f"pool{index}", nn.MaxPool2d(window)
            height, width = height // window, width // window
        yield f"conv_relu{index}", nn.ReLU()
        channels = filters
    flatten, *dense = _mlp((channels, height, width), (_CNN_HEAD,), outputs, bias)
    yield from (flatten, ("dropout", nn.Dropout(0.25)), *dense)


def _photonet(shape: Shape, widths: Sequence[int], outputs: int, bias: bool) -> NamedLayers:
    """A small convolutional network that learns photographs in few passes.

    Its plan is that of Jordan (2024), "94% on CIFAR-10 in 3.29 seconds on a single GPU": a frozen
    layer that whitens patches, then blocks that pool straight after their first convolution.
    """
    if not is_image(shape):
        raise InputError(f"photonet needs images, but one example has shape {shape}. Use mlp.")
    channels, height, width = shape
    if (shrink := math.ceil(max(height, width) / LONGEST_SIDE)) > 1:
        yield "shrink", nn.AvgPool2d(shrink)
    height, width = height // shrink - 1, width // shrink - 1
    whiten = _whitening(channels)
    channels = whiten.out_channels
    yield "whiten", whiten
    yield "whiten_norm", nn.BatchNorm2d(channels, eps=5e-3, affine=False)
    yield "whiten_relu", nn.ReLU(inplace=True)
    for block, filters in enumerate(widths, 1):
        yield f"conv{block}a", _convolution(channels, filters)
        if min(height, width) >= 4:
            yield f"pool{block}", nn.MaxPool2d(2)
            height, width = height // 2, width // 2
        yield f"norm{block}a", _normalisation(filters, bias)
        yield f"gelu{block}a", nn.GELU()
        yield f"conv{block}b", _convolution(filters, filters)
        yield f"norm{block}b", _normalisation(filters, bias)
        yield f"gelu{block}b", nn.GELU()
        channels = filters
    yield "pool", nn.MaxPool2d((height, width))
    yield "flatten", nn.Flatten()
    head = nn.Linear(channels, outputs, bias)
    head.weight.data *= LOGIT_SCALE
    yield "fc", head


def _whitening(channels: int) -> nn.Conv2d:
    """Both signs of each cosine over the channels and a 2 × 2 patch.

    In photographs these are nearly uncorrelated, so the BatchNorm that follows whitens them.
    """
    basis = torch.kron(cosine_basis(channels), torch.kron(cosine_basis(2), cosine_basis(2))).T
    layer = nn.Conv2d(channels, 2 * len(basis), 2, bias=False)
    layer.weight.data = _channels_last(torch.cat([basis, -basis]).reshape(layer.weight.shape))
    return layer.requires_grad_(False)


def _convolution(channels: int, filters: int) -> nn.Conv2d:
    """It starts by passing its input on, which does the work of a residual connection."""
    layer = nn.Conv2d(channels, filters, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:channels])
    layer.weight.data = _channels_last(layer.weight.data)
    return layer


def _normalisation(channels: int, bias: bool) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(channels, momentum=0.2, affine=bias)
    if bias:
        layer.weight.requires_grad_(False)
    return layer


def _channels_last(weight: Tensor) -> Tensor:
    """Such a weight makes every later map channels-last, which pools faster on a CPU."""
    return weight.to(memory_format=torch.channels_last)


class MaxMin(nn.Module):
    """Sorts pairs of channels (Anil, Lucas and Grosse 2019). Unlike ReLU, it loses no signal."""

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        if self.training:  # The same function, with a backward pass that is four times as fast.
            lead = (first - second).relu()
            return torch.cat([second + lead, first - lead], 1)
        return torch.cat([torch.maximum(first, second), torch.minimum(first, second)], 1)


def _orthogonal(shape: Shape, widths: Sequence[int], outputs: int, bias: bool) -> NamedLayers:
    """Dense layers that start orthogonal. Only `fit_orthogonal` keeps them so."""
    yield "flatten", nn.Flatten()
    size = math.prod(shape)
    for index, width in enumerate(widths, 1):
        yield f"fc{index}", _start_orthogonal(nn.Linear(size, width, bias))
        yield f"sort{index}", MaxMin()
        size = width
    head = nn.Linear(size, outputs, bias)
    if bias:
        nn.init.zeros_(head.bias)
    yield f"fc{len(widths) + 1}", head


def _orthogonal_cnn(shape: Shape, widths: Sequence[int], outputs: int, bias: bool) -> NamedLayers:
    """For each width, a convolution on patches that do not overlap, and then a 3 × 3 one.

    The first patches are 4 × 4, and later ones 2 × 2. Each 3 × 3 kernel is a shift of some
    channels followed by an orthogonal matrix, so its operator norm is 1 as well.
    """
    if len(shape) != 3:
        raise InputError(
            f"orthogonal-cnn needs images, but one example has shape {shape}. Use orthogonal."
        )
    channels, *sides = shape
    for index, filters in enumerate(widths, 1):
        patch = 4 if index == 1 else 2
        down, across = ((-side % patch + 1) // 2 for side in sides)
        sides = [math.ceil(side / patch) for side in sides]
        patches = nn.Conv2d(channels, filters, patch, patch, (down, across), bias=bias)
        yield f"conv{index}a", _start_orthogonal(patches)
        yield f"sort{index}a", MaxMin()
        mixing = _start_orthogonal(nn.Conv2d(filters, filters, 3, padding=1, bias=bias))
        mixing.weight.data = torch.eye(filters)[:, :, None, None] * shift_kernel(filters)[:, 0]
        yield f"conv{index}b", mixing
        yield f"sort{index}b", MaxMin()
        channels = filters
    yield from _orthogonal((channels, *sides), _ORTHOGONAL_CNN_HEAD, outputs, bias)


def shift_kernel(channels: int) -> Tensor:
    """A depthwise 3 × 3 kernel that moves an eighth of the channels one step in each direction."""
    taps = torch.tensor([4, 4, 4, 4, 1, 3, 5, 7])[torch.arange(channels) % 8]
    return nn.functional.one_hot(taps, 9).float().reshape(channels, 1, 3, 3)


def _start_orthogonal(layer: nn.Linear | nn.Conv2d) -> nn.Linear | nn.Conv2d:
    """A square matrix starts as the identity, which makes deep networks train much faster."""
    matrix = layer.weight.data.flatten(1)
    (nn.init.eye_ if len(matrix) == matrix.shape[1] else nn.init.orthogonal_)(matrix)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


_FAMILIES = {
    "linear": _mlp,
    "mlp": _mlp,
    "cnn": _cnn,
    "photonet": _photonet,
    "orthogonal": _orthogonal,
    "orthogonal-cnn": _orthogonal_cnn,
}
