"""Applying each theorem to a model and its data, and taking the least bound with δ shared.

A user's own theorems read the same `profile`. They are shown beside the others, and never reach the
verdict.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from typing import Any, Unpack

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError

from genbound._analyze.disagreement import Disagreement
from genbound._analyze.evaluated import Data, EvaluatedModel
from genbound._analyze.figures import examples_needed
from genbound._analyze.head import Withdrawn, head_theorem
from genbound._analyze.result import Report
from genbound._analyze.sharpness import Sharpness
from genbound._base.errors import InputError, argument, check_delta, check_positive, summary
from genbound._base.notes import Note
from genbound._base.options import Options, entry_point
from genbound._base.version import __version__
from genbound._data.labels import Array
from genbound._models.model import seeded
from genbound._results.result import faults
from genbound.theory._guarantee import UNSEEN, Guarantee, Ledger, Spent
from genbound.theory._holdout import holdout_bound
from genbound.theory._means import mean_bound
from genbound.theory._norm_bounds import BOUNDS
from genbound.theory._profile import (
    Bound,
    LayerWeights,
    NotApplicable,
    Profile,
    guessing,
    make_bound,
)
from genbound.theory._sharpness import SHARPNESS

Theorems = Mapping[str, Callable[[Profile, float], Bound]]
AtDelta = Callable[[float], Bound]

HEAD, DISAGREEMENT, HOLDOUT = "head", "disagreement", "holdout"
_DISAGREEMENT_SHARE = Fraction(9, 10)
_UNCHECKED = Note("unchecked-theorem", "Your own theorem is true. genbound has not checked it.")


def _built_in() -> tuple[str, ...]:
    return (*BOUNDS, SHARPNESS, HEAD, DISAGREEMENT, HOLDOUT)


def check_theorems(theorems: Theorems | None) -> Theorems:
    """Refuse, before the long work, what is not a mapping from new names to functions."""
    if not isinstance(theorems, Mapping | None):
        raise InputError(
            f"{argument('theorems')} takes a dict from names to functions of (profile, delta), "
            f"not a {type(theorems).__name__}."
        )
    for name, theorem in (theorems or {}).items():
        named = isinstance(name, str) and name.strip() and name.isprintable()
        if not (named and callable(theorem)) or name.strip().casefold() in _built_in():
            raise InputError(
                f"Cannot use the theorem {name!r}. It must be a function of (profile, delta), and "
                "its name a line of text. If genbound has a bound of that name, pick another name."
            )
    return theorems or {}


@dataclass
class Request:
    """What was asked for, beside the model and its data."""

    delta: float = 0.05
    gamma: float | None = None
    theorems: Theorems | None = None
    """The user's own."""
    seed: int = 0
    tries: int = 1
    surrogate: Any = None
    stored: Report | None = None
    """The report that `verify` is recomputing."""
    draws_shared_by: int = 1
    """Among how many calls the δ of a Monte Carlo count is divided, for a `Tracker`."""

    def __post_init__(self) -> None:
        if self.gamma is not None:
            check_positive("gamma", self.gamma)
        check_theorems(self.theorems)
        self.delta = check_delta(self.delta)

    def kept_delta(self, settings: int = 1) -> float:
        """The δ of the one model that was kept, among all tries and the `settings` of a search."""
        return Ledger(self.delta).spend("each model", parts=self.tries * settings)


class Bounds:
    """The bound of each theorem that applies, and the reason why each of the others does not.

    Each bound in `found` holds on its own, with no share of δ set aside for the other theorems.
    `sharing` names those that share the verdict's δ. It includes the theorems that were given up
    only after a look at the data.
    """

    def __init__(self, evaluated: EvaluatedModel, request: Request) -> None:
        self.evaluated, self.request = evaluated, request
        self._settings = evaluated.model.candidates
        self.found: dict[str, Bound] = {}
        self.reasons: dict[str, str] = {}
        self.sharing: set[str] = set()
        self.choices: dict[str, tuple[float, ...]] = {}
        self.disagreement: Disagreement | None = None
        self._at: dict[str, AtDelta] = {}
        # The surrogate comes first, since it may be refused, and the others can take long.
        for name in (DISAGREEMENT, *BOUNDS, SHARPNESS, HEAD):
            # A search cannot bias the count of disagreements, so that bound does not pay for one.
            delta = request.kept_delta(1 if name == DISAGREEMENT else self._settings)
            try:
                self._at[name] = self._apply(name, delta)
                self.found[name] = self._at[name](delta)
                self.sharing.add(name)
            except NotApplicable as error:
                self.reasons[name] = str(error)
                if isinstance(error, Withdrawn) or (evaluated.withdrawn and name != DISAGREEMENT):
                    self.sharing.add(name)

    def _apply(self, name: str, delta: float) -> AtDelta:
        evaluated, request, stored = self.evaluated, self.request, self.request.stored
        choice, seed = stored.choices.get(name) if stored else None, request.seed
        if name == DISAGREEMENT:
            if "unlabelled" not in evaluated.data.samples:
                raise NotApplicable(f"it needs new rows without labels ({argument('unlabelled')})")
            earlier = stored.surrogate.name if stored and stored.surrogate else ""
            self.disagreement = Disagreement(evaluated, request.surrogate, seed, earlier)
            return self.disagreement.bound
        if name == HEAD:
            promised = stored and HEAD in stored.bounds and stored.bounds[HEAD].value < 1
            at, self.choices[name] = head_theorem(evaluated, delta, seed, choice, not promised)
            return at
        if name == SHARPNESS:
            counted = Sharpness(evaluated, delta, seed, choice, request.draws_shared_by)
            self.choices[name] = counted.choice
            return counted.bound
        return partial(BOUNDS[name], evaluated.profile, gamma=request.gamma)

    def keep_to_stored(self) -> list[Note]:
        """Leave out the theorems that gave an earlier release no bound, and so had no share."""
        if (stored := self.request.stored) is None:
            return []
        shared = {*stored.bounds, *(item.purpose for item in stored.deltas)}
        self.sharing |= self.reasons.keys() & shared
        new = sorted(self.sharing - shared)
        if not new or stored.genbound_version == __version__:
            return []
        for name in new:
            self.found.pop(name, None)
            self.reasons[name] = f"genbound {stored.genbound_version} did not apply it"
        self.sharing &= shared
        message = (
            f"The release that made the record did not apply {', '.join(new)} to this model, so no "
            "share of δ was owed there."
        )
        return [] if stored.holdout else [Note("stored-shares", message)]

    def verdict(self, losses: Array, classes: int) -> tuple[Guarantee | None, tuple[Spent, ...]]:
        """The bound from held-out `losses`, which is added, or else the least of the others."""
        request = self.request
        if self.evaluated.held:
            shares, deltas = share_delta([HOLDOUT], request.delta, request.tries, 1)
            self.found[HOLDOUT] = _holdout_bound(losses, shares[HOLDOUT], classes)
            name, value = HOLDOUT, self.found[HOLDOUT].value
        else:
            self.reasons[HOLDOUT] = f"it needs labelled test data ({argument('holdout')})"
            if not self.found:
                return None, ()
            names = [name for name in _built_in() if name in self.sharing]
            shares, deltas = share_delta(names, request.delta, request.tries, self._settings)
            name, value = least_bound(self.found, self._at, shares)
        # Release 0.1.0 listed the shares of a search's other settings in another way.
        if request.stored and _within(request.stored.deltas, deltas, request.delta):
            deltas = request.stored.deltas
        verdict = Guarantee(
            metric="error",
            bound=name,
            value=value,
            estimate=float(losses.mean()),
            n=len(losses),
            delta=request.delta,
        )
        return verdict, deltas

    def add_users_theorems(self) -> list[Note]:
        """Apply each. One that fails gives a warning, and does not stop the others."""
        profile, warnings = cache(lambda: _users_profile(self.evaluated)), []
        delta = self.request.kept_delta(self._settings)
        for name, theorem in (self.request.theorems or {}).items():
            try:
                self.found[name] = _unchecked(theorem(profile(), delta), profile().graph.classes)
            except NotApplicable as error:
                self.reasons[name] = summary(error)
            except Exception as error:
                self.reasons[name] = fault = f"{type(error).__name__}: {summary(error)}"
                warnings.append(Note("theorem-failed", f"Your theorem {name!r} failed: {fault}."))
        return warnings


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


def least_bound(
    bounds: Mapping[str, Bound], at: Mapping[str, AtDelta], shares: Mapping[str, float]
) -> tuple[str, float]:
    """The name and value of the least bound, with each taken at its share of δ.

    No bound is smaller at its share than on its own, so few are computed again. Among bounds of 1,
    the one that needs the fewest examples is named.
    """
    names = sorted(bounds, key=lambda name: (bounds[name].value, examples_needed(bounds[name])))
    best, least = names[0], 1.0
    for name in names:
        if bounds[name].value < least and (value := at[name](shares[name]).value) < least:
            best, least = name, value
    return best, least


def _within(stated: tuple[Spent, ...], own: tuple[Spent, ...], delta: float) -> bool:
    """Whether a stored split names the same bounds, and gives none more than the rule does."""
    theirs = {x.purpose: x.delta for x in stated if x.purpose in _built_in()}
    ours = {x.purpose: x.delta for x in own if x.purpose in _built_in()}
    rounding = 1 + 1e-12
    return (
        theirs.keys() == ours.keys()
        and all(0 < theirs[name] <= ours[name] * rounding for name in ours)
        and math.fsum(abs(item.delta) for item in stated) <= delta * rounding
    )


def _holdout_bound(losses: Array, delta: float, classes: int) -> Bound:
    """From whether each row is wrong, or from each group's share of wrong rows."""
    if losses.dtype == bool:
        return holdout_bound(int(losses.sum()), len(losses), delta, classes=classes)
    terms = {"groups": len(losses), "empirical_loss": losses.mean()}
    return make_bound(mean_bound(losses, delta, "upper"), delta, classes, terms, UNSEEN)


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
        data = Data(options, train, model=model, group=group)
        evaluated = EvaluatedModel(data.model, data, options, init=init, device=device, tight=tight)
    evaluated.check_init()
    if evaluated.rows is None:
        raise NotApplicable(f"{evaluated.model.name} has no profile: {evaluated.obstacle}.")
    return _users_profile(evaluated)


def _users_profile(evaluated: EvaluatedModel) -> Profile:
    """The profile with the weights, in arrays of its own that refuse to be written to."""
    found, weights = evaluated.profile, []
    assert evaluated.network is not None
    for layer, start in zip(evaluated.network.layers, evaluated.reference, strict=True):
        weight, bias = _read_only(layer.weight, layer.weight), _read_only(layer.bias, layer.bias)
        starts = _read_only(start and start.weight, weight), _read_only(start and start.bias, bias)
        weights.append(LayerWeights(layer.kind, weight, bias, *starts))
    margins, norms = (_read_only(x, x) for x in (found.margins, found.input_norms))
    return replace(found, margins=margins, input_norms=norms, weights=tuple(weights))


def _read_only(values: Any, like: Any) -> Any:
    """A copy of the values, or zeros in place of `None`. It is `None` only if `like` is."""
    if like is None:
        return None
    copy = 0.0 if values is None else torch.asarray(values, copy=True, requires_grad=False).numpy()
    return np.broadcast_to(copy, like.shape)


def _unchecked(result: object, classes: int) -> Bound:
    """A user's result as it would be read back from a file, and marked as unchecked."""
    if not isinstance(result, Bound):
        raise TypeError(f"it returned a {type(result).__name__}, not a genbound.theory.Bound")
    stored = TypeAdapter(Bound)
    try:
        bound = stored.validate_json(stored.dump_json(stored.validate_python(vars(result))))
    except ValidationError as error:
        place, message = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
        raise ValueError(f"its Bound cannot be stored, at {place}: {message}") from None
    bound = replace(
        bound,
        value=min(bound.value, 1.0),
        vacuous=bound.value >= guessing(classes),
        assumptions=(_UNCHECKED, *bound.assumptions),
        checked=False,
    )
    if fault := next(faults(bound), None):
        raise ValueError(f"its Bound cannot be stored, at {fault}")
    return bound
