"""Any function from a batch to scores or labels."""

import copy
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from genbound._data.rows import Rows, each, is_numeric, is_table, parts
from genbound._models.model import Convert, Path, UserModel, select


class Function(UserModel):
    """It gets numbers as a tensor or, failing that, as an array, and other rows as they are."""

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        if is_numeric(rows) and rows.dtype.kind != "f":
            return [_tensors, copied, lambda x: _tensors(_floats(x)), _floats]
        if any(map(is_numeric, parts(rows))):
            return [_tensors, copied]
        return untouched(rows)

    def call(self, argument: Any) -> Any:
        with _without_gradients():
            return self.source(argument)

    def proven_threshold(self, argument: Any, output: Path) -> float | None:
        if "torch" not in sys.modules:
            return None
        from genbound._models.kinds.last_operation import threshold_of

        return threshold_of(lambda: select(self.call(argument), output))


def copied(rows: Rows) -> Rows:
    """The rows, in a copy that a model may write on."""
    return each(lambda part: part.copy() if hasattr(part, "copy") else copy.copy(part), rows)


def untouched(rows: Rows) -> list[Convert]:
    """Rows as they are and, failing that, a lone column of text as a list of sentences."""
    if is_table(rows) and rows.shape[1] == 1 and rows.dtypes.iloc[0].kind not in "biuf":
        return [copied, lambda table: table.iloc[:, 0].tolist()]
    return [copied, lambda x: x.tolist()] if getattr(rows, "ndim", 0) == 1 else [copied]


def _floats(x: Rows) -> Rows:
    return x.astype(np.float64 if np.abs(x).max() > 2**24 else np.float32)


def _tensors(rows: Rows) -> Any:
    import torch

    return each(lambda x: torch.from_numpy(x.copy()) if is_numeric(x) else copy.copy(x), rows)


def _without_gradients() -> AbstractContextManager[object]:
    torch = sys.modules.get("torch")
    return nullcontext() if torch is None else torch.no_grad()
