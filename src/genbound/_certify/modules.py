"""The small modules that `certify` puts around a network."""

import math
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from genbound._data.shaping import Preprocessing
from genbound._network.affine import Diagonal
from genbound._network.network import Network, Node, rewrite
from genbound._network.ops import Mapped, Shape
from genbound._network.readers.model import ReadModel
from genbound._network.readers.onnx_reader import read_onnx


class Rescale(nn.Module):
    """(x·scale − mean)/std."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("mean", mean.float())
        self.register_buffer("std", std.float())
        self.scale = scale

    @classmethod
    def declared(cls, given: Preprocessing, shape: Shape) -> nn.Module:
        """The preprocessing that the user declared, for examples of `shape`."""
        if given.is_identity:
            return nn.Identity()
        leading = (-1,) + (1,) * (len(shape) - 1)
        mean, std = (torch.tensor(values).reshape(leading) for values in (given.mean, given.std))
        return cls(mean, std, given.scale)

    @classmethod
    def fitted(cls, x: Tensor, many: int) -> Self:
        """The standardiser of these rows, by column or by channel.

        `many` columns that reach the same top value are pixels or flags. They share one spread, or
        those that are seldom set would be blown up.
        """
        shape = (-1,) + (1,) * (x.ndim - 2)
        parts = [torch.std_mean(part.double(), correction=0) for part in x.unbind(1)]
        std, mean = (torch.stack(values).reshape(shape) for values in zip(*parts, strict=True))
        if (
            x.ndim == 2
            and len(std) >= many
            and (x.amax(0) >= 0.9 * x.abs().max()).sum() >= len(std) / 4
        ):
            std = std.square().mean().sqrt().expand_as(std)
        constant = std <= 1e-7 * mean.abs() + 1e-30
        return cls(mean, torch.where(constant, mean.abs().clamp_min(1), std))

    def forward(self, x: Tensor) -> Tensor:
        return ((x if self.scale == 1 else x * self.scale) - self.mean) / self.std


class Logits(nn.Module):
    """A model that ends in a softmax or sigmoid, with that undone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        chances: Tensor = self.model(x).reshape(x.shape[0], -1)
        logs = chances.clamp_min(1e-30).log()
        return logs - (1 - chances).clamp_min(1e-7).log() if chances.shape[1] == 1 else logs


def bare(network: nn.Module) -> nn.Module:
    """The user's module itself, whose names its weights are stored under."""
    return network.model if isinstance(network, Logits) else network


def packed(tensors: Mapping[str, Tensor]) -> bytes:
    """Tensors as a safetensors file, which holds no code."""
    own = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    return safetensors.torch.save(own)


class _Weights(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, diagonal: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.detach().float().clone())
        self.bias = None if bias is None else nn.Parameter(bias.detach().float().clone())
        self.diagonal = diagonal

    def reset_parameters(self) -> None:
        if self.diagonal:
            nn.init.ones_(self.weight)
        else:
            nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))


class _Stacked(Mapped):
    """An operation whose function takes a whole batch along its first axis."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.function(*(x.squeeze(1) for x in inputs)).unsqueeze(1)


def _without_vmap(_: Node, node: Node) -> Node:
    """Pooling under `vmap` would be exported for one batch size only."""
    if not isinstance(node.op, Mapped):
        return node
    stacked, generator = _Stacked(node.op.function), torch.Generator().manual_seed(0)
    probes = [torch.randn(3, *source.shape, generator=generator) for source in node.inputs]
    with suppress(RuntimeError, IndexError, ValueError):
        if stacked(*probes).equal(node.op(*probes)):
            return replace(node, op=stacked)
    return node


class GraphModule(nn.Module):
    """A Network as a module that can be trained, whatever it was read from.

    Preprocessing that was marked as declared is left to the job, which applies it in front.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        stages = tuple(x for x in network.stages if x.note.code != "fixed-preprocessing")
        network = replace(network, stages=stages, nodes=rewrite(network.nodes, _without_vmap))
        self.layers = nn.ModuleList(
            _Weights(op.weight, op.bias, isinstance(op, Diagonal)) for op in network.layers
        )
        # A closure, so that copies of the module share the graph.
        self.bound: Callable[[Any], Network] = lambda weights: network.with_layers(
            [
                replace(op, weight=own.weight, bias=own.bias)
                for op, own in zip(network.layers, weights, strict=True)
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.bound(self.layers)(x)


def open_onnx(name: str, content: bytes, shape: Shape) -> ReadModel:
    """The model in `content`, read alone in an empty folder so that it can reach no side file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        path.write_bytes(content)
        return read_onnx(path, [shape])
