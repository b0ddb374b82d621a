"""`head`: which models it covers, and that it holds where the true error is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.special import logsumexp
from sklearn import compose, decomposition, feature_selection, impute, linear_model, svm
from sklearn import preprocessing as pre
from sklearn.base import clone
from sklearn.feature_extraction import text
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import Pipeline, make_pipeline, make_union
from sklearn.tree import DecisionTreeClassifier
from torch import nn

import genbound
from genbound._analyze import head as bound
from genbound._analyze import head_search as search
from genbound._analyze.head import read_pipeline
from genbound._analyze.head_search import Head
from genbound._models.estimator import Estimator
from genbound.theory import NotApplicable
from genbound.theory import _holdout as _head
from tests.analysis import known_error
from tests.analysis.known_error import (
    evaluate,
    gaussians,
    memorised,
    near_ties,
    slack,
    sorted_rows,
)

LOGISTIC = linear_model.LogisticRegression(max_iter=1000)


def blobs(n=300, classes=3):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=n)
    return 10 + rng.normal(size=(n, 5)) + 5 * np.eye(classes, 5)[y], y


@pytest.mark.parametrize("task", [gaussians, memorised, sorted_rows, near_ties])
def test_it_is_above_the_true_error(task):
    found = slack(known_error.head, task, 3, 0.2)
    assert (found >= 0).all() and (task is memorised or (found < 0.25).all())


def test_it_fails_without_the_divisor(monkeypatch):
    monkeypatch.setattr(_head, "_caught", lambda theta: 1.0)
    assert (slack(known_error.head, near_ties, 2, 0.2) < 0).all()


def test_it_fails_if_the_prior_sees_all_rows(monkeypatch):
    monkeypatch.setattr(search, "_split", lambda order, part: (order, order))
    assert (slack(known_error.head, memorised, 2, 0.2) < 0).all()


def test_it_fails_if_sorted_rows_are_split_as_stored(monkeypatch):
    monkeypatch.setattr(bound, "shuffle", lambda hashes, *_: np.arange(len(hashes)))
    assert (slack(known_error.head, sorted_rows, 2, 0.2) < 0).all()


def test_the_order_of_the_rows_does_not_matter():
    model, (x, y), *_ = gaussians(np.random.default_rng(0))
    order = np.argsort(y)
    values = [known_error.head(model, data, None, 0.05) for data in ((x, y), (x[order], y[order]))]
    assert values[0] == pytest.approx(values[1], rel=1e-6)


@pytest.mark.parametrize("distance", [0, 30, 3000])
def test_the_divergence_is_just_above_that_from_the_mixture_of_widths(distance):
    shares = np.exp(-search._WIDTH_PRICES)
    drawn = np.random.default_rng(0).normal(np.sqrt(distance / 40), 1, (20_000, 40))
    squares = (drawn**2).sum(1, keepdims=True)
    mixture = logsumexp(-squares / search._WIDTHS / 2 - 20 * np.log(search._WIDTHS), 1, shares)
    exact = (-drawn.var(0).sum() / 2 - mixture).mean()
    assert shares.sum() == pytest.approx(1)
    assert exact - 0.1 < search._divergence(distance, 40) < exact + 4


def test_the_terms_are_those_of_the_stated_prior_and_posterior(monkeypatch):
    """The KL and the loss again, from explicit matrices and drawn heads."""
    x, y = blobs(3000)
    x[:, 3] *= 0.01
    x += 1.5 * np.random.default_rng(1).normal(size=x.shape) * [1, 1, 1, 0, 1]
    model, seen = clone(LOGISTIC).fit(x, y), {}
    learn, final = search._Prior, search._Choice.result
    monkeypatch.setattr(search, "_Prior", lambda *a: seen.setdefault("prior", learn(*a)))
    monkeypatch.setattr(search._Choice, "result", lambda x: final(seen.setdefault("choice", x)))
    monkeypatch.setattr(search.HeadSearch, "_plain_noises", lambda *a: [])
    monkeypatch.setattr(search, "_SHAPES", [(0.5, 0.1)])
    terms = search.HeadSearch(x, y, Head(model.coef_, model.intercept_), np.arange(3000)).best(
        0.05
    )[0]

    learned, choice = seen["prior"], seen["choice"]
    axes = learned.coordinates(np.vstack([np.eye(5), np.zeros(5)]))
    to_basis = np.vstack([axes[:5] - axes[5], axes[5]])
    precision = (learned.moments + 0.1 * learned.moments.mean()) ** 0.5
    precision *= (learned.moments / precision).sum()
    covariance = to_basis / precision @ to_basis.T
    size = np.sqrt((learned.weights**2 @ learned.moments).mean())
    centre = choice.eta * learned.weights @ to_basis.T / size
    weights = np.column_stack([model.coef_, model.intercept_])
    mean = choice.mu * (weights - weights.mean(0))
    kl = np.trace((mean - centre) @ np.linalg.inv(covariance) @ (mean - centre).T) / 2
    assert terms.n == 1000 and terms.kl == pytest.approx(kl - np.log(0.99), rel=1e-3)

    rows, own = np.column_stack([x[2000:], np.ones(1000)]), np.eye(3, dtype=bool)[y[2000:]]
    deviations = np.sqrt((rows @ covariance * rows).sum(1))

    def leads(head):
        scores = rows @ head.T
        return (scores[own] - np.where(own, -np.inf, scores).max(1)) / deviations

    tau = choice.rule[0]
    hard = np.zeros(1000, bool) if tau is None else leads(centre) <= tau
    noise = np.random.default_rng(0).multivariate_normal(np.zeros(6), covariance, (1500, 3))
    lost = np.mean([(leads(mean + draw) <= terms.theta) & ~hard for draw in noise])
    assert hard.sum() == (terms.hard or 0) and terms.loss == pytest.approx(lost, rel=0.08)


@pytest.mark.parametrize(
    ("steps", "width"),
    [
        ([pre.StandardScaler(), decomposition.PCA(3, whiten=True), LOGISTIC], 5),
        ([feature_selection.SelectKBest(k=3), pre.MinMaxScaler(), svm.LinearSVC()], 5),
        ([pre.PolynomialFeatures(), pre.RobustScaler(), linear_model.RidgeClassifier()], 21),
        ([make_union(pre.Normalizer(), pre.StandardScaler()), OneVsRestClassifier(LOGISTIC)], 10),
        ([compose.make_column_transformer((pre.StandardScaler(), [0, 1]), ("drop", [2]),
            remainder="passthrough"), LOGISTIC], 4),
        ([MultinomialNB()], 5),
    ],
)  # fmt: skip
def test_a_pipeline_is_multiplied_out_on_features_that_no_data_has_touched(steps, width):
    x, y = blobs()
    model, other = (clone(make_pipeline(*steps)).fit(*data) for data in ((x, y), (2 * x, y[::-1])))
    (features, head), (again, _) = (
        read_pipeline(Estimator(m, "").steps, x[:2]) for m in (model, other)
    )
    new = 20 * np.random.default_rng(1).random((200, 5))
    assert features(new).shape[1] == width and np.array_equal(features(new), again(new))
    assert np.array_equal(head.scores(features(new)).argmax(1), model.predict(new))


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([impute.SimpleImputer(), LOGISTIC], "SimpleImputer is fitted"),
        ([pre.OneHotEncoder(), LOGISTIC], "OneHotEncoder is fitted"),
        ([pre.MinMaxScaler(clip=True), LOGISTIC], "MinMaxScaler is fitted"),
        ([pre.StandardScaler(), pre.Normalizer(), LOGISTIC], "after a fitted step"),
        ([svm.SVC(kernel="linear")], "SVC is not one dense layer"),
        ([type("Mine", (linear_model.LogisticRegression,), {})()], "Mine is not one dense layer"),
    ],
)
def test_what_is_fitted_and_not_affine_is_refused(steps, reason):
    x, y = blobs(60)
    with pytest.raises(NotApplicable, match=reason):
        read_pipeline(Estimator(clone(make_pipeline(*steps)).fit(x, y), "").steps, x[:2])


def test_sentences_and_tables_with_listed_categories():
    y = np.arange(900) % 2
    words = [f"{'good' if label else 'bad'} film {row}" for row, label in enumerate(y)]
    model = make_pipeline(text.HashingVectorizer(n_features=2**12), clone(LOGISTIC)).fit(words, y)
    assert genbound.analyze(model, (words, y)).verdict.value < 0.15

    table = pd.DataFrame({"kind": np.array(["a", "b"])[y], "size": np.arange(900.0)})
    steps = (pre.OneHotEncoder(categories=[["a", "b"]]), ["kind"]), (pre.StandardScaler(), ["size"])
    model = make_pipeline(compose.make_column_transformer(*steps), clone(LOGISTIC)).fit(table, y)
    report = genbound.analyze(model, (table, y))
    assert report.verdict.bound == "head" and report.verdict.value < 0.15


def test_a_chain_of_affine_layers_is_one_head():
    x, y = blobs(classes=2)
    fitted = clone(LOGISTIC).fit(x, y)
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 1), nn.Sigmoid()).double()
    model[0].weight.data, model[0].bias.data = 2 * torch.eye(5).double(), torch.zeros(5).double()
    model[1].weight.data = torch.tensor(fitted.coef_ / 2)
    model[1].bias.data = torch.tensor(fitted.intercept_)
    values = [genbound.analyze(m, (x, y)).bounds["head"].value for m in (model, fitted)]
    assert values[0] == pytest.approx(values[1], rel=1e-6) and values[0] < 0.4


def test_a_pipeline_that_decides_otherwise_only_on_new_rows():
    x, y = blobs()

    class Guarded(Pipeline):
        def predict(self, rows):
            return np.where(np.isin(rows[:, 0], x[:, 0]), super().predict(rows), 0)

    guarded = Guarded([("last", clone(LOGISTIC))]).fit(x, y)
    for model in (guarded, make_pipeline(guarded)):
        report = genbound.analyze(model, (x, y))
        assert report.verdict is None and "predict of its own" in report.not_applicable["head"]


@pytest.mark.parametrize("kept_in", ["estimator", "series", "dict", "kw_args"])
def test_a_function_that_reads_what_was_fitted_is_not_fixed(kept_in):
    x, y = np.arange(200.0)[:, None], np.random.default_rng(0).integers(2, size=200)
    means = pd.Series(y).groupby(x[:, 0]).mean()
    table = means.to_dict() if kept_in == "dict" else means

    def encode(rows, means):
        return pd.Series(rows[:, 0]).map(means).fillna(0.5).to_numpy()[:, None]

    step = pre.FunctionTransformer(lambda rows: encode(rows, table))
    if kept_in == "estimator":
        step = pre.FunctionTransformer(DecisionTreeClassifier().fit(x, y).predict_proba)
    elif kept_in == "kw_args":
        step = pre.FunctionTransformer(encode, kw_args={"means": means})
    model = make_pipeline(step, clone(LOGISTIC)).fit(x, y)
    report = genbound.analyze(model, (x, y))
    assert report.verdict is None and "may have been fitted" in report.not_applicable["head"]
    with pytest.raises(genbound.InputError, match="already fitted"):
        genbound.certify(model, (x, y))


def test_a_model_that_decides_otherwise_gets_no_number_and_keeps_its_share(monkeypatch):
    x, y = blobs()
    model = clone(LOGISTIC).fit(x, y)
    honest = model.predict
    model.predict = lambda rows: np.where(rows[:, 0] == x[200, 0], (y[200] + 1) % 3, honest(rows))
    monkeypatch.setattr(Estimator, "own_decision", lambda _: "")
    report = genbound.analyze(model, (x, y))
    assert "row 200" in report.not_applicable["head"]
    with pytest.raises(bound.Withdrawn):
        bound.head_theorem(evaluate(model, (x, y)), 0.05, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n", [1, 2, 3, 40])
@pytest.mark.parametrize("bias", [None, 0.0])
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_ties_on_every_row_give_one(n, bias, kind):
    head, y = Head(np.ones((3, 2)), bias), np.arange(n) % 3
    terms = search.HeadSearch(kind(np.zeros((n, 2))), y, head, np.arange(n)).best(0.05)[0]
    assert _head.head_bound(terms, 0.05, classes=3).value == 1
