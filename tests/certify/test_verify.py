"""Edits that `verify` must catch, also when the hashes were made to match."""

import json
from pathlib import Path

import onnx
import pandas as pd
import pytest
import safetensors.torch

import genbound
from genbound._certify.methods import compression as code


def reason(copy, data):
    answer = genbound.verify(copy.folder, data)
    assert answer.status == "failed" and not answer
    return answer.reason


@pytest.mark.parametrize(
    ("method", "change", "named"),
    [
        ("holdout", lambda d: d.update(value=d["value"] * 0.999), "value"),
        ("holdout", lambda d: d.update(n=300), " n "),
        ("holdout", lambda d: d.update(delta=0.001), "value"),
        ("holdout", lambda d: d.update(statement="It is always right."), "statement"),
        ("holdout", lambda d: d.update(assumptions=[]), "assumptions"),
        ("holdout", lambda d: d.update(method="magic"), "magic"),
        ("holdout", lambda d: d["split"][0].update(stop=10), "split"),
        ("holdout", lambda d: d["files_sha256"].update({"../other": "0"}), "no file of"),
        ("holdout", lambda d: d["recipe"].update(prior_fraction=0), "holds no rows out"),
        ("pac-bayes", lambda d: d["terms"].update(kl=1), "terms.kl"),
        ("pac-bayes", lambda d: d["terms"].update(errors=0), "terms.errors"),
        ("pac-bayes", lambda d: d["recipe"].update(seed=1), "terms.errors"),
        ("pac-bayes", lambda d: d["rules"].update(monte_carlo_share=0.25), "No release"),
        ("holdout", lambda d: d["rules"].update(allowance=-1.0), "No release"),
        ("holdout", lambda d: d["settings"].update(rows_set_aside=0), "rows_set_aside"),
        ("holdout", lambda d: d["guarantees"][0].update(value=0.001), "guarantees"),
        ("holdout", lambda d: d.update(label="dose"), "statement"),
        ("pac-bayes", lambda d: d["settings"].update(passes=0), "passes"),
        ("pac-bayes", lambda d: d["settings"].update(standardise=False), "rows_set_aside"),
        ("recursive", lambda d: d["settings"].update(stage_starts=[0, 0]), "stage_starts"),
        ("single-draw", lambda d: d["settings"].update(draws=0.5), "draws"),
        ("compression", lambda d: d["terms"].update(bits=8), "terms.bits"),
        ("compression", lambda d: d.update(method="pick-to-learn"), "lacks"),
    ],
)
def test_an_edited_field(method, change, named, copy_of, csv):
    copy = copy_of(method)
    copy.edit(change)
    assert named in reason(copy, csv)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.assign(mass=frame["mass"].mask(frame.index == 7, 0.0)),
        lambda frame: frame.assign(label=frame["label"].mask(frame.index == 7, "wasp")),
        lambda frame: frame.iloc[::-1],
        lambda frame: frame.iloc[1:],
    ],
)
def test_an_edited_row_gives_status_1(change, issued, csv, tmp_path, cli):
    change(pd.read_csv(csv)).to_csv(tmp_path / "x.csv", index=False)
    run = cli("verify", issued("holdout"), "--train", tmp_path / "x.csv")
    assert run.status == 1 and ("differs" in run.out or "wasp" in run.out)


def test_the_same_rows_in_another_format_verify(issued, csv):
    frame = pd.read_csv(csv)
    assert genbound.verify(issued("holdout"), frame[["year", "mass", "dose", "label"]])


def test_an_edited_or_missing_file(copy_of, csv):
    copy = copy_of("pac-bayes")
    path = copy.folder / "posterior.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert "posterior.safetensors was changed" in reason(copy, csv)
    with pytest.raises(genbound.InputError, match="was changed"):
        genbound.load(copy.folder).predict([[0, 0, 0]])
    path.unlink()
    assert "missing" in reason(copy, csv)


def test_an_edited_weight_with_a_matching_hash(copy_of, csv):
    copy = copy_of("pac-bayes")
    tensors = safetensors.torch.load((copy.folder / "posterior.safetensors").read_bytes())
    tensors["0.mean"][0] += 0.5
    copy.replace("posterior.safetensors", safetensors.torch.save(tensors))
    assert "terms." in reason(copy, csv)


@pytest.mark.parametrize("method", ["holdout", "single-draw"])
def test_an_edited_model_with_a_matching_hash(method, copy_of, csv):
    copy = copy_of(method)
    model = onnx.load(copy.folder / "model.onnx")
    weight = [tensor for tensor in model.graph.initializer if "weight" in tensor.name][-1]
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    copy.replace("model.onnx", model.SerializeToString())
    assert ("errors" if method == "holdout" else "not the certified predictor") in reason(copy, csv)


def test_another_graph_with_a_matching_hash(copy_of, issued, csv):
    copy = copy_of("compression")
    copy.replace("model.onnx", (issued("holdout") / "model.onnx").read_bytes())
    assert "answers differently" in reason(copy, csv)


def test_a_draw_that_was_not_paid_for(copy_of, csv):
    copy = copy_of("single-draw")
    copy.replace("draw.json", b'{"draw": 1000}')
    assert "paid for" in reason(copy, csv)


def test_picks_that_are_not_the_worst(copy_of, csv):
    copy = copy_of("pick-to-learn")
    steps = json.loads((copy.folder / "picks.json").read_text())
    steps[0], steps[1] = steps[1], steps[0]
    copy.replace("picks.json", json.dumps(steps).encode())
    assert "did not pick the worst" in reason(copy, csv)


def test_a_code_that_goes_on(copy_of, csv):
    copy = copy_of("compression")
    content = (copy.folder / "model.code").read_bytes()
    assert code.decode(content, [3 * 259 + 3])[0] == 0
    copy.replace("model.code", content + b"\0")
    assert "does not decode" in reason(copy, csv)


def test_code_named_in_the_certificate_is_never_run(copy_of, csv, cli):
    copy = copy_of("compression")
    script, trace = copy.folder / "net.py", copy.folder / "ran"
    script.write_text(f"open({str(trace)!r}, 'w').close()")
    copy.edit(lambda document: document["recipe"].update(arch=f"{script}:make"))
    run = cli("verify", copy.folder, "--train", csv)
    assert (run.status, trace.exists()) == (3, False) and "--arch" in run.out


def test_the_stored_sample_still_opens_and_verifies():
    folder = Path(__file__).parents[1] / "samples" / "certificate"
    stored = genbound.load(folder / "verification.json")
    assert str(stored).startswith("Verified: with 95 % confidence")
    assert genbound.verify(folder, folder / "kinds.csv").value == pytest.approx(stored.value)
    assert genbound.load(folder).predict([[0.004, 2000, 0], [0, 2020, 0]]).tolist() == [
        "ant",
        "bee",
    ]
