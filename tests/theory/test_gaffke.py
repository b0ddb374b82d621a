"""Gaffke's bound, against its exact tail and against every outcome of small samples."""

import itertools

import mpmath as mp
import numpy as np
import pytest
from scipy.stats import multinomial

from genbound import InputError
from genbound.theory import _means, binomial_upper, gaffke_upper


def exact_tail(losses, point):
    """The chance that a uniformly weighted average of distinct values and 1 exceeds the point."""
    with mp.workdps(300):
        values, point = [mp.mpf(x) for x in (*losses, 1)], mp.mpf(point)
        return sum(
            (a - point) ** len(losses) / mp.fprod(a - b for b in values if b != a)
            for a in values
            if a > point
        )


@pytest.mark.parametrize("delta", [1e-12, 0.05, 0.3])
@pytest.mark.parametrize("scale", [1, 1e-3])
@pytest.mark.parametrize("n", [1, 2, 7, 40])
def test_the_tail_at_the_bound_is_just_below_delta(n, scale, delta):
    losses = scale * np.random.default_rng(n).random(n)
    assert 0.99 * delta <= exact_tail(losses, gaffke_upper(losses, delta)) <= delta


def test_too_few_nodes_cost_only_tightness(monkeypatch):
    monkeypatch.setattr(_means, "_MOST_NODES", 1)
    for losses in ([0.1, 0.2], [0.001, 0.002, 0.003], [0.5, 0.7, 0.99]):
        assert exact_tail(losses, gaffke_upper(losses, 0.05)) <= 0.05


def test_on_zeros_and_ones_it_is_the_binomial_bound():
    losses = np.arange(1000) < 30
    exact = binomial_upper(30, 1000, 0.05)
    assert gaffke_upper(losses, 0.05) == exact
    # One loss that is nearly zero takes the general path, with counts above 1.
    assert exact <= gaffke_upper(np.append(losses[:-1], 1e-12), 0.05) <= exact + 1e-6


def test_rounding_to_a_grid_costs_under_a_hundredth_of_the_slack(monkeypatch):
    losses = np.random.default_rng(0).beta(2, 5, 50_000)
    rounded = gaffke_upper(losses, 0.05)
    assert gaffke_upper(losses[::-1], 0.05) == rounded
    monkeypatch.setattr(_means, "_MOST_VALUES", 10**6)
    exact = gaffke_upper(losses, 0.05)
    assert exact < rounded < exact + (exact - losses.mean()) / 100


def worst_failure(bound, support, n):
    """The largest exact chance of a false bound, over many distributions on three values."""
    counts = np.array([(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)])
    bounds = np.array([bound(np.repeat(support, row)) for row in counts])
    chances = [np.array([a, b, 30 - a - b]) / 30 for a in range(31) for b in range(31 - a)]
    return max(multinomial.pmf(counts, n, p)[bounds < p @ support].sum() for p in chances[::2])


@pytest.mark.parametrize(
    ("support", "n"), [((0, 0.5, 1), 9), ((0, 0.05, 1), 4), ((0.2, 0.3, 0.9), 6)]
)
def test_it_fails_no_more_than_delta(support, n):
    assert worst_failure(lambda x: gaffke_upper(x, 0.2), support, n) <= 0.2


def test_it_would_fail_more_without_the_extra_loss_of_one():
    def without(x):  # Dropping one loss of 1 cancels the extra one.
        return gaffke_upper(x[:-1] if x[-1] == 1 else x, 0.2)

    assert worst_failure(without, (0, 0.5, 1), 9) > 0.2


def test_the_distributions_may_differ_if_their_means_agree():
    pairs = [(0, 1), (0.5, 1), (0, 0.7), (0.3, 0.9), (0.55, 0.65)]
    outcomes = np.array(list(itertools.product(*pairs)))
    bounds, (low, high) = np.array([gaffke_upper(x, 0.3) for x in outcomes]), np.transpose(pairs)
    for mean in np.linspace(0.551, 0.649, 50):
        chances = np.where(outcomes == high, mean - low, high - mean) / (high - low)
        assert chances.prod(axis=1)[bounds < mean].sum() <= 0.3


@pytest.mark.parametrize("losses", [[0.5, 1.01], [np.nan], [[0.5]]])
def test_what_is_no_list_of_losses_is_refused(losses):
    with pytest.raises(InputError, match="between 0 and 1"):
        gaffke_upper(losses, 0.05)
