"""A study's folder: one file for each finished run, written once, and the table of all runs."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd
from pyarrow import parquet

from genbound._base.errors import InputError
from genbound._base.files import OutputFolder, write_file
from genbound._base.version import __version__
from genbound._results.result import Result, json_text, read_document
from genbound._study.result import Run, Setting, Study

_NUMBERS = ("n", "epochs_run", "train_error", "test_error", "gap")
FIRST_COLUMNS = ["run", "status", "failure"]
OWN_COLUMNS = (*FIRST_COLUMNS, *_NUMBERS)
"""Names that no setting may take."""
_FORMULA = re.compile(r"^(?=\s*[=+\-@]|[\t\r\n])")


def tables(runs: Sequence[Run]) -> tuple[bytes, str]:
    """The table as Parquet and as CSV. A number that a run lacks is left empty."""
    parts = [
        pd.DataFrame([_head(run) for run in runs]).astype({"failure": "string"}),
        pd.DataFrame([run.settings for run in runs]),
        pd.DataFrame(
            {name: [getattr(run, name) for run in runs] for name in _NUMBERS}, dtype=float
        ),
        pd.DataFrame([run.bounds for run in runs], dtype=float).add_prefix("bound."),
        pd.DataFrame([run.log10_uncapped for run in runs], dtype=float).add_prefix(
            "log10_uncapped."
        ),
        pd.DataFrame([run.measures for run in runs], dtype=float).add_prefix("measure."),
    ]
    table = pd.concat(parts, axis=1).astype({"n": "Int64", "epochs_run": "Int64"})
    parquet = table.to_parquet(index=False)
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(_as_text)
    return parquet, table.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def _head(run: Run) -> dict[str, str | None]:
    return {"run": run.id, "status": run.status, "failure": run.failure}


def _as_text(cell: Setting) -> Setting:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return _FORMULA.sub("'", cell) if isinstance(cell, str) else cell


@dataclass(frozen=True, kw_only=True, repr=False)
class _RunFile(Result):
    kind: ClassVar[str] = "run"
    format: ClassVar[int] = 1

    genbound_version: str
    run: Run


class Store:
    """The folder `runs` of a study. Its files may come from other grids and other data."""

    def __init__(self, out: Path) -> None:
        self._folder = out / "runs"
        if os.path.lexists(self._folder) and not self._folder.is_dir():
            raise InputError(
                f"{self._folder} is in the way of the study's folder of runs. Move it, or choose "
                "another folder."
            )

    def files(self) -> list[Path]:
        """The file of each stored run. Others in the folder are the user's."""
        return list(self._folder.glob(f"r{'[0-9a-f]' * 16}.json"))

    def ids(self) -> set[str]:
        """The runs that are stored."""
        return {path.stem for path in self.files()}

    def read(self, ids: Iterable[str]) -> dict[str, Run]:
        """Those of the runs `ids` that are stored."""
        return {run: self._read(run) for run in self.ids().intersection(ids)}

    def write(self, run: Run) -> None:
        """Store a finished run."""
        document = _RunFile(genbound_version=__version__, run=run).to_dict()
        write_file(self._folder / f"{run.id}.json", json_text(document))

    def _read(self, run: str) -> Run:
        path = self._folder / f"{run}.json"
        try:
            return _RunFile._from_dict(read_document(path), path).run
        except InputError as error:
            raise InputError(f"{error} Remove that file to do its run again.") from error


def _is_parquet_table(file: Path) -> bool:
    return bool(parquet.read_schema(file).names[: len(FIRST_COLUMNS)] == FIRST_COLUMNS)


def _is_csv_table(file: Path) -> bool:
    start = "".join(f'"{name}",' for name in FIRST_COLUMNS).encode()
    with file.open("rb") as stream:
        return stream.read(len(start)) == start


def _is_study(file: Path) -> bool:
    document = json.loads(file.read_bytes())
    return isinstance(document, dict) and document.get("kind") == Study.kind


RESULT_FILES: dict[str, Callable[[Path], bool]] = {
    "results.parquet": _is_parquet_table,
    "results.csv": _is_csv_table,
    "study.json": _is_study,
}


def check_free(folder: OutputFolder) -> None:
    """Refuse a folder in which a result would replace an input or a file of the user's."""
    folder.check_free(RESULT_FILES, _earlier_result(folder.path))


def write_result(folder: OutputFolder, study: Study) -> None:
    """Replace the tables and `study.json`, all three or none."""
    contents = (*tables(study.runs), json_text(study.to_dict()))
    folder.replace(dict(zip(RESULT_FILES, contents, strict=True)), _earlier_result(folder.path))


def _earlier_result(folder: Path) -> list[str]:
    """Those of the three files that are there, and that a study wrote."""

    def is_ours(name: str) -> bool:
        try:
            return (folder / name).is_file() and RESULT_FILES[name](folder / name)
        except (OSError, ValueError):
            return False

    return list(filter(is_ours, RESULT_FILES))
