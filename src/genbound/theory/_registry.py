"""The theorems that read only a profile. `analyze` applies every one that is listed here.

Each has a page of the same name in docs/theory/.
"""

from typing import Protocol

from genbound.theory._pac_bayes_margin import pac_bayes_margin_bound
from genbound.theory._pac_bayes_spectral import pac_bayes_spectral_bound
from genbound.theory._profile import Bound, Profile
from genbound.theory._rademacher import covering_bound, frobenius_bound
from genbound.theory._vc import vc_bound


class Theorem(Protocol):
    """A bound. It raises `NotApplicable` where it does not cover the network."""

    def __call__(self, profile: Profile, delta: float, *, gamma: float | None = None) -> Bound: ...


BOUNDS: dict[str, Theorem] = {
    "vc": vc_bound,
    "pac-bayes-spectral": pac_bayes_spectral_bound,
    "pac-bayes-margin": pac_bayes_margin_bound,
    "covering": covering_bound,
    "frobenius": frobenius_bound,
}
