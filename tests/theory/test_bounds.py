"""The five bounds as functions: their formulas, their fields, and their edges."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from genbound import InputError, theory
from genbound.theory import NotApplicable, Step
from genbound.theory._complexity import frobenius_constant
from genbound.theory._norm_bounds import BOUNDS
from tests.theory.graphs import RESIDUAL, dense, graph, relu, sigmoid
from tests.theory.profiles import dense_profile, plain_profile

each_bound = pytest.mark.parametrize("name", BOUNDS)
CHAIN = theory.dense_graph([3, 4, 1])
POOL = Step("pool", "fixed", (2,), 2, lipschitz=2.0, sign_tests=6, window=3)
POOLED = graph(3, dense("a", 0, 3, 4), relu("relu", 1, 4), POOL, dense("b", 3, 2, 1))
DOCS = Path(__file__).parents[2] / "docs" / "theory"


@pytest.fixture(scope="module")
def good():
    """A 2-2-2 network with biases, on enough examples that three bounds are below 1."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200_000)
    x = np.outer(2 * y - 1, [3.0, 0.0]) + 0.4 * rng.normal(size=(len(y), 2))
    weights = [np.array([[-2.0, 0.1], [2.0, 0.0]]), np.array([[1.0, -1.1], [-1.0, 1.0]])]
    return dense_profile(weights, [np.array([0.1, 0.0]), np.array([0.0, 0.2])], x, y)


def on_grid(x):
    j = math.log2(x) * 256
    return j == pytest.approx(round(j), abs=1e-6)


def snapped_price(x):
    assert on_grid(x)
    return theory.price(x * (1 - 1e-9))


def step_loss(profile, terms, norms):
    return np.mean((profile.margins <= terms["gamma"]) | (norms > terms["input_radius"]))


def test_spectral_is_its_formula():
    rng, n = np.random.default_rng(0), 200_000
    y = rng.integers(2, size=n)
    x = np.outer(2 * y - 1, [3.0, 0.0]) + 0.4 * rng.normal(size=(n, 2))
    profile = dense_profile([np.array([[1.5, 0.1]])], [np.array([0.2])], x, y)
    bound = theory.pac_bayes_spectral_bound(profile, 0.05)
    scaled = bound.terms["gamma"] / profile.norms[0].augmented
    radius = bound.terms["input_radius"]
    sigma = scaled / (15.4 * radius * math.sqrt(3 * math.log(4 * 3)))
    nats = theory.gaussian_kl(1, sigma) + snapped_price(scaled) + snapped_price(radius)
    loss = step_loss(profile, bound.terms, np.hypot(profile.input_norms, 1))
    assert bound.value == pytest.approx(theory.margin_lemma(loss, nats, n, 0.05), rel=1e-8)


def test_margin_is_its_formula(good):
    bound, n = theory.pac_bayes_margin_bound(good, 0.05), len(good.margins)
    terms, epsilon = bound.terms, bound.terms["epsilon"]
    assert (
        terms["price"]
        > snapped_price(terms["gamma"] / 2) + snapped_price(terms["input_radius"]) + 20
    )
    loss = step_loss(good, terms, good.input_norms)
    c = (10 ** terms["log10_kl"] + terms["price"] + math.log(2 * math.sqrt(n) / 0.05)) / n
    expected = theory.kl_inverse(loss + epsilon * (1 - loss), c) / (1 - epsilon)
    assert bound.value == pytest.approx(expected, rel=1e-8)


def test_covering_is_its_formula(good):
    bound, n = theory.covering_bound(good, 0.05), len(good.margins)
    gamma = bound.terms["gamma"]
    priced = [
        [theory.round_up(x) for x in (norms.spectral, norms.bias, norms.row_distance)]
        for norms in good.norms
    ]
    (s1, b1, a1), (s2, _, a2) = priced
    x = np.linalg.norm(good.input_norms)
    c1, c2 = math.hypot(x, n**0.5), math.hypot(s1 * x + n**0.5 * b1, n**0.5)
    sizes = math.sqrt(2 * math.log(2 * 3 * 2)) * np.array([a1 * c1 * s2, a2 * c2])
    r = math.sqrt(2) / gamma * (sizes ** (2 / 3)).sum() ** 1.5
    rademacher = min(math.exp(-j) / 2 + math.sqrt(2) * math.e * j * r / n for j in range(1, 30))
    nats = sum(map(theory.price, np.ravel(priced))) + snapped_price(gamma) + math.log(2 / 0.05)
    expected = theory.ramp_loss(good.margins, gamma) + 2 * rademacher + 3 * math.sqrt(nats / 2 / n)
    assert bound.value == pytest.approx(expected, rel=1e-8)


def test_frobenius_is_its_formula_and_below_the_papers(good):
    bound, n = theory.frobenius_bound(good, 0.05), len(good.margins)
    m = bound.terms["norm_over_margin"]
    product = math.hypot(good.norms[0].distance, 1) * good.head_difference
    norms = np.hypot(good.input_norms, 1)
    loss = theory.ramp_loss(good.margins / norms, product / m)
    confidence = math.sqrt((snapped_price(m) + math.log(1 / 0.05)) / (2 * n))
    expected = loss + (0.75 + math.sqrt(2)) * m / math.sqrt(n) + confidence
    assert bound.value == pytest.approx(expected, rel=1e-7)

    complexity = 2 * (math.sqrt(4 * math.log(2)) + 1) * product * np.linalg.norm(norms) / n
    papers = min(theory.ramp_loss(good.margins, g) + complexity / g for g in range(1, 20))
    assert bound.value < papers + 3 * confidence
    assert bound.value < theory.frobenius_bound(replace(good, head_difference=None), 0.05).value


def test_the_frobenius_constant():
    constants = [
        frobenius_constant(theory.dense_graph([2] * depth + [1])) for depth in range(1, 60)
    ]
    assert constants[:3] == pytest.approx([1.5, 2.16421, 2.78921], abs=1e-5)
    assert constants == sorted(constants)
    for depth, constant in enumerate(constants, start=1):
        assert constant < math.sqrt(2 * depth * math.log(2)) * 2
    for slope, expected in ((1.0, 1.5), (-1.0, 2 * math.sqrt(2))):
        network = graph(2, dense("a", 0, 2, 2), relu("relu", 1, 2, slope), dense("b", 2, 2, 1))
        assert frobenius_constant(network) == pytest.approx(expected)
    assert frobenius_constant(POOLED) == pytest.approx(4 * constants[3])


@each_bound
def test_every_field_is_filled(name):
    margins = np.random.default_rng(0).normal(1, 0.5, 3000)
    profile = plain_profile(CHAIN, 3.0, margins, bias=0.5)
    bound = BOUNDS[name](profile, 0.05)
    assert bound.value <= 10**bound.log10_uncapped
    assert bound.vacuous == (bound.value >= 0.5)
    assert sum(bound.layer_shares) == pytest.approx(1) and len(bound.layer_shares) == 2
    assert bound.assumptions and (bound.by_gamma is None) == (name == "vc")
    drawn = np.interp(math.log10(3000), bound.by_samples.log10_x, bound.by_samples.log10_y)
    assert drawn == pytest.approx(bound.log10_uncapped, abs=0.02)
    if name != "pac-bayes-margin":  # There, kl⁻¹ is not a sum.
        assert 0 < 10**bound.log10_uncapped - 10 ** sum(bound.log10_factors.values()) < 0.51


@each_bound
def test_samples_needed_is_where_the_bound_beats_guessing(name):
    margins = np.linspace(-0.05, 1.2, 20) * (4 if name == "pac-bayes-spectral" else 1)
    linear, norm = theory.dense_graph([3, 1], bias=False), 1.2 if name == "covering" else 4.0

    def at(n):
        return BOUNDS[name](plain_profile(linear, norm, np.repeat(margins, n // 20)), 0.05)

    needed = 10 ** at(20).log10_samples_needed
    assert at(int(needed * 0.95)).vacuous and not at(int(needed * 1.05) + 20).vacuous


def test_the_ball_leaves_out_an_outlier_but_the_uncapped_value_does_not():
    profile = plain_profile(CHAIN, margins=np.ones(50_000))
    far = replace(profile, input_norms=np.append(profile.input_norms[1:], 1e6))
    near, bound = (theory.pac_bayes_margin_bound(p, 0.05) for p in (profile, far))
    assert near.value < bound.value < near.value + 1e-3
    assert bound.log10_uncapped > near.log10_uncapped + 4


@pytest.mark.parametrize("name", list(BOUNDS)[1:])
def test_gamma_moves_only_the_uncapped_value(name):
    profile = plain_profile(CHAIN, 1e3, np.linspace(-3, 1, 100))
    median, small, large = (BOUNDS[name](profile, 0.05, gamma=g) for g in (None, 0.01, 0.1))
    assert median.log10_uncapped is None
    assert small.log10_uncapped == pytest.approx(large.log10_uncapped + 1, abs=0.01)
    assert median.value == small.value == 1


DEEP = theory.dense_graph([8] * 200 + [2])
MUTE = graph(3, dense("a", 0, 3, 3), Step("zero", "fixed", (1,), 3, None, 0.0), dense("b", 2, 3, 1))
EDGES = {
    "deep": plain_profile(DEEP, 100.0, bias=1.0),
    "huge norms": plain_profile(CHAIN, 1e300, [1e308, 1.7e308, math.inf], 1e300, 1e300),
    "tiny norms": plain_profile(CHAIN, 1e-150, [1e-301, 5e-324, 0.0]),
    "zero layers": plain_profile(CHAIN, 0.0, np.zeros(50)),
    "only biases": plain_profile(CHAIN, 0.0, [1.0, 1.0, -1.0], bias=1.0),
    "a step that gives zero": plain_profile(MUTE, 1.0, [1.0, 1.0, -1.0], bias=1.0),
    "all wrong": plain_profile(CHAIN, 1.0, [-1.0, -math.inf] * 25),
    "two examples": plain_profile(CHAIN, 1.0, [0.5, 0.5]),
    "zero inputs": plain_profile(theory.dense_graph([3, 4, 1], bias=False), 1.0, [0.0] * 9, 0.0),
    "zero inputs, biases": plain_profile(CHAIN, 1.0, [1.0, 1.0, -1.0], 0.0, 1.0),
}


@each_bound
@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.filterwarnings("error")
def test_edges_give_finite_numbers_and_no_claim(name, edge):
    for gamma in (None,) if edge == "deep" else (None, 1e-300, 1e300):
        bound = BOUNDS[name](EDGES[edge], 1e-300 if gamma else 0.05, gamma=gamma)
        json.dumps(asdict(bound), allow_nan=False)
        assert bound.vacuous and bound.value > 0.9
    if edge == "deep" and name != "vc":
        assert bound.log10_uncapped > 400 and bound.log10_samples_needed > 800
    if edge in ("all wrong", "zero layers", "zero inputs"):
        assert bound.log10_samples_needed is None


@each_bound
def test_one_example(name):
    profile = plain_profile(CHAIN, margins=[0.5])
    if name == "pac-bayes-spectral":
        with pytest.raises(NotApplicable, match="two examples"):
            BOUNDS[name](profile, 0.05)
    else:
        assert BOUNDS[name](profile, 0.05).value == 1


@pytest.mark.parametrize("name", list(BOUNDS)[1:])
def test_a_fixed_steps_constant_counts(name):
    gentle = graph(3, *POOLED.steps[1:3], replace(POOL, lipschitz=1.0), POOLED.steps[-1])
    once, twice = (BOUNDS[name](plain_profile(g, 1e3), 0.05) for g in (gentle, POOLED))
    assert twice.log10_uncapped - once.log10_uncapped == pytest.approx(math.log10(2), abs=0.01)


def test_a_shrinking_step_does_not_shrink_a_later_bias():
    shrink = Step("mean", "fixed", (1,), 3, lipschitz=1e-6)
    network = graph(3, dense("a", 0, 3, 3), shrink, dense("b", 2, 3, 1))
    for name in ("pac-bayes-spectral", "frobenius"):
        bound = BOUNDS[name](plain_profile(network, 1.0, bias=1.0), 0.05)
        assert bound.log10_factors["product of layer norms"] > 0


@pytest.mark.parametrize(
    ("name", "network", "reason"),
    [
        ("vc", RESIDUAL, "gate"),
        ("pac-bayes-spectral", RESIDUAL, "add joins"),
        ("pac-bayes-spectral", graph(2, dense("a", 0, 2, 1), sigmoid("squash", 1, 1)), "squash"),
        ("frobenius", theory.dense_graph([3, 10]), "it needs two classes; this model has 10"),
        ("frobenius", graph(3, *POOLED.steps[1:3], replace(POOL, window=None)), "pool is none"),
        (
            "frobenius",
            graph(3, *POOLED.steps[1:3], Step("mean", "fixed", (2,), 2), relu("again", 3, 2)),
            "again",
        ),
        ("covering", graph(2, relu("relu", 0, 2)), "no layer"),
        (
            "covering",
            graph(2, dense("a", 0, 2, 2), Step("exp", "fixed", (1,), 2, None, math.inf)),
            "exp",
        ),
    ],
)
def test_a_theorem_that_does_not_apply_says_why(name, network, reason):
    with pytest.raises(NotApplicable, match=reason):
        BOUNDS[name](plain_profile(network), 0.05)


@each_bound
def test_bad_profiles_are_refused(name):
    profile = plain_profile(CHAIN)
    for bad, delta, gamma, word in [
        (profile, 0, None, "delta"),
        (profile, 0.05, -1, "gamma"),
        (plain_profile(CHAIN, math.nan), 0.05, None, "layer1"),
        (plain_profile(CHAIN, margins=[math.nan]), 0.05, None, "NaN"),
        (plain_profile(CHAIN, input_norm=math.nan), 0.05, None, "input norm"),
        (replace(profile, norms=()), 0.05, None, "2 layers"),
        (replace(profile, head_difference=math.nan), 0.05, None, "last layer"),
    ]:
        with pytest.raises(InputError, match=word):
            BOUNDS[name](bad, delta, gamma=gamma)


def test_holdout():
    bound = theory.holdout_bound(400, 1000, 0.05, classes=2)
    needed = round(10**bound.log10_samples_needed / 5) * 5
    fewer, more = (theory.binomial_upper(2 * n // 5, n, 0.05) for n in (needed - 5, needed + 5))
    assert more < 0.5 < fewer and not bound.vacuous
    hopeless = theory.holdout_bound(20, 20, 0.05, classes=2)
    assert (hopeless.value, hopeless.vacuous, hopeless.log10_samples_needed) == (1, True, None)
    json.dumps(asdict(hopeless), allow_nan=False)


@pytest.mark.parametrize("name", [*BOUNDS, "holdout", "pac-bayes-sharpness"])
def test_every_bound_has_a_page_with_its_proof(name):
    page = (DOCS / f"{name}.md").read_text(encoding="utf-8")
    for heading in ("Statement", "Assumptions", "Proof", "How it differs"):
        assert f"\n## {heading}" in page


def test_every_public_function_is_in_the_manual():
    pages = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    assert [name for name in theory.__all__ if f"`{name}" not in pages] == []
