"""A table's categorical columns, with the values that the model was fitted on.

A text file keeps no types: the postcode "01067" reads as a number, and the category "None" as a
missing value. Most encoders would take both for unseen categories, and answer without an error.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from genbound._base.errors import InputError
from genbound._base.text import quote
from genbound._models.model import Categories

_NUMBERS = ("integer", "floating", "mixed-integer-float", "boolean", "decimal")
_WAY_ON = "Pass a frame, or a Parquet file, with the column types that the model was fitted on."


def kind_of(values: Any) -> str:
    """What a column or a list holds, apart from missing values."""
    present = pd.Series(values).dropna()
    kind = pd.api.types.infer_dtype(present) if len(present) else "missing"
    if kind in ("datetime", "datetime64"):
        return "dates"
    return "numbers" if kind in _NUMBERS else "text" if kind == "string" else f"{kind} values"


def restored(frame: Any, categories: Categories, written: Mapping[int, Any], name: str) -> Any:
    """The frame with the values and types that the model knows, or a refusal.

    `written` holds whole columns of a text file, as they are written there.
    """
    frame = frame.copy(deep=False)
    for at, known in categories.items():
        column = frame.iloc[:, at]
        if at in written and (known.direct or kind_of(column) != "numbers"):
            cells = written[at].loc[frame.index]
            misread = cells.isin(known.values) | (column.notna() & (kind_of(column) != "text"))
            column = cells.where(misread, column.astype(cells.dtype).where(column.notna()))
        distinct = pd.Series(list(column.unique()), dtype=object)
        if fault := _fault(
            distinct, pd.Series(known.values, dtype=object), at in written, known.direct
        ):
            raise InputError(f"The column {quote(str(column.name))} of {name} {fault}. {_WAY_ON}")
        if known.typed and column.dtype != "category":
            # The library matches these to its own by value, and decides what an unseen one means.
            own = pd.Index(known.values)
            unseen = column[column.notna() & ~column.isin(own)].unique()
            dtype = pd.CategoricalDtype(own.append(pd.Index(unseen)) if len(unseen) else own)
            column = pd.Categorical.from_codes(dtype.categories.get_indexer(column), dtype=dtype)
        frame.isetitem(at, column)
    return frame


def _fault(column: Any, known: Any, from_text: bool, direct: bool) -> str:
    """Why the model would not recognise a column with these distinct values, if it would not."""
    present, gaps = column.dropna(), column[column.isna()]
    if not present.empty and known.notna().any():
        found, wanted = kind_of(present), kind_of(known)
        if found != wanted and (direct or wanted == "dates") and not wanted.startswith("mixed"):
            return f"holds {found}, but the model's categories for it are {wanted}"
        if found == wanted == "numbers":
            unseen = present[~present.isin(known)].to_numpy(np.float32)
            if np.isin(unseen[unseen % 1 != 0], known.dropna().to_numpy(np.float32)).any():
                return "holds the model's categories in another precision"
    blanks = {None if x is None else "NaN" for x in known[known.isna()]}
    lost_none = None in blanks and (from_text or "NaN" not in blanks)
    if (lost_none and any(x is not None for x in gaps)) or (
        from_text and len(gaps) and known.isin([""]).any()
    ):
        return "has empty cells, and the model tells None, NaN and the empty string apart"
    return ""
