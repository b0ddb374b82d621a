"""Any function from a batch to scores or labels."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from genbound._data.rows import Rows, each, is_numeric, parts
from genbound._models.model import Convert, Path, UserModel, copied, is_text, select, sentences


class Function(UserModel):
    """Nothing says what a function wants, so it alone is offered the rows in several forms."""

    def table_forms(self, table: Rows) -> tuple[bool, ...]:
        return (False, True)

    def conversions(self, rows: Rows) -> Iterator[Convert]:
        return any_form(rows)

    def call(self, argument: Any) -> Any:
        torch = sys.modules.get("torch")
        with nullcontext() if torch is None else torch.no_grad():
            return self.source(argument)

    def proven_threshold(self, argument: Any, output: Path) -> float | None:
        if "torch" not in sys.modules:
            return None
        from genbound._models.kinds.last_operation import threshold_of

        return threshold_of(lambda: select(self.call(argument), output))


def any_form(rows: Rows) -> Iterator[Convert]:
    """The rows as they are; failing that as a list of sentences, as tensors, or as floats."""
    yield copied
    if not any(map(is_numeric, parts(rows))):
        if is_text(rows) or getattr(rows, "ndim", 0) == 1:
            yield sentences
        return
    # Code that wants tensors has imported torch by now, in the first call at the latest.
    if uses_torch := "torch" in sys.modules:
        yield _tensors
    if is_numeric(rows) and rows.dtype != np.float32:
        if uses_torch:
            yield lambda x: _tensors(x.astype(np.float32))
        yield lambda x: x.astype(np.float32 if x.dtype.kind == "f" else np.float64)


def _tensors(rows: Rows) -> Any:
    return each(lambda x: sys.modules["torch"].from_numpy(x) if is_numeric(x) else x, copied(rows))
