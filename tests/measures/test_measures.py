"""The built-in measures, against values worked out from the weights by other means."""

import copy
import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch import nn

import genbound
from genbound._study.measures import MEASURES, PUBLISHED
from genbound._study.quantities import eigenvalues, tail_exponent


def labelled(model, *shape):
    x = torch.randn(*shape)
    with torch.no_grad():
        return x, model.eval()(x).argmax(1)


def moved(init):
    model = copy.deepcopy(init)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.5 * torch.randn_like(parameter)
    return model


def vector(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().double().numpy()


def arrays(layers, name="weight"):
    return [getattr(layer, name).detach().double().numpy() for layer in layers]


def line(weight, bias=None):
    model = nn.Linear(len(weight), 1, bias=bias is not None)
    model.weight.data = torch.tensor([weight])
    if bias is not None:
        model.bias.data.fill_(bias)
    return model


@pytest.fixture(scope="module")
def dense():
    torch.manual_seed(5)
    init = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 3))
    model = moved(init)
    data = labelled(model, 200, 4)
    return model, init, data, genbound.measures(model, data, init=init)


def test_weight_and_margin_measures(dense):
    model, init, (x, _), result = dense
    weights = arrays(model[::2])
    moves = [w - w0 for w, w0 in zip(weights, arrays(init[::2]), strict=True)]
    spec, fro, move_spec, move_fro = (
        np.array([np.linalg.norm(w, order) ** 2 for w in group])
        for group in (weights, moves)
        for order in (2, "fro")
    )
    top = model(x).topk(2).values.detach().double()
    gamma2 = float((top[:, 0] - top[:, 1]).sort().values[19]) ** 2
    shifts = [
        b - b0 for b, b0 in zip(*(arrays(m[::2], "bias") for m in (model, init)), strict=True)
    ]
    rows = [np.linalg.norm(np.c_[w, b], axis=1).sum() for w, b in zip(moves, shifts, strict=True)]
    expected = {
        "params": 25 + 36 + 21,
        "l2": np.linalg.norm(vector(model)),
        "l2_dist": np.linalg.norm(vector(model) - vector(init)),
        "param_norm": fro.sum(),
        "fro_dist": move_fro.sum(),
        "dist_spec_init": move_spec.sum(),
        "inverse_margin": 1 / gamma2,
        "fro_over_spec": (fro / spec).sum(),
        "log_spec_orig_main": np.log(spec.prod() * (fro / spec).sum() / gamma2),
        "log_spec_init_main": np.log(spec.prod() * (move_fro / spec).sum() / gamma2),
        "log_lipschitz": np.log(spec.prod()) / 2,
        "log_spectral_complexity": np.log(
            spec.prod() ** 0.5 * ((rows / spec**0.5) ** (2 / 3)).sum() ** 1.5
        ),
        "stable_rank": (fro / spec).mean(),
        "effective_depth": (25 + 61 + 82) / 82,
    }
    for name, norms in (("spec", spec), ("fro", fro)):
        for suffix, product in (("", norms.prod()), ("_over_margin", norms.prod() / gamma2)):
            expected[f"log_prod_of_{name}{suffix}"] = np.log(product)
            expected[f"log_sum_of_{name}{suffix}"] = np.log(3 * product ** (1 / 3))
    assert {name: result.measures[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_path_norm_is_the_sum_over_paths(dense):
    model, _, _, result = dense
    weights, total = arrays(model[::2]), 0.0
    for start in range(3):  # Paths begin at an input, or at the bias of a layer.
        first = np.c_[weights[0], model[0].bias.detach()] if start == 0 else None
        chain = [arrays(model[::2], "bias")[start][:, None] if start else first]
        chain += weights[start + 1 :]
        for path in itertools.product(range(chain[0].shape[1]), *(range(len(w)) for w in chain)):
            total += math.prod(w[path[i + 1], path[i]] ** 2 for i, w in enumerate(chain))
    found = result.measures
    assert found["path_norm"] == pytest.approx(total)
    assert found["path_norm_over_margin"] == pytest.approx(total * found["inverse_margin"])


def test_pac_bayes_measures_follow_from_their_sigmas(dense):
    model, init, _, result = dense
    found, w = result.measures, vector(model)
    move = w - vector(init)
    sigma, relative = found["pacbayes_flatness"] ** -0.5, found["pacbayes_mag_flatness"] ** -0.5
    for name, v in (("orig", w), ("init", move)):
        plain = v @ v / (4 * sigma**2) + np.log(200 / sigma) + 10
        ratios = (1e-6 + (relative**2 + 1) * (v @ v) / 82) / (1e-6 + relative**2 * move**2)
        assert found[f"pacbayes_{name}"] == pytest.approx(plain)
        assert found[f"pacbayes_mag_{name}"] == pytest.approx(
            np.log(ratios).sum() / 4 + np.log(200 / relative) + 10
        )


def test_sigmas_of_a_linear_model_against_the_gaussian_tail():
    w = np.array([3.0, -2.0, 0.5, 0.0, 1.0])
    x = np.random.default_rng(0).normal(size=(300, 5))
    only = ["pacbayes_flatness", "pacbayes_mag_flatness"]
    found = genbound.measures(line(w.tolist()), (x, x @ w > 0), only=only, draws=400).measures

    def exact(deviations):
        def excess(sigma):
            spread = np.linalg.norm(x * deviations(sigma), axis=1)
            return stats.norm.sf(np.abs(x @ w) / spread).mean() - 0.1

        return optimize.brentq(excess, 1e-3, 100)

    assert found[only[0]] ** -0.5 == pytest.approx(exact(lambda s: s), rel=0.08)
    assert found[only[1]] ** -0.5 == pytest.approx(exact(lambda s: np.hypot(s * w, 1e-3)), rel=0.08)


@pytest.mark.parametrize("radius", [0.2, 0.6])
def test_sharpness_nears_but_never_passes_an_exhaustive_search(radius):
    x = np.random.default_rng(0).normal(size=(1500, 1))
    y = x[:, 0] + 0.3 > 0
    angles = np.linspace(0, 2 * np.pi, 4000)
    scores = x * (1 + radius * np.cos(angles)) + 0.3 + radius * np.sin(angles)
    truth = ((scores > 0) != y[:, None]).mean(0).max()
    result = genbound.measures(line([1.0], 0.3), (x, y), only="sharpness", radius=radius)
    assert 0.75 * truth <= result.measures["sharpness"] <= truth + 1e-3


def test_tail_exponent_recovers_a_pareto_tail_above_a_bulk():
    random = np.random.default_rng(0)
    for alpha in (2.5, 4.0):
        values = np.r_[random.uniform(0.1, 1, 1000), 1 + random.pareto(alpha - 1, 2000)]
        assert tail_exponent(np.sort(values)) == pytest.approx(alpha, rel=0.06)
    assert tail_exponent(np.ones(50)) is None


def test_alpha_of_a_layer_with_a_known_spectrum():
    spectrum = ((np.arange(60) + 0.5) / 60) ** (-1 / 2)  # the quantiles of a density ∝ λ⁻³
    model = nn.Sequential(nn.Linear(60, 60), nn.ReLU(), nn.Linear(60, 2))
    rotation = torch.linalg.qr(torch.randn(60, 60)).Q
    model[0].weight.data = rotation * torch.tensor(spectrum).sqrt().float()
    found = genbound.measures(model, labelled(model, 20, 60), only="alpha, alpha_weighted").measures
    assert found["alpha"] == pytest.approx(3, abs=0.1)
    assert found["alpha_weighted"] == pytest.approx(found["alpha"] * np.log10(spectrum[0]), 1e-4)


def test_a_kernels_eigenvalues_are_those_of_its_taps():
    kernel = torch.randn(5, 4, 2, 3).double()
    taps = [kernel[:, :, i, j].numpy() for i in range(2) for j in range(3)]
    expected = np.sort(np.concatenate([np.linalg.svd(tap).S ** 2 for tap in taps]))
    assert eigenvalues(kernel) == pytest.approx(expected)


def convolutional():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, stride=2, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(256, 3)
    )


def test_convolutions_get_all_34_with_true_operator_norms():
    init = convolutional()
    model = moved(init)
    result = genbound.measures(model, labelled(model, 60, 1, 16, 16), init=init, draws=2)
    assert len(PUBLISHED) == 34 and list(result.measures) == list(MEASURES)
    assert None not in [result.measures[name] for name in PUBLISHED]
    matrix = torch.func.jacrev(model[0])(torch.zeros(1, 16, 16)).reshape(256, 256).detach()
    head = torch.linalg.matrix_norm(model[3].weight.detach(), 2)
    true, reshaped = (
        2 * math.log(torch.linalg.matrix_norm(first, 2) * head)
        for first in (matrix, model[0].weight.detach().flatten(1))
    )
    assert true > reshaped + 0.1
    assert true - 1e-5 <= result.measures["log_prod_of_spec"] <= true + 0.05
    assert result.measures["log_prod_of_spec_reshaped"] == pytest.approx(reshaped, abs=1e-4)


def test_a_shared_layer_counts_once_and_a_skip_adds_paths():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3, bias=False)

        def forward(self, x):
            return x + self.layer(self.layer(x).relu())

    model = Twice()
    found = genbound.measures(model, labelled(model, 50, 3), draws=2).measures
    (w,) = arrays([model.layer])
    assert found["params"] == 9
    assert found["param_norm"] == pytest.approx((w**2).sum())
    assert found["path_norm"] == pytest.approx(3 + (w**2 @ w**2).sum())
    assert found["log_lipschitz"] == pytest.approx(np.log1p(np.linalg.norm(w, 2) ** 2), abs=1e-4)


def test_what_is_undefined_is_null_with_a_reason(dense):
    model, _, (x, y), _ = dense
    result = genbound.measures(model, (x, (y + 1) % 3), draws=2)
    undefined = {name for name, value in result.measures.items() if value is None}
    assert undefined == set(result.not_applicable)
    assert "γ ≤ 0" in result.not_applicable["inverse_margin"]
    assert "init=" in result.not_applicable["l2_dist"]
    assert "near chance" in result.not_applicable["pacbayes_flatness"]
    assert "eigenvalues" in result.not_applicable["alpha"]
    assert result.train.errors == 200
    assert [note.code for note in result.warnings] == ["near-chance"] and not dense[3].warnings


def test_zero_weights_give_strict_json():
    x = np.random.default_rng(0).normal(size=(20, 2))
    result = genbound.measures(line([0.0, 0.0]), (x, x[:, 0] > 0), draws=1)
    stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (stored["measures"]["l2"], stored["measures"]["log_prod_of_spec"]) == (0, None)


def test_seeded_and_leaves_the_model_and_the_random_state(dense):
    model, init, data, result = dense
    before, state = vector(model), torch.get_rng_state()
    with torch.no_grad():
        again = genbound.measures(model, data, init=init)
    other = genbound.measures(model, data, only=["pacbayes_flatness"], seed=1)
    assert again.measures == result.measures
    assert other.measures["pacbayes_flatness"] != result.measures["pacbayes_flatness"]
    assert (vector(model) == before).all() and torch.equal(state, torch.get_rng_state())


def test_own_measures(dense):
    model, init, data, result = dense

    def travel(weights, initial_weights):
        """Σ‖W−W⁰‖², again."""
        total = sum((a - b).square().sum() for a, b in zip(weights, initial_weights, strict=True))
        weights[0].zero_()
        return total

    def mean_margin(model, x, y, margins, biases, spectral_norms, scale=1):
        top = model(x).topk(2)
        assert (top.indices[:, 0] == y).all() and len(biases) == len(spectral_norms) == 3
        return scale * (top.values[:, 0] - top.values[:, 1]).mean() / margins.mean()

    found = genbound.measures(model, data, init=init, only=[], extra=[travel, mean_margin])
    expected = {"travel": result.measures["fro_dist"], "mean_margin": 1}
    assert found.measures == pytest.approx(expected, rel=1e-3)
    assert found.formulas["travel"] == "Σ‖W−W⁰‖², again."


def test_a_measure_differentiates_by_the_parameters_and_one_that_fails_loses_only_itself(dense):
    model, _, (x, y), _ = dense

    def gradient_norm(model, parameters, x, y):
        return torch.autograd.grad(nn.functional.cross_entropy(model(x), y), parameters)[0].norm()

    def failing(weights):
        return weights[9]

    found = genbound.measures(model, (x, y), only=[], extra=[failing, gradient_norm])
    loss = nn.functional.cross_entropy(model(x), y)
    exact = torch.cat([part.flatten() for part in torch.autograd.grad(loss, [*model.parameters()])])
    assert found.measures == {
        "failing": None,
        "gradient_norm": pytest.approx(exact.norm().item(), 1e-3),
    }
    assert "IndexError" in found.not_applicable["failing"]
    assert [note.code for note in found.warnings] == ["measure-failed"]


def misspelt(wieghts):
    return 0


def l2(weights):
    return 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"only": "path-norm"}, "Did you mean 'path_norm'"),
        ({"extra": misspelt}, "Did you mean 'weights'"),
        ({"extra": l2}, "already a measure named 'l2'"),
        ({"extra": lambda weights: 0}, "a function with a name"),
        ({"extra": "absent.py:f"}, "no such file"),
        ({"radius": 0}, "radius must be a positive number"),
        ({"draws": 0.5}, "draws must be a whole number"),
    ],
)
def test_bad_input(dense, keywords, message):
    with pytest.raises(genbound.InputError, match=message):
        genbound.measures(dense[0], dense[2], **keywords)


def test_a_model_without_layers_is_refused(dense):
    with pytest.raises(genbound.InputError, match="Measures need the layers"):
        genbound.measures(lambda x: dense[0](x), dense[2])


def test_command(dense, cli, tmp_path):
    model, init, (x, y), result = dense
    np.savez(tmp_path / "train.npz", x=x.numpy(), y=y.numpy())
    torch.save(model.state_dict(), tmp_path / "model.pt")
    torch.save(init.state_dict(), tmp_path / "init.pt")
    (tmp_path / "mine.py").write_text("def depth(weights):\n    return len(weights)\n")
    run = cli(
        *("measures", tmp_path / "model.pt", "--arch", "mlp", "--init", tmp_path / "init.pt"),
        *("--train", tmp_path / "train.npz", "--extra", f"{tmp_path}/mine.py:depth"),
        *("--json", tmp_path / "measures.json"),
    )
    assert run.status == 0 and "bound" in run.out
    stored = genbound.load(tmp_path / "measures.json")
    assert stored.measures == pytest.approx(result.measures | {"depth": 3})


def test_cuda_agrees_with_the_cpu(cuda):
    init = convolutional()
    model = moved(init)
    data = labelled(model, 500, 1, 16, 16)

    def size(model, x, y, margins):
        return model(x).gather(1, y[:, None]).mean() + margins.mean()

    ours, theirs = (
        genbound.measures(model, data, init=init, extra=size, device=device).measures
        for device in (cuda, "cpu")
    )
    assert ours.pop("sharpness") == pytest.approx(theirs.pop("sharpness"), abs=0.02)
    assert ours == pytest.approx(theirs, rel=0.05)


def test_every_measure_is_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/theory/measures.md").read_text(encoding="utf-8")
    assert [name for name in MEASURES if f"`{name.removesuffix('_reshaped')}`" not in page] == []
