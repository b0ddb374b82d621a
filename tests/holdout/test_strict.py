"""Evidence against an assumption is a refusal, and `strict` allows no override or warning."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from genbound import InputError, Loss, holdout


def test_the_training_file_is_not_held_out(cli, train, scored, tmp_path):
    scored.to_csv(tmp_path / "held.csv", index=False)
    scored.drop(columns=["p", "s"]).to_csv(tmp_path / "same.csv", index=False)
    train.to_csv(tmp_path / "train.csv", index=False)
    flags = ["holdout", tmp_path / "held.csv", "--label", "loan", "--prediction", "p", "--train"]
    assert cli(*flags, tmp_path / "train.csv", "--strict").status == 0
    flags += [tmp_path / "same.csv"]
    assert cli(*flags).status == 2
    flags += ["--assume", "copied-from-train"]
    assert cli(*flags).status == 0
    run = cli(*flags, "--strict", "--require", 0.5)
    assert run.status == 1 and "copied-from-train" in run.err


def test_a_result_names_a_file_without_its_folders(scored, tmp_path):
    scored.to_csv(path := tmp_path / "held.csv", index=False)
    asked = {"label": "loan", "prediction": "p", "train": path, "assume": "copied-from-train"}
    result = holdout(path, out=tmp_path / "record", **asked)
    assert "held.csv" in result.assumed[0].message
    assert tmp_path.name not in (tmp_path / "record" / "record.json").read_text()


def test_a_models_rows_are_checked_before_it_runs_on_them(train, held, pipeline):
    asked = {"label": "loan", "model": pipeline}
    assert holdout(held, train=train, **asked).passed
    doubled = pd.concat([held.assign(case=np.arange(800) * 3)] * 2)
    assert holdout(doubled, group="case", **asked).groups == 800
    patients = train.assign(case=np.arange(1000) * 7)
    for code, data, more in (
        ("copied-from-train", pd.concat([held, train[:30]]), {"train": train}),
        ("copied-rows", doubled, {}),
        ("shared-groups", doubled, {"group": "case", "train": patients}),
        ("groups-not-compared", doubled, {"group": "case", "train": train}),
    ):
        with pytest.raises(InputError, match=code):
            holdout(data, **asked, **more)


def test_strict_fails_on_any_warning(scored):
    table = scored.assign(p=scored.p.mask(scored.index < 5, "unsure"))
    assert holdout(table, label="loan", prediction="p", require=0.5).passed
    result = holdout(table, label="loan", prediction="p", require=0.5, strict=True)
    assert (result.passed, result.voided_by) == (False, ("unknown-answers",))


def test_adults_honest_split_needs_no_option(shared):
    train, test = (shared / "data" / f"adult_{part}.csv" for part in ("train", "test"))

    def model(rows):
        return np.where(rows["capital_gain"] > 5000, ">50K", "<=50K")

    result = holdout(test, model=model, label="income", train=train, strict=True)
    assert result.passed and {x.code for x in result.remarks} == {"shared-rows", "repeated-rows"}
    with pytest.raises(InputError, match="copied-from-train"):
        holdout(train, model=model, label="income", train=train)


def test_training_rows_in_the_same_file_are_compared_unasked(scored):
    table = scored.assign(
        case=np.arange(800) // 4, split=np.where(np.arange(800) % 2, "test", "train")
    )
    asked = {"label": "loan", "prediction": "p", "where": "split=test"}
    assert holdout(table[["loan", "p", "split"]], **asked).n == 400
    with pytest.raises(InputError, match="shared-groups"):
        holdout(table, group="case", **asked)
    copied = pd.concat([scored.assign(split="train"), scored[:200].assign(split="test")])
    with pytest.raises(InputError, match="copied-from-train"):
        holdout(copied, **asked)
    with pytest.raises(InputError, match="marks some rows as training rows"):
        holdout(copied, **asked | {"where": "split=train"})


@pytest.mark.parametrize("gap", ["nan", "NULL", "\\N", "-1"])
def test_a_mark_for_a_missing_value_is_no_class_that_is_answered_right(gap):
    y = np.arange(1000) % 2
    table = pd.DataFrame({"label": y, "p": y ^ (np.arange(1000) % 7 == 0)}).astype(str)
    table[:300] = gap
    with pytest.raises(InputError, match="missing-labels"):
        holdout(table, prediction="p")


def test_ordinary_mix_ups_are_refused(scored):
    table = scored.assign(
        logit=np.log(scored.s / (1 - scored.s)),
        verdict=["safe", "unsafe", "unsafe S1", "safe"] * 200,
    )
    for words, asked in {
        "against_threshold=": {"label": "loan", "score": "s", "against": "logit", "threshold": 0.5},
        "both the labels": {"label": "loan", "prediction": table.loan},
        "no class '2'": {"label": "loan", "score": "s", "threshold": 0.5, "positive": 2},
        "as \\(x, y\\)": {"label": table.loan, "prediction": "p"},
        "picked-by-outcome": {"label": "loan", "prediction": "p", "where": "p=bad"},
        "only begin with": {"value": "verdict", "positive": "unsafe"},
    }.items():
        with pytest.raises(InputError, match=words):
            holdout(table, **asked)


def test_balanced_classes_are_refused_for_every_metric_that_depends_on_their_shares():
    row = np.arange(1200)
    table = pd.DataFrame({"label": row % 4, "p": (row + (row % 11 == 0)) % 4})
    train = pd.DataFrame({"label": row * (row < 40) % 4})
    asked = {"prediction": "p", "train": train, "assume": "train-not-compared"}
    cost = Loss(lambda y, answers: 5.0 * (y != answers), 0, 5, name="cost")
    with pytest.raises(InputError, match="would misstate cost"):
        holdout(table, metrics=cost, classes=range(4), **asked)
    assert holdout(table, metrics=["recall[1]", "balanced-error"], **asked).value > 0.8


def test_evidence_in_the_outcomes():
    row = np.arange(1200)
    table = pd.DataFrame({"label": row % 4, "p": (row + (row % 11 == 0)) % 4})
    words = pd.DataFrame(
        {"label": ["yes", "no"] * 600, "p": ["yes", "no", "no", "Yes, it is"] * 300}
    )
    for code, data, asked in (
        ("weak-rival", table, {"against": np.array([0, 1, 3, 2])[table.p]}),
        (
            "resampled-classes",
            table,
            {
                "train": pd.DataFrame({"label": row * (row < 40) % 4}),
                "assume": "train-not-compared",
            },
        ),
        ("unknown-answers", words, {"metrics": "false-positive-rate[yes]"}),
        ("rare-subgroups", table, {"by": row}),
    ):
        with pytest.raises(InputError, match=code):
            holdout(data, prediction="p", **asked)
    abstaining = words.replace("Yes, it is", "abstain")
    assert holdout(abstaining, prediction="p", require="precision[yes]>=0.9").passed


@pytest.mark.parametrize("kind", [KNeighborsClassifier, SVC])
@pytest.mark.parametrize("values", [3, 10**6])
def test_rows_that_the_model_stores_are_not_held_out(kind, values):
    rng = np.random.default_rng(0)
    x, y = rng.integers(values, size=(1200, 5)) / values, rng.integers(2, size=1200)
    model = kind().fit(x[:600], y[:600])
    assert holdout((x[600:], y[600:]), model=model).value > 0.45
    if values > 3:
        with pytest.raises(InputError, match="itself stores"):
            holdout((x[:300], y[:300]), model=model)


def test_copies_are_found_in_the_picked_rows_of_a_nested_column():
    values = np.random.default_rng(0).normal(size=300).tolist()
    rows = [{"task": "reg", "d": {"y": x, "p": x + 0.1}} for x in values] * 2
    rows += [{"task": "chat", "d": {"y": "yes", "p": "no"}}] * 5
    with pytest.raises(InputError, match="copied-rows"):
        holdout(
            pd.DataFrame(rows), label="d.y", prediction="d.p", where="task=reg", metrics="within[2]"
        )


def test_ids_that_differ_only_in_leading_zeros_are_refused():
    ids = [*map(str, range(300)), *(f"{at:04}" for at in range(300))]
    table = pd.DataFrame({"id": ids, "label": np.arange(600) % 2, "p": 0})
    with pytest.raises(InputError, match="leading zeros"):
        holdout(table, prediction="p")


def test_a_resampled_column_is_not_paired_by_position():
    table = pd.DataFrame({"label": np.arange(600) % 2, "p": 0})
    sites = pd.Series(np.arange(600) % 3).sample(frac=1, replace=True, random_state=0)
    with pytest.raises(InputError, match="index-order"):
        holdout(table, prediction="p", by=sites)


def test_labels_that_are_lists_are_refused():
    labels = pd.Series([[1, 0], [0, 1]] * 10)
    with pytest.raises(InputError):
        holdout((np.eye(20), labels), model=lambda x: x[:, :2])


def test_labels_with_an_index_of_their_own_are_paired_by_position():
    x = pd.DataFrame({"a": np.random.default_rng(0).normal(size=600)})
    for index in (np.arange(600) % 300, pd.MultiIndex.from_product([range(2), range(300)])):
        y = (x.a > 0).astype(int).set_axis(index)
        assert holdout((x, y), model=lambda rows: (rows.a > 0).astype(int)).errors == 0


def test_true_beside_one_is_another_spelling():
    labels = np.array([0, 1, 2, True] * 50, object)
    with pytest.raises(InputError, match="similar-labels"):
        holdout((np.eye(200), labels), model=lambda rows: np.zeros(len(rows), int))


def test_two_models_may_take_different_columns(held, train, pipeline):
    old = LogisticRegression().fit(train[["income"]], train.loan)
    asked = {"label": "loan", "model": pipeline, "against": old, "strict": True}
    assert holdout(held, drop="sex", **asked).passed
    assert holdout(held, **asked).voided_by == ("unused-columns",)
    with pytest.raises(InputError, match="not those of Pipeline: the data lacks 'job'"):
        holdout(held, drop=["sex", "job"], **asked)
