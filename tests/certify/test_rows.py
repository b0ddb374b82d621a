"""Rows that are not independent, and rows that must not leak into what is written."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import genbound
from genbound import InputError
from genbound._certify.methods import METHODS

from .conftest import blobs


def patients(count=120):
    """Each patient's label is a coin, so every model errs half the time on new patients."""
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(count), rng.integers(2, 12, count))
    x = rng.standard_normal((count, 3))[who] + 0.01 * rng.standard_normal((len(who), 3))
    frame = pd.DataFrame(x, columns=list("abc")).assign(patient_id=[f"p{at}" for at in who])
    return frame.assign(label=rng.integers(2, size=count)[who])


def test_groups_stay_on_one_side_and_are_the_draws(tmp_path):
    frame, seen = patients(), set()

    def fit(x, y):
        assert list(x) == list("abc")
        seen.update(frame.patient_id[x.index])
        return KNeighborsClassifier(1).fit(x, y)

    with pytest.raises(InputError, match="group"):
        genbound.certify(train=frame, fit=fit)
    found = genbound.certify(train=frame, fit=fit, group="patient_id", out=tmp_path)
    new = frame[~frame.patient_id.isin(seen)]
    rates = (found.predict(new.drop(columns="label")) != new.label).groupby(new.patient_id).mean()
    assert (found.n, found.empirical_error) == (60, pytest.approx(rates.mean()))
    assert found.value > 0.5
    assert genbound.verify(tmp_path, frame, fit=fit)
    merged = frame.replace({"patient_id": {"p0": "p1"}})
    assert genbound.verify(tmp_path, merged, fit=fit).status == "failed"

    shuffled = frame.sample(frac=1, random_state=0)
    again = genbound.certify(train=shuffled, fit=fit, group=shuffled.patient_id)
    assert again.value == pytest.approx(found.value)


def test_only_holdout_takes_groups():
    for method in set(METHODS) - {"holdout"}:
        with pytest.raises(InputError, match="holdout only"):
            genbound.certify(train=patients(), group="patient_id", method=method)


def test_verify_repeats_what_was_assumed_and_reports_what_was_not(tmp_path):
    x, y = blobs(100)
    copies = np.tile(x, (3, 1)), np.tile(y, 3)
    with pytest.raises(InputError, match="copied-rows"):
        genbound.certify(train=copies)
    found = genbound.certify(train=copies, assume="copied-rows", out=tmp_path)
    check = genbound.verify(tmp_path, copies)
    assert check and check.assumed == found.assumed and not check.evidence

    document = found.to_dict() | {"assumed": [], "warnings": []}
    document["assumptions"][0]["message"] = "It holds under any drift."
    (tmp_path / "certificate.json").write_text(json.dumps(document))
    check = genbound.verify(tmp_path, copies)
    assert check.status == "verified" and [note.code for note in check.evidence] == ["copied-rows"]
    assert "drift" not in str(check)


def test_an_id_that_gives_sorted_labels_away_is_refused_and_any_other_passes():
    x, y = blobs(200)
    frame = pd.DataFrame(x, columns=list("abcd")).assign(label=y)
    genbound.certify(train=frame.assign(PassengerId=range(200)))
    ordered = frame.sort_values("label").assign(PassengerId=range(0, 600, 3))
    with pytest.raises(InputError, match="drop='PassengerId'"):
        genbound.certify(train=ordered)
    assert genbound.certify(train=ordered, drop="PassengerId").value < 0.1


def test_a_step_that_was_fitted_outside_the_training_function_is_refused():
    x, y = blobs(200)
    scaler = StandardScaler().fit(x)

    def careless(x, y):
        return make_pipeline(FunctionTransformer(scaler.transform), LogisticRegression()).fit(x, y)

    with pytest.raises(InputError, match="fitted-outside"):
        genbound.certify(train=(x, y), fit=careless)
    genbound.certify(
        train=(x, y), fit=lambda x, y: make_pipeline(scaler, LogisticRegression()).fit(x, y)
    )


def test_a_records_folder_is_refused(tmp_path):
    frame = pd.DataFrame({"label": [0, 1] * 20, "answer": 1})
    genbound.holdout(frame, prediction="answer", out=tmp_path)
    with pytest.raises(InputError, match=r"record\.json"):
        genbound.certify(train=blobs(40), out=tmp_path)


def private_table(n=601):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"salary": rng.uniform(1e4, 1e5, n).round(2), "kind": rng.choice(["a", "b"], n)}
    )
    frame["email"] = [f"secret{at // 3}@clinic.example" for at in rng.permutation(n)]
    frame["dose"] = np.where(np.arange(n) % 200, rng.integers(9, size=n).astype(str), "secret x")
    return frame.assign(label=(frame.salary > 5e4) ^ (rng.random(n) < 0.05))


def encoding_pipeline():
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["email"]), (StandardScaler(), ["salary"])
    )
    return make_pipeline(columns, LogisticRegression())


NETWORK = {"arch": "linear", "epochs": 2}
WAYS = {name: {"method": name, **NETWORK} for name in METHODS} | {
    "trees": {},
    "kernel": {"method": "pick-to-learn"},
    "neighbours": {"model": KNeighborsClassifier()},
    "support vectors": {"model": SVC()},
    "encoder": {"model": encoding_pipeline()},
    "fit": {"fit": lambda x, y: encoding_pipeline().fit(x, y)},
}


@pytest.mark.parametrize("way", WAYS)
def test_no_written_file_holds_a_cell_that_few_rows_have(way, tmp_path):
    frame, folder = private_table(), tmp_path / "c"
    passes = {"passes": 1} if way in ("pac-bayes", "recursive") else {}
    found = genbound.certify(train=frame, out=folder, assume="repeated-ids", **WAYS[way], **passes)
    found.save(folder / "page.md")
    salaries = frame.salary.to_numpy()
    planted = [b"secret", *(repr(x).encode() + b"," for x in salaries.tolist())]
    planted += [x.tobytes() for kind in ("<f8", "<f4") for x in salaries.astype(kind)]
    for file in folder.iterdir():
        content = file.read_bytes()
        assert not [value for value in planted if value in content], file.name

    fit = {"fit": WAYS[way]["fit"]} if way == "fit" else {}
    if way in ("kernel", "neighbours", "support vectors", "encoder", "fit"):
        assert not {"model.onnx", "model.pkl"} & set(found.files_sha256)
        with pytest.raises(InputError, match="train="):
            genbound.load(folder).predict(frame.drop(columns="label"))
        labels = genbound.load(folder).predict(
            frame.drop(columns="label"), train=frame, trust=True, **fit
        )
        assert (labels == found.predict(frame.drop(columns="label"))).all()


def test_a_model_that_holds_rows_is_written_on_request_and_a_forest_always(tmp_path):
    x, y = blobs(100)
    for arguments in [{"model": SVC(), "keep_rows": True}, {"model": RandomForestClassifier(3)}]:
        found = genbound.certify(train=(x, y), out=tmp_path, **arguments)
        assert (genbound.load(tmp_path).predict(x, trust=True) == found.predict(x)).all()
        assert genbound.verify(tmp_path, (x, y), trust=True)
