"""JSON Lines: one object to a line, whose keys are the columns."""

import json

import pandas as pd

from genbound._base.errors import InputError, blame
from genbound._data.rows import check_expansion
from genbound._data.tables import FrameTable


class JsonLinesTable(FrameTable):
    """A key that a line lacks is a missing value. The table is held in memory."""

    def __init__(self, name: str, data: bytes) -> None:
        rows, self._lines = [], []
        for line, text in enumerate(data.splitlines(), 1):
            if not text.strip():
                continue
            with blame(f"{name}, line {line} is not a JSON object"):
                row = json.loads(text)
            if not isinstance(row, dict):
                raise InputError(f'{name}, line {line} is not a JSON object, such as {{"a": 1}}.')
            rows.append(row)
            self._lines.append(line)
        check_expansion(name, len(data), 8 * len(rows) * len({key for row in rows for key in row}))
        with blame(f"{name} cannot be read as a table"):
            frame = pd.DataFrame(rows)
        super().__init__(frame, name)

    def place(self, row: int) -> str:
        return f"line {self._lines[row]}"

    def holds_lists(self, position: int) -> bool:
        column = self._column(position)
        return column.dtype == object and any(isinstance(cell, list | dict) for cell in column)
