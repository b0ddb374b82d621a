"""From the arguments of `certify` to a job. Whatever is wrong with them is said here, at once."""

import hashlib
import json
import numbers
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._base.errors import InputError, argument, check_choice, check_count
from genbound._base.notes import Note
from genbound._certify import names, sources
from genbound._certify.certificate import CertificateRecipe
from genbound._certify.encoding import (
    RowEncoder,
    TableEncoding,
    fit_encoding,
    is_raw_table,
    read_cells,
)
from genbound._certify.job import (
    CertifyJob,
    LabelledTensors,
    Method,
    Situation,
    suited_to_photographs,
)
from genbound._certify.methods.holdout import is_estimator, takes_raw_tables
from genbound._certify.methods.posterior import MOST_PASSES
from genbound._certify.proving import METHODS
from genbound._certify.split import RULES, ResolvedSettings
from genbound._data.checks import repeated_rows
from genbound._data.classes import choose_classes, output_indices
from genbound._data.digests import row_hashes
from genbound._data.examples import bind, features_of
from genbound._data.labels import encode
from genbound._data.rows import join
from genbound._data.shaping import Preprocessing
from genbound._data.source import Sample, shifted
from genbound._models.model import ModelOptions, possible_shapes
from genbound._models.torch.backbones import (
    Backbone,
    check_own_preprocessing,
    is_backbone,
    open_backbone,
)
from genbound._models.torch.features import FEATURES
from genbound._network.ops import Shape

_LIMITS = {
    "epochs": (1, 1_000_000),
    "passes": (1, MOST_PASSES),
    "tries": (1, 2**32 - 1),
    "seed": (0, 2**32 - 1),
}
_SOME_METHODS_TAKE = {"passes": "sets Monte Carlo", "near": "searches near a trained network"}


@dataclass(frozen=True, kw_only=True)
class CertifyRequest:
    """The arguments of `certify` that shape the job."""

    model: Any = None
    method: str | None = None
    options: ModelOptions = field(default_factory=ModelOptions)
    prior: Any = None
    near: Any = None
    init: Any = None
    prior_fraction: float = 0.0
    epochs: int | None = None
    passes: int | None = None
    tries: int = 1
    seed: int = 0
    label: str | None = None
    classes: Any = None
    preprocessing: Preprocessing | None = None

    def checked_method(self) -> str:
        """The method, once the arguments are known to go together.

        The default is `holdout`, which gave the least bound at each size measured, unless a prior
        is asked for.
        """
        self._check_numbers()
        self._check_start()
        default = "pac-bayes" if self.near is not None or self.prior_fraction else "holdout"
        name = check_choice("method", self.method or default, METHODS)
        for option, purpose in _SOME_METHODS_TAKE.items():
            if getattr(self, option) is not None:
                _require(name, f"{argument(option)} {purpose}", lambda x: option in x.options)  # noqa: B023
        self.check_learner(self.options.arch, name)
        return name

    def check_learner(self, arch: str | None, method: str | None = None) -> None:
        """Refuse a learner that is no network, if the method or an argument needs a network."""
        if arch not in names.NO_NETWORKS:
            return
        own = arch == names.ESTIMATOR
        if own and not is_estimator(self.model):
            raise InputError(
                f"{argument('arch', arch)} needs a scikit-learn estimator as the model."
            )
        what = f"This {type(self.model).__name__}" if own else argument("arch", arch)
        _require(
            method or self.checked_method(), f"{what} is a learner", lambda x: arch in x.learners
        )
        given = self.network_options() + ["prior"] * (self.prior is not None)
        if arch != names.KERNEL and given:
            raise InputError(f"{what} is no network, and has no use for {argument(given[0])}.")

    def network_options(self) -> list[str]:
        """The arguments that were given, of those that ask for a network."""
        given = {
            "epochs": self.epochs,
            "features": self.options.features,
            "no_bias": self.options.no_bias,
            "scale": self.preprocessing,
        }
        return [name for name, value in given.items() if value]

    @property
    def supplied(self) -> Literal["prior", "init"] | None:
        """Whether the starting weights come from the user, and as what."""
        return "init" if self.near is not None else None if self.prior is None else "prior"

    def _check_numbers(self) -> None:
        fraction = self.prior_fraction
        if not isinstance(fraction, numbers.Real) or not 0 <= fraction < 1:
            raise InputError(
                f"{argument('prior_fraction')} must be at least 0 and below 1, not {fraction!r}."
            )
        for name, limits in _LIMITS.items():
            if (value := getattr(self, name)) is not None or name in ("tries", "seed"):
                check_count(argument(name), value, *limits)

    def _check_start(self) -> None:
        near, init, prior = map(argument, ("near", "init", "prior"))
        if (self.near is None) != (self.init is None):
            raise InputError(
                f"{near} and {init} go together: a trained model and its initialisation."
            )
        has_prior = self.prior is not None or self.prior_fraction
        if self.near is not None and has_prior:
            raise InputError(
                f"With {near} the prior is {init}. Leave out {prior} and its fraction."
            )
        if self.options.arch == names.KERNEL and has_prior:
            raise InputError(f"{argument('arch', names.KERNEL)} is no network, and takes no prior.")


def _require(method: str, what: str, takes: Callable[[Method], bool]) -> None:
    if not takes(METHODS[method]):
        others = " and ".join(name for name, other in METHODS.items() if takes(other))
        raise InputError(f"{what} for {others} only, and the method is {method}.")


@dataclass(frozen=True)
class IdentifiedRows:
    """A sample's rows, with what identifies them."""

    rows: LabelledTensors
    digest: str
    """SHA-256 of the rows as they were given, and of their labels, in row order."""
    notes: tuple[Note, ...]


def read_rows(
    sample: Sample, recipe: CertificateRecipe, stage: RowEncoder | None
) -> IdentifiedRows:
    """The rows as the recipe's predictor takes them.

    Their hashes, which key the split, are of the rows as given: no stage has rounded those.
    """
    if isinstance(stage, Backbone):
        known, numbers = identified(sample, recipe, stage), _as_numbers(stage.apply(sample), recipe)
        return IdentifiedRows(replace(known.rows, x=numbers.rows.x), known.digest, numbers.notes)
    staged = sample if stage is None else stage.apply(sample)
    if isinstance(stage, TableEncoding):
        cells = stage.cells(sample)
        hashes, values = cells.hashes(), cells.digest()
    elif recipe.arch == names.ESTIMATOR:
        hashes, values = _identity_as_given(sample, recipe)
    else:
        return _as_numbers(sample, recipe)
    if recipe.arch == names.ESTIMATOR:
        x, notes = join([features_of(staged, rows) for _, rows, _ in staged.chunks()]), sample.notes
    else:
        numbers = _as_numbers(staged, recipe)
        x, notes = numbers.rows.x, numbers.notes
    return _labelled(sample, recipe, x, hashes, values, notes)


def identified(sample: Sample, recipe: CertificateRecipe, backbone: Backbone) -> IdentifiedRows:
    """The hashes, classes and digest of pictures or sentences, with no features yet."""
    return _labelled(sample, recipe, torch.empty(sample.n, 0), *backbone.identify(sample), ())


def _labelled(
    sample: Sample,
    recipe: CertificateRecipe,
    x: Any,
    hashes: NDArray[np.uint64],
    values: bytes,
    notes: tuple[Note, ...],
) -> IdentifiedRows:
    y = class_indices(sample, recipe.classes)
    labels = json.dumps([recipe.classes[index] for index in y.tolist()]).encode()
    digest = hashlib.sha256(values + labels).hexdigest()
    return IdentifiedRows(LabelledTensors(x, torch.from_numpy(y), hashes), digest, notes)


def class_indices(sample: Sample, classes: tuple[str, ...]) -> NDArray[np.int64]:
    """Each row's class, by its place in `classes`."""
    parts = []
    for start, _, y in sample.chunks():
        assert y is not None
        texts, codes = encode(y, sample.name, shifted(sample.place, start))
        parts.append(np.array(output_indices(sample, classes, texts), np.int64)[codes])
    return np.concatenate(parts)


def _as_numbers(sample: Sample, recipe: CertificateRecipe) -> IdentifiedRows:
    """The examples as stored, in the float32 that the written model takes."""
    examples = bind(
        sample,
        input_shape=recipe.input_shape,
        outputs=len(recipe.classes),
        model_classes=recipe.classes,
        model_columns=recipe.columns,
    )
    x, y = examples.arrays()
    if max(float(x.max()), -float(x.min())) > float(np.finfo(np.float32).max):
        raise InputError(f"{sample.name} holds values too large for float32. Rescale them.")
    x = x.astype(np.float32, copy=False)
    rows = LabelledTensors(torch.from_numpy(x), torch.from_numpy(y), row_hashes(x))
    return IdentifiedRows(rows, examples.digest(), examples.notes)


def _identity_as_given(
    sample: Sample, recipe: CertificateRecipe
) -> tuple[NDArray[np.uint64], bytes]:
    """The hash of each row, and the digest of all, for rows that reach an estimator unread."""
    if not hasattr(sample.first, "tocsr"):
        cells = read_cells(sample, recipe.columns, int(np.prod(recipe.input_shape)))
        return cells.hashes(), cells.digest()
    x = join([rows for _, rows, _ in sample.chunks()]).astype(np.float64, copy=True)
    x.sum_duplicates()
    x.eliminate_zeros()
    parts = np.array(x.shape), x.indptr, x.indices, x.data.view(np.int64)
    return row_hashes(x), hashlib.sha256(np.concatenate(parts).astype("<i8").tobytes()).digest()


def open_job(
    request: CertifyRequest, sample: Sample, delta: float, device: torch.device
) -> tuple[CertifyJob, IdentifiedRows]:
    """The job, and the sample as it was read for it."""
    method, settings = request.checked_method(), ResolvedSettings()
    given, backbone = sample, _backbone(request, sample, device)
    if backbone is not None:
        sample = backbone.apply(given)
        request = replace(request, options=replace(request.options, features="none"))
    shapes = list(dict.fromkeys([sample.natural_shape, *possible_shapes(sample)]))
    source, near = _source(request, shapes)
    recipe = _recipe(request, sample, source, shapes, backbone is not None)
    files, notes = dict(source.files), list[Note]()
    stage: RowEncoder | None = backbone
    if backbone is not None:
        recipe = replace(recipe, backbone=backbone.record, layout=given.layout)
    if backbone is None and _needs_encoding(recipe, sample, source):
        recipe, notes = _fitted_to(recipe, sample, source, request, None)
        cells = read_cells(sample, sample.columns, sample.shape[0])
        stage = fit_encoding(
            sample.columns, cells, class_indices(sample, recipe.classes), recipe, RULES, settings
        )
        files[names.ENCODING] = stage.written()
        recipe = replace(recipe, input_shape=(len(stage.flags),), columns=None)
        notes += stage.notes(cells)
    else:
        numeric = None if recipe.arch == names.ESTIMATOR else shapes
        recipe, notes = _fitted_to(recipe, sample, source, request, numeric)
    reading = read_rows(given, recipe, stage)
    job = CertifyJob(
        method=method,
        recipe=recipe,
        delta=delta,
        stored=reading.rows,
        label=sample.label,
        device=device,
        files=files,
        settings=settings,
        module=source.module,
        estimator=source.estimator,
        near=near,
    )
    if source.arch is None and request.options.features is None:
        job = suited_to_photographs(job)
    notes += (*reading.notes, *repeated_rows(reading.rows.hashes, sample.name))
    return job, replace(reading, notes=tuple(dict.fromkeys(notes)))


def _backbone(request: CertifyRequest, sample: Sample, device: torch.device) -> Backbone | None:
    name = request.options.features
    if name is None or not is_backbone(name):
        return None
    check_own_preprocessing(name, request.preprocessing)
    return open_backbone(name, sample, str(device))


def _recipe(
    request: CertifyRequest,
    sample: Sample,
    source: sources.Source,
    shapes: list[Shape],
    pretrained: bool,
) -> CertificateRecipe:
    """The recipe, but for what follows from fitting the model to the data."""
    method, options = METHODS[request.checked_method()], request.options
    arch, features = source.arch, source.features or "none"
    if arch in (None, names.KERNEL):
        situation = Situation(
            n=sample.n,
            shape=shapes[0],
            classes=len(choose_classes(sample, None, request.classes, None)[0]),
            learns=bool(request.prior_fraction or method.learning_share(sample.n, "")),
            wants_network=bool(request.network_options()),
            pretrained=pretrained,
        )
        default, features = method.default_model(situation)
        arch = arch or default
    assert arch is not None
    request.check_learner(arch)
    features = check_choice(
        "features", options.features or features, [*FEATURES, "none", "hf:NAME"]
    )
    if source.read is not None and features != (source.features or "none"):
        raise InputError(
            f"{argument('features')} cannot go in front of {source.read.name}: "
            f"use {argument('arch')} alone."
        )
    preprocessing = _preprocessing(request, source)
    return CertificateRecipe(
        arch=arch,
        features=None if features == "none" else features,
        bias=not options.no_bias,
        seed=int(request.seed),
        tries=int(request.tries),
        prior_fraction=float(request.prior_fraction) or method.learning_share(sample.n, arch),
        epochs=request.epochs and int(request.epochs),
        passes=request.passes and int(request.passes),
        supplied=request.supplied,
        buffers=(),
        input_shape=shapes[0],
        classes=(),
        columns=sample.columns,
        label=request.label,
        layout=sample.layout,
        preprocessing=asdict(preprocessing) if preprocessing else None,
    )


def _preprocessing(request: CertifyRequest, source: sources.Source) -> Preprocessing | None:
    if source.preprocessing is None:
        return request.preprocessing
    if request.preprocessing is not None:
        declaring = ", ".join(map(argument, ("scale", "mean", "std")))
        raise InputError(f"The model does its own preprocessing. Leave out {declaring}.")
    return Preprocessing.parse(**source.preprocessing)


def _needs_encoding(recipe: CertificateRecipe, sample: Sample, source: sources.Source) -> bool:
    """Whether the sample is a raw table that genbound is to turn into numbers."""
    if (source.estimator is not None and takes_raw_tables(source.estimator)) or not is_raw_table(
        sample
    ):
        return False
    if source.module is None and source.read is None and recipe.preprocessing is None:
        return True
    fixed = "declared preprocessing" if recipe.preprocessing else "a model of your own"
    try:
        bind(sample, input_shape=sample.natural_shape, outputs=None).digest()
    except InputError as error:  # It names the first such cell.
        raise InputError(
            f"{error} certify encodes text and missing values itself, but not with {fixed}, which "
            "fixes what the inputs are."
        ) from None
    raise AssertionError("A raw table was read as numbers.")


def _fitted_to(
    recipe: CertificateRecipe,
    sample: Sample,
    source: sources.Source,
    request: CertifyRequest,
    shapes: list[Shape] | None,
) -> tuple[CertificateRecipe, list[Note]]:
    """The recipe with its classes and, for rows that are numbers of one of `shapes`, its input."""
    if shapes is None:
        classes, notes = choose_classes(sample, None, request.classes, None)
        return replace(recipe, classes=classes), list(notes)
    shape, outputs, kept = sources.interface(source, shapes, recipe.features)
    examples = bind(
        sample,
        input_shape=shape,
        outputs=outputs,
        classes=request.classes,
        model_classes=source.read.classes if source.read else None,
        model_columns=source.read.columns if source.read else None,
        preprocessing=Preprocessing.parse(**recipe.preprocessing or {}),
    )
    fitted = replace(
        recipe,
        buffers=() if recipe.supplied else kept,
        input_shape=tuple(shape),
        classes=examples.classes,
        columns=examples.columns,
    )
    return fitted, list(examples.notes)


def _source(
    request: CertifyRequest, shapes: list[tuple[int, ...]]
) -> tuple[sources.Source, dict[str, Tensor] | None]:
    """The architecture with any starting weights, and the weights to search near."""
    options = request.options
    if options.features == "none":
        options = replace(options, features=None)
    given = request.init if request.prior is None else request.prior
    if given is None:
        if isinstance(request.model, torch.nn.Module) and (options.arch or options.no_bias):
            raise InputError(
                "The model gives the architecture. "
                f"Leave out {argument('arch')} and {argument('no_bias')}."
            )
        return sources.architecture(request.model, shapes, options), None

    def read(weights: Any) -> sources.Source:
        return sources.with_weights(sources.loaded(request.model, weights), shapes, options)

    source = read(given)
    if request.near is None:
        return source, None
    near = read(request.near).weights
    if _outline(near) != _outline(source.weights):
        raise InputError(
            f"{argument('near')} and {argument('init')} must have the same architecture, layer for "
            "layer."
        )
    if all(near[name].equal(value) for name, value in source.weights.items()):
        raise InputError(
            f"{argument('init')} has the very weights of {argument('near')}. It must be the "
            "initialisation from before training: a prior that has seen the data proves nothing."
        )
    return source, near


def _outline(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}
