"""Tasks on which a fitted model's true error is known, for `head` and `disagreement`.

Each gives the model, its training data, new rows without labels, and that error.
"""

import numpy as np
from scipy import sparse
from scipy.special import ndtr
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from genbound._analyze.disagreement import Disagreement
from genbound._analyze.evaluated import Data, EvaluatedModel
from genbound._analyze.head import head_theorem
from genbound._base.notes import asking


def evaluate(model, train, unlabelled=None, init=None):
    return EvaluatedModel(model, Data({}, train, None, unlabelled, checked=False), {}, init=init)


def gaussians(rng, n=900):
    """One output, a large bias and a fitted standardiser."""
    centres, spread = np.array([[50.0, -3], [52.5, -3]]), np.array([1.0, 20])
    y = (rng.random(2 * n) < 0.3).astype(int)
    x = centres[y] + spread * rng.normal(size=(2 * n, 2))
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[:n], y[:n])
    deviation = np.linalg.norm(model[1].coef_[0] / model[0].scale_ * spread)
    first, second = model.decision_function(centres) / deviation
    return model, (x[:n], y[:n]), x[n:], 0.7 * ndtr(first) + 0.3 * ndtr(-second)


def memorised(rng, n=600):
    """A linear model that has learned coin flips by heart, from wide and sparse rows."""
    x = sparse.random_array((2 * n, 2500), density=0.004, rng=rng, format="csr")
    y = rng.integers(2, size=n)
    return LogisticRegression(C=100).fit(x[:n], y), (x[:n], y), x[n:], 0.5


def nearest_neighbour(rng, n=300):
    """Another model that has learned coin flips by heart."""
    x, y = rng.random((2 * n, 2)), rng.integers(2, size=n)
    return KNeighborsClassifier(1).fit(x[:n], y), (x[:n], y), x[n:], 0.5


def sorted_rows(rng, n=900):
    """Three classes. Rows of a fourth kind have any label, and are stored first."""
    kinds = rng.choice(4, 2 * n, p=[0.15, 0.15, 0.15, 0.55])
    kinds[:n] = np.sort(kinds[:n])[::-1]
    x, y = np.eye(4)[kinds], np.where(kinds < 3, kinds, rng.integers(3, size=2 * n))
    model = LogisticRegression().fit(x[:n], y[:n])
    wrong = (model.predict(np.eye(4)[:3]) != range(3)).sum()
    return model, (x[:n], y[:n]), x[n:], 0.55 * 2 / 3 + 0.15 * wrong


def near_ties(rng, n=6000):
    """A model that errs by a hair on 40 % of rows, where noise is right half of the time."""
    y, close = rng.integers(2, size=2 * n), rng.random(2 * n) < 0.4
    x = np.column_stack([np.where(close, -1e-4, 1), np.where(close, 1, 0)]) * (2 * y - 1)[:, None]
    model = LogisticRegression(fit_intercept=False).fit(x[:n], y[:n])
    model.coef_[:] = [1, 0]
    return model, (x[:n], y[:n]), x[n:], 0.4


def head(model, train, unlabelled, delta):
    return head_theorem(evaluate(model, train), delta, 0)[0](delta).value


def disagreement(model, train, unlabelled, delta):
    with asking("untuned-settings"):  # The surrogate is then a quick copy of the estimator.
        return Disagreement(evaluate(model, train, unlabelled), None, 0).bound(delta).value


def slack(bound, task, runs, delta):
    """The bound less the true error, on each of several samples."""
    drawn = (task(np.random.default_rng([run, 1])) for run in range(runs))
    return np.array([bound(*given, delta) - error for *given, error in drawn])
