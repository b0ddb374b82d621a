"""No bound fails more often than δ allows, and each check goes red on a broken constant."""

import math

import numpy as np
import pytest
from scipy.special import bdtrc, ndtr

from genbound import theory
from genbound.theory import LayerNorms, Profile, _complexity, _holdout, _norm_bounds, _vc
from genbound.theory._norm_bounds import BOUNDS
from tests.theory.profiles import dense_profile

DELTA = 0.1


def noisy_halfspace(rng, n, flip, spread=0.3, hidden=True):
    """A network fitted to two Gaussian classes, with a share of the labels flipped."""
    centre = np.array([0.8, 0.6])
    sign = rng.choice([-1, 1], n)
    x = np.outer(sign, centre) + spread * rng.normal(size=(n, 2))
    sign = np.where(rng.random(n) < flip, -sign, sign)
    w = sign @ x / np.linalg.norm(sign @ x)
    clean = ndtr(-(w @ centre) / spread)
    weights = [np.array([w, -w]), np.array([[1.0, -1.0]])] if hidden else [w[None]]
    return dense_profile(weights, None, x, (sign > 0).astype(int)), flip + (1 - 2 * flip) * clean


def memoriser(rng, n, cells):
    """A linear model that takes the majority of random labels in each cell of a one-hot input."""
    cell = np.unique(rng.integers(cells, size=n), return_inverse=True)[1]
    sign = rng.choice([-1.0, 1.0], n)
    w = np.sign(np.bincount(cell, sign))
    norm = float(np.linalg.norm(w))
    norms = (LayerNorms(norm, 0.0, norm, norm, norm, norm),)
    profile = Profile(theory.dense_graph([cells, 1], bias=False), norms, sign * w[cell], np.ones(n))
    return profile, 1 - np.count_nonzero(w) / cells / 2  # A cell with weight 0 ties, and so errs.


TASKS = {
    "learnable": lambda rng: noisy_halfspace(rng, 60_000, 0.02, spread=0.05, hidden=False),
    "noisy labels": lambda rng: noisy_halfspace(rng, 20_000, 0.2),
    "random labels": lambda rng: noisy_halfspace(rng, 20_000, 0.5),
    "random labels, partly memorised": lambda rng: memoriser(rng, 20_000, 100),
    "random labels, memorised": lambda rng: memoriser(rng, 20_000, 10**7),
}


def runs(name, task, count=6):
    """The bound and the true error on several samples."""
    samples = (TASKS[task](np.random.default_rng(seed)) for seed in range(count))
    return np.array([(BOUNDS[name](profile, DELTA).value, true) for profile, true in samples]).T


def fails_too_often(values, truths):
    """Whether a sound bound would fail this often with a chance below 1 in 1,000."""
    return bdtrc(np.count_nonzero(values < truths) - 1, len(values), DELTA) < 1e-3


@pytest.mark.parametrize("name", BOUNDS)
@pytest.mark.parametrize("task", TASKS)
def test_bounds_hold_on_tasks_with_known_error(name, task):
    values, truths = runs(name, task)
    assert not fails_too_often(values, truths)
    if task == "learnable" or (task == "random labels" and name in ("vc", "frobenius")):
        assert values.max() < 0.8


def _a_tenth_of_the_noise(patch):
    gain = _complexity.Noise.log_gain
    patch.setattr(_complexity.Noise, "log_gain", lambda *a: gain(*a) - math.log(10))


BREAKS = {
    "vc": lambda patch: patch.setattr(_vc, "log_patterns", lambda found, m: m / 10),
    "pac-bayes-spectral": lambda patch: patch.setattr(_norm_bounds, "_NOISE_DIVISOR", 1e-5),
    "pac-bayes-margin": _a_tenth_of_the_noise,
    "covering": lambda patch: patch.setattr(_norm_bounds, "_LOG_LINK", math.log(0.02)),
    "frobenius": lambda patch: patch.setattr(_norm_bounds, "frobenius_constant", lambda graph: 0.9),
}


@pytest.mark.parametrize("name", BOUNDS)
def test_a_broken_constant_is_caught(name, monkeypatch):
    BREAKS[name](monkeypatch)
    assert fails_too_often(*runs(name, "random labels, memorised"))


def holdout_failure(n, truth):
    """The exact chance that the held-out bound is below the true error."""
    short = [k for k in range(n) if theory.holdout_bound(k, n, DELTA, classes=2).value < truth]
    return sum(math.comb(n, k) * truth**k * (1 - truth) ** (n - k) for k in short)


@pytest.mark.parametrize("truth", [0.1, 0.3, 0.5, 0.9])
def test_holdout_fails_with_chance_at_most_delta_and_not_much_less(truth):
    assert DELTA / 4 < holdout_failure(40, truth) <= DELTA


def test_a_broken_holdout_is_caught(monkeypatch):
    def twice(errors, n, delta):
        return theory.binomial_upper(errors, n, 2 * delta)

    monkeypatch.setattr(_holdout, "binomial_upper", twice)
    assert holdout_failure(40, 0.3) > DELTA
