import copy
import itertools
import math

import pytest
import torch
from torch import nn

from genbound import BoundLoss, InputError, Tracker, analyze
from genbound._models.torch.zoo import build
from genbound._train.loop import Settings, fit
from genbound._train.train import TrainingRecipe
from tests.training.tasks import blobs, conv_bn, error, trained


@pytest.mark.parametrize(
    ("bound", "arch", "no_bias", "slack"),
    [
        ("frobenius", "mlp:8", True, 0.04),
        ("frobenius", "mlp:8", False, 0.04),
        ("pac-bayes-margin", "linear", True, 0.1),
        ("covering", "linear", True, 0.15),
        ("pac-bayes-sharpness", "mlp:8", False, 0.03),
    ],
)
def test_analyze_confirms_the_loss(bound, arch, no_bias, slack):
    x, y = blobs(20_000, size=3, spread=0.2)
    recipe = TrainingRecipe(
        arch=arch, no_bias=no_bias, regularize="bound", bound=bound, lr=0.05, batch_size=1000
    )
    model = build(arch, (3,), 2, bias=not no_bias)
    init = copy.deepcopy(model)
    criterion = BoundLoss(model, (3,), len(x), bound=bound, init=init, warmup=50)
    losses = fit(model, x, y, recipe, loss=criterion)
    proved = analyze(model, (x, y), init=init).bounds[bound].value
    assert error(model, *blobs(5000, size=3, spread=0.2, seed=1)) < proved
    assert proved == pytest.approx(losses[-1], abs=slack)


@pytest.mark.parametrize("bound", ["covering", "pac-bayes-margin"])
def test_a_strength_lowers_a_vacuous_bound(bound):
    x, y = blobs(1000, classes=4, size=32)

    def uncapped(**options):
        recipe = TrainingRecipe(arch="mlp:32,32", epochs=20, lr=0.05, **options)
        model, init = trained(x, y, 4, recipe)
        assert error(model, x, y) < 0.15
        return analyze(model, (x, y), init=init).bounds[bound].log10_uncapped

    assert uncapped(regularize="bound", bound=bound, strength=0.1) < uncapped() - math.log10(1.5)


@pytest.mark.parametrize("bound", ["covering", "pac-bayes-margin", "pac-bayes-sharpness"])
def test_gradients_are_finite_at_the_initialisation_under_autocast(bound):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2), nn.LogSoftmax(1))
    criterion = BoundLoss(model, (3,), 100, bound=bound, init=copy.deepcopy(model), warmup=0)
    with torch.autocast("cpu", torch.bfloat16):
        criterion(*blobs(10, size=3)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_model_that_does_not_suit_is_refused():
    with pytest.raises(InputError, match="needs two classes"):
        BoundLoss(nn.Linear(3, 3), (3,), 100)
    with pytest.raises(InputError, match="Return the logits"):
        BoundLoss(nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), (3,), 100)


def test_the_tracker_records_plain_floats_and_leaves_training_alone():
    (x, y), model = blobs(300), build("mlp:8", (8,), 2)
    init, untracked = copy.deepcopy(model), copy.deepcopy(model)
    tracker, settings = Tracker(model, (x, y), init=init), Settings(epochs=2, lr=0.05)
    tracker()
    ends_an_epoch = itertools.cycle([False, False, True])
    fit(model, x, y, settings, after_step=lambda: next(ends_an_epoch) and tracker())
    fit(untracked, x, y, settings)
    assert torch.equal(model.fc1.weight, untracked.fc1.weight)

    first, _, last = tracker.history
    assert "bound/vc" in first
    assert "bound/covering" not in first
    assert {type(value) for value in last.values()} == {float}
    logits = model(x).detach()
    margins = (logits[:, 1] - logits[:, 0]) * (2 * y - 1)
    assert last["train_error"] == pytest.approx(error(model, x, y))
    assert last["margin/p10"] == pytest.approx(margins.quantile(0.1).item(), abs=1e-3)
    assert last["norm/fc1"] == pytest.approx(torch.linalg.svdvals(model.fc1.weight)[0].item(), 1e-3)
    assert last["bound/covering"] == 1 < 10 ** last["log10_uncapped/covering"]
    with pytest.raises(InputError, match="deepcopy"):
        Tracker(model, (x, y), init=model)
    with pytest.raises(InputError, match="no longer held out"):
        Tracker(model, (x, y), holdout=(x, y))


def test_cuda_bound_loss_equals_the_cpus(cuda):
    model, init, x, y = conv_bn(), conv_bn(), torch.randn(9, 2, 5, 5), torch.arange(9) % 3
    expected = BoundLoss(model, (2, 5, 5), 100, bound="covering", init=init)(x, y).item()
    criterion = BoundLoss(model.to(cuda), (2, 5, 5), 100, bound="covering", init=init)
    assert criterion(x.to(cuda), y.to(cuda)).item() == pytest.approx(expected, rel=0.01)
