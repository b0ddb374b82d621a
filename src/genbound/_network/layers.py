"""A network's layers as the theorems want them: their norms, and the reference weights W⁰."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch

from genbound._base.errors import InputError, argument
from genbound._base.progress import track
from genbound._models.kinds.module import TorchModule
from genbound._network.affine import Affine, Dense, Diagonal
from genbound._network.found_layers import find_layers
from genbound._network.network import Network
from genbound._network.ops import SLACK, Reshape
from genbound._results.result import Layer
from genbound.theory._profile import LayerNorms

Reference = tuple[Affine | None, ...]
"""W⁰ for each layer. `None` is zero."""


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


def layer_records(network: Network, *, tight: bool, spectra: bool) -> tuple[Layer, ...]:
    """Each layer with its proven operator norm and, if asked, its singular values."""
    layers = track(network.layers, "Layer norms", len(network.layers))
    return tuple(_record(layer, tight, spectra) for layer in layers)


def found_records(
    model: TorchModule, example: Any, device: torch.device, *, tight: bool, spectra: bool
) -> tuple[tuple[Layer, ...], tuple[str, ...]]:
    """The same for a module that has no graph, and the names of its other parameters."""
    with model.running():
        found = find_layers(model.source, example)
        sites = track(found.sources, "Layer norms", len(found.sources))
        layers = (site.layer(model.source).detached().to(device, None) for site in sites)
        return tuple(_record(layer, tight, spectra) for layer in layers), found.others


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
