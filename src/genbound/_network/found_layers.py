"""A module's dense, convolutional and embedding layers, found by recording one call of it.

This needs no graph, so it works whatever else the module does. Nothing is folded.
"""

import logging
import math
import operator
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from functools import partial
from io import StringIO
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from genbound._base.errors import InputError, summary, trying
from genbound._models.model import seeded
from genbound._models.torch.module import Arguments, first_tensor, full_precision
from genbound._network.network import numbered
from genbound._network.ops import Affine, Dense, Embedding, NoRuleError, Shape, convolution

NO_LAYERS = (
    "No dense, convolutional or embedding layer was seen in the model. Those inside TorchScript "
    "cannot be seen: give the module itself."
)
_WEIGHT_SUFFIX = re.compile(
    r"\.(parametrizations\.weight\.\w+|weight(_orig|_mask|_[gv])?|running_mean)$"
)


class ExampleError(InputError):
    """The module fails on the example."""


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensors that are plain attributes, by every name they have."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules(remove_duplicate=False)
        for name, value in {**vars(part), **part._parameters, **part._buffers}.items()
        if isinstance(value, Tensor)
    }


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dictionaries, and in their subclasses."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [x for item in value for x in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def layer_name(path: str) -> str:
    """What to call a layer whose weight is, or is made of, the tensor at `path`."""
    return _WEIGHT_SUFFIX.sub("", path)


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


@contextmanager
def exporting() -> Iterator[None]:
    """Run in full precision, and hide the exporter's remarks, which users cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(StringIO()),
            full_precision(),
        ):
            yield
    finally:
        logging.disable(level)


@dataclass(frozen=True, eq=False)
class TensorSource:
    """How a tensor comes from a module: stored at a path, or by `function` from other tensors."""

    paths: tuple[str, ...]
    """The stored tensors that it is made of."""
    function: Callable[..., Any] | None = None
    arguments: tuple[Any, Any] = ((), {})
    output: int = 0

    def value(self, module: nn.Module) -> Any:
        """The tensor, from the module's present weights."""
        if self.function is None:
            return operator.attrgetter(self.paths[0])(module)
        args, kwargs = tree_map_only(TensorSource, lambda x: x.value(module), self.arguments)
        return tensors_in(self.function(*args, **kwargs))[self.output]


@dataclass(frozen=True)
class LayerSource:
    """One layer of a module. It holds no tensor, so it serves a copy of the module as well."""

    name: str
    weight: TensorSource
    bias: TensorSource | None
    input_shape: Shape
    """For one example. A dense layer's is (positions, features), and an embedding's likewise."""
    form: Callable[..., Affine]
    """It makes the layer from the arguments of `Affine`."""

    def layer(self, module: nn.Module, dtype: torch.dtype | None = None) -> Affine:
        """The layer with the module's present weights. Gradients flow back to its parameters."""
        weight = self.weight.value(module).to(dtype=dtype)
        bias = None if self.bias is None else self.bias.value(module).to(dtype=dtype)
        return self.form(self.name, weight, bias, self.input_shape, self.weight.paths)


@dataclass(frozen=True)
class FoundLayers:
    """A module's layers in order of use, and the names of the parameters that are in none."""

    sources: tuple[LayerSource, ...]
    others: tuple[str, ...]
    """Such as LayerNorm's, position tables, 3-D kernels, and weights that the call did not use.

    Matrices that are buffers or quantised count too, and parameters that the module does not own.
    """

    def layers(self, module: nn.Module, dtype: torch.dtype | None = None) -> list[Affine]:
        return [source.layer(module, dtype) for source in self.sources]


def find_layers(module: nn.Module, example: Any) -> FoundLayers:
    """The layers that a module applies to `example`. The module is left as it was.

    `example` is a batch (a tensor, a tuple of arguments or a dictionary of keywords), or the
    shape of one example, which is tried as floats and then as token ids. A weight that is used
    several times at one size, as in a recurrent cell, is one layer.
    """
    errors: list[Exception] = []
    for args, kwargs in _batches(module, example):
        rows = next((len(x) for x in tensors_in((args, kwargs)) if x.ndim), 1)
        with trying(errors), torch.no_grad(), not_training(module), seeded(0), parametrize.cached():
            with (recorder := _Recorder(module, rows)):
                module(*args, **kwargs)
            return recorder.found()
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


class _Use(NamedTuple):
    """A tensor that was applied as a layer's weight to a batch of this shape."""

    weight: Tensor
    bias: Tensor | None
    batch: Shape
    form: Callable[..., Affine] = Dense
    transposed: bool = False
    """Whether a matrix is stored as inputs × outputs."""


class _Recorder(TorchFunctionMode):
    """Notes each use of a weight in a layer, and how weights were computed from stored tensors."""

    def __init__(self, module: nn.Module, rows: int) -> None:
        super().__init__()
        self._module, self._rows, stored = module, rows, stored_tensors(module)
        for path, part in module.named_modules():
            for name in getattr(part, "parametrizations", ()):
                stored[f"{path}.{name}".lstrip(".")] = getattr(part, name)
        self._weights: dict[Any, TensorSource] = {
            x: TensorSource((path,)) for path, x in reversed(stored.items())
        }
        """The tensors that are stored in the module, or computed from those alone."""
        self._layers: dict[tuple[Any, ...], LayerSource] = {}
        self._names: Counter[str] = Counter()
        self._unregistered: dict[Tensor, None] = {}
        """Parameters that were read but are not the module's, such as those in a plain list."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, weights = kwargs or {}, self._weights
        if func is functional.embedding:
            kwargs = kwargs | {"max_norm": None}  # It would rescale the table in place.
        result, tensors = func(*args, **kwargs), tensors_in((args, kwargs))
        others = [x for x in tensors if x not in weights]
        self._unregistered |= {x: None for x in others if isinstance(x, nn.Parameter)}
        if tensors and not others:
            paths = tuple(dict.fromkeys(path for x in tensors for path in weights[x].paths))
            arguments = tree_map_only(Tensor, weights.get, (args, kwargs))
            for index, output in enumerate(tensors_in(result)):
                weights.setdefault(output, TensorSource(paths, func, arguments, index))
        elif func is functional.pad:
            result.genbound_padding = _padding(*args, **kwargs)
        # A product of two weights makes a weight, as in LoRA, and is no layer.
        if func in _USES and (others or func not in (*_PRODUCTS, torch.addmm)):
            for use in _USES[func](*args, **kwargs):
                self._add_layer(use)
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and tensors and (written := weights.get(tensors[0])) and written.function:
            # The recorded computation no longer gives this tensor, nor any view of it.
            stale = set(written.paths).intersection
            self._weights = {
                x: y for x, y in weights.items() if not (y.function and stale(y.paths))
            }
        return result

    def _add_layer(self, use: _Use) -> None:
        weight, bias = self._weights.get(use.weight), self._weights.get(use.bias)
        key = weight, use.batch, repr(use.form), use.transposed
        if weight is None or key in self._layers:
            return
        if use.transposed:
            weight = TensorSource(weight.paths, torch.t, ((weight,), {}))
        # What a table of positions gives for one row serves the whole batch.
        rows = 1 if use.batch[0] == 1 and use.form is Embedding else self._rows
        axes = use.weight.ndim - 1
        shape = (max(1, math.prod(use.batch[:-axes]) // rows), *use.batch[-axes:])
        name = layer_name(weight.paths[0]).removesuffix("_mask")
        with suppress(NoRuleError):
            use.form(name, use.weight, use.bias, shape, ())  # Some convolutions have no rule.
            self._layers[key] = LayerSource(
                numbered(name, self._names), weight, bias, shape, use.form
            )

    def found(self) -> FoundLayers:
        """The layers of the call that was recorded."""
        parts = (part for x in self._layers.values() for part in (x.weight, x.bias) if part)
        counted = {path for part in parts for path in part.paths}
        others = [x for x in _weight_names(self._module) if not counted & {x, _made_into(x)}]
        sizes = (" × ".join(map(str, x.shape)) or "1" for x in self._unregistered)
        others += [f"an unregistered {size} weight" for size in sizes]
        return FoundLayers(tuple(self._layers.values()), tuple(others))


def _made_into(path: str) -> str:
    """The weight that pruning, normalisation or a parametrisation makes of the tensor at `path`."""
    return re.sub(r"parametrizations\.([^.]*).*|_(?:orig|mask|g|v)$", r"\1", path)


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


# Each function below has the signature of the torch function whose uses of weights it lists.


def _padding(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """What a convolution needs to take this padding over."""
    return None if value else (tuple(pad), mode.replace("constant", "zeros"))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Iterator[_Use]:
    if weight.ndim == 2:
        yield _Use(weight, bias, input.shape)


def _product(input: Tensor, other: Any = None, *, mat2: Any = None, **_: Any) -> Iterator[_Use]:
    right = mat2 if other is None else other
    if right.ndim == 2:
        yield _Use(right, None, input.shape, transposed=True)
    if input.ndim == 2:
        yield _Use(input, None, (right.numel() // input.shape[1], input.shape[1]))


def _added_product(input: Tensor, mat1: Tensor, mat2: Tensor, **_: Any) -> Iterator[_Use]:
    right, left = _product(mat1, mat2)
    yield right._replace(bias=input if input.shape == mat2.shape[1:] else None)
    yield left


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> Iterator[_Use]:
    yield _Use(weight, None, (*input.shape, len(weight)), Embedding, transposed=True)


def _conv(
    names: Sequence[str], input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any
) -> Iterator[_Use]:
    settings = {"output_padding": 0} if "output_padding" in names else {}
    settings |= dict(zip(names, args, strict=False)) | kwargs
    padding = getattr(input, "genbound_padding", None)
    yield _Use(weight, bias, input.shape, partial(_convolution, settings, padding))


def _convolution(settings: dict[str, Any], padding: Any, *fields: Any) -> Affine:
    layer = convolution(*fields, **settings)
    return (padding and layer.after_padding(*padding)) or layer


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Iterator[_Use]:
    packed, biases, out_weight, out_bias = args[2], args[3], args[8], args[9]
    if kwargs.get("use_separate_proj_weight"):
        for x, letter in zip((query, key, value), "qkv", strict=True):
            yield from _linear(x, kwargs[f"{letter}_proj_weight"])
    else:
        yield from _linear(query, packed, biases)
    yield from _linear(query, out_weight, out_bias)


def _recurrent(input: Tensor, *args: Any, cell: bool = False) -> Iterator[_Use]:
    """Each matrix of a recurrent layer, with its gates stacked as torch stores them."""
    lists = [x for x in args if isinstance(x, list | tuple)]
    weights = [x for x in (args[1:] if cell else lists[-1]) if x is not None]
    biases = [x for x in weights if x.ndim == 1]
    for matrix in (x for x in weights if x.ndim == 2):
        bias = biases.pop(0) if biases and len(biases[0]) == len(matrix) else None
        yield _Use(matrix, bias, (*input.shape[:-1], matrix.shape[1]))


_PLAIN = partial(_conv, ("stride", "padding", "dilation", "groups"))
_TRANSPOSED = partial(_conv, ("stride", "padding", "output_padding", "groups", "dilation"))
_CELLS = (torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell)
_PRODUCTS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_USES: dict[Any, Callable[..., Iterator[_Use]]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding,
    functional.multi_head_attention_forward: _attention,
    torch.addmm: _added_product,
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys((torch.conv1d, torch.conv2d), _PLAIN),
    **dict.fromkeys((torch.conv_transpose1d, torch.conv_transpose2d), _TRANSPOSED),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _recurrent),
    **dict.fromkeys(_CELLS, partial(_recurrent, cell=True)),
}
