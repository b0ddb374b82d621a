"""A torch module in eval mode and in its own precision, and torch's devices and precision."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from genbound._base.errors import InputError, argument, check_choice, reraise
from genbound._data.rows import Rows, count, each, is_numeric, is_table
from genbound._models.model import (
    Convert,
    Path,
    UserModel,
    in_pieces_of,
    is_text,
    library,
    select,
    sentences,
)

_AFFINE = {"addmm", "mm", "mv", "addmv", "bmm", "linear", "convolution", "_convolution"}
_COPIES = {"clone", "_to_copy", "index", "index_select", "_unsafe_view", "lift_fresh"}


class Arguments(NamedTuple):
    """What `forward` is called with."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class TorchModule(UserModel):
    """`batch` is the number of rows that it takes, if that is fixed."""

    numbers_its_classes = True

    def __init__(self, module: nn.Module, name: str, batch: int = 0, input_shape: Any = None):
        super().__init__(unwrap(module), name)
        self.batch, self.input_shape = batch, input_shape
        self.convolves_on_cpu = first_tensor(self.source).is_cpu and any(
            isinstance(part, nn.Conv2d) for part in self.source.modules()
        )
        names = getattr(getattr(self.source, "config", None), "id2label", None)
        if isinstance(names, dict) and len(names) > 1 and set(names) == set(range(len(names))):
            self.classes = tuple(names[position] for position in range(len(names)))

    def takes_array(self, table: Rows) -> bool:
        return not is_text(table)

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        if not is_numeric(rows) or rows.dtype.kind == "f":
            return [self.convert]
        # `forward` does not say whether whole numbers are token ids or amounts. The values are the
        # same in both types, and torch refuses the wrong one.
        ids = lambda x: self.convert(x.astype("int64"))  # noqa: E731
        floats = lambda x: Arguments((self._tensor(x).to(first_tensor(self.source)),), {})  # noqa: E731
        wide = rows.dtype.kind == "i" and rows.dtype.itemsize >= 4
        return [ids, floats] if wide else [floats, ids]

    def convert(self, rows: Rows) -> Arguments:
        given = each(self._tensor, sentences(rows) if is_table(rows) else rows)
        if isinstance(given, list) and "transformers" in library(self.source):
            raise InputError(
                f"{self.name} takes tensors, and has no tokenizer or image processor. Give a "
                "transformers.pipeline of it, or rows that its tokenizer has encoded."
            )
        if isinstance(given, dict | tuple):
            # Several inputs go to several parameters, if `forward` has a place for them.
            with suppress(TypeError):
                return self._spread(given)
        return Arguments((given,), {})

    def call(self, argument: Arguments) -> Any:
        if not self.batch:
            return self.source(*argument.args, **argument.kwargs)
        (x,) = argument.args
        outputs = [self.source(piece) for piece in in_pieces_of(self.batch, x)]
        return tree_map(lambda *parts: _stacked(parts, self.batch)[: count(x)], *outputs)

    @contextmanager
    def running(self) -> Iterator[None]:
        with inference(self.source), torch.no_grad(), full_precision():
            yield

    def proven_threshold(self, argument: Arguments, output: Path) -> float | None:
        args = (in_pieces_of(self.batch, argument.args[0])[0],) if self.batch else argument.args
        return threshold_of(lambda: select(self.source(*args, **argument.kwargs), output))

    def epsilon(self, rows: Rows) -> float:
        return torch.finfo(first_tensor(self.source).dtype).eps

    def _tensor(self, part: Rows) -> Any:
        """Floats take the module's precision, and whole numbers keep their type."""
        if not is_numeric(part):
            return list(part)
        like = first_tensor(self.source)
        tensor = torch.from_numpy(part.astype(part.dtype.newbyteorder("=")))
        return tensor.to(like if tensor.is_floating_point() else like.device)

    def _spread(self, inputs: dict[str, Any] | tuple[Any, ...]) -> Arguments:
        """The inputs as `forward`'s arguments, or `TypeError`. A row's id has no place there."""
        forward = self.source.forward
        if isinstance(self.source, torch.jit.ScriptModule):
            names = [x.name for x in forward.schema.arguments[1:]]
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            signature = inspect.Signature([inspect.Parameter(x, kind, default=0) for x in names])
        else:
            signature = inspect.signature(forward)
        if isinstance(inputs, tuple):
            return Arguments(signature.bind(*inputs).args, {})
        if not any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values()):
            inputs = {key: x for key, x in inputs.items() if key in signature.parameters} or inputs
        signature.bind(**inputs)
        return Arguments((), inputs)


def _stacked(parts: Sequence[Tensor], batch: int) -> Tensor:
    """One output of a program with a fixed batch size, from all of its calls."""
    return torch.cat([x if x.shape[:1] == (batch,) else x[None] for x in parts])


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside `DataParallel`, `DistributedDataParallel` and `torch.compile`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrap(inner)


def first_tensor(module: nn.Module) -> Tensor:
    """A tensor of the module's precision and device."""
    tensors = chain(module.parameters(), module.buffers())
    return next((x for x in tensors if x.is_floating_point()), torch.zeros(()))


def threshold_of(run: Callable[[], Any]) -> float | None:
    """0 if `run` returns an affine layer's output, ½ if a sigmoid's, and otherwise `None`."""
    proven: dict[int, float | None] = {}  # For each tensor's memory, what its last write proves.

    def memory(tensor: Any) -> int:
        dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        return tensor.untyped_storage().data_ptr() if dense else 0

    def proves(name: str, args: Sequence[Any]) -> float | None:
        if name == "sigmoid" or (name == "_softmax" and args[0].shape[args[1]] == 2):
            return 0.5
        before = proven.get(memory(args[0])) if args else None
        if name in _AFFINE or (name == "add" and before == 0 and isinstance(args[1], nn.Parameter)):
            return 0.0
        return before if name in _COPIES else None

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            threshold = proves(func.overloadpacket.__name__.removesuffix("_"), args)
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if memory(tensor) and not func.is_view:
                    whole = tensor.nbytes == tensor.untyped_storage().nbytes()
                    proven[memory(tensor)] = threshold if whole else None
            return result

    with Recorder():  # type: ignore[no-untyped-call]
        return proven.get(memory(run()))


@contextmanager
def inference(module: nn.Module) -> Iterator[None]:
    """Eval mode inside the block. After it, each part has its own mode and values back.

    The modes go back through `train`, as an adapter that merges its weights in `eval` needs.
    """
    modes = {part: getattr(part, "training", False) for part in module.modules()}
    switches = any(modes.values())
    at_risk = list(module.buffers())
    for part in modes:
        own_switch = switches and type(part).train is not nn.Module.train
        if own_switch or getattr(part, "max_norm", None) is not None:
            at_risk += part.parameters()
    dense = {id(x): x for x in at_risk if not nn.parameter.is_lazy(x) and not x.is_sparse}
    saved = [(x, x.detach().clone()) for x in dense.values()]
    try:
        if switches:
            module.eval()
        yield
    finally:
        for part, mode in modes.items():
            if mode != getattr(part, "training", False):
                part.train(mode)
        for part, mode in modes.items():
            if mode != getattr(part, "training", False):
                part.training = mode
        for tensor, before in saved:
            if not torch.equal(tensor, before):
                tensor.data = before


@contextmanager
def full_precision() -> Iterator[None]:
    """No autocast, and no shortened float32: by default CUDA's convolutions keep only ten bits.

    `torch.export` belongs inside it. It reads cuDNN's older flag, and fails unless that agrees
    with the newer settings.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    kinds = [mkldnn.matmul, mkldnn.conv, mkldnn.rnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    before = [kind.fp32_precision for kind in kinds]
    try:
        allowed = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the newer settings, so it is the opposite of one.
        allowed = "tf32" not in before[-2:] or before[-2] != before[-1]
    general, backends.fp32_precision = backends.fp32_precision, "none"
    try:
        cudnn.allow_tf32 = False
        for kind in kinds:
            kind.fp32_precision = "ieee"
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        backends.fp32_precision, cudnn.allow_tf32 = general, allowed
        for kind, precision in zip(kinds, before, strict=True):
            # A setting that was inherited from torch.backends must go on following it.
            kind.fp32_precision = "none"
            if kind.fp32_precision != precision:
                kind.fp32_precision = precision


@contextmanager
def evaluating() -> Iterator[None]:
    """No gradients, full precision, and only convolutions that give the same result each time."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        with torch.no_grad(), full_precision():
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


def open_device(name: str | torch.device) -> torch.device:
    """The CPU, or a CUDA device that is present."""
    check_choice("device", str(name).partition(":")[0], ("cpu", "cuda"))
    with reraise(f"Cannot use the device {name}"):
        device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"torch finds no CUDA device {name} here. Use {argument('device', 'cpu')}."
        )
    return device
