"""Records in JSON: one object to a line, an array of objects, or such an array in a document."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd
from pydantic_core import from_json

from genbound._base.errors import InputError, argument, blame
from genbound._base.notes import doubt
from genbound._base.text import listing
from genbound._data.rows import check_expansion
from genbound._data.tables import FrameTable, check_no_sheet

# Where the logs of Inspect and promptfoo keep their records, each after a key that marks the log.
_LOGS = {"eval": "samples", "evalId": "results.results", "config": "results.results"}


class JsonTable(FrameTable):
    """The keys of the records are the columns. A key that a record lacks is a missing value.

    `sheet` is the path of the records in a document that holds several arrays of them.
    """

    in_file = True

    def __init__(self, name: str, data: bytes, lines: bool, sheet: str | None, main: bool) -> None:
        self._data, self._by_line = data, lines and not data.lstrip().startswith(b"[")
        if not self._by_line:
            with blame(f"{name} is not valid JSON"):
                text = data.decode().strip()
                document, end = json.JSONDecoder().raw_decode(text)
            self._by_line = end < len(text)  # Spark and others give JSON Lines the suffix .json.
        if self._by_line or isinstance(document, list):
            check_no_sheet(name, sheet, main)
            rows = self._lines(name) if self._by_line else document
        else:
            rows = _records(name, document, sheet, main)
        if set(map(type, rows)) - {dict}:
            stray = next(row for row, record in enumerate(rows) if type(record) is not dict)
            raise InputError(
                f'{name}, {self.place(stray)} is not a JSON object, such as {{"label": 1}}.'
            )
        check_expansion(name, len(data), 8 * len(rows) * len(set().union(*rows)))
        with blame(f"{name} cannot be read as a table"):
            frame = pd.DataFrame(rows)
        super().__init__(frame, name)

    def place(self, row: int) -> str:
        if not self._by_line:
            return f"record {row + 1}"
        lines = [line for line, text in enumerate(self._data.splitlines(), 1) if text.strip()]
        return f"line {lines[row]}"

    def _lines(self, name: str) -> list[Any]:
        # One call is several times as fast as one for each line, which can name the faulty line.
        with suppress(ValueError):
            body = self._data.strip()
            rows: list[Any] = from_json(b"[%b]" % body.replace(b"\n", b",\n"))
            if len(rows) == body.count(b"\n") + 1:
                return rows
        rows = []
        for row, text in enumerate(filter(bytes.strip, self._data.splitlines())):
            try:
                rows.append(json.loads(text))
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{name}, {self.place(row)} is not a JSON object: "
                    f"{getattr(error, 'msg', error)}. Each line must hold one whole record."
                ) from None
        return rows


def _records(name: str, document: Any, sheet: str | None, main: bool) -> list[Any]:
    arrays = dict(_arrays(document, ""))
    if sheet in arrays:
        return arrays[sheet]
    if not arrays:
        raise InputError(
            f"{name} holds no array of records. Save one object for each row, as with "
            "frame.to_json(file, orient='records')."
        )
    logs = [path for key, path in _LOGS.items() if key in document and path in arrays]
    if "eval" in document and "plan" in document and not logs:
        raise InputError(f"{name} is an Inspect log that was saved without its samples.")
    if (sheet is not None and main) or not (logs or len(arrays) == 1):
        raise InputError(
            f"{name} holds records under {listing(arrays)}. Choose with {argument('sheet')}."
        )
    if logs == ["samples"] and document.get("status", "success") != "success":
        doubt(
            "unfinished-log",
            f"{name} is the log of a run that did not finish, so it lacks the samples that took "
            "longest or failed.",
            "Finish the run with `inspect eval-retry`.",
        )
    return arrays[logs[0]] if logs else next(iter(arrays.values()))


def _arrays(value: Any, path: str) -> Iterator[tuple[str, list[Any]]]:
    """Each array of objects in a document, with its dotted path."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _arrays(part, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield path, value
