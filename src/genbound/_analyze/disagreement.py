"""The `disagreement` bound, and its surrogate: a predictor certified on the training data."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from genbound._analyze.result import SurrogateRecord
from genbound._analyze.subject import Subject
from genbound._base.errors import InputError, argument
from genbound._base.notes import Note
from genbound._base.text import listing, printable
from genbound._certify import names
from genbound._certify import surrogates as certified
from genbound._certify.certificate import Certificate
from genbound._certify.folder import load_certificate
from genbound._data.checks import Hashes, repeated_rows
from genbound._data.classes import positions
from genbound._data.labels import Array
from genbound._data.sample import Sample
from genbound._data.shaping import Preprocessing
from genbound._models.evaluation import UNKNOWN, Answers, evaluate
from genbound._models.kinds.estimator import Estimator
from genbound._models.model import possible_shapes
from genbound._models.opening import open_model
from genbound._models.predictor import open_predictor
from genbound.theory._binomial import binomial_upper
from genbound.theory._disagreement import disagreement_bound
from genbound.theory._profile import Bound

# The surrogate of the `disagreement` bound: a predictor with a certificate from the training data.
#
# It must owe nothing to the model, which has seen the rows that certify it. So it learns from the
# sample's own labels, and of an estimator only the settings are copied.


_NEVER_SAW = Note(
    "unseen-by-surrogate",
    "The surrogate never saw the training data, and owes nothing to a model that did.",
)
_APART = Note(
    "independent-surrogate",
    "The surrogate's settings were not chosen by how well it agrees with the model, and its "
    "weights owe nothing to the model.",
)
# A copy can fail on a row that certifies it, so those rows choose between it and its stand-in.
# These are their shares of δ. They sum to less than 1, which leaves room for rounding.
_FOR_THE_COPY, _FOR_ITS_STAND_IN = 0.89, 0.1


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


def choose_surrogate(
    given: Any, subject: Subject, unlabelled: Sample, seed: int
) -> AnsweredSurrogate:
    """A certificate, a model that never saw the training data, or for `None` a new certificate."""
    if given is None:
        return _learned(subject, unlabelled, seed)
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        if path.name == names.CERTIFICATE or (path.is_dir() and not _holds_model(path)):
            given = load_certificate(path)
    if isinstance(given, Certificate):
        return _stored(given, subject, unlabelled, seed)
    return _never_trained_here(given, subject, unlabelled)


def _holds_model(folder: Path) -> bool:
    """Whether `transformers` saved it."""
    return (folder / "config.json").is_file() and not (folder / names.CERTIFICATE).exists()


def _learned(subject: Subject, unlabelled: Sample, seed: int) -> AnsweredSurrogate:
    model, options = subject.predictor.model, subject.predictor.options
    features = options.features if options.arch is None else None
    assert subject.train is not None
    learn = partial(
        certified.learn_surrogate,
        subject.train,
        classes=subject.predictor.classes,
        seed=seed,
        device=str(subject.device),
    )
    copy, notes, share = None, [], 1.0
    if isinstance(model, Estimator) and hasattr(model.source, "get_params") and not features:
        try:
            copy, share = learn(model.source), _FOR_THE_COPY
        except InputError as error:
            message = f"The surrogate is not a copy of {model.name}. {error}"
            notes, share = [Note("other-surrogate", message)], _FOR_ITS_STAND_IN
    try:
        learned = copy or learn(features=features)
    except InputError as error:
        raise InputError(
            f"No surrogate could be trained. {error} With {argument('surrogate')} you can give a "
            "certificate, or a model that never saw the training data."
        ) from error
    name = f"an unfitted copy of {model.name}" if copy else _architecture(learned.certificate)
    found = _answered(name, learned, subject, unlabelled, seed)
    return replace(
        found, bound=lambda delta: found.bound(delta * share), warnings=(*found.warnings, *notes)
    )


def _stored(
    certificate: Certificate, subject: Subject, unlabelled: Sample, seed: int
) -> AnsweredSurrogate:
    classes, theirs = subject.predictor.classes, certificate.recipe.classes
    assert subject.train is not None
    if not set(subject.train.known_labels) <= set(theirs) <= set(positions(classes)):
        raise InputError(
            f"The certificate of {argument('surrogate')} is for the classes {listing(theirs)}, and "
            f"the model's are {listing(classes)}. Certify a surrogate on the model's training data."
        )
    trust, device = subject.predictor.options.trust, str(subject.device)
    verified = certified.open_surrogate(certificate, subject.train, trust=trust, device=device)
    found = _answered(_architecture(certificate), verified, subject, unlabelled, seed)
    return replace(found, assumptions=(*found.assumptions, _APART))


def _answered(
    name: str, found: certified.Surrogate, subject: Subject, unlabelled: Sample, seed: int
) -> AnsweredSurrogate:
    certificate = found.certificate
    labels, codes = np.unique(found.predict(unlabelled, seed), return_inverse=True)
    said = {note.code for note in subject.warnings} | {"repeated-rows"}
    unsaid = [note for note in certificate.warnings if note.code not in said]
    facts = certificate.method, certificate.n, certificate.empirical_error
    return AnsweredSurrogate(
        record=SurrogateRecord(printable(name), *facts),
        bound=found.bound,
        guesses=_among(subject.predictor.classes, labels.tolist())[codes],
        assumptions=found.assumptions,
        warnings=tuple(Note(x.code, f"For the surrogate: {x.message}") for x in unsaid),
    )


def _architecture(certificate: Certificate) -> str:
    recipe = certificate.recipe
    kinds = {
        names.TREES: "boosted trees",
        names.ESTIMATOR: "an estimator",
        names.KERNEL: "a kernel",
    }
    kind = kinds.get(recipe.arch, f"the network {recipe.arch}")
    return kind if recipe.features in (None, "none") else f"{kind} on {recipe.features} features"


def _never_trained_here(given: Any, subject: Subject, unlabelled: Sample) -> AnsweredSurrogate:
    """All the training rows are held-out rows for it."""
    train, trained, options = subject.train, subject.trained_on, subject.predictor.options
    assert train is not None and trained is not None
    if isinstance(given, str | os.PathLike):
        _check_uncertified(Path(given).expanduser())
    options = replace(options, threshold=None, input_shape=None)
    model = open_model(given, options, possible_shapes(train))
    if model.preprocesses:
        options = replace(options, preprocessing=Preprocessing())
    predictor = open_predictor(model, [train, unlabelled], options)
    tested, said = (evaluate(predictor, sample) for sample in (train, unlabelled))
    places = _among(trained.classes, predictor.classes)
    on_train, guesses = (
        np.where(x.guesses < 0, UNKNOWN, places[x.guesses]) for x in (tested, said)
    )
    if model.source is subject.predictor.model.source:
        raise InputError(
            f"{argument('surrogate')} is the model itself, which has seen the training data. Give "
            f"a certificate or a model that has not, or leave {argument('surrogate')} out."
        )
    warnings = (*tested.warnings, *said.warnings)
    if np.array_equal(on_train, trained.guesses):
        message = (
            f"The surrogate answers as the model does on every row of {train.name}. If it has "
            "seen these rows, or has learned from the model, the disagreement bound is false."
        )
        warnings += (Note("suspicious-surrogate", message),)
    errors = int(tested.wrong.sum())
    return AnsweredSurrogate(
        record=SurrogateRecord(printable(model.name), "holdout", train.n, errors / train.n),
        bound=partial(binomial_upper, errors, train.n),
        guesses=guesses,
        assumptions=(_NEVER_SAW, *predictor.assumptions, *tested.assumptions),
        warnings=warnings,
    )


def _check_uncertified(path: Path) -> None:
    if path.name in names.ARTEFACTS and (path.parent / names.CERTIFICATE).is_file():
        raise InputError(
            f"{path} belongs to a certificate, and so has learned from its training data. Give the "
            f"folder: {argument('surrogate', str(path.parent))}."
        )


def _among(classes: Sequence[str], labels: Sequence[str]) -> Array:
    index = positions(classes)
    return np.array([index.get(label, UNKNOWN) for label in labels])


_MANY, _UNLIKELY = 0.05, 1e-6
_FEWEST_COMPARED = 32


@dataclass(frozen=True)
class Disagreement:
    """What was counted. It gives the bound at any δ."""

    surrogate: "AnsweredSurrogate"
    differences: int
    rows: int
    classes: int
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]

    def bound(self, delta: float) -> Bound:
        """The bound at δ."""
        counts = self.differences, self.rows
        # Other certificates hardly depend on δ, so sharing it would only cost the count.
        joint = self.surrogate.record.method == "holdout"
        found = disagreement_bound(
            self.surrogate.bound, *counts, delta, classes=self.classes, joint=joint
        )
        return replace(found, assumptions=(*found.assumptions, *self.assumptions))


def check_request(train: Any, unlabelled: Any, surrogate: Any) -> None:
    """Refuse arguments that would be left unused."""
    if surrogate is not None and unlabelled is None:
        raise InputError(
            f"{argument('surrogate')} is compared with the model on new rows. Give those too: "
            f"{argument('unlabelled')}."
        )
    if unlabelled is not None and train is None:
        raise InputError(
            f"{argument('unlabelled')} needs the labelled training data as well, to certify a "
            f"surrogate on: {argument('train')}."
        )


def count_disagreement(
    subject: Subject, unlabelled: Sample, surrogate: Any, seed: int
) -> Disagreement:
    """Run the model and a surrogate on the unlabelled rows. The model runs first: it is quicker."""

    predictor, trained = subject.predictor, subject.trained_on
    assert trained is not None
    said = evaluate(predictor, unlabelled)
    shared = _check_new(trained.hashes, said.hashes, unlabelled.name)
    other = choose_surrogate(surrogate, subject, unlabelled, seed)
    differences = int(((said.guesses != other.guesses) | (said.guesses < 0)).sum())
    if not differences and any(note.code == "suspicious-surrogate" for note in other.warnings):
        raise InputError(
            f"{argument('surrogate')} answers as the model does on every row, old and new, so it "
            "may be a copy that has seen the training data. Give a certificate, or leave "
            f"{argument('surrogate')} out."
        )
    unlike = _check_alike(trained, said, other.record.error + differences / said.n, unlabelled.name)
    repeats = repeated_rows(said.hashes, unlabelled.name)
    warnings = (*predictor.warnings, *said.warnings, *shared, *repeats, *unlike, *other.warnings)
    return Disagreement(
        surrogate=other,
        differences=differences,
        rows=said.n,
        classes=len(trained.classes),
        assumptions=tuple(note for note in other.assumptions if note.code != "iid"),
        warnings=tuple(note for note in dict.fromkeys(warnings) if note not in subject.warnings),
    )


def _check_alike(trained: Answers, said: Answers, error: float, name: str) -> tuple[Note, ...]:
    """Warn where the answers refute so low an error: two models also agree on garbled rows.

    How often a model names a class is within its error of how often that class is right.
    """
    named = np.bincount(said.guesses[said.guesses >= 0], minlength=len(trained.classes))
    label = int(np.argmax(named / said.n - trained.sizes / trained.n))
    at_least = 1 - binomial_upper(said.n - int(named[label]), said.n, _UNLIKELY)
    if at_least - binomial_upper(int(trained.sizes[label]), trained.n, _UNLIKELY) <= error:
        return ()
    message = (
        f"The model answers {trained.classes[label]!r} on {named[label] / said.n:.0%} of {name}, "
        f"and that is the label of {trained.sizes[label] / trained.n:.0%} of the training data. "
        "Unless the two are drawn and prepared alike, the disagreement bound is false."
    )
    return (Note("unlike-rows", message),)


def _check_new(train: Hashes, unlabelled: Hashes, name: str) -> tuple[Note, ...]:
    """Warn of rows that stand in the training data, and refuse more than chance explains.

    A new draw is in the sample about as often as a row of the sample is in the rest of it.
    """
    m, shared = len(unlabelled), int(np.isin(unlabelled, train).sum())
    if not shared:
        return ()
    counts = np.unique(train, return_counts=True)[1]
    by_chance = binomial_upper(int(counts[counts > 1].sum()), len(train), _UNLIKELY)
    at_least = 1 - binomial_upper(m - shared, m, _UNLIKELY)
    seen = f"{shared:,} of the {m:,} rows of {name} also stand in the training data"
    if m >= _FEWEST_COMPARED and len(counts) > 1 and np.array_equal(unlabelled, train):
        raise InputError(
            f"The rows of {name} are those of the training data, in the same order. The model has "
            f"learned from them, so {argument('unlabelled')} must be new rows."
        )
    if at_least > by_chance and shared / m > by_chance + _MANY:
        raise InputError(
            f"{seen}, far more than chance explains. The model has learned from those, so "
            f"{argument('unlabelled')} must be new rows."
        )
    message = f"{seen}. All were kept. Unless they were drawn anew, disagreement is too low."
    return (Note("shared-rows", message),)
