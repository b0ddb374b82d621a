"""The `head` bound: finding a dense last layer on fixed features, and bounding its error."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_selection import SelectorMixin
from sklearn.linear_model._base import LinearClassifierMixin
from sklearn.utils import _safe_indexing
from torch import Tensor

from genbound._analyze.cutting import MOST_VALUES
from genbound._analyze.head_search import (
    WIDEST_ROTATED,
    Head,
    HeadSearch,
    Matrix,
    row_squares,
    sorted_leads,
)
from genbound._analyze.subject import Applied, Subject, Withdrawn
from genbound._base.errors import argument
from genbound._certify.fitted import fitted_part
from genbound._certify.proving import RANDOM_SPLIT
from genbound._certify.split import RULES, shuffle
from genbound._data.rows import is_sparse
from genbound._models.evaluation import TIE, Answers, arguments
from genbound._models.kinds.estimator import Estimator
from genbound._network.affine import Affine
from genbound._network.layers import Reference
from genbound._network.margins import batch_rows
from genbound._network.network import Network, Node, ancestry, evaluate
from genbound.theory._head import head_bound
from genbound.theory._profile import Bound, NotApplicable


def read_network(
    network: Network, reference: Reference
) -> tuple[Callable[[Tensor], Tensor], Head, Head | None]:
    """The map from a batch to its features, the layer that decides on them, and where it began."""
    place = _last_bend(network)
    front, tail = _cut(network, place)
    if weighted := [node.name for node in front[1:] if isinstance(node.op, Affine)]:
        raise NotApplicable(f"{weighted[-1]} is a hidden layer")
    if set(front) & set(tail) != {front[-1]}:
        raise NotApplicable(f"the last layer also takes what comes before {front[-1].name}")

    def features(x: Tensor) -> Tensor:
        return evaluate(front, network.enter(x.double())).flatten(1)

    layers, start = [layer for layer in reference if layer is not None], None
    if len(layers) == len(network.layers) and not any(x.unfolded for x in network.layers):
        start = _multiplied_out(_cut(network.with_layers(layers), place)[1])
    return features, _multiplied_out(tail), start


def _last_bend(network: Network) -> int:
    """The place of the last step that is not linear, or of the input."""
    steps = network.graph().steps
    return max(i for i, step in enumerate(steps) if not i or step.sign_tests != 0)


def _cut(network: Network, place: int) -> tuple[list[Node], list[Node]]:
    bend = network.nodes[place]
    return ancestry(bend, network.nodes[0]), ancestry(network.nodes[-1], bend)


def _multiplied_out(nodes: Sequence[Node]) -> Head:
    """Linear steps as one layer: their value and their derivative at zero."""
    outputs = nodes[-1].size
    zeros = torch.zeros(outputs, *nodes[0].shape, dtype=torch.float64)
    scores, pull = torch.func.vjp(lambda x: evaluate(nodes, x).reshape(outputs, -1), zeros)[:2]
    weight = pull(torch.eye(outputs, dtype=torch.float64))[0].flatten(1)
    biased = any(isinstance(node.op, Affine) and node.op.bias is not None for node in nodes[1:])
    return Head.of(weight.numpy(), scores[0].numpy() if biased or scores.any() else None)


Map = Callable[[Any], Any]

_FIXED = {
    *("Normalizer", "Binarizer", "PolynomialFeatures", "FunctionTransformer"),
    *("HashingVectorizer", "FeatureHasher", "GaussianRandomProjection", "SparseRandomProjection"),
    *("AdditiveChi2Sampler", "SkewedChi2Sampler", "PolynomialCountSketch"),
}
_AFFINE = {
    *("StandardScaler", "RobustScaler", "MaxAbsScaler", "MinMaxScaler"),
    *("PCA", "IncrementalPCA", "TruncatedSVD", "FactorAnalysis", "FastICA"),
    "LinearDiscriminantAnalysis",
}
_CALLING = {"FunctionTransformer", "HashingVectorizer", "CountVectorizer"}
"""These call functions of the user's."""
_FAR = 2.0**40
"""An affine map is read at this distance along each axis, where its shift costs no digits."""
_CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class _Steps:
    """Fixed maps, and after them affine ones that may have been fitted."""

    fixed: tuple[Map, ...] = ()
    affine: tuple[Map, ...] = ()

    def features(self, rows: Any) -> Matrix:
        return _matrix(_through(self.fixed, rows))


def read_pipeline(steps: Sequence[tuple[str, Any]], first: Any) -> tuple[Map, Head]:
    """The map from the estimator's argument to its features, and the layer that decides on them.

    `first` is its argument for a few rows.
    """
    weight, bias = _linear_rule(*steps[-1])
    read = _chain(steps[:-1], first)
    if not read.affine:
        return read.features, Head.of(weight, bias)

    def scores(rows: Matrix) -> Any:
        return _matrix(_through(read.affine, rows)) @ weight.T

    example = read.features(first)
    width, thin = example.shape[1], is_sparse(example)
    axes = _FAR * sparse.eye_array(width, format="csr")
    step = width if thin else max(1, _CHUNK_VALUES // width)
    pieces = (axes[start : start + step] for start in range(0, width, step))
    far = np.concatenate([scores(piece if thin else piece.toarray()) for piece in pieces])
    origin = scores(0 * example[:1].astype(np.float64))[0]
    return read.features, Head.of(
        (far - origin).T / _FAR, origin if bias is None else origin + bias
    )


def _linear_rule(name: str, step: Any) -> tuple[Any, Any]:
    """The weights and bias of a classifier that answers with the largest of linear scores."""
    kind = _kind(step)
    two_sided = kind in ("SVC", "NuSVC") and step.kernel == "linear" and len(step.classes_) == 2
    if two_sided or (kind and isinstance(step, LinearClassifierMixin)):
        weight = step.coef_.toarray() if is_sparse(step.coef_) else step.coef_
        biased = getattr(step, "fit_intercept", True)
        return np.atleast_2d(weight), step.intercept_ if biased else None
    if kind == "MultinomialNB":
        return step.feature_log_prob_, step.class_log_prior_
    if kind == "OneVsRestClassifier" and hasattr(step, "decision_function"):
        weights, biases = zip(*(_linear_rule(name, part) for part in step.estimators_), strict=True)
        return np.vstack(weights), None if biases[0] is None else np.hstack(biases)
    raise NotApplicable(f"{type(step).__name__} is not one dense layer")


def _chain(steps: Sequence[tuple[str, Any]], first: Any) -> _Steps:
    read = _Steps()
    for name, step in steps:
        if step is None or isinstance(step, str):
            continue
        kind = _kind(step)
        if kind in _CALLING and _is_fixed(step) and (part := _fitted_behind(step, name)):
            raise NotApplicable(f"{name} reads {part}, which may have been fitted")
        if _is_affine(step):
            read = _Steps(read.fixed, (*read.affine, step.transform))
        elif not _is_fixed(step) and kind not in ("Pipeline", "ColumnTransformer", "FeatureUnion"):
            raise NotApplicable(f"{name}: {type(step).__name__} is fitted, and is not affine")
        elif kind == "Pipeline":
            inner = _chain(step.steps, _through(read.fixed, first))
            read = _joined_steps(name, read, inner)
        elif _is_fixed(step):
            read = _joined_steps(name, read, _Steps((step.transform,)))
        else:
            read = _joined_steps(name, read, _side_by_side(step, _through(read.fixed, first)))
    return read


def _fitted_behind(step: Any, name: str) -> str | None:
    return fitted_part(step.get_params(deep=False), name)


def _joined_steps(name: str, before: _Steps, after: _Steps) -> _Steps:
    if before.affine and after.fixed:
        raise NotApplicable(f"{name} is not affine, and comes after a fitted step")
    return _Steps((*before.fixed, *after.fixed), (*before.affine, *after.affine))


def _side_by_side(step: Any, first: Any) -> _Steps:
    """The branches' fixed parts beside each other, and then each one's affine part on its own."""
    listed = getattr(step, "transformers_", None) or [(*x, None) for x in step.transformer_list]
    branches, gains, edges = [], [], [0]
    for name, part, columns in listed:

        def pick(rows: Any, columns: Any = columns) -> Any:
            return rows if columns is None else _safe_indexing(rows, columns, axis=1)

        if part == "drop" or 0 in getattr(pick(first), "shape", ()):
            continue
        inner = _chain([(name, part)], pick(first))
        branches.append(_Steps((pick, *inner.fixed), inner.affine))
        gains.append((step.transformer_weights or {}).get(name, 1))
        edges.append(edges[-1] + branches[-1].features(first).shape[1])
    thin = [is_sparse(branch.features(first)) for branch in branches]

    def fixed(rows: Any) -> Matrix:
        return _beside([branch.features(rows) for branch in branches])

    def affine(features: Matrix) -> Matrix:
        results = []
        for index, branch in enumerate(branches):
            part = features[:, edges[index] : edges[index + 1]]
            part = part.toarray() if is_sparse(part) and not thin[index] else part
            results.append(gains[index] * _matrix(_through(branch.affine, part)))
        return _beside(results)

    plain = set(gains) == {1} and not any(branch.affine for branch in branches)
    return _Steps((fixed,), () if plain else (affine,))


def _kind(step: Any) -> str:
    """The name of one of scikit-learn's own classes. A subclass could do anything."""
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else ""


def _is_affine(step: Any) -> bool:
    kind = _kind(step)
    listed = kind in _AFFINE or (kind and isinstance(step, SelectorMixin))
    return bool(listed) and not getattr(step, "clip", False)


def _is_fixed(step: Any) -> bool:
    """Whether `fit` reads nothing of the data but its width."""
    match _kind(step):
        case "RBFSampler":
            return bool(step.gamma != "scale")
        case "OneHotEncoder" | "OrdinalEncoder":
            counts = step.min_frequency is not None or step.max_categories is not None
            return not isinstance(step.categories, str) and not counts
        case "CountVectorizer":
            return step.vocabulary is not None
        case "TfidfTransformer":
            return not step.use_idf
        case kind:
            return kind in _FIXED


def _through(maps: Sequence[Map], rows: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
        return reduce(lambda x, function: function(x), maps, rows)


def _matrix(rows: Any) -> Matrix:
    rows = sparse.csr_array(rows) if is_sparse(rows) else np.asarray(rows)
    return rows if rows.dtype == np.float32 else rows.astype(np.float64, copy=False)


def _beside(parts: list[Matrix]) -> Matrix:
    if any(map(sparse.issparse, parts)):
        return sparse.hstack(list(map(sparse.csr_array, parts)), "csr")
    return np.hstack(parts)


_MOST_ROUNDING = 2.0**-9


class _Linear(NamedTuple):
    """A model as one dense layer, with the features of the training rows still to be computed."""

    pieces: Iterable[Matrix]
    head: Head
    start: Head | None = None


def head_theorem(
    subject: Subject,
    delta: float,
    seed: int,
    choice: Sequence[float] | None = None,
    *,
    may_give_up: bool = True,
) -> Applied:
    """The bound at any δ, with the prior that suits this δ or that `choice` names."""
    train, answers = subject.data.train, subject.trained_on
    if train is None or answers is None:
        raise NotApplicable(f"it needs the training data ({argument('train')})")
    assert answers.truth is not None
    linear, labels = _as_linear(subject), answers.truth.astype(np.int64)
    if answers.one_at_a_time or len(linear.head.weight) != len(answers.classes):
        raise Withdrawn("the model's answers do not come from one dense layer alone")
    features = _joined(linear.pieces, train.n)
    lost = _lost_to_rounding(subject, answers, features, linear.head)
    order = shuffle(answers.hashes, labels, answers.classes, seed, RULES)
    search = HeadSearch(features, labels, linear.head, order, start=linear.start, lost=lost)
    terms, choice = search.at(choice) if choice else search.best(delta, may_give_up=may_give_up)

    def at(delta: float) -> Bound:
        bound = head_bound(terms, delta, classes=len(answers.classes))
        return replace(bound, assumptions=(*bound.assumptions, RANDOM_SPLIT))

    return Applied(at, choice)


def _as_linear(subject: Subject) -> _Linear:
    predictor, train, model = subject.predictor, subject.data.train, subject.predictor.model
    assert train is not None
    if isinstance(model, Estimator) and not hasattr(model.steps[-1][1], "coefs_"):
        features, head = read_pipeline(model.steps, predictor.feed(train).example())
        if reason := model.own_decision():
            raise NotApplicable(reason)
        return _Linear((features(x) for _, x in arguments(predictor, train, "Features")), head)
    if subject.network is None:
        raise _not_frozen(subject, subject.obstacle)
    try:
        front, head, start = read_network(subject.network, subject.reference)
    except NotApplicable as error:
        raise _not_frozen(subject, str(error)) from None
    precision = torch.float64 if model.epsilon(train.first) < 2.0**-30 else torch.float32
    rows = batch_rows(max(node.size for node in subject.network.nodes), torch.device("cpu"))
    batches = (torch.from_numpy(batch.x) for batch in subject.examples.batches(rows))
    return _Linear((front(x).to(precision).numpy() for x in batches), head, start)


def _not_frozen(subject: Subject, obstacle: str) -> NotApplicable:
    needs = "it needs all but the last layer to be frozen"
    if subject.uncut:
        return NotApplicable(f"{needs}, but {subject.uncut}")
    if subject.init is None and subject.takes_init and not subject.withdrawn:
        return NotApplicable(f"{needs}, and {argument('init')} to show that they are")
    return NotApplicable(obstacle if subject.network is None else f"{needs}, but {obstacle}")


def _joined(pieces: Iterable[Matrix], n: int) -> Matrix:
    """All rows in one matrix, which stays sparse only where it is wide."""
    thin, features, start = [], None, 0
    for piece in pieces:
        rows, width = piece.shape
        if not np.isfinite(piece.data if is_sparse(piece) else piece).all():
            raise Withdrawn("the features are not all finite")
        if is_sparse(piece) and (width > WIDEST_ROTATED or n * width > MOST_VALUES // 8):
            thin.append(piece)
            continue
        if n * width > MOST_VALUES:
            raise NotApplicable(
                f"it holds the features in memory, and {n * width:,} numbers are past its limit "
                f"of {MOST_VALUES:,}"
            )
        features = np.empty((n, width), piece.dtype) if features is None else features
        features[start : start + rows] = piece.toarray() if is_sparse(piece) else piece
        start += rows
    return sparse.vstack(thin, "csr") if thin else features


def _lost_to_rounding(
    subject: Subject, answers: Answers, features: Matrix, head: Head
) -> NDArray[np.bool_]:
    """The rows that the layer gets right and the model, rounding as it does, may not.

    Raises `Withdrawn` at a row that the two decide differently by more than rounding.
    """
    assert subject.data.train is not None and answers.truth is not None
    scores, guesses = head.scores(features), answers.guesses
    epsilon = subject.predictor.model.epsilon(subject.data.train.first)
    size = np.sqrt(row_squares(features)) * np.linalg.norm(head.weight, axis=1).max()
    size += 0 if head.bias is None else np.abs(head.bias).max()
    allowed = max(min(2**14 * epsilon, _MOST_ROUNDING), 8 * epsilon, 2.0**-30) * size
    leads = sorted_leads(scores, np.where(guesses < 0, scores.argmax(1), guesses))[:, 0]
    alike = np.where(guesses == TIE, leads <= allowed, (guesses >= 0) & (leads >= -allowed))
    if not alike.all():
        raise Withdrawn(
            "its last layer decides differently from the model itself on "
            f"{subject.data.train.name}, {subject.data.train.place(int(alike.argmin()))}"
        )
    margins = sorted_leads(scores, answers.truth)[:, 0]
    doubtful = answers.wrong | (margins <= 4 * epsilon * np.abs(scores).max(1))
    if subject.rows is not None:
        doubtful |= subject.rows.margins <= 0
    return np.asarray(doubtful & (margins > 0))
