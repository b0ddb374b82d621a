"""The scalar functions against 60-digit arithmetic: never below the truth, and barely above."""

import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from genbound import InputError, theory
from genbound.theory._binomial import kl_inverse_estimate
from genbound.theory._profile import log_price, log_round_down, log_round_up

mp = mpmath.mp.clone()
mp.dps = 60
powers = st.floats(-14, 3).map(lambda exponent: 10.0**exponent)
deltas = st.floats(-12, -0.01).map(lambda exponent: 10.0**exponent)


def kl(q, p):
    q, p = mp.mpf(q), mp.mpf(p)
    return sum(a * mp.log(a / b) for a, b in ((q, p), (1 - q, 1 - p)) if a)


@given(st.floats(0, 1), powers)
@example(0.0, 1e-14)
@example(0.99999, 1e-7)
@example(5e-324, 0.1)
def test_kl_inverse_is_just_above_the_root(q, c):
    p = theory.kl_inverse(q, c)
    assert q <= p <= 1
    assert p == 1 or kl(q, p) >= c
    assert kl(q, max(q, p * (1 - 1e-11))) <= c


def test_kl_at_its_ends():
    assert theory.kl_inverse(0.3, 0) == 0.3
    assert theory.kl_inverse(0, math.inf) == theory.kl_inverse(0.3, math.inf) == 1
    assert theory.binary_kl(0, 0) == theory.binary_kl(1, 1) == 0
    assert theory.binary_kl(0.5, 1) == math.inf


@given(st.floats(1e-5, 1), powers)
def test_the_vectorised_kl_inverse_agrees(q, c):
    estimate = kl_inverse_estimate(np.array([q]), np.log([c]))[0]
    assert estimate == pytest.approx(theory.kl_inverse(q, c), rel=1e-3)


@given(st.integers(1, 10**9), st.integers(0, 200), deltas)
def test_binomial_upper_is_just_above_the_root(n, errors, delta):
    def tail(p):
        p = mp.mpf(p)
        return sum(mp.binomial(n, i) * p**i * (1 - p) ** (n - i) for i in range(errors + 1))

    errors = min(errors, n - 1)
    p = theory.binomial_upper(errors, n, delta)
    assert tail(p) <= delta <= tail(p * (1 - 1e-7))


@given(st.integers(1, 25), st.floats(0, 1), deltas)
def test_pick_to_learn_is_just_above_the_root(n, share, delta):
    def left(epsilon):
        return sum(
            mp.binomial(m, k)
            / mp.binomial(n, k)
            * (1 - mp.mpf(epsilon)) ** (m - n)
            * mp.mpf(delta)
            / (2 * n if m < n else 6 * n)
            for m in range(k, 4 * n + 1)
            if m != n
        )

    k = int(share * (n - 1))
    epsilon = theory.pick_to_learn_bound(k, n, delta)
    assert k / n < epsilon <= theory.pick_to_learn_bound(n, n, delta) == 1
    assert epsilon == 1 or left(epsilon) >= 1
    assert left(epsilon * (1 - 1e-9)) <= 1


@given(st.floats(1e-300, 1e300))
def test_rounding_goes_outward_by_at_most_a_step(x):
    down, up = theory.round_down(x), theory.round_up(x)
    assert down <= x <= up <= down * 2 ** (1.001 / 256)
    assert (theory.round_up(up), theory.round_down(down)) == (up, down)
    assert log_round_down(math.log(x)) < mp.log(x) < log_round_up(math.log(x))


def test_the_shares_of_delta_sum_to_one():
    last = 10**5
    shares = np.exp(-log_price(np.arange(-last, last + 1) * math.log(2) / 256))
    assert shares.sum() + 4 / (3 * (last + 2)) == pytest.approx(1, abs=1e-12)
    assert (
        theory.round_up(0)
        == 2.0**-64
        == pytest.approx(np.exp(log_round_up(-np.inf)), rel=1e-12, abs=0)
    )


@pytest.mark.parametrize("n", range(1, 9))
def test_maurers_moment_bound_holds_for_small_samples_too(n):
    moment = sum(math.comb(n, k) * (k / n) ** k * (1 - k / n) ** (n - k) for k in range(n + 1))
    assert moment <= 2 * math.sqrt(n)


@given(st.floats(0, 1), st.floats(0, 1e4), st.integers(2, 10**7), deltas)
def test_each_relaxation_of_pac_bayes_is_weaker(error, divergence, n, delta):
    arguments = error, divergence, n, delta
    low, high = theory.pac_bayes_interval(*arguments)
    upper = theory.pac_bayes_upper(*arguments)
    assert low <= error <= upper <= high
    assert low == 0 or kl(error, low) >= (divergence + math.log(2 * n / delta)) / (n - 1)
    assert upper <= theory.pac_bayes_relaxed(*arguments) + 1e-12
    assert min(1, theory.pac_bayes_relaxed(*arguments)) <= theory.pac_bayes_square_root(*arguments)
    assert theory.pac_bayes_square_root(*arguments) <= theory.margin_lemma(*arguments)


@pytest.mark.parametrize(
    ("function", "arguments", "word"),
    [
        (theory.kl_inverse, (1.5, 0.1), "q"),
        (theory.kl_inverse, (0.5, math.nan), "c"),
        (theory.kl_inverse, (0.5, -1), "c"),
        (theory.binomial_upper, (11, 10, 0.05), "errors"),
        (theory.binomial_upper, (1.5, 10, 0.05), "whole"),
        (theory.binomial_upper, (0, 0, 0.05), "examples"),
        (theory.binomial_upper, (1, 10, 1), "delta"),
        (theory.pick_to_learn_bound, (-1, 10, 0.05), "picks"),
        (theory.round_down, (0,), "above 0"),
        (theory.round_up, (1.7e308,), "at most"),
        (theory.price, (math.nan,), "finite"),
        (theory.margin_loss, ([math.nan],), "NaN"),
        (theory.ramp_loss, ([1.0], 0), "gamma"),
        (theory.pac_bayes_upper, (0.1, 1, 1, 0.05), "n"),
        (theory.perturbation_bound, ([1, 1], [0.6, 0], 1), "1/L"),
        (theory.perturbation_bound, ([1, 1], [0.1], 1), "each"),
        (theory.shattering_limit, (3, 15), "16"),
        (theory.dense_graph, ([5],), "two widths"),
        (theory.vc_risk, (0.1, -1, 10, 0.05), "VC dimension"),
    ],
)
def test_bad_arguments_are_named(function, arguments, word):
    with pytest.raises(InputError, match=word):
        function(*arguments)


GRAPH = theory.dense_graph([2, 3, 1], bias=False)


def on_profile(bound):
    def call(norm, delta, gamma):
        norms, ones = (theory.LayerNorms(norm, 0, norm, norm, norm, norm),) * 2, np.ones(500)
        return bound(theory.Profile(GRAPH, norms, ones, ones), delta, gamma=gamma)

    return call


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (theory.pac_bayes_interval, (0.1, 50.0, 10_000, 0.05)),
        (theory.pac_bayes_relaxed, (0.1, 50.0, 10_000, 0.05)),
        (theory.pac_bayes_square_root, (0.1, 50.0, 10_000, 0.05)),
        (theory.margin_lemma, (0.1, 50.0, 10_000, 0.05)),
        (theory.gaussian_kl, (3.1, 0.7)),
        (theory.tropp_tail, (40.1, 100, 1.1)),
        (theory.kl_inverse, (0.02, 0.003)),
        (theory.round_down, (0.013,)),
        (theory.shattering_limit, (10.1, 17.3)),
        (theory.vc_risk, (0.05, 100, 100_000, 0.05)),
        (theory.binomial_upper, (3, 100, 0.05)),
        (theory.paired_upper, (20, 30, 1000, 0.05)),
        (theory.pick_to_learn_bound, (30, 1000, 0.05)),
        (lambda s, u, b: theory.perturbation_bound([s], [u], b), (2.1, 0.1, 1.3)),
        (lambda *counts: theory.holdout_bound(*counts, classes=2), (3, 100, 0.05)),
        (lambda *x: theory.disagreement_bound(lambda _: 0.1, *x, classes=2), (3, 100, 0.05)),
        (
            lambda n, x, delta: theory.head_bound(
                theory.HeadTerms(n=n, loss=x, theta=x, kl=x, price=x), delta, classes=2
            ),
            (1000, 0.1, 0.05),
        ),
        (on_profile(theory.vc_bound), (1.1, 0.05, 0.3)),
        (on_profile(theory.covering_bound), (1.1, 0.05, 0.3)),
    ],
)
def test_a_scalar_tensor_counts_as_the_number_that_it_holds(function, numbers):
    tensors = [torch.tensor(x, requires_grad=isinstance(x, float)) for x in numbers]
    assert repr(function(*tensors)) == repr(function(*(x.item() for x in tensors)))
