"""Anything with scikit-learn's `predict`, and the boosters of XGBoost and LightGBM."""

import json
import math
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genbound._base.errors import InputError
from genbound._base.text import listing
from genbound._data.rows import Rows, is_numeric, is_table
from genbound._models.model import (
    SINGLE_EPSILON,
    Known,
    Path,
    UserModel,
    copied,
    is_text,
    library,
    sentences,
)

BOOSTERS = {"xgboost", "lightgbm"}
_PROBABILITIES = ("binary:logistic", "reg:logistic", "binary:hinge", "binary", "cross_entropy")
_THRESHOLDED = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")
_DECIDING = ("predict", "predict_proba", "decision_function", "transform")


class Estimator(UserModel):
    """Its answers are those of its own `predict`."""

    whole_chunks = True

    def __init__(self, estimator: Any, name: str) -> None:
        super().__init__(estimator, name)
        self.steps = _steps(estimator)
        first, last = self.steps[0][1], self.steps[-1][1]
        classes = getattr(estimator, "classes_", None)
        if hasattr(estimator, "__sklearn_tags__"):
            from sklearn.base import is_classifier

            self.is_regressor = classes is None and not is_classifier(estimator)
            if classes is None and not self.is_regressor:
                raise InputError(f"{name} has not been fitted. Call its fit() first.")
        binarizer = getattr(last, "_label_binarizer", None)
        if getattr(binarizer, "y_type_", "") == "multilabel-indicator" or (
            classes is not None and np.ndim(classes[0])
        ):
            raise InputError(
                f"{name} was fitted on one-hot or multi-label targets, so its predict can name "
                "several classes or none. Pass the function that you decide by, such as its "
                "predict_proba."
            )
        if classes is not None:
            self.classes, self.answers_labels = tuple(classes), True
        outer, inner = (getattr(x, "feature_names_in_", None) for x in (estimator, first))
        self.columns = _real_names(outer) or _real_names(inner)
        width = getattr(estimator, "n_features_in_", None) or getattr(first, "n_features_in_", None)
        self.input_shape = (int(width),) if width and width > 0 else None
        searches = [x for _, x in _parts(estimator) if hasattr(x, "best_estimator_")]
        tried = (getattr(x, "cv_results_", {}).get("params", [None]) for x in searches)
        self.candidates = math.prod(map(len, tried))
        own_class = not type(first).__module__.startswith("sklearn.")
        self.like_function = own_class and not (self.columns or self.input_shape)

    def own_decision(self) -> str:
        """Why the steps' weights do not show how it decides, if one has a method of the user's."""
        for _, part in _parts(self.source):
            own = [x for x in type(part).__mro__ if not x.__module__.startswith("sklearn.")]
            for method in _DECIDING:
                if any(method in vars(x) for x in (part, *own)):
                    return (
                        f"{type(part).__name__} has a {method} of its own, so its weights do not "
                        "show how it decides"
                    )
        return ""

    def categories(self, table: Rows) -> dict[int, Known]:
        found: dict[int, Known] = {}
        place = {title: at for at, title in enumerate(table.columns)}
        for _, step in self.steps[1:]:
            names = list(getattr(step, "feature_names_in_", ()))
            for part, positions in _readers(step, list(range(len(names))), names) if names else ():
                for at, values in zip(positions, getattr(part, "categories_", ()), strict=False):
                    if names[at] in place:
                        found[place[names[at]]] = Known(values, direct=False)
        for part, positions in _readers(self.source, list(place.values()), table.columns):
            if BOOSTERS & library(part):
                own = _booster_categories(part, table.iloc[:, positions])
            else:
                own = dict(enumerate(map(Known, getattr(part, "categories_", ()))))
            found |= {positions[at]: values for at, values in own.items() if at < len(positions)}
        return found

    def convert(self, rows: Rows) -> Any:
        """The rows in the form that it was fitted on: a frame, an array or sentences."""
        first = self.steps[0][1]
        if is_numeric(rows) and self.columns and not BOOSTERS & library(first):
            import pandas as pd

            return pd.DataFrame(rows, columns=list(self.columns), copy=True)
        if not is_table(rows):
            return copied(rows)
        if not self.columns and not self.input_shape and is_text(rows):
            return sentences(rows)
        frame = rows.copy()
        numbers = all(isinstance(x, np.dtype) and x.kind in "biuf" for x in frame.dtypes)
        on_array = "sklearn" in library(first) and self.input_shape and not self.columns
        return frame.to_numpy() if numbers and on_array else frame

    def call(self, argument: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
            return self.source.predict(argument)

    def class_scores(self, argument: Any) -> Any:
        for method in ("predict_proba", "decision_function"):
            if hasattr(self.source, method):
                with warnings.catch_warnings(action="ignore"):
                    return getattr(self.source, method)(argument)
        return None

    def scores(self, argument: Any) -> Any:
        last = self.steps[-1][1]
        with warnings.catch_warnings(action="ignore"):
            if hasattr(last, "decision_function"):
                return self.source.decision_function(argument)
            return self.source.predict_proba(argument)[:, -last.n_outputs_ :]

    def epsilon(self, rows: Rows) -> float:
        dtypes = rows.dtypes if is_table(rows) else [getattr(rows, "dtype", None)]
        narrow = any(dtype in (np.float32, np.float16) for dtype in dtypes)
        return SINGLE_EPSILON if narrow else float(np.finfo(np.float64).eps)


def _readers(estimator: Any, positions: list[int], titles: Any) -> Iterator[tuple[Any, list[int]]]:
    """Each part that gets a table's own values, with the positions of the columns that it gets."""
    if getattr(estimator, "_preprocessor", None) is not None:  # Histogram gradient boosting.
        estimator = estimator._preprocessor
    if type(estimator).__name__ == "FrozenEstimator":
        members = [estimator.estimator]
    elif hasattr(estimator, "named_steps"):
        steps = (step for _, step in _steps(estimator) if type(step).__name__ != "SimpleImputer")
        members = [next(steps, None)]
    elif hasattr(estimator, "transformers_"):
        names = list(getattr(estimator, "feature_names_in_", ()))
        place = {titles[at]: at for at in positions}
        for name, part, _ in estimator.transformers_:
            chosen = estimator._transformer_to_input_indices.get(name, ())
            found = [place.get(names[at]) if names else positions[at] for at in chosen]
            if found and None not in found:
                yield from _readers(part, [at for at in found if at is not None], titles)
        return
    elif hasattr(estimator, "transformer_list"):
        members = [part for _, part in estimator.transformer_list]
    elif hasattr(estimator, "calibrated_classifiers_"):
        members = [part.estimator for part in estimator.calibrated_classifiers_]
    elif type(estimator).__name__ == "OneVsRestClassifier":
        members = estimator.estimators_[:1]
    elif hasattr(estimator, "named_estimators_"):
        members = list(estimator.named_estimators_.values())
    elif hasattr(estimator, "best_estimator_"):
        members = [estimator.best_estimator_]
    elif type(estimator).__name__ in _THRESHOLDED:
        members = [getattr(estimator, "estimator_", estimator.estimator)]
    else:
        yield estimator, positions
        return
    for member in members:
        yield from _readers(member, positions, titles)


def _parts(estimator: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The estimator, and each search, pipeline and step that an input passes through in it."""
    yield name or type(estimator).__name__, estimator
    if hasattr(estimator, "best_estimator_"):
        yield from _parts(estimator.best_estimator_, name)
    elif hasattr(estimator, "named_steps"):
        for step_name, step in estimator.steps:
            if step not in (None, "passthrough"):
                yield from _parts(step, step_name)


def _steps(estimator: Any) -> list[tuple[str, Any]]:
    """The parts that do the work: searches and nested pipelines are opened."""
    holders = ("best_estimator_", "named_steps")
    return [(name, x) for name, x in _parts(estimator) if not any(hasattr(x, a) for a in holders)]


def _real_names(names: Sequence[Any] | None) -> tuple[str, ...] | None:
    """Column names, unless they are those that LightGBM makes up for an array."""
    texts = () if names is None else tuple(map(str, names))
    return None if all(re.fullmatch(r"Column_\d+", text) for text in texts) else texts


class Booster(UserModel):
    """A booster without scikit-learn's interface. Its objective says what its output is."""

    whole_chunks = True

    def __init__(self, booster: Any, name: str) -> None:
        super().__init__(booster, name)
        self.is_xgboost = "xgboost" in library(booster)
        if self.is_xgboost:
            learner = json.loads(booster.save_config())["learner"]
            self.objective = learner["objective"]["name"]
            self.columns = _real_names(booster.feature_names)
            self.input_shape = (booster.num_features(),)
            self.outputs = int(learner["learner_model_param"]["num_class"])
        else:
            self.objective = booster.dump_model(num_iteration=1).get("objective", "").split(" ")[0]
            self.columns = _real_names(booster.feature_name())
            self.input_shape = (booster.num_feature(),)
        self.answers_labels = self.answers_positions = self.objective == "multi:softmax"
        if self.objective not in ("", "custom"):
            self.one_output = "logit" if self.objective == "binary:logitraw" else "no logit"

    def categories(self, table: Rows) -> dict[int, Known]:
        return _booster_categories(self.source, table)

    def call(self, argument: Any) -> Any:
        if not self.is_xgboost:
            return self.source.predict(argument)
        matrix = sys.modules["xgboost"].DMatrix(argument, enable_categorical=True)
        named = is_table(argument) and self.columns is not None
        return self.source.predict(matrix, validate_features=named)

    def class_count(self, argument: Any) -> int | None:
        return self.outputs if self.answers_labels else None

    def proven_threshold(self, argument: Any, output: Path) -> float | None:
        if self.one_output == "logit":
            return 0.0
        return 0.5 if self.objective in _PROBABILITIES else None


def _booster_categories(model: Any, table: Any) -> dict[int, Known]:
    """The categories that a booster or its estimator records, by the column's position."""
    typed = [at for at, dtype in enumerate(table.dtypes) if dtype == "category"]
    text = [at for at, dtype in enumerate(table.dtypes) if dtype.kind not in "biuf"]
    if "xgboost" in library(model):
        booster = model.get_booster() if hasattr(model, "get_booster") else model
        kinds = booster.feature_types or ()
        wanted = [at for at, kind in enumerate(kinds) if kind == "c"]
        if not wanted or len(kinds) != table.shape[1]:
            return {}
        if hasattr(booster, "get_categories") and not booster.get_categories().empty():
            stored = booster.get_categories(export_to_arrow=True).to_arrow()
            return {at: Known(stored[at][1].to_pandas(), typed=True) for at in wanted}
        # Without recorded categories, only the frame's own types say which code a value has.
        lost = [at for at in wanted if at not in typed and (booster.feature_names or at in text)]
    else:
        booster = getattr(model, "booster_", model)
        stored = booster.pandas_categorical or []
        keys = ("categorical_column", "categorical_feature")
        declared = [at for key in keys for at in booster.params.get(key) or ()]
        numbered = [at for at in declared if isinstance(at, int) and at < table.shape[1]]
        # LightGBM records the categories in order, but not the columns of ordered categories.
        for found in (typed, text, sorted({*text, *numbered})):
            if len(found) == len(stored) and set(text) <= set(found):
                return {at: Known(x, typed=True) for at, x in zip(found, stored, strict=True)}
        if booster.pandas_categorical is None and text == typed:
            return {}
        lost = [at for at in text if at not in typed and not stored]
        lost = lost or [at for at in range(table.shape[1]) if at not in text] or text
    if lost:
        raise InputError(
            "The booster was trained with categories, and does not record what they are for the "
            f"columns {listing(str(table.columns[at]) for at in lost)}. Pass a frame with the "
            "categorical types that it was trained on."
        )
    return {}
