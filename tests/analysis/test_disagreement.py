"""`disagreement`: its surrogates, its refusals, and that it holds where the true error is known."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import genbound
from genbound import InputError
from genbound._analyze.disagreement import Disagreement
from genbound.theory._holdout import _joint_levels
from tests.analysis import known_error
from tests.analysis.known_error import gaussians, memorised, nearest_neighbour, slack, sorted_rows


def task(n=400, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=n)
    return rng.normal(size=(n, 3)) + 2 * y[:, None], np.array(["no", "yes"])[y]


TRAIN, NEW = task(), task(300, seed=1)[0]
TREE = DecisionTreeClassifier(random_state=0).fit(*TRAIN)


def upper(errors, n, delta):
    return stats.beta.isf(delta, errors + 1, n - errors)


@pytest.fixture(scope="module")
def certificate():
    return genbound.certify(LogisticRegression(), TRAIN, delta=0.3, tries=2)


@pytest.mark.parametrize("task", [gaussians, memorised, nearest_neighbour, sorted_rows])
def test_it_is_above_the_true_error(task):
    found = slack(known_error.disagreement, task, 10, 0.1)
    assert (found < 0).sum() <= 1 and (task is not gaussians or found.max() < 0.15)


def test_it_fails_if_the_surrogate_is_distilled_from_the_model(monkeypatch):
    honest = Disagreement._use_default

    def distilled(self, stored):
        queries = np.random.default_rng(0).random((20_000, 2))
        pupil = KNeighborsClassifier(1).fit(queries, self.evaluated.model.source.predict(queries))
        monkeypatch.setattr("genbound._certify.methods.holdout.fitted", lambda *_: pupil)
        honest(self, stored)

    monkeypatch.setattr(Disagreement, "_use_default", distilled)
    assert (slack(known_error.disagreement, nearest_neighbour, 2, 0.1) < 0).all()


def joint(surrogate, apart, delta):
    levels = _joint_levels(delta)
    pairs = zip(levels, reversed(levels), strict=True)
    return max(surrogate(first) + upper(apart, 300, second) for first, second in pairs)


def test_a_stored_certificate_is_verified_and_taken_at_its_share(certificate, tmp_path):
    certificate.save(tmp_path / "c")
    report = genbound.analyze(TREE, TRAIN, unlabelled=NEW, surrogate=tmp_path / "c", trust=True)
    errors, apart = (
        certificate.terms["errors"],
        (certificate.predict(NEW) != TREE.predict(NEW)).sum(),
    )
    for value, delta in (
        (report.bounds["disagreement"].value, 0.05),
        (report.verdict.value, 0.045),
    ):
        expected = joint(lambda level: upper(errors, certificate.n, level / 2), apart, delta)
        assert value == pytest.approx(expected)
    assert report.verdict.bound == "disagreement" and not report.remedies
    assert (
        genbound.analyze(TREE, TRAIN, unlabelled=NEW, surrogate=certificate).verdict
        == report.verdict
    )

    stored = json.loads((tmp_path / "c/certificate.json").read_text(encoding="utf-8"))
    stored["terms"]["errors"] -= 1
    (tmp_path / "c/certificate.json").write_text(json.dumps(stored), encoding="utf-8")
    with pytest.raises(InputError, match="does not verify"):
        genbound.analyze(TREE, TRAIN, unlabelled=NEW, surrogate=tmp_path / "c", trust=True)
    with pytest.raises(InputError, match="data differs"):
        genbound.analyze(TREE, task(seed=2), unlabelled=NEW, surrogate=certificate)


def test_a_model_that_never_saw_the_data_is_tested_on_all_of_it():
    def older(x):
        return np.where(np.asarray(x).sum(1) > 3, "yes", "no")

    report = genbound.analyze(TREE, TRAIN, unlabelled=NEW, surrogate=older)
    errors, apart = (older(TRAIN[0]) != TRAIN[1]).sum(), (older(NEW) != TREE.predict(NEW)).sum()
    bound = report.bounds["disagreement"]
    assert bound.value == pytest.approx(joint(lambda level: upper(errors, 400, level), apart, 0.05))
    assert "unseen-by-surrogate" in {note.code for note in bound.assumptions}


def test_a_surrogate_that_shows_signs_of_having_seen_the_rows():
    with pytest.raises(InputError, match=r"right on 400 of 400.*suspicious-surrogate"):
        genbound.analyze(TREE, TRAIN, unlabelled=NEW, surrogate=KNeighborsClassifier(1).fit(*TRAIN))
    rng = np.random.default_rng(0)
    train, held, new = ((rng.random((400, 3)), rng.integers(2, size=400)) for _ in range(3))
    old, model = (KNeighborsClassifier(k).fit(*train) for k in (3, 1))
    with pytest.raises(InputError, match="chance does not explain"):
        genbound.analyze(model, train, held, unlabelled=new[0], surrogate=old)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (make_pipeline(StandardScaler(), LogisticRegression()), "an unfitted copy of Pipeline"),
        (GridSearchCV(KNeighborsClassifier(p=1), {"n_neighbors": [3, 9]}), "of GridSearchCV"),
        (DecisionTreeClassifier(random_state=7), "with default settings"),
        (make_pipeline(StandardScaler(), LogisticRegression(C=0.3)), "boosted trees"),
    ],
)
def test_only_a_search_or_default_settings_are_copied(model, name):
    assert genbound.analyze(model.fit(*TRAIN), TRAIN, unlabelled=NEW).surrogate.name.endswith(name)


def test_the_users_own_training_is_the_surrogate_unless_it_ignores_its_rows():
    sizes = []

    def fit(x, y):
        sizes.append(len(y))
        return LogisticRegression(C=0.3).fit(x, y)

    report = genbound.analyze(TREE, TRAIN, unlabelled=NEW, surrogate=genbound.Fit(fit))
    assert sizes[-1] + report.surrogate.n == 400 and report.verdict.value < 0.3
    with pytest.raises(InputError, match="fitted-outside"):
        genbound.analyze(TREE, TRAIN, unlabelled=NEW, surrogate=genbound.Fit(lambda x, y: TREE))


def test_a_bound_that_the_training_errors_refute():
    """Both models are right on the new rows, which are the easy ones."""
    x = np.random.default_rng(0).normal(size=(4000, 2))
    train, easy = (x[:2000], 1 * (x[:2000, 0] > 0)), x[2000:][x[2000:].prod(1) > 0]
    with pytest.raises(InputError, match="refuted-bound"):
        genbound.analyze(lambda z: 1 * (z.sum(1) > 0), train, unlabelled=easy, assume="unlike-rows")


def test_a_tie_counts_as_a_difference_even_if_both_tie():
    def tied(x):
        return torch.zeros(len(x), 2)

    report = genbound.analyze(
        tied, TRAIN, unlabelled=NEW, surrogate=lambda x: tied(x), classes="no,yes"
    )
    assert report.bounds["disagreement"].terms["disagreements"] == 300


@pytest.mark.parametrize("name", [None, "b"])
def test_a_feature_is_not_taken_for_the_label_by_its_name(name):
    x, new = (pd.DataFrame(rows, columns=["class", "b", "c"]) for rows in (TRAIN[0], NEW))
    y = pd.Series(TRAIN[1], name=name)
    model = DecisionTreeClassifier(random_state=0).fit(x, y)
    named = genbound.analyze(model, (x, y), unlabelled=new).bounds["disagreement"]
    assert named.terms["disagreements"] < 60 and named.value < 0.3
    gate = genbound.holdout((new, task(300, seed=1)[1]), model=model, train=x)
    assert not {"shared-rows", "train-not-compared"} & {note.code for note in gate.warnings}


def test_labels_beside_the_rows_are_not_read():
    table = pd.DataFrame(TRAIN[0], columns=list("abc")).assign(y=TRAIN[1])
    new = pd.DataFrame(NEW, columns=list("abc"))
    model = DecisionTreeClassifier(random_state=0).fit(table[list("abc")], table["y"])
    forms = new, new.assign(y="nonsense"), new.assign(y=None)[["c", "y", "b", "a"]]
    found = {genbound.analyze(model, table, label="y", unlabelled=x).verdict for x in forms}
    assert len(found) == 1 and found.pop().value < 0.35
    with pytest.raises(InputError, match="lacks 'c'"):
        genbound.analyze(model, table, label="y", unlabelled=new.rename(columns={"c": "d"}))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"unlabelled": NEW[:, :2]}, "the unlabelled data"),
        ({"unlabelled": np.vstack([NEW, TRAIN[0][:100]])}, "copied-from-train"),
        ({"unlabelled": NEW / 255}, "unlike-rows"),
        ({"surrogate": TREE}, "Give those too: unlabelled="),
        ({"unlabelled": NEW, "train": None, "holdout": TRAIN}, "training data as well"),
        ({"unlabelled": NEW, "surrogate": TREE}, "the model itself"),
        ({"unlabelled": NEW, "surrogate": lambda x: TREE.predict(x)}, "suspicious-surrogate"),
    ],
)
def test_refusals(arguments, words):
    with pytest.raises(InputError, match=words):
        genbound.analyze(TREE, **{"train": TRAIN, **arguments})


def test_an_estimator_with_a_fitted_part_is_not_copied():
    report = genbound.analyze(FrozenEstimator(TREE), TRAIN, unlabelled=NEW)
    assert "other-surrogate" in {note.code for note in report.warnings}
    assert report.surrogate.name == "boosted trees" and report.surrogate.error > 0


def test_rows_that_choose_between_a_copy_and_its_stand_in_are_paid_for():
    """A rare category stops the copy only where it falls among the rows that certify."""
    shares = set()
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x, new = (pd.DataFrame({"kind": rng.choice(list("abc"), 300)}) for _ in range(2))
        x.loc[0, "kind"] = "rare"
        y = ((x["kind"] == "a") ^ (rng.random(300) < 0.1)).astype(int)
        model = make_pipeline(OneHotEncoder(), LogisticRegression()).fit(x, y)
        report = genbound.analyze(model, (x, y), unlabelled=new)
        found, other = report.bounds["disagreement"], report.surrogate
        shares.add(share := 0.1 if other.name == "boosted trees" else 0.89)
        expected = joint(
            lambda a, g=other, share=share: upper(round(g.error * g.n), g.n, a * share),
            found.terms["disagreements"],
            0.05,
        )
        assert found.value == pytest.approx(expected, rel=1e-6)
        assert "rare" not in json.dumps(report.to_dict())
    assert shares == {0.1, 0.89}


def test_a_certificate_of_other_classes(certificate):
    train = TRAIN[0], np.char.upper(TRAIN[1])
    model = DecisionTreeClassifier().fit(*train)
    with pytest.raises(InputError, match="classes 'no', 'yes', and the model's are 'NO', 'YES'"):
        genbound.analyze(model, train, unlabelled=NEW, surrogate=certificate)


def test_rows_that_recur_by_chance_are_kept():
    _, train, new, _ = sorted_rows(np.random.default_rng(0), 200)
    report = genbound.analyze(DecisionTreeClassifier().fit(*train), train, unlabelled=new)
    assert report.bounds["disagreement"].terms["unlabelled"] == 200


def test_the_answer_says_which_term_to_lower(certificate):
    def text(rows):
        report = genbound.analyze(TREE, TRAIN, unlabelled=rows, surrogate=certificate)
        return " ".join(str(report).split())

    assert "More unlabelled rows would help more" in text(NEW[:15])
    assert "A better surrogate would help more" in text(task(5000, seed=3)[0])


def test_a_vacuous_verdict_gives_commands_that_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = TRAIN[0].astype("f4"), 1 * (TRAIN[1] == "yes")
    np.savez("DATA.npz", x=x, y=y)
    np.savez("NEW_ROWS.npz", x=NEW.astype("f4"))
    genbound.train((x, y), arch="mlp:64,64", epochs=20, out="my model.onnx")
    assert "genbound.analyze(model, train=data, unlabelled=" in str(genbound.analyze(TREE, TRAIN))
    assert genbound.analyze(TREE, TRAIN).remedies == ("unlabelled", "holdout", "certify")
    few = TRAIN[0][:12], TRAIN[1][:12]
    assert genbound.analyze(DecisionTreeClassifier().fit(*few), few).remedies == ("holdout",)

    said = cli("analyze", "my model.onnx", "--train", "DATA.npz").out
    assert "your model needs, such as --scale" in said
    commands = [line.strip() for line in said.splitlines() if line.strip().startswith("genbound ")]
    assert {"--unlabelled", "--holdout", "--out"} <= {shlex.split(x)[-2] for x in commands}
    assert "--regularize" not in said, "400 rows are too few for that"
    assert "would need about" in said and "ayer fc" in said
    first = commands[0].replace("DATA", "DATA.npz").replace("NEW_ROWS", "NEW_ROWS.npz")
    run = cli(*shlex.split(first)[1:], "--require", 0.4, "--out", "record")
    assert run.status == 0 and "That is the disagreement bound" in run.out
    inputs = "--model", "my model.onnx", "--train", "DATA.npz", "--unlabelled", "NEW_ROWS.npz"
    assert cli("verify", "record", *inputs).status == 0
