"""Sampled noise stays inside what the PAC-Bayes proofs allow it, and not inside much less."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from genbound import theory
from genbound.theory import LayerShape, Step, _complexity
from tests.theory.graphs import dense, graph, relu
from tests.theory.profiles import forward

DRAWS, EPSILON = 2000, 0.1


def lemma_ratios():
    """Moves of a ReLU chain's output over Lemma 3.4's bound: random, and then the worst case."""
    rng, ratios = np.random.default_rng(0), []
    for trial in range(200):
        depth = rng.integers(1, 7)
        weights, noise, x = *rng.normal(size=(2, depth, 4, 4)), rng.normal(size=(1, 4))
        if trial % 10 == 0:
            weights = noise = np.tile(np.eye(4), (depth, 1, 1))
            x = abs(x)
        norms = np.linalg.norm(weights, 2, axis=(1, 2))
        sizes = norms / depth * rng.uniform(0.9, 1, depth)
        noise = noise * (sizes / np.linalg.norm(noise, 2, axis=(1, 2)))[:, None, None]
        moved = np.linalg.norm(forward(weights + noise, None, x) - forward(weights, None, x))
        ratios.append(moved / theory.perturbation_bound(norms, sizes, np.linalg.norm(x)))
    return np.array(ratios)


def test_the_perturbation_lemma_holds_and_would_not_without_its_e():
    assert 1 / math.e < lemma_ratios().max() <= 1


def test_tropps_tail_holds_only_if_h_is_the_longer_side():
    norms = np.linalg.norm(np.random.default_rng(0).normal(size=(500, 2, 100)), 2, axis=(1, 2))
    assert all(np.mean(norms > t) <= theory.tropp_tail(t, 100, 1) for t in range(60))
    assert np.mean(norms > 9) > theory.tropp_tail(9, 2, 1)


def conv(name, source, channels=4, groups=2, bias=True):
    """3 × 3 with padding 1, from 4 channels of 6 × 6."""
    parameters = channels * (4 // groups * 9 + bias)
    shape = LayerShape(144, channels * 36, channels, groups, 36, 9, bias, parameters)
    return Step(name, "affine", (source,), channels * 36, shape)


def linear(layer, weight, x):
    if layer.positions == 1:
        return weight @ x
    return functional.conv2d(x.reshape(1, 4, 6, 6), weight, padding=1, groups=layer.groups).ravel()


def run(network, parameters, x):
    values, parameters = [], iter(parameters)
    for step in network.steps:
        incoming = [values[i] for i in step.inputs]
        if step.layer:
            weight, bias = next(parameters)
            bias = bias.repeat_interleave(step.layer.positions) * step.layer.has_bias
            x = linear(step.layer, weight, incoming[0]) + bias
        elif step.kind == "sum":
            x = sum(incoming)
        elif step.kind == "concat":
            x = torch.cat(incoming)
        elif step.name == "pool":
            x = functional.max_pool2d(incoming[0].reshape(-1, 6, 6), 3, 2).ravel()
        elif step.kind == "fixed":
            x = incoming[0].relu() if step.name == "relu" else incoming[0]
        values.append(x)
    return x


def escapes(network, described=None, size=1.0, sigma=0.05):
    """The share of draws that move the output by more than Δ, or lower a margin by more than λΔ."""
    x = torch.ones(network.steps[0].size, dtype=torch.float64)  # The worst input for patches.
    parameters, norms, biases = [], [], []
    for layer in network.layers:
        shape = (layer.inputs,) if layer.positions == 1 else (4 // layer.groups, 3, 3)
        weight = size * torch.randn(layer.channels, *shape, dtype=torch.float64) / 4
        parameters.append((weight, size * torch.randn(layer.channels, dtype=torch.float64)))
        matrix = torch.stack([linear(layer, weight, e) for e in torch.eye(layer.inputs).double()])
        norms.append(float(torch.linalg.matrix_norm(matrix, 2)))
        biases.append(float(parameters[-1][1].norm()) * math.sqrt(layer.positions))

    draws = [[p + sigma * torch.randn(DRAWS, *p.shape) for p in pair] for pair in parameters]
    moved = torch.vmap(lambda each: run(network, each, x))(draws) - run(network, parameters, x)
    noise = _complexity.even_noise(described or network, np.log(norms), np.log(biases), EPSILON, np)
    shift = noise.log_shift(np.full(len(norms), math.log(sigma)), np.log(float(x.norm())))
    if network.steps[-1].layer and network.layers[-1].positions == 1:
        fall = moved[:, 1:].amax(1) - moved[:, 0] if network.outputs > 1 else moved[:, 0]
    else:
        fall = math.sqrt(2) * moved.norm(dim=1)
    return float((fall > math.exp(shift)).double().mean())


NETWORKS = {
    "one output": graph(9, dense("head", 0, 9, 1, bias=False)),
    "two logits": graph(9, dense("head", 0, 9, 2)),
    "ten logits": graph(9, dense("head", 0, 9, 10)),
    "wide": graph(9, dense("layer", 0, 9, 300), Step("copy", "fixed", (1,), 300)),
    "convolution": graph(144, conv("conv", 0, channels=32, groups=1, bias=False)),
    "groups": graph(144, conv("conv", 0, channels=32, groups=4)),
    "chain": graph(9, dense("a", 0, 9, 20), relu("relu", 1, 20), dense("head", 2, 20, 3)),
    "branches": graph(
        144,
        conv("stem", 0),
        relu("relu", 1, 144),
        conv("branch", 2, groups=4),
        Step("add", "sum", (1, 3), 144),
        Step("join", "concat", (4, 0), 288),
        Step("pool", "fixed", (5,), 32, lipschitz=2.0, sign_tests=32 * 36),
        dense("head", 6, 32, 5),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("size", [1.0, 1e-6])  # With tiny weights, noise acts on noise.
def test_noise_stays_inside_delta(name, size):
    standard_error = math.sqrt(EPSILON * (1 - EPSILON) / DRAWS)
    assert escapes(NETWORKS[name], size=size) <= EPSILON + 3 * standard_error


@pytest.mark.parametrize(
    ("name", "factor"),
    [("one output", 1.3), ("two logits", 1.3), ("ten logits", 1.3), ("wide", 1.2)],
)
def test_a_slightly_smaller_delta_is_caught(name, factor, monkeypatch):
    gain = _complexity.Noise.log_gain
    monkeypatch.setattr(_complexity.Noise, "log_gain", lambda *a: gain(*a) - math.log(factor))
    assert escapes(NETWORKS[name]) > 1.4 * EPSILON


@pytest.mark.parametrize("wrong", [{"overlap": 3}, {"groups": 8}])
def test_a_miscounted_convolution_is_caught(wrong):
    network = NETWORKS["convolution"]
    step = network.steps[1]
    described = graph(144, replace(step, layer=replace(step.layer, **wrong)))
    assert escapes(network, described) > 2 * EPSILON
