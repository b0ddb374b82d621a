"""Which subgroup and which group each row is in: from a column, or from a value for each row."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from genbound._base.errors import InputError, argument
from genbound._data.labels import Array, in_order, label_text
from genbound._data.rows import numbered_row
from genbound._data.tables import Table

MOST_SUBGROUPS = 10_000


@dataclass(frozen=True, eq=False)
class Membership:
    """The different values of a column, as text, and each row's place among them."""

    name: str
    values: tuple[str, ...]
    codes: Array


def open_subgroups(by: Any, table: Table | None, n: int) -> Membership:
    """The subgroups that `by` names."""
    name, cells = _given_cells("by", by, table, n)
    if (found := distinct(cells, MOST_SUBGROUPS)) is None:
        raise InputError(
            f"{name} has over {MOST_SUBGROUPS:,} different values, too many for subgroups. Put "
            f"them in bands or, if they identify people, use {argument('group')}."
        )
    return Membership(name, *found)


def open_groups(group: Any, table: Table | None, n: int) -> Membership:
    """The groups that `group` names. Every row needs one."""
    name, cells = _given_cells("group", group, table, n)
    found = distinct(cells, n)
    assert found is not None
    values, codes = found
    if "" in values:
        place = (table.place if table else numbered_row)(int((codes == values.index("")).argmax()))
        raise InputError(f"{name} is missing in {place}, so that row's group is not known.")
    return Membership(name, values, codes)


def check_order(keyword: str, given: Any, data: Any) -> None:
    """Refuse a pandas column of the data's own rows in another order. Values go by position."""
    if hasattr(data, "sampler") and given is not None and not isinstance(given, str):
        from genbound._data.loaders import check_sampler_order  # Imports torch.

        check_sampler_order(keyword, data)
    rows = data[0] if isinstance(data, tuple | list) and data else data
    if not (hasattr(given, "iloc") and hasattr(rows, "iloc")) or len(given) != len(rows):
        return
    if not given.index.equals(rows.index) and given.index.isin(rows.index).all():
        raise InputError(
            f"{argument(keyword)} has the data's index in another order. Put it in the data's "
            "order with .loc or, if it matches row by row, pass its .to_numpy()."
        )


def _given_cells(keyword: str, given: Any, table: Table | None, n: int) -> tuple[str, Array]:
    if isinstance(given, str):
        if table is None:
            raise InputError(
                f"{argument(keyword, given)} names a column, and the data is not a table. In "
                "Python, give an array with a value for each row instead."
            )
        return table.columns[table.position(given)], table.labels(given)
    cells = np.asarray(given, dtype=object if isinstance(given, list | tuple) else None)
    kinds = set(map(type, cells.flat)) if cells.dtype == object else set()
    if cells.shape != (n,) or not all(issubclass(kind, Hashable) for kind in kinds):
        raise InputError(
            f"{argument(keyword)} takes one column's name, or one value for each of the {n:,} rows."
        )
    name = getattr(given, "name", None)
    return name if isinstance(name, str) else keyword, cells


def split(codes: Array) -> list[Array]:
    """The places of each code that occurs, from the least code up."""
    counts = np.bincount(codes)
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")
    return np.split(order, np.cumsum(counts[counts > 0])[:-1])


def distinct(cells: Any, most: int) -> tuple[tuple[str, ...], Array] | None:
    """The different values as sorted text, and each cell's place among them.

    A missing cell is the empty string. `None` if there are more than `most`.
    """
    import pandas as pd

    codes, values = pd.factorize(cells)
    if len(values) > most:
        return None
    texts = [label_text(value) for value in values] + [""] * bool((codes < 0).any())
    ordered = in_order(texts)
    places = {text: place for place, text in enumerate(ordered)}
    return ordered, np.array([places[text] for text in texts])[codes]
