"""From the arguments of `certify` to a job. Whatever is wrong with them is said here, at once."""

import hashlib
import json
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, check_choice, check_count, check_positive
from genbound._base.notes import Note, doubt, settle
from genbound._base.options import Options
from genbound._base.text import quote
from genbound._certify import names, sources
from genbound._certify.encoding import (
    RowEncoder,
    TableEncoding,
    fit_encoding,
    is_raw_table,
    read_cells,
)
from genbound._certify.fit import open_fit
from genbound._certify.fitted import is_estimator, takes_raw_tables
from genbound._certify.gaussian import Gaussian, pack
from genbound._certify.job import (
    CertifyJob,
    DataSummary,
    LabelledTensors,
    Method,
    suited_to_photographs,
)
from genbound._certify.methods.own_posterior import check_fixed_state
from genbound._certify.methods.pac_bayes import MOST_PASSES
from genbound._certify.predicting import in_column_order
from genbound._certify.proving import METHODS
from genbound._certify.recipe import ANSWER_OPTIONS, DATA_OPTIONS, CertificateRecipe
from genbound._certify.split import RULES, ResolvedSettings
from genbound._data.arrays import is_frame
from genbound._data.digests import of_rows, row_hashes
from genbound._data.examples import bind, features_of
from genbound._data.groups import Membership, check_order, open_groups
from genbound._data.labels import choose_classes, encode, output_indices
from genbound._data.rows import Sample, is_table, join, shifted
from genbound._data.sample import open_sample, table_of
from genbound._data.scan import Columns
from genbound._data.shaping import Preprocessing
from genbound._models.kinds.module import unwrap
from genbound._models.model import possible_shapes
from genbound._models.torch.backbones import (
    Backbone,
    check_own_preprocessing,
    is_backbone,
    open_backbone,
)
from genbound._models.torch.features import FEATURES
from genbound._network.ops import Shape

if TYPE_CHECKING:
    from genbound._certify.certificate import Certificate

_LIMITS = {
    "epochs": (1, 1_000_000),
    "passes": (1, MOST_PASSES),
    "tries": (1, 2**32 - 1),
    "seed": (0, 2**32 - 1),
}
_SOME_METHODS_TAKE = {
    "passes": "sets Monte Carlo passes",
    "near": "searches near a trained network",
    "group": "splits the rows by group",
    "radius": "bounds the robust error",
}
_CHANCE = 1e-5
_PREPROCESSING = ("scale", "mean", "std")


@dataclass(frozen=True, kw_only=True)
class CertifyRequest:
    """The arguments of `certify` that shape the job."""

    model: Any = None
    method: str | None = None
    options: Options = field(default_factory=Options)
    fit: Any = None
    prior: Any = None
    posterior: Any = None
    near: Any = None
    init: Any = None
    group: Any = None
    radius: float | None = None
    prior_fraction: float = 0.0
    epochs: int | None = None
    passes: int | None = None
    tries: int = 1
    seed: int = 0
    keep_rows: bool = False
    given: Any = None
    """The data as the user passed it. Their training function gets its rows in that form."""

    @property
    def arch(self) -> Any:
        """The architecture that the arguments name, if they name one."""
        if self.fit is not None:
            return names.FIT
        return self.options.get("arch") if self.posterior is None else names.GAUSSIAN

    @property
    def preprocessing(self) -> Preprocessing | None:
        """What the user declared."""
        declared = [self.options.get(name) for name in _PREPROCESSING]
        return Preprocessing.parse(*declared) if any(x is not None for x in declared) else None

    @property
    def supplied(self) -> Literal["prior", "init"] | None:
        """Whether the starting weights of a network come from the user, and as what."""
        if self.near is not None:
            return "init"
        return None if self.prior is None or self.posterior is not None else "prior"

    def checked_method(self) -> str:
        """The method, once the arguments are known to go together.

        The default is `holdout`, which gave the least bound at each size measured, unless a prior
        is asked for.
        """
        self._check_numbers()
        self._check_start()
        needs_holdout = any(x is not None for x in (self.fit, self.group, self.radius))
        has_prior = self.near is not None or self.posterior is not None
        default = (
            "pac-bayes" if has_prior or (self.prior_fraction and not needs_holdout) else "holdout"
        )
        name = check_choice("method", self.method or default, METHODS)
        for option, purpose in _SOME_METHODS_TAKE.items():
            if getattr(self, option) is not None:
                _require(name, f"{argument(option)} {purpose}", lambda x: option in x.options)  # noqa: B023
        self.check_learner(self.arch, name)
        return name

    def check_learner(self, arch: Any, method: str | None = None) -> None:
        """Refuse a learner that the method cannot certify, and arguments that it would ignore."""
        if arch is not None and not isinstance(arch, str):
            raise InputError(f"{argument('arch')} takes a name. Give a module as the model.")
        if arch in (names.FIT, names.GAUSSIAN) and self.options.get("arch") == arch:
            raise InputError(f"{argument('arch', arch)} is no architecture.")
        if arch == names.ESTIMATOR and not is_estimator(self.model):
            raise InputError(
                f"{argument('arch', arch)} needs a scikit-learn estimator as the model."
            )
        what, unused = {
            names.ESTIMATOR: (f"This {type(self.model).__name__}", ["prior", "radius"]),
            names.FIT: (argument("fit"), ["model", "arch", "prior", "posterior", "near"]),
            names.GAUSSIAN: (argument("posterior"), ["arch", "near", "prior_fraction"]),
            names.TREES: (argument("arch", names.TREES), ["prior", "radius"]),
        }.get(arch or "", (argument("arch", arch), []))
        if arch in names.NO_NETWORKS:
            takes: Callable[[Method], bool] = lambda x: arch in x.learners  # noqa: E731
            _require(method or self.checked_method(), f"{what} is a learner", takes)
        if given := self._given(*unused) + (self.network_options() if unused else []):
            raise InputError(f"{what} has no use for {argument(given[0])}. Leave it out.")
        if arch not in (None, names.FIT, names.GAUSSIAN) and (
            given := self._given(*ANSWER_OPTIONS)
        ):
            raise InputError(
                f"{argument(given[0])} says how to call a model of your own, and so goes with "
                f"{argument('fit')} or {argument('posterior')}."
            )

    def network_options(self) -> list[str]:
        """The arguments that were given, of those that ask for a network of genbound's."""
        return self._given("epochs", "features", "no_bias", *_PREPROCESSING)

    def _given(self, *keys: str) -> list[str]:
        values = vars(self) | self.options | {"prior_fraction": self.prior_fraction or None}
        return [key for key in keys if values.get(key) is not None and values[key] is not False]

    def _check_numbers(self) -> None:
        fraction = self.prior_fraction
        if not isinstance(fraction, numbers.Real) or not 0 <= fraction < 1:
            raise InputError(
                f"{argument('prior_fraction')} must be at least 0 and below 1, not {fraction!r}."
            )
        for name, limits in _LIMITS.items():
            if (value := getattr(self, name)) is not None or name in ("tries", "seed"):
                check_count(argument(name), value, *limits)
        if self.radius is not None:
            check_positive(argument("radius"), self.radius)
            if self.options.get("features") not in (None, "none"):
                raise InputError(
                    f"{argument('radius')} needs a Lipschitz bound, and {argument('features')} "
                    "has none. Leave one of them out."
                )

    def _check_start(self) -> None:
        near, init, prior, posterior = map(argument, ("near", "init", "prior", "posterior"))
        if self.posterior is not None or isinstance(self.prior, Gaussian):
            if not isinstance(self.prior, Gaussian) or not isinstance(self.posterior, Gaussian):
                raise InputError(f"{prior} and {posterior} go together, each a genbound.Gaussian.")
            return
        if (self.near is None) != (self.init is None):
            raise InputError(
                f"{near} and {init} go together: a trained model and its initialisation."
            )
        has_prior = self.prior is not None or self.prior_fraction
        if self.near is not None and has_prior:
            raise InputError(
                f"With {near} the prior is {init}. Leave out {prior} and its fraction."
            )
        if self.arch == names.KERNEL and has_prior:
            raise InputError(f"{argument('arch', names.KERNEL)} is no network, and takes no prior.")
        models = (self.model, self.prior, self.near)
        if self._given("weights") and self.fit is None and all(x is None for x in models):
            raise InputError(f"{argument('weights')} chooses in a checkpoint, and none is given.")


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
    elif recipe.arch in names.USERS_MODELS:
        staged = in_column_order(sample, recipe)
        hashes, values = _identity_as_given(sample, recipe)
    else:
        return _as_numbers(sample, recipe)
    if recipe.arch in names.USERS_MODELS:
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
    """The hash of each row, and the digest of all, for rows that reach the user's model unread."""
    if recipe.arch != names.ESTIMATOR and not is_table(sample.first):
        chunks = [rows for _, rows, _ in sample.chunks()]
        digest = of_rows(chunks).sha256 or ""
        return np.concatenate([row_hashes(rows) for rows in chunks]), digest.encode()
    if not hasattr(sample.first, "tocsr"):
        cells = read_cells(sample, recipe.columns, int(np.prod(recipe.input_shape)))
        return cells.hashes(), cells.digest()
    x = join([rows for _, rows, _ in sample.chunks()]).astype(np.float64, copy=True)
    x.sum_duplicates()
    x.eliminate_zeros()
    arrays = np.array(x.shape), x.indptr, x.indices, x.data.view(np.int64)
    return row_hashes(x), hashlib.sha256(np.concatenate(arrays).astype("<i8").tobytes()).digest()


def open_training_data(
    train: Any, group: Any, options: Options, stored: "Certificate | None" = None
) -> tuple[Sample, Membership | None]:
    """The data without its group column, and the groups. That column joins `options["drop"]`.

    A `stored` certificate says which column holds the labels, if the data has one of that name.
    """
    name, main = "the training data", stored is None
    paired = isinstance(train, tuple | list) and len(train) == 2 and is_frame(train[0])
    table = table_of(train[0] if paired else train, options, name=name, main=main)
    check_order("group", group, train)
    title = group if isinstance(group, str) else getattr(group, "name", None)
    if table and title is not None and table.find(title) is not None:
        column = table.columns[table.position(title)]
        options["drop"] = list(dict.fromkeys([*_listed(options.get("drop")), column]))
    inputs, label = (stored.recipe.columns, stored.label) if stored else (None, None)
    if label and label not in (inputs or ()) and table and table.find(label) is not None:
        options["label"] = options.get("label") or label
    data = train if paired else table or train
    sample = open_sample(data, options, name=name, inputs=inputs, main=main)
    return sample, None if group is None else open_groups(group, table, sample.n)


def check_counters(sample: Sample) -> None:
    """Refuse a column that numbers the rows, where it gives their labels away.

    In a file that is sorted by label, a model would learn such a column, and fail on new rows.
    """
    if not (sample.columns and sample.all_known and is_table(sample.first)):
        return
    frame = join([features_of(sample, rows) for _, rows, _ in sample.chunks()])
    assert sample.known is not None
    y, ids = encode(sample.known, sample.name, sample.place)[1], Columns.of(sample, None, ()).ids()
    by_chance = float(np.square(np.bincount(y) / len(y)).sum())
    for title, (_, cells) in zip(sample.columns, frame.items(), strict=True):
        if cells.dtype.kind not in "iuf" or not cells.is_unique or cells.hasnans:
            continue
        numbers = cells.to_numpy()
        if not (np.diff(numbers) == 1).all() and (title not in ids or (numbers % 1).any()):
            continue
        alike = int((np.diff(y[numbers.argsort()]) == 0).sum())
        if stats.binom.sf(alike - 1, len(y) - 1, by_chance) < _CHANCE:
            doubt(
                "telling-counter",
                f"The column {quote(title)} numbers the rows, and the labels follow its order.",
                "A model would learn that, and new rows would not follow it. Leave the column out "
                f"with {argument('drop', title)}.",
            )


def _listed(columns: str | Sequence[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


def with_groups(digest: str, groups: Membership | None) -> str:
    """The data's digest, with which rows share a group. The groups' names make no difference."""
    if groups is None:
        return digest
    _, first, places = np.unique(groups.codes, return_index=True, return_inverse=True)
    return hashlib.sha256(digest.encode() + first[places].astype("<i8").tobytes()).hexdigest()


def open_job(
    request: CertifyRequest,
    sample: Sample,
    delta: float,
    device: torch.device,
    groups: Membership | None = None,
) -> tuple[CertifyJob, IdentifiedRows]:
    """The job, and the sample as it was read for it."""
    method, settings = request.checked_method(), ResolvedSettings()
    check_counters(sample)
    given, backbone = sample, _backbone(request, sample, device)
    if backbone is not None:
        settle()  # The features take long.
        sample = backbone.apply(given)
        request = replace(request, options=request.options | {"features": "none"})
    shapes = list(dict.fromkeys([sample.natural_shape, *possible_shapes(sample)]))
    source, near = _source(request, shapes)
    recipe = _recipe(request, sample, source, shapes, backbone is not None, groups)
    files, codes = dict(source.files), None if groups is None else groups.codes.astype(np.int64)
    stage: RowEncoder | None = backbone
    if backbone is not None:
        recipe = replace(recipe, backbone=backbone.record, layout=given.layout)
    if backbone is None and _needs_encoding(recipe, sample, source):
        recipe, notes = _fitted_to(recipe, sample, source, request, None)
        cells = read_cells(sample, sample.columns, sample.shape[0], percentages=True)
        y = class_indices(sample, recipe.classes)
        stage = fit_encoding(sample.columns, cells, y, recipe, RULES, settings, codes)
        files[names.ENCODING] = stage.written()
        recipe = replace(recipe, input_shape=(len(stage.flags),), columns=None)
        notes += stage.notes(cells, sample.place)
    else:
        numeric = None if recipe.arch in names.USERS_MODELS else shapes
        recipe, notes = _fitted_to(recipe, sample, source, request, numeric)
    reading = read_rows(given, recipe, stage)
    job = CertifyJob(
        method=method,
        recipe=recipe,
        delta=delta,
        stored=reading.rows,
        groups=codes,
        label=sample.label,
        device=device,
        files=files,
        settings=settings,
        options=request.options,
        module=source.module,
        estimator=source.estimator,
        model=source.model,
        near=near,
    )
    if request.fit is not None:
        job.fit = open_fit(request.fit, request.given, job)
    if source.arch is None and request.options.get("features") is None:
        job = suited_to_photographs(job)
    notes = list(dict.fromkeys([*notes, *reading.notes]))
    return job, IdentifiedRows(reading.rows, with_groups(reading.digest, groups), tuple(notes))


def _backbone(request: CertifyRequest, sample: Sample, device: torch.device) -> Backbone | None:
    name = request.options.get("features")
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
    groups: Membership | None,
) -> CertificateRecipe:
    """The recipe, but for what follows from fitting the model to the data."""
    method, options = METHODS[request.checked_method()], request.options
    arch, features = source.arch, source.features or "none"
    # With groups, the number of rows depends on the groups that certify, so no default may use it.
    n = sample.n if groups is None else len(groups.values)
    if arch is None and request.radius is not None:
        arch = "orthogonal"
    if arch in (None, names.KERNEL):
        data = DataSummary(
            n=n,
            shape=shapes[0],
            classes=len(choose_classes(sample, None, options.get("classes"), None)[0]),
            learns=bool(request.prior_fraction or method.learning_share(n, "")),
            wants_network=bool(request.network_options()),
            pretrained=pretrained,
        )
        default, features = method.default_model(data)
        arch = arch or default
    assert arch is not None
    request.check_learner(arch)
    features = check_choice(
        "features", options.get("features") or features, [*FEATURES, "none", "hf:NAME"]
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
        bias=not options.get("no_bias"),
        seed=int(request.seed),
        tries=int(request.tries),
        prior_fraction=float(request.prior_fraction) or method.learning_share(n, arch),
        epochs=request.epochs and int(request.epochs),
        passes=request.passes and int(request.passes),
        supplied=request.supplied,
        buffers=(),
        input_shape=shapes[0],
        classes=(),
        columns=sample.columns,
        label=options.get("label"),
        layout=sample.layout,
        preprocessing=asdict(preprocessing) if preprocessing else None,
        group=None if groups is None else groups.name,
        radius=request.radius and float(request.radius),
        keep_rows=bool(request.keep_rows),
        options=_plain_options(options),
    )


def _plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the recipe stores, as JSON data."""
    given = {key: options.get(key) for key in (*DATA_OPTIONS, *ANSWER_OPTIONS)}
    given["drop"] = _listed(given["drop"]) or None
    return {key: np.asarray(x).tolist() for key, x in given.items() if x is not None}


def _preprocessing(request: CertifyRequest, source: sources.Source) -> Preprocessing | None:
    if source.preprocessing is None:
        return request.preprocessing
    if request.preprocessing is not None:
        declaring = ", ".join(map(argument, ("scale", "mean", "std")))
        raise InputError(f"The model does its own preprocessing. Leave out {declaring}.")
    return Preprocessing.parse(**source.preprocessing)


def _needs_encoding(recipe: CertificateRecipe, sample: Sample, source: sources.Source) -> bool:
    """Whether the sample is a raw table that genbound is to turn into numbers."""
    if recipe.arch in (names.FIT, names.GAUSSIAN) or not is_raw_table(sample):
        return False
    if source.estimator is not None and takes_raw_tables(source.estimator):
        return False
    if recipe.radius is not None:
        raise InputError(
            f"{sample.name} has text or missing cells, between which there is no distance. "
            f"{argument('radius')} needs numbers."
        )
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
        classes, notes = choose_classes(sample, None, request.options.get("classes"), None)
        return replace(recipe, classes=classes), list(notes)
    if isinstance(sample.first, dict | tuple):
        raise _not_floats(f"{sample.name} has several inputs for each example")
    try:
        shape, outputs, kept = sources.interface(source, shapes, recipe.features)
    except InputError as error:
        if source.module and any(isinstance(x, nn.Embedding) for x in source.module.modules()):
            raise _not_floats("The model has an embedding, which takes token ids") from error
        raise
    examples = bind(
        sample,
        input_shape=shape,
        outputs=outputs,
        classes=request.options.get("classes"),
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


def _not_floats(reason: str) -> InputError:
    return InputError(
        f"{reason}, and genbound's own training takes one array of real numbers. Train the model "
        f"yourself: give your training function as {argument('fit')}, or in Python a "
        "genbound.Gaussian as each of prior= and posterior=."
    )


def _source(
    request: CertifyRequest, shapes: list[tuple[int, ...]]
) -> tuple[sources.Source, dict[str, Tensor] | None]:
    """The architecture with any starting weights, and the weights to search near."""
    options = request.options
    if request.fit is not None:
        return sources.Source(arch=names.FIT), None
    if request.posterior is not None:
        module = unwrap(request.model) if isinstance(request.model, nn.Module) else request.model
        request.posterior.kl(request.prior)  # This refuses two that do not match.
        check_fixed_state(module, request.posterior, request.init, bool(options.get("trust")))
        files = {names.POSTERIOR: pack(request.prior, request.posterior)}
        return sources.Source(arch=names.GAUSSIAN, model=module, files=files), None
    if options.get("features") == "none":
        options = options | {"features": None}
    given = request.init if request.prior is None else request.prior
    if given is None:
        if isinstance(request.model, nn.Module) and (request.arch or options.get("no_bias")):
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
