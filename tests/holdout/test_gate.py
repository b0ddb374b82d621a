"""Metrics, rules, subgroups and groups, against scikit-learn and scipy."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
from scipy.stats import beta
from skl2onnx import to_onnx
from sklearn import metrics as reference
from sklearn.linear_model import LinearRegression, LogisticRegression

import genbound
from genbound import InputError, Loss, holdout

METRICS = ["error", "balanced-error", "recall[bad]", "precision[bad]", "false-positive-rate[bad]"]


def codes(result):
    return {note.code for note in result.warnings}


def test_every_source_of_answers_gives_scikit_learns_metrics(held, scored, pipeline):
    asked = {"label": "loan", "metrics": METRICS, "by": "sex"}
    result = holdout(held, model=pipeline, **asked)
    assert holdout(scored, prediction="p", **asked).guarantees == result.guarantees
    assert holdout(scored, score="s", threshold=0.5, **asked).guarantees == result.guarantees
    assert (result.errors, result.label) == ((scored.p != scored.loan).sum(), "loan")

    table = result.to_frame().fillna({"subset": "all"}).set_index(["subset", "metric"])
    for subset, rows in {"all": scored, "sex=Female": scored[scored.sex == "Female"]}.items():
        y, p = rows.loan, rows.p
        expected = [
            1 - reference.accuracy_score(y, p),
            1 - reference.balanced_accuracy_score(y, p),
            reference.recall_score(y, p, pos_label="bad"),
            reference.precision_score(y, p, pos_label="bad"),
            1 - reference.recall_score(y, p, pos_label="good"),
        ]
        assert table.loc[subset].estimate.tolist() == pytest.approx(expected)
        recall, caught = table.loc[subset, "recall[bad]"], ((y == "bad") & (p == "bad")).sum()
        assert recall.delta == pytest.approx(0.05 / (10 if subset == "all" else 20))
        assert recall.value == pytest.approx(beta.ppf(recall.delta, caught, recall.n - caught + 1))
    assert table.delta.sum() == pytest.approx(0.05)
    assert sum(item.delta for item in result.deltas) == pytest.approx(0.05)


def test_the_share_for_all_rows_does_not_depend_on_the_subgroups(scored):
    few, many = (
        holdout(scored, label="loan", prediction="p", by=np.arange(800) % k) for k in (1, 50)
    )
    assert few.guarantees[0] == many.guarantees[0] and len(many.guarantees) == 51


def test_a_model_that_catches_no_default_misses_the_rule(cli, tmp_path):
    pd.DataFrame({"y": ["<=bad"] * 214 + ["good"] * 4786, "p": "good"}).to_csv(tmp_path / "a.csv")
    flags = ["holdout", tmp_path / "a.csv", "--label", "y", "--prediction", "p", "--require", 0.07]
    assert cli(*flags).status == 0
    run = cli(*flags, "--require", "recall[<=bad]>=0.7", "--html", tmp_path / "a.html")
    assert run.status == 1 and run.out.startswith(
        "Failed: with 95 % confidence the share of '<=bad'"
    )
    assert "recall[<=bad]>=0.7 is broken" in run.err and "error<=" not in run.err
    page = (tmp_path / "a.html").read_text("utf-8")
    assert page.index("<h2>Rules") < page.index("<svg") and page.count("<svg") == 2
    assert "[<=bad]" not in page and "Lipschitz" not in page


def test_a_subgroup_too_small_to_tell_says_so_and_misses_the_rule():
    table = pd.DataFrame({"y": [0, 1] * 500 + [0, 0, 1], "site": ["a"] * 1000 + ["b", None, None]})
    result = holdout(
        table.assign(p=table.y), label="y", prediction="p", by="site", require="recall[1]>=0.9"
    )
    assert not result.passed and set(result.rules[0].missed_in) == {"site=b", "site is missing"}
    empty = next(g for g in result.guarantees if g.n == 0)
    assert (empty.subset, empty.value, empty.estimate) == ("site=b", 0, None)
    assert "small-subgroup" in codes(result) and result.rules[0].outcome == "undecided"


def test_under_groups_each_group_counts_once():
    table = pd.DataFrame({"id": [0] * 90 + list(range(1, 11)), "y": [1] * 95 + [0] * 5, "p": 1})
    table.loc[99, "p"] = 0
    result = holdout(table, label="y", prediction="p", group="id", metrics=["precision[1]"])
    (only,) = result.guarantees
    assert (only.n, only.estimate, result.groups) == (10, pytest.approx(0.6), 11)
    assert "average over groups" in " ".join(str(result).split())
    assert result.assumptions[0].code == "iid-groups"


def test_a_model_that_names_no_columns_is_not_denied_one_silently(held):
    seen = set()

    def lenient(rows):
        seen.update(rows.columns)
        dummies = pd.get_dummies(rows).reindex(columns=["sex_Male"], fill_value=False)
        return np.where(dummies["sex_Male"], "bad", "good")

    with pytest.raises(InputError, match="drop="):
        holdout(held, model=lenient, label="loan", by="sex")
    seen.clear()
    holdout(held, model=lenient, label="loan", by="sex", drop="sex")
    assert seen == {"income", "job"}
    given = holdout(held, model=lenient, label="loan", by=held.sex)
    assert given.errors == (lenient(held) != held.loan).sum()


def test_each_column_of_by_counts(cli, scored, tmp_path):
    scored.to_csv(tmp_path / "a.csv", index=False)
    flags = ["--label", "loan", "--prediction", "p", "--by", "sex", "--by", "job", "--require", 0.9]
    run = cli("holdout", tmp_path / "a.csv", *flags, "--json", "-", "--latex", tmp_path / "a.tex")
    deltas = [one["delta"] for one in json.loads(run.out)["guarantees"]]
    assert deltas == pytest.approx([0.025] + [0.0125 / 2] * 2 + [0.0125 / 3] * 3)
    assert "job=smith" in (tmp_path / "a.tex").read_text()


def test_misread_scores_and_rivals_are_refused(scored):
    table = scored.assign(risk=1 - scored.s, old=scored.p.map({"bad": "good", "good": "bad"}))
    asked = {"label": "loan", "score": "risk", "threshold": 0.5}
    with pytest.raises(InputError, match="positive="):
        holdout(table, **asked)
    assert holdout(table, positive="bad", **asked).errors == (table.p != table.loan).sum()
    with pytest.raises(InputError, match="score-backwards"):
        holdout(table, positive="bad", against="s", **asked)
    with pytest.raises(InputError, match="weak-rival"):
        holdout(table, label="loan", prediction="p", against="old")


def test_a_model_without_names_may_take_the_subgroup_and_not_the_group(held):
    x = pd.DataFrame({"male": (held.sex == "Male") * 1.0, "income": held.income})
    model = LogisticRegression().fit(x.to_numpy(), held.loan)
    table = x.assign(patient=np.arange(800) // 2, loan=held.loan)
    result = holdout(table, model=model, label="loan", by="male", group="patient", drop="patient")
    assert result.errors == (model.predict(x.to_numpy()) != held.loan).sum()


def test_groups_in_another_order_than_their_rows_are_refused(scored):
    patients, asked = scored.index.to_series() // 4, {"label": "loan", "prediction": "p"}
    ordered = scored.sort_values("income")
    with pytest.raises(InputError, match="another order"):
        holdout(ordered, group=patients, **asked)
    assert holdout(ordered, group=patients.loc[ordered.index], **asked).groups == 200


def test_a_class_under_another_name_passes_no_rule(scored):
    table = scored.assign(odd=scored.p.replace("bad", "Bad"))
    for asked in (
        {"prediction": "odd", "require": "false-positive-rate[bad]<=0.01"},
        {"model": lambda rows: (rows["s"] < 0.5) * 1, "require": "false-positive-rate[bad]<=0.01"},
        {"prediction": "p", "against": "odd"},
        {"prediction": "p", "against": lambda rows: rows["odd"], "drop": "p"},
    ):
        with pytest.raises(InputError, match=r"never answers 'bad'|'bad', 'Bad'|none of the"):
            holdout(table, label="loan", **asked)


@pytest.mark.parametrize("names", [("0", "1"), ("false", "true"), (" <=50K", " >50K"), (0, 1)])
def test_a_loss_gets_labels_as_they_are_typed_and_spelt(names):
    x = np.arange(100.0)[:, None]
    y, p = np.array(names)[np.arange(100) % 2], np.array(names)[(np.arange(100) < 20) * 1]
    missed = Loss(lambda y, p: (y == names[1]) & (p == names[0]), 0, 1)
    for result in (
        holdout(pd.DataFrame({"y": y, "p": p}), label="y", prediction="p", metrics=missed),
        holdout((x, y), model=lambda rows: p[np.asarray(rows, int)[:, 0]], metrics=missed),
    ):
        assert result.guarantees[0].estimate == 0.4


def test_against_a_model_or_a_column(scored, pipeline):
    table = scored.assign(old=np.where(scored.income < 0, "bad", "good"))
    gap = (table.p != table.loan).mean() - (table.old != table.loan).mean()

    def old(rows):
        return np.where(rows["income"] < 0, "bad", "good")

    results = [
        holdout(table, label="loan", require="error-difference<=0.005", **sources)
        for sources in (
            {"prediction": "p", "against": "old"},
            {"model": pipeline, "against": "old"},
            {"model": pipeline, "against": old},
        )
    ]
    assert len({result.guarantees for result in results}) == 1 and results[0].passed
    (only,) = results[0].guarantees
    assert only.metric == "error-difference" and only.estimate == pytest.approx(gap)
    assert gap < only.value < 0


def test_a_tie_is_settled_against_the_claim():
    x, y = np.arange(100.0)[:, None], np.arange(100) % 2
    right = lambda rows: np.eye(2)[np.asarray(rows, int)[:, 0] % 2]  # noqa: E731
    tying = lambda rows: right(rows) * (np.asarray(rows) >= 20)  # noqa: E731
    asked = ["error", "precision[1]", "false-positive-rate[1]", Loss(lambda y, p: 0 * y, 0, 2)]
    result = holdout((x, y), model=tying, metrics=asked)
    assert [g.estimate for g in result.guarantees] == pytest.approx([0.2, 0.8, 0.2, 0.4])
    assert holdout((x, y), model=right, against=tying).guarantees[0].estimate == 0
    assert "ties" in codes(result)


def test_a_model_that_draws_once_a_call_is_judged_row_by_row_and_by_its_seed():
    def moody(rows):
        return torch.full((len(rows),), int(torch.rand(()) < 0.3))

    data, state = (np.arange(300.0)[:, None], np.zeros(300, int)), torch.get_rng_state()
    first, again, other = (holdout(data, model=moody, seed=seed) for seed in (0, 0, 1))
    assert first == again and first.errors != other.errors and 60 < first.errors < 120
    assert "random-model" in codes(first) and torch.equal(state, torch.get_rng_state())


def test_a_regressor(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 2))
    y = x.sum(axis=1) + rng.normal(size=500) / 4
    model = LinearRegression().fit(x[:100], y[:100])
    gaps = np.abs(model.predict(x[100:]) - y[100:])
    table = pd.DataFrame({"y": y[100:], "p": model.predict(x[100:])})
    table.to_csv(tmp_path / "a.csv", index=False)
    clipped = Loss(lambda y, p: np.minimum(np.abs(y - p), 2), 0, 2, name="distance")
    for data, source in (
        ((x[100:], y[100:]), {"model": model}),
        (tmp_path / "a.csv", {"prediction": "p", "label": "y"}),
    ):
        result = holdout(data, require="within[0.5]>=0.9", **source)
        (only,), near = result.guarantees, (gaps <= 0.5).sum()
        assert only.value == pytest.approx(beta.ppf(0.05, near, 401 - near))
        assert result.errors is None and result.passed
        own = holdout(data, metrics=clipped, require="distance<=0.3", **source)
        assert own.passed and own.guarantees[0].estimate == pytest.approx(gaps.mean())
        with pytest.raises(InputError, match=r"within\[T\]|not a classifier"):
            holdout(data, **source)


def test_a_loss_gets_the_users_labels_and_booleans_get_the_binomial(held, scored, pipeline):
    cost = Loss(lambda y, p: np.where(y == p, -1, np.where(y == "bad", 5, 1)), -1, 5)
    result = holdout(held, model=pipeline, label="loan", metrics=[cost])
    mean = cost.function(scored.loan, scored.p).mean()
    assert result.guarantees[0].estimate == pytest.approx(mean) and mean < result.value < mean + 0.3
    exact = holdout(scored, prediction="p", label="loan", metrics=Loss(np.not_equal, 0, 1))
    assert exact.value == holdout(scored, prediction="p", label="loan").value


@pytest.mark.parametrize(
    ("y", "p", "classes"),
    [
        ([0, 1, 1], [0.0, 1.0, 0.0], None),
        ([False, True, True], [0, 1, 0], None),
        (["no", "NA", "NA"], [0, 1, 0], "no,NA"),
        (["a", "b", "b"], ["a ", "b", "unsure"], None),
        (["a", "b", "b"], ["a", "b", "unsure"], "a,b"),
    ],
)
def test_predictions_as_users_save_them(tmp_path, y, p, classes):
    table = pd.DataFrame({"y": y, "p": p})
    table.to_csv(tmp_path / "a.csv", index=False)
    for data in (table, table.astype("category"), tmp_path / "a.csv"):
        assert holdout(data, label="y", prediction="p", classes=classes).errors == 1


def test_only_a_score_above_the_threshold_means_the_second_class():
    table = pd.DataFrame({"y": ["a", "a", "b", "b"], "s": [-np.inf, 0.5, 0.51, 7]})
    assert holdout(table, label="y", score="s", threshold=0.5).errors == 0
    assert holdout(table, label="y", score="s", threshold=0.5, classes="b,a").errors == 4


def test_counts_state_independence_and_pay_for_tries(cli):
    run = cli("holdout", "--errors", 219, "--samples", 10_000, "--tries", 20, "--json", "-")
    stored = json.loads(run.out)
    assert stored["value"] == pytest.approx(beta.isf(0.05 / 20, 220, 9781))
    assert [note["code"] for note in stored["assumptions"]] == ["iid", "unseen-holdout"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--prediction p --metric recal[bad]", "Did you mean 'recall'"),
        ("--prediction p --metric recall", "recall[CLASS]"),
        ("--prediction p --metric recall[ugly]", "the classes are 'bad', 'good'"),
        ("--prediction p --metric within[-1]", "distance of 0 or more"),
        ("--prediction p --metric within[1]", "not a number"),
        ("--prediction p --metric error-difference", "--against"),
        ("--prediction p --by gender", "no column 'gender'"),
        ("--prediction p --group gap", "line 3"),
        ("--prediction p --against older", "no column 'older'"),
        ("--prediction p --require recall[bad]", "Cannot read the rule"),
        ("--prediction p --require recall[bad]>0.7", "Cannot read the rule"),
        ("--prediction p --metric mean", "--value"),
        ("--prediction p --metric auc", "needs scores"),
        ("--prediction p --metric error-gap", "--by"),
        ("--prediction p --metric robust-error[1]", "--model"),
        ("--prediction p --classes bad,good,ugly --metric f1[ugly]", "no row has that label"),
        ("--prediction p --where sex=X", "Its values are 'Female', 'Male'"),
        ("--prediction p --where sex", "--where split=test"),
        ("--prediction p --shares bad=0.1,good=0.1", "add up to 1"),
        ("--prediction p --by sex --subgroups Other", "No row has 'Other'"),
        ("--prediction p --arch linear", "genbound runs itself"),
        (
            "--score s --classes bad,good --where job=none --where loan=good --metric auc",
            "'bad', and no row",
        ),
        ("--score s --threshold choose", "needs a rule"),
        ("--score s --threshold choose --require recall[bad]>=0.999", "at least 2,995 rows"),
        ("--prediction p --require recall[bad]>=70", "at most 1"),
        ("--prediction p --require nan", "Cannot read the rule"),
        ("--prediction p --tries 0", "--tries"),
        ("--prediction p --classes bad,ugly", "List them all"),
        ("--prediction p --threshold 0.5", "--score"),
        ("--prediction p --errors 1 --samples 2", "no data"),
        ("--prediction p --score s", "exactly one"),
        ("--prediction s", "--score and --threshold"),
        ("--prediction job", "No prediction"),
        ("--prediction gap", "line 3"),
        ("--prediction loan", "both the labels"),
        ("--score s", "--threshold 0.5"),
        ("--score s --threshold nan", "finite"),
        ("--score p --threshold 0.5", "not a number"),
        ("--score gap --threshold 0.5", "line 3"),
    ],
)
def test_bad_input_gets_one_message(cli, scored, tmp_path, flags, words):
    scored.assign(gap=[1, None] * 400).to_csv(tmp_path / "a.csv", index=False)
    run = cli("holdout", tmp_path / "a.csv", "--label", "loan", *shlex.split(flags))
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1) and words in run.err


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda y, p: 3.0 * (y != p), "is 3.0 on row"),
        (lambda y, p: np.full(len(y), np.nan), "outside its stated range"),
        (lambda y, p: (y != p).mean(), "one number for each"),
        (lambda y, p: 1 if y != p else 0, "failed on arrays"),
    ],
)
def test_a_bad_loss_gets_one_message(scored, function, words):
    with pytest.raises(InputError, match=words):
        holdout(scored, label="loan", prediction="p", metrics=[Loss(function, 0, 2)])


def test_no_torch_for_a_predictions_file_an_estimator_or_an_onnx_file(scored, tmp_path):
    table = scored[["income", "s", "loan"]]
    table.to_csv(tmp_path / "a.csv", index=False)
    model = LogisticRegression().fit(x := table[["income", "s"]].to_numpy(np.float32), table.loan)
    skops.io.dump(model, tmp_path / "m.skops")
    (tmp_path / "m.onnx").write_bytes(to_onnx(model, x[:1]).SerializeToString())
    script = """
import sys, genbound
print(genbound.holdout("a.csv", label="loan", score="s", threshold=0.5))
assert not {"matplotlib", "scipy", "sklearn"} & set(sys.modules)
for model in ("m.onnx", "m.skops"):
    genbound.holdout("a.csv", label="loan", model=model, out="record")
    assert genbound.verify("record", model=model, holdout="a.csv")
    assert "torch" not in sys.modules, model
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_result_opens_as_it_was_saved(scored, tmp_path):
    result = holdout(scored, label="loan", prediction="p", by="job", require=0.3)
    result.save(tmp_path / "a.json")
    assert genbound.load(tmp_path / "a.json") == result and isinstance(result, genbound.Holdout)
