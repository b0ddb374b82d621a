"""The user's own training function or estimator: calling it, and what it keeps of the data.

A model that has seen the certifying rows makes the bound false, so a function that ignores its
arguments is refused, and so is a part that was fitted beforehand. A model that could give rows
away is not stored.
"""

import functools
import inspect
import io
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import doubt, recomputing, settle, vouched
from genbound._base.options import load_function
from genbound._certify.job import Job
from genbound._certify.modules import packed
from genbound._certify.predicting import class_places, typed_labels
from genbound._certify.recipe import IGNORED_ARGUMENTS, File, Indices
from genbound._certify.rows import NOT_RARE, LabelledRows
from genbound._data.digests import of_model
from genbound._data.labels import Array
from genbound._data.rows import Rows, each, is_numeric, is_sparse, is_table, take
from genbound._models.evaluation import evaluate
from genbound._models.model import is_text, seeded, sentences
from genbound._models.torch.module import unwrap
from genbound._results.result import Fingerprint

_TRIAL_ROWS, _TRIAL_ONE_IN, _COMPARED_ROWS = 128, 64, 256
_TRIALS, _CHANCE, _NO_BETTER = 3, 1e-4, 0.01
_DEEPEST = 12
"""How far to look inside any one estimator's settings. Estimators may nest to any depth."""
_MOST_SETTINGS = 16

_Said = tuple[Array, Any]
"""A model's class for each row, and each row's largest score or its label."""


@dataclass(frozen=True)
class Fit:
    """Your own training as the surrogate of `analyze`, which certifies the model that it returns.

    Args:
        function: `fit(x, y)` trains a new model on these rows alone, and returns it. It may be
            named as "file.py:function".
    """

    function: Callable[[Any, Any], Any] | str


def open_fit(fit: Any, given: Any, job: Job) -> Callable[[Rows, Indices, int], Any]:
    """The function as a map from rows, their classes and a seed to a model.

    It gets rows and labels in the form of `given`, the training data as the user passed it.
    """
    function = fit.function if isinstance(fit, Fit) else fit
    if isinstance(function, str) and ":" in function:
        function = load_function(function)
    if not callable(function) or isinstance(function, nn.Module):
        raise InputError(
            f"{argument('fit')} takes a function that trains a model on (x, y) and returns it, or "
            "its name, as in file.py:function."
        )
    like_x, like_y = _examples_and_labels(given, len(job.rows.y))
    # Any row of a class serves to spell that class as the user does.
    present, first = np.unique(job.rows.y, return_index=True)
    spelt = typed_labels(job.recipe.classes)
    outside = [(x, of_model(x)) for _, x in _fitted_parts(function, "", set()) if is_estimator(x)]

    def like_given(rows: Rows) -> Rows:
        if like_x is None or not is_numeric(rows):
            return rows
        return torch.from_numpy(rows).to(like_x.device)

    def call(x: Rows, y: Indices, seed: int) -> Any:
        if like_y is not None:
            labels = take(like_y, first[np.searchsorted(present, y)])
        elif is_table(x):
            import pandas as pd

            labels = pd.Series(spelt[y], name=job.label)
        else:
            labels = like_given(spelt[y])
        if hasattr(labels, "iloc"):
            labels = labels.set_axis(x.index if hasattr(x, "iloc") else range(len(y)))
        with _all_seeded(seed), reraise(f"The training function fails on {len(y):,} rows"):
            model = function(each(like_given, x), labels)
        if model is None:
            raise InputError("The training function returned nothing. It must return its model.")
        _check_parts(model, outside)
        return model

    return call


def _check_parts(model: Any, outside: list[tuple[Any, Fingerprint]]) -> None:
    """Refuse a model that uses a part which was fitted before the call, such as a selector.

    A part that any call changes is the function's own, and leaves the list `outside`.
    """
    outside[:] = [(part, before) for part, before in outside if of_model(part) == before]
    inside = set(map(id, _estimators_in(model) or ())) if outside else set()
    for part, _ in outside:
        if id(part) in inside:
            doubt(
                "fitted-outside",
                f"The model uses a {type(part).__name__} that was fitted outside the training "
                "function.",
                "If it has seen these rows, the bound would be false. Fit it inside the function.",
            )


def _examples_and_labels(given: Any, n: int) -> tuple[Tensor | None, Any]:
    """A tensor of the user's if their examples are tensors, and their labels if given apart."""
    if isinstance(given, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        return torch.empty(0), None
    x, y = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
    inputs = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple | list) else [x]
    indexed = isinstance(y, Tensor | np.ndarray | list) or hasattr(y, "iloc")
    tensor = next((part for part in inputs if isinstance(part, Tensor)), None)
    return tensor, y if y is not None and indexed and len(y) == n else None


@contextmanager
def _all_seeded(seed: int) -> Iterator[None]:
    """The same rows then give the same model, which lets `verify` train it again."""
    before = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        with seeded(seed):
            yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


def train(job: Job, positions: Indices) -> None:
    """Make the job's model the one that the function returns for these rows."""
    assert job.fit is not None
    job.model = job.fit(take(job.rows.x, positions), job.rows.y[positions], job.recipe.seed)


def train_after_trial(job: Job) -> None:
    """Train on the learning rows, and refuse if a trial with wrong labels does as well.

    The trial gets a few learning rows with each class renamed to the next. Its model can know the
    true labels of the certifying rows only if the function takes them from elsewhere.
    """
    assert job.fit is not None
    if vouched(IGNORED_ARGUMENTS):
        train(job, job.aside)
        return
    others = job.certifying
    if job.groups is not None:  # The tests below need independent rows.
        others = others[np.unique(job.groups[others], return_index=True)[1]]
    compared, present = job.rows.take(others[:_COMPARED_ROWS]), np.unique(job.rows.y)
    compared = compared.take(compared.short_texts_first())
    few = job.aside[_trial_rows(job.rows.y[job.aside])]
    renamed = np.roll(present, -1)[np.searchsorted(present, job.rows.y[few])]
    trials: list[_Said] = []
    try:
        # A random initialisation can be right by luck, but hardly from several seeds in a row.
        while not trials or (len(trials) < _TRIALS and _beats_chance(trials[-1][0], compared.y)):
            seed = (job.recipe.seed + len(trials)) % 2**32
            job.model = job.fit(take(job.rows.x, few), renamed, seed)
            with recomputing():  # A model with renamed classes looks wrong, and should.
                trials.append(_answers(job, compared))
    except InputError as error:
        raise InputError(
            f"{error} This was a trial on a few rows with their classes renamed, which checks "
            f"that the function learns from its arguments. {argument('assume', IGNORED_ARGUMENTS)} "
            "skips it."
        ) from error
    settle()
    train(job, job.aside)
    if sign := _sign_of_other_rows(trials, _answers(job, compared), compared.y):
        doubt(
            IGNORED_ARGUMENTS,
            f"The training function was also given {len(few):,} rows with their classes "
            f"renamed, and the model from that trial {sign}.",
            "So the function seems to learn from other data than its arguments, or to start from "
            "a model that was trained before. If that includes these rows, the bound would be "
            "false. Build the model inside the function, and train it on x and y alone.",
        )
    settle()


def _trial_rows(y: Indices) -> Array:
    """The first few rows, and a few of each class, as a stratified split inside `fit` needs."""
    order = np.argsort(y, kind="stable")
    rank = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    first = np.arange(len(y))[: max(_TRIAL_ROWS, len(y) // _TRIAL_ONE_IN)]
    return np.union1d(order[rank < 10], first)


def _answers(job: Job, rows: LabelledRows) -> _Said:
    predictor, sample = job.predictor(rows)
    answers = evaluate(predictor, sample, lambda x: x.max(1) if x.ndim > 1 else x)
    return class_places(answers.guesses, predictor.classes, job.recipe), answers.measured


def _beats_chance(guesses: Array, y: Array) -> bool:
    """Whether more are right than if the guesses had nothing to do with the labels."""
    by_chance = float(np.mean(guesses[:, None] == y))
    return bool(bdtrc((guesses == y).sum() - 1, len(y), by_chance) < _CHANCE)


def _sign_of_other_rows(trials: list[_Said], real: _Said, y: Array) -> str:
    if all(map(np.array_equal, trials[0], real)) and len(set(real[1].tolist())) > 1:
        return "gives the very same answers as the real one"
    worst = min((guesses for guesses, _ in trials), key=lambda guesses: (guesses == y).sum())
    right, real_right = worst == y, real[0] == y
    lost, won = int((real_right & ~right).sum()), int((right & ~real_right).sum())
    knows = _beats_chance(trials[-1][0], y)
    if knows and bdtrc(lost - 1, lost + won, 0.5) > _NO_BETTER:
        return f"is still right on {right.sum()} of {len(y)} other rows, as often as the real one"
    return ""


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
    reads_categories = any(x is not None and not isinstance(x, str) for x in named)
    return reads_categories or any(not step.endswith("Scaler") for step in steps)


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
    return next((path for path, _ in _fitted_parts(value, name, set())), None)


def _fitted_parts(
    value: Any, path: str, seen: set[int], depth: int = 0, read: bool = False
) -> Iterator[tuple[str, Any]]:
    """`read` says that a function reads the value, so that a table of numbers counts as data."""
    if id(value) in seen or depth > _DEEPEST or inspect.isclass(value) or inspect.ismodule(value):
        return
    seen.add(id(value))
    if _is_fitted(value, path) or (read and _is_lookup(value)):
        yield path, value
        return
    read = read or inspect.isroutine(value) or isinstance(value, functools.partial)
    for key, part in list(_parts(value)):
        below = 0 if is_estimator(part) else depth + 1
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


def model_files(job: Job, learned: Indices) -> dict[str, bytes]:
    """As much of the user's model as can be stored without giving away the rows it `learned`."""
    model, keep_rows = job.model, job.recipe.keep_rows
    if isinstance(model, nn.Module):
        state = {k: x for k, x in unwrap(model).state_dict().items() if isinstance(x, Tensor)}
        # A buffer with several axes may be a memory of rows, as in a nearest-neighbour rule.
        tables = any(x.ndim > 1 and x.is_floating_point() for x in model.buffers())
        return {} if tables and not keep_rows else {File.WEIGHTS: packed(state)}
    if not is_estimator(model):
        return {}
    # A pickle can give rows away, as an SVC's support vectors do, so only known parts pass.
    parts = None if keep_rows or _has_rare_text(job, learned) else _estimators_in(model)
    if keep_rows or (parts is not None and all(map(_is_row_free, parts))):
        name, stored = File.PICKLE, model
    else:
        name, stored = File.UNFITTED, job.untrained
    # cloudpickle stores whole the functions and classes that cannot be imported by name.
    with reraise(f"Cannot store the {type(model).__name__}"):
        return {} if stored is None else {name: cloudpickle.dumps(stored)}


def _has_rare_text(job: Job, positions: Indices) -> bool:
    """Whether these rows hold a text that only a few of them, or of their groups, have."""
    import pandas as pd

    rows = job.rows.x
    if not is_table(rows):
        return not is_numeric(rows) and not is_sparse(rows)
    owners = pd.Series(positions if job.groups is None else job.groups[positions])
    texts = (cells for _, cells in take(rows, positions).items() if cells.dtype.kind not in "biuf")
    return any(
        owners.groupby(cells.astype(str).to_numpy()).nunique().min() < NOT_RARE
        # A categorical column also lists the texts of rows that are not among these.
        or len(getattr(cells.dtype, "categories", ())) > cells.nunique()
        for cells in texts
    )


# The fitted state of these estimators is weights, averages, and thresholds between two values.
_ROW_FREE = (
    *("sklearn.tree.", "sklearn.ensemble.", "sklearn.linear_model."),
    *("sklearn.neural_network.", "sklearn.naive_bayes.", "sklearn.discriminant_analysis."),
    *("sklearn.pipeline.", "sklearn.compose.", "sklearn.multiclass.", "sklearn.dummy."),
    *("sklearn.model_selection.", "sklearn.preprocessing._label.", "sklearn.decomposition._pca."),
    *("sklearn.preprocessing._data.StandardScaler", "sklearn.svm._classes.LinearSVC"),
    *("sklearn.preprocessing._function_transformer.", "sklearn.preprocessing._polynomial.Poly"),
)


def _estimators_in(model: Any) -> list[Any] | None:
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
