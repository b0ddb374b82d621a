"""From a study file to its tasks, and what a worker does with each.

A task is one point of a grid, or one checkpoint. Its id is a digest of all that its result depends
on, so a stored run with that id need not be done again.
"""

import hashlib
import inspect
import itertools
import json
import re
import threading
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import joblib
import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from genbound._analyze.analyze import report_on
from genbound._analyze.evaluated import Data, EvaluatedModel
from genbound._analyze.theorems import Request, Theorems, check_theorems
from genbound._base.errors import InputError, reraise, summary
from genbound._base.files import existing, file_sha256, in_use
from genbound._base.notes import Note, asking, assumed
from genbound._base.options import Options, load_function
from genbound._base.text import listing, one_line, printable
from genbound._base.version import __version__
from genbound._data.checks import check_rows, unscaled_bytes
from genbound._data.examples import Examples
from genbound._data.labels import shared_classes
from genbound._data.rows import Sample, numbered_row
from genbound._data.sample import open_sample
from genbound._models.model import seeded
from genbound._models.opening import SUFFIXES
from genbound._models.torch import zoo
from genbound._models.torch.backbones import Backbone
from genbound._study.measures import choose, measure
from genbound._study.quantities import FlatnessSettings
from genbound._study.result import Run, Setting
from genbound._study.settings import (
    MOST_RUNS,
    Checkpoints,
    DataSection,
    FileSection,
    StudyFile,
    code_digest,
    locate_backbone,
    locate_code,
)
from genbound._train.loop import DivergedError, usual_decay
from genbound._train.train import RECIPE_KEYS, TrainingRecipe, as_examples, build, train_model
from genbound.theory import NotApplicable

Pair = tuple[NDArray[np.float32], NDArray[np.int64]]

FIRST_COLUMNS = ["run", "status", "failure"]
NUMBER_COLUMNS = ["n", "epochs_run", "train_error", "test_error", "gap"]
_RESERVED = ("checkpoint", *FIRST_COLUMNS, *NUMBER_COLUMNS)
_MOST_GROWTH = 1e6
_NUMBER = r"-?(?:\d{1,15}(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d\d?)?(?![A-Za-z\d])"
_SETTING = re.compile(rf"([A-Za-z][A-Za-z\d_]*)=({_NUMBER}|[A-Za-z\d]+)")
_ONE_AT_A_TIME = threading.Lock()  # Tracing and thread counts are global to a process.
_QUANTILE_STEP = 4
# Random labels rightly put the test error at chance, and the driver has looked at the data's scale.
_IGNORED_WARNINGS = ("above-baseline", "near-chance", "unscaled-bytes")
_WARNINGS_OF_MEASURES = ("near-chance", "measure-failed")


def digest(*parts: object) -> str:
    """SHA-256 of plain data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Dataset:
    """The two samples as they are stored, and their classes and preprocessing."""

    train: Sample
    test: Sample
    options: Options

    def bind(
        self, backbone: str | None = None, device: str = "cpu"
    ) -> tuple[list[Examples], Backbone | None]:
        """Both samples, in the form that a new model takes."""
        classes = self.options["classes"] or shared_classes(self.train, self.test)
        samples = self.train, self.test
        return as_examples(samples, self.options | {"classes": classes}, backbone, device)

    @cached_property
    def arrays(self) -> tuple[int, Pair, Pair]:
        """The number of classes, and both samples in full."""
        (train, test), _ = self.bind()
        (x, y), (test_x, test_y) = train.arrays(), test.arrays()
        x, test_x = (part.astype(np.float32, copy=False) for part in (x, test_x))
        return len(train.classes), (x, y), (test_x, test_y)

    def draw(self, samples: int, label_noise: float, seed: int) -> tuple[Pair, Pair]:
        """A run's training and test data, which depend on nothing but these three numbers.

        Under one seed, a smaller sample is part of a larger one, and so is a smaller set of noisy
        labels. The test labels get noise too, so that both samples are of one distribution.
        """
        classes, (x, y), (test_x, test_y) = self.arrays
        order, train_noise, test_noise = np.random.default_rng(seed).spawn(3)

        def noisy(labels: NDArray[np.int64], random: np.random.Generator) -> NDArray[np.int64]:
            redrawn = random.random(len(labels)) < label_noise
            return np.where(redrawn, random.integers(classes, size=len(labels)), labels)

        rows = order.permutation(len(y))[:samples]
        return (x[rows], noisy(y, train_noise)[rows]), (test_x, noisy(test_y, test_noise))


def _open_dataset(
    file: StudyFile, backbone: str | None, device: str
) -> tuple[Dataset, str, list[Note]]:
    """Read and check every row. Returns the data, a digest of all that matters in it, and notes.

    A `backbone` reads the rows here, once. For a grid, its features are then the data.
    """
    data = file.data
    options: Any = data.model_dump(include={"classes", "scale", "mean", "std"})
    reading: Any = data.model_dump(exclude={"train", "test"}, exclude_defaults=True)
    samples = [open_sample(Path(path), reading) for path in (data.train, data.test)]
    checked = *check_rows(samples[0]), *check_rows(samples[1], train=samples[0], held_out=True)
    (train, test), opened = Dataset(samples[0], samples[1], options).bind(backbone, device)
    if opened is None:
        contents = [train.digest(), test.digest()]
    else:
        contents = [
            digest(opened.identify(sample)[1].hex(), examples.arrays()[1].tolist())
            for sample, examples in zip(samples, (train, test), strict=True)
        ]
        contents.append(opened.record.sha256)
        samples = [train.sample, test.sample] if file.grid else samples
    if contents[0] == contents[1]:
        raise InputError("[data] train and test hold the same examples, so there is no gap.")
    steps = train.preprocessing
    layout = train.classes, train.columns, train.input_shape
    identity = digest(contents, *layout, steps.scale, steps.mean, steps.std)
    notes = [*train.notes, *test.notes, *checked]
    if data.scale is None:
        notes += unscaled_bytes(train.sample, steps)
    return Dataset(_in_memory(samples[0]), _in_memory(samples[1]), options), identity, notes


def _in_memory(sample: Sample) -> Sample:
    """The same sample without its file, and named without its folder, which may differ."""
    pieces = [(x.copy(), np.array(y)) for _, x, y in sample.chunks()]
    read = partial(iter, pieces)
    return replace(sample, name=Path(sample.name).name, read=read, notes=(), place=numbered_row)


@dataclass(frozen=True)
class Task:
    """A run that is yet to be done."""

    settings: dict[str, Any]
    content: str
    """A digest of the code and the files that it reads, beside the data."""
    seed: int

    def open(self, data: Dataset, device: str) -> tuple[EvaluatedModel, EvaluatedModel, int | None]:
        """The network as the bounds read it, the whole of it for the measures, and its epochs."""
        raise NotImplementedError


@dataclass(frozen=True)
class GridPoint(Task):
    """A network to train. Its seed is that of the initialisation, the batches and the measures."""

    recipe: TrainingRecipe

    def open(self, data: Dataset, device: str) -> tuple[EvaluatedModel, EvaluatedModel, int]:
        given, classes, recipe = self.settings, data.arrays[0], replace(self.recipe, device=device)
        (x, y), test = data.draw(given["samples"], given["label_noise"], given["seed"])
        model = build(recipe, x.shape[1:], classes)
        init = deepcopy(model)
        losses = train_model(model, x, y, classes, recipe, stop_loss=given["stop_loss"])
        if _largest(model) > _MOST_GROWTH * max(1.0, _largest(init)):
            raise DivergedError(
                "Training diverged: the weights grew a millionfold. Lower the learning rate."
            )
        options: Options = {"classes": range(classes)}
        samples = Data(options, (x, y), test, checked=False)
        # This initialisation is known to be honest, so it is not checked.
        evaluated = EvaluatedModel(model, samples, options, init=init, device=device, whole=True)
        return evaluated, evaluated, len(losses)


def _largest(model: torch.nn.Module) -> float:
    return max(float(parameter.detach().abs().max()) for parameter in model.parameters())


def list_grid_points(
    grids: Sequence[FileSection], folder: Path, n: int, seed: int
) -> list[GridPoint]:
    """Every combination of every grid's values, for training data of `n` examples."""
    points, content_of = [], cache(code_digest)
    for grid in grids:
        axes = {key: dict.fromkeys(values) for key, values in grid}
        for values in itertools.product(*axes.values()):
            settings = dict(zip(axes, values, strict=True))
            settings["samples"] = settings["samples"] or n
            if settings["samples"] > n:
                raise InputError(
                    f"samples is {settings['samples']}, but the training data has only {n} rows."
                )
            if settings["seed"] is None:
                settings["seed"] = seed
            if settings["weight_decay"] is None:
                settings["weight_decay"] = usual_decay(settings["optimizer"])
            arch = locate_code(folder, settings["arch"])
            content, recipe = content_of(arch), _recipe(settings, arch, folder)
            points.append(GridPoint(settings, content, recipe.seed, recipe))
    return points


def _recipe(settings: dict[str, Any], arch: str, folder: Path) -> TrainingRecipe:
    """How to train one point. If it has only one of `width` and `depth`, it gets the other."""
    width, depth = settings["width"], settings["depth"]
    if width or depth:
        if arch not in ("mlp", "cnn"):
            raise InputError(
                f"width and depth go with arch 'mlp' or 'cnn', not {settings['arch']!r}. Give that "
                "architecture a [[grid]] of its own."
            )
        settings |= {"width": width or (256 if arch == "mlp" else 32), "depth": depth or 2}
        arch += ":" + ",".join([str(settings["width"])] * settings["depth"])
    keywords = {key: settings[key] for key in RECIPE_KEYS}
    keywords.update(arch=arch, seed=int(digest(settings)[:8], 16))
    if locate_backbone(folder, settings["features"]):
        keywords["features"] = None  # The study's data is that backbone's features already.
    return TrainingRecipe(**keywords)


@dataclass(frozen=True)
class Checkpoint(Task):
    """A model file. As in `analyze`, the bounds treat a frozen part as fixed features."""

    path: Path
    init: Path | None
    options: Options

    def open(self, data: Dataset, device: str) -> tuple[EvaluatedModel, EvaluatedModel, None]:
        options = self.options | data.options
        samples = Data(options, data.train, data.test, checked=False)
        read = partial(EvaluatedModel, self.path, samples, options, init=self.init, device=device)
        bounded = read()
        bounded.check_init()
        return bounded, bounded if bounded.cut is None else read(whole=True), None


def _file_digests(path: Path) -> list[str]:
    """The digests of a model and, if it has one under the usual name, of its ONNX side file."""
    side = path.with_name(f"{path.name}.data")
    return [file_sha256(in_use(file)) for file in (path, side) if file.is_file()]


def _settings_in_names(names: list[str]) -> list[dict[str, Setting]]:
    """Each file's name and the `key=value` parts of its path. A key is a number if it always is."""
    found = [dict(_SETTING.findall(name.rpartition(".")[0])) for name in names]
    textual = {key for row in found for key, text in row.items() if not re.fullmatch(_NUMBER, text)}
    rows = []
    for name, row in zip(names, found, strict=True):
        settings: dict[str, Setting] = {"checkpoint": printable(name)}
        for key, text in row.items():
            column = f"{key}_setting" if key in _RESERVED else key
            whole = text.lstrip("-").isdecimal()
            settings[column] = text if key in textual else int(text) if whole else float(text)
        rows.append(settings)
    return rows


def _load_theorems(functions: Theorems, files: Sequence[str]) -> Theorems:
    """Those that were given in Python and those named as `file.py:function`, by name."""
    found = dict(functions)
    for source in files:
        if (name := source.rpartition(":")[2]) in found:
            raise InputError(f"Two theorems are named {name!r}. Rename one.")
        found[name] = load_function(source)
    return check_theorems(found)


def _fingerprint(value: Any, seen: set[FunctionType]) -> object:
    """A function's code, with the values and the functions of its own module that it names."""
    if isinstance(value, partial):
        return _fingerprint([value.func, *value.args, *sorted(value.keywords.items())], seen)
    if isinstance(value, list | tuple):
        return [_fingerprint(item, seen) for item in value]
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _fingerprint(value.co_consts, seen)]
    if isinstance(value, FunctionType) and value not in seen:
        seen.add(value)
        named = inspect.getclosurevars(value)
        near = [
            (name, x)
            for name, x in sorted({**named.globals, **named.nonlocals}.items())
            if not isinstance(x, FunctionType) or x.__module__ == value.__module__
        ]
        return _fingerprint([value.__code__, value.__defaults__, value.__kwdefaults__, near], seen)
    if isinstance(value, FunctionType | ModuleType | type):
        return value.__name__
    with reraise("A theorem uses a value that cannot be sent to the workers"):
        return joblib.hash(joblib.wrap_non_picklable_objects(value, keep_wrapper=False))


class StudyPlan:
    """All that the runs of a study share, with `identity` as its digest. A worker gets it once."""

    def __init__(
        self, file: StudyFile, folder: Path, theorems: Theorems, delta: float, device: str
    ) -> None:
        """Read the data of a study whose file is in `folder`."""
        self.delta, self.device, self.version = delta, device, __version__
        self.assume = sorted({note.code for note in assumed()})
        self.wanted = wanted = file.measures
        searches = wanted.model_dump(include={"radius", "examples", "draws"})
        self.flatness = FlatnessSettings(**searches)
        names = sorted(choose(wanted.only, wanted.extra))
        self.theorems = {key: joblib.wrap_non_picklable_objects(x) for key, x in theorems.items()}
        unchecked = _load_theorems(theorems, wanted.theorems)
        self.backbone = _backbone(file, folder)
        self.data, content, self.notes = _open_dataset(file, self.backbone, device)
        if unchecked:
            message = f"Your own bounds, which genbound has not checked: {listing(unchecked)}."
            self.notes.append(Note("unchecked-theorem", message))
        extras, files = (sorted(map(code_digest, x)) for x in (wanted.extra, wanted.theorems))
        own = [(name, _fingerprint(theorems[name], set())) for name in sorted(theorems)]
        self.identity = digest(content, names, extras, searches, delta, *own, *files, *self.assume)

    def tasks(self, file: StudyFile, folder: Path, seed: int, trust: bool) -> dict[str, Task]:
        """The study's tasks, by the ids of their runs."""
        if file.checkpoints is not None:
            models = self._list_checkpoints(file.checkpoints, file.data, seed, trust)
            return {self.id_of(task): task for task in models}
        points = list_grid_points(file.grid, folder, self.data.train.n, seed)
        # Each kind of model is built and run on two rows now, so that none fails hours later.
        kinds = {(x.recipe.arch, x.recipe.features, x.recipe.no_bias): x.recipe for x in points}
        (train, _), _ = self.data.bind()
        for recipe in kinds.values():
            build(recipe, train.input_shape, len(train.classes))
        return {self.id_of(task): task for task in points}

    def _list_checkpoints(
        self, section: Checkpoints, data: DataSection, seed: int, trust: bool
    ) -> Iterator[Checkpoint]:
        """The models in the folder and below it, by name."""
        folder = existing(section.folder)
        common = None if section.init is None else existing(section.init)
        code = section.arch and code_digest(section.arch)
        if section.arch is not None:
            zoo.parse(section.arch)
        answers = section.model_dump(include={"weights", "output", "threshold"}, exclude_none=True)
        options: Any = {"arch": section.arch, "features": self.backbone or section.features}
        options |= {"no_bias": section.no_bias, "trust": trust, **answers}
        reading = code, section.features, section.no_bias, seed, *answers.items()

        files = sorted(p for p in folder.rglob("[!.]*") if p.is_file())
        if others := [path.name for path in files if path.suffix.lower() not in SUFFIXES]:
            message = f"Files that are not models were skipped: {len(others):,}, such as "
            self.notes.append(Note("other-files", f"{message}{others[0]}."))
        inputs = {Path(name).resolve() for name in (data.train, data.test, section.init) if name}
        paths = [p for p in files if p.suffix.lower() in SUFFIXES and p.resolve() not in inputs]
        names = [p.relative_to(folder).as_posix() for p in paths if not p.stem.endswith(".init")]
        if not 0 < len(names) <= MOST_RUNS:
            raise InputError(
                f"{folder} must be a folder of 1 to {MOST_RUNS:,} models ({', '.join(SUFFIXES)}), "
                f"but holds {len(names):,}."
            )
        for name, settings in zip(names, _settings_in_names(names), strict=True):
            path = folder / name
            own = path.with_stem(f"{path.stem}.init")
            init = own if own.is_file() else common
            content = digest(_file_digests(path), init and _file_digests(init), reading)
            yield Checkpoint(settings, content, seed, path, init, options)

    def __call__(self, task: Task) -> tuple[Run, bool]:
        """The task's run, and whether doing it again would end the same way.

        It is done on one thread, so that its sums are added in the same order anywhere.
        """
        with _ONE_AT_A_TIME, threadpool_limits(1):
            torch.set_num_threads(1)
            try:
                with asking(self.assume), seeded(task.seed):
                    return self._run(task), True
            except InputError as error:
                return self.failed(task, str(error)), isinstance(error, DivergedError)
            except Exception as error:  # Memory may run out, say. The other runs go on.
                return self.failed(task, f"{type(error).__name__}: {summary(error)}."), False

    def id_of(self, task: Task) -> str:
        """The name of a task's run. The letter keeps spreadsheets from reading it as a number."""
        return "r" + digest(self.identity, task.settings, task.content)[:16]

    def failed(self, task: Task, reason: str) -> Run:
        """The record of a run that failed."""
        failure = one_line(reason)
        return Run(id=self.id_of(task), settings=task.settings, status="failed", failure=failure)

    def _run(self, task: Task) -> Run:
        if self.version != __version__:
            raise InputError(f"A worker has genbound {__version__}, the driver {self.version}.")
        bounded, evaluated, epochs = task.open(self.data, self.device)
        wanted, theorems = self.wanted, _load_theorems(self.theorems, self.wanted.theorems)
        report = report_on(bounded, Request(delta=self.delta, theorems=theorems, seed=task.seed))
        assert report.train is not None and report.holdout is not None
        train_error, test_error = (c.errors / c.n for c in (report.train, report.holdout))
        warnings = [note for note in report.warnings if note.code not in _IGNORED_WARNINGS]
        try:
            options = replace(self.flatness, seed=task.seed)
            measured = measure(evaluated, choose(wanted.only, wanted.extra), options)
            values = measured.measures
            warnings += [note for note in measured.warnings if note.code in _WARNINGS_OF_MEASURES]
        except NotApplicable as error:
            values = {}
            warnings.append(Note("no-layers", f"No measure applies: {one_line(str(error))}."))
        bounds = {name: bound for name, bound in report.bounds.items() if name != "holdout"}
        margins: tuple[float, ...] = ()
        log10 = report.margins.log10_normalizer if report.margins else None
        if report.margins and log10 is not None and abs(log10) <= 200:
            margins = tuple(q / 10**log10 for q in report.margins.quantiles[::_QUANTILE_STEP])
        return Run(
            id=self.id_of(task),
            settings=task.settings,
            status="done",
            n=report.train.n,
            epochs_run=epochs,
            train_error=train_error,
            test_error=test_error,
            gap=test_error - train_error,
            measures=values,
            bounds={name: bound.value for name, bound in bounds.items()},
            log10_uncapped={name: bound.log10_uncapped for name, bound in bounds.items()},
            normalized_margins=margins,
            warnings=tuple(warnings),
        )


def _backbone(file: StudyFile, folder: Path) -> str | None:
    """The backbone that all of the study's models share, if they have one."""
    named = {name for grid in file.grid for name in vars(grid)["features"]}
    if file.checkpoints is not None:
        named = {file.checkpoints.features}
    backbones = {locate_backbone(folder, name) for name in named}
    if len(backbones) > 1:
        raise InputError(
            "The runs of a study share one backbone, or have none. Give each backbone in features "
            "a study of its own."
        )
    return backbones.pop()
