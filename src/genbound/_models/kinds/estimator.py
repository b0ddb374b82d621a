"""Anything with scikit-learn's `predict`, and the boosters of XGBoost and LightGBM."""

import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from genbound._base.errors import InputError
from genbound._base.text import quote
from genbound._data.rows import Rows, is_numeric, is_table
from genbound._models.kinds.function import copied, untouched
from genbound._models.model import SINGLE_EPSILON, Convert, Path, UserModel

_THRESHOLDS = {
    "binary:logistic": 0.5,
    "binary:logitraw": 0.0,
    "binary:hinge": 0.5,
    "binary": 0.5,
    "cross_entropy": 0.5,
}


def library(model: Any) -> set[str]:
    """The libraries that define a model's class and its bases."""
    return {cls.__module__.partition(".")[0] for cls in type(model).__mro__}


class Booster(UserModel):
    """A booster without scikit-learn's interface. Its objective says what its output is."""

    whole_chunks = True

    def __init__(self, booster: Any, name: str) -> None:
        super().__init__(booster, name)
        self.is_xgboost = "xgboost" in library(booster)
        if self.is_xgboost:
            learner = json.loads(booster.save_config())["learner"]
            self.objective = learner["objective"]["name"]
            self.columns = real_names(booster.feature_names or ())
            self.input_shape = (booster.num_features(),)
            self.outputs = int(learner["learner_model_param"]["num_class"])
        else:
            self.objective = booster.dump_model(num_iteration=1).get("objective", "").split(" ")[0]
            self.columns = real_names(booster.feature_name())
            self.input_shape = (booster.num_feature(),)
        self.answers_labels = self.answers_positions = self.objective == "multi:softmax"

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        return (
            [lambda x: with_own_categories(self.source, x.copy())] if is_table(rows) else [copied]
        )

    def call(self, argument: Any) -> Any:
        if not self.is_xgboost:
            return self.source.predict(argument)
        matrix = sys.modules["xgboost"].DMatrix(argument, enable_categorical=True)
        named = is_table(argument) and self.columns is not None
        return self.source.predict(matrix, validate_features=named)

    def class_count(self, argument: Any) -> int | None:
        return self.outputs if self.answers_labels else None

    def proven_threshold(self, argument: Any, output: Path) -> float | None:
        return _THRESHOLDS.get(self.objective)


def with_own_categories(model: Any, frame: Any) -> Any:
    """A table with a booster's categorical columns as categories. A CSV file keeps no such type.

    Each library then matches them by value to those that it was trained with.
    """
    libraries = library(model)
    if "xgboost" in libraries:
        _xgboost_categories(model.get_booster() if hasattr(model, "get_booster") else model, frame)
    elif "lightgbm" in libraries:
        _lightgbm_categories(getattr(model, "booster_", model), frame)
    return frame


def _xgboost_categories(booster: Any, frame: Any) -> None:
    import pandas as pd

    kinds = booster.feature_types or ()
    plain = [at for at, dtype in enumerate(frame.dtypes) if dtype != "category"]
    wanted = [at for at in plain if len(kinds) == frame.shape[1] and kinds[at] == "c"]
    if not wanted:
        return
    recorded = hasattr(booster, "get_categories") and not booster.get_categories().empty()
    stored = booster.get_categories(export_to_arrow=True).to_arrow() if recorded else None
    for at in wanted:
        column = frame.iloc[:, at]
        if stored:
            own = pd.Index(stored[at][1].to_pandas())
            new = column[column.notna() & ~column.isin(own)].unique()
            known = own.append(pd.Index(new)) if len(new) else own
            frame.isetitem(at, pd.Categorical.from_codes(known.get_indexer(column), known))
        elif column.dtype.kind not in "biuf":
            raise InputError(
                f"The XGBoost model does not record the categories of {quote(str(column.name))}. "
                "Pass a frame with the categorical types that it was trained on."
            )


def _lightgbm_categories(booster: Any, frame: Any) -> None:
    stored = booster.pandas_categorical or []
    if len(stored) == sum(dtype == "category" for dtype in frame.dtypes):
        return
    text = {at for at, dtype in enumerate(frame.dtypes) if dtype.kind not in "biuf"}
    if len(text) < len(stored):  # Some categories are numbers.
        keys = ("categorical_column", "categorical_feature")
        text.update(at for key in keys for at in booster.params.get(key) or ())
    for at in text:
        frame.isetitem(at, frame.iloc[:, at].astype("category"))


def real_names(names: Sequence[Any]) -> tuple[str, ...] | None:
    """Column names, unless they are those that LightGBM makes up for an array."""
    texts = tuple(map(str, names))
    return None if all(re.fullmatch(r"Column_\d+", text) for text in texts) else texts


_DECIDING = ("predict", "predict_proba", "decision_function", "transform")


class Estimator(UserModel):
    """Its answers are those of its own `predict`."""

    whole_chunks = True

    def __init__(self, estimator: Any, name: str) -> None:
        super().__init__(estimator, name)
        self.steps = list(_steps(estimator, ""))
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

    def own_decision(self) -> str:
        """Why the steps' weights do not show how it decides, if one has a method of the user's."""
        for part in _parts(self.source):
            own = [x for x in type(part).__mro__ if not x.__module__.startswith("sklearn.")]
            for method in _DECIDING:
                if any(method in vars(x) for x in (part, *own)):
                    return (
                        f"{type(part).__name__} has a {method} of its own, so its weights do not "
                        "show how it decides"
                    )
        return ""

    def conversions(self, rows: Rows) -> Sequence[Convert]:
        if is_table(rows):
            first = self.steps[0][1]
            return [lambda x: with_own_categories(first, x.copy()), *untouched(rows)[1:], _array]
        if not is_numeric(rows):
            return untouched(rows)
        return [self._framed, lambda x: self._framed(x.astype(np.float64)), self._single]

    def call(self, argument: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
            return self.source.predict(argument)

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

    def _framed(self, x: Rows) -> Any:
        if not self.columns:
            return copied(x)
        import pandas as pd

        return with_own_categories(self.steps[0][1], pd.DataFrame(x, columns=list(self.columns)))

    def _single(self, x: Rows) -> Any:
        return self._framed(x.astype(np.float32))


def _array(table: Any) -> Any:
    return table.to_numpy(copy=True)


def _steps(estimator: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The estimators that an input passes through, searches and nested pipelines opened."""
    if hasattr(estimator, "best_estimator_"):
        yield from _steps(estimator.best_estimator_, name)
    elif hasattr(estimator, "named_steps"):
        for step_name, step in estimator.steps:
            if step not in (None, "passthrough"):
                yield from _steps(step, step_name)
    else:
        yield name or type(estimator).__name__, estimator


def _parts(estimator: Any) -> Iterator[Any]:
    """The estimator, and each search, pipeline and step that an input passes through in it."""
    yield estimator
    if hasattr(estimator, "best_estimator_"):
        yield from _parts(estimator.best_estimator_)
    elif hasattr(estimator, "named_steps"):
        for _, step in estimator.steps:
            if step not in (None, "passthrough"):
                yield from _parts(step)


def _candidates(estimator: Any) -> int:
    if hasattr(estimator, "best_estimator_"):
        tried = len(getattr(estimator, "cv_results_", {}).get("params", [None]))
        return tried * _candidates(estimator.best_estimator_)
    steps = estimator.steps if hasattr(estimator, "named_steps") else ()
    return int(np.prod([_candidates(step) for _, step in steps]))


def _columns(estimator: Any) -> tuple[str, ...] | None:
    names = getattr(estimator, "feature_names_in_", None)
    return None if names is None else real_names(names)
