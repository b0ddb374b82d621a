"""`analyze` from end to end."""

import copy
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import genbound
from genbound import InputError, theory
from tests.analysis.known_error import evaluate
from tests.models.examples import EXAMPLES, Net


def task(n, flip=0.1, seed=0):
    """Points on a circle with noisy labels, on which `halfplane` errs with probability `flip`."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    angle = rng.uniform(-0.5, 0.5, n) + np.pi * (1 - y)
    return np.stack([np.cos(angle), np.sin(angle)], 1), y ^ (rng.random(n) < flip)


def halfplane():
    model = nn.Sequential(nn.Linear(2, 2, False), nn.ReLU(), nn.Linear(2, 1, False))
    model[0].weight.data = torch.tensor([[1.0, 0], [-1, 0]])
    model[2].weight.data = torch.tensor([[1.0, -1]])
    return model


def codes(report):
    return {note.code for note in report.warnings}


def test_every_bound_lies_between_the_true_error_and_one():
    report = genbound.analyze(halfplane(), task(400_000), task(5000, seed=1))
    assert len(report.bounds) == 7
    for name, bound in report.bounds.items():
        assert 0.1 < bound.value < 1 or (name, bound.value) == ("pac-bayes-spectral", 1)


def test_without_held_out_data_the_verdict_pays_for_choosing():
    model, data = halfplane(), task(20_000)
    report, shared = (genbound.analyze(model, data, delta=x) for x in (0.06, 0.01))
    assert [item.delta for item in report.deltas] == pytest.approx([0.01] * 6)
    least = min(bound.value for bound in shared.bounds.values())
    assert report.verdict.value == pytest.approx(least, abs=2e-3)  # Each δ draws its own noise.
    assert report.verdict.value > min(bound.value for bound in report.bounds.values())
    assert report.verdict.delta == 0.06


def test_held_out_bounds_for_each_class():
    x, y = task(500)
    report = genbound.analyze(halfplane(), holdout=(x, y), delta=0.1)
    wrong = (x[:, 0] > 0) != y
    assert report.verdict.value == pytest.approx(
        stats.beta.isf(0.1, wrong.sum() + 1, (~wrong).sum())
    )
    assert report.baseline_error == pytest.approx(min(y.mean(), 1 - y.mean()))
    for label, entry in enumerate(report.per_class):
        errors, n = wrong[y == label].sum(), (y == label).sum()
        assert (entry.n, entry.errors, entry.delta) == (n, errors, 0.05)
        assert entry.value == pytest.approx(stats.beta.isf(0.05, errors + 1, n - errors))


def test_a_last_batch_of_one_row_and_every_kind_of_model():
    x, y = map(torch.as_tensor, task(2049))
    errors = int(((x[:, 0] > 0) != y).sum())
    loader = DataLoader(TensorDataset(x, y), batch_size=64, shuffle=True)
    functions = [
        lambda x: x[:, 0],
        lambda x: x[:, :1].sigmoid(),
        lambda x: x.astype("f8") @ np.array([[-1, 1], [0, 0]]),
        lambda x: (x[:, 0] > 0).long(),
    ]
    for model in (halfplane(), *functions):
        assert genbound.analyze(model, holdout=loader).holdout.errors == errors
    names = np.array(["west", "east"])
    named = genbound.analyze(lambda x: names[1 * (x.numpy()[:, 0] > 0)], holdout=(x, names[y]))
    assert named.holdout.errors == errors


@pytest.mark.parametrize("offset", [0, 1e6], ids=["ordinary", "cancelling"])
def test_margins_are_lower_bounds_with_the_exact_sign(offset):
    model = nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 2)).double()
    model[2].weight.data[1] = model[2].weight.data[0] + 1e-4 * torch.randn(30)
    model[2].bias.data.zero_()
    model[0].bias.data -= offset * model[0].weight.data.sum(1)
    x, y = torch.randn(5000, 20, dtype=torch.float64) + offset, torch.arange(5000) % 2
    exact = (model(x).diff(dim=1)[:, 0] * (2 * y - 1)).detach().numpy()
    profile = evaluate(model, (x, y)).profile
    assert np.array_equal(profile.margins > 0, exact > 0)
    assert (exact - 1e-3 < profile.margins).all() and (profile.margins <= exact + 1e-12).all()
    assert (profile.input_norms >= x.norm(dim=1).numpy()).all()


def test_a_tie_is_an_error():
    x, y = np.zeros((10, 2)), np.arange(10) % 2
    assert genbound.analyze(halfplane(), holdout=(x, y)).holdout.errors == 10


@pytest.mark.parametrize(("gain", "depth"), [(1e-9, 40), (1e3, 200)])
def test_many_layers_give_finite_logarithms(gain, depth):
    layers = [nn.Linear(2, 2, dtype=torch.float64) for _ in range(depth)]
    for layer in layers:
        layer.weight.data = torch.tensor([[1.0, 0], [0, 0]]).double()
        layer.weight.data[1, 1], layer.bias.data[:] = -gain, 0
    layers[0].weight.data = torch.tensor([[-1.0, 0], [0, 0]]).double()
    layers[0].bias.data[0], layers[-1].bias.data[0] = 2, -2
    model = nn.Sequential(*(x for layer in layers for x in (layer, nn.ReLU())))[:-1]
    report = genbound.analyze(model, task(300))
    expected = (depth - 1) * max(0, math.log10(gain))
    assert expected - 0.2 < report.log10_lipschitz_upper < expected + 0.01
    assert (report.lipschitz_upper is None) == (gain > 1)
    assert report.bounds.pop("pac-bayes-sharpness").value == 1
    assert all(math.isfinite(bound.log10_uncapped) for bound in report.bounds.values())
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_norm_that_overflows_leaves_the_bounds_that_need_no_norm():
    x, y = task(300)
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2)).double()
    model[2].weight.data *= 1e200
    assert "vc" in genbound.analyze(model, (x, y)).bounds


def test_distances_are_from_the_initialisation_and_nothing_learned_enters_it():
    def make():
        return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2)).eval()

    model, init = make(), make()
    for network in (model, init):
        network[0].running_var.fill_(0.25 - network[0].eps)
    first, last = evaluate(model, task(50), init=init).profile.norms
    for norms, index, gain in ((first, 1, 2), (last, 3, 1)):
        weight, bias = (
            gain * model[index].weight - init[index].weight,
            model[index].bias - init[index].bias,
        )
        moved = torch.cat([weight, bias[:, None]], 1)
        assert norms.distance == pytest.approx(moved.norm().item(), rel=1e-5)
        assert norms.row_distance == pytest.approx(moved.norm(dim=1).sum().item(), rel=1e-5)


def test_an_initialisation_that_has_seen_the_data():
    model, data = halfplane(), task(1000)
    near = copy.deepcopy(model)
    with pytest.raises(InputError, match="init= is the trained model itself"):
        genbound.analyze(model, data, init=near, assume="suspicious-init")
    near[0].weight.data *= 1.01
    with pytest.raises(InputError, match=r"within 5 %.*suspicious-init"):
        genbound.profile(model, data, init=near)
    near[0].weight.data *= 0.5  # It is as accurate as the model, which is no evidence.
    report = genbound.analyze(model, data, init=near)
    assert not report.warnings and "unseen-init" in {note.code for note in report.assumptions}
    with pytest.raises(InputError, match="init= has 1 layers"):
        genbound.analyze(model, data, init=nn.Linear(2, 2, False))


def test_an_initialisation_that_fits_the_training_rows_better_than_it_could_fit_new_ones():
    rng = np.random.default_rng(0)

    def checkpoints(width):
        x, y = rng.normal(size=(600, width)).astype("f4"), rng.integers(2, size=600)
        init, model = nn.Linear(width, 1, False), nn.Linear(width, 1, False)
        init.weight.data[0] = torch.tensor(np.linalg.lstsq(x[:300], 2.0 * y[:300] - 1)[0])
        model.weight.data = 2 * init.weight.data
        return {"model": model, "train": (x[:300], y[:300]), "init": init}, (x[300:], y[300:])

    with pytest.raises(InputError, match="right on 300 of 300"):
        genbound.analyze(**checkpoints(400)[0])
    arguments, holdout = checkpoints(100)
    with pytest.raises(InputError, match="chance does not explain"):
        genbound.analyze(**arguments, holdout=holdout)
    lucky, easy = halfplane(), task(300, flip=0)
    lucky[0].weight.data *= 0.5
    assert not genbound.analyze(halfplane(), easy, init=lucky).assumed


def test_copied_rows_are_refused_before_the_model_runs_and_an_override_is_shown():
    (x, y), calls = task(300), []

    def model(rows):
        calls.append(len(rows))
        return (rows[:, 0] > 0) * 1

    for arguments in ({"train": (x.repeat(10, 0), y.repeat(10))}, {"holdout": (x[:99], y[:99])}):
        with pytest.raises(InputError, match="copied-"):
            genbound.analyze(model, **{"train": (x, y)} | arguments)
    assert max(calls) < 10
    options = {"assume": "copied-from-train", "require": 0.5}
    report = genbound.analyze(model, (x, y), (x[:99], y[:99]), **options)
    assert report.passed and "copied-from-train" in str(report).splitlines()[1]
    assert not genbound.analyze(model, (x, y), (x[:99], y[:99]), strict=True, **options).passed


def test_swapped_samples_are_refused():
    seen, new = task(500, flip=0.3), task(500, flip=0.3, seed=1)
    model = KNeighborsClassifier(1).fit(*seen)
    assert genbound.analyze(model, seen, new).verdict.value > 0.3
    with pytest.raises(InputError, match="swapped-samples"):
        genbound.analyze(model, new, seen)


def patients(count, seed):
    """A tenth of the patients have one row, which is wrong. The others have many right ones."""
    x, y = task(count, flip=0, seed=seed)
    sizes = np.where(np.arange(count) % 10, 8, 1)
    table = pd.DataFrame(x, columns=["a", "b"]).assign(label=y ^ (sizes == 1))
    return table.assign(patient=seed * count + np.arange(count)).iloc[
        np.arange(count).repeat(sizes)
    ]


def test_with_groups_every_bound_is_above_the_average_error_over_groups():
    train, held, new = (patients(1500, seed) for seed in range(3))
    model = LogisticRegression().fit(train[["a", "b"]], train["label"])
    report = genbound.analyze(model, train, held, unlabelled=new, group="patient", label="label")
    assert {"holdout", "disagreement", "head", "vc"} <= set(report.bounds)
    assert all(bound.value > 0.1 for bound in report.bounds.values())
    assert (report.train.n, report.verdict.n, report.verdict.estimate) == (1500, 1500, 0.1)
    assert report.verdict.value < 0.12 and report.bounds["disagreement"].value < 0.2
    with pytest.raises(InputError, match="group"):
        genbound.analyze(model, train, label="label")
    pairs = [(x[["a", "b"]], x["label"]) for x in (train, held)]
    ids = {"train": train["patient"], "holdout": held["patient"]}
    assert genbound.analyze(model, *pairs, group=ids).verdict == report.verdict
    with pytest.raises(InputError, match="groups of every sample"):
        genbound.analyze(model, *pairs, group=ids["train"])


def test_the_lipschitz_constant_is_for_the_input_as_it_is_stored():
    model = nn.Linear(2, 2)
    exact = torch.linalg.matrix_norm(model.weight, 2).item() / 0.25
    assert exact <= genbound.analyze(model, task(50), std=0.25).lipschitz_upper < 1.001 * exact


def test_warnings():
    model = halfplane()
    assert not codes(genbound.analyze(model, task(300), task(300, seed=1)))
    assert {"near-chance", "above-baseline"} <= codes(genbound.analyze(model, task(300, 0.5)))
    pixels = np.random.default_rng(0).integers(256, size=(20, 8, 8)), np.arange(20) % 2
    for scale in (None, 1 / 255):
        report = genbound.analyze(nn.Linear(64, 2), holdout=pixels, scale=scale)
        assert ("unscaled-bytes" in codes(report)) == (scale is None)


def test_a_random_model_is_said_to_be_so():
    model = Net(lambda m, x: nn.functional.dropout(m.fc(x), 0.5), fc=nn.Linear(2, 2))
    first, second = (genbound.analyze(model, holdout=task(300), seed=3) for _ in range(2))
    assert "random-model" in codes(first)
    assert first.holdout == second.holdout


def test_vc_of_a_module_equals_that_of_its_widths():
    model = nn.Sequential(nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, 2))
    graph = genbound.profile(model, task(10)).graph
    assert theory.log_growth(graph, 1000) == theory.log_growth(theory.dense_graph([2, 5, 2]), 1000)


@pytest.mark.parametrize("name", EXAMPLES)
def test_cuda_gives_the_same_report(name, cuda):
    model, shape = EXAMPLES[name]()
    data = torch.randn(300, *shape), torch.arange(300) % 3
    init = EXAMPLES[name]()[0]
    here = genbound.analyze(model, data, init=init, gamma=1)
    for there in (
        genbound.analyze(model, data, init=init, gamma=1, device=cuda),
        genbound.analyze(model.to(cuda), data, init=init, gamma=1),
    ):
        assert there.train == here.train
        assert there.log10_lipschitz_upper == pytest.approx(here.log10_lipschitz_upper, abs=0.02)
