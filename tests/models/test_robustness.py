"""Certified radii: exact for a linear model, and never beaten by an attack."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import genbound
from genbound._data.examples import Preprocessing
from genbound._network import lipschitz as robustness
from genbound._network.onnx_writer import to_onnx
from tests.models.attack import attack, radii_of

STD = (0.5, 4.0, 1.0, 0.1, 2.0, 30.0)


def rows(n=60, shape=(6,)):
    return torch.randn(n, *shape, generator=torch.Generator().manual_seed(1))


def exact_distances(scores, x, y):
    """From each row to the nearest boundary of an affine function, or 0 if the row is wrong."""
    size = x.shape[1]
    matrix = (scores(np.eye(size)) - scores(np.zeros((1, size)))).T
    leads = np.take_along_axis(scores(x), y[:, None], 1) - scores(x)
    with np.errstate(invalid="ignore"):
        distances = leads / np.linalg.norm(matrix[y, None] - matrix, axis=2)
    return np.nanmin(distances, 1).clip(0)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_linear_pipeline_gets_its_exact_distances(classes):
    x = rows(200).double().numpy() * STD + 50
    y = (x[:, :classes] / STD[:classes] - 50 / np.array(STD[:classes])).argmax(1)
    y[:classes] = range(classes)
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, y)

    def scores(x):
        found = model.decision_function(x)
        return found if classes > 2 else np.column_stack([0 * found, found])

    assert radii_of(model, (x, y)) == pytest.approx(exact_distances(scores, x, y), abs=1e-7)


@pytest.mark.parametrize("inside_the_file", [False, True])
def test_radii_are_in_the_units_of_the_stored_data(tmp_path, inside_the_file):
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3), nn.Softmax(1))
    options = {"scale": 0.25, "mean": 1.0, "std": STD}

    def scores(x):
        return model[:2](torch.tensor((x * 0.25 - 1) / STD).float()).detach().double().numpy()

    x = 4 + rows().numpy() * np.float32(STD) * 4
    y = scores(x).argmax(1)
    y[:3] = range(3)
    if inside_the_file:
        path = tmp_path / "m.onnx"
        path.write_bytes(to_onnx(model, (6,), preprocessing=Preprocessing.parse(**options)))
        found = radii_of(path, (x, y))
    else:
        found = radii_of(model, (x, y), **options)
    exact = exact_distances(scores, x, y)
    assert (found <= exact).all()
    assert found == pytest.approx(exact, rel=1e-3, abs=1e-3)


def test_a_threshold_moves_the_boundary():
    model = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())
    model[0].weight.data[:], model[0].bias.data[:] = 2, 0
    x, y = np.float32([[-1], [0.2], [3]]), np.array([0, 0, 1])
    boundary = np.log(0.8 / 0.2) / 2
    found = radii_of(model, (x, y), threshold=0.8)
    assert found == pytest.approx(abs(x[:, 0] - boundary), abs=1e-3)


def test_saturated_sigmoids_cannot_be_pushed_into_a_tie():
    """The logits stay 3 apart everywhere, but in float32 both outputs are 1 from x = 20 on."""
    model = nn.Sequential(nn.Linear(1, 2), nn.Sigmoid())
    model[0].weight.data[:], model[0].bias.data[:] = 1, torch.tensor([0.0, 3.0])
    assert model(torch.tensor([[20.0]])).tolist() == [[1, 1]]
    found = radii_of(model, (np.float32([[0], [1]]), np.array([1, 0])))
    assert 5 < found[0] < 20


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 3, 1)

    def forward(self, x):
        return self.second(x + self.first(x).tanh()).mean((2, 3))


NETWORKS = {
    "chain": lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 3), nn.ReLU(), nn.Linear(3, 3)),
    "last relu": lambda: nn.Sequential(nn.Flatten(), nn.Linear(32, 2), nn.Softplus()),
    "residual": Residual,
}


def broken_rows(model):
    x = rows(shape=(2, 4, 4))
    y = model(x).argmax(1)
    radii = radii_of(model, (x, y), classes=list(range(model(x).shape[1])))
    assert np.median(radii) > 0
    attacked, labels = attack(model, x, y, radii)
    return int((model(attacked).argmax(1) != labels).sum())


@pytest.mark.parametrize("name", NETWORKS)
def test_an_attack_breaks_no_certified_row(name):
    assert broken_rows(NETWORKS[name]()) == 0


def test_the_attack_breaks_rows_if_the_constants_are_one_percent_too_small(monkeypatch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(32, 8), nn.LeakyReLU(-1), nn.Linear(8, 3))
    nn.init.orthogonal_(model[1].weight)
    assert broken_rows(model) == 0
    constants = robustness.pair_constants
    monkeypatch.setattr(robustness, "pair_constants", lambda network: 0.99 * constants(network))
    assert broken_rows(model) > 0


def test_a_step_without_a_constant_is_refused():
    model = nn.Sequential(genbound.Normalize(), nn.Linear(6, 2))
    with pytest.raises(genbound.InputError, match="normalising each example"):
        radii_of(model, (rows(), np.arange(60) % 2))
