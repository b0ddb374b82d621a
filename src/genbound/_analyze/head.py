"""The `head` bound: finding a dense last layer on fixed features, and bounding its error."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from genbound._analyze.evaluated import EvaluatedModel
from genbound._analyze.frozen import MOST_VALUES
from genbound._analyze.head_search import (
    WIDEST_ROTATED,
    Head,
    HeadSearch,
    Matrix,
    row_squares,
    side_by_side,
    sorted_leads,
)
from genbound._base.errors import argument
from genbound._certify.fit import fitted_part
from genbound._certify.recipe import RANDOM_SPLIT, RULES, shuffle
from genbound._data.rows import is_sparse, join
from genbound._models.answers import TIE
from genbound._models.estimator import Estimator
from genbound._models.evaluation import arguments
from genbound._network.margins import batch_rows
from genbound._network.network import Network, ancestry, evaluate
from genbound._network.ops import Affine
from genbound.theory._holdout import head_bound
from genbound.theory._profile import Bound, NotApplicable

_MOST_ROUNDING = 2.0**-9


class Withdrawn(NotApplicable):
    """The bound was given up only after a look at the data, so it keeps its share of δ."""


def head_theorem(
    evaluated: EvaluatedModel,
    delta: float,
    seed: int,
    choice: Sequence[float] | None = None,
    may_give_up: bool = True,
) -> tuple[Callable[[float], Bound], tuple[float, ...]]:
    """The bound at any δ, and its prior: the one that suits this δ, or that `choice` names."""
    train, answers, predictor = evaluated.data.train, evaluated.trained_on, evaluated.predictor
    if train is None or answers is None:
        raise NotApplicable(f"it needs the training data ({argument('train')})")
    model, start = evaluated.model, None
    if isinstance(model, Estimator) and not hasattr(model.steps[-1][1], "coefs_"):
        transform, head = read_pipeline(model.steps, predictor.feed(train).example())
        if reason := model.own_decision():
            raise NotApplicable(reason)
        rows = arguments(predictor, train, "Features")
        pieces: Iterable[Matrix] = (transform(x) for _, x in rows)
    else:
        pieces, head, start = _read_network(evaluated)
    if answers.one_at_a_time or len(head.weight) != len(answers.classes):
        raise Withdrawn("the model's answers do not come from one dense layer alone")
    features, labels = _joined(pieces, train.n), np.asarray(answers.truth, np.int64)
    lost = _lost_to_rounding(evaluated, features, labels, head)
    order = shuffle(answers.hashes, labels, answers.classes, seed, RULES)
    search = HeadSearch(features, labels, head, order, start, lost)
    terms, choice = search.at(choice) if choice else search.best(delta, may_give_up)

    def at(delta: float) -> Bound:
        bound = head_bound(terms, delta, classes=len(answers.classes))
        return replace(bound, assumptions=(*bound.assumptions, RANDOM_SPLIT))

    return at, choice


def _joined(pieces: Iterable[Matrix], n: int) -> Matrix:
    """All rows in one matrix, which stays sparse only where it is wide."""
    sparse, dense, start = [], None, 0
    for piece in pieces:
        width = piece.shape[1]
        if not np.isfinite(piece.data if is_sparse(piece) else piece).all():
            raise Withdrawn("the features are not all finite")
        if is_sparse(piece) and (width > WIDEST_ROTATED or n * width > MOST_VALUES // 8):
            sparse.append(piece)
        elif n * width > MOST_VALUES:
            raise NotApplicable(
                f"it holds the features in memory, and {n * width:,} numbers are past its limit "
                f"of {MOST_VALUES:,}"
            )
        else:
            # Filling one array takes half the memory of joining the pieces at the end.
            dense = np.empty((n, width), piece.dtype) if dense is None else dense
            dense[start : start + piece.shape[0]] = piece.toarray() if is_sparse(piece) else piece
            start += piece.shape[0]
    return join(sparse) if dense is None else dense


def _lost_to_rounding(
    evaluated: EvaluatedModel, features: Matrix, labels: NDArray[np.int64], head: Head
) -> NDArray[np.bool_]:
    """The rows that the layer gets right and the model, rounding as it does, may not.

    Raises `Withdrawn` at a row that the two decide differently by more than rounding.
    """
    train, answers = evaluated.data.train, evaluated.trained_on
    assert train is not None and answers is not None
    scores, guesses = head.scores(features), answers.guesses
    epsilon = evaluated.model.epsilon(train.first)
    size = np.sqrt(row_squares(features)) * np.linalg.norm(head.weight, axis=1).max()
    size += np.abs(head.bias).max()
    allowed = max(min(2**14 * epsilon, _MOST_ROUNDING), 8 * epsilon, 2.0**-30) * size
    leads = sorted_leads(scores, np.where(guesses < 0, scores.argmax(1), guesses))[:, 0]
    alike = np.where(guesses == TIE, leads <= allowed, (guesses >= 0) & (leads >= -allowed))
    if not alike.all():
        place = f"{train.name}, {train.place(int(alike.argmin()))}"
        raise Withdrawn(f"its last layer decides differently from the model itself on {place}")
    margins = sorted_leads(scores, labels)[:, 0]
    doubtful = answers.wrong | (margins <= 4 * epsilon * np.abs(scores).max(1))
    if evaluated.rows is not None:
        doubtful |= evaluated.rows.margins <= 0
    return np.asarray(doubtful & (margins > 0))


def _read_network(evaluated: EvaluatedModel) -> tuple[Iterable[Matrix], Head, Head | None]:
    """The training rows' features, the layer that decides on them, and that layer's start."""
    if (network := evaluated.network) is None:
        raise _not_frozen(evaluated, evaluated.obstacle)
    # The features come from the last step that is not linear, or else they are the input.
    place = max(i for i, step in enumerate(network.graph().steps) if not i or step.sign_tests != 0)
    last = network.nodes[place]
    front = ancestry(last, network.nodes[0])
    if weighted := [node.name for node in front[1:] if isinstance(node.op, Affine)]:
        raise _not_frozen(evaluated, f"{weighted[-1]} is a hidden layer")
    if set(front) & set(ancestry(network.nodes[-1], last)) != {last}:
        raise _not_frozen(evaluated, f"the last layer also takes what comes before {last.name}")
    layers, start = [layer for layer in evaluated.reference if layer is not None], None
    if len(layers) == len(network.layers) and not any(x.unfolded for x in network.layers):
        start = _multiplied_out(network.with_layers(layers), place)
    examples = evaluated.examples
    double = evaluated.model.epsilon(evaluated.samples[0].first) < 2.0**-30
    rows = batch_rows(max(node.size for node in network.nodes), torch.device("cpu"))
    entered = (network.enter(torch.from_numpy(x.x).double()) for x in examples.batches(rows))
    pieces = (evaluate(front, x).flatten(1).numpy() for x in entered)
    dtype = np.float64 if double else np.float32
    return (x.astype(dtype) for x in pieces), _multiplied_out(network, place), start


def _not_frozen(evaluated: EvaluatedModel, obstacle: str) -> NotApplicable:
    needs = "it needs all but the last layer to be frozen"
    if evaluated.uncut:
        return NotApplicable(f"{needs}, but {evaluated.uncut}")
    if evaluated.init is None and evaluated.takes_init and not evaluated.withdrawn:
        return NotApplicable(f"{needs}, and {argument('init')} to show that they are")
    return NotApplicable(obstacle if evaluated.network is None else f"{needs}, but {obstacle}")


def _multiplied_out(network: Network, place: int) -> Head:
    """The linear steps after a node as one layer: their value and their derivative at zero."""
    nodes = ancestry(network.nodes[-1], network.nodes[place])
    outputs = nodes[-1].size
    zeros = torch.zeros(outputs, *nodes[0].shape, dtype=torch.float64)
    scores, pull = torch.func.vjp(lambda x: evaluate(nodes, x).reshape(outputs, -1), zeros)[:2]
    weight = pull(torch.eye(outputs, dtype=torch.float64))[0].flatten(1)
    biased = any(isinstance(node.op, Affine) and node.op.bias is not None for node in nodes[1:])
    return Head(weight.numpy(), scores[0].numpy() if biased or scores.any() else None)


Maps = list[Callable[[Any], Any]]
Steps = Sequence[tuple[str, Any]]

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


def read_pipeline(steps: Steps, first: Any) -> tuple[Callable[[Any], Matrix], Head]:
    """The map from the estimator's argument to its features, and the layer that decides on them.

    `first` is its argument for a few rows.
    """
    weight, bias = _linear_rule(steps[-1][1])
    fixed, affine = _fixed_and_affine(steps[:-1], first)
    if affine:
        example = _as_matrix(fixed, first)
        width, thin = example.shape[1], is_sparse(example)
        axes = _FAR * sparse.eye_array(width, format="csr")
        step = width if thin else max(1, _CHUNK_VALUES // width)
        pieces = (axes[start : start + step] for start in range(0, width, step))
        far = [_as_matrix(affine, x if thin else x.toarray()) @ weight.T for x in pieces]
        origin = (_as_matrix(affine, 0 * example[:1].astype(np.float64)) @ weight.T)[0]
        weight = (np.concatenate(far) - origin).T / _FAR
        bias = origin if bias is None else origin + bias
    return partial(_as_matrix, fixed), Head(weight, bias)


def _linear_rule(step: Any) -> tuple[Any, Any]:
    """The weights and bias of a classifier that answers with the largest of linear scores."""
    from sklearn.linear_model._base import LinearClassifierMixin

    kind = _kind(step)
    two_sided = kind in ("SVC", "NuSVC") and step.kernel == "linear" and len(step.classes_) == 2
    if two_sided or (kind and isinstance(step, LinearClassifierMixin)):
        weight = step.coef_.toarray() if is_sparse(step.coef_) else step.coef_
        biased = getattr(step, "fit_intercept", True)
        return np.atleast_2d(weight), step.intercept_ if biased else None
    if kind == "MultinomialNB":
        return step.feature_log_prob_, step.class_log_prior_
    if kind == "OneVsRestClassifier" and hasattr(step, "decision_function"):
        weights, biases = zip(*map(_linear_rule, step.estimators_), strict=True)
        return np.vstack(weights), None if biases[0] is None else np.hstack(biases)
    raise NotApplicable(f"{type(step).__name__} is not one dense layer")


def _fixed_and_affine(steps: Steps, first: Any) -> tuple[Maps, Maps]:
    """The steps as fixed maps, and after them affine ones that may have been fitted."""
    from sklearn.feature_selection import SelectorMixin

    fixed: Maps = []
    affine: Maps = []
    for name, step in steps:
        if step is None or isinstance(step, str):
            continue
        kind = _kind(step)
        selects = kind and isinstance(step, SelectorMixin)
        more: tuple[Maps, Maps]
        if (kind in _AFFINE or selects) and not getattr(step, "clip", False):
            more = [], [step.transform]
        elif _is_fixed(step):
            if kind in _CALLING and (part := fitted_part(step.get_params(deep=False), name)):
                raise NotApplicable(f"{name} reads {part}, which may have been fitted")
            more = [step.transform], []
        elif kind == "Pipeline":
            more = _fixed_and_affine(step.steps, _through(fixed, first))
        elif kind in ("ColumnTransformer", "FeatureUnion"):
            more = _branches(step, _through(fixed, first))
        else:
            raise NotApplicable(f"{name}: {type(step).__name__} is fitted, and is not affine")
        if affine and more[0]:
            raise NotApplicable(f"{name} is not affine, and comes after a fitted step")
        fixed, affine = fixed + more[0], affine + more[1]
    return fixed, affine


def _branches(step: Any, first: Any) -> tuple[Maps, Maps]:
    """The branches' fixed parts beside each other, and then each one's affine part on its own."""
    from sklearn.utils import _safe_indexing

    listed = getattr(step, "transformers_", None) or [(*x, None) for x in step.transformer_list]
    fronts, backs, gains = [], [], []
    for name, part, columns in listed:
        pick: Maps = [] if columns is None else [partial(_safe_indexing, indices=columns, axis=1)]
        if part != "drop" and 0 not in getattr(picked := _through(pick, first), "shape", ()):
            front, back = _fixed_and_affine([(name, part)], picked)
            fronts.append(pick + front)
            backs.append(back)
            gains.append((step.transformer_weights or {}).get(name, 1))
    examples = [_as_matrix(front, first) for front in fronts]

    def fixed(rows: Any) -> Matrix:
        return side_by_side([_as_matrix(front, rows) for front in fronts])

    def affine(features: Matrix) -> Matrix:
        results = []
        for example, back, gain in zip(examples, backs, gains, strict=True):
            part, features = features[:, : example.shape[1]], features[:, example.shape[1] :]
            part = part.toarray() if is_sparse(part) and not is_sparse(example) else part
            results.append(gain * _as_matrix(back, part))
        return side_by_side(results)

    return [fixed], [affine] if any(backs) or set(gains) != {1} else []


def _kind(step: Any) -> str:
    """The name of one of scikit-learn's own classes. A subclass could do anything."""
    return type(step).__name__ if type(step).__module__.startswith("sklearn.") else ""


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


def _through(maps: Maps, rows: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
        for function in maps:
            rows = function(rows)
    return rows


def _as_matrix(maps: Maps, rows: Any) -> Matrix:
    rows = _through(maps, rows)
    rows = sparse.csr_array(rows) if is_sparse(rows) else np.asarray(rows)
    return rows if rows.dtype == np.float32 else rows.astype(np.float64, copy=False)
