import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from genbound import InputError
from genbound._network.conv_norm import ConvGeometry, conv_norm
from genbound._network.dense_norm import dense_norm
from tests.norms.truth import MODES, convolutions, exact_norm, gap, same


def assert_encloses(weight, geometry, within=0.01, tight=False):
    lower, upper = conv_norm(weight, geometry, tight=tight)
    assert lower <= exact_norm(weight, geometry) <= upper <= lower * (1 + within)


@settings(max_examples=120)
@given(convolutions())
def test_random_convolutions(case):
    assert_encloses(*case, within=0.02)


@settings(max_examples=25)
@given(convolutions(heights=(1, 1), widths=(30, 60)))
def test_random_signals(case):
    assert_encloses(*case, within=0.02)


@settings(max_examples=20)
@given(convolutions())
def test_tight_closes_the_gap(case):
    assert_encloses(*case, within=5e-4, tight=True)


def test_a_constant_kernel_is_near_three_times_its_frobenius_norm():
    lower, upper = conv_norm(torch.full((1, 1, 3, 3), 1 / 3, dtype=torch.float64), same(32))
    exact = (1 + 2 * math.cos(math.pi / 33)) ** 2 / 3
    assert 2.98 < lower <= exact <= upper < 2.99


def test_a_torus_of_the_input_size_would_undershoot():
    edge = torch.tensor([1.0, 0, -1])
    lower, upper = conv_norm(edge.outer(edge)[None, None], same(6))
    assert 3.2 < lower <= 4 * math.cos(math.pi / 7) ** 2 <= upper < 3.28


@pytest.mark.parametrize("size", [6, 500])
@pytest.mark.parametrize("corner", [0, 2])
def test_a_diagonal_shift_repeats_a_replicated_corner_four_times(size, corner):
    shift = torch.zeros(1, 1, 3, 3)
    shift[0, 0, corner, corner] = 1
    lower, upper = conv_norm(shift, same(size, padding_mode="replicate"))
    assert 1.98 < lower <= 2 <= upper < 2.02


def test_depthwise_is_the_largest_group():
    weight = torch.randn(6, 1, 3, 3) * torch.arange(2, 8).view(6, 1, 1, 1)
    largest = max(exact_norm(group[None], same(9)) for group in weight)
    lower, upper = conv_norm(weight, same(9, groups=6))
    assert lower <= largest <= upper < 1.01 * largest


def test_the_stride_counts():
    weight = torch.randn(8, 4, 3, 3)
    assert_encloses(weight, same(12, stride=(2, 2)))
    assert (
        conv_norm(weight, same(12)).lower > 1.2 * conv_norm(weight, same(12, stride=(2, 2))).upper
    )


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (2, 3), (4, 4)])
def test_patches_that_do_not_overlap_give_the_reshaped_kernel(kernel, stride):
    weight = torch.randn(70, 90 // kernel**2, kernel, kernel)
    interval = conv_norm(weight, ConvGeometry((224, 224), (stride, stride)))
    assert interval == pytest.approx(dense_norm(weight.flatten(1)), rel=1e-6)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 2), {}),
        ((2, 3), {"stride": (2, 3)}),
        ((9, 2), {"stride": (2, 1), "dilation": (3, 4), "padding": (3, 3, 4, 4)}),
        ((4, 1), {"groups": 2, "dilation": (2, 5), "padding": (4, 0, 3, 7)}),
    ],
)
def test_a_true_torus_is_exact(shape, options):
    geometry = replace(same(12, padding_mode="circular"), **options)
    assert_encloses(torch.randn(*shape, 3, 3), geometry, within=1e-7)


@pytest.mark.parametrize("mode", MODES)
def test_channels_enough_for_lanczos_at_each_frequency(mode):
    weight = torch.randn(70, 66, 1, 3)
    assert_encloses(weight, ConvGeometry((1, 6), padding=(0, 0, 1, 1), padding_mode=mode))


@pytest.mark.parametrize("mode", MODES)
def test_a_signal_of_a_million_steps(mode):
    geometry = ConvGeometry((1, 10**6), padding=(0, 0, 2, 2), padding_mode=mode)
    weight = torch.rand(2, 2, 1, 5)
    interval = conv_norm(weight, geometry)
    assert interval.upper >= exact_norm(weight, replace(geometry, size=(1, 100)))
    assert gap(interval) < 0.02


def test_a_smooth_kernel_on_a_small_map_is_tight_without_the_banded_test():
    profile = torch.tensor([0.8, 1.0, 0.9])
    weight = torch.randn(96, 96, 1, 1) * profile.outer(profile) + 0.1 * torch.randn(96, 96, 3, 3)
    assert gap(conv_norm(weight, same(7))) < 0.01


def test_taps_that_see_only_padding_do_not_count():
    weight = torch.full((2, 2, 3, 3), 1e200, dtype=torch.float64)
    weight[:, :, 1, 1] = torch.eye(2)
    assert conv_norm(weight, same(1)) == pytest.approx((1, 1))
    only_padding = ConvGeometry((1, 1), stride=(2, 2), padding=(1, 1, 1, 1))
    assert conv_norm(torch.ones(1, 1, 1, 1), only_padding) == (0, 0)


@pytest.mark.parametrize("mode", ["circular", "replicate"])
def test_taps_that_cancel(mode):
    weight = torch.tensor([1.0, 0, -1]).repeat(4, 1, 1, 1)
    lower, upper = conv_norm(weight, ConvGeometry((1, 1), padding=(0, 0, 1, 1), padding_mode=mode))
    assert lower == 0 <= upper < 1e-5


@pytest.mark.parametrize("scale", [1e-300, 1e-150, 1e150, 1e300])
def test_extreme_scales(scale):
    weight = torch.randn(3, 2, 3, 3, dtype=torch.float64)
    lower, upper = conv_norm(weight * scale, same(5))
    assert lower / scale <= exact_norm(weight, same(5)) <= upper / scale <= 1.01 * lower / scale


def test_rank_one_and_repeated_singular_values():
    assert_encloses(torch.ones(5, 4, 3, 3), same(6))
    assert_encloses(torch.nn.init.dirac_(torch.empty(4, 4, 3, 3)), same(6), within=1e-8)


def test_a_zero_weight_has_norm_zero():
    assert conv_norm(torch.zeros(2, 3, 3, 3), same(8)) == (0, 0)


def test_nan_is_refused_even_in_a_tap_that_sees_only_padding():
    weight = torch.ones(1, 1, 3, 3)
    weight[0, 0, 0, 0] = math.nan
    with pytest.raises(InputError, match="NaN"):
        conv_norm(weight, same(1))


def test_results_depend_on_nothing_but_the_layer_and_change_nothing():
    weight = torch.nn.Parameter(torch.randn(70, 3, 3, 3, dtype=torch.float64))

    def norms():
        return conv_norm(weight, same(4)), dense_norm(weight.view(70, 27).repeat(1, 3))

    before, state, expected = weight.detach().clone(), torch.get_rng_state(), norms()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(weight, before)
    torch.manual_seed(1)
    with torch.autocast("cpu"), torch.inference_mode():
        assert norms() == expected


@settings(max_examples=60)
@given(case=convolutions())
def _random_convolutions_on(device, case):
    weight, geometry = case
    lower, upper = conv_norm(weight.to(device), geometry)
    assert lower <= exact_norm(weight, geometry) <= upper <= 1.02 * lower


def test_cuda_random_convolutions(cuda):
    _random_convolutions_on(cuda)


@pytest.mark.parametrize("mode", MODES)
def test_cuda_agrees_with_the_cpu_even_under_tf32_and_autocast(cuda, mode, monkeypatch):
    weight, geometry = torch.randn(96, 80, 3, 3), same(4, padding_mode=mode)
    expected = (*conv_norm(weight, geometry), *dense_norm(weight.flatten(1)))
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.autocast(cuda):
        weight = weight.to(cuda)
        found = (*conv_norm(weight, geometry), *dense_norm(weight.flatten(1)))
        assert conv_norm(weight, geometry) == found[:2]
    assert found == pytest.approx(expected, rel=5e-3)
    assert found[0] <= exact_norm(weight.cpu(), geometry) <= found[1]
