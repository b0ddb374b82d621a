"""Orthogonal networks, and training for a radius."""

import pytest
import torch
from torch import nn

import genbound
from genbound._models.torch import zoo
from genbound._train.loop import Settings, fit
from genbound._train.losses import RobustLoss, _Reparametrized, orthogonalize
from genbound._train.train import TrainingRecipe, usual_settings
from tests.models.attack import radii_of
from tests.training.tasks import trained


def squares(n):
    """A chessboard of four squares, whose classes are 2 apart. No radius above 1 is possible."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (n, 2), generator=generator) * 2 - 1
    return signs * (1 + torch.rand(n, 2, generator=generator)), (signs.prod(1) > 0).long()


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 4)])
def test_orthogonalize_is_the_qr_factor_and_has_its_gradient(shape):
    matrix = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    tall = shape[0] > shape[1]
    q, r = torch.linalg.qr(matrix if tall else matrix.T)
    expected = q * r.diagonal().sign()
    torch.testing.assert_close(orthogonalize(matrix), expected if tall else expected.T)
    assert torch.autograd.gradcheck(orthogonalize, matrix)


def test_the_saved_file_is_proved_1_lipschitz_and_robust_in_the_units_of_the_data(tmp_path):
    x, y = squares(600)
    data = (x * 100 + 500, y)
    options = {"arch": "orthogonal:8,8", "radius": 80, "scale": 0.1, "epochs": 6}
    result = genbound.train(data, out=tmp_path / "m.onnx", **options)
    assert "robust-error[80]" in str(result)
    norms = genbound.operator_norms(result.model)
    assert [layer.norm_upper for layer in norms.layers[:-1]] == pytest.approx([1, 1], abs=1e-5)
    assert norms.lipschitz_upper == pytest.approx(0.1 * norms.layers[-1].norm_upper, rel=1e-4)
    radii = radii_of(result.model, data)
    assert (radii > 80).mean() > 0.95
    assert (radii <= 100 * x.abs().amin(1).numpy() + 100).all()  # The other class is that near.


def test_a_convolutional_network_keeps_norms_of_1():
    y = torch.arange(120) % 2
    x = torch.randn(120, 2, 10, 7) / 4 + y[:, None, None, None]
    arch = "orthogonal-cnn:8,16"
    recipe = TrainingRecipe(arch=arch, **usual_settings(arch, 120) | {"epochs": 2})
    model = trained(x, y, 2, recipe, radius=2)[0]
    layers = genbound.operator_norms(model, (2, 10, 7)).layers
    assert [layer.norm_upper for layer in layers[:-1]] == pytest.approx([1] * 6, abs=1e-5)
    assert (radii_of(model, (x, y)) > 2).mean() > 0.9


def test_a_stored_layer_computes_what_it_did_in_training():
    layer = zoo.build("orthogonal-cnn:8", (1, 8, 8), 2).conv1b
    twin, x = _Reparametrized(layer, 3.0, orthogonal=True), torch.randn(5, 8, 4, 4) + 1
    for parameter in twin.parameters():
        parameter.data += torch.randn_like(parameter)
    expected = twin(x)
    twin.store_in(layer)
    torch.testing.assert_close(layer(3 * x), 3 * expected, atol=1e-3, rtol=1e-3)


def test_the_loss_certifies_more_rows_than_cross_entropy():
    """The first feature never errs but is tiny. Only the second can be robust."""
    y = torch.arange(400) % 2
    x = torch.stack([0.3 * (2 * y - 1), 2 * (2 * y - 1) + torch.randn(400)], 1)

    def uncertified(robust):
        model = zoo.build("mlp:8", (2,), 2)
        loss = RobustLoss(model, (2,), 0.8, warmup=100) if robust else None
        fit(model, x, y, Settings(epochs=25, lr=0.1), loss=loss)
        return (radii_of(model, (x, y)) <= 0.8).mean()

    assert uncertified(True) < 0.15 < 0.3 < uncertified(False)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([genbound.Normalize(), nn.Linear(2, 2)], "normalises"),
        ([nn.Linear(2, 2), nn.Tanh()], "ends in a dense layer"),
        ([nn.Linear(2, 2), nn.Softmax(1)], "Return the logits"),
    ],
)
def test_the_loss_refuses_a_model_that_it_cannot_serve(layers, message):
    with pytest.raises(genbound.InputError, match=message):
        RobustLoss(nn.Sequential(*layers), (2,), 1.0)
