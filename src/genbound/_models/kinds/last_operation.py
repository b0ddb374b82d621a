"""Whether torch code's one output is a logit or a probability, from the operation that made it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_AFFINE = {"addmm", "mm", "mv", "addmv", "bmm", "linear", "convolution", "_convolution"}
_COPIES = {"clone", "_to_copy", "index", "index_select", "_unsafe_view", "lift_fresh"}


class _Watch(TorchDispatchMode):
    """Keeps, for the memory of each tensor, the threshold that its last write proves."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.proven: dict[int, float | None] = {}

    def of(self, tensor: Any) -> float | None:
        return self.proven.get(_memory(tensor)) if _is_dense(tensor) else None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__.removesuffix("_")
        if not func.is_view:
            proven = self._proves(name, args)
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if _is_dense(tensor):
                    whole = tensor.nbytes == tensor.untyped_storage().nbytes()
                    self.proven[_memory(tensor)] = proven if whole else None
        return result

    def _proves(self, name: str, args: Sequence[Any]) -> float | None:
        if name in _AFFINE:
            return 0.0
        if name == "sigmoid" or (name == "_softmax" and args[0].shape[args[1]] == 2):
            return 0.5
        if name == "add" and self.of(args[0]) == 0 and isinstance(args[1], torch.nn.Parameter):
            return 0.0
        return self.of(args[0]) if name in _COPIES else None


def _is_dense(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def threshold_of(run: Callable[[], Any]) -> float | None:
    """0 if `run` returns an affine layer's output, ½ if a sigmoid's, and otherwise `None`."""
    watch = _Watch()
    with watch:
        output = run()
    return watch.of(output)
