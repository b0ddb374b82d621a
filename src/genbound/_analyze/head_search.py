"""The search for the prior, the noise and the margin that make the `head` bound least.

A prior is centred on one of a list of logistic regressions on the prior's own rows. The user's head
says only which of them is worth computing. The search is approximate. The terms are then computed
afresh from what it chose, and each list that it chose from is paid for in full.

The records of release 0.1.0 store no choice, so they verify only if the search finds the same one.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import minimize, minimize_scalar
from scipy.special import ndtr, softmax

from genbound._base.errors import InputError
from genbound._data.rows import is_sparse, join
from genbound.theory._holdout import HeadTerms, head_risk, noisy_margin_losses
from genbound.theory._profile import Floats

Matrix = Any
"""A row for each example: an array of floats, or a `csr_array`."""
Indices = NDArray[np.int64]

WIDEST_ROTATED = 2048
_CHUNK_VALUES = 2**21

_PER_DECADE, _DECADES = 4, 9
_PENALTIES = _PER_DECADE * _DECADES + 1
_ROUGH_STEPS, _FINE_STEPS, _FINE_ROUNDS = 8, 25, 3
_PARALLEL = 0.9
"""Above this cosine, two directions count as parallel."""

_SPLITS = ((Fraction(0), 0.495), (Fraction(2, 3), 0.495), (Fraction(1, 6), 0.01))
"""The part of the rows that the prior learns from, and that split's share of δ."""
_LOOSE = 0.3
"""Above this bound the head is far from its prior, and more rows may be better spent on testing."""
_SHAPES = ((0.0, 1.0), (0.25, 0.1), (0.5, 0.01), (0.5, 0.1), (0.5, 1.0), (1.0, 10.0))
"""(p, λ): the noise's precision is (second moment + λ · its mean)^p along each axis."""
_BIAS_PRECISIONS = tuple(8.0**j for j in range(-4, 2))
"""Without a learned prior, the precision of the bias's noise, where each weight's is 1."""
_ETAS = (0.0, *(2 ** (j / 2) for j in range(-2, 21)))
"""The root mean square scores that the prior's centre may have."""
_RULES: tuple[tuple[float | None, float], ...] = (
    *product([None], (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)),
    *product((0.0, 0.5, 1.0), (0.0, 0.5)),
)
"""(τ, θ): a row is hard if the prior's centre leads by at most τ, and θ is the loss's margin."""
_WIDTHS = np.array([1.0, *(1 + 2 ** (j / 4) for j in range(-20, 30))])
_WIDTH_PRICES = -np.log([0.99, *[0.01 / (len(_WIDTHS) - 1)] * (len(_WIDTHS) - 1)])
"""The prior is a mixture over these multiples of the posterior's variance."""
_COSTLY = 2**21
"""With more leads than this, the exact losses take many seconds."""
_RIVALS, _SKETCH_ROWS = 4, 4000
_ROUNDING = 1e-9


class Head:
    """The scores W φ + b, with a row of W for each class. One output w becomes −w/2 and w/2."""

    def __init__(self, weight: Any, bias: Any) -> None:
        weight = np.atleast_2d(np.asarray(weight, np.float64))
        factors = np.ones(len(weight)) if len(weight) > 1 else np.array([-0.5, 0.5])
        self.weight: Floats = factors[:, None] * weight
        self.bias: Floats = factors * (0 if bias is None else bias)
        self.biased = bias is not None

    def scores(self, features: Matrix) -> Floats:
        """In float64."""
        return np.concatenate([rows @ self.weight.T + self.bias for rows in _chunks(features)])


def sorted_leads(scores: Floats, labels: Indices) -> Floats:
    """Each row's score at its label minus each other score, in rising order."""
    own = np.arange(len(labels)), labels
    leads = scores[own][:, None] - scores
    leads[own] = np.inf
    return np.sort(leads)[:, :-1]


def row_squares(features: Matrix) -> Floats:
    """Each row's sum of squares."""
    return np.concatenate([(rows.astype(np.float64) ** 2).sum(1) for rows in _chunks(features)])


def side_by_side(parts: list[Matrix]) -> Matrix:
    """The columns of all parts in one matrix, which is sparse if any part is."""
    if any(map(is_sparse, parts)):
        return sparse.hstack(list(map(sparse.csr_array, parts)), "csr")
    return np.hstack(parts)


def _chunks(features: Matrix, beside: Matrix | None = None) -> list[Matrix]:
    """The rows in pieces that stay small in float64, or the same pieces of a matrix `beside`."""
    n, width = features.shape
    step = n if is_sparse(features) else max(1, _CHUNK_VALUES // width)
    rows = features if beside is None else beside
    return [rows] if step >= n else [rows[start : start + step] for start in range(0, n, step)]


def _mean_squares(features: Matrix, centre: Floats | float = 0.0) -> Floats:
    squares = ((rows.astype(np.float64) - centre) ** 2 for rows in _chunks(features))
    return np.asarray(sum(part.sum(0) for part in squares) / features.shape[0])


def _cosine(first: Floats, second: Floats) -> float:
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    return float((first * second).sum()) / lengths if lengths else 0.0


class _Prior:
    """A softmax regression on some of the rows: the one `listed`, or the one nearest the head.

    Its coordinates are ((φ − centre) / scale) · rotation, and then a 1 if there is a bias. These
    are the principal axes of the rows, unless those are sparse or very wide. Its L2 penalty has the
    strength 10^(−place/4), and draws towards the head's initialisation if that is known.
    """

    def __init__(self, search: "HeadSearch", rows: Indices, listed: Sequence[int] = ()) -> None:
        features, head, start = search.features[rows], search.head, search.start
        self.labels, self.biased, dense = search.labels[rows], head.biased, not is_sparse(features)
        self.centre = features.mean(0, dtype=np.float64) if self.biased and dense else 0.0
        squares = _mean_squares(features, self.centre)
        spread = np.sqrt(np.where(squares > 0, squares, 1))
        # If the head was fitted under an L2 penalty, minus the gradient of its log loss is parallel
        # to its weights in the units that were penalised. Their ratio is the penalty's strength.
        pull, moved = -search.gradient, head.weight - (start.weight if start else 0)
        moved = moved - moved.mean(0)
        standardised = _cosine(pull / spread, moved * spread) > max(_cosine(pull, moved), _PARALLEL)
        standardised = bool(listed[0]) if listed else standardised
        self.scale = spread if standardised else np.ones_like(spread)
        self.scale *= math.sqrt((squares / self.scale**2).sum()) or 1
        self.rotation = None
        if dense and features.shape[1] <= WIDEST_ROTATED:
            parts = (self._scaled(part, np.float32) for part in _chunks(features))
            moment = sum((part.T @ part).astype(np.float64) for part in parts)
            self.rotation = np.linalg.eigh(moment)[1]
        self.rows = self.coordinates(features, np.float32)
        self.moments = _mean_squares(self.rows)

        goal = self.weights_of(head)
        self.anchor = self.weights_of(start) if start else np.zeros_like(goal)
        self.path = [self._descend(self.anchor, 0, _ROUGH_STEPS)]
        pull, moved = pull / self.scale, moved * self.scale
        if listed:
            place = listed[1]
        elif _cosine(pull, moved) > _PARALLEL:
            decades = -math.log10((pull * moved).sum() / (moved * moved).sum())
            place = int(np.clip(round(decades * _PER_DECADE), 0, _PENALTIES - 1))
        else:
            place = self._nearest_decade(goal) * _PER_DECADE
        weights = self._rough(place // _PER_DECADE)
        for _ in range(_FINE_ROUNDS):
            weights = self._descend(weights, place, _FINE_STEPS)
        self.weights, self.listed = weights - weights.mean(0), (int(standardised), place)

    def coordinates(self, features: Matrix, dtype: Any = np.float64) -> Matrix:
        """Features in these coordinates. Only the rotation is done in less than float64."""
        parts = []
        for rows in _chunks(features):
            rows = self._scaled(rows, dtype)
            if self.rotation is not None:
                rows = rows @ self.rotation.astype(dtype)
            parts.append(side_by_side([rows, np.ones((rows.shape[0], int(self.biased)), dtype)]))
        return join(parts)

    def weights_of(self, head: Head) -> Floats:
        """The matrix that gives a head's scores in these coordinates, minus their mean."""
        weight = head.weight * self.scale
        if self.rotation is not None:
            weight = weight @ self.rotation
        if self.biased:
            weight = np.column_stack([weight, head.bias + (head.weight * self.centre).sum(1)])
        return np.asarray(weight - weight.mean(0))

    def _scaled(self, rows: Matrix, dtype: Any) -> Matrix:
        return ((rows - self.centre) * (1 / self.scale)).astype(dtype)

    def _nearest_decade(self, goal: Floats) -> int:
        """Weaken the penalty tenfold for as long as the regression turns towards the goal."""
        best, closest, metric = 0, -math.inf, self.moments**0.25
        for decade in range(_DECADES + 1):
            weights = self._rough(decade)
            cosine = _cosine((weights - weights.mean(0)) * metric, goal * metric)
            if cosine > closest:
                best, closest = decade, cosine
            elif decade > max(best, 2):
                break
        return best

    def _rough(self, decade: int) -> Floats:
        """A few steps at each power of ten down to this one, each from where the last ended."""
        for weaker in range(len(self.path), decade + 1):
            self.path.append(self._descend(self.path[-1], weaker * _PER_DECADE, _ROUGH_STEPS))
        return self.path[decade]

    def _descend(self, weights: Floats, place: int, steps: int) -> Floats:
        """L-BFGS, in units that make the diagonal of the Hessian at `weights` all ones."""
        strength, n = 10 ** (-place / _PER_DECADE), len(self.labels)
        curvature = np.zeros_like(weights)
        for rows in _chunks(self.rows):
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
            away = now - self.anchor
            if self.biased:  # The bias has no penalty.
                away[:, -1] = 0
            gradient = residuals.T @ self.rows / n + strength * away
            return loss + strength / 2 * (away**2).sum(), (unit * gradient).ravel()

        options: Any = {"maxiter": steps, "maxfun": 2 * steps, "ftol": 1e-8}
        start = np.zeros(unit.size)
        found = minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
        return np.asarray(weights + unit * found.x.reshape(unit.shape))


@dataclass(frozen=True, eq=False)
class _Noise:
    """One prior with one shape of noise, on the rows that the prior has not seen."""

    listed: tuple[int, ...]
    """Its places in the lists of splits, of scalings, of penalties and of shapes."""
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

    @cached_property
    def sketch(self) -> tuple[Floats, Floats, Floats]:
        """The three arrays for a few rows from the worst to the best, and their nearest rivals."""
        step = -(-len(self.leads) // _SKETCH_ROWS)
        rows = np.argsort(_over(self.leads[:, 0], self.deviations))[step // 2 :: step]
        return self.leads[rows, :_RIVALS], self.prior_leads[rows], self.deviations[rows]


@dataclass(frozen=True)
class _Choice:
    """The posterior is centred on μ times the head, and the prior on η times its own."""

    noise: _Noise
    mu: float
    eta: float
    rule: tuple[float | None, float]

    def terms(self, *, exact: bool) -> HeadTerms:
        """From all rows, or else a quick estimate from the sketch."""
        noise, (tau, theta) = self.noise, self.rule
        whole = noise.leads, noise.prior_leads, noise.deviations
        leads, prior_leads, deviations = whole if exact else noise.sketch
        hard = np.zeros(len(leads), bool)
        if tau is not None:
            hard = _over(self.eta * prior_leads, deviations) <= tau
        leads = _over(self.mu * leads[~hard], deviations[~hard, None] * (1 + _ROUNDING))
        if exact:
            losses = noisy_margin_losses(leads, theta)
        else:  # This takes the noise on each lead as independent of that on the others.
            losses = 1 - ndtr((leads - theta) / math.sqrt(2)).prod(1)
        mix = np.array([self.mu, -self.eta])
        distance = mix @ noise.products @ mix + _ROUNDING * (mix**2 @ noise.products.diagonal())
        return HeadTerms(
            n=len(noise.leads),
            loss=min(1.0, float(losses.sum()) / len(hard)),
            theta=theta,
            kl=_divergence(float(distance), noise.dimension),
            price=noise.price,
            hard=None if tau is None else int(hard.sum()) * len(noise.leads) // len(hard),
        )

    def estimate(self, delta: float) -> float:
        return head_risk(self.terms(exact=False), delta)

    def result(self) -> tuple[HeadTerms, tuple[float, ...]]:
        """The exact terms, and what a record stores: a place in each list, and then μ."""
        places = *self.noise.listed, _ETAS.index(self.eta), _RULES.index(self.rule)
        return self.terms(exact=True), (*map(float, places), self.mu)


def _divergence(distance: float, dimension: int) -> float:
    """The posterior's KL from the mixture, from above, where the centres are √distance apart."""
    widening = dimension * (np.log(_WIDTHS) + 1 / _WIDTHS - 1) * (1 + _ROUNDING)
    return float(((distance / _WIDTHS + widening) / 2 + _WIDTH_PRICES).min())


def _over(leads: Floats, deviations: Floats) -> Floats:
    """Leads in units of the noise. Where there is no noise all scores are zero, which is a tie."""
    ties = np.full(leads.shape, -np.inf)
    return np.asarray(np.divide(leads, deviations, out=ties, where=deviations > 0))


@dataclass(eq=False)
class HeadSearch:
    """The terms of the bound for one head, which hold at any δ, and the choice that gave them."""

    features: Matrix
    """They were fixed without the sample."""
    labels: Indices
    head: Head
    """It may have seen every row."""
    order: Indices
    """A uniformly random order of the rows. The prior may learn from the first ones."""
    start: Head | None = None
    """The head's initialisation, drawn without the sample."""
    lost: NDArray[np.bool_] | None = None
    """Rows that count as errors whatever their scores."""

    def __post_init__(self) -> None:
        scores, n = self.head.scores(self.features), len(self.labels)
        self.leads = sorted_leads(scores, self.labels) - _ROUNDING * abs(scores).max(1)[:, None]
        if self.lost is not None:
            self.leads[self.lost] = -np.inf
        residuals = softmax(scores, axis=1)
        residuals[np.arange(n), self.labels] -= 1
        pieces = zip(_chunks(self.features), _chunks(self.features, residuals), strict=True)
        self.gradient = np.asarray(sum(residual.T @ rows for rows, residual in pieces)) / n

    def best(self, delta: float, may_give_up: bool = True) -> tuple[HeadTerms, tuple[float, ...]]:
        """The least bound that is found at δ."""
        choice = _best_choice([*self._noises(0), *self._noises(1)], delta)
        if may_give_up and self.leads.size > _COSTLY and choice.estimate(delta) >= 1:
            # The estimate sees only a few rival classes, so the exact loss is higher still.
            return replace(choice.terms(exact=False), loss=1.0), ()
        found = [choice.result()]
        if head_risk(found[0][0], delta) > _LOOSE and (others := list(self._noises(2))):
            found.append(_best_choice(others, delta).result())
        return min(found, key=lambda pair: head_risk(pair[0], delta))

    def at(self, chosen: Sequence[float]) -> tuple[HeadTerms, tuple[float, ...]]:
        """The bound for a stored choice, which must come from the lists that are paid for."""
        sizes = len(_SPLITS), 2, _PENALTIES, math.inf, len(_ETAS), len(_RULES)
        if len(chosen) == len(sizes) + 1 and chosen[-1] > 0:
            split, scaling, penalty, shape, eta, rule = places = [int(x) for x in chosen[:-1]]
            if all(0 <= place < size for place, size in zip(places, sizes, strict=True)):
                for noise in list(self._noises(split, (scaling, penalty)))[shape : shape + 1]:
                    return _Choice(noise, chosen[-1], _ETAS[eta], _RULES[rule]).result()
        raise InputError("The record has a choice that head cannot make.")

    def _noises(self, split: int, listed: Sequence[int] = ()) -> Iterator[_Noise]:
        part, share = _SPLITS[split]
        learning, unseen = _split(self.order, part)
        if not part:
            yield from self._plain_noises(share)
        if not len(learning):
            return
        prior = _Prior(self, learning, listed)
        moments, rows = prior.moments, prior.coordinates(self.features[unseen])
        usual = float(moments[moments > 0].mean()) if moments.any() else 1.0
        size = math.sqrt((prior.weights**2 @ moments).mean()) or 1.0
        heads = np.stack([prior.weights_of(self.head), prior.weights / size])
        leads = self.leads[unseen]
        prior_leads = sorted_leads(rows @ heads[1].T, self.labels[unseen])[:, 0]
        precisions = np.stack([(moments + floor * usual) ** power for power, floor in _SHAPES])
        precisions *= (moments / precisions).sum(1, keepdims=True).clip(1e-30)
        deviations = np.sqrt(join([part**2 @ (1 / precisions.T) for part in _chunks(rows)]))
        price = math.log(2 * _PENALTIES * len(_SHAPES) * len(_ETAS) * len(_RULES) / share)
        for shape, precision in enumerate(precisions):
            flat = (heads * np.sqrt(precision)).reshape(2, -1)
            yield _Noise(
                listed=(split, *prior.listed, shape),
                leads=leads,
                prior_leads=prior_leads,
                deviations=deviations[:, shape],
                products=flat @ flat.T,
                dimension=prior.weights[1:].size,
                price=price,
            )

    def _plain_noises(self, share: float) -> Iterator[_Noise]:
        """Priors that see no row: centred on zero, with the same noise on every weight."""
        head, squares = self.head, row_squares(self.features)
        weight, bias = head.weight - head.weight.mean(0), head.bias - head.bias.mean()
        precisions = _BIAS_PRECISIONS if head.biased else (1.0,)
        for shape, precision in enumerate(precisions):
            yield _Noise(
                listed=(0, 0, 0, shape),
                leads=self.leads,
                prior_leads=np.zeros(len(squares)),
                deviations=np.sqrt(squares + head.biased / precision),
                products=np.diag([(weight**2).sum() + precision * (bias**2).sum(), 0.0]),
                dimension=(len(weight) - 1) * (weight.shape[1] + head.biased),
                price=math.log(len(precisions) * len(_RULES) / share),
            )


def _split(order: Indices, part: Fraction) -> list[Indices]:
    return np.split(order, [int(part * len(order))])


def _best_choice(noises: list[_Noise], delta: float) -> _Choice:
    """The choice with the least estimate: first from a coarse list, and then near that one."""
    best: Callable[[Iterable[_Choice]], _Choice] = partial(min, key=lambda x: x.estimate(delta))
    # Near 1, a rule that has given up would hide one that could improve, so two rules start.
    finalists: list[_Choice] = []
    for rule in (None, 1.5), (0.5, 0.5):
        first = best(choice for noise in noises for choice in _coarse_choices(noise, rule))
        second = best(_nearby_choices(first))
        finalists += [second, _with_best_mu(second, delta)]
    return best(finalists)


def _coarse_choices(noise: _Noise, rule: tuple[float | None, float]) -> Iterator[_Choice]:
    """A few posteriors with the prior at zero, and then priors with the posterior nearest each."""
    leads, _, deviations = noise.sketch
    ratios = np.abs(_over(leads[:, 0], deviations))
    usable = ratios[(ratios > 0) & (ratios < np.inf)]
    unit = 1 / float(np.median(usable)) if len(usable) else 1.0
    yield from (_Choice(noise, unit * 2.0**j, 0.0, rule) for j in range(-1, 7))
    shared, theirs = noise.products[1]
    if shared > 0:
        yield from (_Choice(noise, eta * theirs / shared, eta, rule) for eta in _ETAS[1::2])


def _nearby_choices(first: _Choice) -> Iterator[_Choice]:
    if first.eta:
        nearby = [(eta, eta / first.eta) for eta in _ETAS if 0.4 < eta / first.eta < 2.5]
    else:
        nearby = [(0.0, 2 ** (j / 2)) for j in range(-2, 3)]
    for (eta, gain), rule in product(nearby, _RULES):
        yield _Choice(first.noise, first.mu * gain, eta, rule)


def _with_best_mu(choice: _Choice, delta: float) -> _Choice:
    def estimate(log_gain: float) -> float:
        return replace(choice, mu=choice.mu * math.exp(log_gain)).estimate(delta)

    found = minimize_scalar(estimate, bounds=(-0.5, 0.5), method="bounded", options={"xatol": 1e-3})
    return replace(choice, mu=choice.mu * math.exp(found.x))
