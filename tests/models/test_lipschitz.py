"""The whole network's Lipschitz constant, from above and below."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import genbound
from genbound._network.dense_norm import log_chain_bound
from tests.models.examples import ONE_LIPSCHITZ, Net


def orthogonal(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight)
    return layer


def steepest_pattern(weights):
    """Each choice of slopes 0 and 1 is a network that the chain bound must cover."""
    choices = [itertools.product([0.0, 1.0], repeat=len(weight)) for weight in weights[:-1]]
    products = []
    for slopes in itertools.product(*choices):
        product = weights[0]
        for kept, weight in zip(slopes, weights[1:], strict=True):
            product = weight * np.array(kept) @ product
        products.append(product)
    return np.linalg.norm(np.array(products), 2, axis=(1, 2)).max()


def published_recursion(weights):
    metric = np.eye(weights[0].shape[1])
    for weight in weights:
        spread = weight @ np.linalg.inv(metric) @ weight.T
        top = np.linalg.eigvalsh(spread)[-1]
        metric = 2 / top * np.eye(len(weight)) - spread / top**2
    return math.sqrt(top)


@given(st.lists(st.integers(1, 3), min_size=3, max_size=5), st.integers(0, 999), st.booleans())
def test_the_chain_bound_covers_every_pattern_of_slopes(widths, seed, positive):
    generator = np.random.default_rng(seed)
    weights = [generator.normal(size=(m, d)) for d, m in itertools.pairwise(widths)]
    weights = [np.abs(weight) if positive else weight for weight in weights]
    tensors = [torch.from_numpy(weight) for weight in weights]
    plain = log_chain_bound(tensors)
    assert math.exp(plain) == pytest.approx(published_recursion(weights), rel=1e-6)
    for stretch in (1, 1.6):
        assert steepest_pattern(weights) <= math.exp(log_chain_bound(tensors, stretch))
    huge = log_chain_bound([weight * 1e200 for weight in tensors])
    assert huge == pytest.approx(plain + len(tensors) * math.log(1e200), abs=1e-6)


@pytest.mark.parametrize(
    ("activation", "saves"),
    [(nn.ReLU(), True), (nn.Sigmoid(), True), (nn.LeakyReLU(-1.0), False), (nn.GELU(), False)],
)
def test_only_rising_activations_get_the_chain_bound(activation, saves):
    model = nn.Sequential(nn.Linear(6, 8), activation, nn.Linear(8, 3))
    norms = genbound.operator_norms(model, (6,))
    slope = {nn.Sigmoid: 0.25, nn.GELU: 1.13}.get(type(activation), 1)
    product = slope * math.prod(layer.norm_upper for layer in norms.layers)
    assert (norms.lipschitz_upper < 0.99 * product) == saves
    assert 0.3 * norms.lipschitz_upper < norms.lipschitz_lower < norms.lipschitz_upper


@pytest.mark.parametrize("name", ONE_LIPSCHITZ)
def test_a_1_lipschitz_network_reads_1(name):
    block = Net(ONE_LIPSCHITZ[name])
    width = block(torch.zeros(1, 8)).shape[1]
    layers = [x for _ in range(3) for x in (block, orthogonal(width, 8))]
    norms = genbound.operator_norms(nn.Sequential(orthogonal(8, 8), *layers), (8,))
    assert norms.lipschitz_lower <= norms.lipschitz_upper <= 1.00001
    assert norms.lipschitz_lower > (0.999 if "MaxMin" in name or "Sort" in name else 0.1)


def test_the_maximum_of_two_branches_can_be_steeper_than_either():
    def forward(m, x):
        y = m.fc(x)
        return torch.maximum(m.a(y), m.b(y))

    model = Net(forward, fc=orthogonal(1, 1), a=nn.Linear(1, 2), b=nn.Linear(1, 2))
    for layer, weight in ((model.a, [1.0, 0.0]), (model.b, [0.0, 1.0])):
        layer.weight.data, layer.bias.data = torch.tensor(weight)[:, None], 9 * torch.tensor(weight)
    norms = genbound.operator_norms(model, (1,))
    assert (norms.lipschitz_lower, norms.lipschitz_upper) == pytest.approx((2**0.5,) * 2, rel=1e-4)


def test_each_theorem_covers_a_sort_or_says_that_it_does_not():
    model = nn.Sequential(nn.Linear(5, 8), Net(ONE_LIPSCHITZ["MaxMin"]), nn.Linear(8, 2))
    with torch.inference_mode():
        report = genbound.analyze(model, (torch.randn(40, 5), torch.arange(40) % 2))
    assert "ReLU" in report.not_applicable["frobenius"]
    assert {"vc", "pac-bayes-spectral", "pac-bayes-margin", "covering"} <= set(report.bounds)
    assert 0 < report.lipschitz_lower <= report.lipschitz_upper


@pytest.mark.parametrize(("name", "most"), [("mnist_mlp_logsoftmax", 37), ("mnist_relu_3x50", 31)])
def test_trained_networks_get_a_bound_below_the_product(name, most, shared):
    norms = genbound.operator_norms(shared / "models" / f"{name}.onnx")
    assert most / 4 < norms.lipschitz_lower < norms.lipschitz_upper < most
