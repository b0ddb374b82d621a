"""How the verdict shares δ among bounds, and that a stored one outlives its release."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import genbound
from genbound import theory
from genbound._analyze import head_search, sharpness, theorems
from genbound._analyze.analyze import recompute
from genbound.theory._guarantee import Spent
from tests.analysis.test_analyze import task


@pytest.mark.parametrize(
    ("errors", "withdrawn", "settings", "winner", "share"),
    [
        ({"vc": 200, "head": 100}, (), 1, "head", 0.025),
        ({"vc": 200, "head": 100}, (), 5, "head", 0.005),
        ({"vc": 200, "head": 100}, ("pac-bayes-sharpness", "covering"), 1, "head", 0.0125),
        ({"vc": 200, "disagreement": 100}, (), 5, "disagreement", 0.045),
        ({"disagreement": 100}, (), 1, "disagreement", 0.045),
        ({"vc": 200, "head": 100, "disagreement": 300}, (), 1, "head", 0.0025),
        ({"vc": 200, "head": 100, "disagreement": 101}, (), 1, "disagreement", 0.045),
    ],
)
def test_each_bound_is_taken_at_its_share(errors, withdrawn, settings, winner, share):
    at = {name: partial(theory.holdout_bound, k, 1000, classes=2) for name, k in errors.items()}
    bounds = {name: bound(0.05) for name, bound in at.items()}
    shares, items = theorems.share_delta([*errors, *withdrawn], 0.1, 2, settings)
    expected = theory.binomial_upper(errors[winner], 1000, share)
    assert theorems.least_bound(bounds, at, shares) == (winner, pytest.approx(expected))
    assert sum(item.delta for item in items) < 0.1 + 1e-15


DATA = task(3000)
MODEL = LogisticRegression().fit(*DATA)


@pytest.fixture(scope="module")
def stored():
    return genbound.analyze(MODEL, DATA)


def claims(report):
    return report.verdict, report.deltas, {name: x.value for name, x in report.bounds.items()}


def test_a_new_theorem_and_other_searches_leave_a_stored_report_as_it_was(stored, monkeypatch):
    assert set(stored.choices) == {"head", "pac-bayes-sharpness"}
    monkeypatch.setitem(theorems.BOUNDS, "newer", theorems.BOUNDS["vc"])
    assert genbound.analyze(MODEL, DATA).verdict.value > stored.verdict.value
    monkeypatch.setattr(sharpness.Sharpness, "_refine", None)
    monkeypatch.setattr(head_search, "_best_choice", None)
    monkeypatch.setattr(theorems, "__version__", "99.0")
    assert claims(recompute(stored, model=MODEL, train=DATA)) == claims(stored)


def test_a_theorem_that_now_covers_more_models(stored):
    """The shares are then the earlier release's, and only an earlier release's."""
    kept = [item.purpose for item in stored.deltas if item.purpose != "vc"]
    earlier = replace(
        stored,
        bounds={name: stored.bounds[name] for name in kept},
        deltas=tuple(Spent(name, 0.05 / len(kept)) for name in kept),
    )
    assert recompute(earlier, model=MODEL, train=DATA).deltas == stored.deltas
    again = recompute(replace(earlier, genbound_version="0.0.1"), model=MODEL, train=DATA)
    assert again.deltas == earlier.deltas and again.verdict.value < stored.verdict.value
    assert "stored-shares" in {note.code for note in again.assumptions}


def test_shares_and_choices_that_nothing_paid_for_are_not_taken(stored):
    greedy = [Spent(x.purpose, 0.049 if x.purpose == "head" else 1e-5) for x in stored.deltas]
    assert claims(recompute(replace(stored, deltas=greedy), model=MODEL, train=DATA)) == claims(
        stored
    )
    for name, place, value in (
        ("head", 4, 99.0),
        ("head", 2, -1.0),
        ("pac-bayes-sharpness", 2, 0.7),
    ):
        choice = list(stored.choices[name])
        choice[place] = value
        with pytest.raises(genbound.InputError, match="cannot make"):
            recompute(replace(stored, choices={name: choice}), model=MODEL, train=DATA)


def test_the_stored_surrogate_is_the_one_that_is_trained_again():
    model, new = (
        DecisionTreeClassifier(max_depth=2, random_state=0).fit(*DATA),
        task(300, seed=1)[0],
    )
    copied = genbound.analyze(model, DATA, unlabelled=new, assume="untuned-settings")
    again = recompute(copied, model=model, train=DATA, unlabelled=new)
    assert (again.surrogate, claims(again)) == (copied.surrogate, claims(copied))
    assert "independent-surrogate" in {x.code for x in again.bounds["disagreement"].assumptions}


def test_the_claims_of_an_earlier_file_keep_their_attributes():
    samples = Path(__file__).parents[1] / "samples"
    document = json.loads((samples / "analysis.json").read_text(encoding="utf-8"))
    report = genbound.load(samples / "analysis.json")
    assert report.guarantees == (report.verdict,) and report.verdict.n == document["holdout"]["n"]
    pairs = zip(
        (report.verdict, *report.per_class),
        (document["verdict"], *document["per_class"]),
        strict=True,
    )
    assert all(getattr(claim, key) == was for claim, old in pairs for key, was in old.items())
    assert np.isclose(report.verdict.estimate, report.holdout.errors / report.holdout.n)
