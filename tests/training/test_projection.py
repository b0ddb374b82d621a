import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from genbound import InputError, SpectralProjection, operator_norms
from genbound._models.torch.zoo import build
from genbound._train.loop import Settings, cross_entropy, fit
from tests.training.tasks import blobs, conv_bn, error, exact_norm


@pytest.mark.parametrize("arch", ["mlp:32,32", "cnn:4"])
def test_proven_norms_end_within_five_percent_of_the_limit(arch):
    x, y = blobs(640, classes=3, size=64, spread=0.2)
    x, model = x.view(-1, 1, 8, 8), build(arch, (1, 8, 8), 3)
    projection = SpectralProjection(model, (1, 8, 8), limit=0.5, logit_scale=100)

    def loss(x, y):
        return cross_entropy(projection.logit_scale * model(x), y)

    fit(model, x, y, Settings(batch_size=32, lr=0.005), loss=loss, after_step=projection)
    assert error(model, x, y) < 0.15
    norms = [layer.norm_upper for layer in operator_norms(model, input_shape=(1, 8, 8)).layers]
    assert norms == pytest.approx([0.5] * 3, rel=0.05)
    projection(proven=True)
    assert max(x.norm_upper for x in operator_norms(model, input_shape=(1, 8, 8)).layers) <= 0.5


def test_batch_norm_takes_the_scaling_and_a_small_layer_is_left_alone():
    model = conv_bn()
    kernel, head = model[0].weight.clone(), model[4].weight.clone()
    SpectralProjection(model, (2, 5, 5), limit=2)()
    assert exact_norm(model[:2], (2, 5, 5)).item() == pytest.approx(2, rel=0.02)
    assert torch.equal(model[0].weight, kernel)
    assert torch.equal(model[4].weight, head)


def test_shared_and_parametrised_weights_are_scaled_once():
    shared, head = nn.Linear(4, 4), weight_norm(nn.Linear(4, 2))
    SpectralProjection(nn.Sequential(shared, nn.ReLU(), shared, nn.ReLU(), head), (4,), limit=0.1)()
    norms = [exact_norm(layer, (4,)).item() for layer in (shared, head)]
    assert norms == pytest.approx([0.1, 0.1], rel=0.01)


def test_a_layer_that_cannot_be_held_is_named():
    with pytest.warns(UserWarning, match="leaves 0 above"):
        SpectralProjection(nn.Sequential(spectral_norm(nn.Linear(4, 2))), (4,), limit=0.5)
    with pytest.raises(InputError, match="affine=True"):
        SpectralProjection(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2, affine=False)), (4,))
    with pytest.raises(InputError, match="limit"):
        SpectralProjection(nn.Linear(4, 2), (4,), limit=0)


def test_cuda_projection(cuda):
    model = conv_bn().to(cuda)
    projection = SpectralProjection(model, (2, 5, 5), limit=2)
    projection()
    projection(proven=True)
    assert 1.8 < exact_norm(model.cpu()[:2], (2, 5, 5)) <= 2
