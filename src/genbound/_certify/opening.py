"""From the arguments of `certify` to a job. Whatever is wrong with them is said here, at once."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from genbound._base.errors import (
    InputError,
    argument,
    check_choice,
    check_count,
    check_delta,
    check_positive,
    check_share,
    reraise,
)
from genbound._base.files import PathLike
from genbound._base.notes import Note, settle
from genbound._base.options import Options, listed
from genbound._certify import modules, rows
from genbound._certify.fit import is_estimator, open_fit, takes_raw_tables, unfitted
from genbound._certify.gaussian import Gaussian, check_fixed_state, pack
from genbound._certify.job import Job
from genbound._certify.methods import METHODS, job_class
from genbound._certify.recipe import (
    ANSWER_OPTIONS,
    CHOICES,
    DATA_OPTIONS,
    RULES,
    Arch,
    CertificateRecipe,
    File,
    ResolvedSettings,
)
from genbound._data.checks import check_counters
from genbound._data.examples import Preprocessing, class_indices, in_shape
from genbound._data.labels import choose_classes
from genbound._data.rows import Sample
from genbound._data.sample import Membership
from genbound._models.model import (
    as_answers,
    check_own_preprocessing,
    fitting_shape,
    possible_shapes,
    seeded,
)
from genbound._models.onnx_model import OnnxModel
from genbound._models.opening import open_model
from genbound._models.predictor import Feed
from genbound._models.torch import zoo
from genbound._models.torch.backbones import is_backbone, open_backbone
from genbound._models.torch.features import FEATURES, WAVELETS, build_features, is_image
from genbound._models.torch.module import open_device, unwrap
from genbound._network.network import Network
from genbound._network.onnx_writer import to_onnx
from genbound._network.ops import NoRuleError, Shape
from genbound._network.read import checked_network, read_model
from genbound._train.loop import are_photographs

_LIMITS = {
    "epochs": (1, 1_000_000),
    "passes": (1, 100_000),
    "tries": (1, 2**32 - 1),
    "seed": (0, 2**32 - 1),
}
_PREPROCESSING = ("scale", "mean", "std")
_FOR_NETWORKS = ("epochs", "features", "no_bias", *_PREPROCESSING)
_NO_USE_FOR = {
    Arch.FIT: ("model", "arch", "prior", "posterior", "near", *_FOR_NETWORKS),
    Arch.GAUSSIAN: ("arch", "near", "prior_fraction", *_FOR_NETWORKS),
    Arch.ESTIMATOR: ("prior", "radius", *_FOR_NETWORKS),
    Arch.TREES: ("prior", "radius", *_FOR_NETWORKS),
    Arch.KERNEL: ("prior", "prior_fraction"),
}
_MOST_TREE_WORK = 1000
"""Columns times trees in a round. Wider rows are pixels or embeddings, which suit a network."""
_SCATTERING_SIZE, _MOST_VALUES = 3969, 10**9
_PHOTONET_ROWS = 2000


@dataclass(kw_only=True)
class Request:
    """The arguments of `certify`. Making one checks that they go together.

    Unless a prior is asked for, the default method is `holdout`, which gave the lowest bound at
    every sample size that was measured.
    """

    model: Any = None
    train: Any = None
    method: str = ""
    fit: Any = None
    group: Any = None
    radius: float | None = None
    prior_fraction: float = 0.0
    prior: Any = None
    posterior: Any = None
    near: Any = None
    init: Any = None
    epochs: int | None = None
    passes: int | None = None
    tries: int = 1
    require: float | None = None
    test: Any = None
    out: PathLike | None = None
    keep_rows: bool = False
    delta: float = 0.05
    seed: int = 0
    device: str = "cpu"
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_start()
        learns_prior = self.prior_fraction and not self.given("fit", "group", "radius")
        default = "pac-bayes" if learns_prior or self.given("near", "posterior") else "holdout"
        self.method = check_choice("method", self.method or default, METHODS)
        for key in self.given("passes", "near", "group", "radius"):
            self._check_method_takes(key, argument(key))
        named = self.options.get("arch") if self.posterior is None else Arch.GAUSSIAN
        self.check_learner(named if self.fit is None else Arch.FIT)

    def given(self, *keys: str) -> list[str]:
        """Those of these arguments that the user gave."""
        values = vars(self) | self.options | {"prior_fraction": self.prior_fraction or None}
        return [key for key in keys if values.get(key) is not None and values[key] is not False]

    def refuse(self, what: str, *keys: str) -> None:
        """Refuse any of these arguments, which `what` would ignore."""
        for key in self.given(*keys):
            raise InputError(f"{what} has no use for {argument(key)}. Leave it out.")

    @property
    def preprocessing(self) -> Preprocessing | None:
        """What the user declared."""
        return Preprocessing.declared(self.options) if self.given(*_PREPROCESSING) else None

    def check_learner(self, arch: str | None) -> None:
        """Refuse a learner that the method cannot certify, and arguments that it would ignore."""
        if arch in _NO_USE_FOR:
            named = {Arch.FIT: argument("fit"), Arch.GAUSSIAN: argument("posterior")}
            named[Arch.ESTIMATOR] = f"This {type(self.model).__name__}"
            what = named.get(arch, argument("arch", arch))
            self._check_method_takes(arch, what)
            self.refuse(what, *_NO_USE_FOR[arch])
        if arch not in (None, Arch.FIT, Arch.GAUSSIAN):
            own = f"{argument('fit')} or {argument('posterior')}"
            self.refuse(f"Without {own}, certify", *ANSWER_OPTIONS)

    def _check_method_takes(self, key: str, what: str) -> None:
        if key not in METHODS[self.method].takes:
            others = " and ".join(name for name, other in METHODS.items() if key in other.takes)
            raise InputError(f"{what} is for {others} only, and the method is {self.method}.")

    def _check_numbers(self) -> None:
        """Each becomes a plain int or float, as a certificate stores it."""
        self.delta, self.keep_rows = check_delta(self.delta), bool(self.keep_rows)
        self.prior_fraction = check_share(argument("prior_fraction"), self.prior_fraction)
        if self.prior_fraction == 1:
            raise InputError(f"{argument('prior_fraction')} must be below 1, or no row certifies.")
        for name, limits in _LIMITS.items():
            if (value := getattr(self, name)) is not None or name in ("tries", "seed"):
                setattr(self, name, check_count(argument(name), value, *limits))
        if self.require is not None:
            name = f"The error rate {argument('require')}"
            self.require = check_positive(name, check_share(name, self.require))
        if self.radius is not None:
            self.radius = check_positive(argument("radius"), self.radius)
            if self.options.get("features") != "none":
                self.refuse(f"{argument('radius')} needs a Lipschitz bound, and so", "features")

    def _check_start(self) -> None:
        near, init, prior, posterior = map(argument, ("near", "init", "prior", "posterior"))
        arch = self.options.get("arch")
        if not isinstance(arch, str | None) or arch in (Arch.FIT, Arch.GAUSSIAN):
            raise InputError(f"{argument('arch')} names a network. Give a module as the model.")
        if arch == Arch.ESTIMATOR and not is_estimator(self.model):
            raise InputError(f"With {argument('arch', arch)}, the model must be scikit-learn's.")
        if self.posterior is not None or isinstance(self.prior, Gaussian):
            if not isinstance(self.prior, Gaussian) or not isinstance(self.posterior, Gaussian):
                raise InputError(f"{prior} and {posterior} go together, each a genbound.Gaussian.")
        elif (self.near is None) != (self.init is None):
            raise InputError(f"{near} and {init} go together: a model after and before training.")
        elif self.near is not None:
            self.refuse(f"With {near} the prior is {init}, so certify", "prior", "prior_fraction")
        elif not self.given("fit", "model", "prior"):
            self.refuse("Without a checkpoint, certify", "weights")


@dataclass(frozen=True)
class _Source:
    """An architecture with any starting weights. `arch` is `None` where genbound is to choose."""

    arch: str | None
    untrained: Any = None
    """The user's module, or their unfitted estimator."""
    files: dict[str, bytes] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    supplied: Literal["prior", "init"] | None = None
    near: dict[str, Tensor] | None = None
    read: Feed | None = None
    """The model as it was read, if it came from a file or an estimator."""
    preprocessing: Preprocessing | None = None
    """What its file declares."""
    features: str = "none"
    """The fixed features that its file begins with."""


def open_job(request: Request, sample: Sample, groups: Membership | None = None) -> Job:
    """The job that certifies the request's model on the sample."""
    device, settings, given = open_device(request.device), ResolvedSettings(), sample
    check_counters(sample)
    backbone = None
    if (name := request.options.get("features")) is not None and is_backbone(name):
        check_own_preprocessing(f"The backbone {name}", request.preprocessing)
        backbone = open_backbone(name, sample, str(device))
        settle()  # The features take long.
        sample = backbone.apply(given)
        request = replace(request, options=request.options | {"features": "none"})
    source = _source(request, _shapes(sample))
    recipe = _recipe(request, sample, source, groups, pretrained=backbone is not None)
    recipe = replace(recipe, backbone=backbone.record if backbone else None, layout=given.layout)
    codes = None if groups is None else groups.codes.astype(np.int64)
    encodes, encoding = backbone is None and _needs_encoding(recipe, sample, source), None
    recipe, notes = _fitted_to_data(recipe, sample, source, request.options.get("classes"))
    if encodes:
        cells = rows.read_cells(sample, sample.columns, sample.shape[0], percentages=True)
        y = class_indices(sample, recipe.classes)
        fitted = rows.fit_columns(cells, y, codes, recipe, RULES, settings)
        encoding = rows.TableEncoding(names=sample.columns, columns=fitted, percentages=True)
        source.files[File.ENCODING] = encoding.model_dump_json(indent=1).encode()
        recipe = replace(recipe, input_shape=(len(encoding.flags),), columns=None)
        notes = (*notes, *encoding.notes(cells, sample.place))
    read = rows.read_rows(given, recipe, backbone or encoding)
    job = job_class(request.method, recipe.arch)(
        recipe=recipe,
        delta=request.delta,
        rows=replace(read, notes=(*notes, *read.notes)),
        groups=codes,
        label=sample.label,
        device=device,
        files=source.files,
        options=request.options,
        settings=settings,
        encoding=encoding,
        untrained=source.untrained,
        model=source.untrained if recipe.arch == Arch.GAUSSIAN else None,
        near=source.near,
    )
    if request.fit is not None:
        job.fit = open_fit(request.fit, request.train, job)
    return job if source.arch or request.given("features") else _suited_to_photographs(job)


def _shapes(sample: Sample) -> list[Shape]:
    """Those that a model may take, with that of genbound's own networks first."""
    return list(dict.fromkeys([sample.natural_shape, *possible_shapes(sample)]))


def _recipe(
    request: Request, sample: Sample, source: _Source, groups: Membership | None, pretrained: bool
) -> CertificateRecipe:
    """The recipe, but for what follows from fitting the model to the data."""
    arch, features, options = source.arch, source.features, request.options
    # With groups, the number of rows depends on the groups that certify, so no default may use it.
    n = sample.n if groups is None else len(groups.values)
    if arch is None or arch == Arch.KERNEL:
        arch, features = _default_model(request, sample, n, pretrained)
    request.check_learner(arch)
    features = options.get("features") or features
    check_choice("features", features, [*FEATURES, "none", "hf:NAME"])
    if source.read is not None and features != source.features:
        request.refuse(f"{source.read.model.name} fixes what its inputs are, and so", "features")
    if source.preprocessing:
        check_own_preprocessing("The model", request.preprocessing)
    preprocessing = source.preprocessing or request.preprocessing
    stored = {key: options.get(key) for key in (*DATA_OPTIONS, *ANSWER_OPTIONS)}
    stored["drop"] = listed(stored["drop"]) or None
    choices = {name: getattr(request, name) for name in CHOICES}
    choices["prior_fraction"] = request.prior_fraction or _learning_share(request.method, n, arch)
    return CertificateRecipe(
        arch=arch,
        features=None if features == "none" else features,
        bias=not options.get("no_bias"),
        supplied=source.supplied,
        buffers=(),
        input_shape=sample.natural_shape,
        classes=(),
        columns=sample.columns,
        label=options.get("label"),
        layout=sample.layout,
        preprocessing=asdict(preprocessing) if preprocessing else None,
        group=None if groups is None else groups.name,
        options={key: np.asarray(x).tolist() for key, x in stored.items() if x is not None},
        **choices,
    )


def _learning_share(method: str, n: int, arch: str) -> float:
    """The share of `n` rows that is set aside to learn, unless the user names one.

    A small sample needs more of its rows to test, and so do the high error rates of tables.
    """
    if method != "holdout":
        return 0.2 if arch == Arch.FIT else 0.0
    if n < 1000:
        return 0.5
    return 0.7 if n < 10_000 or arch in (Arch.TREES, Arch.ESTIMATOR) else 0.8


def _default_model(request: Request, sample: Sample, n: int, pretrained: bool) -> tuple[str, str]:
    """The architecture and the features. They depend on sizes alone, and on no row's values.

    Weights that are paid for in the bound must be few. Those of a learned start cost nothing.
    """
    if request.radius is not None:
        return "orthogonal", "none"
    shape, wavelets = sample.natural_shape, None
    if is_image(shape):
        wavelets = "colour" if shape[0] == 3 else "gabor"
    if request.method == "holdout" and len(shape) == 1 and not request.given(*_FOR_NETWORKS):
        classes = len(choose_classes(sample, None, request.options.get("classes"), None)[0])
        if shape[0] * (classes if classes > 2 else 1) <= _MOST_TREE_WORK:
            return Arch.TREES, "none"
    if request.method == "pick-to-learn" and not request.prior_fraction:
        return Arch.KERNEL, wavelets or "none"
    if pretrained:
        return "linear", "none"
    if request.method != "holdout" and not request.prior_fraction:
        return "linear", wavelets or "random"
    if wavelets:
        fits = n * shape[0] * _SCATTERING_SIZE <= _MOST_VALUES
        return "mlp:256", "scattering" if fits else "gabor"
    return "mlp:64" if n < 10_000 and math.prod(shape) < 64 else "mlp:256,256", "none"


def _suited_to_photographs(job: Job) -> Job:
    """The job with another default model if its learning rows are photographs.

    The split does not depend on the model, so the rows that are read here never certify.
    """
    shape = job.recipe.input_shape
    if not job.recipe.prior_fraction or not is_image(shape) or job.recipe.radius:
        return job
    if not are_photographs(torch.from_numpy(job.rows.x[job.aside[:_PHOTONET_ROWS]])):
        return job
    # pick-to-learn trains its network again at every step, which needs a small one.
    if len(job.aside) >= _PHOTONET_ROWS and job.method != "pick-to-learn":
        recipe = replace(job.recipe, arch="photonet", features=None)
    else:
        recipe = replace(job.recipe, features="colour") if shape[0] == 3 else job.recipe
    return replace(job, recipe=recipe, settings=ResolvedSettings())  # Those were the default's.


def _needs_encoding(recipe: CertificateRecipe, sample: Sample, source: _Source) -> bool:
    """Whether the sample is a raw table that genbound is to turn into numbers."""
    if recipe.arch not in Arch.USERS_MODELS and isinstance(sample.first, dict | tuple):
        raise _not_floats(f"{sample.name} has several inputs for each example")
    if recipe.arch in (Arch.FIT, Arch.GAUSSIAN) or not (fault := rows.text_or_gap(sample)):
        return False
    if recipe.arch == Arch.ESTIMATOR:
        return not takes_raw_tables(source.untrained)
    if recipe.radius is not None:
        obstacle = f"{argument('radius')}, which needs distances between numbers"
    elif recipe.preprocessing or source.untrained is not None or source.read is not None:
        obstacle = "a model of your own or declared preprocessing, which fix what the inputs are"
    else:
        return True
    raise InputError(f"{fault} certify encodes text and missing values, but not with {obstacle}.")


def _fitted_to_data(
    recipe: CertificateRecipe, sample: Sample, source: _Source, classes: Any
) -> tuple[CertificateRecipe, tuple[Note, ...]]:
    """The recipe with its classes, and with the input that the source's model takes."""
    shape, outputs, own_classes, columns = recipe.input_shape, None, None, recipe.columns
    if (read := source.read) is not None:
        shape, outputs = read.input_shape, read.outputs
        own_classes, columns = read.model.classes, read.model.columns or columns
    elif source.untrained is not None and recipe.arch not in Arch.USERS_MODELS:
        shape, outputs, kept = _try_module(source.untrained, _shapes(sample), recipe.features)
        recipe = replace(recipe, buffers=() if recipe.supplied else kept)
    if recipe.preprocessing:  # This refuses a mean or std that does not fit the shape.
        in_shape(sample, shape, columns, Preprocessing.parse(**recipe.preprocessing))
    classes, notes = choose_classes(sample, outputs, classes, own_classes)
    return replace(recipe, input_shape=shape, classes=classes, columns=columns), notes


def _try_module(
    module: nn.Module, shapes: list[Shape], features: str | None
) -> tuple[Shape, int, tuple[str, ...]]:
    """The first shape that the module takes, its outputs, and what a fresh copy of it keeps."""

    def run(shape: Shape) -> tuple[Shape, int, tuple[str, ...]]:
        front = nn.Identity() if features is None else build_features(features, shape, 0)
        with seeded(0), torch.no_grad():
            x = front(torch.zeros(2, *shape))
            fresh, kept = modules.fresh_copy(module, 0, x.shape[1:])
            return shape, as_answers(fresh(x), 2).reshape(2, -1).shape[1], kept

    try:
        return fitting_shape("The model", shapes, run, modules.SurvivingWeightsError)
    except InputError as error:
        if any(isinstance(layer, nn.Embedding) for layer in module.modules()):
            raise _not_floats("The model has an embedding, which takes token ids") from error
        raise


def _not_floats(reason: str) -> InputError:
    return InputError(
        f"{reason}, and genbound's own training takes one array of real numbers. Train the model "
        f"yourself: give your training function as {argument('fit')}, or in Python a "
        "genbound.Gaussian as each of prior= and posterior=."
    )


def _source(request: Request, shapes: list[Shape]) -> _Source:
    """What the user's `model`, `arch`, `prior`, `near` and `init` give."""
    model, options = request.model, request.options
    if request.fit is not None:
        return _Source(Arch.FIT)
    if request.posterior is not None:
        module = unwrap(model) if isinstance(model, nn.Module) else model
        request.posterior.kl(request.prior)  # This refuses two that do not match.
        check_fixed_state(module, request.posterior, request.init, bool(options.get("trust")))
        files = {File.POSTERIOR: pack(request.prior, request.posterior)}
        return _Source(Arch.GAUSSIAN, module, files)
    if options.get("features") == "none":
        options = options | {"features": None}
    if request.prior is not None:
        return replace(_with_weights(model, request.prior, shapes, options), supplied="prior")
    if request.near is None:
        return _architecture(request, shapes, options)
    source = _with_weights(model, request.init, shapes, options)
    init, near = source.weights, _with_weights(model, request.near, shapes, options).weights
    if near.keys() != init.keys() or any(near[name].shape != init[name].shape for name in init):
        both = f"{argument('near')} and {argument('init')}"
        raise InputError(f"{both} must have the same architecture, layer for layer.")
    if all(near[name].equal(init[name]) for name in init):
        raise InputError(
            f"{argument('init')} has the same weights as {argument('near')}. It must be the "
            "initialisation from before training: a prior that has seen the data proves nothing."
        )
    return replace(source, supplied="init", near=near)


def _architecture(request: Request, shapes: list[Shape], options: Options) -> _Source:
    """The architecture that `model` or `arch` gives, with none of its weights."""
    model, arch = request.model, options.get("arch")
    if model is None:
        return _Source(arch, own_module(arch, shapes[0]))
    if isinstance(model, nn.Module):
        request.refuse("The model gives the architecture, so certify", "arch", "no_bias")
    if is_estimator(model):
        if arch != Arch.ESTIMATOR:
            request.refuse("The estimator gives the model, so certify", "arch")
        network = None if arch else _network_arch(model)
        return _Source(network) if network else _Source(Arch.ESTIMATOR, unfitted(model))
    source = _with_weights(None, model, shapes, options)
    if source.arch == Arch.GRAPH:
        return source
    kept = {x: source.weights[x] for x in zoo.kept_buffers(source.untrained) if x in source.weights}
    return replace(source, files={File.START: modules.packed(kept)} if kept else {})


def own_module(arch: str | nn.Module | None, shape: Shape) -> nn.Module | None:
    """The user's own architecture, if `arch` is one. This runs their code."""
    if isinstance(arch, nn.Module):
        return unwrap(arch)
    if arch is None or arch in Arch.NO_NETWORKS or zoo.parse(arch).family != "factory":
        return None
    return zoo.build(arch, shape, 0)


def _network_arch(estimator: Any) -> str | None:
    """The network that a linear classifier or a ReLU MLP stands for.

    A pipeline's earlier steps are not kept: `certify` standardises for itself.
    """
    from sklearn.linear_model._base import LinearClassifierMixin
    from sklearn.neural_network import MLPClassifier

    *before, last = [step for _, step in getattr(estimator, "steps", [("", estimator)])]
    scalers = all(type(step).__name__.endswith("Scaler") for step in before)
    if scalers and isinstance(last, LinearClassifierMixin):
        return "linear"
    if scalers and isinstance(last, MLPClassifier) and last.activation == "relu":
        widths = torch.tensor(last.hidden_layer_sizes).flatten().tolist()
        return "mlp:" + ",".join(map(str, widths)) if widths else "linear"
    return None


def _with_weights(model: Any, trained: Any, shapes: list[Shape], options: Options) -> _Source:
    """The model `trained`, which may also be a state dict for the module `model`."""
    if isinstance(model, nn.Module) and isinstance(trained, Mapping):
        trained = open_model(trained, {}, shapes, like=model).source
    if isinstance(trained, nn.Module):
        module = unwrap(trained)
        with reraise("Cannot read the model's weights"):
            state = {name: value.detach().cpu() for name, value in module.state_dict().items()}
            return _Source(Arch.MODULE, module, {File.START: modules.packed(state)}, state)
    read = read_model(trained, shapes, options)
    x = torch.rand(4, *read.input_shape, generator=torch.Generator().manual_seed(0))
    try:
        network = checked_network(read, x)
    except NoRuleError as error:
        raise InputError(
            f"certify cannot train {read.model.name}: {error}. Pass an nn.Module, or bound the "
            "model as it is with holdout."
        ) from error
    graph, declared = modules.GraphModule(network), None
    if isinstance(read.model, OnnxModel):
        content, declared = read.model.proto.SerializeToString(), read.model.declared
    else:
        content = to_onnx(graph, read.input_shape)
    features = _own_features(read.model.name, network, declared or Preprocessing(), x)
    source = _Source(Arch.GRAPH, None, {File.GRAPH: content}, graph.state_dict())
    return replace(source, read=read, preprocessing=declared, features=features)


def _own_features(name: str, network: Network, declared: Preprocessing, x: Tensor) -> str:
    """Which of genbound's features a file computes, by their values on the random rows `x`.

    A file does not name its features, and a graph that can be trained leaves them out.
    """
    marked = [stage for stage in network.stages if stage.note.code == "fixed-preprocessing"]
    own = marked[0].function(x.double()).flatten(1).float() if marked else x
    if own.numel() == x.numel():
        return "none"
    prepared = modules.Rescale.declared(declared, network.input_shape)(x)
    for features in WAVELETS:
        with suppress(InputError):  # They do not fit the shape.
            known = build_features(features, network.input_shape, 0)(prepared)
            if known.shape == own.shape and torch.allclose(known, own, rtol=0, atol=1e-2):
                return features
    raise InputError(
        f"certify cannot rebuild the fixed features in {name}, which are no wavelet features of "
        f"genbound's. Let it learn a prior itself, with {argument('prior_fraction')}."
    )
