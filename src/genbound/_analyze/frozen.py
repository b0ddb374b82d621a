"""Cutting a model into a frozen front and a trained tail, whose data is the front's output.

A module is cut by following its calls to torch. Every tensor is marked by whether the input and
whether a trained tensor reached it. The calls that a trained tensor reached are the tail, and what
they take from the rest of the module is the features. An ONNX file is cut by comparing its graph
with that of the initialisation.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import ScriptObject, Tensor, jit, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from genbound._base.errors import argument
from genbound._base.text import listing
from genbound._data.examples import Examples, bind
from genbound._data.labels import Array
from genbound._data.rows import read_pair
from genbound._data.sample import Sample
from genbound._models.answers import Answers
from genbound._models.evaluation import arguments
from genbound._models.model import Path, UserModel, in_pieces_of, select
from genbound._models.onnx_model import Feeds, OnnxModel, reads
from genbound._models.predictor import Predictor
from genbound._models.torch.module import Arguments, TorchModule
from genbound._network.found_layers import stored_tensors, tensors_in
from genbound._network.onnx_reader import computing, varying_with
from genbound._network.onnx_writer import PREPROCESSED
from genbound._network.ops import NoRuleError

MOST_VALUES = 2**29
"""Features are held in memory."""

_NOTHING_TRAINED = "the initialisation holds the trained model's own tensors"
_SEVERAL_ARRAYS = "the trained part takes more than one array of features"


@dataclass(frozen=True, kw_only=True)
class Cut:
    """The model is `tail` on what `front` gives, and the front holds nothing that was trained."""

    front: Callable[[Any], Array]
    """From the model's argument to the features of each example, and perhaps of a few more."""
    first: Array
    """The features of the first rows."""
    tail: UserModel
    initial: UserModel | None
    """The tail with the initialisation's tensors, if it has them all."""
    has_weights: bool
    """Whether the front has weights, which are then those of the initialisation."""
    changed: Sequence[str]
    """The tail's stored tensors that differ from the initialisation's."""

    def examples(self, predictor: Predictor, sample: Sample, answers: Answers) -> Examples:
        """One pass of the front over a sample that the model has answered."""
        x = np.empty((sample.n, *self.first.shape[1:]), np.result_type(self.first, np.float32))
        with predictor.model.running():
            for rows, given in arguments(predictor, sample, "Frozen part"):
                found = self.front(given)[: rows.stop - rows.start]
                if found.shape != x[rows].shape:
                    raise no_cut(self.changed, "the features are not of one shape for every row")
                x[rows] = found
        features = read_pair(x.reshape(len(x), -1), answers.truth, sample.name)
        outputs = len(answers.classes)
        return bind(features, outputs=outputs, model_classes=range(outputs))


def find_cut(predictor: Predictor, init: UserModel | None, from_state: bool) -> Cut | None:
    """Where the frozen part ends. `None` for a kind of model that has none.

    Raises `NoRuleError` if nothing but a scale stands before the tail, or the tail is not one
    piece. `from_state` says that `init` is a copy of the model that was given a state dict, so that
    its other attributes show nothing.
    """
    model, feed = predictor.model, predictor.first_feed
    with model.running():
        if isinstance(model, TorchModule) and not isinstance(model.source, jit.ScriptModule):
            start = init.source if isinstance(init, TorchModule) else None
            return _cut_module(model, feed.example(), feed.output, start, from_state)
        if isinstance(model, OnnxModel) and isinstance(init, OnnxModel):
            return _cut_onnx(model, feed.example(), init)
    return None


def no_cut(changed: Sequence[str], detail: str = "") -> NoRuleError:
    """Why the trained part cannot be set apart, with the first tensors that it holds."""
    moved = f"training changed {listing(changed, 2)}" if changed else ""
    return NoRuleError("; ".join(filter(None, (moved, detail))) or "no part is")


def _cut_module(
    model: TorchModule, first: Arguments, output: Path, init: nn.Module | None, from_state: bool
) -> Cut:
    module = model.source
    ours, theirs = stored_tensors(module), {} if init is None else stored_tensors(init)
    if init is not None and from_state:
        theirs = {name: theirs[name] for name in _shown_by_a_state_dict(init) & theirs.keys()}
    same = {name for name, x in ours.items() if name in theirs and _same_bits(x, theirs[name])}
    arrays = _check_attributes(module, None if from_state else init, lambda: model.call(first))
    frozen = set(same)

    def traces(rows: Arguments) -> list[_Trace]:
        calls = [rows]
        if model.batch:
            calls = [Arguments((x,), {}) for x in in_pieces_of(model.batch, rows.args[0])]
        return [_Trace(module, call, output, frozen, arrays) for call in calls]

    trace = traces(first)[0]
    while trace.entering.scales & frozen:  # A scale just before the tail may have been fitted.
        frozen -= trace.entering.scales
        trace = traces(first)[0]
    stored = list(trace.stored.values())
    changed = [name for name in stored if name not in same and init is not None]
    if not trace.functions and ours:
        raise NoRuleError(_NOTHING_TRAINED)
    if not trace.entering.transformed and len(trace.features) < 2:
        raise no_cut(changed)

    def front(rows: Arguments) -> Array:
        found = traces(rows)
        joined = torch.cat([again.only_features(changed) for again in found]).cpu()
        if any(again.functions != trace.functions for again in found):
            raise NoRuleError("the model's last steps differ from batch to batch")
        return (joined if joined.dtype == torch.float64 else joined.float()).numpy()

    def tail(tensors: Mapping[str, Tensor]) -> TorchModule:
        part, features = _Tail(trace, tensors), trace.only_features(changed)
        return TorchModule(part, model.name, 0 if part.takes_any_rows(features) else len(features))

    fits = all(name in theirs and theirs[name].shape == ours[name].shape for name in stored)
    return Cut(
        front=front,
        first=front(first),
        tail=tail(ours),
        initial=tail(theirs) if fits and not trace.foreign else None,
        has_weights=any(_is_weight(module, name, ours[name]) for name in trace.used_in_front),
        changed=changed,
    )


def _library_of(module: nn.Module, tensor: str) -> str:
    return type(module.get_submodule(tensor.rpartition(".")[0])).__module__.partition(".")[0]


def _is_weight(module: nn.Module, name: str, x: Tensor) -> bool:
    """Whether it is of a kind that learns. The buffers of genbound's fixed features are not."""
    return isinstance(x, nn.Parameter) or (x.ndim > 1 and _library_of(module, name) != "genbound")


def _shown_by_a_state_dict(init: nn.Module) -> set[str]:
    """A state dict leaves out some buffers. Of those, tables of positions and the like count."""
    shown = set(init.state_dict())
    for name, x in init.named_buffers():
        # A buffer of the user's own could as well be the columns that a search picked.
        known = _library_of(init, name) in ("genbound", "timm", "torchvision", "transformers")
        if name in shown or x.is_floating_point():
            continue
        if known or torch.equal(x.flatten().cpu().long(), torch.arange(x.numel())):
            shown.add(name)
    return shown


def _same_bits(ours: Tensor, theirs: Tensor) -> bool:
    plain = ours.layout == theirs.layout == torch.strided and not (ours.is_meta or theirs.is_meta)
    return plain and ours.dtype == theirs.dtype and torch.equal(ours, theirs.to(ours.device))


def shared_weights(module: Any, init: Any) -> str:
    """Why `init` shows nothing, if some but not all of the module's weights are its very own.

    Such a tensor equals itself, however much training has changed it. `state_dict()` shares all.
    """
    if not isinstance(module, nn.Module):
        return ""
    held = [*init.parameters(), *init.buffers()] if isinstance(init, nn.Module) else init
    places = {_address(x) for x in tree_leaves(held)} - {0}
    weights = dict(module.named_parameters())
    statistics = {name: x for name, x in module.named_buffers() if "running_" in name}
    shared = [name for name, x in (weights | statistics).items() if _address(x) in places]
    if not shared or weights.keys() <= set(shared):
        return ""
    return f"{argument('init')} shares the memory of {shared[0]} with the trained model"


def _address(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return value.data_ptr() if isinstance(value, Tensor) and value.layout == torch.strided else 0


_BOOKKEEPING = frozenset(vars(nn.Module()))
_MOST_SETTINGS = 16
"""A list or dictionary with more floats than this is data."""


def _check_attributes(
    module: nn.Module, init: nn.Module | None, run: Callable[[], Any]
) -> set[int]:
    """Raise `NoRuleError` if `run` reads an attribute that is no tensor and may have been fitted.

    Those are numbers that differ from `init`'s, and data that it does not hold. Returns the ids of
    the arrays that it does hold.
    """
    twins = {} if init is None else dict(init.named_modules())
    arrays: set[int] = set()
    for path, part in module.named_modules():
        ours, theirs = vars(part), vars(twins[path]) if path in twins else {}
        for key, value in list(ours.items()):
            leaves = [] if key in _BOOKKEEPING else tree_leaves(value)
            numbers = [x for x in leaves if isinstance(x, Real) and not isinstance(x, bool)]
            floats = sum(isinstance(x, float | np.floating) for x in numbers)
            data = floats > _MOST_SETTINGS or any(_is_array(x) or hasattr(x, "fit") for x in leaves)
            compared = numbers and path in twins and not type(part).__module__.startswith("torch.")
            if not (data or compared):
                continue
            if key in theirs and _same_value(value, theirs[key]):
                arrays.update(id(x) for x in leaves if _is_array(x))
                continue
            ours[key] = object()  # A model that reads the attribute fails on this value.
            try:
                run()
            except Exception:
                raise NoRuleError(
                    f"the model reads {f'{path}.{key}'.lstrip('.')}, and {argument('init')} does "
                    "not show that it was the same before training"
                ) from None
            finally:
                ours[key] = value
    return arrays


def _same_value(ours: Any, theirs: Any) -> bool:
    """An estimator is never shown to be the same. Tensors are left to the tracing."""
    (first, outline), (second, other) = tree_flatten(ours), tree_flatten(theirs)
    return outline == other and all(
        isinstance(a, Tensor) or (not hasattr(a, "fit") and np.array_equal(a, b))
        for a, b in zip(first, second, strict=True)
    )


def _is_array(value: Any) -> bool:
    """Whether it holds many numbers without being a tensor, as quantised weights do too."""
    foreign = hasattr(type(value), "__array__") and not isinstance(value, Tensor | np.generic)
    return foreign or isinstance(value, ScriptObject)


_DESCRIBING = {
    *("__get__", "__len__", "size", "dim", "numel", "stride", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex"),
}
_ARRANGING = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "detach"),
    *("to", "float", "double", "dropout"),
}
_SCALING = {"add", "sub", "rsub", "mul", "div", "truediv", "neg", "batch_norm"}


class _Origin(NamedTuple):
    """The mark on a tensor: whether it varies with the input, and depends on a trained tensor."""

    varies: bool = False
    trained: bool = False
    transformed: bool = False
    """Whether more was done to the input than arranging and scaling it."""
    scales: frozenset[str] = frozenset()
    """The stored tensors that a constant is made of, or that have scaled or shifted a varying
    tensor since anything else was done to it."""


class _Slot:
    """It stands for one tensor of the tail: the features, a constant or a call's result."""


class _Trace(TorchFunctionMode):
    """One call of a module, with the calls of its tail recorded.

    Every tensor counts as trained but those named in `frozen` and those made during the call.
    Before the tail, only the arrays with the ids `arrays` may be read.
    """

    def __init__(
        self, module: nn.Module, call: Arguments, output: Path, frozen: set[str], arrays: set[int]
    ) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in stored_tensors(module).items()}
        self.frozen, self.arrays, self.obstacle = frozen, arrays, ""
        self.marks: Any = WeakIdKeyDictionary()
        self.marks.update((tensor, _Origin(varies=True)) for tensor in tensors_in(call))
        self.slots: Any = WeakIdKeyDictionary()
        # The tail's calls, with their arguments and results as slots, and what they start from.
        self.functions: list[Callable[..., Any]] = []
        self.wiring: list[tuple[Any, list[_Slot]]] = []
        self.features: dict[_Slot, Tensor] = {}
        self.constants: dict[_Slot, Tensor] = {}
        self.stored: dict[_Slot, str] = {}
        self.entering = _Origin()  # This is the mark of the features.
        self.foreign = False  # Whether the tail holds a tensor that has no name in the module.
        self.used_in_front: set[str] = set()
        # The submodules that are running, that read a varying value, and that run some of the tail.
        self.running: list[str] = []
        self.reading: set[str] = set()
        self.around_tail: set[str] = set()
        with ExitStack() as hooks:
            for name, part in module.named_modules():
                if isinstance(part, jit.ScriptModule):
                    raise NoRuleError(f"{name} is TorchScript, whose steps cannot be followed")
                enter = partial(self._enter, name or type(module).__name__)
                hooks.enter_context(part.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(part.register_forward_hook(self._leave, always_call=True))
            with self:
                answer = select(module(*call.args, **call.kwargs), output)
        self.answer = self.slots.get(answer) if isinstance(answer, Tensor) else None
        # A branch inside a submodule that ends before the tail can change only the features.
        if branching := self.reading & self.around_tail:
            self.obstacle = f"{min(branching)} reads a tensor's values, and may branch on them"

    def only_features(self, changed: Sequence[str]) -> Tensor:
        """What the tail takes from the front, if it takes one tensor and gives the answer."""
        features = list(self.features.values())
        if self.obstacle or len(features) != 1 or not features[0].is_floating_point():
            raise no_cut(changed, self.obstacle or _SEVERAL_ARRAYS)
        if self.answer is None:
            raise NoRuleError("the model's answer does not come straight from its trained layers")
        return features[0]

    def _enter(self, name: str, *_: Any) -> None:
        self.running.append(name)

    def _leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.running:
            return func(*args, **kwargs)
        inputs, here = tensors_in((args, kwargs)), self.running[-1]
        # torch's `tree_map`, which rebuilds the calls, does not enter a subclass of `list`.
        if len(inputs) > sum(isinstance(x, Tensor) for x in tree_leaves((args, kwargs))):
            self.obstacle = f"{here} passes tensors in a container of its own"
        marks = [self._mark(tensor) for tensor in inputs]
        name = getattr(func, "__name__", "")
        mark = _combined(name, marks)
        if any(_is_array(x) and id(x) not in self.arrays for x in tree_leaves((args, kwargs))):
            self.foreign = True
            if not mark.trained:
                self.obstacle = (
                    f"{here} reads an array that is no tensor, and that may have been fitted. Keep "
                    "it in a buffer"
                )
        frozen = [x for x, own in zip(inputs, marks, strict=True) if not own.trained]
        versions = [(x, x._version) for x in frozen if not x.is_inference()]
        taken = tree_map_only(Tensor, self._slot, (args, kwargs)) if mark.trained else None
        result = func(*args, **kwargs)
        outputs = _outputs(func, args, result)
        if not outputs and name not in _DESCRIBING:
            if mark.varies:
                self.reading.add(here)
            if mark.trained:
                self.obstacle = f"{here} takes trained values out of torch"
        if mark.trained and outputs:
            if any(tensor._version != version for tensor, version in versions):
                self.obstacle = f"{here} writes into a frozen tensor"
            self.functions.append(func)
            self.wiring.append((taken, [self.slots.setdefault(x, _Slot()) for x in outputs]))
            self.around_tail.update(self.running)
        elif outputs:
            self.used_in_front.update(self.names[id(x)] for x in inputs if id(x) in self.names)
        self.marks.update((tensor, mark) for tensor in outputs)
        return result

    def _mark(self, tensor: Tensor) -> _Origin:
        name = self.names.get(id(tensor))
        unmarked = _Origin(
            trained=name not in self.frozen, scales=frozenset([name] if name else [])
        )
        return self.marks.get(tensor) or unmarked

    def _slot(self, tensor: Tensor) -> Any:
        if tensor not in self.slots:
            self.slots[tensor] = slot = _Slot()
            if (mark := self._mark(tensor)).varies:
                self.features[slot], self.entering = tensor.detach().clone(), mark
            elif id(tensor) in self.names:
                self.stored[slot] = self.names[id(tensor)]
            else:
                self.constants[slot] = tensor.detach().clone()
                self.foreign |= mark.trained
        return self.slots[tensor]


def _combined(function: str, marks: list[_Origin]) -> _Origin:
    varying = sum(mark.varies for mark in marks)
    name = function.strip("_")
    scaling = varying <= 1 and (name in _ARRANGING or {name, name[1:]} & _SCALING)
    keeps = scaling or not varying
    return _Origin(
        varies=bool(varying),
        trained=any(mark.trained for mark in marks),
        transformed=not keeps or any(mark.transformed for mark in marks),
        scales=frozenset().union(*(mark.scales for mark in marks if keeps)),
    )


def _outputs(function: Callable[..., Any], args: Any, result: Any) -> list[Tensor]:
    return tensors_in(args[0] if getattr(function, "__name__", "") == "__setitem__" else result)


class _Tail(nn.Module):
    """The recorded calls, on copies of the stored tensors that keep their names."""

    def __init__(self, trace: _Trace, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._trace = trace
        (features,) = trace.features.values()
        for name in trace.stored.values():
            *path, last = name.split(".")
            owner: Any = self
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module())
            owner._buffers[last] = tensors[name].detach().to(features.device, copy=True)

    def forward(self, x: Tensor) -> Any:
        trace = self._trace
        values: dict[Any, Tensor] = {slot: c.clone() for slot, c in trace.constants.items()}
        values |= {slot: self.get_buffer(name) for slot, name in trace.stored.items()}
        values |= {slot: x.to(like.dtype, copy=True) for slot, like in trace.features.items()}
        for function, (taken, results) in zip(trace.functions, trace.wiring, strict=True):
            args, kwargs = tree_map_only(_Slot, values.get, taken)
            outputs = _outputs(function, args, function(*args, **kwargs))
            values.update(zip(results, outputs, strict=True))
        return values[trace.answer]

    def takes_any_rows(self, features: Tensor) -> bool:
        """A call such as `view(len(x), -1)` was recorded with the traced batch's size in it."""
        try:
            return bool(self(features[:1]).shape == (1, *self(features).shape[1:]))
        except (RuntimeError, ValueError):
            return False


_ONNX_SCALING = {
    *("Add", "Sub", "Mul", "Div", "BatchNormalization", "Scaler"),
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout"),
}


def _cut_onnx(model: OnnxModel, first: Feeds, init: OnnxModel) -> Cut:
    """A tensor is frozen if `init` computes one by the same nodes from the same numbers."""
    if not model.score_name:
        raise NoRuleError("the model gives labels only, and no scores")
    graph, ours = model.proto.graph, _fingerprints(model)
    twins = {mark: name for name, mark in _fingerprints(init).items()}
    if ours[model.score_name] in twins:
        raise NoRuleError(_NOTHING_TRAINED)
    varying = varying_with(graph, [given.name for given in model.inputs])
    frozen = {name for name in varying if ours[name] in twins}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    taken = _read_by(computing(graph, model.score_name, frozen))
    changed = [name for name in taken if name in stored and ours[name] not in twins]
    if len(entering := frozen.intersection(taken)) != 1:
        raise no_cut(changed, _SEVERAL_ARRAYS)

    (name,) = entering
    makers = {x: node for node in graph.node for x in node.output if x != PREPROCESSED}
    while name in makers and makers[name].op_type in _ONNX_SCALING:
        sources = varying.intersection(makers[name].input)
        if len(sources) > 1:
            break
        (name,) = sources  # A scale just before the tail may have been fitted.
    if name not in makers:
        raise no_cut(changed)

    def front(feeds: Feeds) -> Array:
        found = [model.session(name).run(None, piece)[0] for piece in feeds.pieces]
        if any(x.shape[:1] != (feeds.size,) or x.dtype.kind != "f" for x in found):
            raise no_cut(changed, "the features are not a row of numbers for each example")
        return np.concatenate(found)

    features = front(first)
    if (tail := _onnx_tail(model, name, features)) is None:
        raise no_cut(changed, "the trained part reads the shapes of earlier tensors")
    in_front = _read_by(computing(graph, name))
    return Cut(
        front=front,
        first=features,
        tail=tail,
        initial=_onnx_tail(init, twins[ours[name]], features),
        has_weights=any(len(stored[x].dims) > 1 for x in in_front if x in stored),
        changed=changed,
    )


def _fingerprints(model: OnnxModel) -> dict[str, bytes]:
    """For each tensor, a hash of how it is computed. Renaming the tensors changes no hash."""
    proto, graph = model.proto, model.proto.graph

    def mark(*parts: object) -> bytes:
        return hashlib.sha256(repr(parts).encode()).digest()

    def contents(*messages: Any) -> list[bytes]:
        return sorted(hashlib.sha256(x.SerializeToString()).digest() for x in messages)

    marks = {given.name: mark("input", place) for place, given in enumerate(model.inputs)}
    marks |= {x.values.name: mark(contents(x)) for x in graph.sparse_initializer}
    for tensor in graph.initializer:
        nameless = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor))
        marks[tensor.name] = mark(contents(nameless))
    versions = {opset.domain: opset.version for opset in proto.opset_import}
    functions = contents(*proto.functions)
    for node in graph.node:
        sources = [marks.get(name) for name in (*node.input, *reads(node))]
        kind = node.domain, versions.get(node.domain), node.op_type, functions
        # Exporters write a second copy of equal weights as an Identity of the first.
        copied = node.op_type == "Identity" and sources[0]
        for place, output in enumerate(node.output):
            marks[output] = copied or mark(kind, contents(*node.attribute), sources, place)
    return marks


def _read_by(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in reads(node)))


def _onnx_tail(model: OnnxModel, first: str, features: Array) -> OnnxModel | None:
    """The graph from `first` to the scores, unless it needs the model's input as well."""
    proto, helper = model.proto, onnx.helper
    taken = _read_by(nodes := computing(proto.graph, model.score_name, [first]))
    if not nodes or any(given.name in taken for given in model.inputs):
        return None
    kind = helper.np_dtype_to_tensor_dtype(features.dtype)
    shape = [model.inputs[0].rows or "rows", *features.shape[1:]]
    graph = helper.make_graph(
        nodes,
        "tail",
        [helper.make_tensor_value_info(first, kind, shape)],
        [onnx.ValueInfoProto(name=model.score_name)],
        [tensor for tensor in proto.graph.initializer if tensor.name in taken],
    )
    tail = helper.make_model(graph, opset_imports=proto.opset_import, ir_version=proto.ir_version)
    return OnnxModel(model.source, content=tail.SerializeToString())
