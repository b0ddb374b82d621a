"""Anything with scikit-learn's `predict`."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genbound._base.errors import InputError
from genbound._data.rows import Rows, is_numeric, is_table
from genbound._models.kinds.booster import (
    BOOSTERS,
    booster_categories,
    real_names,
)
from genbound._models.kinds.function import any_form
from genbound._models.model import (
    SINGLE_EPSILON,
    Categories,
    Convert,
    Known,
    UserModel,
    copied,
    is_text,
    library,
    sentences,
)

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
        self.columns = _columns(estimator) or _columns(first)
        width = getattr(estimator, "n_features_in_", None) or getattr(first, "n_features_in_", None)
        self.input_shape = (int(width),) if width and width > 0 else None
        self.candidates = _candidates(estimator)
        # A class of the user's own that records nothing about its input is like a function.
        records_input = self.columns or self.input_shape
        self._like_function = not records_input and not type(first).__module__.startswith(
            "sklearn."
        )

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

    def table_forms(self, table: Rows) -> tuple[bool, ...]:
        return (False, True) if self._like_function else (False,)

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        return list(any_form(rows)) if self._like_function else [self.convert]

    def categories(self, table: Rows) -> Categories:
        found: Categories = {}
        place = {title: at for at, title in enumerate(table.columns)}
        for _, step in self.steps[1:]:
            names = list(getattr(step, "feature_names_in_", ()))
            for part, positions in _readers(step, list(range(len(names))), names) if names else ():
                listed = zip(positions, getattr(part, "categories_", ()), strict=False)
                found |= {
                    place[names[at]]: Known(x, direct=False)
                    for at, x in listed
                    if names[at] in place
                }
        for part, positions in _readers(self.source, list(place.values()), table.columns):
            if BOOSTERS & library(part):
                own = booster_categories(part, table.iloc[:, positions])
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


def _candidates(estimator: Any) -> int:
    if hasattr(estimator, "best_estimator_"):
        tried = len(getattr(estimator, "cv_results_", {}).get("params", [None]))
        return tried * _candidates(estimator.best_estimator_)
    steps = estimator.steps if hasattr(estimator, "named_steps") else ()
    return int(np.prod([_candidates(step) for _, step in steps]))


def _columns(estimator: Any) -> tuple[str, ...] | None:
    names = getattr(estimator, "feature_names_in_", None)
    return None if names is None else real_names(names)
