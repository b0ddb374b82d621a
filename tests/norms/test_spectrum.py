import pytest
import torch

from genbound._network.conv_norm import singular_values
from tests.norms.truth import same, unrolled


def spaced(matrix, count):
    values = torch.linalg.svdvals(matrix.double())
    return values[torch.linspace(0, len(values) - 1, count).round().long()].tolist()


@pytest.mark.parametrize(("shape", "count"), [((5, 9), 5), ((90, 63), 32)])
def test_small_matrices_are_exact(shape, count):
    weight = torch.randn(shape)
    assert singular_values(weight) == pytest.approx(spaced(weight, count))


def test_large_matrices_are_close_enough_to_draw():
    weight = torch.randn(400, 500) * torch.linspace(0.2, 1, 400)[:, None] ** 2
    exact = spaced(weight, 32)
    assert singular_values(weight) == pytest.approx(exact, abs=0.08 * exact[0])


@pytest.mark.parametrize("options", [{}, {"stride": (2, 2)}, {"groups": 2}])
def test_convolutions_are_close_enough_to_draw(options):
    weight, geometry = torch.randn(4, 2, 3, 3), same(12, **options)
    exact = spaced(unrolled(weight, geometry), 32)
    assert singular_values(weight, geometry) == pytest.approx(exact, abs=0.12 * exact[0])


def test_zero_and_huge_weights():
    assert set(singular_values(torch.zeros(300, 300))) == {0}
    assert set(singular_values(torch.zeros(2, 2, 3, 3), same(5))) == {0}
    huge = torch.eye(2, dtype=torch.float64) * 1e200
    assert singular_values(huge) == pytest.approx((1e200, 1e200))


def test_cuda_gives_the_same_estimates(cuda):
    weight = torch.randn(300, 280, 3, 3)
    for arguments in [(weight, same(8)), (weight[:8, :8], same(8)), (weight.flatten(1), None)]:
        on_device = singular_values(arguments[0].to(cuda), arguments[1])
        assert on_device == pytest.approx(singular_values(*arguments), rel=1e-3, abs=1e-3)
