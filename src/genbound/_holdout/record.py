"""Records: a result stored with the arguments that made it, and with hashes of its inputs."""

import datetime
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from genbound._base.files import output_folder
from genbound._base.options import DataOptions
from genbound._data.digests import NOTHING, as_float32, of_file, of_model, of_rows
from genbound._data.rows import Sample, is_table, join, to_array
from genbound._data.sample import open_sample, table_of
from genbound._data.tables import Table
from genbound._results.result import RECORD_FILE, Fingerprint, Record, Result, json_text, own_files

Recordable = TypeVar("Recordable", bound=Result)

DATA = ("holdout", "train", "unlabelled")
MODELS = ("model", "init", "surrogate")
NEVER_STORED = ("out", "trust", "device")
"""These change no number, and a record must not be able to set them."""
_ANSWERS = ("prediction", "score", "value", "judge", "against")
_COLUMNS = ("by", "group", "id")
MOST_COLUMNS = 8
"""A list of up to this many items is a list of columns. A longer one has a value for each row."""


def recorded(run: Callable[..., Recordable], arguments: Mapping[str, Any]) -> Recordable:
    """Call `run` with all its `arguments`, and store the result in the folder `arguments["out"]`.

    Plain values are stored and all else is hashed, so a new keyword of `run` needs nothing here,
    unless it takes data or a model.
    """
    flat = {**arguments, **arguments.get("options", {}), "options": None}
    given = {name: value for name, value in flat.items() if value is not None}
    out = given.pop("out")
    with output_folder(out, [x for name, x in given.items() if is_input(name, x)]) as folder:
        ours = own_files(folder.path, RECORD_FILE)
        folder.check_free([RECORD_FILE], ours)
        given = readable_twice(given)
        result: Any = run(**given)
        kept = {name: value for name, value in given.items() if name not in NEVER_STORED}
        options = {name: _plain(x) for name, x in kept.items() if not is_input(name, x)}
        inputs = {input_name(x): fingerprint(x, given) for x in kept if x not in options}
        result = replace(result, record=Record(options, inputs, str(datetime.date.today())))
        folder.replace({RECORD_FILE: json_text(result.to_dict())}, ours)
    return cast(Recordable, result)


def input_name(keyword: str) -> str:
    """What a record and `verify` call an argument: the `data` of `holdout` is held-out data."""
    return "holdout" if keyword == "data" else keyword


def is_input(keyword: str, value: Any) -> bool:
    """Whether an argument is data, a model or code, which a record hashes and never stores."""
    if keyword in _ANSWERS:  # Text names a column, unless there is such a file.
        exists = os.path.exists if keyword == "against" else os.path.isfile
        return not isinstance(value, str) or exists(os.path.expanduser(value))  # noqa: PTH111
    if keyword in _COLUMNS:
        items = value if isinstance(value, list | tuple) else [value]
        return len(items) > MOST_COLUMNS or not all(isinstance(item, str) for item in items)
    if keyword == "arch":
        return not isinstance(value, str) or ".py" in value
    return input_name(keyword) in (*DATA, *MODELS) or _plain(value) is NOTHING


def readable_twice(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with any stream of batches opened, so that it is both hashed and judged."""
    return {
        name: _sample(name, arguments)
        if input_name(name) in DATA and isinstance(value, Iterator)
        else value
        for name, value in arguments.items()
    }


def fingerprint(keyword: str, arguments: Mapping[str, Any]) -> Fingerprint:
    """What identifies one of a call's inputs."""
    value = arguments[keyword]
    if input_name(keyword) in DATA:
        if (table := _table(keyword, arguments)) is not None:
            return of_rows(table.frames(table.columns))
        return of_rows((x, y) for _, x, y in _sample(keyword, arguments).chunks())
    if keyword == "arch" and isinstance(value, str):
        return of_file(value.rpartition(":")[0])
    rows = isinstance(value, list | tuple | Mapping) or hasattr(value, "shape")
    return (
        of_rows([_cells(value)]) if rows and keyword in (*_ANSWERS, *_COLUMNS) else of_model(value)
    )


def as_recorded(keyword: str, arguments: Mapping[str, Any], was: Fingerprint) -> Any:
    """The data in the form that has this hash, or `None`. A text file forgets what was float32."""
    if fingerprint(keyword, arguments) == was:
        return arguments[keyword]
    table = _table(keyword, arguments)
    frames = () if table is None else as_float32(join(list(table.frames(table.columns))))
    return next((frame for frame in frames if of_rows([frame]) == was), None)


def _cells(value: Any) -> Any:
    """A value for each row, or several such columns, in a form that can be hashed."""
    if isinstance(value, Mapping):
        return {name: _cells(part) for name, part in value.items()}
    if isinstance(value, list | tuple) and any(np.ndim(item) for item in value[:MOST_COLUMNS]):
        return tuple(map(_cells, value))
    return value if is_table(value) else np.atleast_1d(to_array(value, "a column"))


def _table(keyword: str, arguments: Mapping[str, Any]) -> Table | None:
    return table_of(arguments[keyword], cast(DataOptions, arguments), main=False)


def _sample(keyword: str, arguments: Mapping[str, Any]) -> Sample:
    options = cast(DataOptions, {"rotate": "none", **arguments})
    return open_sample(arguments[keyword], options, labelled=keyword != "unlabelled", main=False)


def _plain(value: Any) -> Any:
    """A value as JSON data, or `NOTHING` if it has no such form."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range):
        items = [_plain(item) for item in value]
        return NOTHING if any(item is NOTHING for item in items) else items
    if isinstance(value, Mapping):
        entries = {str(key): _plain(item) for key, item in value.items()}
        return NOTHING if any(item is NOTHING for item in entries.values()) else entries
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or isinstance(value, int | str) else NOTHING
