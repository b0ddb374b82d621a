"""Each bound alone. `conv_norm` takes the best of them, which could hide a fault in one."""

import math
from dataclasses import replace

import mpmath
import pytest
import torch
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st

from genbound._network.conv_norm import (
    BandedPlan,
    ConvGeometry,
    Kernel,
    Operator,
    banded_bound,
    kernel_of,
    shortened,
)
from genbound._network.dense_norm import factor_below
from genbound._network.torus import (
    Frequencies,
    Symbol,
    half_grid,
    in_low_cells,
    ring_around,
    torus_bound,
)
from tests.norms.truth import convolutions, exact_norm, same, unrolled


def prepared(weight, geometry):
    """The kernel, and its exact norm in the kernel's own scale."""
    found = kernel_of(weight, geometry)
    if not found:
        reject()
    return found[0], exact_norm(weight, geometry) / found[1]


@settings(max_examples=150)
@given(convolutions(widths=(1, 14)), st.sampled_from([2, 3, math.inf]))
def test_every_torus_bounds_the_norm(case, density):
    kernel, exact = prepared(*case)
    rings = tuple(ring_around(axis, density) for axis in kernel.axes)
    assert exact <= torus_bound(kernel, rings, every_twist=True)[0]


@pytest.mark.parametrize("frequency", [0.3, math.pi / 8, 1.0, 3 * math.pi / 8])
def test_a_peak_between_the_tested_frequencies_is_covered(frequency):
    steps = frequency * torch.arange(5)
    weight = torch.stack([steps.cos(), steps.sin(), -steps.sin(), steps.cos()]).view(2, 2, 1, 5)
    kernel, exact = prepared(weight, ConvGeometry((1, 150)))
    rings = tuple(ring_around(axis, 2) for axis in kernel.axes)
    assert rings[1].points == 8
    assert exact <= torus_bound(kernel, rings, every_twist=False)[0] <= 1.42 * exact


@settings(max_examples=60)
@given(convolutions(heights=(1, 30), widths=(2, 4)))
def test_the_banded_test_fails_just_below_the_norm_and_passes_just_above(case):
    kernel, exact = prepared(*case)
    guess = exact * (1 - 5e-6)  # With the margins below, only the second trial is high enough.
    upper = banded_bound(BandedPlan(kernel, 1.0), guess, margin=1e-6, upper=math.inf)
    assert exact <= upper <= exact * (1 + 6e-6)


@settings(max_examples=60)
@given(convolutions(("zeros", "reflect", "replicate"), (1, 1), (45, 60)), st.integers(6, 44))
def test_a_shortened_axis_bounds_the_long_one(case, length):
    weight, geometry = case
    short, factor = shortened(geometry.axes(weight.shape[2:])[1], length)
    if factor < math.inf:
        smaller = replace(geometry, size=(1, short.size))
        assert exact_norm(weight, geometry) <= factor * exact_norm(weight, smaller) * (1 + 1e-14)


def test_the_factor_for_shortening_is_nearly_attained():
    weight, geometry = torch.tensor([1.0, 0, 1]).view(1, 1, 1, 3), ConvGeometry((1, 200))
    short, factor = shortened(geometry.axes((1, 3))[1], 20)
    ratio = exact_norm(weight, geometry) / exact_norm(weight, ConvGeometry((1, short.size)))
    assert 1.01 < ratio <= factor < 1.02


def test_blocks_are_as_deep_as_the_kernel_reaches():
    kernel, exact = prepared(torch.rand(2, 64, 4, 1), ConvGeometry((9, 1)))
    upper = banded_bound(BandedPlan(kernel, 1.0), exact * (1 - 5e-6), margin=1e-6, upper=math.inf)
    assert exact <= upper <= exact * (1 + 6e-6)


@given(convolutions())
def test_the_witness_operator_is_the_convolution(case):
    weight, geometry = case
    axes = geometry.axes(weight.shape[2:])
    assume(all(axis.live_taps() for axis in axes))
    taps = weight.double().unflatten(0, (geometry.groups, -1)).permute(3, 4, 0, 1, 2)
    matrix, operator = unrolled(weight, geometry), Operator(Kernel(taps, axes, mass=0))
    shape = (*taps.shape[2:4], *(axis.outputs for axis in axes))
    y = torch.randn(shape, dtype=torch.float64)
    image = operator.square(y)
    torch.testing.assert_close(image.flatten(), matrix @ (matrix.T @ y.flatten()))


@pytest.mark.parametrize("shape", [(2, 3, 3, 3), (7, 6, 2, 3), (1, 1, 1, 40)])
def test_the_symbol_is_within_its_rounding_allowance(shape):
    kernel, _ = kernel_of(torch.randn(shape, dtype=torch.float64), ConvGeometry((50, 50)))
    symbol, frequency = Symbol(kernel), Frequencies(torch.tensor([[29, 1001]]), (30, 1002))
    with mpmath.workdps(40):
        matrix = mpmath.zeros(*shape[:2])
        for row, taps in enumerate(kernel.taps[:, :, 0]):
            for column, tap in enumerate(taps):
                turns = mpmath.mpf(29 * row) / 30 + mpmath.mpf(1001 * column) / 1002
                matrix += mpmath.matrix(tap.tolist()) * mpmath.expjpi(2 * turns)
        matrix = matrix.T if shape[0] > shape[1] else matrix
        exact = matrix * matrix.H
        (computed,) = symbol.matrices(0, frequency, torch.tensor([0]))
        error = mpmath.mnorm(exact - mpmath.matrix(computed.tolist()), "f")
        assert error < symbol.error / 100
        top = max(mpmath.eighe(exact, eigvals_only=True))
        assert top <= float(symbol.ceilings(frequency)) <= 1.000001 * mpmath.mnorm(exact, "f")


@pytest.mark.parametrize("twists", [(0, 0), (1, 0), (1, 1)])
def test_no_low_cell_hides_a_peak(twists):
    # The sharpest peak that two taps allow, of height 16, in the very middle of a cell.
    cos, sin = math.cos(math.pi / 8), math.sin(math.pi / 8)
    turn = torch.block_diag(*[torch.tensor([[cos, -sin], [sin, cos]], dtype=torch.float64)] * 16)
    weight = torch.stack([torch.eye(32), turn, turn, turn @ turn], -1).view(32, 32, 2, 2)
    kernel, unit = kernel_of(weight, ConvGeometry((16, 16)))
    symbol, grid = Symbol(kernel), half_grid((16, 16), twists, weight.device)
    tops = torch.linalg.eigvalsh(symbol.matrices(0, grid, slice(None)))[:, -1]
    assert 0.98 < tops.max() * unit**2 / 16 < 1 + 1e-9
    level = 0.999 * float(tops.max())
    settled = in_low_cells(symbol, 0, grid, level)
    assert settled.float().mean() > 0.6
    assert tops[settled].max() <= level


def test_wide_layers_on_a_fine_torus_agree_with_an_fft():
    weight = torch.randn(32, 33, 1, 1) + torch.randn(32, 33, 2, 3)
    geometry = ConvGeometry((15, 29), padding=(1, 0, 1, 1), padding_mode="circular")
    kernel, unit = kernel_of(weight, geometry)
    rings = tuple(ring_around(axis, math.inf) for axis in kernel.axes)
    upper = unit * torus_bound(kernel, rings, every_twist=False)[0]
    symbols = torch.fft.rfft2(weight.double(), s=(15, 29)).permute(2, 3, 0, 1)
    exact = float(torch.linalg.matrix_norm(symbols, 2).max())
    assert exact <= upper <= exact * (1 + 1e-7)


def test_a_failed_or_undefined_factorisation_proves_nothing():
    matrices = torch.eye(3, dtype=torch.float64).repeat(4, 1, 1)
    matrices[1, 2, 2], matrices[2, 2, 0], matrices[3, 1, 1] = 2, math.nan, 2 - 1e-12
    assert factor_below(matrices, 2.0)[1].tolist() == [True, False, False, True]


def test_the_twist_makes_a_symmetric_kernel_exact_on_a_small_map():
    kernel, exact = prepared(torch.ones(1, 1, 3, 3), same(7))
    rings = tuple(ring_around(axis, math.inf) for axis in kernel.axes)
    assert exact <= torus_bound(kernel, rings, every_twist=False)[0] <= exact * (1 + 1e-9)
