"""`measures`: each complexity measure, built in or the user's own, of one network."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, SupportsFloat, Unpack

import numpy as np
import torch
from torch import Tensor

from genbound._analyze.evaluated import Data, EvaluatedModel
from genbound._base.errors import InputError, argument, check_choice, out_of_memory, summary
from genbound._base.notes import Note, assumed
from genbound._base.options import Options, entry_point, listed, load_function
from genbound._base.progress import track
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._models.answers import near_chance
from genbound._models.model import seeded
from genbound._network.ops import Conv
from genbound._study.quantities import FLOOR, FlatnessSettings, MeasuredModel, Weights, measuring
from genbound._study.result import Measures
from genbound.theory._complexity import log_lipschitz, log_spectral_complexity
from genbound.theory._profile import Floats, NotApplicable
from genbound.theory._vc import effective_depth

Norms = Callable[[Weights], Floats]


class Measure(NamedTuple):
    """A function of a network. It raises `NotApplicable` where it has no value."""

    formula: str
    compute: Callable[[MeasuredModel], SupportsFloat]


def _products(name: str, symbol: str, norms: Norms, suffix: str = "") -> dict[str, Measure]:
    """A product of squared norms, and the sum that it becomes when the layers are balanced."""

    def product(p: MeasuredModel) -> float:
        return float(2 * np.log(norms(p.trained)).sum())

    def over_margin(p: MeasuredModel) -> float:
        return product(p) - 2 * math.log(p.margin)

    def balanced(log_product: Callable[[MeasuredModel], float]) -> Callable[[MeasuredModel], float]:
        return lambda p: math.log(len(p.layers)) + log_product(p) / len(p.layers)

    return {
        f"log_prod_of_{name}{suffix}": Measure(f"ln Π{symbol}²", product),
        f"log_prod_of_{name}_over_margin{suffix}": Measure(f"ln Π{symbol}²/γ²", over_margin),
        f"log_sum_of_{name}{suffix}": Measure(f"ln L(Π{symbol}²)^(1/L)", balanced(product)),
        f"log_sum_of_{name}_over_margin{suffix}": Measure(
            f"ln L(Π{symbol}²/γ²)^(1/L)", balanced(over_margin)
        ),
    }


def _spectral(bars: str, norms: Norms, suffix: str = "") -> dict[str, Measure]:
    """The eight measures that read spectral norms."""
    symbol = f"‖W‖{bars}"
    products = _products("spec", symbol, norms, suffix)
    over_margin = products[f"log_prod_of_spec_over_margin{suffix}"].compute

    def ratios(p: MeasuredModel, weights: Weights) -> float:
        return float(np.square(weights.frobenius / norms(p.trained)).sum())

    return products | {
        f"fro_over_spec{suffix}": Measure(f"Σ‖W‖_F²/{symbol}²", lambda p: ratios(p, p.trained)),
        f"log_spec_orig_main{suffix}": Measure(
            f"ln (Π{symbol}²/γ²)Σ‖W‖_F²/{symbol}²",
            lambda p: over_margin(p) + np.log(ratios(p, p.trained)),
        ),
        f"log_spec_init_main{suffix}": Measure(
            f"ln (Π{symbol}²/γ²)Σ‖W−W⁰‖_F²/{symbol}²",
            lambda p: np.log(ratios(p, p.moved)) + over_margin(p),
        ),
        f"dist_spec_init{suffix}": Measure(
            f"Σ‖W−W⁰‖{bars}²", lambda p: _squares(p, norms(p.moved))
        ),
    }


def _squares(p: MeasuredModel, norms: Floats) -> float:
    return float(np.square(norms[p.distinct]).sum())


def _pac_bayes(p: MeasuredModel, vector: Tensor) -> float:
    sigma = p.landscape.sigma()
    return float(vector.square().sum()) / (4 * sigma**2) + math.log(p.train.n / sigma) + 10


def _pac_bayes_magnitude(p: MeasuredModel, vector: Tensor) -> float:
    sigma = p.landscape.sigma(by_magnitude=True)
    prior = FLOOR**2 + (sigma**2 + 1) * vector.square().mean()
    posterior = FLOOR**2 + (sigma * p.offset).square()
    return float((prior / posterior).log().sum()) / 4 + math.log(p.train.n / sigma) + 10


def _log_spectral_complexity(p: MeasuredModel) -> float:
    profile = p.graph.evaluated.profile
    rows = np.log([norms.row_distance for norms in profile.norms])
    return float(log_spectral_complexity(profile.graph, np.log(p.trained.spectral), rows))


def _stable_rank(p: MeasuredModel) -> float:
    unrolled = np.array([float(layer.frobenius()) for layer in p.layers])
    return float(np.square(unrolled / p.trained.spectral).mean())


def _alpha_weighted(p: MeasuredModel) -> float:
    return float(np.mean([a * 2 * np.log10(p.trained.spectral[i]) for i, a in p.tails.items()]))


RESHAPED = _spectral("ᵣ", attrgetter("reshaped"), "_reshaped")
"""These differ from the measures without the suffix only where a network has convolutions."""

PUBLISHED: dict[str, Measure] = {
    "params": Measure("the length of w", lambda p: len(p.w)),
    "l2": Measure("‖w‖", lambda p: p.w.norm()),
    "l2_dist": Measure("‖w−w⁰‖", lambda p: p.move.norm()),
    "param_norm": Measure("Σ‖W‖_F²", lambda p: _squares(p, p.trained.frobenius)),
    "fro_dist": Measure("Σ‖W−W⁰‖_F²", lambda p: _squares(p, p.moved.frobenius)),
    "inverse_margin": Measure("1/γ²", lambda p: p.margin**-2),
    **_products("fro", "‖W‖_F", attrgetter("frobenius")),
    **_spectral("₂", attrgetter("spectral")),
    **RESHAPED,
    "path_norm": Measure("Σ over paths of Πw²", lambda p: p.graph.path_norm),
    "path_norm_over_margin": Measure("path_norm/γ²", lambda p: p.graph.path_norm / p.margin**2),
    "pacbayes_flatness": Measure("1/σ²", lambda p: p.landscape.sigma() ** -2),
    "pacbayes_orig": Measure("‖w‖²/4σ² + ln(n/σ) + 10", lambda p: _pac_bayes(p, p.w)),
    "pacbayes_init": Measure("‖w−w⁰‖²/4σ² + ln(n/σ) + 10", lambda p: _pac_bayes(p, p.move)),
    "pacbayes_mag_flatness": Measure("1/σ′²", lambda p: p.landscape.sigma(by_magnitude=True) ** -2),
    "pacbayes_mag_orig": Measure(
        "magnitude-aware KL from 0", lambda p: _pac_bayes_magnitude(p, p.w)
    ),
    "pacbayes_mag_init": Measure(
        "magnitude-aware KL from w⁰", lambda p: _pac_bayes_magnitude(p, p.move)
    ),
}
"""The 34 of Dziugaite et al. (2020), after Jiang et al. (2020)."""

MEASURES: dict[str, Measure] = {
    **PUBLISHED,
    "sharpness": Measure(
        "largest rise in error found in the radius", lambda p: p.landscape.sharpness()
    ),
    "log_lipschitz": Measure(
        "ln Σ over paths of Π‖W‖₂",
        lambda p: log_lipschitz(p.graph.evaluated.profile.graph, np.log(p.trained.spectral)),
    ),
    "log_spectral_complexity": Measure(
        "ln Π‖W‖₂(Σ(‖W−W⁰‖₂,₁/‖W‖₂)^⅔)^(3/2)", _log_spectral_complexity
    ),
    "effective_depth": Measure(
        "Σ(share of w up to each stage)", lambda p: effective_depth(p.graph.evaluated.profile.graph)
    ),
    "stable_rank": Measure("mean of ‖W‖_F²/‖W‖₂², unrolled", _stable_rank),
    "alpha": Measure("mean tail exponent α of WᵀW", lambda p: np.mean(list(p.tails.values()))),
    "alpha_weighted": Measure("mean of α·log₁₀‖W‖₂²", _alpha_weighted),
}


Own = Callable[..., SupportsFloat | None] | str
_ARGUMENTS: dict[str, Callable[[MeasuredModel], Any]] = {
    "weights": lambda p: [layer.weight.detach().clone() for layer in p.layers],
    "biases": lambda p: [None if a.bias is None else a.bias.detach().clone() for a in p.layers],
    "initial_weights": lambda p: [
        a.minus(b).weight for a, b in zip(p.layers, p.moved.layers, strict=True)
    ],
    "spectral_norms": lambda p: torch.tensor(p.trained.spectral).to(p.w),
    "margins": lambda p: torch.tensor(p.margins).to(p.w),
    "parameters": lambda p: p.w.detach().clone().requires_grad_(),
    "model": lambda p: partial(p.logits, p.w),
    "x": lambda p: p.data()[0],
    "y": lambda p: p.data()[1],
}


def own_measure(source: Own) -> tuple[str, Measure]:
    """The name and the measure of a function, or of `file.py:function`."""
    function = load_function(source) if isinstance(source, str) else source
    name = source.rpartition(":")[2] if isinstance(source, str) else getattr(source, "__name__", "")
    if not callable(function) or not name.isidentifier():
        raise InputError(
            f"An extra measure is a function with a name, or file.py:function, not {source!r}."
        )
    wanted = [
        check_choice(f"argument of the measure {name}:", key, _ARGUMENTS)
        for key, parameter in inspect.signature(function).parameters.items()
        if key in _ARGUMENTS or parameter.default is parameter.empty
    ]

    def compute(p: MeasuredModel) -> float:
        arguments = {key: _ARGUMENTS[key](p) for key in wanted}
        if arguments.keys() >= {"model", "parameters"}:
            arguments["model"] = partial(p.logits, arguments["parameters"])
        with seeded(p.options.seed, p.w.device), torch.enable_grad():
            value = function(**arguments)
        if value is not None:
            return float(value.detach() if isinstance(value, Tensor) else value)
        raise NotApplicable("its function returned None")

    return name, Measure((inspect.getdoc(function) or "your own").splitlines()[0], compute)


@entry_point()
def measures(
    model: Any,
    train: Any,
    *,
    init: Any = None,
    only: str | Sequence[str] | None = None,
    extra: Own | Sequence[Own] = (),
    radius: float = FlatnessSettings.radius,
    examples: int = FlatnessSettings.examples,
    draws: int = FlatnessSettings.draws,
    seed: int = 0,
    device: str | torch.device = "cpu",
    **options: Unpack[Options],
) -> Measures:
    """Compute a network's complexity measures. They compare networks, and none is a bound.

    The arguments not listed here describe the model and the data as they do for `analyze`.

    Args:
        model: An `nn.Module`, a scikit-learn classifier or a path. It is never changed. A module
            with no Lipschitz bound gets every measure that needs only its weights or outputs.
        train: The data that the model was trained on.
        init: The model's weights from before training, for the measures of distance.
        only: The built-in measures to compute, if not all.
        extra: Measures of your own: functions, or `file.py:function`. Each is given what its
            arguments name, out of `weights`, `biases`, `initial_weights`, `spectral_norms`,
            `margins`, `parameters`, `model`, `x` and `y`, and returns a number. One that fails
            has no value, and the others are still computed.
        radius: The Euclidean distance from the parameters within which `sharpness` searches.
        examples: The most training examples on which flatness and sharpness are measured.
        draws: Draws of noise for each level that the flatness searches try.
        seed: Seeds the choice of those examples, the noise, and torch inside `extra`.

    Raises:
        InputError: The model, the data or an argument is at fault.
    """
    settings = FlatnessSettings(radius=radius, examples=examples, draws=draws, seed=seed)
    chosen = choose(only, extra)
    if train is None:
        raise InputError(f"Measures need the model's training data: give {argument('train')}.")
    with seeded(seed), torch.inference_mode(False):
        # A measure makes no claim about new rows, so the rows need not be independent.
        data = Data(options, train, model=model, checked=False)
        evaluated = EvaluatedModel(data.model, data, options, init=init, device=device, whole=True)
        evaluated.check_init()
        try:
            return measure(evaluated, chosen, settings, always_reshaped=only is not None)
        except NotApplicable as error:
            raise InputError(
                f"Measures need the layers of {evaluated.predictor.name}: {error}. Any torch "
                "module will do."
            ) from None


def choose(only: str | Sequence[str] | None, extra: Own | Sequence[Own]) -> dict[str, Measure]:
    """The built-in measures asked for, then the user's own."""
    names = MEASURES if only is None else only.split(",") if isinstance(only, str) else only
    checked = [check_choice("measure", str(name).strip(), MEASURES) for name in names]
    chosen = {name: MEASURES[name] for name in checked}
    for source in listed(extra):
        name, own = own_measure(source)
        if name in MEASURES or name in chosen:
            raise InputError(f"There is already a measure named {name!r}. Rename your function.")
        chosen[name] = own
    return chosen


def measure(
    evaluated: EvaluatedModel,
    chosen: Mapping[str, Measure],
    options: FlatnessSettings,
    *,
    always_reshaped: bool = True,
) -> Measures:
    """The measures of a model and data that are already read.

    Without `always_reshaped`, a model that has no convolution gets no measure of reshaped kernels.
    """
    assert evaluated.data.train is not None and evaluated.trained_on is not None
    values: dict[str, float | None] = {}
    reasons, failures = {}, []
    with measuring(evaluated, options) as model:
        if not always_reshaped and not any(isinstance(layer, Conv) for layer in model.layers):
            chosen = {name: measure for name, measure in chosen.items() if name not in RESHAPED}
        for name in track(chosen, "Measuring", len(chosen)):
            try:
                with np.errstate(all="ignore"):
                    values[name] = value = float(chosen[name].compute(model))
                if not math.isfinite(value):
                    raise NotApplicable(f"it comes to {value}, as when a norm is zero or overflows")
            except NotApplicable as error:
                values[name], reasons[name] = None, printable(str(error))
            except Exception as error:
                if out_of_memory(error):
                    raise
                reason = printable(f"it raised {type(error).__name__}: {summary(error)}")
                values[name], reasons[name] = None, reason
                failures.append(Note("measure-failed", f"The measure {name} failed: {reason}."))
    warnings = (*evaluated.warnings, *near_chance(evaluated.trained_on), *failures)
    return Measures(
        genbound_version=__version__,
        model=printable(evaluated.predictor.name),
        label=evaluated.data.train.label and printable(evaluated.data.train.label),
        seed=options.seed,
        train=evaluated.trained_on.counts,
        measures=values,
        formulas={name: printable(chosen[name].formula) for name in chosen},
        not_applicable=reasons,
        warnings=tuple(Note(note.code, printable(note.message)) for note in warnings),
        assumed=assumed(),
    )
