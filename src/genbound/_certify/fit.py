"""The user's own training function: calling it, and catching one that ignores its arguments."""

import random
import runpy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

from genbound._base.errors import InputError, argument, reraise
from genbound._base.files import existing
from genbound._base.notes import doubt, recomputing, settle, vouched
from genbound._certify import names
from genbound._certify.fitted import estimators_in, fitted_outside
from genbound._certify.job import CertifyJob, LabelledTensors, Trainer
from genbound._certify.names import IGNORED_ARGUMENTS
from genbound._certify.predicting import class_places, typed_labels
from genbound._data.digests import of_model
from genbound._data.labels import Array
from genbound._data.rows import Rows, each, is_numeric, is_table, take
from genbound._models.evaluation import evaluate
from genbound._models.torch.devices import seeded
from genbound._results.result import Fingerprint

_TRIAL_ROWS, _TRIAL_ONE_IN, _COMPARED_ROWS = 128, 64, 256
_TRIALS, _CHANCE, _NO_BETTER = 3, 1e-4, 0.01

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


def open_fit(fit: Any, given: Any, job: CertifyJob) -> Trainer:
    """The function as a map from rows, their classes and a seed to a model.

    It gets rows and labels in the form of `given`, the training data as the user passed it.
    """
    function = _function(fit.function if isinstance(fit, Fit) else fit)
    like_x, like_y = _examples_and_labels(given, len(job.stored.y))
    # Any row of a class serves to spell that class as the user does.
    present, first = np.unique(job.stored.y.numpy(), return_index=True)
    spelt = typed_labels(job.recipe.classes)

    outside = [(part, of_model(part)) for part in fitted_outside(function)]

    def call(x: Rows, y: NDArray[np.int64], seed: int) -> Any:
        if like_y is not None:
            labels = take(like_y, first[np.searchsorted(present, y)])
        elif is_table(x):
            import pandas as pd

            labels = pd.Series(spelt[y], name=job.label)
        else:
            labels = _like(like_x, spelt[y])
        if hasattr(labels, "iloc"):
            labels = labels.set_axis(x.index if hasattr(x, "iloc") else range(len(y)))
        with _all_seeded(seed), reraise(f"The training function fails on {len(y):,} rows"):
            model = function(each(partial(_like, like_x), x), labels)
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
    inside = set(map(id, estimators_in(model) or ())) if outside else set()
    for part, _ in outside:
        if id(part) in inside:
            doubt(
                "fitted-outside",
                f"The model uses a {type(part).__name__} that was fitted outside the training "
                "function.",
                "If it has seen these rows, the bound would be false. Fit it inside the function.",
            )


def _function(fit: Any) -> Callable[[Any, Any], Any]:
    if isinstance(fit, str) and ":" in fit:
        file, _, name = fit.rpartition(":")
        with reraise(f"Cannot run {file}"):
            fit = runpy.run_path(str(existing(file))).get(name)
        if fit is None:
            raise InputError(f"{file} defines no function named {name!r}.")
    if not callable(fit) or isinstance(fit, torch.nn.Module):
        raise InputError(
            f"{argument('fit')} takes a function that trains a model on (x, y) and returns it, or "
            "its name, as in file.py:function."
        )
    function: Callable[[Any, Any], Any] = fit
    return function


def _examples_and_labels(given: Any, n: int) -> tuple[Tensor | None, Any]:
    """A tensor of the user's if their examples are tensors, and their labels if given apart."""
    if isinstance(given, torch.utils.data.Dataset | torch.utils.data.DataLoader):
        return torch.empty(0), None
    x, y = given if isinstance(given, tuple | list) and len(given) == 2 else (given, None)
    inputs = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple | list) else [x]
    indexed = isinstance(y, Tensor | np.ndarray | list) or hasattr(y, "iloc")
    tensor = next((part for part in inputs if isinstance(part, Tensor)), None)
    return tensor, y if y is not None and indexed and len(y) == n else None


def _like(tensor: Tensor | None, rows: Rows) -> Rows:
    """Numbers as a tensor beside the user's own, if they gave one."""
    if tensor is None or not is_numeric(rows):
        return rows
    return torch.from_numpy(rows).to(tensor.device)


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


def train(job: CertifyJob, rows: LabelledTensors, attempt: int = 0) -> None:
    """Make the job's model the one that the function returns for these rows."""
    assert job.fit is not None
    job.model = job.fit(rows.x, rows.y.numpy(), (job.recipe.seed + attempt) % 2**32)


def train_after_trial(job: CertifyJob) -> None:
    """Train on the learning rows, and refuse if a trial with wrong labels does as well.

    The trial gets a few learning rows with each class renamed to the next. Its model can know the
    true labels of the certifying rows only if the function takes them from elsewhere.
    """
    learning = job.positions(job.split[0])
    if vouched(IGNORED_ARGUMENTS):
        train(job, job.stored.take(learning))
        return
    others = job.positions(job.split[-1])
    if job.groups is not None:  # The tests below need independent rows.
        others = others[np.unique(job.groups[others.numpy()], return_index=True)[1]]
    compared, present = job.stored.take(others[:_COMPARED_ROWS]), job.stored.y.unique()
    compared = compared.take(compared.short_texts_first())
    few = job.stored.take(learning[_trial_rows(job.stored.y[learning].numpy())])
    renamed = present.roll(-1)[torch.searchsorted(present, few.y)]
    trials: list[_Said] = []
    y = compared.y.numpy()
    try:
        # A random initialisation can be right by luck, but hardly from several seeds in a row.
        while not trials or (len(trials) < _TRIALS and _beats_chance(trials[-1][0], y)):
            train(job, replace(few, y=renamed), attempt=len(trials))
            with recomputing():  # A model with renamed classes looks wrong, and should.
                trials.append(_answers(job, compared))
    except InputError as error:
        raise InputError(
            f"{error} This was a trial on a few rows with their classes renamed, which checks "
            f"that the function learns from its arguments. {argument('assume', IGNORED_ARGUMENTS)} "
            "skips it."
        ) from error
    settle()
    train(job, job.stored.take(learning))
    if sign := _sign_of_other_rows(trials, _answers(job, compared), y):
        doubt(
            IGNORED_ARGUMENTS,
            f"The training function was also given {len(few.y):,} rows with their classes "
            f"renamed, and the model from that trial {sign}.",
            "So the function seems to learn from other data than its arguments, or to start from "
            "a model that was trained before. If that includes these rows, the bound would be "
            "false. Build the model inside the function, and train it on x and y alone.",
        )
    settle()


def note_skipped_trial(job: CertifyJob) -> None:
    """Put it on the record if the user assumed what the trial would check."""
    if job.recipe.arch == names.FIT and vouched(IGNORED_ARGUMENTS):
        doubt(IGNORED_ARGUMENTS, "Nothing checked that the training function uses its arguments.")


def _trial_rows(y: NDArray[np.int64]) -> Array:
    """The first few rows, and a few of each class, as a stratified split inside `fit` needs."""
    order = np.argsort(y, kind="stable")
    rank = np.arange(len(y)) - np.searchsorted(y[order], y[order])
    return np.union1d(
        order[rank < 10], np.arange(len(y))[: max(_TRIAL_ROWS, len(y) // _TRIAL_ONE_IN)]
    )


def _answers(job: CertifyJob, rows: LabelledTensors) -> _Said:
    predictor, sample = job.predictor(rows)
    answers = evaluate(predictor, sample, lambda x: x.max(1) if x.ndim > 1 else x)
    return class_places(answers.guesses, predictor.classes, job.recipe), answers.measured


def _beats_chance(guesses: Array, y: Array) -> bool:
    """Whether more are right than if the guesses had nothing to do with the labels."""
    by_chance = float(np.mean(guesses[:, None] == y))
    return bool(stats.binom.sf((guesses == y).sum() - 1, len(y), by_chance) < _CHANCE)


def _sign_of_other_rows(trials: list[_Said], real: _Said, y: Array) -> str:
    if all(map(np.array_equal, trials[0], real)) and len(set(real[1].tolist())) > 1:
        return "gives the very same answers as the real one"
    worst = min((guesses for guesses, _ in trials), key=lambda guesses: (guesses == y).sum())
    right, real_right = worst == y, real[0] == y
    lost, won = int((real_right & ~right).sum()), int((right & ~real_right).sum())
    knows = _beats_chance(trials[-1][0], y)
    if knows and stats.binom.sf(lost - 1, lost + won, 0.5) > _NO_BETTER:
        return f"is still right on {right.sum()} of {len(y)} other rows, as often as the real one"
    return ""
