"""ONNX files written by hand, in the ways that exporters really write them."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import genbound
from benchmarks.fuzz_onnx import judge
from genbound import InputError

RNG = np.random.default_rng(0)
W, V = RNG.normal(size=(8, 6)).astype("f4"), RNG.normal(size=(6, 3)).astype("f4")
X, Y = RNG.normal(size=(37, 2, 2, 2)).astype("f4"), np.arange(37) % 3
ERRORS = int(((np.maximum(X.reshape(37, 8) @ W, 0) @ V).argmax(1) != Y).sum())


def node(kind, inputs, output, **attributes):
    return helper.make_node(kind, inputs.split(), [output], **attributes)


def model(nodes, shape, outputs=("y",), opset=17, **weights):
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None) for y in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def dense(batch="n", activation="Relu", **keywords):
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "rows"),
        node("Concat", "rows rest", "flat_shape", axis=0),
        node("Reshape", "x flat_shape", "flat"),
        node("Reshape", "first first_shape", "w"),
        node("MatMul", "flat w", "h"),
        node(activation, "h", "a"),
        node("Gemm", "a second", "y", transB=1),
    ]
    shapes = {"zero": [0], "rest": [-1], "first_shape": [8, 6]}
    return model(nodes, [batch, 2, 2, 2], first=W.ravel(), second=V.T, **shapes, **keywords)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model/m.onnx"


def check(path):
    report = genbound.analyze(path, (X, Y))
    assert abs(report.train.errors - ERRORS) <= 1  # A row may have all logits zero.
    assert [x.name for x in report.layers] == ["first", "second"]
    expected = [np.linalg.norm(x.astype("f8"), 2) for x in (W, V)]
    assert [x.norm_upper for x in report.layers] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("batch", ["n", 1, 5])
def test_fixed_batches_and_weights_behind_a_reshape(batch, path):
    onnx.save(dense(batch), path)
    check(path)


def test_nodes_out_of_order(path):
    proto = dense()
    nodes = list(proto.graph.node)[::-1]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    onnx.save(proto, path)
    check(path)


def test_side_files(path):
    onnx.save(dense(), path, save_as_external_data=True, location="side.bin", size_threshold=64)
    check(path)
    side, content = path.with_name("side.bin"), path.with_name("side.bin").read_bytes()
    side.write_bytes(content[:-4])
    with pytest.raises(InputError, match="cut short"):
        check(path)
    side.unlink()
    with pytest.raises(InputError, match=r"needs its side file side\.bin"):
        check(path)
    outside = path.parent.parent / "side.bin"
    outside.write_bytes(content)
    side.symlink_to(outside)
    with pytest.raises(InputError, match="outside the model's folder"):
        check(path)
    proto = onnx.load(path, load_external_data=False)
    for location in ("../side.bin", str(outside)):
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(InputError, match="outside the model's folder"):
            check(path)


def test_channels_last_with_automatic_padding(path):
    kernel = RNG.normal(size=(3, 2, 2, 3)).astype("f4")
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node("Conv", "t kernel", "c", auto_pad="SAME_LOWER", strides=[2, 1]),
        node("MaxPool", "c", "p", auto_pad="SAME_UPPER", kernel_shape=[2, 2]),
        node("AveragePool", "p", "a", pads=[0, 1, 1, 0], kernel_shape=[2, 2]),
        node("GlobalMaxPool", "a", "g"),
        node("Softmax", "g", "y"),
    ]
    onnx.save(model(nodes, [1, 7, 6, 2], opset=11, kernel=kernel), path)
    report = genbound.analyze(path, (RNG.normal(size=(37, 7, 6, 2)), Y))
    assert "covering" in report.bounds
    assert [(x.inputs, x.outputs) for x in report.layers] == [(84, 72)]


@pytest.mark.parametrize("batch", ["n", 1, 5])
def test_an_unknown_node_is_named(batch, path):
    onnx.save(dense(batch, "Sin"), path)
    report = genbound.analyze(path, (X, Y))
    assert "Sin" in report.not_applicable["covering"]
    assert report.train.errors == ((np.sin(X.reshape(37, 8) @ W) @ V).argmax(1) != Y).sum()


def test_damaged_files(path):
    whole = dense().SerializeToString()
    for content in (
        b"",
        b"version https://git-lfs",
        *(whole[:n] for n in range(1, len(whole), 23)),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"m\.onnx"):
            check(path)


def test_a_weight_that_claims_more_than_it_holds(path):
    proto = dense()
    proto.graph.initializer[0].dims[0] = 10**12
    onnx.save(proto, path)
    with pytest.raises(InputError, match="first"):
        check(path)


def test_several_outputs_are_not_guessed_among(path):
    onnx.save(dense(outputs=("h", "y")), path)
    with pytest.raises(InputError, match="the outputs 'h', 'y'"):
        check(path)


def test_nesting_past_the_limit(path):
    nodes = [node("Identity", "x", "y")]
    for _ in range(18):
        nodes = [node("Loop", "x", "y", body=model(nodes, [1]).graph)]
    path.write_bytes(model(nodes, [1, 8]).SerializeToString())
    with pytest.raises(InputError, match="16 deep"):
        check(path)


@pytest.mark.parametrize(("picks", "fixed"), [([1, 3, 5], True), ([0, 1, 6], False)])
def test_a_stored_choice_of_features_may_have_been_learned(picks, fixed, path):
    nodes = [node("Gather", "x picks", "some", axis=1), node("MatMul", "some w", "y")]
    onnx.save(model(nodes, ["n", 8], picks=picks, w=V[:3]), path)
    assert bool(genbound.analyze(path, (X, Y)).bounds) == fixed


def test_random_and_damaged_models_are_bounded_or_refused(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        outcomes = dict(judge(seed, tmp_path) for seed in range(60))
    assert outcomes.keys() == {"bounded", "refused"}, outcomes


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([node("CastLike", "h whole", "i"), node("Cast", "i", "a", to=1)], "rounding to int64"),
        ([node("Cast", "h", "i", to=10), node("Cast", "i", "a", to=1)], "rounding to float16"),
        (
            [
                node("NonZero", "h", "places"),
                node("Size", "places", "count"),
                node("Cast", "count", "gain", to=1),
                node("Mul", "h gain", "a"),
            ],
            "NonZero",
        ),
    ],
)
def test_a_jump_is_refused_whatever_the_rows(nodes, words, path):
    whole = [node("MatMul", "x w", "h"), *nodes, node("MatMul", "a v", "y")]
    onnx.save(model(whole, [1, 8], w=W, v=V, whole=[1]), path)
    with pytest.raises(InputError, match=words):
        genbound.operator_norms(path)


def test_swish_and_normalisation_by_the_signed_maximum(path):
    scaled = node("Normalizer", "x", "n", domain="ai.onnx.ml", norm="MAX")
    layers = [node("MatMul", "n w", "h"), node("Swish", "h", "a", alpha=1.7)]
    proto = model([scaled, *layers, node("MatMul", "a v", "y")], ["n", 8], opset=24, w=W, v=V)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(proto, path)
    report = genbound.analyze(path, (-np.abs(X.reshape(37, 8)), Y))
    assert report.lipschitz_upper is None
    assert report.lipschitz_after_preprocessing == pytest.approx(
        1.1 * np.linalg.norm(W, 2) * np.linalg.norm(V, 2), rel=1e-5
    )
