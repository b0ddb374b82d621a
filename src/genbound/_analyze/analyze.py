"""`analyze`: every bound that applies to a model and its data."""

import math
import numbers
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch

from genbound._analyze.data import open_before_data, open_data
from genbound._analyze.result import Margins, Report
from genbound._analyze.subject import Subject, counts_of, open_subject
from genbound._analyze.theorems import (
    DISAGREEMENT,
    HEAD,
    HOLDOUT,
    Proved,
    Request,
    Theorems,
    apply_theorems,
    built_in_names,
    check_theorems,
    kept_delta,
    least_bound,
    own_bounds,
    share_delta,
)
from genbound._base.errors import InputError, argument, check_count, check_delta, check_positive
from genbound._base.files import PathLike
from genbound._base.notes import Note, assumed, doubt, settle
from genbound._base.options import Options, entry_point
from genbound._base.text import printable
from genbound._base.version import __version__
from genbound._data.labels import Array
from genbound._holdout.record import recorded
from genbound._models.evaluation import Answers, near_chance
from genbound._models.torch.devices import seeded
from genbound._models.unseen import doubt_if_swapped
from genbound._network.lipschitz import Lipschitz
from genbound.theory import binomial_upper, holdout_bound, log10_spectral_complexity
from genbound.theory._guarantee import Guarantee, Ledger, Spent
from genbound.theory._holdout import IID, UNSEEN
from genbound.theory._means import mean_bound, rate_bound
from genbound.theory._profile import Bound, Profile
from genbound.theory._summary import make_bound

_ARCHITECTURE = Note("fixed-architecture", "The architecture was chosen without the training data.")
_QUANTILES = 201
_MOST_TRIES = 10**9
_FALSE_ALARM = 1e-5

_STORED: ContextVar[Report | None] = ContextVar("stored", default=None)


@entry_point()
def analyze(
    model: Any,
    train: Any = None,
    holdout: Any = None,
    *,
    unlabelled: Any = None,
    surrogate: Any = None,
    init: Any = None,
    group: Any = None,
    delta: float = 0.05,
    gamma: float | None = None,
    theorems: Theorems | None = None,
    require: float | None = None,
    strict: bool = False,
    tries: int = 1,
    out: PathLike | None = None,
    tight: bool = False,
    seed: int = 0,
    device: str | torch.device = "cpu",
    **options: Unpack[Options],
) -> Report:
    """Bound a trained classifier's error on unseen data, with probability 1 − `delta`.

    Args:
        model: An `nn.Module`, an estimator, a Keras model, a `transformers` model or pipeline, any
            function from a batch to scores or labels, or a path. It is never changed.
        train: The data that the model was trained on: a pair of arrays, tensors or frames, a
            `Dataset`, a `DataLoader` or a path.
        holdout: Labelled data that was not used to train, tune or select the model. Its bound is
            then the verdict.
        unlabelled: New rows without labels, for the `disagreement` bound.
        surrogate: The second model that yours is compared with on those rows: a `Fit`, a
            certificate from `train` or its folder, or a model that never saw `train`. By default
            genbound trains one.
        init: A copy of the model from before training. Distances are measured from it, and layers
            whose weights did not change are treated as a fixed feature extractor.
        group: The column that says which rows belong together, such as a patient's id. For data
            that is no table, give a value for each row or, with several samples, a dictionary such
            as `{"train": ids, "holdout": other_ids}`. Bounds are then on the average over groups.
        delta: The chance that a bound may fail.
        gamma: The margin at which the uncapped values are taken, in place of the median.
        theorems: Your own bounds by name, each a function from `(profile, delta)` to a
            `theory.Bound`. They are shown as unchecked, and stay out of the verdict.
        require: The report's `passed` says whether the error was proved to be at most this.
        strict: `passed` is false if there is any warning, or if `assume` was given.
        tries: How many models were compared on this data before this one was kept. With several
            surrogates, each pair of a model and a surrogate counts.
        out: A folder for the record that `verify` recomputes.
        tight: Spend longer on the norms of convolutions over small maps.
        seed: Seeds the analysis's own draws, and a model that draws random numbers from torch.
        device: `cpu` or `cuda`, for the graph and its norms. The model runs where it is.
        **options: How to read the data and open the model, as for `holdout`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.linear_model import RidgeClassifier
        >>> x, y = load_iris(return_X_y=True)
        >>> model = RidgeClassifier().fit(x[::2], y[::2])
        >>> report = analyze(model, holdout=(x[1::2], y[1::2]))
        >>> report.holdout.errors == (model.predict(x[1::2]) != y[1::2]).sum().item()
        True

    Raises:
        InputError: The model, the data or an argument is at fault, or the data speaks against an
            assumption.
    """
    if out is not None:
        return recorded(analyze, locals())
    request = checked_request(delta, gamma, theorems, seed)
    request = replace(
        request,
        tries=check_count(argument("tries"), tries, 1, _MOST_TRIES),
        surrogate=surrogate,
        stored=_STORED.get(),
    )
    if require is not None and not (isinstance(require, numbers.Real) and 0 < require <= 1):
        raise InputError(
            f"{argument('require')} must be an error rate above 0 and at most 1, as in 0.05 for "
            f"5 %, not {require!r}."
        )
    if surrogate is not None and unlabelled is None:
        raise InputError(
            f"{argument('surrogate')} is compared with the model on new rows. Give those too: "
            f"{argument('unlabelled')}."
        )
    with seeded(seed):
        model = open_before_data(model, options)
        data = open_data(options, train, holdout, unlabelled, model=model, group=group, seed=seed)
        subject = open_subject(model, data, options, init=init, device=device, tight=tight)
        subject.start.check()
        report = replace(report_on(subject, request), assumed=assumed())
    if require is None and not strict:
        return report
    met = report.verdict is not None and report.verdict.value <= (require or 1)
    passed = met and not (strict and (report.warnings or report.assumed))
    return replace(report, require=require and float(require), passed=passed)


def checked_request(
    delta: float, gamma: float | None, theorems: Theorems | None, seed: int
) -> Request:
    """The arguments that `analyze` shares with `Tracker`, once they are checked."""
    if gamma is not None:
        check_positive("gamma", gamma)
    own = check_theorems(theorems)
    return Request(delta=check_delta(delta), gamma=gamma, theorems=own, seed=seed)


def recompute(stored: Report, **arguments: Any) -> Report:
    """For `verify`: the report again, by the theorems, searches and surrogate that it names."""
    token = _STORED.set(stored)
    try:
        return analyze(**arguments)
    finally:
        _STORED.reset(token)


def report_on(subject: Subject, request: Request) -> Report:
    """The report on a model that has been run on its data."""
    data, trained, held = subject.data, subject.trained_on, subject.held
    judged, sample = held or trained, data.holdout or data.train
    assert judged is not None and sample is not None
    if len(judged.classes) < 2:
        raise InputError(
            f"Every example of {sample.name} has one label. List all classes with "
            f"{argument('classes')}."
        )
    _check_not_swapped(subject)
    proved = apply_theorems(subject, request)
    _check_not_refuted(subject, proved)
    assumptions = (*_shared_assumptions(subject, proved), *_hold_to_stored(proved, request.stored))
    verdict, deltas = _verdict(subject, judged, proved, request)
    own = own_bounds(request.theorems, subject, kept_delta(request, subject.settings))
    counted = proved.disagreement
    baseline = 1 - int(judged.sizes.max()) / judged.n
    warnings = [*subject.warnings, *own.warnings, *(counted.warnings if counted else ())]
    warnings += near_chance(judged)
    if verdict is not None and verdict.value > baseline:
        message = "The bound exceeds the error of always guessing the commonest class."
        warnings.append(Note("above-baseline", message))
    useful = verdict is not None and verdict.value < baseline
    lipschitz, units = _lipschitz(subject, request.stored)
    return Report(
        genbound_version=__version__,
        model=printable(subject.predictor.name),
        label=sample.label and printable(sample.label),
        group=data.group and printable(data.group),
        delta=request.delta,
        classes=len(judged.classes),
        verdict=verdict,
        guarantees=() if verdict is None else (verdict,),
        deltas=deltas,
        baseline_error=baseline,
        train=counts_of(trained) if trained else None,
        holdout=counts_of(held) if held else None,
        per_class=_per_class(held, kept_delta(request)) if held and not data.group else (),
        layers=subject.layers,
        other_parameters=subject.other_parameters,
        lipschitz_upper=lipschitz.upper,
        log10_lipschitz_upper=lipschitz.log10_upper,
        lipschitz_lower=lipschitz.lower,
        lipschitz_after_preprocessing=lipschitz.after_preprocessing,
        margins=_margins(subject.profile) if subject.rows else None,
        bounds=proved.bounds | own.bounds,
        not_applicable={name: printable(x) for name, x in (proved.reasons | own.reasons).items()},
        choices={name: x.choice for name, x in proved.applied.items() if x.choice},
        surrogate=counted.surrogate.record if counted else None,
        remedies=() if useful or held else _remedies(subject, proved, baseline, request.delta),
        assumptions=(*assumptions, *units),
        warnings=tuple(Note(x.code, printable(x.message)) for x in dict.fromkeys(warnings)),
    )


def _shared_assumptions(subject: Subject, proved: Proved) -> list[Note]:
    notes = [IID]
    if group := subject.data.group:
        message = (
            f"The groups by {group} are independent draws from those that the model will meet. "
            "Rows within a group may depend on each other in any way."
        )
        notes = [Note("iid-groups", message)]
    if proved.bounds.keys() - {DISAGREEMENT}:
        notes.append(_ARCHITECTURE)
        if subject.settings > 1:
            message = (
                f"A search chose among {subject.settings:,} settings. The bounds from the training "
                "data pay for that choice, and for no other."
            )
            notes.append(Note("searched-settings", message))
    return [*notes, *subject.assumptions]


def _check_not_swapped(subject: Subject) -> None:
    if subject.trained_on is None or subject.held is None:
        return
    train = counts_of(subject.trained_on)
    remedy = (
        f"Check that {argument('train')} and {argument('holdout')} are not swapped. If only "
        f"the training labels are noisy, leave {argument('train')} out."
    )
    if doubt_if_swapped(train.errors, train.n, subject.held_losses, remedy):
        settle()


def _check_not_refuted(subject: Subject, proved: Proved) -> None:
    """A bound far below an error that was counted shows that one of its assumptions is false."""
    samples = {"training": subject.trained_on}
    if not subject.data.group:  # The test needs independent rows.
        samples["held-out"] = subject.held
    for kind, answers in samples.items():
        if answers is None:
            continue
        counts = counts_of(answers)
        least = rate_bound(counts.errors, counts.n, _FALSE_ALARM, "lower")
        if names := [name for name, bound in proved.bounds.items() if bound.value < least]:
            doubt(
                "refuted-bound",
                f"The model errs on {counts.errors:,} of {counts.n:,} {kind} rows, far more than "
                f"the bound {names[0]} allows.",
                f"Check that all samples are drawn and prepared alike, and that {argument('init')} "
                f"and {argument('surrogate')} never saw the training data.",
            )
            return


def _hold_to_stored(proved: Proved, stored: Report | None) -> tuple[Note, ...]:
    """Leave out the theorems that gave an earlier release no bound, and so had no share of δ."""
    if stored is None:
        return ()
    shared = {*stored.bounds, *(item.purpose for item in stored.deltas)}
    proved.withdrawn += [
        name for name in proved.reasons if name in shared and name not in proved.withdrawn
    ]
    new = [name for name in (*proved.bounds, *proved.withdrawn) if name not in shared]
    if not new or stored.genbound_version == __version__:
        return ()
    for name in new:
        proved.bounds.pop(name, None)
        proved.reasons[name] = f"genbound {stored.genbound_version} did not apply it"
    proved.withdrawn = [name for name in proved.withdrawn if name in shared]
    message = (
        f"The release that made the record did not apply {', '.join(new)} to this model, so no "
        "share of δ was owed there."
    )
    return () if stored.holdout else (Note("stored-shares", message),)


def _verdict(
    subject: Subject, judged: Answers, proved: Proved, request: Request
) -> tuple[Guarantee | None, tuple[Spent, ...]]:
    """The held-out bound, which this adds to `proved`, or else the least of the others."""
    losses = subject.held_losses if subject.held else judged.wrong
    if subject.held:
        shares, deltas = share_delta([HOLDOUT], request.delta, request.tries, 1)
        proved.bounds[HOLDOUT] = _holdout_bound(losses, shares[HOLDOUT], len(judged.classes))
        name, value = HOLDOUT, proved.bounds[HOLDOUT].value
    else:
        proved.reasons[HOLDOUT] = f"it needs labelled test data ({argument('holdout')})"
        if not proved.bounds:
            return None, ()
        names = [x for x in built_in_names() if x in proved.bounds or x in proved.withdrawn]
        shares, deltas = share_delta(names, request.delta, request.tries, subject.settings)
        name, value = least_bound(proved, shares)
    if request.stored and _within(request.stored.deltas, deltas, request.delta):
        deltas = request.stored.deltas
    verdict = Guarantee(
        metric="error",
        bound=name,
        value=value,
        estimate=float(losses.mean()),
        n=len(losses),
        delta=request.delta,
    )
    return verdict, deltas


def _within(stated: tuple[Spent, ...], own: tuple[Spent, ...], delta: float) -> bool:
    """Whether a stored split names the same bounds, and gives none more than the rule does."""
    theirs, ours = (
        {x.purpose: x.delta for x in items if x.purpose in (*built_in_names(), HOLDOUT)}
        for items in (stated, own)
    )
    rounding = 1 + 1e-12
    return (
        theirs.keys() == ours.keys()
        and all(0 < theirs[name] <= ours[name] * rounding for name in ours)
        and math.fsum(abs(item.delta) for item in stated) <= delta * rounding
    )


def _holdout_bound(losses: Array, delta: float, classes: int) -> Bound:
    """From whether each row is wrong, or from each group's share of wrong rows."""
    if losses.dtype == bool:
        return holdout_bound(int(losses.sum()), len(losses), delta, classes=classes)
    value = mean_bound(losses, delta, "upper")
    return make_bound(
        value,
        delta,
        classes,
        log_uncapped=math.log(value),
        log_needed=math.inf,
        terms={"groups": len(losses), "empirical_loss": float(losses.mean())},
        assumptions=(UNSEEN,),
    )


def _per_class(held: Answers, delta: float) -> tuple[Guarantee, ...]:
    """Given how many examples a class has, they are i.i.d. draws from that class."""
    share = Ledger(delta).spend("each class", parts=len(held.classes))
    counts = zip(held.classes, held.sizes.tolist(), held.errors.tolist(), strict=True)
    return tuple(
        Guarantee(
            metric="error",
            subset=f"class={label}",
            label=label,
            value=rate_bound(errors, n, share, "upper"),
            estimate=errors / n if n else None,
            errors=errors,
            n=n,
            delta=share,
        )
        for label, n, errors in counts
    )


def _lipschitz(subject: Subject, stored: Report | None) -> tuple[Lipschitz, tuple[Note, ...]]:
    """Release 0.1.0 stored the constant after preprocessing under the name `lipschitz_upper`."""
    found = subject.lipschitz(as_stored=True)
    if stored is None or stored.genbound_version != "0.1.0" or stored.lipschitz_upper is None:
        return found, ()
    if found.upper is not None and found.upper <= stored.lipschitz_upper * (1 + 1e-6):
        return found, ()
    after = subject.lipschitz(as_stored=False).after_preprocessing
    message = "The record's Lipschitz constant starts after preprocessing and any frozen part."
    log10 = math.log10(after) if after else None
    return Lipschitz(after, log10), (Note("lipschitz-after-preprocessing", message),)


def _margins(profile: Profile) -> Margins:
    with np.errstate(divide="ignore", invalid="ignore"):
        complexity = log10_spectral_complexity(profile)
        spread = np.log10(np.linalg.norm(profile.input_norms) / len(profile.margins))
    logs = [float(x) if math.isfinite(x) else None for x in (complexity, complexity + spread)]
    quantiles = np.quantile(profile.margins, np.linspace(0, 1, _QUANTILES))
    return Margins(tuple(quantiles.tolist()), *logs)


# A network that is trained on its own bound needs many rows of each class to beat guessing.
_ROWS_A_CLASS_TO_TRAIN = 500
_ADVISED_WIDTH = 20
# Measuring from the initialisation saves about this many powers of ten in rows, at the most.
_GAIN_FROM_INIT = 2


def _remedies(subject: Subject, proved: Proved, baseline: float, delta: float) -> tuple[str, ...]:
    """What could give a useful bound with this many rows, and has not been done. Easiest first."""
    trained, counted = subject.trained_on, proved.disagreement
    assert trained is not None
    # A certificate is tested on a part of the rows, where it errs at least as the model does here.
    tested = max(1, trained.n // 4)
    hoped = binomial_upper(round(tested * float(trained.wrong.mean())), tested, delta / 2)
    certifiable = (counted.surrogate.bound(delta) if counted else hoped) < baseline
    needed = (bound.log10_samples_needed for bound in proved.bounds.values())
    near = any(x is not None and x < math.log10(trained.n) + _GAIN_FROM_INIT for x in needed)
    hidden = subject.layers[:-1]
    small = bool(hidden) and all(layer.outputs <= _ADVISED_WIDTH for layer in hidden)
    helpful = {
        "unlabelled": counted is None and certifiable and hoped < baseline,
        "holdout": True,
        "init": subject.takes_init
        and subject.init is None
        and HEAD not in proved.bounds
        and (near or subject.may_be_frozen),
        "train": subject.network is not None
        and certifiable
        and not small
        and trained.n >= _ROWS_A_CLASS_TO_TRAIN * len(trained.classes),
        "certify": certifiable and not subject.is_certified,
    }
    return tuple(name for name, helps in helpful.items() if helps)
