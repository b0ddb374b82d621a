"""scikit-learn's classifiers, their files and their ONNX exports, against their own `predict`."""

import joblib
import numpy as np
import pytest
import skops.io
from skl2onnx import to_onnx
from sklearn import preprocessing as scalers
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC

import genbound
from genbound import InputError

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def mlp(activation="relu"):
    return MLPClassifier((6, 5), activation, max_iter=40, learning_rate_init=0.01, random_state=0)


WITH_GRAPH = {
    "mlp": lambda: make_pipeline(scalers.StandardScaler(), mlp()),
    "tanh": lambda: make_pipeline(scalers.MinMaxScaler(), mlp("tanh")),
    "logistic": lambda: make_pipeline(scalers.RobustScaler(), LogisticRegression(C=0.01)),
    "svm": lambda: LinearSVC(C=0.01),
    "largest": lambda: make_pipeline(scalers.MaxAbsScaler(), LogisticRegression()),
    "ridge": lambda: make_pipeline(PCA(3, whiten=True), RidgeClassifier()),
    "normalizer": lambda: make_pipeline(scalers.Normalizer(), LogisticRegression(C=100)),
    "discriminant": LinearDiscriminantAnalysis,
    "search": lambda: GridSearchCV(LogisticRegression(max_iter=5), {"C": [1, 2]}, cv=2),
}
WITHOUT = {"forest": lambda: RandomForestClassifier(2, max_depth=2, random_state=0), "kernel": SVC}


def wine(classes):
    frame, y = load_wine(return_X_y=True, as_frame=True)
    return frame, np.array(["rosé", "dry", "sweet"])[y % classes]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", WITH_GRAPH | WITHOUT)
def test_estimators_and_their_exports(name, classes, tmp_path):
    frame, y = wine(classes)
    x = frame.to_numpy("f4")
    estimator = (WITH_GRAPH | WITHOUT)[name]().fit(x[::2], y[::2])
    (tmp_path / "m.onnx").write_bytes(to_onnx(estimator, x[:1]).SerializeToString())
    for model in (estimator, tmp_path / "m.onnx"):
        report = genbound.analyze(model, (x[::2], y[::2]), (x[1::2], y[1::2]))
        assert report.holdout.errors == (estimator.predict(x[1::2]) != y[1::2]).sum()
        assert ("covering" in report.bounds) == (name in WITH_GRAPH), report.not_applicable
        assert [entry.label for entry in report.per_class] == list(estimator.classes_)


def test_an_estimator_without_a_rule_is_named_once():
    with pytest.raises(InputError, match="bound: RandomForestClassifier has no known"):
        genbound.operator_norms(WITHOUT["forest"]().fit(*wine(2)))


def test_a_scaler_is_a_weight():
    frame, y = wine(3)
    pipeline = WITH_GRAPH["logistic"]().fit(frame, y)
    (layer,) = genbound.operator_norms(pipeline).layers
    folded = pipeline[1].coef_ / pipeline[0].scale_
    assert layer.norm_upper == pytest.approx(np.linalg.norm(folded, 2), rel=1e-4)


def test_files_and_columns_in_another_order(tmp_path):
    frame, y = wine(3)
    pipeline = WITH_GRAPH["mlp"]().fit(frame, y)
    frame.iloc[:, ::-1].assign(label=y).to_csv(tmp_path / "wine.csv", index=False)
    skops.io.dump(pipeline, tmp_path / "m.skops")
    joblib.dump(pipeline, tmp_path / "m.joblib")
    for file, trust in (("m.skops", False), ("m.joblib", True)):
        report = genbound.analyze(tmp_path / file, tmp_path / "wine.csv", trust=trust)
        assert report.train.errors == (pipeline.predict(frame) != y).sum()


def test_skops_with_foreign_code_needs_trust(tmp_path):
    frame, y = wine(2)
    pipeline = make_pipeline(scalers.FunctionTransformer(np.nan_to_num), RidgeClassifier())
    skops.io.dump(pipeline.fit(frame, y), tmp_path / "m.skops")
    with pytest.raises(InputError, match=r"nan_to_num.*trust=True"):
        genbound.analyze(tmp_path / "m.skops", (frame, y))


def test_what_is_no_fitted_classifier():
    frame, y = load_wine(return_X_y=True)
    with pytest.raises(InputError, match="not a classifier"):
        genbound.analyze(LinearRegression().fit(frame, y), (frame, y))
    with pytest.raises(InputError, match="not been fitted"):
        genbound.analyze(LogisticRegression(), (frame, y))
