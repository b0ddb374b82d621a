"""`analyze`: every bound that applies to a model and its data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from genbound._analyze.disagreement import check_request, count_disagreement
from genbound._analyze.head import head_theorem, takes_init
from genbound._analyze.profile import Theorems, check_theorems, own_bounds, why_no_profile
from genbound._analyze.result import ClassBound, Margins, Report, SurrogateRecord
from genbound._analyze.sharpness import sharpness_of
from genbound._analyze.subject import Subject, open_subject
from genbound._base.errors import InputError, argument, check_count, check_delta, check_positive
from genbound._base.files import PathLike
from genbound._base.notes import Note
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._data.checks import repeated_rows, shared_rows
from genbound._data.sample import Sample, open_sample
from genbound._data.shaping import Preprocessing
from genbound._holdout.record import recorded
from genbound._models.evaluation import Answers, near_chance
from genbound._models.model import ModelOptions
from genbound._models.torch.devices import seeded
from genbound._results.result import Counts
from genbound.theory import binomial_upper, holdout_bound, log10_spectral_complexity
from genbound.theory._guarantee import Guarantee, Ledger, Spent
from genbound.theory._profile import Bound, NotApplicable, Profile, Verdict
from genbound.theory._sharpness import SHARPNESS
from genbound.theory._verdict import BOUNDS, AtDelta, Withdrawn, least_bound


@dataclass
class NoLabels:
    """What `head` and `disagreement` add to a report."""

    theorems: dict[str, AtDelta] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    withdrawn: list[str] = field(default_factory=list)
    """All bounds that were given up after a look at the data."""
    warnings: tuple[Note, ...] = ()
    surrogate: SurrogateRecord | None = None


def without_labels(
    subject: Subject, unlabelled: Sample | None, surrogate: Any, delta: float, seed: int
) -> NoLabels:
    """Do the work of both bounds. `delta` is that of one of the settings that a search tried."""
    found = NoLabels(withdrawn=[*BOUNDS, SHARPNESS, "head"] if subject.withdrawn else [])
    if unlabelled is None:
        found.reasons["disagreement"] = "it needs new, unlabelled rows"
    else:
        # This bound does not care how the model was chosen, so it has the shares of all settings.
        settings = subject.predictor.model.candidates
        gain = settings * (1 - 1e-15 * (settings > 1))
        counted = count_disagreement(subject, unlabelled, surrogate, seed)
        found.theorems["disagreement"] = lambda share: counted.bound(share * gain)
        found.warnings, found.surrogate = counted.warnings, counted.surrogate.record
    try:
        found.theorems["head"] = head_theorem(subject, delta, seed)
    except NotApplicable as error:
        found.reasons["head"] = str(error)
        found.withdrawn += ["head"] * isinstance(error, Withdrawn)
    return found


def remedies(subject: Subject, found: NoLabels) -> tuple[str, ...]:
    """What could help, where the training data has given no useful bound. The easiest is first."""
    if subject.holdout is not None or subject.train is None:
        return ()
    numbers = subject.predictor.first_feed.shaping is not None or subject.network is not None
    helpful = {
        "unlabelled": found.surrogate is None,
        "holdout": True,
        "init": subject.init is None and takes_init(subject) and "head" not in found.theorems,
        "train": numbers and found.surrogate is None,
        "certify": True,
    }
    return tuple(name for name, helps in helpful.items() if helps)


_IID = Note("iid", "The examples are independent draws from the data that the model will meet.")
_ARCHITECTURE = Note("fixed-architecture", "The architecture was chosen without the training data.")
_QUANTILES = 201
_MOST_TRIES = 10**9


def analyze(
    model: Any,
    train: Any = None,
    holdout: Any = None,
    *,
    unlabelled: Any = None,
    surrogate: Any = None,
    init: Any = None,
    delta: float = 0.05,
    gamma: float | None = None,
    theorems: Theorems | None = None,
    arch: str | None = None,
    features: str | None = None,
    no_bias: bool = False,
    trust: bool = False,
    input_shape: str | Sequence[int] | None = None,
    label: str | None = None,
    classes: str | Sequence[Any] | None = None,
    layout: str | None = None,
    scale: float | None = None,
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    encoding: str | None = None,
    threshold: float | None = None,
    tries: int = 1,
    out: PathLike | None = None,
    tight: bool = False,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> Report:
    """Bound a trained classifier's error on unseen data, with probability 1 − `delta`.

    Args:
        model: An `nn.Module`, an estimator, a Keras model, a `transformers` model or pipeline, any
            function from a batch to scores or labels, or a path. It is never changed.
        train: The data that the model was trained on, for the VC, PAC-Bayes, covering and
            Frobenius bounds: a pair of arrays, tensors or frames, a `Dataset`, a `DataLoader` or a
            path.
        holdout: Data that no choice has seen, for the held-out bound, which is then the verdict.
        unlabelled: New rows without labels, for the `disagreement` bound: an array, a frame or any
            data. Labels that it has are not read.
        surrogate: What the model is compared with on those rows: a certificate from `train` or its
            folder, or a model that never saw `train`. By default one is trained and certified.
        init: The model as training found it. Distances are measured from it, not from zero, and a
            first part that still equals it counts as data.
        delta: The chance that a bound may fail.
        gamma: The margin at which the uncapped values are taken, in place of the median.
        theorems: Your own bounds by name, each a function from `(profile, delta)` to a
            `theory.Bound`. They are shown as unchecked, and stay out of the verdict.
        arch: The architecture of bare weights: `linear`, `mlp`, `cnn` or `file.py:factory`.
        features: Fixed features that stand before the layers of `arch`, or else those of the
            default surrogate.
        no_bias: Whether the layers of `arch` have no biases.
        trust: Load a file that can run code.
        input_shape: The shape of one example, where neither the model nor the data settles it.
        label: A table's label column.
        classes: The labels in the order of the model's outputs.
        layout: How images are stored: `nchw` or `nhwc`.
        scale: With `mean` and `std`, the input is (x·scale − mean)/std, fixed in advance.
        mean: One number, or one for each channel or column.
        std: Likewise.
        encoding: That of a text file, if it is not UTF-8.
        threshold: Above this, a model's one output means its second class.
        tries: How many models were compared on this data before this one was kept. With several
            surrogates, each pair of a model and a surrogate counts.
        out: A folder for the record that `verify` recomputes.
        tight: Spend longer on the norms of convolutions over small maps.
        seed: Seeds the analysis's own draws, and a model that draws random numbers from torch.
        device: `cpu` or `cuda`, for the graph and its norms. The model runs where it is.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.linear_model import RidgeClassifier
        >>> x, y = load_iris(return_X_y=True)
        >>> model = RidgeClassifier().fit(x[::2], y[::2])
        >>> report = analyze(model, holdout=(x[1::2], y[1::2]))
        >>> report.holdout.errors == (model.predict(x[1::2]) != y[1::2]).sum().item()
        True

    Raises:
        InputError: The model, the data or an argument is at fault.
    """
    if out is not None:
        return recorded(analyze, locals())
    delta = check_delta(delta)
    if gamma is not None:
        check_positive("gamma", gamma)
    check_count(argument("tries"), tries, 1, _MOST_TRIES)
    check_request(train, unlabelled, surrogate)
    theorems = check_theorems(theorems)
    options = ModelOptions(
        arch=arch,
        features=features,
        no_bias=no_bias,
        trust=trust,
        input_shape=input_shape,
        classes=classes,
        threshold=threshold,
        preprocessing=Preprocessing.parse(scale, mean, std),
    )
    with seeded(seed):
        subject = open_subject(
            model,
            train,
            holdout,
            init=init,
            options=options,
            label=label,
            layout=layout,
            encoding=encoding,
            device=device,
            tight=tight,
            frozen_as_data=True,
        )
        if unlabelled is not None:
            assert subject.train is not None
            unlabelled = open_sample(
                unlabelled,
                label=subject.train.label,
                layout=layout,
                name="the unlabelled data",
                encoding=encoding,
                labelled=False,
                inputs=subject.train.columns,
            )
        return report_on(
            subject,
            delta,
            gamma,
            tries=tries,
            unlabelled=unlabelled,
            surrogate=surrogate,
            theorems=theorems,
            seed=seed,
        )


def report_on(
    subject: Subject,
    delta: float,
    gamma: float | None = None,
    tries: int = 1,
    *,
    unlabelled: Sample | None = None,
    surrogate: Any = None,
    theorems: Theorems | None = None,
    seed: int = 0,
    quick: bool = False,
) -> Report:
    """The report on a model that has been run on its data.

    `quick` leaves out the bounds that take further passes over the data.
    """
    trained, held, predictor = subject.trained_on, subject.held, subject.predictor
    judged, sample = held or trained, subject.holdout or subject.train
    assert judged is not None and sample is not None
    if len(judged.classes) < 2:
        raise InputError(
            f"Every example of {sample.name} has one label. List all classes with "
            f"{argument('classes')}."
        )
    searched = predictor.model.candidates
    training = _after_tries(delta, tries * searched)
    more = (
        NoLabels()
        if quick
        else without_labels(subject, unlabelled, surrogate, training.share, seed)
    )
    proven, not_applicable = _theorems(subject, gamma, training.share, seed, quick)
    architecture = (_ARCHITECTURE,) if proven or "head" in more.theorems else ()
    proven, not_applicable = proven | more.theorems, not_applicable | more.reasons
    bounds = _apply(proven, training.share, not_applicable)
    assumptions = (_IID, *architecture, *subject.assumptions)
    if architecture and searched > 1:
        message = f"A search chose among {searched:,} settings, which share the training bounds' δ."
        assumptions += (Note("searched-settings", message),)
    if held is None:
        not_applicable["holdout"] = f"it needs data that no choice has seen ({argument('holdout')})"
        verdict, deltas = least_bound(training.share, bounds, proven, more.withdrawn)
        deltas += training.others
    else:
        kept = _after_tries(delta, tries)
        errors = int(held.errors.sum())
        bounds["holdout"] = holdout_bound(errors, held.n, kept.share, classes=len(held.classes))
        verdict = Verdict("holdout", bounds["holdout"].value, kept.share)
        deltas = (Spent("holdout", kept.share), *kept.others)
    verdict = verdict and replace(verdict, delta=delta)
    baseline = 1 - int(judged.sizes.max()) / judged.n
    own = own_bounds(theorems or {}, subject, training.share)
    not_applicable |= own.reasons
    warnings = (
        *subject.warnings,
        *own.warnings,
        *more.warnings,
        *_row_warnings(subject),
        *_error_warnings(judged, baseline, verdict),
    )
    return Report(
        genbound_version=__version__,
        model=printable(predictor.name),
        label=sample.label and printable(sample.label),
        delta=delta,
        classes=len(judged.classes),
        verdict=verdict,
        guarantees=() if verdict is None else (_guarantee(verdict, judged),),
        deltas=() if verdict is None else deltas,
        baseline_error=baseline,
        train=_counts(trained) if trained else None,
        holdout=_counts(held) if held else None,
        per_class=() if held is None else _per_class(held, _after_tries(delta, tries).share),
        layers=subject.layers,
        other_parameters=subject.other_parameters,
        lipschitz_upper=subject.lipschitz.upper,
        log10_lipschitz_upper=subject.lipschitz.log10_upper,
        lipschitz_lower=subject.lipschitz.lower,
        margins=_margins(subject.profile) if subject.rows else None,
        bounds=bounds | own.bounds,
        not_applicable={name: printable(reason) for name, reason in not_applicable.items()},
        surrogate=more.surrogate,
        remedies=() if verdict and verdict.value < baseline else remedies(subject, more),
        assumptions=assumptions,
        warnings=tuple(Note(note.code, printable(note.message)) for note in warnings),
    )


class _Kept(NamedTuple):
    share: float
    """The δ of the model that was kept."""
    others: tuple[Spent, ...]


def _after_tries(delta: float, tries: int) -> _Kept:
    ledger = Ledger(delta)
    share = ledger.spend("the model that was kept", Fraction(1, tries))
    if tries > 1:
        ledger.spend("the other tries")
    return _Kept(share, ledger.items[1:])


def _theorems(
    subject: Subject, gamma: float | None, delta: float, seed: int, quick: bool
) -> tuple[dict[str, AtDelta], dict[str, str]]:
    """The theorems that rest on the training data, and why each of the others cannot be tried."""
    if subject.rows is None:
        return {}, dict.fromkeys(BOUNDS if quick else (*BOUNDS, SHARPNESS), why_no_profile(subject))
    theorems: dict[str, AtDelta] = {
        name: partial(x, subject.profile, gamma=gamma) for name, x in BOUNDS.items()
    }
    if not quick:
        theorems[SHARPNESS] = sharpness_of(subject, delta, seed)
    return theorems, {}


def _apply(theorems: dict[str, AtDelta], delta: float, reasons: dict[str, str]) -> dict[str, Bound]:
    """The bound of each theorem that applies. Each of the others adds to `reasons`."""
    bounds = {}
    for name, theorem in theorems.items():
        try:
            bounds[name] = theorem(delta)
        except NotApplicable as error:
            reasons[name] = str(error)
    return bounds


def _counts(answers: Answers) -> Counts:
    return Counts(answers.n, int(answers.errors.sum()))


def _guarantee(verdict: Verdict, judged: Answers) -> Guarantee:
    estimate = float(judged.wrong.mean())
    return Guarantee(
        metric="error", value=verdict.value, estimate=estimate, n=judged.n, delta=verdict.delta
    )


def _per_class(held: Answers, delta: float) -> tuple[ClassBound, ...]:
    """Given how many examples a class has, they are i.i.d. draws from that class."""
    share = Ledger(delta).spend("each class", parts=len(held.classes))
    counts = zip(held.classes, held.sizes.tolist(), held.errors.tolist(), strict=True)
    return tuple(
        ClassBound(label, n, errors, binomial_upper(errors, n, share) if n else 1.0, share)
        for label, n, errors in counts
    )


def _margins(profile: Profile) -> Margins:
    with np.errstate(divide="ignore", invalid="ignore"):
        complexity = log10_spectral_complexity(profile)
        spread = np.log10(np.linalg.norm(profile.input_norms) / len(profile.margins))
    logs = [float(x) if math.isfinite(x) else None for x in (complexity, complexity + spread)]
    quantiles = np.quantile(profile.margins, np.linspace(0, 1, _QUANTILES))
    return Margins(tuple(quantiles.tolist()), *logs)


def _row_warnings(subject: Subject) -> tuple[Note, ...]:
    trained, held = subject.trained_on, subject.held
    notes: tuple[Note, ...] = ()
    for sample, answers in ((subject.train, trained), (subject.holdout, held)):
        if sample and answers:
            notes += repeated_rows(answers.hashes, sample.name)
    if subject.holdout and trained and held:
        notes += shared_rows(trained.hashes, held.hashes, subject.holdout.name)
    return notes


def _error_warnings(judged: Answers, baseline: float, verdict: Verdict | None) -> list[Note]:
    notes = list(near_chance(judged))
    if verdict is not None and verdict.value > baseline:
        message = "The bound exceeds the error of always guessing the commonest class."
        notes.append(Note("above-baseline", message))
    return notes
