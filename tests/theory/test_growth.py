import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from genbound import theory
from genbound.theory import NotApplicable, Step
from genbound.theory._vc import stages
from tests.theory.graphs import RESIDUAL, dense, graph, relu, sigmoid

widths = st.lists(st.integers(1, 300), min_size=2, max_size=6)


@given(st.integers(1, 40), st.integers(1, 500))
def test_linear_classifiers_against_covers_exact_count(d, m):
    linear = theory.dense_graph([d, 1], bias=False)
    exact = 2 * sum(math.comb(m - 1, i) for i in range(d))
    assert math.log(exact) <= theory.log_growth(linear, m) + 1e-12
    assert d <= theory.vc_dimension_upper(linear) <= 6 * d
    subsets = sum(math.comb(m, i) for i in range(d + 1))
    assert math.log(subsets) <= theory.log_sauer_shelah(d, m) + 1e-12


def test_sampled_networks_give_fewer_patterns_than_the_growth_function():
    rng = np.random.default_rng(0)
    x, (w, b, v) = np.linspace(-2, 2, 200), rng.normal(size=(3, 5000, 2, 1))
    signs = (v * np.maximum(w * x + b, 0)).sum(1) + rng.normal(size=(5000, 1)) > 0
    patterns = len({row.tobytes() for row in signs})
    assert 500 < patterns < math.exp(theory.log_growth(theory.dense_graph([1, 2, 1]), 200))


@given(widths, st.booleans())
def test_the_closed_forms_are_weaker(sizes, bias):
    network = theory.dense_graph(sizes, bias=bias)
    dimension = theory.vc_dimension_upper(network)
    assert theory.log_growth(network, dimension + 1) < (dimension + 1) * math.log(2)
    assert dimension <= theory.vc_dimension_closed_form(network)
    assert theory.log_growth(network, 10**7) <= theory.log_growth_closed_form(network, 10**7) + 1e-6
    assert 1 <= theory.effective_depth(network) <= len(sizes) - 1


def test_the_closed_form_is_refused_where_it_is_false():
    with pytest.raises(NotApplicable, match="needs m ≥"):
        theory.log_growth_closed_form(theory.dense_graph([784, 256, 10]), 10)


@given(st.floats(0.1, 1e6), st.floats(16, 1e9), st.floats(1, 100))
def test_nothing_beyond_the_shattering_limit_meets_its_inequality(w, r, factor):
    v = theory.shattering_limit(w, r) * factor
    assert v > w * math.log2(v * r / w)


def test_stages_count_the_parameters_upstream_and_the_longest_path():
    network = graph(
        2,
        sigmoid("features", 0, 2),
        dense("skip", 1, 2, 3),
        dense("first", 1, 2, 3),
        dense("second", 3, 3, 3),
        relu("relu", 4, 3),
        Step("add", "sum", (2, 5), 3),
        dense("head", 6, 3, 4),
    )
    assert stages(network) == [(9 + 12, 2, 3), (9 + 12 + 9 + 16, 3, 3)]


def test_a_sigmoid_network_has_no_vc_bound():
    with pytest.raises(NotApplicable, match="gate"):
        theory.log_growth(RESIDUAL, 100)
