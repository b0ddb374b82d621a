"""A printed claim is never stronger than the number behind it."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genbound._results import numbers


def read(text):
    return Decimal(text.replace(",", "").removesuffix(" %"))


@pytest.mark.parametrize(
    ("share", "text"),
    [
        (0.02341, "2.35 %"),
        (0.024464, "2.45 %"),
        (0.05, "5 %"),
        (0.116, "11.6 %"),
        (0.99951, "100 %"),
        (1.6118082661314929e-06, "0.000162 %"),
        (1e-12, "1e-10 %"),
        (0.0, "0 %"),
    ],
)
def test_errors_round_up(share, text):
    assert numbers.upper_percent(share) == text


@given(st.floats(1e-300, 1e300))
def test_upper_and_lower_enclose_the_number_closely(value):
    exact = Decimal(repr(value))
    low, high = read(numbers.lower(value)), read(numbers.upper(value))
    assert exact * Decimal("0.999") <= low <= exact <= high <= exact * Decimal("1.001")


@given(st.floats(-2000, 2000))
def test_a_logarithm_prints_without_overflow(log10):
    ratio = read(numbers.upper_power(log10)) / Decimal(10) ** Decimal(log10)
    assert 1 - 1e-15 <= ratio <= 1.011


@given(st.floats(0, 1, exclude_min=True, exclude_max=True))
def test_confidence_rounds_down_and_is_never_certainty(delta):
    printed = read(numbers.confidence(delta))
    assert printed < 100
    assert printed / 100 <= 1 - Decimal(repr(delta))


def test_a_missing_or_infinite_number_is_a_dash():
    assert numbers.upper(None) == numbers.upper(float("inf")) == "-"
    assert numbers.nearest(float("nan")) == numbers.upper_power(float("-inf")) == "-"
    assert numbers.rate(0, 0) == "-"
