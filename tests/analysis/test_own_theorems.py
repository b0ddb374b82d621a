"""`genbound.profile`, and theorems that the user brings."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import genbound
from genbound.theory import Bound, NotApplicable, covering_bound
from tests.training.tasks import blobs

DATA = blobs(60, size=3)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2, bias=False)).double()


def test_the_profile_is_what_analyze_reads_and_cannot_change_the_model(model):
    init = copy.deepcopy(model)
    init[0].reset_parameters(), init[2].reset_parameters()
    found = genbound.profile(model, DATA, init=init)
    assert (
        covering_bound(found, 0.05) == genbound.analyze(model, DATA, init=init).bounds["covering"]
    )
    first, last = found.weights
    assert np.array_equal(first.weight, model[0].weight.detach())
    assert np.array_equal(first.reference_bias, init[0].bias.detach())
    assert (last.kind, last.bias, last.reference_bias) == ("dense", None, None)
    moved = np.linalg.norm(last.weight - last.reference_weight)
    assert found.norms[1].distance == pytest.approx(moved)
    assert not genbound.profile(model, DATA).weights[0].reference_weight.any()
    for values in (first.weight, found.margins):
        with pytest.raises(ValueError, match="read-only"):
            values *= 0


def test_a_model_without_a_graph_has_no_profile():
    def model(x):
        return x[:, :2]

    with pytest.raises(NotApplicable, match="has no profile"):
        genbound.profile(model, DATA)
    report = genbound.analyze(model, DATA, theorems={"mine": covering_bound})
    assert report.not_applicable["mine"] == report.not_applicable["covering"]


def test_a_users_theorem_is_marked_and_stays_out_of_the_verdict(model, tmp_path):
    def perfect(profile, delta):
        return Bound.of(np.float32(0.001), delta, profile, width=profile.graph.layers[0].outputs)

    theorems = {"perfect": perfect, "huge": lambda p, d: Bound(7.0, d, False, None, None)}
    plain, report = genbound.analyze(model, DATA), genbound.analyze(model, DATA, theorems=theorems)
    assert (report.verdict, report.deltas) == (plain.verdict, plain.deltas)
    assert [name for name, bound in report.bounds.items() if not bound.checked] == list(theorems)
    assert report.bounds["perfect"].terms == {"width": 4}
    assert (report.bounds["huge"].value, report.bounds["huge"].vacuous) == (1, True)
    text = " ".join(str(report).split())
    assert text.startswith("Nothing here beats guessing") and "for picking" not in text
    assert "perfect (yours, unchecked) 0.101 %" in text
    report.save(tmp_path / "report.json")
    assert genbound.load(tmp_path / "report.json") == report


def test_a_theorem_that_fails_is_named_and_the_others_still_come(model):
    def declines(profile, delta):
        raise NotApplicable("it needs three layers")

    faults = {
        "ZeroDivisionError: division by zero": lambda p, d: 1 / 0,
        "a float, not a genbound.theory.Bound": lambda p, d: 0.1,
        "at value": lambda p, d: Bound(math.nan, d, False, None, None),
        "-1.0 is not from 0 to 1": lambda p, d: Bound(-1, d, False, None, None),
        "at terms.a": lambda p, d: Bound(0.1, d, False, None, None, {"a": "text"}),
        "at terms.b": lambda p, d: Bound(0.1, d, False, None, None, {"b": (x for x in ())}),
        "read-only": lambda p, d: p.margins.sort(),
    }
    theorems = faults | {"declines": declines, "works": covering_bound}
    report = genbound.analyze(model, DATA, theorems=theorems)
    assert report.bounds["works"].log10_uncapped == report.bounds["covering"].log10_uncapped
    assert all(fault in report.not_applicable[fault] for fault in faults)
    assert report.not_applicable["declines"] == "it needs three layers"
    assert [note.code for note in report.warnings].count("theorem-failed") == len(faults)


@pytest.mark.parametrize(
    ("theorems", "message"),
    [
        ([covering_bound], "takes a dict"),
        ({"Holdout": covering_bound}, "another name"),
        ({"a\nb": covering_bound}, "a line of text"),
        ({"mine": 0.1}, "must be a function"),
    ],
)
def test_what_is_no_set_of_theorems_is_refused_at_once(theorems, message):
    with pytest.raises(genbound.InputError, match=message):
        genbound.analyze("absent.onnx", DATA, theorems=theorems)
