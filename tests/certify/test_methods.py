"""Each method from a raw table to a verified certificate, and its formula against a reference."""

import json
import math

import numpy as np
import onnxruntime
import pytest
from scipy import optimize, special, stats

import genbound
from genbound._certify.methods import METHODS
from genbound.theory import pick_to_learn_bound
from tests.certify.conftest import blobs, table


def kl_inverse(q, c):
    def gap(p):
        return special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - c

    return optimize.brentq(gap, q, 1 - 1e-15, xtol=1e-14)


def maurer(q, nats, n, delta):
    return kl_inverse(q, max(0, nats + math.log(2 * math.sqrt(n) / delta)) / n)


def sampled(errors, draws, nats, n, delta):
    return maurer(kl_inverse(errors / draws, math.log(8 / delta) / draws), nats, n, delta * 7 / 8)


def reference(method, t, n, delta, folder):
    if method == "holdout":
        return stats.beta.ppf(1 - delta, t["errors"] + 1, n - t["errors"])
    if method == "pac-bayes":
        return sampled(t["errors"], t["draws"], t["kl"] + t["price"], n, delta)
    if method == "single-draw":
        return maurer(t["errors"] / n, t["log_ratio"] + t["price"], n, delta / t["draws"])
    if method == "compression":
        bits = 8 * (folder / "model.code").stat().st_size
        return kl_inverse(t["errors"] / n, (bits * math.log(2) - math.log(delta)) / n)
    if method == "pick-to-learn":
        return pick_to_learn_bound(int(t["picks"] + t["errors_left"]), n, delta / t["stops"])
    nats = t["stage_2_kl"] + t["stage_2_price"]
    return sampled(t["stage_2_errors"], t["stage_2_draws"], nats, n, delta * 3 / 4)


@pytest.mark.parametrize("method", METHODS)
def test_a_raw_table_gets_a_true_and_useful_certificate(method, issued, csv, cli):
    folder = issued(method)
    found, unseen = genbound.load(folder), table(1500, seed=1)
    error = np.mean(found.predict(unseen[["mass", "dose", "year"]]) != unseen["label"])
    assert error <= found.value < 0.4
    assert found.value == pytest.approx(reference(method, found.terms, found.n, 0.035, folder))
    assert sum(item.delta for item in found.deltas) == pytest.approx(0.035, rel=1e-12)
    edges = [(part.start, part.stop) for part in found.split]
    assert [start for start, _ in edges] == [0, *(stop for _, stop in edges[:-1])]
    assert edges[-1] == (300 - found.n, 300)
    assert (folder / "model.onnx").exists() == (found.predictor == "deterministic")

    run = cli("verify", folder, "--train", csv, "--json", "-")
    answer = json.loads(run.out)
    assert (run.status, answer["value"]) == (0, found.value)
    assert "node for node" in run.out or method == "holdout"


def test_the_written_model_takes_the_table_as_stored(issued):
    unseen = table(200, seed=2)
    session = onnxruntime.InferenceSession(issued("compression") / "model.onnx")
    (logits,) = session.run(None, {"input": unseen.iloc[:, :3].to_numpy(np.float32)})
    classes = json.loads(session.get_modelmeta().custom_metadata_map["genbound.classes"])
    assert np.mean(np.array(classes)[logits.argmax(1)] == unseen["label"]) > 0.9


def test_a_stochastic_predictor_draws_for_each_row_and_repeats_with_its_seed(issued):
    found = genbound.load(issued("pac-bayes"))
    undecided = np.tile([4 / 3 * 0.001, 2000 + 4 / 3 * 5, 4 / 3 * 300], (60, 1))
    first = found.predict(undecided, seed=1)
    assert len(set(first)) > 1
    assert (first == found.predict(undecided, seed=1)).all()
    assert (first != found.predict(undecided, seed=2)).any()
    assert len({found.predict(undecided[:1])[0] for _ in range(60)}) > 1
    assert found.predict(undecided[:0]).shape == (0,)


def test_a_prior_learned_on_half_leaves_the_other_half(cli, tmp_path):
    x, y = blobs(400)
    np.savez(tmp_path / "data.npz", x=x, y=y + 1)
    data = ["--train", tmp_path / "data.npz"]
    options = [
        "--prior-fraction",
        0.5,
        "--epochs",
        20,
        "--tries",
        4,
        "--std",
        2,
        "--require",
        0.001,
    ]
    run = cli("certify", *data, "--test", data[1], "--out", tmp_path / "out", *options)
    found = genbound.load(tmp_path / "out")
    assert run.status == 1 and "--require" in run.err
    assert (found.method, found.n, found.test.n) == ("pac-bayes", 200, 400)
    assert found.deltas[-1].delta == pytest.approx(0.05 * 3 / 4)
    terms = found.terms
    nats = terms["kl"] + terms["price"]
    assert found.value == pytest.approx(sampled(terms["errors"], terms["draws"], nats, 200, 0.0125))
    assert np.mean(found.predict(x[:200]) == y[:200] + 1) > 0.9
    run = cli("verify", tmp_path / "out", *data)
    assert run.status == 0 and "does not repeat that training" in " ".join(run.out.split())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("arch", [None, "cnn:4"])
def test_cuda_certificates_verify_on_the_cpu(method, arch, cuda, tmp_path):
    x, y = blobs(600, (1, 12, 12))
    x[y == 0, :, ::3] += 4
    x[y == 1, :, :, ::3] -= 4
    found = genbound.certify(train=(x, y), method=method, arch=arch, device=cuda, out=tmp_path)
    assert found.value < 0.4
    for device in ("cpu", cuda):
        answer = genbound.verify(tmp_path, (x, y), device=device)
        assert answer, answer.reason
