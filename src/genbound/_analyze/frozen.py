"""Finding the part of a module that training left as it was, by following its calls to torch.

Every tensor is marked by whether the input and whether a trained tensor reached it. The calls that
a trained tensor reached are recorded: they are the module's tail. What they take from the rest of
the module is its features.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import ScriptObject, Tensor, jit, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from genbound._base.errors import argument
from genbound._network.ops import NoRuleError

_DESCRIBING = {
    *("__get__", "__len__", "size", "dim", "numel", "stride", "element_size", "get_device"),
    *("is_contiguous", "is_floating_point", "is_complex"),
}
_ARRANGING = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "detach"),
    *("to", "float", "double", "dropout"),
}
_SCALING = {"add", "sub", "rsub", "mul", "div", "truediv", "neg", "batch_norm"}


@dataclass(frozen=True)
class Slot:
    """A tensor of the tail: the features, a stored tensor, a constant or a call's result."""

    index: int


@dataclass(frozen=True)
class TailCall:
    """One call of the tail, with a `Slot` in the place of each tensor."""

    function: Callable[..., Any]
    arguments: Any
    results: tuple[Slot, ...]


@dataclass(frozen=True)
class _Mark:
    varies: bool = False
    trained: bool = False
    worked: bool = False
    """Whether more was done to the input than arranging and scaling it."""
    scales: frozenset[str] = frozenset()
    """The stored tensors that a constant is made of, or that have scaled or shifted a varying
    tensor since anything else was done to it."""


@dataclass(eq=False)
class TracedCall:
    """What one call of the whole module showed."""

    calls: list[TailCall] = field(default_factory=list)
    features: dict[Slot, Tensor] = field(default_factory=dict)
    stored: dict[Slot, str] = field(default_factory=dict)
    constants: dict[Slot, Tensor] = field(default_factory=dict)
    output: Any = None
    """What the module returned, with slots for the tail's tensors and `None` for others."""
    scales: frozenset[str] = frozenset()
    """The stored tensors that scaled or shifted the features last."""
    worked: bool = False
    """Whether the features are more than the input, arranged and scaled."""
    frozen_used: set[str] = field(default_factory=set)
    """The stored tensors that were used outside the tail."""
    foreign: bool = False
    """Whether the tail holds a tensor that the module does not store under a name."""
    obstacle: str = ""


@dataclass
class _Frame:
    """One submodule's `forward`, while it runs."""

    name: str
    read_values: bool = False
    holds_tail: bool = False


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensors that are plain attributes, by every name they have."""
    found: dict[str, Tensor] = {}
    for path, part in module.named_modules(remove_duplicate=False):
        for name, value in {**vars(part), **part._parameters, **part._buffers}.items():
            if isinstance(value, Tensor):
                found[f"{path}.{name}".lstrip(".")] = value
    return found


def is_array(value: Any) -> bool:
    """Whether it holds many numbers without being a tensor, as quantised weights do too."""
    foreign = hasattr(type(value), "__array__") and not isinstance(value, Tensor | np.generic)
    return foreign or isinstance(value, ScriptObject)


@contextmanager
def tracing(
    module: nn.Module, frozen: Collection[str], arrays: Collection[int]
) -> Iterator[list[TracedCall]]:
    """A list that gains a `TracedCall` for each call of the module inside the block.

    Every tensor counts as trained but those named in `frozen` and those made during the call.
    Before the tail, only the arrays with these ids may be read.
    """
    tracer = _Tracer(stored_tensors(module), frozen, arrays)
    with ExitStack() as stack:
        for name, part in module.named_modules():
            if isinstance(part, jit.ScriptModule):
                raise NoRuleError(f"{name} is TorchScript, whose steps cannot be followed")
            enter = tracer.entering(name or type(module).__name__)
            stack.enter_context(
                part.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
            )
            stack.enter_context(part.register_forward_hook(tracer.leave, always_call=True))
        with tracer:
            yield tracer.runs


class _Tracer(TorchFunctionMode):
    def __init__(
        self, stored: Mapping[str, Tensor], frozen: Collection[str], arrays: Collection[int]
    ) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in stored.items()}
        self.frozen, self.arrays = frozen, arrays
        self.runs: list[TracedCall] = []
        self.frames: list[_Frame] = []

    def entering(self, name: str) -> Callable[..., None]:
        def enter(part: nn.Module, args: Any, kwargs: Any) -> None:
            if not self.frames:
                self.run, self.count = TracedCall(), 0
                self.marks: Any = WeakIdKeyDictionary()
                self.slots: Any = WeakIdKeyDictionary()
                for tensor in _tensors((args, kwargs)):
                    self.marks[tensor] = _Mark(varies=True)
            self.frames.append(_Frame(name))

        return enter

    def leave(self, part: nn.Module, args: Any, output: Any) -> None:
        frame = self.frames.pop()
        # A branch inside a submodule that ends before the tail can change only the features.
        if frame.read_values and frame.holds_tail:
            self.run.obstacle = f"{frame.name} reads a tensor's values, and may branch on them"
        if not self.frames:
            self.run.output = _plain(output, self.slots.get)
            self.runs.append(self.run)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.frames:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        inputs = _tensors((args, kwargs))
        marks = [self._mark(tensor) for tensor in inputs]
        mark = _combined(name, marks)
        if any(is_array(x) and id(x) not in self.arrays for x in tree_leaves((args, kwargs))):
            self.run.foreign = True
            if not mark.trained:
                self.run.obstacle = (
                    f"{self.frames[-1].name} reads an array that is no tensor, and that may have "
                    "been fitted. Keep it in a buffer"
                )
        versions = [0 if tensor.is_inference() else tensor._version for tensor in inputs]
        arguments = tree_map(self._slot, (args, kwargs)) if mark.trained else None
        result = func(*args, **kwargs)
        outputs = _outputs(name, args, result)
        if not outputs and name not in _DESCRIBING:
            self.frames[-1].read_values |= mark.varies
            if mark.trained:
                self.run.obstacle = f"{self.frames[-1].name} takes trained values out of torch"
        if mark.trained and outputs:
            for tensor, before, version in zip(inputs, marks, versions, strict=True):
                if not before.trained and not tensor.is_inference() and tensor._version != version:
                    self.run.obstacle = f"{self.frames[-1].name} writes into a frozen tensor"
            self._record(func, arguments, outputs)
        elif outputs:
            self.run.frozen_used.update(self.names[id(x)] for x in inputs if id(x) in self.names)
        for tensor in outputs:
            self.marks[tensor] = mark
        return result

    def _mark(self, tensor: Tensor) -> _Mark:
        if tensor in self.marks:
            mark: _Mark = self.marks[tensor]
            return mark
        name = self.names.get(id(tensor))
        return _Mark(trained=name not in self.frozen, scales=frozenset([name] if name else []))

    def _slot(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value in self.slots:
            return self.slots[value]
        slot, mark, run = self._new_slot(value), self._mark(value), self.run
        if mark.varies:
            run.features[slot] = value.detach().clone()
            run.scales, run.worked = mark.scales, mark.worked
        elif id(value) in self.names:
            run.stored[slot] = self.names[id(value)]
        else:
            run.constants[slot] = value.detach().clone()
            run.foreign |= mark.trained
        return slot

    def _new_slot(self, tensor: Tensor) -> Slot:
        self.count += 1
        self.slots[tensor] = slot = Slot(self.count)
        return slot

    def _record(self, function: Callable[..., Any], arguments: Any, outputs: list[Tensor]) -> None:
        self.run.calls.append(TailCall(function, arguments, tuple(map(self._new_slot, outputs))))
        for frame in self.frames:
            frame.holds_tail = True


def replay(run: TracedCall, values: dict[Slot, Tensor]) -> Any:
    """The module's output, from the tensors that its tail starts with."""

    def filled(value: Any) -> Any:
        return values[value] if isinstance(value, Slot) else value

    for call in run.calls:
        args, kwargs = tree_map(filled, call.arguments)
        result = call.function(*args, **kwargs)
        outputs = _outputs(getattr(call.function, "__name__", ""), args, result)
        values.update(zip(call.results, outputs, strict=True))
    return tree_map(filled, run.output)


def _combined(function: str, marks: list[_Mark]) -> _Mark:
    varying = sum(mark.varies for mark in marks)
    name = function.strip("_")
    scaling = varying <= 1 and (name in _ARRANGING or {name, name[1:]} & _SCALING)
    keeps = scaling or not varying
    return _Mark(
        varies=bool(varying),
        trained=any(mark.trained for mark in marks),
        worked=not keeps or any(mark.worked for mark in marks),
        scales=frozenset().union(*(mark.scales for mark in marks if keeps)),
    )


def _outputs(function: str, args: Any, result: Any) -> list[Tensor]:
    return _tensors(args[0] if function == "__setitem__" else result)


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _plain(value, found.append)
    return found


def _plain(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Nested mappings and sequences as dicts and lists, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _plain(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, change) for item in value]
    return None


_LIBRARIES = ("genbound.", "timm.", "torchvision.", "transformers.")
_BOOKKEEPING = frozenset(vars(nn.Module()))
_MOST_SETTINGS = 16
"""A list or dictionary with more floats than this is data."""


def shared_weights(module: Any, init: Any) -> str:
    """Why `init` shows nothing, if some but not all of the module's weights are its very own.

    Such a tensor equals itself, however much training has changed it. `state_dict()` shares all.
    """
    if not isinstance(module, nn.Module):
        return ""
    held = [*init.parameters(), *init.buffers()] if isinstance(init, nn.Module) else init
    places = {_place(x) for x in tree_leaves(held)} - {0}
    weights = dict(module.named_parameters())
    statistics = {name: x for name, x in module.named_buffers() if "running_" in name}
    shared = [name for name, x in (weights | statistics).items() if _place(x) in places]
    if not shared or weights.keys() <= set(shared):
        return ""
    return f"{argument('init')} shares the memory of {shared[0]} with the trained model"


def _place(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return value.data_ptr() if isinstance(value, Tensor) and value.layout == torch.strided else 0


def vouched_tensors(init: nn.Module, from_state: bool) -> dict[str, Tensor]:
    """A state dict leaves out some buffers. Of those, tables of positions and the like count."""
    tensors = stored_tensors(init)
    if not from_state:
        return tensors
    state, buffers = init.state_dict(), dict(init.named_buffers())

    def is_table(name: str, x: Tensor) -> bool:
        """A buffer of the user's own could as well be the columns that a search picked."""
        owner = init.get_submodule(name.rpartition(".")[0])
        known = type(owner).__module__.startswith(_LIBRARIES)
        counts = torch.equal(x.flatten().cpu().long(), torch.arange(x.numel()))
        return not x.is_floating_point() and (known or counts)

    return {
        name: x
        for name, x in tensors.items()
        if name in state or (name in buffers and is_table(name, x))
    }


def same_tensor(ours: Tensor, theirs: Tensor) -> bool:
    """Bit for bit."""
    plain = ours.layout == theirs.layout == torch.strided and not (ours.is_meta or theirs.is_meta)
    return plain and ours.dtype == theirs.dtype and torch.equal(ours, theirs.to(ours.device))


def check_attributes(module: nn.Module, init: nn.Module | None, run: Callable[[], Any]) -> set[int]:
    """Raise `NoRuleError` if `run` reads an attribute that is no tensor and may have been fitted.

    Those are numbers that differ from `init`'s, and data that it does not hold. Returns the ids of
    the arrays that it does hold.
    """
    twins = {} if init is None else dict(init.named_modules())
    arrays: set[int] = set()
    for path, part in module.named_modules():
        theirs = vars(twins[path]) if path in twins else {}
        for key, value in list(vars(part).items()):
            leaves = [] if key in _BOOKKEEPING else tree_leaves(value)
            numbers = [x for x in leaves if isinstance(x, Real) and not isinstance(x, bool)]
            floats = sum(isinstance(x, float | np.floating) for x in numbers)
            data = floats > _MOST_SETTINGS or any(is_array(x) or hasattr(x, "fit") for x in leaves)
            compared = numbers and path in twins and not type(part).__module__.startswith("torch.")
            if not (data or compared):
                continue
            if key in theirs and _same_value(value, theirs[key]):
                arrays.update(id(x) for x in leaves if is_array(x))
            elif _is_read(vars(part), key, run):
                raise NoRuleError(
                    f"the model reads {f'{path}.{key}'.lstrip('.')}, and {argument('init')} does "
                    "not show that it was the same before training"
                )
    return arrays


def _same_value(ours: Any, theirs: Any) -> bool:
    """An estimator is never shown to be the same. Tensors are left to the tracing."""
    (first, outline), (second, other) = tree_flatten(ours), tree_flatten(theirs)
    return outline == other and all(
        isinstance(a, Tensor) or (not hasattr(a, "fit") and np.array_equal(a, b))
        for a, b in zip(first, second, strict=True)
    )


def _is_read(attributes: dict[str, Any], key: str, run: Callable[[], Any]) -> bool:
    """Whether `run` fails while a value that is of no use stands in the attribute's place."""
    value, attributes[key] = attributes[key], object()
    try:
        run()
    except Exception:
        return True
    finally:
        attributes[key] = value
    return False
