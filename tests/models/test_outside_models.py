"""Networks that others trained give the error counts and bounds on record for them."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris

import genbound
from genbound._analyze import sharpness
from genbound._data.sample import open_sample
from genbound._models.evaluation import evaluate
from genbound._models.predictor import open_predictor
from genbound._network.read import read_network
from tests.models.attack import attack, radii_of

DENSE = [
    "mnist_2x10.onnx",
    "mnist_2x5_sigmoid.onnx",
    "mnist_5x20_leaky.onnx",
    "mnist_300_200_100.onnx",
    "mnist_relu_3x50.onnx",
    "mnist_mlp_logsoftmax.onnx",
    "mnist_logreg_skl2onnx.onnx",
    "mnist_mlp_dfdx.safetensors",
    "mnist_fc_3layer.pth",
    "mnist_eran_6x100.pth",
]
CONVOLUTIONAL = ["mnist_cntk_zoo.onnx", "mnist_cnn_batchnorm.onnx", "mnist_lenet_logsoftmax.onnx"]
CIFAR = [
    "cifar_base_kw.onnx",
    "cifar_wide_kw.onnx",
    "cifar_deep_kw_torch04.onnx",
    "cifar_winml_cnn.onnx",
    "cifar_resnet20.th",
]
ATTACKED_ROWS, ATTACK_STEPS = 6, 5
SHARPNESS = "pac-bayes-sharpness"
GRAPH_BOUNDS = {"pac-bayes-margin", "covering"}


@pytest.fixture(scope="module")
def index(shared):
    return {x["file"]: x for x in json.loads((shared / "models/index.json").read_text())}


@pytest.fixture(scope="module")
def mnist(shared):
    def read(name):
        chunks = list(open_sample(shared / f"data/mnist/{name}-images-idx3-ubyte.gz").chunks())
        return tuple(np.concatenate([chunk[i] for chunk in chunks]) for i in (1, 2))

    return read("train"), read("t10k")


def analyze(shared, entry, *samples, **keywords):
    given = entry["preprocessing"]
    if given.get("reverse_features"):
        samples = [(x.reshape(len(x), -1)[:, ::-1], y) for x, y in samples]
    if not entry["file"].endswith(".onnx"):
        keywords.setdefault("arch", "mlp")
    keywords |= {key: given[key] for key in ("scale", "mean", "std")}
    return genbound.analyze(shared / "models" / entry["file"], *samples, **keywords)


def test_every_model_is_covered(index):
    others = ["iris_winml_mlp.onnx", "mnist_self_attention.onnx", "mnist_matlab_5x50.onnx"]
    assert sorted(index) == sorted(DENSE + CONVOLUTIONAL + CIFAR + others)


@pytest.mark.parametrize("file", DENSE + CONVOLUTIONAL)
def test_mnist_models(shared, index, mnist, file, monkeypatch):
    if file != "mnist_2x10.onnx":  # One Monte Carlo run on all of MNIST is enough.
        monkeypatch.setattr(sharpness, "guessing", lambda classes: 0)
    expected = json.loads((shared / "reference.json").read_text())["models"].get(file)
    (x, y), test = mnist
    # The errors on the test rows check the reading. Only a bound on record needs all of `x`.
    report = analyze(shared, index[file], (x, y) if expected else (x[:2000], y[:2000]), test)
    assert all(report.holdout.errors / 10_000 < bound.value for bound in report.bounds.values())
    assert abs(report.holdout.errors - index[file]["test_errors"]) <= 2
    chain = set() if "sigmoid" in file else {"vc", "pac-bayes-spectral"}
    linear = {"head"} if "logreg" in file else set()
    assert set(report.bounds) == GRAPH_BOUNDS | chain | linear | {"holdout", SHARPNESS}
    if expected:
        # One row of 2x10 leads by two units in the last place, which some processors round away.
        assert 0 <= report.train.errors - expected["train_errors"] <= (file == "mnist_2x10.onnx")
        assert report.verdict.value == pytest.approx(expected["holdout"], rel=1e-9)
        for layer, norm in zip(report.layers, expected["spectral_norms"], strict=True):
            assert layer.norm_lower <= norm * (1 + 1e-12) <= layer.norm_upper <= norm * 1.0001
        for name in GRAPH_BOUNDS | chain:
            # `pac-bayes-margin` treats the last layer more sharply than the reference does.
            least = 0.7 if name == "pac-bayes-margin" else 0.98
            assert least <= 10 ** report.bounds[name].log10_uncapped / expected[name] <= 1.02


@pytest.mark.parametrize("file", CIFAR)
def test_cifar_models(shared, index, file):
    resnet = {"arch": f"{Path(__file__).with_name('resnet20.py')}:ResNet20"}
    data = shared / "data/cifar10_test_2000.npz"
    report = analyze(shared, index[file], data, **(resnet if "resnet" in file else {}))
    assert abs(report.train.errors - index[file]["test_errors"]) <= 2
    chain = set() if "resnet" in file else {"pac-bayes-spectral"}
    assert set(report.bounds) == GRAPH_BOUNDS | chain | {"vc", SHARPNESS}
    assert len(report.layers) == 20 or "resnet" not in file


@pytest.mark.parametrize("file", [*DENSE, *CONVOLUTIONAL, *CIFAR, "iris_winml_mlp.onnx"])
def test_an_attack_breaks_no_certified_row(shared, index, mnist, file):
    """The attack follows the graph's gradients, and the model itself judges what it finds."""
    given, path = index[file]["preprocessing"], shared / "models" / file
    options = {key: given[key] for key in ("scale", "mean", "std")}
    options["classes"] = list(range(3 if "iris" in file else 10))
    if not file.endswith(".onnx"):
        resnet = f"{Path(__file__).with_name('resnet20.py')}:ResNet20"
        options["arch"] = resnet if "resnet" in file else "mlp"
    if "iris" in file:
        x, y = load_iris(return_X_y=True)
    elif "cifar" in file:
        stored = np.load(shared / "data/cifar10_test_2000.npz")
        x, y = stored["x"], stored["y"]
    else:
        x, y = mnist[1]
    count = 2 if "resnet" in file else ATTACKED_ROWS
    x, y = np.float32(x[:: len(x) // count][:count]), np.int64(y[:: len(y) // count][:count])
    if given.get("reverse_features"):
        x = x.reshape(len(x), -1)[:, ::-1].copy()
    radii = radii_of(path, (x, y), **options)
    assert radii.max() > 0

    sample = open_sample((x, y), options)
    network = read_network(open_predictor(path, [sample], options), [sample])
    mean, std = (torch.tensor(given[key]).view(-1, *[1] * (x.ndim - 2)) for key in ("mean", "std"))
    network = network.to(None, torch.float32)
    kept = radii > 0
    attacked, labels = attack(
        lambda x: network((x * given["scale"] - mean) / std),
        torch.tensor(x[kept]),
        torch.tensor(y[kept]),
        radii[kept],
        steps=ATTACK_STEPS,
    )
    sample = open_sample((attacked, labels), options)
    assert not evaluate(open_predictor(path, [sample], options), sample).wrong.any()


def test_iris(shared):
    report = genbound.analyze(
        shared / "models/iris_winml_mlp.onnx",
        shared / "data/iris.csv",
        classes="setosa,versicolor,virginica",
        label="species",
    )
    assert (report.train.n, report.train.errors) == (150, 3)


def test_attention_gets_holdout_alone(shared, index, mnist):
    entry = index["mnist_self_attention.onnx"]
    report = analyze(shared, entry, None, mnist[1])
    assert abs(report.holdout.errors - entry["test_errors"]) <= 2
    assert set(report.bounds) == {"holdout"}
    assert "attention" in report.not_applicable["covering"]


def test_the_regressor_is_refused(shared, cli):
    data = shared / "data/mnist/t10k-images-idx3-ubyte.gz"
    run = cli("analyze", shared / "models/mnist_matlab_5x50.onnx", "--holdout", data)
    assert run.status == 2
    assert "regressor" in run.err
