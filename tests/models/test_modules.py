"""Modules and their files, as users really have them."""

import copy
import re
import warnings
from collections import OrderedDict
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune

import genbound
from genbound import InputError
from tests.models.examples import Net, finished


def mlp(*widths):
    layers = [x for a, b in pairwise(widths) for x in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def uppers(model, shape=(5,), **keywords):
    return [x.norm_upper for x in genbound.operator_norms(model, shape, **keywords).layers]


@pytest.fixture
def data():
    return torch.randn(40, 5), torch.arange(40) % 3


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.random_unstructured(layer, "weight", 0.5),
    ],
)
def test_the_weight_in_use_is_measured_straight_after_loading(wrap):
    trained, loaded = (nn.Sequential(wrap(nn.Linear(5, 3))).eval() for _ in range(2))
    for parameter in trained.parameters():
        parameter.data.mul_(7)
    loaded.load_state_dict(trained.state_dict())
    (layer,) = genbound.operator_norms(loaded, (5,)).layers
    used = trained(torch.eye(5)) - trained(torch.zeros(1, 5))
    assert layer.name == "0"
    assert layer.norm_upper == pytest.approx(torch.linalg.matrix_norm(used, 2).item(), rel=1e-4)
    assert torch.equal(loaded(torch.eye(5)), trained(torch.eye(5)))


@pytest.fixture
def other():
    return torch.randn(40, 5), torch.arange(40) % 3


def test_a_model_in_training_mode_is_handed_back_as_it_was(data):
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.9), nn.Linear(8, 3))
    model[0].eval()
    before, random = copy.deepcopy(model), torch.get_rng_state()
    report = genbound.analyze(model, data)
    assert [x.training for x in model.modules()] == [x.training for x in before.modules()]
    assert all(torch.equal(x, before.state_dict()[k]) for k, x in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random)
    assert report.train.errors == (before.eval()(data[0]).argmax(1) != data[1]).sum()


def test_wrappers_and_structured_outputs():
    model = mlp(5, 4, 3)
    expected = uppers(model)
    assert uppers(nn.DataParallel(model)) == expected
    assert uppers(torch.compile(model, backend="eager")) == expected
    assert uppers(Net(lambda m, x: {"hidden": x, "logits": m.body(x)}, body=model)) == expected
    pair = Net(lambda m, x: (x, m.body(x)), body=model)
    assert uppers(pair, output=1) == expected
    with pytest.raises(InputError, match="Choose one"):
        uppers(pair)


@pytest.mark.parametrize(
    "last", [nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid(), Net(lambda m, x: x.softmax(1).log())]
)
def test_a_final_softmax_is_dropped_with_a_note(last, data):
    model = mlp(5, 4, 3)
    plain, ended = (genbound.analyze(x, data) for x in (model, nn.Sequential(model, last)))
    assert ended.margins == plain.margins
    assert "dropped-softmax" in {x.code for x in ended.warnings} - {x.code for x in plain.warnings}


@pytest.mark.parametrize("ending", [lambda y: y, torch.sigmoid, lambda y: y.squeeze().sigmoid()])
@pytest.mark.parametrize("inner", [nn.ReLU(), nn.LayerNorm(4)], ids=["graph", "no graph"])
def test_one_output_is_the_signed_logit(ending, inner):
    body = nn.Sequential(nn.Linear(5, 4), inner, nn.Linear(4, 1))
    x, y = 5 * torch.randn(60, 5), torch.arange(60) % 2
    body[2].bias.data -= body(x).median().item() + 1e-3
    margins = (body(x)[:, 0] * (2 * y - 1)).detach()
    model = Net(lambda m, x: ending(m.body(x)), body=body)
    report = genbound.analyze(model, (x, y), assume="one-output")
    assert report.train.errors == (margins <= 0).sum()
    if isinstance(inner, nn.ReLU):
        assert report.margins.quantiles[-1] == pytest.approx(margins.max().item(), abs=1e-3)
        assert "frobenius" in report.bounds


def attention(m, x):
    return m.attn(x[:, None], x[:, None], x[:, None])[0]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: Net(lambda m, x: m.rnn(x[:, None])[0], rnn=nn.LSTM(5, 4, batch_first=True)),
            "1.rnn: lstm",
        ),
        (lambda: Net(attention, attn=nn.MultiheadAttention(5, 1, batch_first=True)), "1.attn"),
        (lambda: Net(lambda m, x: x * x.tanh()), "product of activations"),
        (lambda: Net(lambda m, x: x.sin() + x.cos()), "sin .* cos"),
        (lambda: nn.LayerNorm(5), "LayerNorm"),
        (lambda: Net(lambda m, x: x if x.sum() > -1e9 else -x), "could not capture"),
    ],
)
def test_no_rule_means_holdout_alone(make, words, data, other):
    model, _ = finished((5,), nn.Linear(5, 5), make())
    report = genbound.analyze(model, other, data)
    assert set(report.bounds) == {"holdout"}
    assert report.holdout.errors == (model(data[0]).argmax(1) != data[1]).sum()
    assert len(report.not_applicable) >= 5
    norms = genbound.operator_norms(model, (5,))
    assert norms.lipschitz_upper is None and len(norms.layers) == len(report.layers) > 1
    assert re.search(words, norms.warnings[-1].message)
    assert report.not_applicable["covering"] in norms.warnings[-1].message


def test_a_model_without_layers(data):
    report = genbound.analyze(Net(lambda m, x: x[:, :3]), data)
    assert report.verdict is None
    assert "no layer" in report.not_applicable["vc"]


def test_a_graph_that_disagrees_is_not_trusted(data, other):
    def sly(m, x):
        return m.fc(x) * (1 if torch.compiler.is_exporting() else 3)

    report = genbound.analyze(Net(sly, fc=nn.Linear(5, 3)), other, data)
    assert set(report.bounds) == {"holdout"}
    assert "own outputs" in report.not_applicable["covering"]


def test_a_learned_standardiser_before_normalisation_is_no_preprocessing(data):
    front = Net(lambda m, x: x - m.mean, mean=nn.Parameter(torch.randn(5)))
    model, _ = finished((5,), front, genbound.Normalize())
    assert not genbound.analyze(model, data).bounds


def test_input_norms_are_taken_after_normalisation(data):
    head = nn.Linear(5, 3)
    x, y = data
    inside = genbound.analyze(nn.Sequential(genbound.Normalize(), head), (100 * x, y), gamma=1)
    outside = genbound.analyze(head, (genbound.Normalize()(x), y), gamma=1)
    assert inside.bounds["covering"].log10_uncapped == pytest.approx(
        outside.bounds["covering"].log10_uncapped, abs=1e-4
    )


def test_a_model_that_mixes_its_batch_runs_on_one_example_at_a_time(data, other):
    model = Net(lambda m, x: m.fc(x + 9 * x.mean(0)), fc=nn.Linear(5, 3))
    report = genbound.analyze(model, other, data, assume="batch-dependent")
    assert set(report.bounds) == {"holdout"}
    assert report.holdout.errors == (model.fc(10 * data[0]).argmax(1) != data[1]).sum()


def test_autocast_around_the_call_changes_nothing(data, other):
    model = mlp(5, 4, 3)
    with torch.autocast("cpu"):
        inside = genbound.analyze(model, other, data)
    assert inside == genbound.analyze(model, other, data)


def test_an_initialisation_may_be_a_state_dict(data):
    model, init = mlp(5, 4, 3), mlp(5, 4, 3)
    given = [
        genbound.analyze(model, data, init=x, gamma=1) for x in (init, init.state_dict(), None)
    ]
    assert given[0].bounds == given[1].bounds != given[2].bounds


@pytest.mark.parametrize("activation", [nn.Sigmoid(), nn.Tanh()])
def test_a_smooth_network_gets_no_vc(activation, data):
    report = genbound.analyze(nn.Sequential(nn.Linear(5, 4), activation, nn.Linear(4, 3)), data)
    assert "piecewise" in report.not_applicable["vc"]
    assert "covering" in report.bounds


def test_zero_and_nan_weights(data):
    model = mlp(5, 4, 3)
    model[0].weight.data.zero_()
    norms = genbound.operator_norms(model, (5,))
    assert (norms.layers[0].norm_upper, norms.lipschitz_upper) == (0, 0)
    assert genbound.analyze(model, data).verdict.value > 0.6
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match="layer 2 holds NaN"):
        genbound.analyze(model, data)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions(dtype, data, other):
    model = mlp(5, 4, 3).to(dtype)
    report = genbound.analyze(model, other, data)
    logits = model(data[0].to(dtype))
    ahead = (logits >= logits.gather(1, data[1][:, None])).sum(1) == 1
    assert report.holdout.errors == (~ahead).sum()
    assert "covering" in report.bounds


SAVERS = {
    "plain.pt": torch.save,
    "prefixed.pth": lambda s, p: torch.save({f"module._orig_mod.{k}": x for k, x in s.items()}, p),
    "nested.th": lambda s, p: torch.save({"epoch": 3, "state_dict": s}, p),
    "sorted.safetensors": save_file,
    "arrays.npz": lambda s, p: np.savez(p, **{k: s[k].numpy() for k in sorted(s)}),
}


@pytest.mark.parametrize("file", SAVERS)
def test_state_dicts_keep_their_order_past_layer_9(file, tmp_path):
    model = mlp(*[5] * 8)
    SAVERS[file](model.state_dict(), tmp_path / file)
    assert uppers(tmp_path / file, None, arch="mlp") == uppers(model)


def test_named_layers_are_ordered_by_their_shapes(tmp_path):
    a, b, c = nn.Linear(5, 7), nn.Linear(7, 4), nn.Linear(4, 3)
    model = nn.Sequential(OrderedDict(input=a, hidden=b, classifier=c))
    save_file(model.state_dict(), tmp_path / "m.safetensors")
    assert uppers(tmp_path / "m.safetensors", arch="mlp") == uppers(model)


def test_weights_load_strictly_into_a_factory_or_the_zoo(tmp_path):
    from genbound._models.torch.zoo import build

    source = "from torch import nn\ndef make(): return nn.Sequential(nn.Linear(5, 3))\n"
    (tmp_path / "net.py").write_text(source)
    arch, model = f"{tmp_path}/net.py:make", mlp(5, 3)
    state = {f"module.{key}": x for key, x in model.state_dict().items()}
    assert uppers(state, arch=arch) == uppers(model)
    cnn = build("cnn:3,4", (1, 9, 9), 3, seed=5)
    assert uppers(cnn.state_dict(), (1, 9, 9), arch="cnn") == uppers(cnn, (1, 9, 9))
    for weights, keywords, words in [
        (mlp(5, 3, 3), {"arch": arch}, "Unexpected.*2.weight"),
        (nn.Sequential(nn.Linear(5, 3, bias=False)), {"arch": arch}, "Missing.*0.bias"),
        (mlp(5, 4), {"arch": arch}, "size mismatch for 0.weight"),
        (mlp(5, 4, 3), {"arch": "mlp:6"}, "hidden widths"),
        (mlp(5, 4, 3), {"arch": "linear"}, "hidden widths"),
        (model, {"arch": "linear", "no_bias": True}, "has biases"),
        (model, {}, "arch="),
        (nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), {"arch": "mlp"}, "1.running_mean"),
    ]:
        with pytest.raises(InputError, match=words):
            uppers(weights.state_dict(), **keywords)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("file", ["m.pt", "m.pkl", "m.joblib", "m.pt2", "m.npz"])
def test_no_code_runs_without_trust(file, tmp_path):
    bomb, path = Bomb(tmp_path / "ran"), tmp_path / file
    if file == "m.npz":
        np.savez(path, weight=np.array([bomb]))
    else:
        torch.save({"state_dict": bomb}, path)
    with pytest.raises(InputError, match=r"trust=True|pickle"):
        genbound.operator_norms(path, arch="mlp")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["whole.pt", "script.pt", "program.pt2"])
def test_trusted_files(file, tmp_path, data):
    model, path = mlp(5, 4, 3).eval(), tmp_path / file
    with warnings.catch_warnings(action="ignore"):
        if file == "whole.pt":
            torch.save(model, path)
        elif file == "script.pt":
            torch.jit.script(model).save(path)
        else:
            torch.export.save(torch.export.export(model, (torch.zeros(3, 5),)), path)
    with pytest.raises(InputError, match="trust=True"):
        genbound.analyze(path, data)
    loaded, expected = genbound.analyze(path, data, trust=True), genbound.analyze(model, data)
    assert (loaded.train, loaded.lipschitz_upper) == (expected.train, expected.lipschitz_upper)


def test_saturated_sigmoids_tie_on_held_out_data():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sigmoid())
    model[0].weight.data, model[0].bias.data = 5 * torch.eye(3), torch.full((3,), 30.0)
    y = torch.arange(30) % 3
    assert genbound.analyze(model, holdout=(torch.eye(3)[y], y)).holdout.errors == 30


def test_a_learned_number_inside_the_normalisation_is_no_preprocessing(data):
    gain = nn.Parameter(torch.tensor(0.37))
    front = Net(lambda m, x: x - m.gain * x.norm(dim=1, keepdim=True), gain=gain)
    assert not genbound.analyze(finished((5,), front, genbound.Normalize())[0], data).bounds
