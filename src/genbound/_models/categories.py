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
    present = pd.Series(list(values) if isinstance(values, set) else values).dropna()
    kind = pd.api.types.infer_dtype(present) if len(present) else "missing"
    if kind in ("datetime", "datetime64"):
        return "dates"
    return "numbers" if kind in _NUMBERS else "text" if kind == "string" else f"{kind} values"


def restored(frame: Any, known: Categories, written: Mapping[int, Any], name: str) -> Any:
    """The frame with the categories that `known` lists for each position, or a refusal.

    `written` holds whole columns of a text file, as they are written there.
    """
    frame = frame.copy(deep=False)
    for at, values in known.items():
        column, direct = frame.iloc[:, at], not isinstance(values, set)
        if at in written and (direct or kind_of(column) != "numbers"):
            cells = written[at].loc[frame.index]
            misread = cells.isin(values) | (column.notna() & (kind_of(column) != "text"))
            column = cells.where(misread, column.astype(cells.dtype).where(column.notna()))
            frame.isetitem(at, column)
        if fault := _fault(column, pd.Series(list(values), dtype=object), at in written, direct):
            raise InputError(f"The column {quote(str(column.name))} of {name} {fault}. {_WAY_ON}")
    return frame


def _fault(column: Any, known: Any, from_text: bool, direct: bool) -> str:
    """Why the model would not recognise the column's values, if it would not."""
    if column.dtype == "category":
        column = column.astype(object)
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
