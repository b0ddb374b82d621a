"""Applying each theorem to a model and its data, and taking the least bound with δ shared.

A user's own theorems read the same `profile`. They are shown beside the others, and never reach the
verdict.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache, partial
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from genbound._analyze.data import open_before_data, open_data
from genbound._analyze.disagreement import Disagreement, count_disagreement
from genbound._analyze.head import head_theorem
from genbound._analyze.result import Report
from genbound._analyze.sharpness import sharpness_theorem
from genbound._analyze.subject import Applied, Subject, Withdrawn, open_subject
from genbound._base.errors import InputError, argument, summary
from genbound._base.notes import Note
from genbound._base.options import Options, entry_point
from genbound._models.torch.devices import seeded
from genbound._network.affine import Affine
from genbound._results.result import faults
from genbound.theory._guarantee import Ledger, Spent
from genbound.theory._profile import Bound, LayerWeights, NotApplicable, Profile
from genbound.theory._registry import BOUNDS
from genbound.theory._sharpness import SHARPNESS
from genbound.theory._summary import guessing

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
        earlier = stored.surrogate if stored else None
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


@entry_point()
def profile(
    model: Any,
    train: Any,
    *,
    init: Any = None,
    group: Any = None,
    tight: bool = False,
    device: str | torch.device = "cpu",
    **options: Unpack[Options],
) -> Profile:
    """A network's graph, proven norms, weights and training margins, as `analyze` reads them.

    The functions of `genbound.theory` take it, and so do your own `theorems=`. The arguments are
    those of `analyze`.

    Examples:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> model.weight.data = torch.tensor([[3.0, 4.0]])
        >>> found = profile(model, train=([[1.0, 0.0], [0.0, -1.0]], [1, 0]))
        >>> round(found.norms[0].spectral, 3), found.margins.round(3).tolist()
        (5.0, [3.0, 4.0])

    Raises:
        NotApplicable: The model cannot be read as a graph. The message says why.
        InputError: The model, the data or an argument is at fault.
    """
    if train is None:
        raise InputError(f"A profile needs the training data: {argument('train')}.")
    with seeded(0):
        model = open_before_data(model, options)
        data = open_data(options, train, model=model, group=group)
        subject = open_subject(model, data, options, init=init, device=device, tight=tight)
    subject.start.check()
    if subject.rows is None:
        raise NotApplicable(f"{subject.predictor.name} has no profile: {subject.obstacle}.")
    return users_profile(subject)


def users_profile(subject: Subject) -> Profile:
    """The subject's profile with the weights, in arrays of its own that refuse to be written to."""
    found = subject.profile
    assert subject.network is not None
    return replace(
        found,
        margins=_frozen(found.margins),
        input_norms=_frozen(found.input_norms),
        weights=tuple(map(_weights, subject.network.layers, subject.reference)),
    )


def _weights(layer: Affine, reference: Affine | None) -> LayerWeights:
    def pair(name: str) -> tuple[Any, Any]:
        own, start = getattr(layer, name), getattr(reference, name, None)
        if own is None:
            return None, None
        if start is None:
            return _frozen(own.detach().numpy()), np.broadcast_to(0.0, own.shape)
        return _frozen(own.detach().numpy()), _frozen(start.detach().numpy())

    (weight, reference_weight), (bias, reference_bias) = pair("weight"), pair("bias")
    return LayerWeights(layer.kind, weight, bias, reference_weight, reference_bias)


def _frozen(values: NDArray[np.float64]) -> NDArray[np.float64]:
    copy = values.astype(np.float64)
    copy.flags.writeable = False
    return copy


_UNCHECKED = Note("unchecked-theorem", "Your own theorem is true. genbound has not checked it.")


class OwnBounds(NamedTuple):
    """What the user's theorems gave, why each of the others gave nothing, and which failed."""

    bounds: dict[str, Bound]
    reasons: dict[str, str]
    warnings: tuple[Note, ...]


def check_theorems(theorems: Theorems | None) -> Theorems:
    """Refuse, before the long work, what is not a mapping from new names to functions."""
    if theorems is None:
        return {}
    if not isinstance(theorems, Mapping):
        raise InputError(
            f"{argument('theorems')} takes a dict from names to functions of (profile, delta), "
            f"not a {type(theorems).__name__}."
        )
    for name, theorem in theorems.items():
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InputError(f"A theorem's name must be a line of text, not {name!r}.")
        if name.strip().casefold() in (*built_in_names(), HOLDOUT):
            raise InputError(f"{name!r} is a bound of genbound's. Give your theorem another name.")
        if not callable(theorem):
            raise InputError(
                f"The theorem {name!r} must be a function of (profile, delta), not a "
                f"{type(theorem).__name__}."
            )
    return theorems


def own_bounds(theorems: Theorems, subject: Subject, delta: float) -> OwnBounds:
    """Apply each theorem. One that fails is named, and does not stop the others."""
    profile = cache(lambda: users_profile(subject))
    bounds, reasons, warnings = {}, {}, []
    for name, theorem in theorems.items():
        try:
            result = theorem(profile(), delta)
        except NotApplicable as error:
            reasons[name] = summary(error)
            continue
        except Exception as error:
            outcome: Bound | str = f"it raised {type(error).__name__}: {summary(error)}"
        else:
            outcome = _marked(result, profile().graph.classes)
        if isinstance(outcome, Bound):
            bounds[name] = outcome
        else:
            reasons[name] = outcome
            warnings.append(Note("theorem-failed", f"Your theorem {name!r} failed: {outcome}."))
    return OwnBounds(bounds, reasons, tuple(warnings))


def _marked(result: object, classes: int) -> Bound | str:
    """The result as it would be read back from a file, marked as unchecked; or its fault."""
    if not isinstance(result, Bound):
        return f"it returned a {type(result).__name__}, not a genbound.theory.Bound"
    stored = TypeAdapter(Bound)
    try:
        bound = stored.validate_json(stored.dump_json(stored.validate_python(vars(result))))
    except ValidationError as error:
        first = error.errors()[0]
        return f"its Bound cannot be stored, at {'.'.join(map(str, first['loc']))}: {first['msg']}"
    bound = replace(
        bound,
        value=min(bound.value, 1.0),
        vacuous=bound.value >= guessing(classes),
        assumptions=(_UNCHECKED, *bound.assumptions),
        checked=False,
    )
    return next((f"its Bound cannot be stored, at {fault}" for fault in faults(bound)), bound)
