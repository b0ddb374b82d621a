"""The `disagreement` bound, and its surrogate: a predictor certified on the training data.

The surrogate must owe nothing to the model, which has seen the rows that certify it. So it learns
from the sample's own labels, and takes from an estimator only what the data cannot have chosen.
"""

import inspect
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection._search import BaseSearchCV

from genbound._analyze.result import SurrogateRecord
from genbound._analyze.subject import Subject, counts_of
from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt, settle, vouched
from genbound._base.options import Options
from genbound._base.text import listing, printable
from genbound._certify import names
from genbound._certify import surrogates as certified
from genbound._certify.certificate import Certificate, load_certificate
from genbound._certify.fit import Fit
from genbound._data.labels import Array, positions
from genbound._models.evaluation import UNKNOWN, Answers, evaluate
from genbound._models.kinds.estimator import Estimator
from genbound._models.model import possible_shapes
from genbound._models.opening import open_model
from genbound._models.predictor import open_predictor
from genbound._models.unseen import sign_of_having_seen
from genbound.theory._binomial import binomial_upper
from genbound.theory._guarantee import Ledger
from genbound.theory._holdout import disagreement_bound
from genbound.theory._means import rate_bound
from genbound.theory._profile import Bound

_NEVER_SAW = Note(
    "unseen-by-surrogate",
    "The surrogate never saw the training data, and owes nothing to a model that did.",
)
_APART = Note(
    "independent-surrogate",
    "The surrogate's settings were not tuned on the training data or by agreement with the model, "
    "and its weights owe nothing to the model.",
)
_UNLIKELY = 1e-6


@dataclass(frozen=True, kw_only=True)
class AnsweredSurrogate:
    """A certified predictor, which has answered the unlabelled rows."""

    record: SurrogateRecord
    bound: Callable[[float], float]
    """On its error, at any δ."""
    guesses: Array
    """Positions among the model's classes, or a negative number."""
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...] = ()


@dataclass(frozen=True)
class Disagreement:
    """What was counted. It gives the bound at any δ."""

    surrogate: AnsweredSurrogate
    differences: int
    rows: int
    classes: int
    warnings: tuple[Note, ...]

    def bound(self, delta: float) -> Bound:
        """The bound at δ."""
        counts = self.differences, self.rows
        # Other certificates hardly depend on δ, so sharing it would only cost the count.
        joint = self.surrogate.record.method == "holdout"
        found = disagreement_bound(
            self.surrogate.bound, *counts, delta, classes=self.classes, joint=joint
        )
        own = [x for x in self.surrogate.assumptions if x.code not in ("iid", "iid-groups")]
        return replace(found, assumptions=(*found.assumptions, *own))


def count_disagreement(
    subject: Subject, given: Any, seed: int, stored: SurrogateRecord | None = None
) -> Disagreement:
    """Run the model and a surrogate on the unlabelled rows. The model runs first: it is quicker.

    `stored` names the default surrogate that a record was made with.
    """
    unlabelled, trained = subject.data.unlabelled, subject.trained_on
    assert unlabelled is not None and trained is not None
    said = evaluate(subject.predictor, unlabelled)
    if isinstance(given, str | os.PathLike):
        given = _certificate_or_path(Path(given).expanduser())
    if given is None:
        other = _default(subject, seed, stored)
    elif isinstance(given, Fit):
        other = _answered("your training function", _learn(subject, seed, given), subject, seed)
        other = replace(other, assumptions=(*other.assumptions, _APART))
    elif isinstance(given, Certificate):
        other = _from_certificate(given, subject, seed)
    else:
        other = _never_trained_here(given, subject)
    differences = int(((said.guesses != other.guesses) | (said.guesses < 0)).sum())
    _check_alike(trained, said, other.record.error + differences / said.n, unlabelled.name)
    settle()
    notes = (*subject.predictor.warnings, *said.warnings, *other.warnings)
    return Disagreement(other, differences, said.n, len(trained.classes), notes)


def _check_alike(trained: Answers, said: Answers, error: float, name: str) -> None:
    """Refuse where the answers refute so low an error: two models also agree on garbled rows.

    How often a model names a class is within its error of how often that class is right.
    """
    named = np.bincount(said.guesses[said.guesses >= 0], minlength=len(trained.classes))
    label = int(np.argmax(named / said.n - trained.sizes / trained.n))
    at_least = rate_bound(int(named[label]), said.n, _UNLIKELY, "lower")
    if at_least - binomial_upper(int(trained.sizes[label]), trained.n, _UNLIKELY) > error:
        doubt(
            "unlike-rows",
            f"The model answers {trained.classes[label]!r} on {named[label] / said.n:.0%} of "
            f"{name}, but that is the label of {trained.sizes[label] / trained.n:.0%} of the "
            "training data.",
            "The unlabelled rows must be drawn and prepared as the training rows were.",
        )


def _certificate_or_path(path: Path) -> Certificate | Path:
    if path.name in names.ARTEFACTS and (path.parent / names.CERTIFICATE).is_file():
        raise InputError(
            f"{path} belongs to a certificate, and so has learned from its training data. Give the "
            f"folder: {argument('surrogate', str(path.parent))}."
        )
    of_transformers = (path / "config.json").is_file() and not (path / names.CERTIFICATE).exists()
    if path.name == names.CERTIFICATE or (path.is_dir() and not of_transformers):
        return load_certificate(path)
    return path


# The training rows decide whether an estimator is copied: a search on them may have ended at the
# default settings, and a copy may fail on one of them. So both surrogates have a share of δ.
_FOR_THE_COPY, _FOR_ITS_STAND_IN = Fraction(89, 100), Fraction(1, 10)
_COPY, _UNTUNED = "an unfitted copy of ", "untuned-settings"
_WITH_DEFAULTS = " with default settings"


def _default(subject: Subject, seed: int, stored: SurrogateRecord | None) -> AnsweredSurrogate:
    """A copy of an estimator that was not tuned by hand, or else genbound's own model."""
    model, options = subject.predictor.model, subject.options
    features = None if options.get("arch") else options.get("features")
    copyable = isinstance(model, Estimator) and hasattr(model.source, "get_params") and not features
    notes: tuple[Note, ...] = ()
    if copyable and (stored is None or stored.name.startswith(_COPY)):
        copy = _copied(subject, seed, stored)
        if isinstance(copy, AnsweredSurrogate):
            return _at_share(copy, _FOR_THE_COPY)
        notes = (Note("other-surrogate", f"The surrogate is not a copy of {model.name}: {copy}."),)
    recipe = _recipe_in(stored.name if stored else "") | (
        {"features": features} if features else {}
    )
    try:
        learned = _learn(subject, seed, None, **recipe)
    except InputError as error:
        raise InputError(
            f"No surrogate could be trained. {error} With {argument('surrogate')} you can give a "
            "certificate, or a model that never saw the training data."
        ) from error
    found = _answered(_architecture(learned.certificate), learned, subject, seed)
    found = replace(found, warnings=(*found.warnings, *notes))
    return _at_share(found, _FOR_ITS_STAND_IN) if copyable else found


def _copied(subject: Subject, seed: int, stored: SurrogateRecord | None) -> AnsweredSurrogate | str:
    """The certified copy of an estimator, or why there is none."""
    model = subject.predictor.model
    changed = list(_changed_settings(model.source))
    set_by_hand = [key for key, _ in changed if key.rpartition("__")[2] not in _RESET]
    evidence = f"its settings {listing(set_by_hand, 3)} may have been tuned on the training data"
    as_it_is = vouched(_UNTUNED) or not changed
    if stored is not None:
        as_it_is = not stored.name.endswith(_WITH_DEFAULTS)
    elif set_by_hand and not as_it_is:
        return f"{evidence}. If they were not, pass {argument('assume', _UNTUNED)}"
    if set_by_hand and vouched(_UNTUNED):
        doubt(_UNTUNED, f"The surrogate is a copy of {model.name}, although {evidence}.")
    try:
        copy = model.source if as_it_is else clone(model.source).set_params(**dict(changed))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            learned = _learn(subject, seed, copy)
    except ValueError:  # Its message may quote a cell, and a report is made to be sent.
        return "it has a fitted part, or a copy fails on some of the training rows"
    name = f"{_COPY}{model.name}{'' if as_it_is else _WITH_DEFAULTS}"
    found = _answered(name, learned, subject, seed)
    return replace(found, assumptions=(*found.assumptions, _APART)) if as_it_is else found


# A user often gives these for no reason of accuracy. The copy goes back to their defaults.
_RESET = {"random_state", "max_iter"}
# These say how to compute or what to feed to which step, and are copied.
_KEPT = {
    *("n_jobs", "verbose", "verbosity", "memory", "cache_size", "copy", "handle_unknown"),
    *("sparse_output", "sparse_threshold", "verbose_feature_names_out", "remainder"),
    *("steps", "transformers", "transformer_list", "estimators"),
}


def _changed_settings(estimator: Any) -> Iterator[tuple[str, Any]]:
    """Each setting that is not at its default, with that default. A search tunes itself again."""
    parts = {"": estimator} | {f"{key}__": x for key, x in estimator.get_params().items()}
    searches = tuple(path for path, part in parts.items() if isinstance(part, BaseSearchCV))
    for path, part in parts.items():
        if not hasattr(part, "get_params") or inspect.isclass(part) or path.startswith(searches):
            continue
        defaults = {
            key: parameter.default
            for kind in reversed(type(part).__mro__)
            if "__init__" in vars(kind)
            for key, parameter in inspect.signature(vars(kind)["__init__"]).parameters.items()
        }
        for key, value in part.get_params(deep=False).items():
            default = defaults.get(key)
            if (
                key not in _KEPT
                and not hasattr(value, "get_params")
                and repr(value) != repr(default)
            ):
                yield path + key, default


def _learn(subject: Subject, seed: int, learner: Any, **recipe: Any) -> certified.Surrogate:
    data = subject.data
    assert data.all_train is not None
    return certified.learn_surrogate(
        data.all_train,
        learner,
        classes=subject.predictor.classes,
        groups=data.train_groups,
        given=data.given_train,
        seed=seed,
        device=str(subject.device),
        **recipe,
    )


def _at_share(found: AnsweredSurrogate, share: Fraction) -> AnsweredSurrogate:
    return replace(found, bound=lambda x: found.bound(Ledger(x).spend("this surrogate", share)))


def _from_certificate(certificate: Certificate, subject: Subject, seed: int) -> AnsweredSurrogate:
    classes, theirs, data = subject.predictor.classes, certificate.recipe.classes, subject.data
    assert data.all_train is not None
    if not set(data.all_train.known_labels) <= set(theirs) <= set(positions(classes)):
        raise InputError(
            f"The certificate of {argument('surrogate')} is for the classes {listing(theirs)}, and "
            f"the model's are {listing(classes)}. Certify a surrogate on the model's training data."
        )
    verified = certified.open_surrogate(
        certificate,
        data.all_train,
        groups=data.train_groups,
        trust=bool(subject.options.get("trust")),
        device=str(subject.device),
    )
    found = _answered(_architecture(certificate), verified, subject, seed)
    return replace(found, assumptions=(*found.assumptions, _APART))


def _answered(
    name: str, found: certified.Surrogate, subject: Subject, seed: int
) -> AnsweredSurrogate:
    certificate, unlabelled = found.certificate, subject.data.unlabelled
    assert unlabelled is not None
    labels, codes = np.unique(found.predict(unlabelled, seed), return_inverse=True)
    said = {note.code for note in subject.warnings} | {"predictor-not-stored"}
    unsaid = [note for note in certificate.warnings if note.code not in said]
    facts = certificate.method, certificate.n, certificate.empirical_error
    return AnsweredSurrogate(
        record=SurrogateRecord(printable(name), *facts),
        bound=found.bound,
        guesses=_among(subject.predictor.classes, labels.tolist())[codes],
        assumptions=found.assumptions,
        warnings=tuple(Note(x.code, f"For the surrogate: {x.message}") for x in unsaid),
    )


_KINDS = {names.TREES: "boosted trees", names.ESTIMATOR: "an estimator", names.KERNEL: "a kernel"}


def _architecture(certificate: Certificate) -> str:
    recipe = certificate.recipe
    kind = _KINDS.get(recipe.arch, f"the network {recipe.arch}")
    return kind if recipe.features in (None, "none") else f"{kind} on {recipe.features} features"


def _recipe_in(name: str) -> dict[str, str | None]:
    """What `_architecture` named. A stored name must never lead to a file, so few are read."""
    if name == _KINDS[names.TREES]:
        return {"arch": names.TREES}
    found = re.match(r"the network ([a-z]+(?::[\d,]+)?)(?: on (gabor|scattering) features)?$", name)
    return {"arch": found[1], "features": found[2]} if found else {}


def _never_trained_here(given: Any, subject: Subject) -> AnsweredSurrogate:
    """All the training rows are held-out rows for this surrogate."""
    data, trained = subject.data, subject.trained_on
    assert data.train is not None and data.unlabelled is not None and trained is not None
    # These options describe the analysed model's own outputs and input.
    own = ["threshold", "input_shape", "output", "positive", "weights"]
    model = open_model(given, _without(subject.options, own), possible_shapes(data.train))
    if model.source is subject.predictor.model.source:
        raise InputError(
            f"{argument('surrogate')} is the model itself, which has seen the training data. Give "
            f"a certificate or a model that has not, or leave {argument('surrogate')} out."
        )
    own += ["scale", "mean", "std"] if model.preprocesses else []
    predictor = open_predictor(model, [data.train, data.unlabelled], _without(subject.options, own))
    tested, said = (evaluate(predictor, sample) for sample in (data.train, data.unlabelled))
    places = _among(trained.classes, predictor.classes)
    on_train, guesses = (
        np.where(x.guesses < 0, UNKNOWN, places[x.guesses]) for x in (tested, said)
    )
    held = data.independent_holdout
    fresh = counts_of(evaluate(predictor, held)) if held else None
    counts = counts_of(tested)
    sign = sign_of_having_seen(counts, fresh)
    if not sign and counts.errors and np.array_equal(on_train, trained.guesses):
        sign = "makes the very same errors as the model on the training rows"
    if sign:
        doubt(
            "suspicious-surrogate",
            f"The surrogate {sign}, so it seems to have seen them.",
            f"Leave {argument('surrogate')} out, and genbound trains one that has not.",
        )
    return AnsweredSurrogate(
        record=SurrogateRecord(
            printable(model.name), "holdout", counts.n, counts.errors / counts.n
        ),
        bound=partial(binomial_upper, counts.errors, counts.n),
        guesses=guesses,
        assumptions=(_NEVER_SAW, *predictor.assumptions, *tested.assumptions),
        warnings=(*tested.warnings, *said.warnings),
    )


def _without(options: Options, keys: Sequence[str]) -> Any:
    return {key: value for key, value in options.items() if key not in keys}


def _among(classes: Sequence[str], labels: Sequence[str]) -> Array:
    index = positions(classes)
    return np.array([index.get(label, UNKNOWN) for label in labels])
