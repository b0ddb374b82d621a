"""A torch module, in eval mode and in its own precision."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from genbound._data.rows import Rows, count, each, is_numeric, is_table
from genbound._models.kinds.function import untouched
from genbound._models.kinds.last_operation import threshold_of
from genbound._models.model import Convert, Path, UserModel, choose_output, in_pieces_of, select


class Arguments(NamedTuple):
    """What `forward` is called with."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class TorchModule(UserModel):
    """`batch` is the number of rows that it takes, if that is fixed."""

    numbers_its_classes = True

    def __init__(self, module: nn.Module, name: str, batch: int = 0) -> None:
        super().__init__(unwrap(module), name)
        self.batch = batch
        self.convolves_on_cpu = first_tensor(self.source).is_cpu and any(
            isinstance(part, nn.Conv2d) for part in self.source.modules()
        )
        names = getattr(getattr(self.source, "config", None), "id2label", None)
        if isinstance(names, dict) and len(names) > 1 and set(names) == set(range(len(names))):
            self.classes = tuple(names[position] for position in range(len(names)))

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        floats, kept = (partial(self._tensors, floats=x) for x in (True, False))
        if isinstance(rows, dict):
            return [lambda x: Arguments((), self._taken(kept(x))), _alone(kept)]
        if isinstance(rows, tuple):
            return [lambda x: Arguments(kept(x), {}), _alone(kept)]
        if not is_numeric(rows):
            numbers = is_table(rows) and all(dtype.kind in "biuf" for dtype in rows.dtypes)
            return [] if numbers or hasattr(rows, "tocsr") else list(map(_alone, untouched(rows)))
        if rows.dtype.kind == "f":
            return [_alone(floats)]
        if rows.dtype.kind == "i" and rows.dtype.itemsize >= 4:  # Token ids, or large numbers.
            return [_alone(kept), _alone(floats)]
        return [_alone(floats), _alone(kept), _alone(lambda x: kept(x.astype("int64")))]

    def call(self, argument: Arguments) -> Any:
        if not self.batch:
            return self.source(*argument.args, **argument.kwargs)
        (x,) = argument.args
        outputs = [self.source(piece) for piece in in_pieces_of(self.batch, x)]
        path, _ = choose_output(outputs[0], self.batch, None)
        return torch.cat([select(y, path).reshape(self.batch, -1) for y in outputs])[: count(x)]

    def running(self) -> AbstractContextManager[object]:
        return self._running()

    @contextmanager
    def _running(self) -> Iterator[None]:
        with inference(self.source), torch.no_grad(), full_precision():
            yield

    def proven_threshold(self, argument: Arguments, output: Path) -> float | None:
        args = (in_pieces_of(self.batch, argument.args[0])[0],) if self.batch else argument.args
        return threshold_of(lambda: select(self.source(*args, **argument.kwargs), output))

    def epsilon(self, rows: Rows) -> float:
        return torch.finfo(first_tensor(self.source).dtype).eps

    def _tensors(self, rows: Rows, floats: bool) -> Any:
        like = first_tensor(self.source)

        def convert(part: Rows) -> Any:
            if not is_numeric(part):
                return list(part)
            tensor = torch.from_numpy(part.astype(part.dtype.newbyteorder("=")))
            return tensor.to(like if floats or tensor.is_floating_point() else like.device)

        return each(convert, rows)

    def _taken(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs that `forward` has a place for. A row's id or its raw text has none."""
        parameters = inspect.signature(self.source.forward).parameters
        if any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
            return inputs
        return {key: x for key, x in inputs.items() if key in parameters}


def _alone(convert: Convert) -> Convert:
    return lambda rows: Arguments((convert(rows),), {})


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
    """No autocast, and no TF32: by default CUDA's convolutions keep only ten bits."""
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends if torch.cuda.is_available() else ():
            backend.fp32_precision = "ieee"
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
