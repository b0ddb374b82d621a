"""Reading a checkpoint's weights into the architecture that the user names."""

import copy
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, doubt
from genbound._base.options import Options
from genbound._base.text import listing, shorten, tidy
from genbound._data.examples import Shape
from genbound._models.model import fitting_shape
from genbound._models.torch import zoo
from genbound._models.torch.module import TorchModule, unwrap

State = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_DEEPEST = 6
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
_ADAPTER = re.compile(r"(^|[._])lora_?(A|B|a|b|up|down|embedding_[AB])(\.|$)")
_RELU = Note(
    "relu-assumed", "The file records no activation, so genbound assumes ReLU between the layers."
)


def load_weights(path: Path, trust: bool) -> Any:
    """What a weights file holds. Without `trust`, nothing in it can run."""
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    if path.suffix.lower() == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return {key: torch.from_numpy(arrays[key]) for key in arrays}
    try:
        return torch.load(path, map_location="cpu", weights_only=not trust)
    except pickle.UnpicklingError as error:
        if trust:
            raise
        raise InputError(
            f"{path} is damaged, or holds more than weights and could run code when loaded. "
            f"If you trust it, pass {argument('trust', True)}. Otherwise save "
            "model.state_dict(), or use ONNX."
        ) from error


def load_program(path: Path) -> TorchModule:
    """A `torch.export` program, which records its input and may fix its batch size."""
    program = torch.export.load(path)
    (example,), _ = program.example_inputs
    module = program.module()
    for part in module.modules():
        part.training = False  # The mode is fixed in the graph, and `eval()` refuses to run.
    return TorchModule(module, path.name, len(example), tuple(example.shape[1:]))


def read_weights(
    content: Any, name: str, shapes: Sequence[Shape], options: Options, like: Any
) -> TorchModule:
    """A state dict, or a checkpoint that holds one. Every tensor must find its place."""
    state = _find_state(content, name, options.get("weights"))
    if (arch := options.get("arch")) is not None:
        return _in_architecture(state, name, shapes, arch, options)
    if like is None:
        _refuse_adapter(state, name)
        raise InputError(
            f"{name} holds weights but no architecture. Pass {argument('arch', 'mlp')}, linear, "
            "cnn or file.py:factory."
        )
    with reraise(f"Cannot copy the model to put {name} in it"):
        twin = copy.deepcopy(unwrap(like))
    _load_strictly(twin, state, name, "the model")
    return TorchModule(twin, name)


def _find_state(content: Any, name: str, wanted: str | None) -> State:
    """The state dict in a checkpoint. `wanted` is its key, with dots between nested keys."""
    sets, prefix = {}, "" if wanted is None else f"{wanted}."
    for place, part in _weight_sets(content, ""):
        # The end of `wanted` may also be a prefix that only some keys of one set have.
        rest = prefix[len(place) :]
        if own := {str(k): x for k, x in part.items() if f"{place}{k}".startswith(prefix)}:
            sets[place.rstrip(".")] = {key.removeprefix(rest): x for key, x in own.items()}
    if not sets:
        keys = listing(map(str, content), 4) if isinstance(content, Mapping) else ""
        under = f" under {wanted!r}" if wanted else ""
        raise InputError(f"{name} holds no state dict{under}. It has {keys or 'no keys'}.")
    first, *others = sets
    if others:
        seen = f"{name} holds several sets of weights: {listing(sets, 4)}."
        remedy = f"Choose one, as in {argument('weights', others[0])}."
        doubt("checkpoint-choice", f"{seen} Yours may not be the first.", remedy)
    if strays := [key for key, x in sets[first].items() if not isinstance(x, Tensor)]:
        raise InputError(
            f"{name} holds more than tensors, such as {listing(strays, 4)}. Save "
            "model.state_dict() alone, or under 'state_dict'."
        )
    return sets[first]


def _weight_sets(content: Any, place: str, usual: bool = True) -> Iterator[tuple[str, Any]]:
    """Each set of weights, with its keys as in "ema.shadow.". Those in a usual place come first."""
    if isinstance(content, list | tuple) and len(content) == 1:
        yield from _weight_sets(content[0], place, usual)
    elif isinstance(content, Mapping) and "param_groups" not in content:  # That is an optimiser.
        inner = [key for key in _CONTAINERS if _may_hold_weights(content.get(key))]
        only_tensors = usual and all(isinstance(x, Tensor) for x in content.values())
        if only_tensors or (_has_matrix(content.values()) and not inner):
            yield place, content
        if not only_tensors and place.count(".") < _DEEPEST:
            for key in dict.fromkeys([*inner, *content]):
                yield from _weight_sets(content[key], f"{place}{key}.", usual and key in inner)
    elif (
        usual or isinstance(content, nn.Module) or (type(content) is list and _has_matrix(content))
    ):
        # This is no state dict, but it may be the model that the user means.
        yield place, {type(content).__name__: content}


def _may_hold_weights(part: Any) -> bool:
    """A list of plain numbers or words, such as a network's widths, is only a setting."""
    listed = isinstance(part, list | tuple) and not all(map(np.isscalar, part))
    return listed or isinstance(part, Mapping)


def _has_matrix(parts: Iterable[Any]) -> bool:
    return any(isinstance(x, Tensor) and x.ndim > 1 for x in parts)


def _refuse_adapter(state: State, name: str) -> None:
    """Refuse a LoRA adapter's weights, which make no network without those that they adapt."""
    if any(map(_ADAPTER.search, state)):
        raise InputError(
            f"{name} holds the weights of a LoRA adapter. Merge the adapter into its base model, "
            "as with merge_and_unload(), and save that."
        )


def _load_strictly(module: nn.Module, state: State, name: str, arch: str) -> None:
    """Put every tensor in its place, and leave no place empty."""
    wanted = module.state_dict(keep_vars=True)
    state = max(_spellings(state), key=lambda spelt: len(spelt.keys() & wanted.keys()))
    # A tied tensor has several keys in the module, and safetensors stores it under one of them.
    stored_as = {id(x): key for key, x in reversed(wanted.items()) if key in state}
    tied = {key: stored_as[id(x)] for key, x in wanted.items() if stored_as.get(id(x), key) != key}
    state = {key: state[first] for key, first in tied.items()} | state
    for key, first in tied.items():
        if not torch.equal(state[key], state[first]):
            raise InputError(f"In {name}, {first} and {key} differ, but {arch} ties them.")
    if any(x.dtype == torch.float64 for x in state.values()):
        module.double()
    try:
        module.load_state_dict(state)
    except Exception as error:  # The user's module may load itself in its own way.
        _refuse_adapter(state, name)
        faults = " ".join(shorten(tidy(line), 120) for line in str(error).splitlines()[:4])
        raise InputError(f"{name} does not fit {arch}. {faults}") from error


def _spellings(state: State) -> Iterator[State]:
    """The state as it is, and then with ever more of the prefix that all its keys share removed."""
    yield state
    plain = {key.replace("._orig_mod.", "."): x for key, x in state.items()}
    state = plain if len(plain) == len(state) else state  # A part of the model was compiled.
    while True:
        yield state
        parts = [key.partition(".") for key in state if key != "n_averaged"]
        if len({first for first, _, _ in parts}) != 1 or not all(rest for _, _, rest in parts):
            return
        state = {rest: state[f"{first}.{rest}"] for first, _, rest in parts}


def _in_architecture(
    state: State, name: str, shapes: Sequence[Shape], arch: str, options: Options
) -> TorchModule:
    features, bias = options.get("features"), not options.get("no_bias")
    parsed = zoo.parse(arch)
    if parsed.family in ("linear", "mlp") and features is None:
        return _dense_model(state, name, parsed, bias)
    outputs = 0
    if parsed.family != "factory":
        tensors = [state[key] for key in sorted(state, key=_natural)]
        dense = [len(x) for x in tensors if x.ndim == 2] or [1]
        widths = [len(x) for x in tensors if x.ndim == 4] if parsed.family == "cnn" else dense[:-1]
        outputs = dense[-1]
        if parsed.widths is None and widths and parsed.family != "linear":
            arch = f"{arch}:{','.join(map(str, widths))}"

    def build(shape: Shape) -> TorchModule:
        module = zoo.build(arch, shape, outputs, features=features, bias=bias)
        _load_strictly(module, state, name, arch)
        return TorchModule(module, name, input_shape=shape or None)

    if parsed.family == "factory" and features is None:
        return build(())
    return fitting_shape(name, shapes, build)


def _natural(key: str) -> list[str | int]:
    """A sort key under which layer 11 follows layer 9."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", key)]


def _chain(state: State, name: str) -> list[str]:
    """The weights' keys from input to output: by their numbers, their order or their shapes."""
    stored = [key for key, x in state.items() if key.endswith("weight") and x.ndim == 2]
    biases = {key.removesuffix("weight") + "bias" for key in stored}
    remedy = f"Pass its architecture as {argument('arch', 'file.py:factory')}."
    if others := [key for key in state if key not in stored and key not in biases]:
        raise InputError(f"{name} holds more than dense layers: {listing(others, 4)}. {remedy}")
    numbered = len(set(map(_stem, stored))) == 1
    # A file sorted by key has lost its order, and only numbers or shapes can bring it back.
    orders = [stored] if stored != sorted(stored) and not numbered else []
    orders.append(sorted(stored, key=_natural))
    following = {state[key].shape[1]: key for key in stored}
    for first in stored if len(following) == len(stored) else []:
        order = [first]
        while len(order) < len(stored) and len(state[order[-1]]) in following:
            order.append(following[len(state[order[-1]])])
        orders.append(order)
    for order in orders:
        joins = all(len(state[a]) == state[b].shape[1] for a, b in pairwise(order))
        if joins and len(set(order)) == len(stored):
            break
    else:
        raise InputError(
            f"The layers of {name} ({listing(stored, 4)}) form no chain in an order that their "
            f"names or shapes give. {remedy}"
        )
    # Layers of one shape could change places, unless their names number them.
    for a, b in combinations(order, 2):
        if state[a].shape == state[b].shape and _stem(a) != _stem(b):
            doubt("layer-order", f"Nothing in {name} shows that {a} comes before {b}.", remedy)
            break
    return order


def _stem(key: str) -> str:
    return re.sub(r"[\d.]+", "", key)


def _dense_model(state: State, name: str, arch: zoo.Arch, bias: bool) -> TorchModule:
    _refuse_adapter(state, name)
    # The wrappers are `DataParallel`, `torch.compile` and `AveragedModel`.
    state = {key: x for key, x in state.items() if key != "n_averaged"}
    plain = {_WRAPPERS.sub("", key): x for key, x in state.items()}
    # If two keys differ only in a wrapper, they stay apart, so that no tensor is dropped.
    state = plain if len(plain) == len(state) else state
    keys = _chain(state, name)
    layers = [(key, state[key], state.get(key.removesuffix("weight") + "bias")) for key in keys]
    widths = tuple(len(weight) for _, weight, _ in layers[:-1])
    wanted = () if arch.family == "linear" else arch.widths
    if wanted is not None and wanted != widths:
        raise InputError(
            f"{name} has hidden widths {list(widths)}, but {argument('arch')} says {list(wanted)}."
        )
    for key, weight, shift in layers:
        if shift is not None and not bias:
            raise InputError(
                f"{name} has biases, but {argument('no_bias', True)} says it has none."
            )
        if shift is not None and shift.shape != weight.shape[:1]:
            raise InputError(f"In {name}, the bias beside {key} has shape {tuple(shift.shape)}.")
    model = TorchModule(DenseChain(layers), name, input_shape=(layers[0][1].shape[1],))
    model.assumptions = (_RELU,) if widths else ()
    return model


class DenseChain(nn.Module):
    """Dense layers with ReLU between them, from (key, weight, bias). Its graph needs no tracing."""

    def __init__(self, layers: Sequence[tuple[str, Tensor, Tensor | None]]) -> None:
        super().__init__()
        self.names = [key.removesuffix(".weight") for key, _, _ in layers]
        double = any(weight.dtype == torch.float64 for _, weight, _ in layers)
        dtype = torch.float64 if double else torch.float32
        self.layers = nn.ModuleList()
        for _, weight, bias in layers:
            layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
            layer.weight = nn.Parameter(weight.detach().to(dtype))
            if bias is not None:
                layer.bias = nn.Parameter(bias.detach().to(dtype))
            self.layers.append(layer)

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(x.relu() if index else x)
        return x
