"""Applying each theorem to a model and its data, and taking the least bound with δ shared."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any

from genbound._analyze.disagreement import Disagreement, count_disagreement
from genbound._analyze.head import head_theorem
from genbound._analyze.result import Report
from genbound._analyze.sharpness import sharpness_theorem
from genbound._analyze.subject import Applied, Subject, Withdrawn
from genbound._base.errors import argument
from genbound.theory._guarantee import Ledger, Spent
from genbound.theory._profile import Bound, NotApplicable, Profile
from genbound.theory._sharpness import SHARPNESS
from genbound.theory._verdict import BOUNDS

Theorems = Mapping[str, Callable[[Profile, float], Bound]]

HEAD, DISAGREEMENT, HOLDOUT = "head", "disagreement", "holdout"
_DISAGREEMENT_SHARE = Fraction(9, 10)
# Every stored report accounts for these. It may lack a theorem that was added after it was made.
_IN_EVERY_RELEASE = (
    *("vc", "pac-bayes-spectral", "pac-bayes-margin", "covering", "frobenius"),
    *(SHARPNESS, HEAD, DISAGREEMENT),
)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What was asked for, beside the model and its data."""

    delta: float = 0.05
    gamma: float | None = None
    tries: int = 1
    seed: int = 0
    surrogate: Any = None
    theorems: Theorems = field(default_factory=dict)
    """The user's own."""
    draws_shared_by: int = 1
    """Among how many calls the δ of a Monte Carlo count is divided, for a `Tracker`."""
    stored: Report | None = None
    """The report that `verify` is recomputing."""


@dataclass
class Proved:
    """The theorems that apply, with their bounds, and why each of the others does not."""

    applied: dict[str, Applied] = field(default_factory=dict)
    bounds: dict[str, Bound] = field(default_factory=dict)
    """Each on its own, with no share of δ set aside for the other theorems."""
    reasons: dict[str, str] = field(default_factory=dict)
    withdrawn: list[str] = field(default_factory=list)
    """Those that were given up only after a look at the data. They keep their shares of δ."""
    disagreement: Disagreement | None = None


def built_in_names() -> tuple[str, ...]:
    """The theorems that need no held-out labels."""
    return (*BOUNDS, SHARPNESS, HEAD, DISAGREEMENT)


def kept_delta(request: Request, settings: int = 1) -> float:
    """The δ of the one model that was kept, among all tries and the `settings` of a search."""
    return Ledger(request.delta).spend("each model", parts=request.tries * settings)


def apply_theorems(subject: Subject, request: Request) -> Proved:
    """Apply every theorem or, for `verify`, every one that the stored report knew of."""
    stored, proved = request.stored, Proved()
    known = stored and {*_IN_EVERY_RELEASE, *stored.bounds, *stored.not_applicable}
    # The surrogate comes first, since it may be refused, and the others can take long.
    for name in sorted(built_in_names(), key=lambda name: name != DISAGREEMENT):
        if known and name not in known:
            continue
        # A search cannot bias the count of disagreements, so that bound does not pay for one.
        delta = kept_delta(request, 1 if name == DISAGREEMENT else subject.settings)
        try:
            applied = _apply(name, subject, request, delta, proved)
            proved.bounds[name], proved.applied[name] = applied.at(delta), applied
        except NotApplicable as error:
            proved.reasons[name] = str(error)
            if isinstance(error, Withdrawn) or (subject.withdrawn and name != DISAGREEMENT):
                proved.withdrawn.append(name)
    return proved


def _apply(name: str, subject: Subject, request: Request, delta: float, proved: Proved) -> Applied:
    stored, seed = request.stored, request.seed
    choice = stored.choices.get(name) if stored else None
    if name == DISAGREEMENT:
        if subject.data.unlabelled is None:
            raise NotApplicable(f"it needs new rows without labels ({argument('unlabelled')})")
        earlier = stored and stored.surrogate
        proved.disagreement = count_disagreement(subject, request.surrogate, seed, earlier)
        return Applied(proved.disagreement.bound)
    if name == HEAD:
        promised = stored is not None and HEAD in stored.bounds and stored.bounds[HEAD].value < 1
        return head_theorem(subject, delta, seed, choice, may_give_up=not promised)
    if name == SHARPNESS:
        return sharpness_theorem(subject, delta, seed, choice, request.draws_shared_by)
    return Applied(partial(BOUNDS[name], subject.profile, gamma=request.gamma))


def share_delta(
    names: Collection[str], delta: float, tries: int, settings: int
) -> tuple[dict[str, float], tuple[Spent, ...]]:
    """Each bound's δ in the verdict, and the ledger's items.

    `disagreement` gets nine tenths, and the others share the rest equally. The rule is fixed, since
    shares that were picked after a look at the bounds would prove nothing.
    """
    ledger, shares, left = Ledger(delta), {}, Fraction(1, tries)
    if DISAGREEMENT in names:
        shares[DISAGREEMENT] = ledger.spend(DISAGREEMENT, left * _DISAGREEMENT_SHARE)
        left -= left * _DISAGREEMENT_SHARE
    others = [name for name in names if name != DISAGREEMENT]
    for name in others:
        shares[name] = ledger.spend(name, left / len(others), parts=settings)
    if tries > 1:
        ledger.spend("the other tries", 1 - Fraction(1, tries))
    return shares, ledger.items


def least_bound(proved: Proved, shares: Mapping[str, float]) -> tuple[str, float]:
    """The name and value of the least bound, with each taken at its share of δ.

    No bound is smaller at its share than on its own, so few are computed again. Among bounds of 1,
    the one that needs the fewest examples is named.
    """

    def promise(name: str) -> tuple[float, float]:
        needed = proved.bounds[name].log10_samples_needed
        return proved.bounds[name].value, math.inf if needed is None else needed

    names = sorted(proved.bounds, key=promise)
    best, least = names[0], 1.0
    for name in names:
        if proved.bounds[name].value < least:
            value = proved.applied[name].at(shares[name]).value
            if value < least:
                best, least = name, value
    return best, least
