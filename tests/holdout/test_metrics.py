"""Each metric's measured value against scikit-learn's, and its bound against a reference."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import beta
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression, Ridge

import genbound
from genbound import InputError, Loss, holdout
from genbound._holdout.metrics import KINDS, Metric


def estimates(result):
    return {g.metric: g.estimate for g in result.guarantees if g.subset is None}


@pytest.fixture(scope="module")
def four_classes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1200, 4))
    y = (x + rng.normal(size=x.shape)).argmax(axis=1)
    models = [LogisticRegression().fit(x[:size], y[:size]) for size in (600, 25)]
    return x[600:], y[600:], *models


def test_metrics_of_several_classes_and_their_differences(four_classes):
    x, y, new, old = four_classes
    expected = {
        "accuracy": lambda m: reference.accuracy_score(y, m.predict(x)),
        "balanced-error": lambda m: 1 - reference.balanced_accuracy_score(y, m.predict(x)),
        "recall[2]": lambda m: reference.recall_score(y, m.predict(x), average=None)[2],
        "precision[2]": lambda m: reference.precision_score(y, m.predict(x), average=None)[2],
        "f1[2]": lambda m: reference.f1_score(y, m.predict(x), average=None)[2],
        "macro-f1": lambda m: reference.f1_score(y, m.predict(x), average="macro"),
        "top-error[2]": lambda m: 1 - reference.top_k_accuracy_score(y, m.predict_proba(x), k=2),
    }
    result = holdout((x, y), model=new, against=old, metrics=list(expected))
    found = estimates(result)
    for name, value in expected.items():
        assert found[name] == pytest.approx(value(new))
        assert found[f"{name}-difference"] == pytest.approx(value(new) - value(old))
    assert all((g.value > g.estimate) == (g.side == "upper") for g in result.guarantees)
    assert sum(g.delta for g in result.guarantees) == pytest.approx(0.05)
    stored = holdout((x, y), score=new.predict_proba(x), metrics=["accuracy", "top-error[2]"])
    assert estimates(stored).items() <= found.items()


def test_auc_and_a_loss_of_scores_need_no_threshold(scored, held, pipeline):
    brier = Loss(lambda y, s: (s - (y == "good")) ** 2, 0, 1, name="brier", scores=True)
    asked = {"label": "loan", "metrics": ["auc", brier]}
    results = [
        holdout(scored, score="s", **asked),
        holdout(held, model=pipeline, **asked),
        holdout(scored, model=lambda rows: rows["s"].to_numpy(), positive="good", **asked),
    ]
    good = scored.loan == "good"
    for result in results:
        assert estimates(result) == pytest.approx(
            {
                "auc": reference.roc_auc_score(good, scored.s),
                "brier": reference.brier_score_loss(good, scored.s),
            }
        )
        assert result.value == results[0].value and result.threshold is None
    flipped = holdout(
        scored.assign(s=-scored.s), score="s", positive="bad", **asked | {"metrics": "auc"}
    )
    assert flipped.value == holdout(scored, score="s", label="loan", metrics="auc", seed=3).value


def test_the_auc_of_two_models(scored):
    result = holdout(scored, label="loan", score="s", against="income", require="auc-difference>=0")
    own, rival = (
        reference.roc_auc_score(scored.loan == "good", scored[x]) for x in ("s", "income")
    )
    assert estimates(result) == pytest.approx({"auc-difference": own - rival})


def test_two_regressors():
    x = np.random.default_rng(0).normal(size=(400, 2))
    y, (new, old) = x[:, 0], (Ridge(alpha).fit(x, x[:, 0]) for alpha in (40, 400))
    result = holdout((x, y), model=new, against=old, metrics="absolute-error[0.5]")
    own, rival = (np.minimum(np.abs(m.predict(x) - y), 0.5).mean() for m in (new, old))
    assert list(estimates(result).values()) == pytest.approx([own, own - rival])


def test_a_gap_is_the_largest_difference_within_a_column(scored):
    result = holdout(scored, label="loan", prediction="p", by=["sex", "job"], metrics="error-gap")
    wrong = scored.p != scored.loan
    (only,) = result.guarantees
    assert only.estimate == pytest.approx(
        max(np.ptp(wrong.groupby(scored[x]).mean()) for x in ("sex", "job"))
    )
    assert only.value > only.estimate and only.delta == 0.05


def test_shares_give_the_metrics_of_the_true_population(four_classes):
    x, y, model, _ = four_classes
    shares, p = {0: 0.7, 1: 0.2, 2: 0.07, 3: 0.03}, model.predict(x)
    weights = {"sample_weight": np.array([shares[c] / (y == c).sum() for c in y])}
    expected = {
        "error": 1 - reference.accuracy_score(y, p, **weights),
        "precision[3]": reference.precision_score(y, p, average=None, **weights)[3],
        "false-positive-rate[3]": 1 - reference.recall_score(y != 3, p != 3, **weights),
        "macro-f1": reference.f1_score(y, p, average="macro", **weights),
    }
    result = holdout((x, y), prediction=p, shares=shares, metrics=list(expected))
    assert estimates(result) == pytest.approx(expected)
    with pytest.raises(InputError, match="classes that have rows"):
        holdout((x, y), prediction=p, shares="0=0.5,1=0.5")


@pytest.mark.parametrize(
    ("rule", "outcome"),
    [("error<=0.13", "met"), ("error<=0.11", "undecided"), ("error<=0.07", "broken")],
)
def test_three_outcomes_from_rows_and_from_counts(rule, outcome):
    table = pd.DataFrame({"label": 0, "p": np.arange(1000) % 10 == 0}).astype(int)
    counts = holdout(errors=100, samples=1000, require=rule)
    assert holdout(table, prediction="p", classes="0,1", require=rule).rules == counts.rules
    (found,) = counts.rules
    assert (found.outcome, counts.passed) == (outcome, outcome == "met")
    if outcome == "broken":
        assert found.disproved_by.value == pytest.approx(beta.ppf(0.05, 100, 901))
    if outcome == "undecided":
        sizes = [round((1000 + found.more_labels) * factor / 10) for factor in (0.85, 1.15)]
        assert [holdout(errors=k, samples=10 * k, require=rule).passed for k in sizes] == [0, 1]


def test_the_advice_counts_a_whole_new_test_unless_rows_may_be_added():
    for sequential, words, used in ((False, "A new test with about", 1000), (True, "About", 0)):
        result = holdout(errors=100, samples=1000, require=0.11, sequential=sequential)
        advised = re.search(rf"{words} ([\d,]+) ", " ".join(str(result).split()))[1]
        expected = used + result.rules[0].more_labels
        assert int(advised.replace(",", "")) == pytest.approx(expected, rel=0.05)


def test_the_advice_names_the_subgroup_that_measures_below_the_rule():
    right = np.append(np.arange(1000) < 790, np.arange(20) < 17)
    table = pd.DataFrame({"ok": right, "site": ["large"] * 1000 + ["small"] * 20})
    text = " ".join(str(holdout(table, value="ok", by="site", require="mean>=0.8")).split())
    assert "is broken, if the true value is the measured 0.79 for site=large" in text


def test_a_rules_direction_decides_the_side_and_only_that_takes_a_share():
    table = pd.DataFrame({"toxic": np.arange(400) % 20 == 0})
    (only,) = holdout(table, value="toxic", metrics="mean", require="mean<=0.1").guarantees
    assert (only.side, only.value) == ("upper", pytest.approx(beta.isf(0.05, 21, 380), rel=1e-4))
    both = holdout(table, value="toxic", require=["mean<=0.1", "mean>=0.01"])
    assert [(g.side, g.delta) for g in both.guarantees] == [("upper", 0.025), ("lower", 0.025)]


def test_a_chosen_threshold_claims_the_rule_and_no_more(scored, held, pipeline):
    asked = {"label": "loan", "threshold": "choose", "require": "recall[good]>=0.9", "by": "sex"}
    result = holdout(scored, score="s", metrics=["precision[good]", "error"], **asked)
    good = scored[scored.loan == "good"]
    assert result.passed and {g.value for g in result.guarantees if "recall" in g.metric} == {0.9}
    assert 0.9 < (good.s > result.threshold).groupby(good.sex).mean().min() < 0.96
    assert repr(result.threshold) in str(result)
    by_model = holdout(
        held, model=pipeline, positive="good", metrics=["precision[good]", "error"], **asked
    )
    assert by_model.threshold == pytest.approx(result.threshold)
    other = holdout(scored, score="s", label="loan", threshold="choose", require="f1[bad]>=0.6")
    assert other.passed and "random-split" in {note.code for note in other.assumptions}


def test_a_threshold_that_is_chosen_on_groups_is_not_needlessly_low(scored):
    asked = {"label": "loan", "score": "s", "threshold": "choose", "require": "recall[good]>=0.8"}
    result = holdout(scored, group=np.arange(800) // 2, **asked)
    assert result.passed and result.threshold > 0.4 and result.guarantees[0].n < 400 * 0.7
    assert result.threshold_rows == 2 * (400 // 3)


def test_a_class_counts_even_if_all_its_rows_went_to_choosing_the_threshold():
    y, asked = np.arange(300) == 0, {"threshold": "choose", "shares": {0: 0.7, 1: 0.3}}
    for seed in range(8):
        table = pd.DataFrame({"label": y * 1, "s": np.random.default_rng(seed).random(300) + y / 2})
        assert holdout(table, score="s", require=0.1, **asked).value > 0.25


def test_a_rival_may_have_its_own_threshold(scored):
    asked = {"label": "loan", "score": "s", "against": "old", "threshold": 0.5}
    table = scored.assign(old=100 * scored.s)
    with pytest.raises(InputError, match="another scale"):
        holdout(table, **asked)
    result = holdout(table, against_threshold=50, **asked)
    assert (result.guarantees[0].estimate, result.against_threshold) == (0, 50)


def test_a_loss_sees_abstentions_beside_typed_labels():
    x, y = np.arange(100.0)[:, None], np.arange(100) % 2
    p = np.where(np.arange(100) < 10, "abstain", (y * (np.arange(100) < 80)).astype(object))
    cost = Loss(lambda y, p: np.where(p == "abstain", 1, 5 * (y != p)), 0, 5)
    for source in ({"prediction": p}, {"model": lambda rows: p[np.asarray(rows, int)[:, 0]]}):
        result = holdout((x, y), metrics=cost, **source)
        assert result.guarantees[0].estimate == pytest.approx(0.1 + 0.5)
        assert "abstain" not in str(result.to_dict())


def test_flat_names_suit_mlflow_and_stay_apart():
    table = pd.DataFrame({"y": ["<=50K", ">50K"] * 60, "code": ["C++"] * 60 + ["C#"] * 60})
    asked = ["recall[<=50K]", "recall[>50K]", "recall[>50K]-gap"]
    result = holdout(table.assign(p=table.y), prediction="p", by="code", metrics=asked)
    flat = result.to_metrics()
    assert len(flat) == 2 * len(result.guarantees) + 1
    assert flat["recall_gt_50K.lower"] == result.guarantees[1].value
    assert all(re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) for name in flat)


def test_the_robust_error_of_a_linear_model_is_that_of_exact_distances():
    import torch

    x = np.random.default_rng(0).normal(size=(1000, 2)).astype("f4")
    y, layer = (x[:, 0] > 0).astype(int), torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0, 0.0], [3.0, 0.0]])
    result = holdout((x, y), model=layer, require="robust-error[0.25]<=0.05")
    near = int((np.abs(x[:, 0]) <= 0.25).sum())
    assert result.value == pytest.approx(beta.isf(0.05, near + 1, 1000 - near))
    # The model makes no plain error, so nothing proves that the rule is broken.
    assert result.rules[0].outcome == "undecided"
    assert sum(g.delta for g in result.curve) <= 0.05 and result.curve[10].value > result.value
    assert genbound.Holdout.figure(result, "robustness").axes[0].lines


def test_a_new_metric_whose_condition_reads_the_answers_is_not_paired(scored, monkeypatch):
    def make(label):
        return Metric(lambda rows: ~rows.has(label), lambda rows: ~rows.answered(label), "lower")

    monkeypatch.setitem(KINDS, "npv", replace(KINDS["precision"], make=make))
    asked = {"label": "loan", "prediction": "p", "against": np.where(scored.s > 0.2, "good", "bad")}
    own, known = (
        holdout(scored, metrics=f"{x}-difference", **asked).value
        for x in ("npv[bad]", "precision[good]")
    )
    assert own == known
