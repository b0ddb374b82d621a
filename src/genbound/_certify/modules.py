"""Any torch module: what `certify` puts around it, finding its layers, and a fresh copy of it."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from genbound._base.errors import InputError, reraise
from genbound._base.progress import track
from genbound._data.examples import Preprocessing
from genbound._models.evaluation import Probe
from genbound._models.model import SINGLE_EPSILON, seeded
from genbound._models.torch import zoo
from genbound._models.torch.module import evaluating
from genbound._network.found_layers import stored_tensors, tensors_in
from genbound._network.network import Network, Node, rewrite
from genbound._network.ops import Diagonal, Mapped, Shape

UNSTEADY = (
    "The model's answer for a row is not finite, is random, or depends on the other rows of the "
    "batch, as with BatchNorm without running statistics. No bound holds for such a model."
)
_BATCH_VALUES = 2**16


def in_batches(
    function: Callable[[Tensor], Tensor], x: Tensor, device: torch.device, doing: str = "Evaluating"
) -> Tensor:
    """`function` of every row of `x`, on `device`, a few rows at a time."""
    size = max(32, _BATCH_VALUES // x[0].numel()) * (16 if device.type == "cuda" else 1)
    with evaluating():
        first = function(x[:size].to(device))
        result = first.new_empty((len(x), *first.shape[1:]))
        result[:size] = first
        for start in track(range(size, len(x), size), doing):
            result[start : start + size] = function(x[start : start + size].to(device))
    return result


def check_steady(function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    """Refuse a function whose answer for a row depends on chance, or on the other rows."""

    def ask(rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return function(torch.tensor(rows)).reshape(len(rows), -1).cpu().numpy()

    rows = x.numpy()
    if Probe(ask, len(rows), SINGLE_EPSILON).check(rows, ask(rows), 0):
        raise InputError(UNSTEADY)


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


def distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    """The Euclidean one, over the weights of `second`. One that `first` lacks counts as zero."""
    gaps = [x.cpu() - (first[name].cpu() if name in first else 0) for name, x in second.items()]
    return float(torch.cat([gap.detach().flatten() for gap in gaps]).norm())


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


# Finding the dense and convolutional layers of any module, and running it with others in place.
#
# Calls are intercepted as torch makes them, so a layer is found however the module is written. A
# parameter that is used twice, or in any other way, belongs to no layer and keeps its value.


_AFFINE = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_PROBE_ROWS = 16
_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


@dataclass(frozen=True)
class LayerUse:
    """One use of a layer. `options` are a convolution's stride, padding, dilation and groups."""

    function: Callable[..., Tensor]
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    options: dict[str, Any]

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.function(x, weight, bias, **self.options)

    def each(self, weights: Tensor, biases: Tensor | None) -> Tensor:
        """The layer with its own weight and bias for each row of the batch."""
        rows, x = len(self.x), self.x
        if self.function is functional.linear:
            result: Tensor = x.reshape(rows, -1, x.shape[-1]) @ weights.mT
            result = result if biases is None else result + biases[:, None]
            return result.reshape(*x.shape[:-1], -1)
        options = self.options | {"groups": rows * self.options.get("groups", 1)}
        bias = None if biases is None else biases.flatten()
        result = self.function(x.flatten(0, 1)[None], weights.flatten(0, 1), bias, **options)
        return result.reshape(rows, -1, *result.shape[2:])


@dataclass(frozen=True)
class MovableLayer:
    """A layer that each example passes exactly once."""

    names: tuple[str, ...]
    """The names of its weight and, if it has one, its bias."""
    outputs: int
    positions: int
    """How often it is applied within one example, such as once for each pixel."""
    dense: bool


@dataclass(frozen=True)
class LayerSummary:
    """What a probe finds in a module."""

    layers: tuple[MovableLayer, ...]
    has_head: bool
    """Whether the last layer gives the logits."""
    gives_probabilities: bool
    multiplications: int
    """For one example, in all dense and convolutional layers."""


class Interceptor(TorchFunctionMode):
    """Gives each call of a dense or convolutional layer to `handle`."""

    def __init__(self, handle: Callable[[LayerUse], Tensor], uses: Counter[int] | None = None):
        super().__init__()
        self.handle, self.uses = handle, uses

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _AFFINE:
            named = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
            x, weight, bias = named.pop("input"), named.pop("weight"), named.pop("bias", None)
            result = self.handle(LayerUse(func, x, weight, bias, named))
        else:
            result = func(*args, **kwargs)
        if self.uses is not None and tensors_in(result):
            self.uses.update(map(id, tensors_in((args, kwargs))))
        return result


def find_layers(module: nn.Module, shape: Sequence[int]) -> LayerSummary:
    """Probe a module, in eval mode on the CPU, with random rows.

    Every bound treats examples one at a time, so a module whose answer for one row depends on
    chance or on the other rows is refused.
    """
    with seeded(0), torch.no_grad(), reraise(f"The model does not run on shape {tuple(shape)}"):
        x = torch.rand(_PROBE_ROWS, *shape)
        x[::2] *= 5  # The rows that are also run apart stand among others unlike them.
        check_steady(module, x)
        whole, part = _probe(module, x[:5]), _probe(module, x[1:4:2].contiguous())
    layers = tuple(layer for layer in whole.layers if layer in part.layers)
    has_head = whole.has_head and layers[-1:] == whole.layers[-1:]
    return LayerSummary(layers, has_head, whole.gives_probabilities, whole.multiplications)


def _probe(module: nn.Module, x: Tensor) -> LayerSummary:
    calls: list[tuple[LayerUse, Tensor]] = []
    uses: Counter[int] = Counter()

    def handle(call: LayerUse) -> Tensor:
        result = call(call.x, call.weight, call.bias)
        calls.append((call, result.clone()))
        return result

    with Interceptor(handle, uses):
        logits = module(x.clone())
    logits = logits.reshape(len(x), -1)
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    layers, multiplications, last = [], 0, None
    for call, result in calls:
        outputs = result.numel() // len(x)
        multiplications += outputs * call.weight[0].numel()
        own = [id(tensor) for tensor in (call.weight, call.bias) if tensor is not None]
        batched = len(call.x) == len(x) and call.x.ndim >= call.weight.ndim
        if batched and all(key in names and uses[key] == 1 for key in own):
            dense = call.function is functional.linear
            positions = outputs // len(call.weight)
            layers.append(MovableLayer(tuple(names[key] for key in own), outputs, positions, dense))
            last = result.reshape(len(x), -1)

    has_head = normalised = False
    if last is not None and last.shape == logits.shape:
        normalised = any(torch.allclose(p, logits) for p in (last.sigmoid(), last.softmax(1)))
        shifted = logits.shape[1] > 1 and torch.allclose(last.softmax(1), logits.softmax(1))
        has_head = normalised or shifted or torch.allclose(last, logits)
    sums_to_one = bool((logits >= 0).all()) and torch.allclose(logits.sum(1), torch.ones(len(x)))
    return LayerSummary(tuple(layers), has_head, normalised or sums_to_one, multiplications)


# A copy of the user's module that has forgotten its training, or a refusal where it has not.
#
# Copying a module does not copy what its functions close over, and initialising it afresh reaches
# only its registered parameters. So the copy is watched as it runs, and every tensor that it reads
# must be accounted for.


class SurvivingWeightsError(InputError):
    """The copy still reads a weight of the model that it was copied from."""


def fresh_copy(
    module: nn.Module, seed: int, shape: Sequence[int]
) -> tuple[nn.Module, tuple[str, ...]]:
    """`module`, initialised from `seed` alone, in eval mode on the CPU, and tried on `shape`.

    It comes with the names of what the seed does not give, which data may therefore have set.
    """
    fresh, other = (zoo.reinitialize(module, x).eval() for x in (seed, seed + 1))
    trained = [
        x.detach() for x in module.parameters() if not nn.parameter.is_lazy(x) and _varies(x)
    ]
    audit = _TensorAudit(other, trained)
    with seeded(0), torch.no_grad():
        x = torch.rand(2, *shape)
        audit.know(x)
        with audit:
            other(x)
        trainee = copy.deepcopy(other).train()
        audit.know_all(trainee)
        # A branch that only training takes is watched too. Training itself reports other faults.
        with suppress(RuntimeError, ValueError), audit:
            trainee(x)
    if audit.survivor is not None:  # The model may have caught the error itself.
        raise audit.survivor
    pairs = zip(fresh.named_parameters(), other.parameters(), strict=True)
    unmoved = [name for (name, a), b in pairs if _varies(a) and a.equal(b)]
    return fresh, (*zoo.kept_buffers(module), *unmoved, *dict.fromkeys(audit.outside))


class _TensorAudit(TorchDispatchMode):
    """Accounts for each tensor that a module reads, before the operation that reads it runs."""

    def __init__(self, module: nn.Module, trained: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trained = trained
        self.known: dict[int, Tensor] = {}  # Held, so that no other tensor takes their address.
        self.attributes: set[int] = set()
        self.outside: list[str] = []
        self.survivor: SurvivingWeightsError | None = None
        self.know_all(module)

    def know(self, tensors: Any) -> None:
        self.known |= {_address(tensor): tensor for tensor in tensors_in(tensors)}

    def know_all(self, module: nn.Module) -> None:
        self.know(list(module.parameters()))
        self.attributes |= set(map(_address, stored_tensors(module).values()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if _address(tensor) not in self.known:
                self._account_for(tensor)
        self.know(result := func(*args, **kwargs or {}))
        return result

    def _account_for(self, tensor: Tensor) -> None:
        shape = " × ".join(map(str, tensor.shape)) or "1"
        if isinstance(tensor, nn.Parameter) or any(_is_copy(tensor, x) for x in self.trained):
            self.survivor = SurvivingWeightsError(
                f"A new copy of the model still reads one of the old weights ({shape}), and so "
                "keeps what it has learned. That happens where forward reaches a layer through a "
                "lambda, a closure, a decorator, a global or a plain list. Make each layer an "
                "attribute or part of an nn.ModuleList, and call it through self."
            )
            raise self.survivor
        if tensor.numel() > 1 and _address(tensor) not in self.attributes:
            self.outside.append(f"a {shape} array that forward reads")
        self.know(tensor)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _varies(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and bool((tensor != tensor.flatten()[0]).any())


def _is_copy(tensor: Tensor, weight: Tensor) -> bool:
    if _address(tensor) == _address(weight):
        return True
    shapes = (tensor, tensor.T) if tensor.ndim == 2 else (tensor,)
    dense = tensor.layout == torch.strided
    return dense and any(x.shape == weight.shape and x.to(weight).equal(weight) for x in shapes)
