"""The inequalities behind `head` and `disagreement`, against independent computations."""

import math
from functools import cache, partial

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from genbound import InputError
from genbound.theory import _holdout, binomial_upper
from genbound.theory._holdout import HeadTerms, disagreement_bound, head_bound, noisy_margin_losses


@pytest.mark.parametrize("classes", [2, 3, 10, 200])
def test_the_noisy_loss_is_just_above_the_integral(classes):
    leads = np.random.default_rng(0).normal(np.linspace(-2, 9, 12)[:, None], 1, (12, classes - 1))
    for row, upper in zip(leads, noisy_margin_losses(leads, 1.5), strict=True):
        exact = integrate.quad(
            lambda u, row=row: math.exp(-u * u / 2) * (1 - special.ndtr(row + u - 1.5).prod()),
            -10,
            10,
        )[0] / math.sqrt(math.tau)
        assert exact - 1e-12 <= upper <= 1.02 * exact + 1e-7


def test_the_noisy_loss_is_that_of_drawn_noise():
    scores, rng = np.array([2.0, 0.5, 1.8, -1.0]), np.random.default_rng(0)
    noisy = scores + rng.standard_normal((200_000, 4))
    lost = (noisy[:, 0] - noisy[:, 1:].max(1) <= 0.5).mean()
    assert noisy_margin_losses([scores[0] - scores[1:]], 0.5)[0] == pytest.approx(lost, abs=0.004)
    assert noisy_margin_losses([[-np.inf, 3], [np.inf, np.inf]], 0) == pytest.approx(
        [1, 0], abs=1e-8
    )


@pytest.mark.parametrize("hard", [None, 0, 150])
def test_the_value_is_the_stated_formula(hard):
    terms = HeadTerms(n=5000, loss=0.02, theta=0.5, kl=30, price=9, hard=hard)
    share = 0.05 if hard is None else 0.025
    budget = (39 + math.log(2 * math.sqrt(5000) / share)) / 5000
    noisy = optimize.brentq(lambda p: stats.entropy([0.02, 0.98], [p, 1 - p]) - budget, 0.02, 0.9)
    first = 0 if hard is None else stats.beta.isf(share * math.exp(-9), hard + 1, 5000 - hard)
    expected = first + noisy / stats.norm.cdf(0.5 / math.sqrt(2))
    assert head_bound(terms, 0.05, classes=10).value == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("n", range(1, 9))
def test_maurers_constant_holds_for_few_rows(n):
    total = sum(math.comb(n, i) * (i / n) ** i * (1 - i / n) ** (n - i) for i in range(n + 1))
    assert total <= 2 * math.sqrt(n)


def test_each_term_of_disagreement_takes_half_of_delta():
    bound = disagreement_bound(lambda delta: 1 / delta / 1000, 30, 2000, 0.05, classes=2)
    assert bound.value == pytest.approx(0.04 + stats.beta.isf(0.025, 31, 1970))
    assert disagreement_bound(lambda delta: 0.9, 30, 100, 0.05, classes=2).value == 1


def _chance_of_failure(n, m, delta):
    """The most over a grid of true rates, summed exactly over every pair of counts."""
    values = np.array(
        [
            [
                disagreement_bound(
                    partial(_holdout.binomial_upper, errors, n), k, m, delta, classes=2, joint=True
                ).value
                for k in range(m + 1)
            ]
            for errors in range(n + 1)
        ]
    )
    rates = np.linspace(0, 1, 101)
    first, second = (stats.binom.pmf(range(size + 1), size, rates[:, None]) for size in (n, m))
    return max(
        first[i] @ (values < rates[i] + rates[j]) @ second[j]
        for i in range(101)
        for j in range(101 - i)
    )


def test_the_joint_bound_covers_every_pair_of_rates(monkeypatch):
    monkeypatch.setattr(_holdout, "sample_size_fields", lambda *_: {})
    monkeypatch.setattr(_holdout, "binomial_upper", cache(binomial_upper))
    monkeypatch.setattr(_holdout, "_joint_levels", cache(_holdout._joint_levels))
    assert 0.05 < _chance_of_failure(12, 16, 0.2) <= 0.2
    monkeypatch.setattr(_holdout, "_joint_levels", lambda _: [0.5])
    assert _chance_of_failure(12, 16, 0.2) > 0.2


@pytest.mark.parametrize("delta", [1e-9, 0.05, 0.4, 0.99])
def test_the_joint_levels_spend_no_more_than_delta(delta):
    """The area of the pairs of uniform p-values that no pair of levels covers."""
    levels = _holdout._joint_levels(delta)
    edges = np.array([0, *levels, 1])
    middles, widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    pairs = zip(levels, reversed(levels), strict=True)
    covered = np.any([np.outer(middles > a, middles > b) for a, b in pairs], axis=0)
    assert min(delta, 0.74) * 0.999 < widths @ ~covered @ widths <= delta * (1 + 1e-12)


def test_bad_terms_are_refused():
    with pytest.raises(InputError, match="kl"):
        head_bound(HeadTerms(n=10, loss=0.1, theta=1, kl=-1, price=0), 0.05, classes=2)
    with pytest.raises(InputError, match="leads"):
        noisy_margin_losses([[math.nan]], 1)
    with pytest.raises(InputError, match="surrogate"):
        disagreement_bound(lambda delta: -0.1, 3, 100, 0.05, classes=2)
