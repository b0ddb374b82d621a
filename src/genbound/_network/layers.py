"""A network's layers as the theorems want them: their norms, and the reference weights W⁰."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._models.kinds.module import TorchModule
from genbound._network.affine import Affine, Dense, Diagonal
from genbound._network.census import take_census
from genbound._network.margins import margins
from genbound._network.network import Network
from genbound._network.ops import SLACK, Reshape
from genbound._results.result import Layer
from genbound.theory._profile import LayerNorms

Reference = tuple[Affine | None, ...]
"""W⁰ for each layer. `None` is zero."""

UNSEEN = Note("unseen-init", "The initialisation was drawn without the training data.")


class UnmovedError(InputError):
    """The model is still at its initialisation, or nearly so."""


def reference_layers(network: Network, init: Network) -> Reference:
    """The initialisation's dense layers and convolutions, with nothing folded into them.

    A scale that the initialisation shares with the trained model, such as a standardiser, may have
    been learned. So it never enters W⁰, and a diagonal layer's W⁰ is zero.
    """
    ours, theirs = (
        [layer for layer in net.layers if not isinstance(layer, Diagonal)]
        for net in (network, init)
    )
    for layer, other in zip_longest(ours, theirs):
        if layer is None or other is None:
            raise InputError(
                f"{argument('init')} has {len(theirs)} layers, but the model has {len(ours)}."
            )
        if (layer.kind, layer.weight.shape) != (other.kind, other.weight.shape):
            raise InputError(
                f"{argument('init')} is not this model's initialisation: its {other.name} has "
                f"shape {tuple(other.weight.shape)}, and {layer.name} has "
                f"{tuple(layer.weight.shape)}."
            )
    partners = {layer: other.unfolded or other for layer, other in zip(ours, theirs, strict=True)}
    return tuple(partners.get(layer) for layer in network.layers)


def check_unseen(
    network: Network, init: Network, reference: Reference, x: Tensor, y: Tensor
) -> tuple[Note, ...]:
    """Refuse an initialisation that is a copy of the model, and flag one that looks trained."""
    pairs = [
        (layer.unfolded or layer, start)
        for layer, start in zip(network.layers, reference, strict=True)
        if start is not None
    ]
    moved = math.hypot(*(float((a.weight - b.weight).norm()) for a, b in pairs))
    size = math.hypot(*(float(a.weight.norm()) for a, _ in pairs))
    trained, initial = (net.to(None, torch.float32)(x.float()) for net in (network, init))
    change = float((trained - initial).norm() / trained.norm())
    if moved <= 1e-6 * size or (moved < 0.05 * size and change < 0.1):
        raise UnmovedError(
            f"{argument('init')} is the trained model or nearly so, which would make the bounds "
            "false. Give the weights that training started from, or leave it out."
        )
    right = float((margins(initial, y) > 0).double().mean())
    chance = float(y.bincount().max()) / len(y)
    fits = right > chance + max((1 - chance) / 2, 2 / math.sqrt(len(y)))
    frozen = [a.name for a, b in pairs if a.weight.any() and torch.equal(a.weight, b.weight)]
    if fits:
        sign = f"is right on {right:.0%} of examples"
    elif frozen:
        sign = f"has the trained model's own {', '.join(frozen[:4])}"
    elif moved < 0.05 * size:
        sign = "is within 5 % of the trained weights"
    else:
        return ()
    message = (
        f"{argument('init')} {sign}. If it has seen the training data, the bounds that use it are "
        "false."
    )
    return (Note("suspicious-init", message),)


def layer_records(network: Network, *, tight: bool, spectra: bool) -> tuple[Layer, ...]:
    """Each layer with its proven operator norm and, if asked, its singular values."""
    layers = track(network.layers, "Layer norms", len(network.layers))
    return tuple(_record(layer, tight, spectra) for layer in layers)


def census_records(
    model: TorchModule, example: Any, device: torch.device, *, tight: bool, spectra: bool
) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
    """The same for a module that has no graph, and the names of its other parameters."""
    with model.running():
        census = take_census(model.source, example)
        sites = track(census.sites, "Layer norms", len(census.sites))
        layers = (site.layer(model.source).detached().to(device, None) for site in sites)
        return tuple(_record(layer, tight, spectra) for layer in layers), census.others


def _record(layer: Affine, tight: bool, spectra: bool) -> Layer:
    if not layer.weight.isfinite().all():
        raise InputError(f"The model's layer {layer.name} holds NaN or infinite weights.")
    shape, norm = layer.shape(), layer.norm(tight=tight)
    sizes = shape.inputs, shape.outputs, shape.parameters
    spectrum = layer.singular_values() if spectra else ()
    return Layer(layer.name, layer.kind, *sizes, norm.upper, norm.lower, spectrum)


def layer_norms(
    network: Network, records: Sequence[Layer], reference: Reference
) -> tuple[LayerNorms, ...]:
    """All the norms that the theorems read, each rounded up."""
    layers = network.layers
    biased = any(layer.bias is not None for layer in layers)
    norms = []
    for layer, record, start in zip(layers, records, reference, strict=True):
        spectral, moved = record.norm_upper, layer.minus(start)
        last = layer is layers[-1]
        norms.append(
            LayerNorms(
                spectral=spectral,
                bias=float(layer.bias_norm()) * SLACK,
                frobenius=float(layer.frobenius()) * SLACK,
                augmented=layer.augmented_norm(spectral, last=last) if biased else spectral,
                distance=float(moved.parameter_norm()) * SLACK,
                row_distance=float(moved.row_norms()) * SLACK,
            )
        )
    return tuple(norms)


def head_difference(network: Network) -> torch.Tensor | None:
    """The norm of the difference of the last layer's rows, if it is dense and gives two logits."""
    node = network.nodes[-1]
    while isinstance(node.op, Reshape):
        node = node.inputs[0]
    head = node.op
    if not isinstance(head, Dense) or node.size != 2 or len(head.weight) != 2:
        return None
    rows = head.weight if head.bias is None else torch.cat([head.weight, head.bias[:, None]], 1)
    difference: torch.Tensor = torch.linalg.vector_norm(rows[1] - rows[0])
    return difference
