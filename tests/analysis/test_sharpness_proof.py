"""`pac-bayes-sharpness`: each step of the proof, by simulation."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

import genbound
from genbound._analyze import sharpness
from genbound._network.layers import noisy_logits
from genbound._network.margins import margins
from genbound.theory import _sharpness, round_up
from genbound.theory._sharpness import NoiseCosts
from tests.analysis.known_error import evaluate

DRAWS = 20_000


def linear(weight, bias=None):
    weight = torch.as_tensor(weight, dtype=torch.float32)
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None)
    layer.weight.data = weight.clone()
    if bias is not None:
        layer.bias.data = torch.as_tensor(bias, dtype=torch.float32).expand(len(weight)).clone()
    return layer


def read(model, x):
    subject = evaluate(model.eval(), (x.repeat(8, *[1] * (x.ndim - 1)), [0, 1] * 4))
    return subject.network, sharpness.noise_costs(subject.network, subject.profile)


class Negated(nn.Module):
    def forward(self, x):
        return -x.mean(1, keepdim=True)


ONES, ZEROS, ABS = torch.ones(1, 16), torch.zeros(16, 1), nn.LeakyReLU(-1.0)
# Each ties at x = 1 with label 0, in the way that makes one term of the threshold nearly exact.
TIES = {
    "the last layer": (lambda: linear([[1.0], [1.0]], 0.0), [1.0]),
    "one output": (lambda: linear([[2.0]], -2.0), [1.0]),
    "units at their kink": (
        lambda: nn.Sequential(linear(ZEROS, 0.0), nn.ReLU(), linear(-ONES)),
        [1.0, 1e-6],
    ),
    "a unit that is on": (
        lambda: nn.Sequential(linear([[9.0]]), nn.ReLU(), linear([[1.0], [0.0]], [0.0, 9.0])),
        [1.0, 1e-6],
    ),
    "a slope above one": (
        lambda: nn.Sequential(linear(ZEROS), nn.LeakyReLU(3.0), linear(ONES)),
        [1.0, 1e-6],
    ),
    "a smooth kink": (
        lambda: nn.Sequential(linear(ZEROS), nn.SiLU(), linear(-ONES)),
        [50.0, 1e-6],
    ),
    "an early layer": (
        lambda: nn.Sequential(linear(ZEROS), ABS, linear(ONES), nn.ReLU(), linear([[-1.0]])),
        [1.0, 1e-6, 1e-6],
    ),
    "no dense ending": (lambda: nn.Sequential(linear(ZEROS), ABS, Negated()), [1.0]),
}


def chance_of_a_loss(name):
    """How often noise makes the tie a loss, and the least chance that the theorem claims."""
    build, sigmas = TIES[name]
    network, tolerance = read(build(), torch.ones(1, 1))
    epsilons = np.where(np.array(sigmas) < 1e-3, 1e-4, 0.2)
    posterior = tolerance.priced(np.log(sigmas), epsilons, np.log(round_up(1.001)))
    x, y = torch.ones(DRAWS, 1, dtype=torch.float64), torch.zeros(DRAWS, dtype=torch.int64)
    assert margins(network(x[:1]), y[:1]) == 0
    noise = torch.Generator().manual_seed(0)
    losses = sharpness.noisy_losses(network, network.enter(x), y, posterior, noise)
    return float(losses.double().mean()) + 3 * (0.25 / DRAWS) ** 0.5, float(posterior.divisor)


@pytest.mark.parametrize("name", TIES)
def test_an_error_is_a_loss_as_often_as_claimed_and_not_with_half_the_threshold(name, monkeypatch):
    chance, claimed = chance_of_a_loss(name)
    assert chance >= claimed > 0.79
    priced = NoiseCosts.priced

    def lowered(*arguments):
        found = priced(*arguments)
        return found._replace(log_thetas=found.log_thetas - np.log(3 if "smooth" in name else 2))

    monkeypatch.setattr(NoiseCosts, "priced", lowered)
    assert chance_of_a_loss(name)[0] < claimed


def test_the_rows_of_many_classes_are_covered_by_the_triangle_inequality(monkeypatch):
    rows, relu = np.random.default_rng(0).normal(size=(9, 5)), genbound.theory.dense_graph([1] * 3)
    exact = _sharpness.dense_last_layers(rows, relu.steps[2], np)
    monkeypatch.setattr(_sharpness, "_MOST_DIFFERENCES", 0)
    rough = _sharpness.dense_last_layers(rows, relu.steps[2], np)
    assert exact.spreads.max() <= rough.spreads.item() < 2 * exact.spreads.max()
    assert exact.drifts.max() <= rough.drifts.item() < 2 * exact.drifts.max()


def test_the_noise_and_the_kl_are_those_of_gaussian_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2)).double()
    x, sigmas = torch.ones(1, 1, 5, dtype=torch.float64), [0.7, 0.1]
    network, tolerance = read(model, x)
    drawn = noisy_logits(network, network.enter(x.expand(DRAWS, 1, 5)), sigmas)[0]
    means = {name: p.detach() for name, p in model.named_parameters()}
    weights = {
        name: p + sigmas[name[0] == "3"] * torch.randn(DRAWS, *p.shape) for name, p in means.items()
    }
    explicit = torch.vmap(lambda w: torch.func.functional_call(model, w, x)[0])(weights)
    assert torch.allclose(drawn.mean(0), explicit.mean(0), atol=0.02)
    assert torch.allclose(drawn.T.cov(), explicit.T.cov(), rtol=0.08, atol=0.01)

    kl = 0.0
    for layer, sigma in zip((model[0], model[3]), sigmas, strict=True):
        mean = nn.utils.parameters_to_vector(layer.parameters()).detach()
        tau = round_up(float(mean.square().mean() + sigma**2) ** 0.5)
        kl += float(kl_divergence(Normal(mean, sigma), Normal(0 * mean, tau)).sum())
    assert tolerance.priced(np.log(sigmas), np.full(2, 0.1), np.zeros(())).kl == pytest.approx(kl)
