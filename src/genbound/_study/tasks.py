"""From a study file to its tasks, and what a worker does with each."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import joblib
import torch
from threadpoolctl import threadpool_limits

from genbound._analyze.analyze import report_on
from genbound._analyze.result import Margins
from genbound._analyze.theorems import Request, Theorems, check_theorems
from genbound._base.errors import InputError, reraise, summary
from genbound._base.notes import Note, asking
from genbound._base.text import listing, one_line
from genbound._base.version import __version__
from genbound._models.opening import SUFFIXES
from genbound._models.torch.devices import seeded
from genbound._study.measures import choose, is_measurable, load_function, measure
from genbound._study.quantities import FlatnessSettings
from genbound._study.result import Run
from genbound._study.runs import (
    Checkpoint,
    Dataset,
    GridPoint,
    count_runs,
    list_checkpoints,
    list_trainings,
    open_dataset,
    try_models,
)
from genbound._study.settings import (
    StudyFile,
    digest,
    find_code,
    locate,
    locate_backbone,
    read_sections,
    run_id,
)
from genbound._train.loop import DivergedError


@dataclass(frozen=True)
class OwnTheorems:
    """Functions, and `file.py:function` names. It pickles, even where they are lambdas."""

    functions: Theorems
    files: tuple[str, ...]
    contents: tuple[object, ...]
    """Plain data that changes when one of them does. Empty if there are none."""

    def load(self) -> Theorems:
        """All of them by name."""
        found = dict(self.functions)
        for function, name in map(load_function, self.files):
            if name in found:
                raise InputError(f"Two theorems are named {name!r}. Rename one.")
            found[name] = function
        return check_theorems(found)


def find_theorems(functions: Theorems, folder: Path, names: Sequence[str]) -> OwnTheorems:
    """Those given in Python, and those that a study file in `folder` names."""
    code = [find_code(folder, name) for name in names]
    contents = [(name, _content(functions[name], set())) for name in sorted(functions)]
    return OwnTheorems(
        {name: joblib.wrap_non_picklable_objects(x) for name, x in functions.items()},
        tuple(found.located for found in code),
        (*contents, *sorted(found.content for found in code)),
    )


def _content(value: Any, seen: set[FunctionType]) -> object:
    """A function's code, with the values and the functions of its own module that it names."""
    if isinstance(value, partial):
        return _content([value.func, *value.args, *sorted(value.keywords.items())], seen)
    if isinstance(value, list | tuple):
        return [_content(item, seen) for item in value]
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _content(value.co_consts, seen)]
    if isinstance(value, FunctionType) and value not in seen:
        seen.add(value)
        named = inspect.getclosurevars(value)
        near = [
            (name, x)
            for name, x in sorted({**named.globals, **named.nonlocals}.items())
            if not isinstance(x, FunctionType) or x.__module__ == value.__module__
        ]
        return _content([value.__code__, value.__defaults__, value.__kwdefaults__, near], seen)
    if isinstance(value, FunctionType | ModuleType | type):
        return value.__name__
    with reraise("A theorem uses a value that cannot be sent to the workers"):
        return joblib.hash(joblib.wrap_non_picklable_objects(value, keep_wrapper=False))


_ONE_AT_A_TIME = threading.Lock()  # Tracing and thread counts are global to a process.
_QUANTILE_STEP = 4
# Random labels rightly put the test error at chance, and the driver has looked at the data's scale.
_BESIDE_THE_POINT = ("above-baseline", "near-chance", "unscaled-bytes")
_OF_MEASURES = ("near-chance", "measure-failed")


@dataclass(frozen=True)
class PendingRun:
    """A run that is yet to be done."""

    id: str
    source: GridPoint | Checkpoint

    def failed(self, reason: str) -> Run:
        """Its record, if it fails."""
        settings = self.source.settings
        return Run(id=self.id, settings=settings, status="failed", failure=one_line(reason))


class Outcome(NamedTuple):
    """A run, and whether doing it again would end the same way."""

    run: Run
    final: bool


@dataclass(frozen=True, kw_only=True)
class Bench:
    """All that the runs of a study share. It is sent to each worker once."""

    data: Dataset
    only: tuple[str, ...] | None
    extra: tuple[str, ...]
    theorems: OwnTheorems
    options: FlatnessSettings
    delta: float
    device: str
    assume: tuple[str, ...] = ()
    version: str = __version__

    def __call__(self, task: PendingRun) -> Outcome:
        """Do a task on one thread, so that its sums are added in the same order anywhere."""
        with _ONE_AT_A_TIME, threadpool_limits(1):
            torch.set_num_threads(1)
            try:
                with asking(self.assume), seeded(task.source.seed):
                    run = self._run(task)
                return Outcome(run, final=True)
            except DivergedError as error:
                return Outcome(task.failed(str(error)), final=True)
            except InputError as error:
                return Outcome(task.failed(str(error)), final=False)
            except Exception as error:  # Memory may run out, say. The other runs go on.
                return Outcome(task.failed(f"{type(error).__name__}: {summary(error)}."), False)

    def _run(self, task: PendingRun) -> Run:
        if self.version != __version__:
            raise InputError(f"A worker has genbound {__version__}, the driver {self.version}.")
        bounded, subject, epochs = task.source.open(self.data, self.device)
        seed = task.source.seed
        request = Request(delta=self.delta, theorems=self.theorems.load(), seed=seed)
        report = report_on(bounded, request)
        assert report.train is not None and report.holdout is not None
        train_error, test_error = (c.errors / c.n for c in (report.train, report.holdout))
        warnings = [note for note in report.warnings if note.code not in _BESIDE_THE_POINT]
        values: dict[str, float | None] = {}
        if not is_measurable(subject):
            warnings.append(Note("no-layers", f"No measure applies: {one_line(subject.obstacle)}."))
        else:
            options = replace(self.options, seed=seed)
            measured = measure(subject, choose(self.only, self.extra), options)
            values = measured.measures
            warnings += [note for note in measured.warnings if note.code in _OF_MEASURES]
        bounds = {name: bound for name, bound in report.bounds.items() if name != "holdout"}
        return Run(
            id=task.id,
            settings=task.source.settings,
            status="done",
            n=report.train.n,
            epochs_run=epochs,
            train_error=train_error,
            test_error=test_error,
            gap=test_error - train_error,
            measures=values,
            bounds={name: bound.value for name, bound in bounds.items()},
            log10_uncapped={name: bound.log10_uncapped for name, bound in bounds.items()},
            normalized_margins=_normalized(report.margins),
            warnings=tuple(warnings),
        )


def _normalized(margins: Margins | None) -> tuple[float, ...]:
    if margins is None or margins.log10_normalizer is None or abs(margins.log10_normalizer) > 200:
        return ()
    return tuple(q / 10**margins.log10_normalizer for q in margins.quantiles[::_QUANTILE_STEP])


@dataclass(frozen=True)
class StudyPlan:
    """A checked study. `identity` is a digest of all that its runs share."""

    bench: Bench
    identity: str
    tasks: dict[str, PendingRun]
    over_n: bool
    notes: tuple[Note, ...]


def make_plan(
    path: Path,
    *,
    delta: float,
    trust: bool,
    seed: int,
    device: str,
    theorems: Theorems | None = None,
    assume: tuple[str, ...] = (),
) -> StudyPlan:
    """Read a study file and its data."""
    file = read_sections(path, StudyFile)
    folder, wanted = path.parent, file.measures
    theorems = check_theorems(theorems)
    only = tuple(wanted.only) if "only" in wanted.model_fields_set else None
    sources: Sequence[GridPoint | Checkpoint]
    with _faults_of(path):
        count_runs(file.grid)
        code = [find_code(folder, name) for name in wanted.extra]
        extra = tuple(found.located for found in code)
        names = sorted(choose(only, extra))
        own = find_theorems(theorems, folder, wanted.theorems)
        unchecked = list(own.load())
        data, content, notes = open_dataset(
            folder, file.data, _backbone(file, folder), device, as_features=file.checkpoints is None
        )
        if file.checkpoints is None:
            sources = trainings = list_trainings(file.grid, folder, data.train.n, seed)
            try_models(trainings, data)
        else:
            sources, skipped = list_checkpoints(file.checkpoints, file.data, folder, seed, trust)
            notes += skipped

    searches = wanted.model_dump(include={"radius", "examples", "draws"})
    extras = sorted(found.content for found in code)
    identity = digest(content, names, extras, searches, delta, *own.contents, *sorted(assume))
    if unchecked:
        message = f"Your own bounds, which genbound has not checked: {listing(unchecked)}."
        notes += (Note("unchecked-theorem", message),)
    tasks = [
        PendingRun(run_id(identity, source.settings, source.content), source) for source in sources
    ]
    bench = Bench(
        data=data,
        only=only,
        extra=extra,
        theorems=own,
        options=FlatnessSettings(**searches),
        delta=delta,
        device=device,
        assume=assume,
    )
    return StudyPlan(bench, identity, {task.id: task for task in tasks}, wanted.over_n, notes)


def _backbone(file: StudyFile, folder: Path) -> str | None:
    """The backbone that all of the study's models stand behind, if they do."""
    named = set(file.in_any_grid("features"))
    if file.checkpoints is not None:
        named = {file.checkpoints.features}
    backbones = {locate_backbone(folder, name) for name in named}
    if len(backbones) > 1:
        raise InputError(
            "The runs of a study share one backbone, or have none. Give each backbone in features "
            "a study of its own."
        )
    return backbones.pop()


def named_files(path: Path) -> list[Path]:
    """A study file and all the files that it names, which no output may replace."""
    file, folder = read_sections(path, StudyFile), path.parent
    code = [*file.measures.extra, *file.measures.theorems, *file.in_any_grid("arch")]
    names, models = [file.data.train, file.data.test], []
    with _faults_of(path):
        if section := file.checkpoints:
            code += filter(None, [section.arch])
            names += filter(None, [section.init])
            found = locate(folder, section.folder).rglob("*")
            models = [model for model in found if model.suffix.lower() in SUFFIXES]
        names += [name.rpartition(":")[0] for name in code if ".py:" in name]
        return [path, *(locate(folder, name) for name in names), *models]


@contextmanager
def _faults_of(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
