"""What the bounds do alike: check their arguments, and fill in a `Bound`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import astuple

import numpy as np
from numpy.typing import ArrayLike

from genbound._base.errors import InputError, check_delta, check_positive
from genbound._base.notes import Note
from genbound.theory._margins import Floats, check_margins
from genbound.theory._profile import Bound, Curve, NotApplicable, Profile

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


def check_profile(
    profile: Profile, delta: float, gamma: float | None
) -> tuple[float, float | None]:
    """Refuse arguments that no theorem can take, and return δ and γ as floats."""
    delta, gamma = check_delta(delta), None if gamma is None else check_positive("gamma", gamma)
    margins, input_norms = check_margins(profile.margins), np.asarray(profile.input_norms)
    if input_norms.shape != margins.shape or not (input_norms >= 0).all():
        raise InputError("A profile needs one input norm, at least 0, for each margin.")
    layers = [step for step in profile.graph.steps if step.layer is not None]
    if len(layers) != len(profile.norms):
        raise InputError(
            f"The graph has {len(layers)} layers, but {len(profile.norms)} have norms."
        )
    if not layers:
        raise NotApplicable("the network has no layer with weights")
    for name, numbers in _constants(profile):
        if not all(number >= 0 for number in numbers):
            raise InputError(f"{name} has a norm or constant that is negative or NaN.")
    return delta, gamma


def check_finite(profile: Profile) -> None:
    """A norm bound needs finite norms."""
    for name, numbers in _constants(profile):
        if math.inf in numbers:
            raise NotApplicable(f"{name} has no finite Lipschitz constant or norm")
    if np.isinf(profile.input_norms).any():
        raise NotApplicable("an example's norm is too large for a float")


def guessing(classes: int) -> float:
    """The error of guessing. A bound that is not below it is vacuous."""
    return 1 - 1 / classes


def make_bound(
    value: float,
    delta: float,
    classes: int,
    *,
    log_uncapped: float | None,
    log_needed: float,
    terms: Mapping[str, float | None],
    assumptions: tuple[Note, ...],
    log_factors: Mapping[str, float] | None = None,
    log_shares: ArrayLike = (),
    by_gamma: Curve | None = None,
    by_samples: Curve | None = None,
) -> Bound:
    """A `Bound` from natural logarithms, with the value rounded up and capped."""
    value = float(value) * (1 + 1e-10) if value < 1 - 1e-9 else 1.0
    shares = np.asarray(log_shares, dtype=np.float64)
    return Bound(
        value=value,
        delta=float(delta),
        vacuous=value >= guessing(classes),
        log10_uncapped=None if log_uncapped is None else _finite(log_uncapped / LN10 + 1e-10),
        log10_samples_needed=_finite(max(log_needed, 0.0) / LN10),
        terms={name: _finite(term) for name, term in terms.items()},
        assumptions=assumptions,
        log10_factors={name: float(log / LN10) for name, log in (log_factors or {}).items()},
        layer_shares=tuple(np.exp(shares - np.logaddexp.reduce(shares)).tolist()),
        by_gamma=by_gamma,
        by_samples=by_samples,
    )


def curve(log_x: Floats, log_y: ArrayLike) -> Curve:
    """A `Curve` from natural logarithms."""
    return Curve(tuple((log_x / LN10).tolist()), tuple((np.asarray(log_y) / LN10).tolist()))


def log_sample_sizes(n: int, log_needed: float) -> Floats:
    """Sample sizes to draw a bound at: around n, and on to where it beats guessing."""
    last = max(math.log(n) + 2 * LN10, log_needed + LN10 if log_needed < math.inf else 0.0)
    return np.linspace(math.log(max(2, n / 100)), last, CURVE_POINTS)


def least_log_n(suffices: Callable[[float], bool], most: float) -> float:
    """ln of the least n, up to e^most, that suffices; ∞ if none does."""
    low, high = 0.0, most
    if not suffices(high):
        return math.inf
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def exp(log_x: float) -> float:
    """e^x, and ∞ where a float cannot hold it."""
    return math.exp(log_x) if log_x < 709 else math.inf


def _finite(number: float | None) -> float | None:
    return float(number) if number is not None and math.isfinite(number) else None


def _constants(profile: Profile) -> list[tuple[str, tuple[float, ...]]]:
    norms = iter(profile.norms)
    return [("The last layer", (profile.head_difference or 0.0,))] + [
        (step.name, astuple(next(norms)) if step.layer else (step.lipschitz, step.offset))
        for step in profile.graph.steps
    ]
