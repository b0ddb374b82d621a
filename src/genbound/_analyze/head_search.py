"""The search for the prior, the noise and the margin that make the `head` bound least.

A prior is centred on one of a list of logistic regressions on the prior's own rows. The user's head
says only which of them is worth computing. The search is approximate. The terms are then computed
afresh from what it chose, and each list that it chose from is paid for in full.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import minimize, minimize_scalar
from scipy.special import ndtr, softmax

from genbound._base.errors import InputError
from genbound._data.rows import is_sparse
from genbound.theory._head import HeadTerms, head_risk, noisy_margin_losses
from genbound.theory._margins import Floats

Matrix = Any
"""A row for each example: an array of floats, or a `csr_array`."""

WIDEST_ROTATED = 2048
_CHUNK_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class Head:
    """The scores W φ + b, with a row of W for each class."""

    weight: Floats
    bias: Floats | None

    @classmethod
    def of(cls, weight: Any, bias: Any) -> "Head":
        """A layer as it is stored. One output w becomes the two rows −w/2 and w/2."""
        weight = np.atleast_2d(np.asarray(weight, np.float64))
        bias = None if bias is None else np.broadcast_to(np.asarray(bias, np.float64), len(weight))
        if len(weight) > 1:
            return cls(weight, bias)
        halves = np.array([-0.5, 0.5])
        return cls(halves[:, None] * weight, None if bias is None else halves * bias)

    def scores(self, features: Matrix) -> Floats:
        """In float64."""
        scores = np.concatenate([rows @ self.weight.T for rows in chunks(features)])
        return scores if self.bias is None else scores + self.bias


@dataclass(frozen=True, eq=False)
class Basis:
    """Coordinates ((φ − centre) / scale) · rotation, and then a constant if there is a bias."""

    centre: Floats | None = None
    scale: Floats | None = None
    rotation: Floats | None = None
    constant: float | None = None

    def rows(self, features: Matrix, dtype: Any = np.float64) -> Matrix:
        """Features in these coordinates. Only the rotation is done in less than float64."""
        parts = [self._rows(rows, dtype) for rows in chunks(features)]
        return sparse.vstack(parts, "csr") if is_sparse(features) else np.concatenate(parts)

    def _rows(self, rows: Matrix, dtype: Any) -> Matrix:
        rows = rows if self.centre is None else rows - self.centre
        rows = (rows if self.scale is None else rows * (1 / self.scale)).astype(dtype)
        rows = rows if self.rotation is None else rows @ self.rotation.astype(dtype)
        if self.constant is None:
            return rows
        column = np.full((rows.shape[0], 1), self.constant, dtype)
        if is_sparse(rows):
            return sparse.hstack([rows, sparse.csr_array(column)], "csr")
        return np.hstack([rows, column])

    def weights(self, head: Head) -> Floats:
        """The matrix that gives the head's scores on `rows`, less their mean over the classes."""
        weight = head.weight if self.scale is None else head.weight * self.scale
        weight = weight if self.rotation is None else weight @ self.rotation
        if self.constant is not None:
            bias = np.zeros(len(weight)) if head.bias is None else head.bias
            bias = bias if self.centre is None else bias + head.weight @ self.centre
            weight = np.column_stack([weight, bias / self.constant])
        return np.asarray(weight - weight.mean(0))


def learn_basis(features: Matrix, *, biased: bool, standardised: bool, rotated: bool) -> Basis:
    """The principal axes of these rows, or their own if not `rotated`, sparse or very wide.

    Their mean square norm is 1 in it, and the constant has that size too.
    """
    n, width = features.shape
    dense = not is_sparse(features)
    centre = features.mean(0, dtype=np.float64) if biased and dense else None
    squares = column_squares(features, centre) / n
    scale = np.sqrt(np.where(squares > 0, squares, 1)) if standardised else np.ones(width)
    scale *= math.sqrt((squares / scale**2).sum()) or 1
    basis = Basis(centre, scale)
    if rotated and dense and width <= WIDEST_ROTATED:
        moment = np.zeros((width, width))
        for rows in chunks(features):
            scaled = basis.rows(rows, np.float32)
            moment += scaled.T @ scaled
        basis = replace(basis, rotation=np.linalg.eigh(moment)[1])
    return replace(basis, constant=1.0 if biased else None)


def column_squares(features: Matrix, centre: Floats | None = None) -> Floats:
    """Each column's sum of squares, about zero or a centre."""
    total = np.zeros(features.shape[1])
    for rows in chunks(features):
        total += (Basis(centre).rows(rows) ** 2).sum(0)
    return total


def row_squares(features: Matrix) -> Floats:
    """Each row's sum of squares."""
    return np.concatenate([(rows.astype(np.float64) ** 2).sum(1) for rows in chunks(features)])


def chunks(features: Matrix, beside: Matrix | None = None) -> list[Matrix]:
    """The rows in pieces that stay small in float64, or the same pieces of a matrix `beside`."""
    n, width = features.shape
    step = n if is_sparse(features) else max(1, _CHUNK_VALUES // width)
    rows = features if beside is None else beside
    return [rows] if step >= n else [rows[start : start + step] for start in range(0, n, step)]


_PER_DECADE, _DECADES = 4, 9
PRICE = math.log(2 * (_PER_DECADE * _DECADES + 1))
"""Of choosing plain or standardised features, and a strength of the penalty."""

_ROUGH_STEPS, _FINE_STEPS, _FINE_ROUNDS = 8, 25, 3
_BALANCED = 0.9


@dataclass(frozen=True, eq=False)
class Prior:
    """Coordinates, the second moment of each, and a head in them."""

    basis: Basis
    moments: Floats
    weights: Floats
    listed: tuple[int, int]
    """Whether its features are standardised, and the place of its penalty."""


def learn_prior(
    features: Matrix,
    labels: NDArray[np.int64],
    start: Head | None,
    target: Head,
    pull: Floats,
    listed: tuple[int, int] | None = None,
) -> Prior:
    """The prior that is `listed`, or else the one that seems closest to `target`.

    `start` is an initialisation, which the penalty then draws towards. `pull` is minus the gradient
    of the target's mean log loss. If the target was fitted under an L2 penalty, it is parallel to
    the weights, and the ratio of the two is the penalty's strength.
    """
    biased = target.bias is not None
    moved = target.weight if start is None else target.weight - start.weight
    moved = moved - moved.mean(0)
    spread = learn_basis(features, biased=biased, standardised=True, rotated=False).scale
    assert spread is not None
    standardised = _cosine(pull / spread, moved * spread) > max(_cosine(pull, moved), _BALANCED)
    standardised = standardised if listed is None else bool(listed[0])
    basis = learn_basis(features, biased=biased, standardised=standardised, rotated=True)
    assert basis.scale is not None
    rows, goal = basis.rows(features, np.float32), basis.weights(target)
    anchor = np.zeros_like(goal) if start is None else basis.weights(start)
    regression = _Regression(rows, labels, anchor, biased)
    moments = column_squares(rows) / len(labels)

    pull, moved = pull / basis.scale, moved * basis.scale
    if listed is not None:
        place = listed[1]
    elif _cosine(pull, moved) > _BALANCED:
        decades = -math.log10((pull * moved).sum() / (moved * moved).sum())
        place = int(np.clip(round(decades * _PER_DECADE), 0, _PER_DECADE * _DECADES))
    else:
        place = _nearest_place(regression, goal, moments**0.25)
    return Prior(basis, moments, regression.fine(place), (int(standardised), place))


class _Regression:
    """Softmax regression with an L2 penalty of 10^(−place/4) on the distance from `anchor`."""

    def __init__(self, rows: Matrix, labels: NDArray[np.int64], anchor: Floats, biased: bool):
        self.rows, self.labels, self.anchor = rows, labels, anchor
        self.penalised = np.ones(anchor.shape[1])
        self.penalised[-1] = not biased
        self.path = [self._descend(anchor, 0, _ROUGH_STEPS)]

    def rough(self, decade: int) -> Floats:
        """A few steps at each power of ten down to this one, each from where the last ended."""
        while len(self.path) <= decade:
            place = len(self.path) * _PER_DECADE
            self.path.append(self._descend(self.path[-1], place, _ROUGH_STEPS))
        return self.path[decade]

    def fine(self, place: int) -> Floats:
        """Nearly the minimum, with rows that sum to zero."""
        weights = self.rough(place // _PER_DECADE)
        for _ in range(_FINE_ROUNDS):
            weights = self._descend(weights, place, _FINE_STEPS)
        return np.asarray(weights - weights.mean(0))

    def _descend(self, weights: Floats, place: int, steps: int) -> Floats:
        """L-BFGS, in units that make the diagonal of the Hessian at `weights` all ones."""
        strength, n = 10 ** (-place / _PER_DECADE), len(self.labels)
        curvature = np.zeros_like(weights)
        for rows in chunks(self.rows):
            chances = softmax(rows @ weights.T.astype(np.float32), axis=1)
            curvature += (chances * (1 - chances)).T @ rows**2
        unit = 1 / np.sqrt(curvature / n + strength)
        own = np.arange(n), self.labels

        def objective(step: Floats) -> tuple[float, Floats]:
            now = weights + unit * step.reshape(unit.shape)
            scores = self.rows @ now.T.astype(np.float32)
            scores -= scores.max(1, keepdims=True)
            # Smaller chances would be subnormal floats, which slow a matrix product many times.
            residuals = np.exp(np.maximum(scores, -40))
            totals = residuals.sum(1)
            loss = (np.log(totals) - scores[own]).mean(dtype=np.float64)
            residuals /= totals[:, None]
            residuals[own] -= 1
            away = (now - self.anchor) * self.penalised
            gradient = residuals.T @ self.rows / n + strength * away
            return loss + strength / 2 * (away**2).sum(), (unit * gradient).ravel()

        options: Any = {"maxiter": steps, "maxfun": 2 * steps, "ftol": 1e-8}
        found = minimize(
            objective, np.zeros(unit.size), jac=True, method="L-BFGS-B", options=options
        )
        return np.asarray(weights + unit * found.x.reshape(unit.shape))


def _nearest_place(regression: _Regression, goal: Floats, metric: Floats) -> int:
    """Walk down the powers of ten for as long as the head turns towards the goal."""
    best, closest = 0, -math.inf
    for decade in range(_DECADES + 1):
        weights = regression.rough(decade)
        cosine = _cosine((weights - weights.mean(0)) * metric, goal * metric)
        if cosine > closest:
            best, closest = decade, cosine
        elif decade > max(best, 2):
            break
    return best * _PER_DECADE


def _cosine(first: Floats, second: Floats) -> float:
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float((first * second).sum()) / lengths if lengths else 0.0


Indices = NDArray[np.int64]
Chosen = tuple[float, ...]
"""A place in each list that the search chooses from, and then μ."""

_SHAPES = ((0.0, 1.0), (0.25, 0.1), (0.5, 0.01), (0.5, 0.1), (0.5, 1.0), (1.0, 10.0))
"""(p, λ): the noise's precision is (second moment + λ · its mean)^p along each axis."""
_BIAS_PRECISIONS = tuple(8.0**j for j in range(-4, 2))
"""Without a learned prior, the precision of the bias's noise, where each weight's is 1."""
_STRETCHES = tuple(2 ** (j / 2) for j in range(-2, 21))
"""The root mean square scores that the prior's centre may have, besides 0."""
_ETAS = (0.0, *_STRETCHES)
_RULES: tuple[tuple[float | None, float], ...] = (
    *product([None], (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)),
    *product((0.0, 0.5, 1.0), (0.0, 0.5)),
)
"""(τ, θ): a row is hard if the prior's centre leads by at most τ, and θ is the loss's margin."""
_FIRST_RULES = ((None, 1.5), (0.5, 0.5))
_SPLITS = ((Fraction(0), 0.495), (Fraction(2, 3), 0.495), (Fraction(1, 6), 0.01))
"""The part of the rows that teach the prior, and that split's share of δ."""
_LOOSE = 0.3
"""Above this bound the head is far from its prior, and more rows may be better spent on testing."""
_WIDTHS = np.array([1.0, *(1 + 2 ** (j / 4) for j in range(-20, 30))])
_WIDTH_PRICES = -np.log([0.99, *[0.01 / (len(_WIDTHS) - 1)] * (len(_WIDTHS) - 1)])
"""The prior is a mixture over these multiples of the posterior's variance."""
_COSTLY = 2**21
"""With more leads than this, the exact losses take many seconds."""
_RIVALS, _SKETCH_ROWS = 4, 4000
_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class _Noise:
    """One shape of noise, on the n rows that its prior has not seen or on a sketch of them."""

    n: int
    leads: Floats
    """Of the true class over each other class, the least first."""
    prior_leads: Floats
    """The least lead of the prior's head."""
    deviations: Floats
    """Of the noise on each score of a row."""
    products: Floats
    """The 2 × 2 inner products of the head and the prior's head, in the noise's precision."""
    dimension: int
    """Of the heads whose rows sum to zero."""
    price: float
    listed: tuple[int, ...] = ()
    """Its places in the lists of splits, of bases, of penalties and of shapes."""

    def sketch(self) -> "_Noise":
        """Rows evenly spread from the worst to the best, with their nearest rivals."""
        order = np.argsort(_over(self.leads[:, 0], self.deviations))
        step = -(-self.n // _SKETCH_ROWS)
        rows = order[step // 2 :: step]
        return replace(
            self,
            leads=self.leads[rows, :_RIVALS],
            prior_leads=self.prior_leads[rows],
            deviations=self.deviations[rows],
        )


@dataclass(frozen=True)
class _Choice:
    """The posterior is centred on μ times the head, and the prior on η times its own."""

    mu: float
    eta: float
    tau: float | None
    theta: float


class HeadSearch:
    """The terms of the bound for one head, which hold at any δ, and the choice that gave them.

    Args:
        features: Fixed without the sample.
        labels: As indices of the head's rows.
        head: It may have seen every row.
        order: A uniformly random order of the rows. The first ones may teach the prior.
        start: The head's initialisation, drawn without the sample.
        lost: Rows that count as errors whatever their scores.
    """

    def __init__(
        self,
        features: Matrix,
        labels: Indices,
        head: Head,
        order: Indices,
        *,
        start: Head | None = None,
        lost: NDArray[np.bool_] | None = None,
    ) -> None:
        self.features, self.labels, self.order = features, labels, order
        self.head, self.start = head, start
        scores = head.scores(features)
        self.leads = sorted_leads(scores, labels) - _ROUNDING * np.abs(scores).max(1, keepdims=True)
        if lost is not None:
            self.leads[lost] = -np.inf
        residuals = softmax(scores, axis=1)
        residuals[np.arange(len(labels)), labels] -= 1
        pieces = zip(chunks(features), chunks(features, residuals), strict=True)
        self.pull = -np.asarray(sum(residual.T @ rows for rows, residual in pieces)) / len(labels)

    def best(self, delta: float, *, may_give_up: bool = True) -> tuple[HeadTerms, Chosen]:
        """The least bound that is found at δ."""
        noise, choice, estimate = _best_choice([*self._noises(0), *self._noises(1)], delta)
        if may_give_up and self.leads.size > _COSTLY and estimate >= 1:
            # The estimate sees only a few rival classes, so the exact loss is higher still.
            return replace(_terms(noise.sketch(), choice, _rough_losses), loss=1.0), ()
        found = [_exactly(noise, choice)]
        if head_risk(found[0][0], delta) > _LOOSE and (others := self._noises(2)):
            found.append(_exactly(*_best_choice(others, delta)[:2]))
        return min(found, key=lambda pair: head_risk(pair[0], delta))

    def at(self, chosen: Sequence[float]) -> tuple[HeadTerms, Chosen]:
        """The bound for a stored choice, which must come from the lists that are paid for."""
        sizes = len(_SPLITS), 2, _PER_DECADE * _DECADES + 1, math.inf, len(_ETAS), len(_RULES)
        if len(chosen) == len(sizes) + 1 and chosen[-1] > 0:
            split, basis, penalty, shape, eta, rule = places = [int(x) for x in chosen[:-1]]
            if all(0 <= place < size for place, size in zip(places, sizes, strict=True)):
                for noise in self._noises(split, (basis, penalty))[shape : shape + 1]:
                    return _exactly(noise, _Choice(chosen[-1], _ETAS[eta], *_RULES[rule]))
        raise InputError("The record's choice for head is none that can be made.")

    def _noises(self, split: int, listed: tuple[int, int] | None = None) -> list[_Noise]:
        part, share = _SPLITS[split]
        taught, unseen = _split(self.order, part)
        if not part:
            noises, listed = _plain_noises(self.features, self.head, self.leads), (0, 0)
        elif not len(taught):
            return []
        else:
            features, labels = self.features[taught], self.labels[taught]
            prior = learn_prior(features, labels, self.start, self.head, self.pull, listed)
            rows, listed = (self.features[unseen], self.labels[unseen]), prior.listed
            noises = _learned_noises(*rows, self.head, self.leads[unseen], prior, share)
        return [replace(x, listed=(split, *listed, shape)) for shape, x in enumerate(noises)]


def _exactly(noise: _Noise, choice: _Choice) -> tuple[HeadTerms, Chosen]:
    places = *noise.listed, _ETAS.index(choice.eta), _RULES.index((choice.tau, choice.theta))
    return _terms(noise, choice, noisy_margin_losses), (*map(float, places), choice.mu)


def _best_choice(noises: list[_Noise], delta: float) -> tuple[_Noise, _Choice, float]:
    """The noise and the choice with the least estimate, and that estimate."""
    sketches = {noise: noise.sketch() for noise in noises}

    def estimate(found: tuple[_Noise, _Choice]) -> float:
        return _estimate(sketches[found[0]], found[1], delta)

    finalists = []
    for rule in _FIRST_RULES:  # Near 1, a rule that has given up would hide one that could improve.
        firsts = [(noise, _first_choice(sketches[noise], rule, delta)) for noise in noises]
        noise, first = min(firsts, key=estimate)
        finalists.append((noise, _refined(sketches[noise], first, delta)))
    best = min(finalists, key=estimate)
    return *best, estimate(best)


def _split(order: Indices, part: Fraction) -> tuple[Indices, Indices]:
    cut = int(part * len(order))
    return order[:cut], order[cut:]


def sorted_leads(scores: Floats, labels: Indices) -> Floats:
    """Each row's score at its label, less each other score. The least few come first, in order."""
    others = scores.copy()
    rows = np.arange(len(labels))
    others[rows, labels] = -np.inf
    leads = scores[rows, labels][:, None] - others
    if leads.shape[1] > _RIVALS:
        leads.partition((*range(_RIVALS), leads.shape[1] - 1), axis=1)
    else:
        leads.sort(axis=1)
    return np.asarray(leads[:, :-1])


def _plain_noises(features: Matrix, head: Head, leads: Floats) -> Iterator[_Noise]:
    """Priors that see no row: centred on zero, with the same noise on every weight."""
    biased = head.bias is not None
    weights = Basis(constant=1.0 if biased else None).weights(head)
    squares = row_squares(features)
    precisions = _BIAS_PRECISIONS if biased else (1.0,)
    for precision in precisions:
        own = (weights**2).sum() + (precision - 1) * (weights[:, -1] ** 2).sum()
        yield _Noise(
            n=len(leads),
            leads=leads,
            prior_leads=np.zeros(len(leads)),
            deviations=np.sqrt(squares + biased / precision),
            products=np.diag([own, 0.0]),
            dimension=weights[1:].size,
            price=math.log(len(precisions) * len(_RULES) / _SPLITS[0][1]),
        )


def _learned_noises(
    features: Matrix, labels: Indices, head: Head, leads: Floats, learned: Prior, share: float
) -> Iterator[_Noise]:
    """Priors that were learned from other rows than these."""
    moments, rows = learned.moments, learned.basis.rows(features)
    usual = float(moments[moments > 0].mean()) if moments.any() else 1.0
    size = math.sqrt((learned.weights**2 @ moments).mean()) or 1.0
    heads = np.stack([learned.basis.weights(head), learned.weights / size])
    prior_leads = sorted_leads(rows @ heads[1].T, labels)[:, 0]
    precisions = np.stack([(moments + floor * usual) ** power for power, floor in _SHAPES])
    precisions *= (moments / precisions).sum(1, keepdims=True).clip(1e-30)
    variances = np.concatenate([part**2 @ (1 / precisions.T) for part in chunks(rows)])
    choices = len(_SHAPES) * (len(_STRETCHES) + 1) * len(_RULES)
    for precision, variance in zip(precisions, variances.T, strict=True):
        flat = (heads * np.sqrt(precision)).reshape(2, -1)
        yield _Noise(
            n=len(leads),
            leads=leads,
            prior_leads=prior_leads,
            deviations=np.sqrt(variance),
            products=flat @ flat.T,
            dimension=learned.weights[1:].size,
            price=PRICE + math.log(choices / share),
        )


def _first_choice(noise: _Noise, rule: tuple[float | None, float], delta: float) -> _Choice:
    """The best of a coarse list: each listed prior with the posterior nearest it, and none."""
    _, shared, theirs = noise.products.flat[[0, 1, 3]]
    ratios = np.abs(_over(noise.leads[:, 0], noise.deviations))
    usable = ratios[(ratios > 0) & (ratios < np.inf)]
    unit = 1 / float(np.median(usable)) if len(usable) else 1.0
    choices = [_Choice(unit * 2.0**j, 0.0, *rule) for j in range(-1, 7)]
    if shared > 0:
        choices += [_Choice(eta * theirs / shared, eta, *rule) for eta in _STRETCHES[::2]]
    return min(choices, key=lambda choice: _estimate(noise, choice, delta))


def _refined(noise: _Noise, first: _Choice, delta: float) -> _Choice:
    """The best rule at the stretches near the first choice's, and then the best free μ."""
    if first.eta:
        nearby = [(eta, eta / first.eta) for eta in _STRETCHES if 0.4 < eta / first.eta < 2.5]
    else:
        nearby = [(0.0, 2 ** (j / 2)) for j in range(-2, 3)]
    choices = [
        _Choice(first.mu * gain, eta, *rule) for (eta, gain), rule in product(nearby, _RULES)
    ]
    best = min(choices, key=lambda choice: _estimate(noise, choice, delta))

    def scaled(log_gain: float) -> _Choice:
        return replace(best, mu=best.mu * math.exp(log_gain))

    found = minimize_scalar(
        lambda log_gain: _estimate(noise, scaled(log_gain), delta),
        bounds=(-0.5, 0.5),
        method="bounded",
        options={"xatol": 1e-3},
    )
    return min(best, scaled(found.x), key=lambda choice: _estimate(noise, choice, delta))


def _estimate(sketch: _Noise, choice: _Choice, delta: float) -> float:
    return head_risk(_terms(sketch, choice, _rough_losses), delta)


def _rough_losses(leads: Floats, theta: float) -> Floats:
    """Nearly the noisy losses, with the noise on each lead taken as independent."""
    return np.asarray(1 - ndtr((leads - theta) / math.sqrt(2)).prod(1))


def _terms(noise: _Noise, choice: _Choice, losses: Callable[[Floats, float], Floats]) -> HeadTerms:
    rows = len(noise.leads)
    hard = np.zeros(rows, bool)
    if choice.tau is not None:
        hard = _over(choice.eta * noise.prior_leads, noise.deviations) <= choice.tau
    leads = _over(choice.mu * noise.leads[~hard], noise.deviations[~hard, None] * (1 + _ROUNDING))
    mix = np.array([choice.mu, -choice.eta])
    distance = mix @ noise.products @ mix + _ROUNDING * (mix**2 @ noise.products.diagonal())
    return HeadTerms(
        n=noise.n,
        loss=min(1.0, float(losses(leads, choice.theta).sum()) / rows),
        theta=choice.theta,
        kl=_divergence(float(distance), noise.dimension),
        price=noise.price,
        hard=None if choice.tau is None else int(hard.sum()) * noise.n // rows,
    )


def _divergence(distance: float, dimension: int) -> float:
    """The posterior's KL from the mixture, from above, where the centres are √distance apart."""
    widening = dimension * (np.log(_WIDTHS) + 1 / _WIDTHS - 1) * (1 + _ROUNDING)
    return float(((distance / _WIDTHS + widening) / 2 + _WIDTH_PRICES).min())


def _over(leads: Floats, deviations: Floats) -> Floats:
    """Leads in units of the noise. Where there is no noise all scores are zero, which is a tie."""
    ratios = np.full(leads.shape, -np.inf)
    np.divide(leads, deviations, out=ratios, where=deviations > 0)
    return ratios
