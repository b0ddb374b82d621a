"""The runs of a study: its data, and the grid or folder of trained models that gives them."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from genbound._analyze.data import open_data
from genbound._analyze.subject import Subject, open_subject
from genbound._base.errors import InputError
from genbound._base.files import existing, file_sha256, in_use
from genbound._base.notes import Note
from genbound._base.options import Options
from genbound._base.text import printable
from genbound._data.checks import check_rows, unscaled_bytes
from genbound._data.examples import Examples, bind
from genbound._data.labels import shared_classes
from genbound._data.rows import Sample, numbered_row
from genbound._data.sample import open_sample
from genbound._data.shaping import Preprocessing
from genbound._models.opening import SUFFIXES
from genbound._models.torch import zoo
from genbound._models.torch.backbones import check_own_preprocessing, open_backbone
from genbound._study.result import Setting
from genbound._study.settings import (
    RECIPE_KEYS,
    Checkpoints,
    Code,
    Data,
    FileSection,
    derive_seed,
    digest,
    find_code,
    locate,
    locate_backbone,
)
from genbound._study.store import OWN_COLUMNS
from genbound._train.loop import DivergedError, usual_decay
from genbound._train.recipe import TrainingRecipe, build, train_model

Pair = tuple[NDArray[np.float32], NDArray[np.int64]]


@dataclass(frozen=True)
class Dataset:
    """The two samples as they are stored, and the keywords that describe them to `open_subject`."""

    train: Sample
    test: Sample
    description: dict[str, Any]

    def bind(self) -> tuple[Examples, Examples]:
        """Both samples as a model that is built for them takes them."""
        given = self.description
        train = bind(
            self.train,
            input_shape=self.train.natural_shape,
            outputs=None,
            classes=given["classes"] or shared_classes(self.train, self.test),
            preprocessing=Preprocessing.parse(given["scale"], given["mean"], given["std"]),
        )
        return train, train.alike(self.test)

    def draw(self, samples: int, label_noise: float, seed: int) -> tuple[Pair, Pair]:
        """A run's training and test data, which depend on nothing but these three numbers.

        Under one seed, a smaller sample is part of a larger one, and so is a smaller set of noisy
        labels. The test labels get noise too, so that both samples are of one distribution.
        """
        classes, (x, y), (test_x, test_y) = self._arrays
        order, *streams = np.random.default_rng(seed).spawn(3)
        y, test_y = (
            np.where(
                random.random(len(labels)) < label_noise,
                random.integers(classes, size=len(labels)),
                labels,
            )
            for labels, random in zip((y, test_y), streams, strict=True)
        )
        rows = order.permutation(len(y))[:samples]
        return (x[rows], y[rows]), (test_x, test_y)

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self._arrays[0]

    @cached_property
    def _arrays(self) -> tuple[int, Pair, Pair]:
        train, test = self.bind()
        (x, y), (test_x, test_y) = train.arrays(), test.arrays()
        inputs, test_inputs = (part.astype(np.float32, copy=False) for part in (x, test_x))
        return len(train.classes), (inputs, y), (test_inputs, test_y)


def open_dataset(
    folder: Path, data: Data, backbone: str | None, device: str, *, as_features: bool
) -> tuple[Dataset, str, tuple[Note, ...]]:
    """Read and check every row. Returns the data, a digest of all that matters in it, and notes.

    A `backbone` reads the rows here, once. With `as_features`, its features are the data.
    """
    description = data.model_dump(include={"classes", "scale", "mean", "std"})
    reading: Any = data.model_dump(exclude={"train", "test"}, exclude_defaults=True)
    samples = [open_sample(locate(folder, path), reading) for path in (data.train, data.test)]
    checked = *check_rows(samples[0]), *check_rows(samples[1], train=samples[0], held_out=True)
    if backbone is None:
        train, test = Dataset(samples[0], samples[1], description).bind()
        contents = [train.digest(), test.digest()]
    else:
        check_own_preprocessing(backbone, Preprocessing.parse(data.scale, data.mean, data.std))
        opened = open_backbone(backbone, samples[0], device)
        featured = [opened.apply(sample) for sample in samples]
        train, test = Dataset(featured[0], featured[1], description).bind()
        contents = [
            digest(opened.identify(sample)[1].hex(), examples.arrays()[1].tolist())
            for sample, examples in zip(samples, (train, test), strict=True)
        ]
        contents.append(opened.record.sha256)
        samples = featured if as_features else samples
    if contents[0] == contents[1]:
        raise InputError("[data] train and test hold the same examples, so there is no gap.")
    steps = train.preprocessing
    identity = digest(
        contents,
        train.classes,
        train.columns,
        train.input_shape,
        steps.scale,
        steps.mean,
        steps.std,
    )
    notes = (
        *train.notes,
        *test.notes,
        *checked,
        *(unscaled_bytes(train.sample, train.preprocessing) if data.scale is None else ()),
    )
    return Dataset(_in_memory(samples[0]), _in_memory(samples[1]), description), identity, notes


def _in_memory(sample: Sample) -> Sample:
    """The same sample without its file, and named without its folder, which may differ."""
    pieces = [(x.copy(), np.array(y)) for _, x, y in sample.chunks()]
    read = partial(iter, pieces)
    return replace(sample, name=Path(sample.name).name, read=read, notes=(), place=numbered_row)


MOST_RUNS = 100_000
_MOST_GROWTH = 1e6


class Opened(NamedTuple):
    """A run's network with its data: as the bounds read it, and whole for the measures."""

    bounded: Subject
    whole: Subject
    epochs: int | None


@dataclass(frozen=True)
class GridPoint:
    """One point of a grid. `content` is what its identity rests on beside the settings."""

    settings: dict[str, Any]
    content: str
    recipe: TrainingRecipe

    @property
    def seed(self) -> int:
        """What seeds the initialisation, the batches and the measures."""
        return self.recipe.seed

    def open(self, data: Dataset, device: str) -> Opened:
        """Train the network."""
        given = self.settings
        train, test = data.draw(given["samples"], given["label_noise"], given["seed"])
        recipe = replace(self.recipe, device=device)
        model = build(recipe, train[0].shape[1:], data.classes)
        init = deepcopy(model)
        losses = train_model(
            model, *train, data.classes, recipe, stop_loss=given["stop_loss"], progress=False
        )
        if _largest(model) > _MOST_GROWTH * max(1.0, _largest(init)):
            raise DivergedError(
                "Training diverged: the weights grew a millionfold. Lower the learning rate."
            )
        options: Options = {"classes": range(data.classes)}
        samples = open_data(options, train, test, checked=False)
        # This initialisation is known to be honest, so its `start` is not checked.
        subject = open_subject(model, samples, options, init=init, device=device, whole=True)
        return Opened(subject, subject, len(losses))


def _largest(model: torch.nn.Module) -> float:
    return max(float(parameter.detach().abs().max()) for parameter in model.parameters())


def count_runs(grids: Sequence[FileSection]) -> None:
    """Refuse grids that are too large to list."""
    count = sum(math.prod(len(set(values)) for _, values in grid) for grid in grids)
    if count > MOST_RUNS:
        raise InputError(f"The grid has {count:,} runs; the limit is {MOST_RUNS:,}. Split it.")


def list_trainings(
    grids: Sequence[FileSection], folder: Path, n: int, seed: int
) -> list[GridPoint]:
    """Every combination of every grid's values, for training data of `n` examples."""
    find = cache(partial(find_code, folder))
    trainings = []
    for grid in grids:
        axes = {key: dict.fromkeys(values) for key, values in grid}
        for values in itertools.product(*axes.values()):
            settings = dict(zip(axes, values, strict=True))
            settings["samples"] = settings["samples"] or n
            if settings["samples"] > n:
                raise InputError(
                    f"samples is {settings['samples']}, but the training data is smaller. The "
                    f"nearest valid value is {n}."
                )
            if settings["seed"] is None:
                settings["seed"] = seed
            if settings["weight_decay"] is None:
                settings["weight_decay"] = usual_decay(settings["optimizer"])
            trainings.append(_training(settings, find(settings["arch"]), folder))
    return trainings


def _training(settings: dict[str, Any], code: Code, folder: Path) -> GridPoint:
    arch, width, depth = code.located, settings["width"], settings["depth"]
    if width or depth:
        zoo.parse(arch)
        if arch not in ("mlp", "cnn"):
            raise InputError(
                f"width and depth go with arch 'mlp' or 'cnn', not {settings['arch']!r}. Give that "
                "architecture a [[grid]] of its own."
            )
        settings |= {"width": width or (256 if arch == "mlp" else 32), "depth": depth or 2}
        arch += ":" + ",".join([str(settings["width"])] * settings["depth"])
    keywords = {key: settings[key] for key in RECIPE_KEYS}
    keywords.update(arch=arch, seed=derive_seed(settings))
    if locate_backbone(folder, settings["features"]):
        keywords["features"] = None  # The study's data is that backbone's features already.
    return GridPoint(settings, code.content, TrainingRecipe(**keywords))


def try_models(trainings: Iterable[GridPoint], data: Dataset) -> None:
    """Build each kind of model and run it on two rows, so that none fails hours later."""
    examples, _ = data.bind()
    kinds = {(t.recipe.arch, t.recipe.features, t.recipe.no_bias): t.recipe for t in trainings}
    for recipe in kinds.values():
        build(recipe, examples.input_shape, len(examples.classes))


_NUMBER = r"-?(?:\d{1,15}(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d\d?)?(?![A-Za-z\d])"
_SETTING = re.compile(rf"([A-Za-z][A-Za-z\d_]*)=({_NUMBER}|[A-Za-z\d]+)")


@dataclass(frozen=True)
class Checkpoint:
    """One model file. `content` is what its identity rests on beside the settings."""

    settings: dict[str, Any]
    content: str
    seed: int
    path: Path
    init: Path | None
    options: Options

    def open(self, data: Dataset, device: str) -> Opened:
        """Read the network. As in `analyze`, the bounds take a frozen part of it for data."""
        options: Any = self.options | data.description
        samples = open_data(options, data.train, data.test, checked=False)
        read = partial(open_subject, self.path, samples, options, init=self.init, device=device)
        bounded = read()
        bounded.start.check()
        return Opened(bounded, bounded if bounded.features is None else read(whole=True), None)


def list_checkpoints(
    section: Checkpoints, data: Data, base: Path, seed: int, trust: bool
) -> tuple[list[Checkpoint], tuple[Note, ...]]:
    """The models in the folder and below it, by name, and a note of the files that are none."""
    folder = existing(locate(base, section.folder))
    common = None if section.init is None else existing(locate(base, section.init))
    code = None if section.arch is None else find_code(base, section.arch)
    if code is not None:
        zoo.parse(code.located)
    features = locate_backbone(base, section.features) or section.features
    answers = section.model_dump(include={"weights", "output", "threshold"}, exclude_none=True)
    options: Any = {"arch": code and code.located, "features": features, "trust": trust}
    options |= {"no_bias": section.no_bias, **answers}
    reading = code and code.content, section.features, section.no_bias, seed, *answers.items()

    files = sorted(p for p in folder.rglob("*") if p.is_file() and not p.name.startswith("."))
    inputs = {locate(base, name).resolve() for name in (data.train, data.test, section.init or "")}
    others = [path.name for path in files if path.suffix.lower() not in SUFFIXES]
    paths = [
        path
        for path in files
        if path.suffix.lower() in SUFFIXES and not path.stem.endswith(".init")
        if path.resolve() not in inputs
    ]
    if not 0 < len(paths) <= MOST_RUNS:
        raise InputError(
            f"{folder} must be a folder of 1 to {MOST_RUNS:,} models ({', '.join(SUFFIXES)}), but "
            f"holds {len(paths):,}."
        )
    checkpoints = []
    names = [path.relative_to(folder).as_posix() for path in paths]
    for path, settings in zip(paths, _settings(names), strict=True):
        own = path.with_name(f"{path.stem}.init{path.suffix}")
        init = own if own.is_file() else common
        content = digest(_content(path), init and _content(init), reading)
        checkpoints.append(Checkpoint(settings, content, seed, path, init, options))
    message = f"Files that are not models were passed over: {len(others):,}, such as "
    return checkpoints, tuple(Note("other-files", f"{message}{name}.") for name in others[:1])


def _content(path: Path) -> list[str]:
    """The digests of a model and, if it has one under the usual name, of its ONNX side file."""
    side = path.with_name(f"{path.name}.data")
    return [file_sha256(in_use(file)) for file in (path, side) if file.is_file()]


def _settings(names: list[str]) -> list[dict[str, Setting]]:
    """Each file's name and the `key=value` parts of its path. A key is a number if it always is."""
    found = [dict(_SETTING.findall(name.rpartition(".")[0])) for name in names]
    textual = {key for row in found for key, text in row.items() if not re.fullmatch(_NUMBER, text)}
    rows = []
    for name, row in zip(names, found, strict=True):
        settings: dict[str, Setting] = {"checkpoint": printable(name)}
        for key, text in row.items():
            column = f"{key}_setting" if key in ("checkpoint", *OWN_COLUMNS) else key
            whole = text.lstrip("-").isdecimal()
            settings[column] = text if key in textual else int(text) if whole else float(text)
        rows.append(settings)
    return rows
