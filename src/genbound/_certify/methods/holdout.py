"""`holdout`: train on some rows, and test the written model once on the rest.

Its default for tables is gradient-boosted trees beside a linear rule. Trees need many rows to
follow a slanted boundary, which the linear rule gives at once. The scores are a weighted mean of
the two, and are written as ONNX, so that loading them runs no code.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper, parser
from scipy.special import log_softmax
from torch import Tensor

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._base.version import __version__
from genbound._certify.fit import fitted, model_files, train_after_trial
from genbound._certify.job import LEARNED_APART, Assessment, Job, mark_errors
from genbound._certify.predicting import typed_labels
from genbound._certify.recipe import Arch, CertificateRecipe, File, Indices
from genbound.theory import binomial_upper
from genbound.theory._guarantee import Ledger
from genbound.theory._means import mean_bound

Values = NDArray[np.float32]

_TREE_SHARES = (0.2, 0.5, 1.0)
_ROUNDS_APART = 10
_SEARCHED_ROWS = 40_000
_ABSENT = -30.0
"""The score of a class that no learning row has."""


class HoldOut(Job):
    """The binomial bound on the held-out rows, or a bound on the mean over held-out groups."""

    method = "holdout"
    subject = "{predictor}, which was tested once on rows that it never trained on"
    checked = ("the errors of {predictor} on the held-out rows",)
    takes = ("group", "radius", Arch.TREES, Arch.ESTIMATOR, Arch.FIT)

    def learn(self) -> None:
        super().learn()
        if self.recipe.arch in Arch.USERS_MODELS:
            self._train_users_model()
            made = model_files(self, self.aside)
        elif self.recipe.arch == Arch.TREES:
            made = {File.MODEL: self._learn_trees()}
        else:
            made = {File.MODEL: self.export(self.start())}
        self.files = made | {name: x for name, x in self.files.items() if name == File.ENCODING}

    def _train_users_model(self) -> None:
        if self.recipe.arch == Arch.FIT:
            train_after_trial(self)
        else:
            rows, labels = self.rows.take(self.aside), typed_labels(self.recipe.classes)
            self.model = fitted(self.untrained, rows.x, labels[rows.y], self.recipe.seed)

    def _learn_trees(self) -> bytes:
        recipe, rows = self.recipe, self.rows.take(self.aside)
        x, y, k = rows.x.reshape(len(rows.y), -1), rows.y, len(recipe.classes)
        leaves, rounds, share = _search(x[:_SEARCHED_ROWS], y[:_SEARCHED_ROWS], k, recipe.seed)
        self.settings.values.update(tree_leaves=leaves, tree_rounds=rounds, tree_share=share)
        blend = _Blend(x, y, k, leaves, rounds, recipe.seed)
        if blend.trees is not None and not recipe.keep_rows:
            _split_between_values(blend.trees, x)
        return _to_onnx(blend, share, recipe)

    def replay(self) -> tuple[Note, ...]:
        """Train the user's model again, unless it is at hand."""
        if not self.recipe.prior_fraction:
            raise InputError("The certificate holds no rows out: none trained the model.")
        if self.recipe.arch not in Arch.USERS_MODELS or self.model is not None:
            return (LEARNED_APART,)
        self._train_users_model()
        return ()

    @cached_property
    def _shortfalls(self) -> Tensor:
        return self.stored_shortfalls(self.rows.take(self.certifying))

    def assess(self, ledger: Ledger) -> Assessment:
        wrong = mark_errors(self._shortfalls, self.stated)
        n, errors = len(wrong), int(wrong.sum())
        if self.groups is None:
            value = binomial_upper(errors, n, ledger.spend("the binomial bound"))
            return Assessment(value, n, errors / n, {"errors": errors})
        members = np.unique(self.groups[self.certifying], return_inverse=True)[1]
        rates = np.bincount(members, wrong) / np.bincount(members)
        value = mean_bound(rates, ledger.spend("the bound on the mean over groups"), "upper")
        return Assessment(value, len(rates), float(rates.mean()), {"errors": errors})


def _split_between_values(trees: Any, x: Values) -> None:
    """Move each threshold halfway to the next value, since it may be one row's own cell."""
    columns = [np.unique(column).astype(np.float64) for column in x.T]
    for nodes in (tree.nodes for trees in trees._predictors for tree in trees):
        for at in np.flatnonzero(nodes["is_leaf"] == 0):
            values = columns[nodes["feature_idx"][at]]
            above = np.searchsorted(values, nodes["num_threshold"][at], "right")
            nodes["num_threshold"][at] = values[above - 1 : above + 1].mean()


class _Blend:
    """The trees and the linear rule. Each gives a score for all `k` classes."""

    def __init__(self, x: Values, y: Indices, k: int, leaves: int, rounds: int, seed: int) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier
        from sklearn.linear_model import LogisticRegression

        present = np.unique(y)
        self.floor = np.where(np.isin(np.arange(k), present), 0, _ABSENT)
        # With two classes there is one score, the second's, against 0 for the first.
        self.scored = present[1:] if len(present) <= 2 else present
        self.mean, spread = x.mean(0, dtype=np.float64), x.std(0, dtype=np.float64)
        self.spread = np.where(spread > 1e-7 * np.abs(self.mean) + 1e-30, spread, np.inf)
        self.weights, self.biases = np.zeros((x.shape[1], k)), np.zeros(k)
        self.trees: Any = None
        if len(present) == 1:
            return
        self.trees = HistGradientBoostingClassifier(
            max_iter=rounds,
            max_leaf_nodes=leaves,
            min_samples_leaf=int(np.clip(len(y) // 50, 2, 20)),
            l2_regularization=1.0,
            early_stopping=False,
            random_state=seed,
        )
        with warnings.catch_warnings(action="ignore"):  # Any fit is sound, converged or not.
            self.trees.fit(x, y)
            line = LogisticRegression().fit((x - self.mean) / self.spread, y)
        self.weights[:, self.scored], self.biases[self.scored] = line.coef_.T, line.intercept_

    def losses(self, x: Values, y: Indices) -> Iterator[tuple[int, float, float]]:
        """The log loss on other rows, after every few rounds and at each share of the trees."""
        linear = (x - self.mean) / self.spread @ self.weights + self.biases
        boosted = np.zeros_like(linear)
        for rounds, scores in enumerate(self.trees.staged_decision_function(x), 1):
            if rounds % _ROUNDS_APART == 0:
                boosted[:, self.scored] = scores.reshape(len(x), -1)
                for share in _TREE_SHARES:
                    logs = log_softmax(share * boosted + (1 - share) * linear + self.floor, 1)
                    yield rounds, share, -float(logs[np.arange(len(y)), y].sum())


def _search(x: Values, y: Indices, k: int, seed: int) -> tuple[int, int, float]:
    """The leaves, rounds and share of the trees with the least loss on rows left out.

    It leaves out one fifth of many rows, or each third of few in turn. The rows must be shuffled.
    """
    n = len(y)
    sizes, most = ((6,), 60) if n < 1000 else ((6, 31), 150 if n < 10_000 else 300)
    folds = [np.arange(n) % 3 == i for i in range(3)] if n < 5000 else [np.arange(n) % 5 == 0]
    totals: dict[tuple[int, int, float], float] = defaultdict(float)
    for leaves, out in track(list(product(sizes, folds)), "Choosing trees"):
        if out.any() and len(np.unique(y[~out])) > 1:
            blend = _Blend(x[~out], y[~out], k, leaves, most, seed)
            for rounds, share, loss in blend.losses(x[out], y[out]):
                totals[leaves, rounds, share] += loss
    return min(totals, key=totals.__getitem__, default=(sizes[0], _ROUNDS_APART, 0.5))


def _to_onnx(blend: _Blend, share: float, recipe: CertificateRecipe) -> bytes:
    k, shape = len(recipe.classes), ", ".join(map(str, ("batch", *recipe.input_shape)))
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 18, "ai.onnx.ml": 3]>
        trees (float[{shape}] input) => (float[batch, {k}] logits) {{
            flat = Flatten(input)
            centred = Sub(flat, mean)
            standardised = Div(centred, spread)
            linear = Gemm(standardised, weights, biases)
            logits = Add(linear, boosted)
        }}""")
    weights, biases = (1 - share) * blend.weights, (1 - share) * blend.biases + blend.floor
    constants = {"mean": blend.mean, "spread": blend.spread, "weights": weights, "biases": biases}
    if blend.trees is None:
        constants["boosted"] = np.zeros(k)
    else:
        biases[blend.scored] += share * blend.trees._baseline_prediction.ravel()
        model.graph.node.insert(4, _ensemble(blend.trees, blend.scored.tolist(), k, share))
    for name, values in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    model.producer_name, model.producer_version = "genbound", __version__
    marks = {"genbound.classes": recipe.classes, "genbound.columns": recipe.columns}
    helper.set_model_props(model, {key: json.dumps(x) for key, x in marks.items() if x})
    return bytes(model.SerializeToString())


def _ensemble(boosted: Any, scored: list[int], k: int, share: float) -> NodeProto:
    """scikit-learn's trees, one for each round and scored class, as one ONNX node."""
    trees = [tree.nodes for trees in boosted._predictors for tree in trees]
    nodes = np.concatenate(trees)
    tree = np.repeat(np.arange(len(trees)), [len(x) for x in trees])
    place, leaf = np.concatenate([np.arange(len(x)) for x in trees]), nodes["is_leaf"] == 1
    # Rounded down, a threshold splits float32 values just as it does in float64.
    exact = nodes["num_threshold"]
    near = exact.astype(np.float32)
    thresholds = np.where(near > exact, np.nextafter(near, np.float32(-np.inf)), near)
    return helper.make_node(
        "TreeEnsembleRegressor",
        ["flat"],
        ["boosted"],
        domain="ai.onnx.ml",
        n_targets=k,
        nodes_treeids=tree.tolist(),
        nodes_nodeids=place.tolist(),
        nodes_modes=np.where(leaf, "LEAF", "BRANCH_LEQ").tolist(),
        nodes_featureids=nodes["feature_idx"].tolist(),
        nodes_values=thresholds.tolist(),
        nodes_truenodeids=nodes["left"].tolist(),
        nodes_falsenodeids=nodes["right"].tolist(),
        target_treeids=tree[leaf].tolist(),
        target_nodeids=place[leaf].tolist(),
        target_ids=np.array(scored)[tree[leaf] % len(scored)].tolist(),
        target_weights=(share * nodes["value"][leaf]).tolist(),
    )
