"""A module's dense, convolutional and embedding layers, found by recording one call of it."""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from genbound._base.errors import InputError, summary, trying
from genbound._models.kinds.module import Arguments, first_tensor
from genbound._models.torch.devices import seeded
from genbound._network.affine import Affine, Dense, Embedding, Window, convolution, torch_window
from genbound._network.ops import NoRuleError, Shape

_WEIGHT_SUFFIX = re.compile(
    r"\.(parametrizations\.weight\.\w+|weight(_orig|_mask|_[gv])?|running_mean)$"
)


def stored_tensor(module: nn.Module, path: str) -> Tensor:
    """The tensor at a dotted path. Gradients flow from it to the parameters that it is made of.

    Pruning and the older weight and spectral normalisation leave the weight of the last call in
    its place, so theirs is computed afresh.
    """
    place, _, name = path.rpartition(".")
    owner = operator.attrgetter(place)(module) if place else module
    for hook in getattr(owner, "_forward_pre_hooks", {}).values():
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return hook.apply_mask(owner)  # type: ignore[no-any-return]
        if isinstance(hook, WeightNorm) and hook.name == name:
            return hook.compute_weight(owner)  # type: ignore[no-any-return]
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return hook.compute_weight(owner, do_power_iteration=False)
    tensor: Tensor = getattr(owner, name)
    return tensor


def layer_name(path: str) -> str:
    """What to call a layer whose weight is, or is made of, the tensor at `path`."""
    return _WEIGHT_SUFFIX.sub("", path)


# Which weights each of torch's functions applies as a layer, and to what.
#
# An activation arrives here as a tensor on the meta device, which has only its shape.


@dataclass(frozen=True)
class Use:
    """A tensor that was applied as a layer's weight to a batch of shape `batch`."""

    weight: Tensor
    bias: Tensor | None
    batch: Shape
    form: Window | type[Dense] = Dense
    transposed: bool = False


def padding_of(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> tuple[Shape, tuple[int, ...], str] | None:
    """What a convolution needs to take this padding over."""
    return None if value else (tuple(input.shape), tuple(pad), mode.replace("constant", "zeros"))


# Each function below has the signature of the torch function whose uses it lists.


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Iterator[Use]:
    if weight.ndim == 2:
        yield Use(weight, bias, tuple(input.shape))


def _product(
    input: Tensor, other: Tensor | None = None, *, mat2: Any = None, bias: Any = None, **_: Any
) -> Iterator[Use]:
    right = mat2 if other is None else other
    if right.ndim == 2 and input.is_meta:
        yield Use(right, bias, tuple(input.shape), transposed=True)
    if input.ndim == 2 and right.is_meta:
        yield Use(input, None, (right.numel() // input.shape[1], input.shape[1]))


def _added_product(input: Tensor, mat1: Tensor, mat2: Tensor, **_: Any) -> Iterator[Use]:
    return _product(mat1, mat2, bias=input if input.shape == mat2.shape[1:] else None)


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Iterator[Use]:
    yield Use(weight, None, (*input.shape, len(weight)), Embedding, transposed=True)


def _conv(
    names: Sequence[str], input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
) -> Iterator[Use]:
    given = dict.fromkeys({"output_padding"}.intersection(names), 0)
    window = torch_window(weight.shape[2:], **given | dict(zip(names, args, strict=False)) | kwargs)
    shape = tuple(input.shape)
    if padded := getattr(input, "genbound_padding", None):
        whole = window.after_padding(*padded[1:])
        shape, window = (shape, window) if whole is None else (padded[0], whole)
    yield Use(weight, bias, (1, *shape)[-weight.ndim :], window)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Iterator[Use]:
    packed, biases, out_weight, out_bias = args[2], args[3], args[8], args[9]
    if kwargs.get("use_separate_proj_weight"):
        for x, letter in zip((query, key, value), "qkv", strict=True):
            yield from _linear(x, kwargs[f"{letter}_proj_weight"])
    else:
        yield from _linear(query, packed, biases)
    yield from _linear(query, out_weight, out_bias)


def _recurrent(input: Tensor, *args: Any, cell: bool = False) -> Iterator[Use]:
    """Each matrix of a recurrent layer, with its gates stacked as torch stores them."""
    lists = [x for x in args if isinstance(x, list | tuple)]
    weights = [x for x in (args[1:] if cell else lists[-1]) if x is not None]
    biases = [x for x in weights if x.ndim == 1]
    for matrix in (x for x in weights if x.ndim == 2):
        bias = biases.pop(0) if biases and len(biases[0]) == len(matrix) else None
        yield Use(matrix, bias, (*input.shape[:-1], matrix.shape[1]))


_PLAIN = partial(_conv, ("stride", "padding", "dilation", "groups"))
_TRANSPOSED = partial(_conv, ("stride", "padding", "output_padding", "groups", "dilation"))
USES: dict[Any, Callable[..., Iterator[Use]]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding,
    functional.multi_head_attention_forward: _attention,
    torch.addmm: _added_product,
    **dict.fromkeys(
        (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), _product
    ),
    **dict.fromkeys((torch.conv1d, torch.conv2d), _PLAIN),
    **dict.fromkeys((torch.conv_transpose1d, torch.conv_transpose2d), _TRANSPOSED),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrent),
    **dict.fromkeys(
        (torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
        partial(_recurrent, cell=True),
    ),
}


# A module's dense, convolutional and embedding layers, found by recording one call of it.
#
# It needs no graph, so it works whatever else the module does. Nothing is folded.


class ExampleError(InputError):
    """The module fails on the example."""


NO_LAYERS = (
    "No dense, convolutional or embedding layer was seen in the model. Those inside TorchScript "
    "cannot be seen: give the module itself."
)


@dataclass(frozen=True, eq=False)
class TensorSource:
    """How a tensor comes from a module: stored at `path`, or by `function` from other tensors."""

    path: str = ""
    function: Callable[..., Any] | None = None
    arguments: tuple[Any, Any] = ((), {})
    output: int = 0

    def value(self, module: nn.Module) -> Tensor:
        """The tensor, from the module's present weights."""
        if self.function is None:
            return stored_tensor(module, self.path)
        args, kwargs = tree_map_only(TensorSource, lambda x: x.value(module), self.arguments)
        result: Tensor = tree_leaves(self.function(*args, **kwargs))[self.output]
        return result

    def paths(self) -> tuple[str, ...]:
        """The stored tensors that it is made of."""
        parts = [x.paths() for x in tree_leaves(self.arguments) if isinstance(x, TensorSource)]
        return tuple(dict.fromkeys(sum(parts, (self.path,) if self.path else ())))


@dataclass(frozen=True)
class LayerSource:
    """One layer of a module. It holds no tensor, so it serves a copy of the module as well."""

    name: str
    weight: TensorSource
    bias: TensorSource | None
    input_shape: Shape
    """For one example. A dense layer's is (positions, features), and an embedding's likewise."""
    form: Window | type[Dense]
    transposed: bool = False
    """Whether a matrix is stored as inputs × outputs."""

    def layer(self, module: nn.Module, dtype: torch.dtype | None = None) -> Affine:
        """The layer with the module's present weights. Gradients flow back to its parameters."""
        weight = self.weight.value(module).to(dtype=dtype)
        bias = None if self.bias is None else self.bias.value(module).to(dtype=dtype)
        paths = self.weight.paths()
        if isinstance(self.form, Window):
            return convolution(self.name, weight, bias, self.input_shape, self.form, paths)
        return self.form(
            name=self.name,
            weight=weight.T if self.transposed else weight,
            bias=bias,
            input_shape=self.input_shape,
            parameters=paths,
        )


@dataclass(frozen=True)
class FoundLayers:
    """A module's layers in order of use, and the names of the parameters that are in none."""

    sources: tuple[LayerSource, ...]
    others: tuple[str, ...]
    """Such as LayerNorm's, position tables, 3-D kernels, and weights that the call did not use.

    Matrices that are buffers or quantised count too, and parameters that the module does not own.
    """

    def layers(self, module: nn.Module, dtype: torch.dtype | None = None) -> list[Affine]:
        """Each layer with the module's present weights."""
        return [source.layer(module, dtype) for source in self.sources]


def find_layers(module: nn.Module, example: Any) -> FoundLayers:
    """The layers that a module applies to `example`. The module is left as it was.

    `example` is a batch (a tensor, a tuple of arguments or a dictionary of keywords), or the
    shape of one example, which is tried as floats and then as token ids. A weight that is used
    several times at one size, as in a recurrent cell, is one layer.
    """
    errors: list[Exception] = []
    for args, kwargs in _batches(module, example):
        rows = next((len(x) for x in tree_leaves((args, kwargs)) if getattr(x, "ndim", 0)), 1)
        with torch.no_grad(), not_training(module), seeded(0), parametrize.cached():
            recorder = _CallRecorder(_stored(module))
            failed = len(errors)
            with trying(errors), recorder:
                module(*args, **kwargs)
            if len(errors) > failed:
                continue
            recorder.stored |= _stored(module)  # Hooks make their weights during the call.
        return _found_layers(module, recorder, rows)
    message = f"The model does not run on the example: {summary(errors[0])}."
    raise ExampleError(message) from errors[0]


def _batches(module: nn.Module, example: Any) -> list[Arguments]:
    if isinstance(example, Arguments):
        return [example]
    if isinstance(example, Mapping):
        return [Arguments((), dict(example))]
    if not isinstance(example, Sequence):
        return [Arguments((example,), {})]
    if not all(isinstance(size, int) for size in example):
        return [Arguments(tuple(example), {})]
    like = first_tensor(module)
    return [
        Arguments((like.new_ones(rows, *example, dtype=kind),), {})
        for kind in (like.dtype, torch.long)
        for rows in (1, 2)
    ]


@contextmanager
def not_training(module: nn.Module) -> Iterator[None]:
    """Clear the `training` flags inside the block. A module's own `eval` may change its weights."""
    training = [part for part in module.modules() if getattr(part, "training", False)]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


def _stored(module: nn.Module) -> dict[Tensor, str]:
    """Every tensor that the module keeps under a name, parametrised and pruned weights too."""
    named: list[tuple[str, Any]] = [*module.named_parameters(), *module.named_buffers()]
    for path, part in module.named_modules():
        made = {name: getattr(part, name) for name in getattr(part, "parametrizations", ())}
        named += [(f"{path}.{name}".lstrip("."), x) for name, x in (vars(part) | made).items()]
    return {x: path for path, x in reversed(named) if isinstance(x, Tensor)}


class _CallRecorder(TorchFunctionMode):
    """Notes each call of a function that applies a weight, and how weights were computed."""

    def __init__(self, stored: dict[Tensor, str]) -> None:
        super().__init__()
        self.stored = stored
        self.calls: list[tuple[Callable[..., Iterator[Use]], Any, Any]] = []
        self.unregistered: dict[Tensor, None] = {}
        """Parameters that were read but are not the module's, such as those in a plain list."""
        self._made: dict[Tensor, TensorSource] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding:
            kwargs = kwargs | {"max_norm": None}  # It would rescale the table in place.
        result = func(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        self.unregistered |= {
            x: None for x in tensors if isinstance(x, nn.Parameter) and x not in self.stored
        }
        if func in USES:
            kept_args, kept_kwargs = tree_map(self._kept, (args, kwargs))
            self.calls.append((USES[func], kept_args, kept_kwargs))
        if func is functional.pad and not self._is_weight(tensors[0]):
            result.genbound_padding = padding_of(*args, **kwargs)
        elif tensors and all(map(self._is_weight, tensors)):
            for index, output in enumerate(tree_leaves(result)):
                if isinstance(output, Tensor) and not self._is_weight(output):
                    self._made[output] = TensorSource("", func, (args, kwargs), index)
        if tensors and _writes(func):  # Its recorded source would be stale.
            self._made.pop(tensors[0], None)
        return result

    def source_of(self, tensor: Tensor) -> TensorSource | None:
        """How the module gives this tensor, unless it depends on the input."""
        if tensor in self.stored:
            return TensorSource(self.stored[tensor])
        if (made := self._made.get(tensor)) is None:
            return None
        arguments = tree_map_only(Tensor, lambda x: self.source_of(x) or x, made.arguments)
        known = not any(isinstance(x, Tensor) for x in tree_leaves(arguments))
        return replace(made, arguments=arguments) if known else None

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor in self.stored or tensor in self._made

    def _kept(self, value: Any) -> Any:
        """An argument, with an activation's values let go and its shape kept."""
        if not isinstance(value, Tensor) or self._is_weight(value):
            return value
        shape_only = torch.empty(value.shape, device="meta")
        vars(shape_only).update(vars(value))
        return shape_only


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def _found_layers(module: nn.Module, recorder: _CallRecorder, rows: int) -> FoundLayers:
    sources: dict[tuple[Any, ...], LayerSource] = {}
    names: Counter[str] = Counter()
    for use in (use for uses, args, kwargs in recorder.calls for use in uses(*args, **kwargs)):
        weight = recorder.source_of(use.weight)
        key = id(use.weight), use.batch, repr(use.form), use.transposed
        if weight is None or key in sources:
            continue
        # What a table of positions gives for one row serves the whole batch.
        examples = 1 if use.batch[0] == 1 and use.form is Embedding else rows
        if isinstance(use.form, Window):
            shape = (max(1, use.batch[0] // examples), *use.batch[1:])
        else:
            shape = (max(1, math.prod(use.batch[:-1]) // examples), use.batch[-1])
        name = layer_name(weight.paths()[0])
        names[name] += 1
        name += f"#{names[name]}" if names[name] > 1 else ""
        bias = None if use.bias is None else recorder.source_of(use.bias)
        source = LayerSource(name, weight, bias, shape, use.form, use.transposed)
        try:
            with torch.no_grad(), not_training(module):
                source.layer(module)
        except NoRuleError:
            continue
        sources[key] = source
    unregistered = [
        f"an unregistered {' × '.join(map(str, x.shape)) or 1} weight"
        for x in recorder.unregistered
    ]
    return FoundLayers(
        tuple(sources.values()), (*_others(module, list(sources.values())), *unregistered)
    )


def _others(module: nn.Module, sources: Sequence[LayerSource]) -> tuple[str, ...]:
    paths = {path for x in sources for part in (x.weight, x.bias) if part for path in part.paths()}

    def counted(name: str) -> bool:
        place, parametrised, rest = name.partition("parametrizations.")
        made = place + rest.partition(".")[0] if parametrised else name.rpartition("_")[0]
        hooked = parametrised or name.endswith(("_orig", "_mask", "_g", "_v"))
        return name in paths or (bool(hooked) and made in paths)

    return tuple(name for name in _weight_names(module) if not counted(name))


def _weight_names(module: nn.Module) -> Iterator[str]:
    """The parameters, and the matrices that a module keeps in another form."""
    yield from (name for name, _ in module.named_parameters())
    for name, buffer in module.named_buffers():
        is_matrix = sum(size > 1 for size in buffer.shape) > 1
        if is_matrix and buffer.dtype not in (torch.bool, torch.int64):  # No mask or index.
            yield name
    for path, part in module.named_modules():
        if isinstance(getattr(part, "_packed_params", None), torch.ScriptObject):
            yield path
