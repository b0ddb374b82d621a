"""`study`: do the runs that are not yet stored, then write the table and the statistics.

The study's folder gets one file in `runs/` for each finished run, written once. Those files may
come from other grids and other data.
"""

import csv
import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import ClassVar

import joblib
import pandas as pd
from pyarrow import parquet

from genbound._analyze.theorems import Theorems, check_theorems
from genbound._base.errors import InputError, argument, check_count, check_delta
from genbound._base.files import PathLike, check_outputs, existing, in_use, output_folder
from genbound._base.notes import Note, assumed
from genbound._base.options import entry_point
from genbound._base.progress import track
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._models.torch.module import open_device
from genbound._results.result import Result, json_text, read_document
from genbound._study.measures import PUBLISHED, RESHAPED
from genbound._study.result import UNCAPPED, Run, Study, value_of
from genbound._study.runs import FIRST_COLUMNS, NUMBER_COLUMNS, StudyPlan, Task, digest
from genbound._study.settings import MeasuresSection, read_study_file
from genbound._study.statistics import score
from genbound._study.workers import run_locally, run_on_cluster

_MOST_WORKERS = 4096
_CRASHED = "Its worker process died each time that it was tried. It may have run out of memory."
_RESULT_FILES = ("results.parquet", "results.csv", "study.json")
_FORMULA = re.compile(r"^(?=\s*[=+\-@]|[\t\r\n])")
_BASELINE = "1/n"
_SEEDS = 4  # The fewest that give the 12 pairs which Dziugaite et al. ask of an environment.


@entry_point()
def study(
    file: PathLike,
    *,
    out: PathLike,
    workers: int | None = None,
    scheduler: str | None = None,
    theorems: Theorems | None = None,
    delta: float = 0.05,
    trust: bool = False,
    assume: str | Sequence[str] | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Study:
    """Train or read many networks, measure them, and score each measure against their gaps.

    Args:
        file: The study file, in TOML.
        out: The folder that gets `results.parquet`, `results.csv`, `study.json` and `runs/`. Runs
            that are stored there are not done again. No other file in it is replaced.
        workers: Processes on this machine, of one thread each. By default, one for each core.
        scheduler: The address of a Dask scheduler, whose workers are used instead.
        theorems: Your own bounds by name, as for `analyze`. Each is applied to every run.
        delta: The chance that a bound may fail, for each bound of each run by itself.
        trust: Load checkpoints that can run code.
        assume: Codes of refusals to override, for the data and for every run.
        seed: The seed of runs for which the file names none.
        device: `cpu` or `cuda`, on the workers.

    Raises:
        InputError: The file, the data or an argument is at fault, or the scheduler is lost.
    """
    seed = check_count("seed", seed, 0, 2**64 - 1)
    if workers is not None:
        check_count("workers", workers, 1, _MOST_WORKERS)
    if scheduler is None:
        open_device(device)
    elif workers is not None:
        raise InputError(
            f"Give {argument('workers')} or {argument('scheduler')}, not both: a cluster has its "
            "own workers."
        )
    delta, theorems, path = check_delta(delta), check_theorems(theorems), existing(file)
    content = read_study_file(path)
    inputs = path, content.data.train, content.data.test
    check_outputs(*(Path(out, name) for name in _RESULT_FILES), inputs=inputs)
    try:
        plan = StudyPlan(content, path.parent, theorems, delta, str(device))
        tasks = plan.tasks(content, path.parent, seed, trust)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    overridden = assumed()
    with output_folder(out, inputs) as folder:
        folder.check_free(_RESULT_FILES, _earlier_result(folder.path))
        runs = _complete(plan, tasks, folder.path / "runs", workers, scheduler)
        result = replace(_summarize(path.stem, plan, runs), assumed=overridden)
        files = _tables(result.runs) | {"study.json": json_text(result.to_dict())}
        folder.replace(files, _earlier_result(folder.path))
    return result


@dataclass(frozen=True, kw_only=True, repr=False)
class _RunFile(Result):
    kind: ClassVar[str] = "run"
    format: ClassVar[int] = 1

    genbound_version: str
    run: Run


def run_files(folder: Path) -> dict[str, Path]:
    """The file of each stored run, which no output may replace. Other files are the user's."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(
            f"{folder} is in the way of the study's folder of runs. Move it, or choose another "
            "folder."
        )
    return {path.stem: in_use(path) for path in folder.glob(f"r{'[0-9a-f]' * 16}.json")}


def read_run(path: Path) -> Run:
    try:
        return _RunFile._from_dict(read_document(path), path).run
    except InputError as error:
        raise InputError(f"{error} Remove that file to do its run again.") from error


def _complete(
    plan: StudyPlan,
    tasks: dict[str, Task],
    folder: Path,
    workers: int | None,
    scheduler: str | None,
) -> list[Run]:
    """The run of each task in order: read from the folder of runs, or done now and put there."""
    stored = run_files(folder)
    runs = {key: read_run(stored[key]) for key in tasks if key in stored}
    pending = {key: task for key, task in tasks.items() if key not in stored}
    if scheduler is None or not pending:
        outcomes = run_locally(plan, pending, workers or joblib.cpu_count())
    else:
        name = digest(plan.identity, plan.wanted.model_dump(), plan.device, str(folder.resolve()))
        outcomes = run_on_cluster(plan, pending, scheduler, f"genbound{name[:12]}")
    unsettled = 0
    with closing(outcomes):
        for key, outcome in track(outcomes, "Runs", len(pending)):
            runs[key], final = outcome or (plan.failed(pending[key], _CRASHED), False)
            if final:
                _RunFile(genbound_version=__version__, run=runs[key]).save(folder / f"{key}.json")
            unsettled += not final

    if unsettled:
        message = (
            f"Failed runs that will be tried again when you repeat the command: {unsettled:,}."
        )
        plan.notes.append(Note("to-retry", message))
    if others := len(stored.keys() - tasks.keys()):
        message = f"Stored runs of other settings, data or code, left out here: {others:,}."
        plan.notes.append(Note("other-runs", message))
    return [runs[key] for key in tasks]


def _earlier_result(folder: Path) -> list[str]:
    """Those of the three result files that are there, and that a study wrote."""
    header = ",".join(f'"{name}"' for name in FIRST_COLUMNS)
    checks: dict[str, Callable[[Path], bool]] = {
        "results.parquet": lambda file: parquet.read_schema(file).names[:3] == FIRST_COLUMNS,
        "results.csv": lambda file: file.read_bytes().startswith(header.encode()),
        "study.json": lambda file: json.loads(file.read_bytes())["kind"] == Study.kind,
    }
    ours = []
    for name, is_ours in checks.items():
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (folder / name).is_file() and is_ours(folder / name):
                ours.append(name)
    return ours


def _tables(runs: Sequence[Run]) -> dict[str, str | bytes]:
    """The table as Parquet and as CSV. A number that a run lacks is left empty."""
    parts = [
        pd.DataFrame([(run.id, run.status, run.failure) for run in runs], columns=FIRST_COLUMNS),
        pd.DataFrame([run.settings for run in runs]),
        pd.DataFrame(map(attrgetter(*NUMBER_COLUMNS), runs), columns=NUMBER_COLUMNS, dtype=float),
        pd.DataFrame([run.bounds for run in runs], dtype=float).add_prefix("bound."),
        pd.DataFrame([run.log10_uncapped for run in runs], dtype=float).add_prefix(UNCAPPED),
        pd.DataFrame([run.measures for run in runs], dtype=float).add_prefix("measure."),
    ]
    types = {"failure": "string", "n": "Int64", "epochs_run": "Int64"}
    table = pd.concat(parts, axis=1).astype(types)
    # An apostrophe goes before text that a spreadsheet would run as a formula.
    text = table.replace(_FORMULA, "'", regex=True)
    return {
        "results.parquet": table.to_parquet(index=False),
        "results.csv": text.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"),
    }


def _summarize(name: str, plan: StudyPlan, runs: Sequence[Run]) -> Study:
    """The result of a study whose `runs` have all ended, in the order of its tasks."""
    runs = _as_ranked(runs, plan.wanted)
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    varying = [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]
    axes = tuple(key for key in varying if key not in ("seed", "checkpoint"))
    done = [run for run in runs if run.status == "done"]
    names = [name for run in done for name in run.measures]
    names += [UNCAPPED + x for run in done for x, v in run.log10_uncapped.items() if v is not None]
    columns = {name: [value_of(name, run) for run in done] for name in dict.fromkeys(names)}
    if len({run.n for run in done}) > 1:
        columns[_BASELINE] = [1 / run.n if run.n else None for run in done]
    scores = score(
        columns,
        # Equal gaps must tie, whichever two errors they are the difference of.
        [round(run.gap, 12) for run in done if run.gap is not None],
        {axis: [run.settings.get(axis) for run in done] for axis in axes},
        plan.data.test.n,
    )
    warnings = dict.fromkeys([*plan.notes, *_warnings(done, axes, plan.wanted.over_n)])
    return Study(
        genbound_version=__version__,
        name=printable(name),
        delta=plan.delta,
        axes=axes,
        runs=tuple(runs),
        scores=tuple(s for s in scores if s.measure != _BASELINE),
        baseline=next((s for s in scores if s.measure == _BASELINE), None),
        warnings=tuple(Note(note.code, printable(note.message)) for note in warnings),
    )


def _as_ranked(runs: Sequence[Run], wanted: MeasuresSection) -> list[Run]:
    """The stored runs, with their measures as the table and the ranking have them."""
    # Only a convolution makes the measures of reshaped kernels differ from the plain ones.
    twins = [(name, name.removesuffix("_reshaped")) for name in RESHAPED]
    differ = any(run.measures.get(a) != run.measures.get(b) for run in runs for a, b in twins)
    hidden = () if differ or "only" in wanted.model_fields_set else RESHAPED
    ranked = []
    for run in runs:
        values = {name: value for name, value in run.measures.items() if name not in hidden}
        for name, value in values.items():
            if wanted.over_n and name in PUBLISHED and value is not None and run.n:
                values[name] = _over_n(name, value, run.n)
        ranked.append(replace(run, measures=values))
    return ranked


def _over_n(name: str, value: float, n: int) -> float | None:
    """A measure μ as √(μ/n), or as the logarithm of that."""
    if name.startswith("log_"):
        return (value - math.log(n)) / 2
    return math.sqrt(value / n) if value >= 0 else None


def _warnings(done: Sequence[Run], axes: Sequence[str], over_n: bool) -> Iterator[Note]:
    by_code = defaultdict(list)
    for run in done:
        for code, note in {note.code: note for note in run.warnings}.items():
            by_code[code].append(note.message)
    for code, messages in by_code.items():
        yield Note(code, f"{messages[0]} Such a warning is in {len(messages):,} of the runs.")
    repeats = Counter(tuple(run.settings.get(axis) for axis in axes) for run in done)
    if axes and done and max(repeats.values()) < _SEEDS:
        message = f"With fewer than {_SEEDS} seeds for each setting, the sign errors are noisy."
        yield Note("few-seeds", message)
    if not over_n and len({run.n for run in done}) > 1:
        message = "The sample size varies. To rank √(measure/n), set over_n = true in [measures]."
        yield Note("sample-size-varies", message)
