"""All that the theorems know of a network and a sample, and the result of one theorem."""

import math
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genbound._base.errors import InputError, check_count, check_nonnegative, check_positive
from genbound._base.notes import Note


@dataclass(frozen=True)
class LayerShape:
    """The counts of one use of an affine layer. A shared layer has one for each use."""

    inputs: int
    """Columns of the unrolled matrix, the bias not counted."""
    outputs: int
    """Rows of the unrolled matrix: `channels * positions`."""
    channels: int
    groups: int
    positions: int
    """Places at which the layer is applied to one example, with or without a bias."""
    overlap: int
    """The most times that one input value appears in all patches together."""
    has_bias: bool
    parameters: int


@dataclass(frozen=True)
class Step:
    """One node of the graph. The fields after `layer` describe `fixed` steps."""

    name: str
    kind: Literal["input", "affine", "fixed", "sum", "concat"]
    inputs: tuple[int, ...]
    """Indices of earlier steps. One may stand twice, as in `x + x`."""
    size: int
    """Scalars in its output, for one example."""
    layer: LayerShape | None = None
    lipschitz: float = 1.0
    offset: float = 0.0
    """An upper bound on ‖φ(0)‖."""
    sign_tests: int | None = 0
    """Sign tests per example: 0 if the step is linear, `None` if not piecewise linear."""
    homogeneous: bool = True
    """Whether φ(cx) = cφ(x) for every c > 0."""
    elementwise: bool = False
    slope: float | None = None
    """α, if each output is z where its input z is positive and αz elsewhere: 0 for a ReLU."""
    window: int | None = None
    """For max-pooling, the most inputs in one window. `lipschitz` is then at least the square root
    of the most windows that hold one input."""


@dataclass(frozen=True)
class Graph:
    """A network without its weights, in topological order: the input first, the logits last."""

    steps: tuple[Step, ...]

    @cached_property
    def layers(self) -> tuple[LayerShape, ...]:
        """The affine layers, in order."""
        return tuple(step.layer for step in self.steps if step.layer is not None)

    @property
    def outputs(self) -> int:
        """The number of logits. One output f stands for the logits (0, f)."""
        return self.steps[-1].size

    @property
    def classes(self) -> int:
        """The number of classes."""
        return max(2, self.outputs)


@dataclass(frozen=True)
class LayerNorms:
    """Upper bounds on the norms of one affine layer. W and b are unrolled, W⁰ is the reference."""

    spectral: float
    """‖W‖₂."""
    bias: float
    """‖b‖."""
    frobenius: float
    """‖W‖_F."""
    augmented: float
    """‖[[W, b], [0, 1]]‖₂, or ‖[W, b]‖₂ for the last layer. `spectral` if no layer has a bias."""
    distance: float
    """The Euclidean distance of the parameters (kernel and bias, not unrolled) from W⁰'s."""
    row_distance: float
    """The sum over rows of the Euclidean norm of that row of [W − W⁰, b − b⁰]."""

    def __post_init__(self) -> None:
        # A norm may come as a scalar tensor, whose arithmetic would be in single precision.
        for name, norm in vars(self).items():
            object.__setattr__(self, name, float(norm.item() if hasattr(norm, "item") else norm))


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """The parameters of an affine layer, after folding, as read-only arrays in PyTorch's layout."""

    kind: str
    """As in a report's table of layers, such as `dense` or `conv`."""
    weight: NDArray[np.float64]
    bias: NDArray[np.float64] | None
    reference_weight: NDArray[np.float64]
    """W⁰: the initialisation's weight, or zeros."""
    reference_bias: NDArray[np.float64] | None


@dataclass(frozen=True, eq=False)
class Profile:
    """A trained network and its training sample, as the theorems see them."""

    graph: Graph
    norms: tuple[LayerNorms, ...]
    """One for each of `graph.layers`."""
    margins: NDArray[np.float64]
    """A lower bound on each example's margin."""
    input_norms: NDArray[np.float64]
    """An upper bound on each example's Euclidean norm, at the graph's input."""
    head_difference: float | None = None
    """If two logits come straight from a dense layer: the norm of the difference of its two
    rows, the bias included."""
    weights: tuple[LayerWeights, ...] = ()
    """One for each of `graph.layers`, from `genbound.profile`, for a theorem that needs more."""


class NotApplicable(InputError):
    """A theorem does not cover this network or sample. The message says why."""


@dataclass(frozen=True)
class Curve:
    """Points of a curve, both coordinates as base-10 logarithms."""

    log10_x: tuple[float, ...]
    log10_y: tuple[float, ...]


@dataclass(frozen=True)
class Bound:
    """With probability 1 − `delta` over the sample, the true error is at most `value`."""

    value: float
    """Optimised over the theorem's free numbers, and capped at 1."""
    delta: float
    vacuous: bool
    """Whether `value` is no better than guessing, 1 − 1/k."""
    log10_uncapped: float | None
    """The bound at the median margin and the largest input norm, which compares networks."""
    log10_samples_needed: float | None
    """The least n at which the bound would beat guessing; `None` if no n does."""
    terms: dict[str, float | None] = field(default_factory=dict)
    assumptions: tuple[Note, ...] = ()
    log10_factors: dict[str, float] = field(default_factory=dict)
    """Named factors whose product is the complexity term of the uncapped bound."""
    layer_shares: tuple[float, ...] = ()
    """Each affine layer's share of that term. They sum to one."""
    by_gamma: Curve | None = None
    """The uncapped bound against γ."""
    by_samples: Curve | None = None
    """The uncapped bound against n, with the network and its margins held fixed."""
    checked: bool = True
    """`analyze` sets it to `False` for a theorem of the user's, which stays out of the verdict."""

    @classmethod
    def of(cls, value: float, delta: float, profile: Profile, **terms: float) -> "Bound":
        """A bound from its formula's value, which may exceed 1, and any numbers to show with it."""
        value = check_nonnegative("A bound's value", value)
        vacuous = value >= guessing(profile.graph.classes)
        uncapped = math.log10(value) if 0 < value < math.inf else None
        shown: dict[str, float | None] = {name: float(term) for name, term in terms.items()}
        return cls(min(value, 1.0), float(delta), vacuous, uncapped, None, shown)


# Margins, the losses read from them, and the price of a number chosen after seeing the data.
#
# Such a number is rounded to 2^(j/256), and the theorem is applied at each integer j with the share
# 1 / (1.5 (|j| + 1) (|j| + 2)) of δ. The shares sum to one.


Floats = NDArray[np.float64]
Terms = dict[str, Any]

_STEPS = 256
_LOG_STEP = math.log(2) / _STEPS
_ZERO = -64 * _STEPS  # An upper bound of zero becomes 2⁻⁶⁴.
_PRICE_SLACK = 1e-7  # Of a step: far more than the rounding in a sum of logarithms.
_SLACK = 1e-11  # More than the rounding of a logarithm, and less than the slack of the price grid.
_RADIUS_LEVELS = (0.25, 0.5, 0.75, 0.9, 0.95, 0.99, 0.999, 0.9999, 1.0)


def round_up(x: float) -> float:
    """The least 2^(j/256) that is at least x. Zero becomes 2⁻⁶⁴.

    Examples:
        >>> round(round_up(0.013), 6)
        0.013033
    """
    return _point(_index_up(x))


def round_down(x: float) -> float:
    """The greatest 2^(j/256) that is at most x.

    Examples:
        >>> round(round_down(0.013), 6)
        0.012997
    """
    j = _index_up(x := check_positive("A priced number", x))
    return _point(j if _point(j) == x else j - 1)


def price(x: float) -> float:
    """The nats to add to ln(1/δ) for choosing `round_up(x)`: ln(1.5 (|j| + 1) (|j| + 2)).

    For a number that was rounded down, pass the rounded number.

    Examples:
        >>> round(price(1.0), 4)
        1.0986
    """
    return float(log_price(_index_up(x) * _LOG_STEP))


def log_round_up(log_x: ArrayLike) -> NDArray[np.float64]:
    """`round_up` from logarithms to logarithms, where x itself may not fit a float."""
    j = np.ceil(np.asarray(log_x, dtype=np.float64) / _LOG_STEP + _PRICE_SLACK)
    return np.where(j == -np.inf, _ZERO, j) * _LOG_STEP


def log_round_down(log_x: ArrayLike) -> NDArray[np.float64]:
    """`round_down` from logarithms to logarithms."""
    return np.floor(np.asarray(log_x, dtype=np.float64) / _LOG_STEP - _PRICE_SLACK) * _LOG_STEP


def log_price(log_x: ArrayLike) -> NDArray[np.float64]:
    """The price of grid points that are given by their logarithms."""
    j = np.abs(np.rint(np.asarray(log_x, dtype=np.float64) / _LOG_STEP))
    return np.asarray(np.log(1.5 * (j + 1) * (j + 2)))


def _point(j: int) -> float:
    return float(2.0 ** (j / _STEPS))


def _index_up(x: float) -> int:
    if x == 0:
        return _ZERO
    x = check_positive("A priced number", x)
    if x > 2.0**1023:
        raise InputError(f"A priced number must be at most 2^1023, not {x!r}.")
    j = round(math.log2(x) * _STEPS)
    return j if _point(j) >= x else j + 1


def margin_loss(margins: ArrayLike, gamma: float = 0.0) -> float:
    """The share of margins that are at most γ. At γ = 0 it is the error, ties included.

    A margin is the true class's logit less the largest other (the survey's Definition 3.1).

    Examples:
        >>> margin_loss([-1.0, 0.0, 0.5, 2.0], 0.5)
        0.75
    """
    return float(np.mean(check_margins(margins) <= check_nonnegative("gamma", gamma)))


def ramp_loss(margins: ArrayLike, gamma: float) -> float:
    """The mean of clip(1 − m/γ, 0, 1), which lies between the error and the margin loss.

    Examples:
        >>> ramp_loss([-1.0, 0.0, 0.5, 2.0], 1.0)
        0.625
    """
    gamma = check_positive("gamma", gamma)
    return float(np.mean(1 - np.clip(check_margins(margins), 0, gamma) / gamma))


def check_margins(margins: ArrayLike) -> Floats:
    """Return the margins as a float64 vector, if there are any and none is NaN."""
    values = np.asarray(margins, dtype=np.float64)
    if values.ndim != 1 or not len(values) or np.isnan(values).any():
        raise InputError("Margins must be one number for each of one or more examples, none NaN.")
    return np.minimum(values, np.finfo(np.float64).max)


def log_of(values: ArrayLike) -> Floats:
    """The natural logarithm, and −∞ for all that is not positive."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.maximum(values, 0.0)))


class Losses:
    """A sample's margin losses at many γ and B at once, from one sort. Each is rounded up."""

    def __init__(self, log_margins: Floats, log_input_norms: Floats) -> None:
        self._n = len(log_margins)
        order = np.argsort(log_margins)[np.count_nonzero(log_margins == -np.inf) :]
        self._log_margins, self._log_input_norms = log_margins[order], log_input_norms[order]

    def __bool__(self) -> bool:
        """Whether any margin is positive."""
        return len(self._log_margins) > 0

    def log_gammas(self) -> Floats:
        """Values of γ worth trying, in order: quantiles of the margins, and a geometric grid."""
        levels = np.concatenate([np.linspace(0, 1, 129), np.geomspace(1e-5, 0.5, 64)])
        quantiles = self._log_margins[(levels * (len(self._log_margins) - 1)).astype(int)]
        top = self._log_margins[-1]
        grid = np.linspace(max(self._log_margins[0], top - 6), top, 192)
        return np.unique(log_round_down(np.concatenate([quantiles, grid])))

    def log_radii(self) -> Floats:
        """Values of B worth trying, on the price grid."""
        quantiles = np.quantile(self._log_input_norms, _RADIUS_LEVELS, method="higher")
        return np.unique(log_round_up(quantiles))

    def step(self, log_gamma: ArrayLike, log_radius: ArrayLike) -> Floats:
        """The share of examples with margin at most γ or norm above B. The arguments broadcast."""
        gammas, radii = np.broadcast_arrays(log_gamma, log_radius)
        first = np.searchsorted(self._log_margins, gammas + _SLACK, side="right")
        passed = np.zeros(gammas.shape)
        for radius in np.unique(radii):
            inside = np.append(0, np.cumsum(self._log_input_norms + _SLACK <= radius))
            passed = np.where(radii == radius, inside[-1] - inside[first], passed)
        return (self._n - passed) / self._n

    def ramp(self, log_gamma: Floats) -> Floats:
        """The mean of clip(1 − m/γ, 0, 1)."""
        top = self._log_margins[-1] if self else 0.0
        sums = np.append(-np.inf, self._log_margins)
        sums -= top
        sums[sums <= -700] = -np.inf
        np.cumsum(np.exp(sums, out=sums), out=sums)
        below = np.searchsorted(self._log_margins, log_gamma)
        credit = np.exp(log_of(sums[below]) + top - log_gamma) + len(self._log_margins) - below
        return np.asarray(1 - credit / self._n * (1 - _SLACK - 2.0**-52 * self._n))


LN10 = math.log(10)
LOG_TINY = -64 * math.log(2)  # This stands for an upper bound of zero.
CURVE_POINTS = 31
FIXED_STEPS = Note(
    "fixed-steps",
    "Activations, pooling and feature selection were not fitted to the sample.",
)
REFERENCE = Note(
    "independent-reference",
    "The reference weights (zero, or the initialisation) were chosen without the sample.",
)


def check_profile(profile: Profile, *, finite: bool = True) -> None:
    """Refuse a profile that no theorem can take. A bound that uses norms needs `finite` ones."""
    margins, input_norms = check_margins(profile.margins), np.asarray(profile.input_norms)
    if input_norms.shape != margins.shape or not (input_norms >= 0).all():
        raise InputError("A profile needs one input norm, at least 0, for each margin.")
    if (layers := len(profile.graph.layers)) != len(profile.norms):
        raise InputError(f"The graph has {layers} layers, but {len(profile.norms)} have norms.")
    if not layers:
        raise NotApplicable("the network has no layer with weights")
    if not (profile.head_difference or 0) >= 0:
        raise InputError("The difference of the last layer's rows has a negative or NaN norm.")
    norms = iter(profile.norms)
    for step in profile.graph.steps:
        numbers = astuple(next(norms)) if step.layer else (step.lipschitz, step.offset)
        if not all(number >= 0 for number in numbers):
            raise InputError(f"{step.name} has a norm or constant that is negative or NaN.")
        if finite and math.inf in numbers:
            raise NotApplicable(f"{step.name} has no finite Lipschitz constant or norm")
    if finite and (np.isinf(input_norms).any() or profile.head_difference == math.inf):
        raise NotApplicable("the norm of an example or of the last layer is too large for a float")


def guessing(classes: int) -> float:
    """The error of guessing. A bound that is not below it is vacuous."""
    return 1 - 1 / check_count("The number of classes", classes, 2)


def make_bound(
    value: float, delta: float, classes: int, terms: Terms, *assumptions: Note, **fields: Any
) -> Bound:
    """A theorem's value, rounded up and capped. `fields` sets any other fields of the `Bound`."""
    capped = float(value) * (1 + 1e-10) if value < 1 - 1e-9 else 1.0
    uncapped, shown = log10_up(log_of(value)), {name: _finite(x) for name, x in terms.items()}
    bound = Bound(capped, float(delta), capped >= guessing(classes), uncapped, None, shown)
    return replace(bound, assumptions=assumptions, **fields)


def factor_fields(log_factors: Mapping[str, float], log_shares: ArrayLike) -> dict[str, Any]:
    """The fields of a `Bound` that explain its complexity term, from natural logarithms."""
    return {
        "log10_factors": {name: float(log / LN10) for name, log in log_factors.items()},
        "layer_shares": tuple(np.exp(log_shares - np.logaddexp.reduce(log_shares)).tolist()),
    }


def sample_size_fields(
    risk: Callable[[float], float], n: int, classes: int, most: float = 1e15
) -> dict[str, Any]:
    """The fields of a `Bound` that follow from its `risk` at any sample size up to `most`."""
    target = guessing(classes)
    low, high = 0.0, math.log(most) if risk(most) < target else math.inf
    while low + 1e-9 < high < math.inf:  # Bisect for ln of the least n that beats guessing.
        middle = (low + high) / 2
        low, high = (low, middle) if risk(math.exp(middle)) < target else (middle, high)
    sizes = np.minimum(log_sample_sizes(n, high), math.log(most))
    by_samples = curve(sizes, log_of([risk(math.exp(size)) for size in sizes]))
    return {"log10_samples_needed": log10_up(high), "by_samples": by_samples}


def curve(log_x: Floats, log_y: Floats) -> Curve:
    """A `Curve` from natural logarithms."""
    return Curve(tuple((log_x / LN10).tolist()), tuple((log_y / LN10).tolist()))


def log_sample_sizes(n: int, log_needed: float) -> Floats:
    """Sample sizes to draw a bound at: around n, and on to where it beats guessing."""
    last = max(math.log(n) + 2 * LN10, log_needed + LN10 if log_needed < math.inf else 0.0)
    return np.linspace(math.log(max(2, n / 100)), last, CURVE_POINTS)


def log10_up(log_x: Any) -> float | None:
    """A natural logarithm as one to base 10, rounded up. `None` if it is infinite."""
    return _finite(log_x / LN10 + 1e-10)


def exp(log_x: ArrayLike) -> Any:
    """e^x, and ∞ where a float cannot hold it."""
    with np.errstate(over="ignore"):
        return np.exp(log_x)


def _finite(number: float | None) -> float | None:
    return float(number) if number is not None and math.isfinite(number) else None
