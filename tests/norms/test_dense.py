import math
import sys
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genbound import InputError
from genbound._network import dense_norm as gram
from genbound._network.dense_norm import Ritz, dense_norm
from tests.norms.truth import gap


def with_singular_values(values, columns):
    left = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    right = torch.linalg.qr(torch.randn(columns, len(values), dtype=torch.float64)).Q
    return left * values.double() @ right.T


def assert_encloses(weight, within=1e-6):
    interval = dense_norm(weight)
    assert interval.lower <= float(torch.linalg.matrix_norm(weight.double(), 2)) <= interval.upper
    assert gap(interval) < within


def exceeds_norm(bound, rows):
    """Whether bound²·I − WWᵀ is positive definite, by elimination in rational arithmetic."""
    rows = [[Fraction(entry) for entry in row] for row in rows]
    matrix = [
        [Fraction(bound) ** 2 * (a is b) - sum(map(Fraction.__mul__, a, b)) for b in rows]
        for a in rows
    ]
    while matrix and matrix[0][0] > 0:
        top, *rest = matrix
        matrix = [[row[j] - row[0] * top[j] / top[0] for j in range(1, len(top))] for row in rest]
    return not matrix


@given(st.integers(1, 100), st.integers(1, 100), st.integers(0, 99))
def test_random_matrices(rows, columns, seed):
    assert_encloses(torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)))


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_both_ends_hold_in_rational_arithmetic(rows, columns, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(rows, columns, dtype=torch.float64, generator=generator)
    lower, upper = dense_norm(weight)
    assert exceeds_norm(upper, weight.tolist())
    assert not exceeds_norm(lower, weight.tolist())


def test_a_matrix_large_enough_for_the_blocked_gram_product():
    assert_encloses(torch.randn(601, 530))


@pytest.mark.parametrize(
    "values",
    [
        torch.ones(100),
        torch.eye(100)[0],
        torch.linspace(1, 0, 100).clamp(max=0.8),
        1 - torch.linspace(0, 1, 100, dtype=torch.float64) ** 4,
    ],
    ids=["orthogonal", "rank one", "repeated top", "clustered top"],
)
def test_awkward_spectra(values):
    assert_encloses(with_singular_values(values, 130), within=1e-4)


@pytest.mark.parametrize("scale", [1e-300, 1e-150, 1e150, 1e300])
def test_extreme_scales(scale):
    weight = torch.randn(20, 30, dtype=torch.float64)
    plain, scaled = dense_norm(weight), dense_norm(weight * scale)
    assert [end / scale for end in scaled] == pytest.approx(plain, rel=1e-12)


def test_the_ends_of_the_float_range_round_outward():
    largest, smallest = sys.float_info.max, math.ulp(0)
    assert dense_norm(torch.full((2, 2), largest, dtype=torch.float64)) == (largest, math.inf)
    lower, upper = dense_norm(torch.full((1, 2), smallest, dtype=torch.float64))
    assert lower <= smallest < upper <= 3 * smallest  # The norm is √2 of the smallest float.


@pytest.mark.parametrize("shape", [(3, 4), (0, 4)])
def test_a_zero_weight_has_norm_zero(shape):
    assert dense_norm(torch.zeros(shape)) == (0, 0)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_weight_that_is_not_finite_is_refused(value):
    with pytest.raises(InputError, match="NaN or an infinity"):
        dense_norm(torch.tensor([[1.0, value]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights(dtype):
    assert_encloses(torch.randn(9, 7).to(dtype))


def test_a_useless_estimate_costs_tightness_and_not_truth(monkeypatch):
    def misled(operator, start, **_):
        return Ritz([1e-3], [1.0], start)

    monkeypatch.setattr(gram, "lanczos", misled)
    assert_encloses(torch.randn(80, 90), within=1e6)
