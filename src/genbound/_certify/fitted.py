"""A user's estimator: fitting a fresh copy, and what it keeps of the data before and after."""

import functools
import inspect
import io
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
from torch import Tensor, nn

from genbound._base.errors import InputError, reraise
from genbound._data.rows import Rows
from genbound._models.model import is_text, sentences

_DEEPEST = 12
"""How far to look inside any one estimator's settings. Estimators may nest to any depth."""
_MOST_SETTINGS = 16


def is_estimator(model: Any) -> bool:
    """Whether `model` has scikit-learn's interface."""
    return hasattr(model, "get_params") and hasattr(model, "fit")


def unfitted(estimator: Any) -> Any:
    """A copy with the same settings that has learned nothing, or a refusal if none can be made."""
    from sklearn.base import clone, is_regressor

    name = type(estimator).__name__
    with reraise(f"Cannot copy the {name}"):
        copy, regressor = clone(estimator), is_regressor(estimator)
    if regressor or not hasattr(copy, "predict"):
        raise InputError(f"The {name} is not a classifier, so it has no error rate to bound.")
    if part := fitted_part(copy, name):
        raise InputError(
            f"A copy of the {name} would keep a part that is already fitted: {part}. If that part "
            "has seen the rows, no bound holds. Let it be fitted with the rest, or bound the model "
            "as it is with holdout."
        )
    return copy


def takes_raw_tables(estimator: Any) -> bool:
    """Whether it has a step of its own, other than a scaler, or reads categories by itself."""
    settings = estimator.get_params(deep=True)
    steps = [type(x).__name__ for x in settings.values() if hasattr(x, "fit_transform")]
    named = [x for key, x in settings.items() if key.endswith("categorical_features")]
    return any(not step.endswith("Scaler") for step in steps) or any(
        x is not None and not isinstance(x, str) for x in named
    )


def fitted(estimator: Any, x: Rows, labels: Any, seed: int) -> Any:
    """A copy that has learned from these rows. Where it leaves chance open, `seed` decides."""
    from sklearn.base import clone

    copy, name = clone(estimator), type(estimator).__name__
    settings = copy.get_params(deep=True).items()
    seeds = {key: seed % 2**31 for key, x in settings if key.endswith("random_state") and x is None}
    first = copy.steps[0][1] if hasattr(copy, "steps") else copy
    if is_text(x) and hasattr(first, "build_analyzer"):  # A vectoriser takes a list of sentences.
        x = sentences(x)
    with reraise(f"Cannot fit the {name} on the {len(labels):,} rows that learn"):
        copy.set_params(**seeds)
        copy.fit(x, labels)
    return copy


def fitted_part(value: Any, name: str) -> str | None:
    """The path of the first thing in `value` that has been fitted, or holds weights or data."""
    return next((path for path, _ in _fitted_parts(value, name, set(), 0, False)), None)


def fitted_outside(function: Any) -> list[Any]:
    """The fitted estimators that a function reads from its closure or its module."""
    parts = (part for _, part in _fitted_parts(function, "", set(), 0, False))
    return [part for part in parts if is_estimator(part)]


def _fitted_parts(
    value: Any, path: str, seen: set[int], depth: int, read: bool
) -> Iterator[tuple[str, Any]]:
    """`read` says that a function reads the value. There, a table of numbers is no setting."""
    if id(value) in seen or depth > _DEEPEST or inspect.isclass(value) or inspect.ismodule(value):
        return
    seen.add(id(value))
    if _is_fitted(value, path) or (read and _is_lookup(value)):
        yield path, value
        return
    read = read or inspect.isroutine(value) or isinstance(value, functools.partial)
    for key, part in list(_parts(value)):
        below = 0 if hasattr(part, "get_params") and hasattr(part, "fit") else depth + 1
        yield from _fitted_parts(part, f"{path}.{key}", seen, below, read or key == "kw_args")


def _is_lookup(value: Any) -> bool:
    """Whether it has more numbers than a person would write, as the mean label of each id does."""
    if hasattr(value, "iloc") or isinstance(value, np.ndarray):
        return bool(value.size > _MOST_SETTINGS)
    if not isinstance(value, dict | list | tuple):
        return False
    entries = value.values() if isinstance(value, dict) else value
    return sum(isinstance(x, float | np.floating) for x in entries) > _MOST_SETTINGS


def _is_fitted(value: Any, path: str) -> bool:
    if isinstance(value, nn.Module):
        return any(True for _ in value.parameters())
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim > 1 or path.endswith(("init", "coef"))
    if "Booster" in type(value).__name__ or type(value).__name__ == "FrozenEstimator":
        return True
    if not hasattr(value, "fit"):
        return False
    own = getattr(value, "__dict__", {})
    prefit = own.get("prefit") is True or (isinstance(cv := own.get("cv"), str) and cv == "prefit")
    return prefit or any(key.endswith("_") and not key.startswith("_") for key in own)


def _parts(value: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, functools.partial):
        yield from enumerate([value.func, *value.args, *value.keywords.values()])
    elif inspect.isfunction(value):
        closure = inspect.getclosurevars(value)
        yield from (*closure.nonlocals.items(), *enumerate(value.__defaults__ or ()))
        # A library's function reads its own constants, and none of the user's variables.
        if "site-packages" not in value.__code__.co_filename:
            yield from closure.globals.items()
    elif hasattr(value, "__self__"):
        yield value.__name__, value.__self__
    else:
        yield from getattr(value, "__dict__", {}).items()


# The fitted state of these estimators is weights, averages, and thresholds between two values.
_ROW_FREE = (
    *("sklearn.tree.", "sklearn.ensemble.", "sklearn.linear_model."),
    *("sklearn.neural_network.", "sklearn.naive_bayes.", "sklearn.discriminant_analysis."),
    *("sklearn.pipeline.", "sklearn.compose.", "sklearn.multiclass.", "sklearn.dummy."),
    *("sklearn.model_selection.", "sklearn.preprocessing._label.", "sklearn.decomposition._pca."),
    *("sklearn.preprocessing._data.StandardScaler", "sklearn.svm._classes.LinearSVC"),
    *("sklearn.preprocessing._function_transformer.", "sklearn.preprocessing._polynomial.Poly"),
)


def may_hold_rows(estimator: Any) -> bool:
    """Whether its pickle could give rows away, as the support vectors of an SVC do.

    Only parts that are known to keep none pass. Texts in a table are for the caller to check.
    """
    found = estimators_in(estimator)
    return found is None or not all(map(_is_row_free, found))


def estimators_in(model: Any) -> list[Any] | None:
    """The estimators and frames that the model's pickle would hold. `None` if it can have none."""
    found = []

    class Reader(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if hasattr(value, "iloc") or (hasattr(value, "fit") and not inspect.isclass(value)):
                found.append(value)
            return super().reducer_override(value)

    try:
        Reader(io.BytesIO()).dump(model)
    except Exception:  # Any object of the user's may refuse in its own way.
        return None
    return found


def _is_row_free(part: Any) -> bool:
    name = f"{type(part).__module__}.{type(part).__name__}"
    if name.startswith("sklearn.preprocessing._encoders."):
        known = getattr(part, "categories_", ())
        return not any(isinstance(x, int | float) and x == x for own in known for x in own.tolist())
    if name.startswith("sklearn.ensemble._hist"):  # As in XGBoost, a threshold is a row's own cell.
        return False
    if name == "sklearn.impute._base.SimpleImputer":
        return bool(part.strategy in ("mean", "constant"))
    return name.startswith(_ROW_FREE)
