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
from torch.nn.parameter import is_lazy

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, doubt
from genbound._base.options import Options
from genbound._data.examples import Shape
from genbound._models.model import fitting_shape
from genbound._models.torch import zoo
from genbound._models.torch.module import TorchModule, unwrap

State = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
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
    model = TorchModule(module, path.name, batch=len(example))
    model.input_shape = tuple(example.shape[1:])
    return model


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


def _find_state(content: Any, name: str, wanted: str | None = None) -> State:
    """The state dict in `content`. `wanted` is its key, with dots between nested keys."""
    if wanted is not None:
        content = _named(content, name, wanted)
    path = [wanted] if wanted else []
    while True:
        if isinstance(content, list | tuple) and len(content) == 1:
            content = content[0]
        elif isinstance(content, Mapping) and (key := _container(content, name, path)) is not None:
            path.append(str(key))
            content = content[key]
        else:
            break
    if not isinstance(content, Mapping) or not content:
        raise InputError(f"{name} holds no state dict, or more than one.")
    if strays := [str(key) for key, x in content.items() if not isinstance(x, Tensor)]:
        raise InputError(
            f"{name} holds no state dict: {_some(strays)} are not tensors. Save "
            "model.state_dict() alone, or under 'state_dict'."
        )
    return {str(key): x for key, x in content.items()}


def _named(content: Any, name: str, wanted: str) -> Any:
    """The part of a checkpoint under a key, or the tensors whose keys have that prefix."""
    if isinstance(content, Mapping):
        for key, part in content.items():
            if str(key) == wanted:
                return part
            if wanted.startswith(f"{key}."):
                return _named(part, name, wanted.removeprefix(f"{key}."))
        if keys := [key for key in content if str(key).startswith(f"{wanted}.")]:
            return {key.removeprefix(f"{wanted}."): content[key] for key in keys}
    keys = list(map(repr, content)) if isinstance(content, Mapping) else ["no keys"]
    raise InputError(f"{name} holds no weights under {wanted!r}. It has {_some(keys)}.")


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
    if wanted.keys() - state.keys():
        _refuse_adapter(state, name)
    wrong = [
        f"{key} is {tuple(x.shape)}, not {tuple(wanted[key].shape)}"
        for key, x in state.items()
        if key in wanted and not is_lazy(wanted[key]) and x.shape != wanted[key].shape
    ]
    for key, first in tied.items():
        if not torch.equal(state[key], state[first]):
            wrong.append(f"{first} and {key} differ, but are one tensor in the model")
    if wrong:
        raise InputError(f"{name} does not fit {arch}: {_some(wrong)}.")
    if any(x.dtype == torch.float64 for x in state.values()):
        module.double()
    with reraise(f"{name} does not fit {arch}"):
        missing, extra = module.load_state_dict(state, strict=False)
    faults = [f"lacks {_some(missing)}"] if missing else []
    faults += [f"also holds {_some(extra)}"] if extra else []
    if faults:
        raise InputError(f"{name} does not fit {arch}: it {' and '.join(faults)}.")


def _some(names: Sequence[str]) -> str:
    """The first few names."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def _container(content: Mapping[Any, Any], name: str, path: list[str]) -> Any:
    """The key under which the state dict stands, if it stands under one."""
    usual = [key for key in _CONTAINERS if isinstance(content.get(key), Mapping | list | tuple)]
    sets = [key for key, part in content.items() if _holds_weights(part)]
    found = list(dict.fromkeys([*usual[:1], *sets]))
    if len(found) > 1:
        keys = [".".join([*path, str(key)]) for key in found]
        seen = f"{name} holds several sets of weights: {_some(list(map(repr, keys)))}."
        remedy = f"Choose one, as in {argument('weights', keys[1])}."
        if not usual:
            raise InputError(f"{seen} {remedy}")
        doubt("checkpoint-choice", f"{seen} Yours may not be the first.", remedy)
    # Beside loose weights, a nested set is only a part of the model.
    return found[0] if usual or (found and not _has_matrix(content.values())) else None


def _holds_weights(part: Any, depth: int = 2) -> bool:
    """Whether a part of a checkpoint holds weights, be it a few levels down."""
    if not isinstance(part, Mapping) or "param_groups" in part:  # The latter is an optimiser.
        return isinstance(part, nn.Module) or (isinstance(part, list) and _has_matrix(part))
    inner = part.values() if depth else ()
    return _has_matrix(part.values()) or any(_holds_weights(x, depth - 1) for x in inner)


def _has_matrix(parts: Iterable[Any]) -> bool:
    return any(isinstance(x, Tensor) and x.ndim > 1 for x in parts)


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

    def build(shape: Shape) -> nn.Module:
        module = zoo.build(arch, shape, outputs, features=features, bias=bias)
        _load_strictly(module, state, name, arch)
        return module

    if parsed.family == "factory" and features is None:
        return TorchModule(build(()), name)
    shape = fitting_shape(name, shapes, build)
    model = TorchModule(build(shape), name)
    model.input_shape = shape
    return model


def _natural(key: str) -> list[str | int]:
    """A sort key under which layer 11 follows layer 9."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", key)]


def _chain(state: State, name: str) -> list[str]:
    """The weights' keys from input to output: by their numbers, their order or their shapes."""
    stored = [key for key, x in state.items() if key.endswith("weight") and x.ndim == 2]
    biases = {key.removesuffix("weight") + "bias" for key in stored}
    remedy = f"Pass its architecture as {argument('arch', 'file.py:factory')}."
    if others := [key for key in state if key not in stored and key not in biases]:
        raise InputError(f"{name} is not a plain dense network: it holds {_some(others)}. {remedy}")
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
            f"The layers of {name} ({_some(stored)}) form no chain in an order that their names or "
            f"shapes give. {remedy}"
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
    state = {_WRAPPERS.sub("", key): x for key, x in state.items() if key != "n_averaged"}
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
    model = TorchModule(DenseChain(layers), name)
    model.input_shape, model.assumptions = (layers[0][1].shape[1],), (_RELU,) if widths else ()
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
