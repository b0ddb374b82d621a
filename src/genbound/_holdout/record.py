"""Records: a result stored with the arguments that made it, and with hashes of its inputs."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from genbound._analyze.result import Report
from genbound._base.errors import InputError
from genbound._base.files import OutputFolder, PathLike, output_folder
from genbound._data.digests import NOTHING, of_file, of_model, of_rows
from genbound._data.readers.tables import table_of
from genbound._data.sample import open_sample
from genbound._holdout.result import Holdout
from genbound._results.result import RECORD_FILE, Fingerprint, Record, json_text, read_document

Recordable = TypeVar("Recordable", Holdout, Report)

DATA = ("holdout", "train", "unlabelled")
MODELS = ("model", "against", "init", "surrogate")
NEVER_STORED = ("out", "trust", "device")
"""These change no number, and a record must not be able to set them."""


def recorded(run: Callable[..., Recordable], arguments: Mapping[str, Any]) -> Recordable:
    """Call `run` with all its `arguments`, and store the result in the folder `arguments["out"]`.

    Plain values are stored and all else is hashed, so a new keyword of `run` needs nothing here,
    unless it takes data or a model.
    """
    out: PathLike = arguments["out"]
    given = {name: value for name, value in arguments.items() if value is not None}
    del given["out"]
    with output_folder(out, [x for name, x in given.items() if is_input(name, x)]) as folder:
        ours = _earlier(folder)
        folder.check_free([RECORD_FILE], ours)
        given = readable_twice(given)
        result = run(**given)
        options: dict[str, Any] = {
            name: _plain(value)
            for name, value in given.items()
            if name not in NEVER_STORED and not is_input(name, value)
        }
        inputs = {
            input_name(name): fingerprint(name, given)
            for name in given
            if name not in (*NEVER_STORED, *options)
        }
        result = replace(result, record=Record(options, inputs))
        folder.replace({RECORD_FILE: json_text(result.to_dict())}, ours)
    return result


def input_name(keyword: str) -> str:
    """What a record and `verify` call an argument: the `data` of `holdout` is held-out data."""
    return "holdout" if keyword == "data" else keyword


def is_input(keyword: str, value: Any) -> bool:
    """Whether an argument is data, a model or code, which a record hashes and never stores."""
    if keyword == "against" and isinstance(value, str):  # A model's file, or a column.
        return os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
    if keyword in ("by", "group"):
        return not isinstance(value, str)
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
        table = table_of(value, "the data", arguments.get("label"), arguments.get("encoding"))
        if table is not None:
            return of_rows(table.frames())
        return of_rows((x, y) for _, x, y in _sample(keyword, arguments).chunks())
    if keyword in ("by", "group"):
        return of_rows([np.asarray(value)])
    if keyword == "arch" and isinstance(value, str):
        return of_file(value.rpartition(":")[0])
    return of_model(value)


def _sample(keyword: str, arguments: Mapping[str, Any]) -> Any:
    return open_sample(
        arguments[keyword],
        label=arguments.get("label"),
        layout=arguments.get("layout"),
        labelled=keyword != "unlabelled",
    )


def _plain(value: Any) -> Any:
    """A value as JSON data, or `NOTHING` if it has no such form."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range):
        items = [_plain(item) for item in value]
        return NOTHING if any(item is NOTHING for item in items) else items
    finite = isinstance(value, float) and math.isfinite(value)
    return value if finite or isinstance(value, int | str) else NOTHING


def _earlier(folder: OutputFolder) -> tuple[str, ...]:
    """The file of an earlier record in the folder. Any other of that name is the user's."""
    from genbound._results.result import FOLDER_FILES

    for name in FOLDER_FILES:
        if name != RECORD_FILE and (folder.path / name).exists():
            raise InputError(f"{folder.path} holds a {name}. Give the record a folder of its own.")
    try:
        return (RECORD_FILE,) if read_document(folder.path / RECORD_FILE).get("record") else ()
    except InputError:
        return ()
