"""Reading a scikit-learn classifier or pipeline."""

import math
from typing import Any

from sklearn import decomposition, neural_network, preprocessing
from sklearn.linear_model._base import LinearClassifierMixin

from genbound._models.estimator import Estimator
from genbound._network import ops
from genbound._network.builder import Builder
from genbound._network.network import Network, Node, assemble, no_rule
from genbound._network.ops import NoRuleError, Shape

_NORMS = {"l1": 1, "l2": 2, "max": math.inf}
_TRANSFORMERS = (
    preprocessing.StandardScaler,
    preprocessing.RobustScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.Normalizer,
    decomposition.PCA,
)


def capture(estimator: Estimator, shape: Shape) -> Network:
    """The graph of an MLP or a linear classifier, after scalers, `Normalizer` or `PCA`."""
    *before, last = estimator.steps
    classifiers = LinearClassifierMixin, neural_network.MLPClassifier
    unknown = [(name, step) for name, step in before if not isinstance(step, _TRANSFORMERS)]
    unknown += [] if isinstance(last[1], classifiers) else [last]
    if unknown:
        raise no_rule([(name, type(step).__name__) for name, step in unknown])
    if reason := estimator.own_decision():
        raise NoRuleError(reason)
    builder = Builder()
    x = builder.input(shape)
    for name, step in estimator.steps:
        with builder.reading(name):
            x = (_classifier if step is last[1] else _transformer)(builder, x, step)
    return assemble(x, shape)


def _transformer(b: Builder, x: Node, step: Any) -> Node:
    match step:
        case preprocessing.StandardScaler():
            centre, scale = step.mean_ if step.with_mean else None, step.scale_
        case preprocessing.RobustScaler():
            centre, scale = step.center_, step.scale_
        case preprocessing.MaxAbsScaler():
            centre, scale = None, step.scale_
        case preprocessing.MinMaxScaler():
            x = b.diagonal(x, step.scale_, step.min_)
            return b.apply(ops.clip(*step.feature_range), x) if step.clip else x
        case preprocessing.Normalizer():
            return b.normalize(x, _NORMS[step.norm], -1)
        case decomposition.PCA():
            x = b.dense(b.subtract(x, step.mean_), step.components_)
            centre, scale = None, step.explained_variance_**0.5 if step.whiten else None
    x = x if centre is None else b.subtract(x, centre)
    x = x if scale is None else b.divide(x, scale)
    return b.apply(ops.clip(-1, 1), x) if getattr(step, "clip", False) else x


def _classifier(b: Builder, x: Node, step: Any) -> Node:
    if isinstance(step, LinearClassifierMixin):
        coefficients = step.coef_.toarray() if hasattr(step.coef_, "toarray") else step.coef_
        weight = b.constant(coefficients).reshape(-1, x.size)
        fitted = getattr(step, "fit_intercept", True)
        return b.dense(x, weight, b.constant(step.intercept_).reshape(-1) if fitted else None)
    name = b.name
    for index, (weight, bias) in enumerate(zip(step.coefs_, step.intercepts_, strict=True)):
        if index and step.activation != "identity":
            x = b.apply(ops.ACTIVATIONS[step.activation.replace("logistic", "sigmoid")], x)
        b.name = f"{name}.{index}"
        x = b.dense(x, weight.T, bias)
    return b.apply(ops.SIGMOID, x) if x.size == 1 else b.softmax(x, -1)
