"""Folders edited with care, and models that break a theorem's hypothesis quietly."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import genbound
from genbound._certify.job import count
from genbound._certify.methods import pac_bayes, pick_to_learn
from genbound._certify.predicting import check_same_graph
from genbound._certify.recipe import RULES
from tests.models.examples import Net

RNG = np.random.default_rng(0)
Y = RNG.integers(0, 2, 200)
DATA = np.c_[1e6 * RNG.standard_normal(200), RNG.standard_normal(200) + 4 * Y].astype("f"), Y


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    out = tmp_path_factory.mktemp("honest")
    genbound.certify(train=DATA, method="single-draw", arch="linear", epochs=30, out=out)
    return out


def verify_edited(honest, tmp_path, edit_graph=None, **fields):
    folder = shutil.copytree(honest, tmp_path / "copy")
    document = json.loads((folder / "certificate.json").read_text()) | fields
    if edit_graph:
        model = onnx.load(folder / "model.onnx")
        edit_graph(model.graph)
        onnx.save(model, folder / "model.onnx")
        digest = hashlib.sha256((folder / "model.onnx").read_bytes()).hexdigest()
        document["files_sha256"]["model.onnx"] = digest
    (folder / "certificate.json").write_text(json.dumps(document))
    return genbound.verify(folder, DATA)


@pytest.mark.parametrize(("factor", "status"), [(-1, "failed"), (1 + 1e-6, "verified")])
def test_a_small_weight_beside_a_huge_one(honest, tmp_path, factor, status):
    def edit(graph):
        (tensor,) = (x for x in graph.initializer if x.name.endswith(".std"))
        values = onnx.numpy_helper.to_array(tensor).copy()
        values.flat[1] *= factor
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))

    result = verify_edited(honest, tmp_path, edit)
    assert result.status == status
    assert not any("node for node" in item for item in result.checked)


def test_another_graph_is_not_verified_by_its_answers(honest, tmp_path):
    def edit(graph):
        graph.node[-1].output[0] = "inner"
        graph.node.append(onnx.helper.make_node("Identity", ["inner"], ["logits"]))

    assert verify_edited(honest, tmp_path, edit).status == "incomplete"


def respell(graph):
    """As another exporter might: other names, weights as nodes, and defaults left out."""
    inner = {x.name for x in graph.initializer} | {x for node in graph.node for x in node.output}
    inner.remove("logits")
    for node in graph.node:
        node.name = ""
        for values in (node.input, node.output):
            values[:] = [f"other_{x}" if x in inner else x for x in values]
        if node.op_type == "Gemm":
            kept = [x for x in node.attribute if x.name == "transB"]
            del node.attribute[:]
            node.attribute.extend(kept)
    for weight in graph.initializer:
        made = onnx.helper.make_node("Constant", [], [f"other_{weight.name}"], value=weight)
        graph.node.insert(0, made)
    del graph.initializer[:], graph.value_info[:]


def test_the_same_operations_and_weights_are_the_same_predictor_however_they_are_spelt(honest):
    own = (honest / "model.onnx").read_bytes()

    def compared(*edits):
        model = onnx.load_model_from_string(own)
        for edit in edits:
            edit(model.graph)
        return check_same_graph("model.onnx", model.SerializeToString(), own, DATA[0][:20])

    def nudge(graph):
        graph.node[-1].attribute.append(onnx.helper.make_attribute("alpha", 1.00001))

    def negate(graph):
        weight = graph.initializer[-1]
        weight.CopyFrom(
            onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name)
        )

    assert compared(respell)
    with pytest.raises(genbound.InputError, match="does not have the operations"):
        compared(respell, nudge)
    with pytest.raises(genbound.InputError, match="its weight"):
        compared(negate, respell)


def test_another_version_may_reword_but_not_renumber(honest, tmp_path):
    statement = genbound.load(honest).statement
    for index, (old, new) in enumerate([("wrong", "mistaken"), ("at most ", "at most 0.0")]):
        edited = statement.replace(old, new)
        result = verify_edited(
            honest, tmp_path / str(index), genbound_version="0", statement=edited
        )
        assert bool(result) == (new == "mistaken")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.GRU(2, 4), fc=nn.Linear(4, 2)),
        lambda: Net(lambda m, x: m.fc(x / x.max()), fc=nn.Linear(2, 2)),
    ],
)
def test_a_model_that_looks_at_other_rows_is_refused(make):
    with pytest.raises(genbound.InputError, match="other rows"):
        genbound.certify(make(), DATA, method="holdout", epochs=1)


def test_a_plain_tensor_in_the_architecture_is_an_assumption():
    model = Net(lambda m, x: m.fc(x - m.mu), fc=nn.Linear(2, 2), mu=torch.ones(2))
    notes = genbound.certify(model, DATA, method="holdout", epochs=1).assumptions
    assert any(note.code == "fixed-buffers" and "(mu)" in note.message for note in notes)


def test_recursive_accepts_no_count_that_rounding_cannot_explain(monkeypatch):
    """With every margin inside the allowance, the least counts that pass must still bound ½."""

    def least(shortfalls, name, stated):
        return count(shortfalls, name, {name: int((shortfalls >= 1).sum())})

    monkeypatch.setattr(pac_bayes, "count", least)
    monkeypatch.setattr(pac_bayes, "_ROWS_FOR_MORE_STAGES", (2000,))
    prior = nn.Linear(3, 2)
    prior.bias.data[:] = 1e5
    noise = RNG.standard_normal((2000, 3)).astype("f"), RNG.integers(0, 2, 2000)
    result = genbound.certify(train=noise, method="recursive", prior=prior, epochs=1, passes=5)
    assert result.value >= 0.5


def test_one_outlier_does_not_make_every_pick_a_near_tie():
    scores = torch.tensor([[0.0, 3.0], [0.0, 2.0], [0.0, 1.0], [1e9, 0.0], [1.0, 0.0]])
    job = SimpleNamespace(rules=RULES, y=torch.zeros(5, dtype=torch.long))
    run = SimpleNamespace(job=job, rest=torch.ones(5, dtype=torch.bool))
    assert pick_to_learn._within_rounding(run, scores, [0, 1], 2)
    assert not pick_to_learn._within_rounding(run, scores, [0, 2], 2)
    assert not pick_to_learn._within_rounding(run, scores, [1, 0], 2)
    assert not pick_to_learn._within_rounding(run, scores, [0], 2)


@pytest.mark.parametrize(
    ("method", "name"), [("pac-bayes", "model.onnx"), ("holdout", "model.pkl")]
)
def test_a_second_predictor_cannot_ride_along(copy_of, issued, csv, method, name):
    copy = copy_of(method)
    copy.replace(name, (issued("holdout") / "model.onnx").read_bytes())
    assert f"lists {name}" in genbound.verify(copy.folder, csv).reason


def test_a_held_out_model_cannot_ask_for_its_columns_in_another_order(copy_of, csv):
    copy = copy_of("holdout")
    model = onnx.load(copy.folder / "model.onnx")
    (mark,) = (x for x in model.metadata_props if x.key == "genbound.columns")
    mark.value = json.dumps(json.loads(mark.value)[::-1])
    copy.replace("model.onnx", model.SerializeToString())
    assert "other classes or inputs" in genbound.verify(copy.folder, csv).reason
