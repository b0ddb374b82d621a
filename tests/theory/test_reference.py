"""The figures of a separate implementation."""

import gzip
import json
import math

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

from genbound import theory
from genbound.theory._norm_bounds import BOUNDS
from tests.theory.profiles import dense_profile


@pytest.fixture(scope="module")
def reference(shared):
    return json.loads((shared / "reference.json").read_text())


@pytest.fixture(scope="module")
def mnist(shared):
    def read(name, offset):
        data = gzip.decompress((shared / "data/mnist" / name).read_bytes())
        return np.frombuffer(data, np.uint8, offset=offset)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return images / 255, read("train-labels-idx1-ubyte.gz", 8)


def layers_of(path):
    if path.suffix == ".safetensors":
        tensors = [value for _, value in sorted(load_file(path).items())]
        weights, biases = tensors[1::2], tensors[::2]
    else:
        graph = onnx.load(path).graph
        tensors = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        nodes = [node for node in graph.node if node.op_type == "Gemm"]
        weights, biases = ([tensors[node.input[i]] for node in nodes] for i in (1, 2))
    return [w.astype(np.float64) for w in weights], [b.astype(np.float64) for b in biases]


@pytest.mark.parametrize(
    ("key", "function"),
    [
        ("kl_inverse", theory.kl_inverse),
        ("holdout", theory.binomial_upper),
        ("pick_to_learn", theory.pick_to_learn_bound),
    ],
)
def test_scalars(reference, key, function):
    for case in reference[key]:
        arguments = {name: value for name, value in case.items() if name != "value"}
        assert case["value"] <= function(**arguments) <= case["value"] * (1 + 1e-9)


def test_prices_and_growth(reference):
    for case in reference["price"]:
        assert theory.round_up(case["value"]) == pytest.approx(case["rounded_up"], rel=1e-12)
        assert theory.price(case["value"]) == pytest.approx(case["nats"], rel=1e-12)
    for case in reference["log_growth"]:
        graph = theory.dense_graph(case["widths"], bias=case["biases"])
        assert theory.log_growth(graph, case["m"]) == pytest.approx(case["value"], rel=1e-12)


@pytest.mark.parametrize(
    "name", ["mnist_2x10.onnx", "mnist_mlp_logsoftmax.onnx", "mnist_mlp_dfdx.safetensors"]
)
def test_models(shared, reference, mnist, name):
    expected = reference["models"][name]
    profile = dense_profile(*layers_of(shared / "models" / name), *mnist)
    assert np.count_nonzero(profile.margins <= 0) == expected["train_errors"]
    for bound in ("vc", "pac-bayes-spectral", "covering"):
        assert 10 ** BOUNDS[bound](profile, 0.05).log10_uncapped == pytest.approx(
            expected[bound], rel=0.02
        )

    # The reference treats the last layer like any other, and so do we if a step follows it.
    steps = profile.graph.steps
    behind = theory.Graph((*steps, theory.Step("copy", "fixed", (len(steps) - 1,), 10)))
    plain = theory.Profile(behind, profile.norms, profile.margins, profile.input_norms)
    general, sharper = (theory.pac_bayes_margin_bound(p, 0.05) for p in (plain, profile))
    assert 10**general.log10_uncapped == pytest.approx(expected["pac-bayes-margin"], rel=0.02)
    assert sharper.log10_uncapped < math.log10(expected["pac-bayes-margin"])
    assert sharper.terms["uncapped_gamma"] == pytest.approx(expected["gamma"], rel=1e-6)
