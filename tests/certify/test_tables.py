"""Raw tables, the default trees, and users' estimators."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import genbound
from genbound._certify.certify import learn_surrogate
from genbound._certify.methods import holdout as trees
from genbound._certify.opening import Request
from genbound._certify.predicting import StoredGraph
from genbound._certify.proving import open_surrogate
from genbound._certify.recipe import FORMAT_1_RULES, ResolvedSettings
from genbound._certify.rows import fit_columns, read_cells, read_rows
from genbound._data.sample import open_sample
from genbound.theory import binomial_upper
from tests.certify.conftest import Copy, blobs
from tests.certify.test_own_models import codes, job_for, prove


def people(n, seed=0):
    """The label follows from a category and from a gap, but for one row in twenty."""
    rng = np.random.default_rng(seed)
    town = rng.choice(["Oslo", "Łódź", "Lima", None], n)
    age = np.where(rng.random(n) < 0.3, np.nan, rng.normal(40, 10, n).round(1))
    paid = ((town == "Łódź") | np.isnan(age)) ^ (rng.random(n) < 0.05)
    columns = {"town": town, "age": age, "insured": rng.random(n) < 0.5}
    return pd.DataFrame(columns | {"paid": np.where(paid, "yes", "no")})


@pytest.fixture(scope="module")
def issued_raw(tmp_path_factory):
    root = tmp_path_factory.mktemp("people")
    people(600).to_csv(root / "people.csv", index=False)
    genbound.certify(train=root / "people.csv", label="paid", test=people(99, 1), out=root / "out")
    return root / "out"


def test_a_raw_table_is_certified_by_trees_and_verifies_in_any_format(issued_raw):
    found, unseen = genbound.load(issued_raw), people(3000, seed=2)
    assert (found.recipe.arch, found.label) == ("trees", "paid") and "'paid'" in str(found)
    error = np.mean(found.predict(unseen[["insured", "age", "town"]]) != unseen["paid"])
    assert error <= found.value < 0.12 and found.guarantees[0].value == found.value
    assert np.mean(found.predict(issued_raw.parent / "people.csv") != people(600)["paid"]) < 0.1
    new = pd.DataFrame({"town": ["Accra", "Łódź"], "age": [30, 30], "insured": True})
    assert found.predict(new).tolist() == ["no", "yes"]
    typed = people(600).astype({"town": "category", "age": "Float64"})
    assert genbound.verify(issued_raw, typed[["age", "insured", "town", "paid"]])
    typed.loc[3, "town"] = "Lima" if typed.loc[3, "town"] != "Lima" else "Oslo"
    assert "differs" in genbound.verify(issued_raw, typed).reason


def test_an_encoding_that_the_learning_rows_do_not_give_fails(issued_raw, tmp_path):
    copy = Copy(issued_raw, tmp_path / "copy")
    encoding = json.loads((copy.folder / "encoding.json").read_text())
    encoding["columns"][1]["fill"] += 1
    copy.replace("encoding.json", json.dumps(encoding).encode())
    assert "encoding.json is not" in genbound.verify(copy.folder, people(600)).reason


@pytest.mark.parametrize("method", ["holdout", "pac-bayes"])
def test_no_certifying_row_reaches_the_encoding_not_even_by_the_type_of_its_column(method):
    frame = people(400)
    job = job_for(frame, method=method, label="paid")
    job.rules = FORMAT_1_RULES  # Under these the split is by place, so it can be held fixed.
    changed = frame.astype(object)
    changed.iloc[job.certifying, :3] = ["Accra", "unknown", 1e9]

    def encoding(table):
        sample = open_sample(table, {"label": "paid"})
        cells, y = read_cells(sample, None, 3), job.rows.y
        return fit_columns(cells, y, None, job.recipe, job.rules, ResolvedSettings())

    assert encoding(changed) == encoding(frame)
    assert "Łódź" in encoding(frame)[0].categories


def test_a_method_that_learns_from_the_certifying_rows_takes_a_raw_table():
    job = job_for(people(600), label="paid", method="pick-to-learn")
    sample = open_sample(people(2000, seed=2), {"label": "paid"})
    found, unseen = prove(job), read_rows(sample, job.recipe, job.encoding)
    guesses = found.network(job.prepared(unseen.x)).argmax(1).numpy()
    assert np.mean(guesses != unseen.y) <= found.value < 0.35


def test_columns_that_are_read_badly_are_named_and_a_fixed_model_refuses_text():
    frame = people(200).assign(name=[f"person {i}" for i in range(200)]).astype({"age": object})
    frame.loc[5, "age"] = "forty"
    notes = {x.code: x.message for x in genbound.certify(train=frame, label="paid").warnings}
    assert "'name'" in notes["unencoded-text"] and "'age' (1," in notes["text-among-numbers"]
    with pytest.raises(genbound.InputError, match=r"'town'.* not with a model of your own"):
        genbound.certify(nn.Linear(3, 2), people(200), label="paid")


@pytest.mark.parametrize("present", [[0, 1, 2, 3], [1, 3], [2]])
def test_the_written_trees_score_as_scikit_learn_does(present):
    rng = np.random.default_rng(0)
    y = rng.choice(present, 120)
    x = (2**24 - 20 + rng.integers(0, 4, (120, 2)) + 2 * y[:, None]).astype(np.float32)
    blend = trees._Blend(x, y, 4, leaves=4, rounds=5, seed=0)
    recipe = job_for((x, y), classes=range(4)).recipe
    scores = StoredGraph("m.onnx", trees._to_onnx(blend, 1.0, recipe)).scores(x)
    assert set(scores.argmax(1)) == set(present)
    if len(present) > 1:
        expected = blend.trees.decision_function(x).reshape(120, -1)
        np.testing.assert_allclose(scores[:, blend.scored], expected, atol=1e-5)


def test_the_default_is_a_network_where_one_is_asked_for_or_the_rows_are_wide():
    for data, settings in [(blobs(50), {"epochs": 1}), (blobs(50, (1001,)), {})]:
        assert job_for(data, **settings).recipe.arch.startswith("mlp")


def test_a_pipeline_is_fitted_anew_on_the_frame_and_unpickled_only_on_trust(tmp_path):
    frame = people(400)
    gaps = FunctionTransformer(lambda x: x.isna())
    columns = make_column_transformer((OneHotEncoder(), ["town"]), (gaps, ["age"]))
    model = make_pipeline(columns, DecisionTreeClassifier()).fit(frame[:9].iloc[:, :3], [0] * 9)
    found = genbound.certify(model, frame, label="paid", out=tmp_path)
    job = job_for(frame, model=model, label="paid")
    held = frame.iloc[job.certifying]
    errors = (found.predict(held.iloc[:, :3]) != held["paid"]).sum()
    assert found.value == binomial_upper(int(errors), 200, 0.05) < 0.15
    assert model.classes_.tolist() == [0] and "unfitted-estimator" in codes(found.assumptions)

    assert "trusted-pickle" in codes(genbound.verify(tmp_path, frame, trust=True).unchecked)
    loaded = genbound.load(tmp_path)
    with pytest.raises(genbound.InputError, match="trust=True"):
        loaded.predict(held.iloc[:, :3])
    assert (loaded.predict(held.iloc[:, :3], trust=True) != held["paid"]).sum() == errors

    copy, trace = Copy(tmp_path, tmp_path / "copy"), tmp_path / "ran"
    copy.replace("model.pkl", f"cbuiltins\nopen\n(V{trace}\nVw\ntR.".encode())
    assert (genbound.verify(copy.folder, frame).status, trace.exists()) == ("incomplete", False)


def test_an_estimator_takes_an_encoded_table_sentences_or_a_sparse_matrix(tmp_path):
    frame = people(400)
    texts = [
        f"from {town} aged {age} no{at}" for at, town, age in frame[["town", "age"]].itertuples()
    ]
    for model, x in [
        (KNeighborsClassifier(1), frame[["town"]].assign(gap=frame["age"].isna())),
        (make_pipeline(TfidfVectorizer(), MultinomialNB()), texts),
        (MultinomialNB(), TfidfVectorizer().fit_transform(texts)),
    ]:
        found = genbound.certify(model, (x, frame["paid"]), out=tmp_path)
        assert np.mean(found.predict(x) != frame["paid"]) <= found.value < 0.4
        assert genbound.verify(tmp_path, (x, frame["paid"]), trust=True)


class Voter(ClassifierMixin, BaseEstimator):
    """It answers by the mean of the whole call."""

    def __init__(self, init=None):
        self.init = init

    def fit(self, x, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, x):
        return (x[:, 0] > x[:, 0].mean()).astype(int)


def test_estimators_that_no_bound_holds_for_are_refused():
    x, y = blobs(200)
    seen, tree = KNeighborsClassifier(1).fit(x, y), DecisionTreeClassifier()
    buried = FunctionTransformer(seen.predict_proba)
    for _ in range(5):
        buried = make_pipeline(buried)
    for model, message in [
        (FrozenEstimator(seen), "already fitted"),
        (make_pipeline(buried, tree), "already fitted"),
        (make_pipeline(FunctionTransformer(seen.predict_proba), tree), "already fitted"),
        (make_pipeline(FunctionTransformer(lambda x: seen.predict_proba(x)), tree), "func.seen"),
        (Voter(init=np.ones(4)), "Voter.init"),
        (Voter(), "rest of its batch"),
        (Ridge(), "not a classifier"),
    ]:
        with pytest.raises(genbound.InputError, match=message):
            genbound.certify(model, (x, y))
    with pytest.raises(genbound.InputError, match="for holdout only"):
        genbound.certify(tree, (x, y), method="pac-bayes")


def test_a_surrogate_gives_its_bound_at_any_delta(issued_raw):
    sample = open_sample(people(600), {"label": "paid"})
    pool = open_sample(people(50, seed=3).iloc[:, :3], labelled=False)
    copied = Request(model=LogisticRegression(), options={"arch": "estimator"}, keep_rows=True)
    for surrogate in (
        open_surrogate(genbound.load(issued_raw), sample),
        learn_surrogate(copied, sample, None),
    ):
        errors = int(surrogate.certificate.terms["errors"])
        assert surrogate.bound(0.001) == binomial_upper(errors, 300, 0.001)
        assert np.mean(surrogate.guesses(pool) == (people(50, seed=3)["paid"] == "yes")) > 0.85
    with pytest.raises(genbound.InputError, match="does not verify"):
        open_surrogate(
            genbound.load(issued_raw), open_sample(people(600, seed=1), {"label": "paid"})
        )


@pytest.mark.parametrize("doses", [("1,5", "2,5"), ("1 500", "2 500"), ("−0,25", "1.234,5")])
def test_a_stray_text_does_not_change_how_the_numbers_beside_it_are_read(doses, tmp_path):
    y = np.random.default_rng(0).integers(0, 2, 100)
    frame = pd.DataFrame({"dose": np.array(doses)[y], "town": "Oslo", "label": y})
    frame.to_csv(tmp_path / "clean.csv", sep=";", index=False)
    frame.loc[0, "dose"] = "?"
    frame.to_csv(tmp_path / "stray.csv", sep=";", index=False)
    certificate = genbound.certify(train=tmp_path / "stray.csv", label="label")
    assert (certificate.predict(tmp_path / "clean.csv") == y).all()
    frame.loc[1, "dose"] = "1,234"
    with pytest.raises(genbound.InputError, match="'1,234' could be either"):
        certificate.predict(frame.drop(columns="label"))
