"""Where a guess could change a number there is a question, and its answer gives the right count."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from torch import nn

import genbound
from genbound import InputError
from genbound._base.notes import recomputing
from genbound._models.answers import check_logits, check_score
from tests.predictors.test_own_counts import answers, blobs


def test_a_threshold_cuts_the_score_of_the_positive_class():
    x, y = blobs()
    names = np.array(["bad", "good"])[y]
    logistic, svm = LogisticRegression().fit(x, names), LinearSVC().fit(x, names)
    net = nn.Linear(4, 2)
    net.weight.data = torch.eye(2, 4)
    bad = logistic.predict_proba(x)[:, 0]
    for model, score, cut in [
        (logistic, bad, 0.3),
        (svm, -svm.decision_function(x), 0.3),
        (net, net(torch.tensor(x)).softmax(1)[:, 0].detach().numpy(), 0.7),
        (lambda rows: logistic.predict_proba(rows)[:, 0], bad, 0.3),
    ]:
        found = answers(model, (x, names), threshold=cut, positive="bad", classes="bad,good")
        said = np.array(found.classes)[found.guesses]
        assert np.array_equal(said == "bad", score > cut) and found.threshold == cut
        assert np.allclose(found.scores, score, atol=1e-6)
    with pytest.raises(InputError, match="positive='bad'"):
        answers(logistic, (x, names), threshold=0.3)
    with pytest.raises(InputError, match="scores for the other class"):
        answers(model, (x, names), threshold=0.3, classes="bad,good")


def test_scores_come_beside_the_models_own_answers():
    x, y = blobs(k=3)
    logistic, svm = LogisticRegression().fit(x, y), LinearSVC().fit(x, y)
    for model, own in ((logistic, logistic.predict_proba), (svm, svm.decision_function)):
        found = answers(model, (x, y), scores=True)
        assert np.allclose(found.scores, own(x))
        assert np.array_equal(found.guesses, model.predict(x)) and found.threshold is None
    with pytest.raises(InputError, match="no scores"):
        answers(lambda rows: ["0"] * len(rows), (x, y), scores=True)


def test_scores_that_contradict_the_models_own_labels_are_refused():
    class Reversed(LogisticRegression):
        def predict_proba(self, x):
            return super().predict_proba(x)[:, ::-1]

    for classes in (2, 4):
        x, y = blobs(k=classes)
        with pytest.raises(InputError, match="contradict its own labels"):
            answers(Reversed().fit(x, y), (x, y), scores=True)


def test_stray_answers_are_kept_as_given_and_never_quoted():
    x, y = blobs()

    def hedging(rows):
        return [
            "ask Jane" if abs(v) < 0.01 else None if v > 3 else int(v > 0.7) for v in rows[:, 1]
        ]

    found = answers(hedging, (x, y))
    spelt = {"ask Jane": "ask Jane", None: "nan"}
    assert found.unknown_answers.tolist() == [spelt.get(v) for v in hedging(x)]
    assert "ask Jane" in found.unknown_answers and "Jane" not in str(found.warnings)
    with pytest.raises(InputError, match="another spelling or numbering"):
        answers(lambda rows: (rows[:, 1] > 0.7) * 1, (x, y + 1))
    with pytest.raises(InputError, match="may be scores"):
        answers(lambda rows: (rows[:, 1] ** 2).astype(int), (x, y))


@pytest.mark.parametrize("scale", [1, 100])
def test_a_least_squares_fit_is_not_cut_at_zero(scale):
    x, y = blobs(600)
    fit = LinearRegression().fit(x, scale * y)
    with pytest.raises(InputError, match="do not behave like logits"):
        answers(lambda rows: fit.predict(rows), (x, y))
    assert np.array_equal(
        answers(fit, (x, y), threshold=scale / 2).guesses, fit.predict(x) > scale / 2
    )


def evidence(check, *arguments):
    with recomputing() as found:
        check("it", *arguments)
    return [note.code for note in found]


def test_scores_that_are_misread_are_noticed():
    rng = np.random.default_rng(0)
    p = rng.beta(1, 2, 500)
    y = rng.random(500) < p
    assert evidence(check_score, 1 - p, y, 0.5) == ["score-backwards"]
    assert evidence(check_score, 100 * p, y, 0.5) == ["threshold-scale"]
    assert evidence(check_score, np.r_[p[:-1], 999], y, 0.5) == ["placeholder-scores"]
    assert evidence(check_score, p, y, 50) == ["threshold-scale"]
    assert evidence(check_score, p + 1, y, 0.5) == ["all-positive"]
    assert evidence(check_score, np.maximum(p, 1 - p), y, 0.7) == ["score-is-confidence"]


def test_honest_scores_raise_under_one_false_alarm_in_a_thousand():
    rng, alarms, runs = np.random.default_rng(0), 0, 4000
    for _ in range(runs):
        n, centre = rng.choice([30, 200, 1000]), rng.uniform(-4, 4)
        logits = rng.normal(centre, rng.uniform(1.5, 4), n)
        p = 1 / (1 + np.exp(-logits))
        y = rng.random(n) < p
        alarms += bool(evidence(check_score, p, y, 0.5) + evidence(check_logits, logits, y))
        alarms += bool(evidence(check_score, rng.random(n), y, 0.5))  # A useless model is honest.
    assert alarms < 2 * runs / 1000


def test_a_batch_dependent_model_is_judged_only_if_it_is_called_row_by_row():
    x, y = blobs()

    def top_half(rows):
        return rows[:, 1] >= np.median(rows[:, 1])

    with pytest.raises(InputError, match="one row at a time"):
        genbound.holdout((x, y), model=top_half)
    in_training = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    with pytest.raises(InputError, match="one row at a time"):
        answers(lambda rows: in_training(rows), (x, y))
    assert answers(top_half, (x, y), "batch-dependent").guesses.all()


def test_a_column_of_subgroups_is_given_or_withheld_as_the_user_says():
    x, y = blobs()
    table = pd.DataFrame({"v": x[:, 1], "sex": np.arange(300) % 2, "label": y})

    def model(rows):
        return rows.v - 9 * rows.get("sex", 0) > 0.7

    with pytest.raises(InputError, match="drop='sex'"):
        genbound.holdout(table, model=model, by="sex")
    given = genbound.holdout(table, model=model, by="sex", assume="model-reads-columns")
    assert given.errors == (model(table) != y).sum()
    withheld = genbound.holdout(table, model=model, by="sex", drop="sex")
    assert withheld.errors == (model(table[["v"]]) != y).sum() < given.errors


def test_a_library_that_refuses_a_frame_is_not_given_an_array():
    x, y = blobs()
    frame = pd.DataFrame(x, columns=list("abcd"))
    model = LogisticRegression().fit(frame, y)
    table = frame.iloc[:, ::-1].assign(label=y)
    with pytest.raises(InputError, match="feature names should match"):
        answers(lambda rows: model.predict(rows), table)
    assert np.array_equal(answers(model.predict, table).guesses, model.predict(frame))


def test_a_function_is_not_given_a_category_named_none_as_a_missing_value(tmp_path):
    codes, path = np.random.default_rng(0).integers(3, size=300), tmp_path / "rows.csv"
    table = pd.DataFrame({"cover": np.array(["None", "Part", "Full"])[codes], "label": codes == 0})
    table.to_csv(path, index=False)
    steps = SimpleImputer(strategy="most_frequent"), OneHotEncoder(), LogisticRegression()
    model = make_pipeline(*steps).fit(table[["cover"]], table.label)

    def errors(data, function=lambda rows: model.predict(rows), **options):
        return genbound.holdout(data, model=function, **options).errors

    with pytest.raises(InputError, match=r"'cover'.*keep_default_na.*assume='none-is-missing'"):
        errors(path)
    assert errors(pd.read_csv(path, keep_default_na=False, na_values=[""])) == 0
    assert errors(path, model) == 0
    as_missing = model.predict(pd.read_csv(path)[["cover"]])
    assert errors(path, assume="none-is-missing") == (as_missing != table.label).sum() > 0
    assert errors(path, lambda rows: ~rows.cover.isin(["Part", "Full"])) == 0


def test_layers_that_could_change_places_are_asked_about():
    names = ("input", "hidden", "output")
    state = {
        f"{name}.weight": torch.randn(size, 4) for name, size in zip(names, (4, 4, 2), strict=True)
    }
    with pytest.raises(InputError, match="comes before"):
        answers(dict(sorted(state.items())), blobs(), arch="mlp")


def test_a_numpy_function_imports_no_torch():
    code = (
        "import sys, numpy as np, genbound\n"
        "x = np.random.default_rng(0).normal(size=(50, 2))\n"
        "genbound.holdout((x, x[:, 0] > 0), model=lambda rows: 9 * rows[:, 0])\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert not subprocess.run([sys.executable, "-c", code], env=os.environ).returncode


@pytest.mark.parametrize("marks", [[-1.0], [-99.0] * 600])
def test_probabilities_with_marks_for_failed_rows_are_not_read_as_logits(marks):
    rng = np.random.default_rng(0)
    x = np.append(rng.random(5000), marks)[:, None]
    with pytest.raises(InputError, match="threshold"):
        genbound.holdout((x, rng.random(len(x)) < 0.98), model=lambda rows: rows[:, 0])
