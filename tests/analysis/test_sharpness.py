"""`pac-bayes-sharpness`: coverage on tasks of known error."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import genbound
from genbound._analyze import sharpness
from genbound._network.margins import margins
from genbound.theory._sharpness import NoiseCosts
from tests.analysis.known_error import evaluate
from tests.analysis.test_sharpness_proof import linear
from tests.theory.test_soundness import DELTA, fails_too_often


def ties(rng):
    """One output, which is zero on three rows in ten."""
    x = torch.tensor([[1.0, 0]] * 4 + [[-1.0, 0]] * 3 + [[0, 1.0]] * 3)
    y = torch.tensor([1] * 4 + [0] * 6)
    return x, y, rng.integers(10, size=4000), linear([[1.0, 0]])


def memorised(rng):
    """One row in ten has a random label, which the model learns by heart."""
    cells, labels = 400, np.tile(np.arange(4), 400)
    easy = np.tile(labels, 9)
    x = torch.eye(cells + 4)[np.append(cells + easy, np.repeat(np.arange(cells), 4))]
    y, rows = torch.tensor(np.append(easy, labels)), rng.integers(10 * len(labels), size=1500)
    return x, y, rows, linear((torch.eye(4)[y[rows]].T @ x[rows]).clamp(max=1))


def sorted_with_biases(rng):
    """A hidden layer on overlapping classes, with the rows that it gets wrong stored last."""
    x = torch.linspace(2, 4, 500)[:, None]
    y = (x[:, 0] > 3).long() ^ (torch.arange(500) % 8 == 0)
    rows = rng.integers(500, size=10_000)
    middle = float(x[rows].mean())
    hidden = linear([[-8.0], [8.0]], [8 * middle, -8 * middle])
    model = nn.Sequential(hidden, nn.ReLU(), linear(torch.eye(2), 0.1))
    return x, y, rows[np.argsort(-margins(model(x), y).detach().numpy()[rows])], model


def deep(rng):
    """A convolution before two dense layers, on inputs whose norms vary."""
    line = torch.linspace(-1, 1, 400)[:, None, None]
    x = line**3 + line.sign()
    y = (x[:, 0, 0] > 0).long() ^ (torch.arange(400) % 10 == 0)
    conv = nn.Conv1d(1, 1, 1, bias=False)
    conv.weight.data.fill_(1)
    tail = linear([[-1.0], [1.0]]), nn.Tanh(), linear(torch.eye(2))
    model = nn.Sequential(conv, nn.LeakyReLU(0.9), nn.AvgPool1d(2), nn.Flatten(), *tail)
    return x.repeat(1, 1, 2), y, rng.integers(400, size=3000), model


def rounded(rng):
    """In float32 a large bias wipes out three margins in ten, which exact arithmetic keeps."""
    x, y = torch.tensor([[1.0]] * 3 + [[1e6]] * 3 + [[-1e6]] * 4), torch.tensor([1] * 6 + [0] * 4)
    return x, y, rng.integers(10, size=4000), linear([[-1.0], [1.0]], 1e8)


def runs(task, count=4):
    """The bound and the true error, where the data is uniform on the task's rows."""
    found = []
    for seed in range(count):
        x, y, rows, model = task(np.random.default_rng(seed))
        counted = sharpness.Sharpness(evaluate(model, (x[rows], y[rows])), DELTA, 0)
        truth = float((margins(model(x), y) <= 0).double().mean())
        found.append((counted.bound(DELTA).value, truth))
    return np.array(found).T


@pytest.mark.parametrize(
    ("task", "slack"),
    [(ties, 0.08), (memorised, 0.6), (sorted_with_biases, 0.15), (deep, 0.15), (rounded, 0.2)],
)
def test_the_bound_holds_and_is_not_far_off(task, slack):
    values, truths = runs(task)
    assert (truths < values).all() and (values < truths + slack).all()


@pytest.mark.parametrize(
    ("task", "dropped"), [(ties, {"divisor": 1}), (memorised, {"kl": 0, "price": 0})]
)
def test_a_dropped_term_is_caught(task, dropped, monkeypatch):
    priced = NoiseCosts.priced

    def broken(*arguments):
        found = priced(*arguments)
        return found._replace(**{name: 0 * found.kl + x for name, x in dropped.items()})

    monkeypatch.setattr(NoiseCosts, "priced", broken)
    assert fails_too_often(*runs(task))


def test_the_seed_sets_the_noise_and_the_model_is_left_alone():
    x, y, rows, model = sorted_with_biases(np.random.default_rng(0))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    first, again, other = (
        genbound.analyze(model, (x[rows], y[rows]), seed=seed).bounds["pac-bayes-sharpness"]
        for seed in (0, 0, 1)
    )
    assert first == again and 0 < abs(first.value - other.value) < 0.005
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before)


def test_a_hopeless_count_is_skipped_and_keeps_its_share_of_delta(monkeypatch):
    monkeypatch.setattr(sharpness.Sharpness, "_refine", None)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(100, 50), nn.ReLU(), nn.Linear(50, 2))
    x = torch.randn(200, 100)
    report = genbound.analyze(model, (x, model(x).argmax(1)))
    bound = report.bounds["pac-bayes-sharpness"]
    assert (bound.value, bound.terms["passes"]) == (1, 0)
    assert 10**bound.log10_samples_needed > 200
    assert "pac-bayes-sharpness was skipped" in str(report)
    assert any("pac-bayes-sharpness" in item.purpose for item in report.deltas)
