"""`analyze`, which gives every bound that applies to a model, and `Tracker`, which repeats it."""

import math
import numbers
import warnings
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
from torch import nn

from genbound._analyze.evaluated import NEAR, SAME, Data, EvaluatedModel
from genbound._analyze.operator_norms import own_margins
from genbound._analyze.result import Margins, Report
from genbound._analyze.theorems import DISAGREEMENT, HEAD, Bounds, Request, Theorems
from genbound._base.errors import InputError, argument, check_count
from genbound._base.files import PathLike
from genbound._base.notes import Note, asking, assumed, doubt, recomputing, settle
from genbound._base.options import Options, entry_point
from genbound._base.text import printable
from genbound._data.examples import Preprocessing
from genbound._holdout.record import recorded
from genbound._models.answers import Answers, doubt_if_swapped, near_chance
from genbound._models.model import seeded
from genbound._models.torch.module import unwrap
from genbound._network.lipschitz import Lipschitz, lipschitz_bounds
from genbound.theory import binomial_upper, log10_spectral_complexity
from genbound.theory._guarantee import IID, Guarantee, Ledger
from genbound.theory._means import rate_bound
from genbound.theory._profile import REFERENCE, NotApplicable, Profile

_ARCHITECTURE = Note("fixed-architecture", "The architecture was chosen without the training data.")
_QUANTILES = 201
_MOST_TRIES = 10**9
_FALSE_ALARM = 1e-5
# A network that is trained on its own bound needs many rows of each class to beat guessing.
_ROWS_A_CLASS_TO_TRAIN = 500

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
    tries = check_count(argument("tries"), tries, 1, _MOST_TRIES)
    request = Request(delta, gamma, theorems, seed, tries, surrogate, _STORED.get())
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
        data = Data(options, train, holdout, unlabelled, model=model, group=group, seed=seed)
        evaluated = EvaluatedModel(data.model, data, options, init=init, device=device, tight=tight)
        evaluated.check_init()
        report = replace(report_on(evaluated, request), assumed=assumed())
    if require is None and not strict:
        return report
    met = report.verdict is not None and report.verdict.value <= (require or 1)
    passed = met and not (strict and (report.warnings or report.assumed))
    return replace(report, require=require and float(require), passed=passed)


def recompute(stored: Report, **arguments: Any) -> Report:
    """For `verify`: the report again, by the theorems, searches and surrogate that it names."""
    context = copy_context()
    context.run(_STORED.set, stored)
    return context.run(analyze, **arguments)


def report_on(evaluated: EvaluatedModel, request: Request) -> Report:
    """The report on a model that has been run on its data."""
    data, trained, held = evaluated.data, evaluated.trained_on, evaluated.held
    judged, sample = held or trained, evaluated.samples[-1]
    assert judged is not None
    if len(judged.classes) < 2:
        raise InputError(
            f"Every example of {sample.name} has one label. List all classes with "
            f"{argument('classes')}."
        )
    losses: Any = judged.wrong
    if groups := data.groups.get("holdout"):  # A group's loss is its share of wrong rows.
        losses = np.bincount(groups.codes, losses) / np.bincount(groups.codes)
    remedy = (
        f"Check that {argument('train')} and {argument('holdout')} are not swapped. If only the "
        f"training labels are noisy, leave {argument('train')} out."
    )
    if trained and held and doubt_if_swapped(trained.counts.errors, trained.n, losses, remedy):
        settle()
    bounds = Bounds(evaluated, request)
    # The test needs independent rows.
    _check_not_refuted(bounds, {"training": trained, "held-out": None if data.group else held})
    assumptions = _assumptions(evaluated, bounds) + bounds.keep_to_stored()
    verdict, deltas = bounds.verdict(losses, len(judged.classes))
    counted, baseline = bounds.disagreement, 1 - int(judged.sizes.max()) / judged.n
    useful = verdict is not None and verdict.value < baseline
    remedies = () if useful or held else _remedies(evaluated, bounds, baseline)
    warnings = [*evaluated.warnings, *bounds.add_users_theorems()]
    warnings += [*(counted.warnings if counted else ()), *near_chance(judged)]
    if verdict is not None and verdict.value > baseline:
        message = "The bound exceeds the error of always guessing the commonest class."
        warnings.append(Note("above-baseline", message))
    lipschitz, units = _lipschitz(evaluated, request.stored)
    return Report.of(
        evaluated.model.name,
        evaluated.layers,
        lipschitz,
        warnings,
        label=sample.label and printable(sample.label),
        group=data.group and printable(data.group),
        delta=request.delta,
        classes=len(judged.classes),
        verdict=verdict,
        guarantees=() if verdict is None else (verdict,),
        deltas=deltas,
        baseline_error=baseline,
        train=trained and trained.counts,
        holdout=held and held.counts,
        per_class=_per_class(held, request.kept_delta()) if held and not data.group else (),
        other_parameters=evaluated.layers_and_others[1],
        margins=evaluated.rows and _margins(evaluated.profile),
        bounds=bounds.found,
        not_applicable={name: printable(reason) for name, reason in bounds.reasons.items()},
        choices={name: choice for name, choice in bounds.choices.items() if choice},
        surrogate=counted and counted.record,
        remedies=remedies,
        assumptions=(*assumptions, *units),
    )


def _assumptions(evaluated: EvaluatedModel, bounds: Bounds) -> list[Note]:
    notes = [IID]
    if group := evaluated.data.group:
        message = (
            f"The groups by {group} are independent draws from those that the model will meet. "
            "Rows within a group may depend on each other in any way."
        )
        notes = [Note("iid-groups", message)]
    if bounds.found.keys() - {DISAGREEMENT}:
        notes.append(_ARCHITECTURE)
        if (settings := evaluated.model.candidates) > 1:
            message = (
                f"A search chose among {settings:,} settings. The bounds from the training data "
                "allow for that choice, and for no other."
            )
            notes.append(Note("searched-settings", message))
    return [*notes, *evaluated.assumptions]


def _check_not_refuted(bounds: Bounds, samples: dict[str, Answers | None]) -> None:
    """A bound far below an error that was counted shows that one of its assumptions is false."""
    for kind, counts in ((kind, said.counts) for kind, said in samples.items() if said):
        least = rate_bound(counts.errors, counts.n, _FALSE_ALARM, "lower")
        if refuted := [name for name, bound in bounds.found.items() if bound.value < least]:
            doubt(
                "refuted-bound",
                f"The model errs on {counts.errors:,} of {counts.n:,} {kind} rows, far more than "
                f"the bound {refuted[0]} allows.",
                f"Check that all samples are drawn and prepared alike, and that {argument('init')} "
                f"and {argument('surrogate')} never saw the training data.",
            )
            return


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


def _lipschitz(evaluated: EvaluatedModel, stored: Report | None) -> tuple[Lipschitz, list[Note]]:
    if evaluated.network is None:
        return Lipschitz(), []
    network, layers = evaluated.network.to(evaluated.device), evaluated.layers
    whole = evaluated.cut is None and evaluated.model.backbone is None
    steps = Preprocessing.declared(evaluated.options) if whole else None
    found = lipschitz_bounds(network, layers, steps, tight=evaluated.tight)
    # Release 0.1.0 stored the constant after preprocessing under the name `lipschitz_upper`.
    earlier = stored.lipschitz_upper if stored and stored.genbound_version == "0.1.0" else None
    if earlier is None or (found.upper is not None and found.upper <= earlier * (1 + 1e-6)):
        return found, []
    after = lipschitz_bounds(network, layers, None, tight=evaluated.tight).after_preprocessing
    message = "The record's Lipschitz constant starts after preprocessing and any frozen part."
    note = Note("lipschitz-after-preprocessing", message)
    return Lipschitz(after, math.log10(after) if after else None), [note]


def _margins(profile: Profile) -> Margins:
    complexity = math.inf
    with np.errstate(divide="ignore", invalid="ignore"):
        with suppress(NotApplicable):  # A norm overflowed, which some bounds do not mind.
            complexity = log10_spectral_complexity(profile)
        spread = np.log10(np.linalg.norm(profile.input_norms) / len(profile.margins))
    logs = [float(x) if math.isfinite(x) else None for x in (complexity, complexity + spread)]
    quantiles = np.quantile(profile.margins, np.linspace(0, 1, _QUANTILES))
    return Margins(tuple(quantiles.tolist()), *logs)


def _remedies(evaluated: EvaluatedModel, bounds: Bounds, baseline: float) -> tuple[str, ...]:
    """What could give a useful bound with this many rows, and has not been done. Easiest first."""
    trained, counted, delta = evaluated.trained_on, bounds.disagreement, bounds.request.delta
    assert trained is not None
    # A certificate is tested on a part of the rows, where it errs at least as the model does here.
    tested = max(1, trained.n // 4)
    hoped = binomial_upper(round(tested * float(trained.wrong.mean())), tested, delta / 2)
    certifiable = (counted.surrogate_bound(delta) if counted else hoped) < baseline
    plentiful = trained.n >= _ROWS_A_CLASS_TO_TRAIN * len(trained.classes)
    helpful = {
        "unlabelled": counted is None and certifiable,
        "holdout": True,
        "init": evaluated.takes_init and evaluated.init is None and HEAD not in bounds.found,
        "train": certifiable and plentiful and evaluated.network is not None,
        "certify": certifiable,
    }
    return tuple(name for name, helps in helpful.items() if helps)


# The one output of a network that has hardly been trained often looks misread. That must not stop
# the training, so such a call only goes without bounds.
_OF_SCORES = (
    "one-output",
    "score-backwards",
    "score-is-confidence",
    "threshold-scale",
    "all-positive",
)


class Tracker:
    """A callback: each call analyses the model as it now is, and returns a flat dict of floats.

    The keys are `train_error`, `norm/<layer>`, `margin/p10`, `margin/p50`, `margin/p90`,
    `log10_lipschitz`, and `bound/<name>` and `log10_uncapped/<name>` for each bound that `analyze`
    proves from the training data. A key with no finite value is left out.

    Each bound holds for all calls at once, so picking the epoch with the best one is free. Only
    `pac-bayes-sharpness` has to pay for that, since it draws fresh noise at each call: it is
    slightly higher here than in `analyze`. A call leaves the model as it was.

    Args:
        model: The module being trained.
        train: Its training data, in any form that `analyze` takes.
        init: A copy of the model before training. Until the model has moved away from it, the
            bounds that measure from it are left out. The other arguments are those of `analyze`.

    Attributes:
        history: What each call returned.
    """

    @entry_point()
    def __init__(
        self,
        model: nn.Module,
        train: Any,
        *,
        init: nn.Module | None = None,
        holdout: None = None,
        group: Any = None,
        delta: float = 0.05,
        gamma: float | None = None,
        theorems: Theorems | None = None,
        tight: bool = False,
        seed: int = 0,
        device: str | torch.device = "cpu",
        **options: Unpack[Options],
    ) -> None:
        if holdout is not None:
            raise InputError(
                "Data that is watched during training is no longer held out. Pass it to analyze "
                "once, at the end."
            )
        if init is not None and (unwrap(init) is unwrap(model) or _shapes(init) != _shapes(model)):
            raise InputError("init must be copy.deepcopy(model), taken before training.")
        self._request = Request(delta, gamma, theorems, seed)
        with seeded(seed):
            data = Data(options, train, group=group, seed=seed)
        reading: dict[str, Any] = {"init": init, "device": device, "tight": tight}
        self._evaluate = partial(EvaluatedModel, model, data, options, **reading)
        self._assume, self._calls = options.get("assume"), 0
        self._trained_layers: list[str] | None = None
        self.history: list[dict[str, float]] = []

    def __call__(self) -> dict[str, float]:
        """Analyse the model now, and add the result to `history`."""
        with asking(self._assume), seeded(self._request.seed):
            with recomputing() as evidence, asking(self._assume):
                now = self._evaluate()
            for note in evidence:
                if note.code not in _OF_SCORES:
                    doubt(note.code, note.message)
                elif self._calls and now.moved >= NEAR:
                    warnings.warn(f"{note.message} So this call's bounds are 1.", stacklevel=2)
            self._calls += 1
            if not (now.network or now.layers):
                raise InputError(f"There is nothing to track: {now.obstacle}.")
            assert now.trained_on is not None and now.trained_on.truth is not None
            values = {"train_error": now.trained_on.wrong.mean()}
            values |= {f"norm/{layer.name}": layer.norm_upper for layer in now.layers}
            if now.network:
                values |= self._bounds(now, bool(evidence))
            if now.network or now.predictor.gives_scores:
                train = now.predictor, now.samples[0], now.trained_on.truth
                margins = now.profile.margins if now.network else own_margins(*train)
                values |= {f"margin/p{q}": np.percentile(margins, q) for q in (10, 50, 90)}
        finite = {key: float(x) for key, x in values.items() if x is not None and math.isfinite(x)}
        self.history.append(finite)
        return dict(finite)

    def _bounds(self, now: EvaluatedModel, misread: bool) -> dict[str, Any]:
        # Early in training a model is rightly near its initialisation, so that is no refusal here.
        if now.moved >= NEAR:
            now.check_init()
        # The shares 1/(t(t + 1)) of the calls t = 1, 2, … add up to one.
        self._request.draws_shared_by = self._calls * (self._calls + 1)
        report = report_on(now, self._request)
        for note in report.warnings:
            if note.code == "theorem-failed":
                warnings.warn(note.message, stacklevel=3)
        # A bound holds for all weights of one trained part, and another part would need its own δ.
        # Before the first step, nothing shows which layers will be trained.
        layers, trained = [layer.name for layer in now.layers], now.moved > SAME
        if trained and not self._trained_layers:
            self._trained_layers = layers
        if trained and layers != self._trained_layers:
            message = (
                "Training now changes other layers than at first, so this Tracker's bounds are 1. "
                "Make a new Tracker when you unfreeze layers."
            )
            warnings.warn(message, stacklevel=3)
        holds = trained and layers == self._trained_layers and not misread
        values = {
            "log10_lipschitz": report.log10_lipschitz_upper,
            "lipschitz_after_preprocessing": report.lipschitz_after_preprocessing,
        }
        for name, bound in report.bounds.items():
            if now.moved >= NEAR or not (name == HEAD or REFERENCE in bound.assumptions):
                values[f"bound/{name}"] = bound.value if holds else 1
                values[f"log10_uncapped/{name}"] = bound.log10_uncapped
        return values


def _shapes(module: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(parameter.shape) for parameter in module.parameters()]
