"""The claims that follow from a job, which `certify` states, and `verify` for a certificate.

`verify` rebuilds the job from the stored recipe, files and rows, and compares its claims.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from pydantic_core import to_jsonable_python
from scipy.special import bdtr, bdtrc

from genbound._base.errors import InputError, argument, out_of_memory
from genbound._base.notes import Note, asking, assumed, doubt, recomputing, vouched
from genbound._base.options import Options
from genbound._base.version import __version__
from genbound._certify import rows
from genbound._certify.fit import open_fit, unfitted
from genbound._certify.gaussian import drawn_parameters
from genbound._certify.job import Assessment, Job, is_code
from genbound._certify.methods import METHODS, job_class
from genbound._certify.modules import distance
from genbound._certify.opening import Request, own_module
from genbound._certify.predicting import StoredPredictor, check_same_graph, not_stored, unpickled
from genbound._certify.recipe import (
    ASSUMES,
    CERTIFY,
    CHOICES,
    DATA_OPTIONS,
    FORMAT_1_RULES,
    IGNORED_ARGUMENTS,
    RANDOM_SPLIT,
    RELEASED,
    RULES,
    Arch,
    File,
    IncompleteError,
    Indices,
    ResolvedSettings,
    Setting,
)
from genbound._certify.rows import LabelledRows
from genbound._data.checks import check_counters, check_rows
from genbound._data.rows import Sample
from genbound._data.sample import Membership
from genbound._models.answers import sign_of_having_seen
from genbound._models.torch.backbones import Backbone
from genbound._models.torch.module import open_device, unwrap
from genbound._network.lipschitz import Radii
from genbound._network.ops import NoRuleError
from genbound._results import numbers
from genbound._results.result import Counts, differences
from genbound._results.verification import Verification
from genbound.theory._guarantee import Guarantee, Spent

if TYPE_CHECKING:
    from genbound._certify.certificate import Certificate

_SUSPICIOUS_PRIOR = "suspicious-prior"
_CLOSE, _CHANCE, _CHECKED_ROWS = 0.05, 1e-4, 2000
_VOUCHED_FOR = {
    Arch.ESTIMATOR: {
        "unfitted-estimator": "The estimator's settings, and any list or function among them, were "
        "not tuned on these rows or fitted to them."
    },
    Arch.FIT: {
        "fit-uses-arguments": "The training function learns only from the rows that it is given, "
        "and any pretrained part of its model never saw these rows."
    },
    Arch.GAUSSIAN: {
        "supplied-prior": "The prior's means and deviations were fixed without these rows. They "
        "are not a posterior's, nor the best of several priors that were tried on these rows.",
        "fixed-parameters": "The model's parameters and buffers outside the posterior did not "
        "learn from these rows.",
    },
}

_SHARE = re.compile(r"(\S+?)\s*%")
_FOR_THE_DATA = ("train", *DATA_OPTIONS, "label", "layout", "encoding")
_FOR_THE_MODEL = ("arch", "features", "no_bias", "weights", "trust", "device")
_FOR_OWN_MODELS = {Arch.FIT: ("model", "fit"), Arch.GAUSSIAN: ("model",)}
_WORDED = ("statement", "assumptions", "checked", "deltas")

Given = dict[str, Any]
"""The arguments of `verify`, by name."""


def check_supplied(job: Job, test: LabelledRows | None) -> None:
    """Refuse a prior or an initialisation that shows signs of having seen the certifying rows."""
    if job.recipe.supplied is None and job.recipe.arch != Arch.GAUSSIAN:
        return
    what = {"prior": "prior", "init": "initialisation", None: "prior's mean"}[job.recipe.supplied]
    start, trained = job.supplied_weights()

    def counts(weights: Mapping[str, torch.Tensor], rows: LabelledRows) -> Counts:
        return Counts(len(rows.y), job.errors_at(weights, rows))

    # The rows are shuffled, and a few thousand show a leak as well as all of them would.
    some = job.rows.take(job.certifying[:_CHECKED_ROWS])
    own = counts(start, some)
    sign = sign_of_having_seen(own, None if test is None else counts(start, test))
    close = trained is not None and distance(trained, start) <= _CLOSE * distance({}, start)
    if trained is not None and close and not sign:
        # Fine-tuning moves little too, but there the start has yet to learn the task.
        guessing = _baseline_error(some.y)
        learned = bdtr(own.errors, own.n, guessing) < _CHANCE
        if learned and own.errors < (guessing * own.n + counts(trained, some).errors) / 2:
            sign = "has nearly the trained weights, and does nearly as well as they do"
    if sign:
        doubt(
            _SUSPICIOUS_PRIOR,
            f"The supplied {what} {sign}.",
            "If it was trained, tuned or chosen on any of these rows, the certificate would be "
            "false. Give weights from before training, or let genbound learn a prior on a share "
            f"of the rows, with {argument('prior_fraction')}.",
        )


def check_refuted(job: Job, bound: float, test: Counts) -> None:
    """Refuse a bound that rests on the user's assumptions, if the test data contradicts it."""
    on_trust = job.recipe.supplied or job.recipe.arch in (Arch.FIT, Arch.GAUSSIAN)
    independent = job.groups is None
    if on_trust and independent and bdtrc(test.errors - 1, test.n, bound) < _CHANCE:
        doubt(
            "refuted-by-test",
            f"The predictor errs on {numbers.rate(test.errors, test.n)} of the test data, which is "
            "above the bound by more than chance explains.",
            "Either a part of the model that should not have seen the training rows has seen "
            "them, or the test data comes from another source.",
        )


def _baseline_error(y: Indices) -> float:
    """The error of always guessing the commonest class."""
    return 1 - int(np.bincount(y).max()) / len(y)


def predictor_name(job: Job) -> str:
    """The one file that may hold the certified predictor."""
    if job.recipe.arch in Arch.USERS_MODELS:
        return File.POSTERIOR if job.stochastic else File.PICKLE
    return File.SAMPLER if job.stochastic else File.MODEL


def claims(job: Job, found: Assessment, deltas: tuple[Spent, ...]) -> dict[str, Any]:
    """The fields of the certificate that `verify` recomputes, the most basic first."""
    recipe, value, n, estimate = job.recipe, found.value, found.n, found.empirical_error
    if recipe.arch == Arch.FIT and vouched(IGNORED_ARGUMENTS):  # The trial was skipped.
        doubt(IGNORED_ARGUMENTS, "Nothing checked that the training function uses its arguments.")
    assumptions = tuple(_assumptions(job))
    predictor = {
        Arch.FIT: "the model that the training function returned",
        Arch.ESTIMATOR: "the fitted copy of the estimator",
        Arch.KERNEL: "the kernel machine",
    }.get(recipe.arch, f"the model in {predictor_name(job)}")
    claim = Guarantee(metric=recipe.metric, value=value, estimate=estimate, n=n, delta=job.delta)
    return {
        "split": job.parts(),
        "n": n,
        "terms": {name: float(term) for name, term in found.terms.items()},
        "deltas": deltas,
        "value": value,
        "empirical_error": estimate,
        "guarantees": (claim,),
        "predictor": "stochastic" if job.stochastic else "deterministic",
        "classes": len(recipe.classes),
        "vacuous": value >= 1 - 1 / len(recipe.classes),
        "baseline_error": _baseline_error(job.rows.y),
        "assumptions": assumptions,
        "checked": (
            "the hashes of the data and of each file",
            "the split, from the seed",
            *(item.format(predictor=predictor) for item in job.checked),
            "the bound, and how δ is shared",
        ),
        "statement": _statement(job, job.subject.format(predictor=predictor), found, assumptions),
    }


def _statement(job: Job, subject: str, found: Assessment, assumed: tuple[Note, ...]) -> str:
    """The certificate as one paragraph."""
    recipe = job.recipe
    wrong = "is wrong"
    if recipe.radius is not None:
        wrong = f"can be made wrong, by a change of ℓ₂ size {recipe.radius:g} or less,"
    sentences = [
        f"With probability at least {numbers.confidence(job.delta)}, the certified predictor "
        f"{wrong} on at most {numbers.upper_percent(found.value)} of new examples.",
        f"That predictor is {subject}.",
    ]
    if recipe.group is not None:
        sentences.append(f"The share is an average over new groups, as given by {recipe.group!r}.")
    if job.label is not None:
        sentences.append(f"It predicts the column {job.label!r}.")
    if recipe.supplied == "init":
        sentences.append("It is a neighbour of the trained model, which is itself not certified.")
    if backbone := recipe.backbone:
        sentences.append(f"It reads {backbone.reads} through the frozen {backbone.description}.")
    if recipe.features is not None:
        sentences.append(f"It reads fixed {recipe.features} features, which no data has touched.")
    sentences.append(f"The bound counts {found.n:,} {recipe.unit}. {ASSUMES}")
    return " ".join([*sentences, *(note.message for note in assumed)])


def _assumptions(job: Job) -> Iterator[Note]:
    """What no computation can establish."""
    recipe = job.recipe
    chosen = "chosen" if recipe.tries == 1 else f"one of {recipe.tries:,} choices listed"
    settings = "The method, architecture, seed and settings"
    iid = f"The {recipe.unit} were drawn independently, from the same source as future ones."
    yield Note("iid" if recipe.group is None else "iid-groups", iid)
    yield Note("fixed-settings", f"{settings} were {chosen} without looking at these rows.")
    yield Note("fixed-classes", "The list of classes does not depend on which rows were drawn.")
    if job.rules.order == "canonical" and len(job.parts()) > 1:
        yield RANDOM_SPLIT
    if recipe.backbone is not None:
        yield recipe.backbone.assumption
    if recipe.preprocessing is not None:
        yield Note("fixed-preprocessing", "The declared preprocessing was fixed in advance.")
    if recipe.supplied == "prior":
        yield Note("supplied-prior", "The supplied prior has never seen any of these rows.")
    if recipe.supplied == "init":
        yield Note("supplied-init", "The supplied initialisation was drawn without the data.")
    for code, message in _VOUCHED_FOR.get(recipe.arch, {}).items():
        yield Note(code, message)
    if recipe.radius is not None:
        yield from Radii.assumptions
    if recipe.buffers:
        listed = ", ".join(recipe.buffers[:6]) + (", …" if recipe.buffers[6:] else "")
        yield Note("fixed-buffers", f"The model's buffers ({listed}) were not fitted to the rows.")


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A surrogate for `analyze`, whose certificate was made or verified in this run."""

    certificate: "Certificate"
    assumptions: tuple[Note, ...]
    """The certificate's and, for a stored one, all else that `verify` takes on trust."""
    job: Job

    def bound(self, delta: float) -> float:
        """Its error is at most this, with probability 1 − `delta`. Its tries are paid for."""
        return self.job.bound(delta)[0].value

    def guesses(self, sample: Sample, seed: int | None = None) -> Indices:
        """Each row's class, by its place in the recipe's list, or −1 where there is none."""
        predictor = StoredPredictor(self.certificate, self.job.files, self.job.model)
        return predictor.guesses(sample, seed)


def verify_certificate(record: "Certificate", **given: Any) -> Verification:
    """Recompute a certificate from its folder and the training data, trusting no number in it."""
    return _verify(record, *_open(record, given))[0]


def rebuilt_predictor(record: "Certificate", given: Given) -> StoredPredictor:
    """The predictor of a certificate that verifies, even if no file holds it."""
    found, job = _verify(record, *_open(record, given))
    if job is None:
        raise InputError(f"The predictor could not be rebuilt. {found.reason}")
    return StoredPredictor(record, job.files, job.model)


def open_surrogate(
    record: "Certificate", sample: Sample, *, groups: Membership | None = None, **given: Any
) -> Surrogate:
    """A certificate of `sample` as a surrogate, once it has verified."""
    if (record.recipe.group is None) != (groups is None):
        group = argument("group")
        raise InputError(f"The surrogate's certificate and this call must have the same {group}.")
    found, job = _verify(record, sample, groups, given | {"model": record.model})
    if job is None:
        raise InputError(f"The surrogate's certificate does not verify. {found.reason}")
    for note in (*found.assumed, *found.evidence):  # What its maker vouched for, so must this user.
        doubt(note.code, note.message)
    return Surrogate(record, found.unchecked, job)


def _open(record: "Certificate", given: Given) -> tuple[Sample, Membership | None, Given]:
    """The training data, its groups, and the arguments with the certificate's own filled in."""
    recipe = record.recipe
    given = {key: x for key, x in given.items() if x is not None and x is not False}
    takes = (*_FOR_THE_DATA, *_FOR_THE_MODEL, *_FOR_OWN_MODELS.get(recipe.arch, ()))
    for key in given:
        if key not in takes and (key != "group" or recipe.group is None):
            raise InputError(f"verify takes no {argument(key)} for this certificate.")
    if "model" in given and "fit" in given:
        raise InputError(f"Give {argument('model')} or {argument('fit')}, not both.")
    own: Any = {"label": recipe.label, "layout": recipe.layout, "group": recipe.group}
    if record.genbound_version == "0.1.0":  # These are the choices that it made without asking.
        own |= {"rotate": "none", "sheet": "x"}
    own |= recipe.stored_options(*DATA_OPTIONS) | given
    return *rows.open_training_data(own.get("train"), own["group"], own, record), own


def _verify(
    record: "Certificate", sample: Sample, groups: Membership | None, given: Given
) -> tuple[Verification, Job | None]:
    """What `verify` finds and, if the certificate holds, the job that it was recomputed from."""
    recipe = record.recipe
    given = given | {"device": open_device(given.get("device", "cpu"))}
    module = own_module(given.get("arch"), recipe.input_shape) if is_code(recipe.arch) else None
    try:
        with recomputing() as evidence, asking([note.code for note in record.assumed]):
            job = _stored_job(record, sample, groups, given)
            job.untrained, job.model = module, given.get("model")
            job.fit = open_fit(given["fit"], given["train"], job) if "fit" in given else None
            found = _recompute(record, job, sample, groups)
        return replace(found, evidence=tuple(dict.fromkeys(evidence))), job
    except IncompleteError as error:
        return Verification(status="incomplete", reason=str(error)), None
    except (InputError, NoRuleError) as error:
        return Verification(status="failed", reason=str(error)), None


def _find_model(record: "Certificate", job: Job) -> list[Note]:
    """Give the job the user's own model, or the means to train it again."""
    recipe, trust = job.recipe, bool(job.options.get("trust"))
    if recipe.arch not in Arch.USERS_MODELS or job.fit is not None:
        return []
    if job.model is not None:
        if recipe.arch == Arch.GAUSSIAN:
            drawn_parameters(job.model, {})
            job.model = unwrap(job.model)
        stated, own = record.model_fingerprint, job.fingerprint()
        if stated is None or own is None or stated.of != own.of or own.of == "nothing":
            message = (
                "The model given is the one that was certified. It has no hash to compare, but "
                "makes the stated number of errors."
            )
            return [Note("unhashed", message)]
        if stated != own:
            raise InputError(f"{argument('model')} is not the model that was certified.")
        return []
    if File.PICKLE in job.files:
        job.model = unpickled(File.PICKLE, job.files[File.PICKLE], trust)
    elif recipe.arch == Arch.ESTIMATOR:
        job.untrained = unfitted(unpickled(File.UNFITTED, job.files[File.UNFITTED], trust))
    else:
        raise IncompleteError(f"The files and the data match their hashes. {not_stored(recipe)}")
    return [Note("trusted-pickle", "The certificate's pickle, which verify ran, is harmless.")]


class _Files(dict[str, bytes]):
    def __missing__(self, name: str) -> bytes:
        raise InputError(f"The certificate lacks {name}.")


def _stored_job(
    record: "Certificate", sample: Sample, groups: Membership | None, given: Given
) -> Job:
    """The certificate's job, if `certify` could have made it from these rows."""
    recipe, files, rules = record.recipe, _Files(record._files), record.rules or FORMAT_1_RULES
    choices = {name: getattr(recipe, name) for name in (*CHOICES, "group")}
    method = Request(method=record.method, delta=record.delta, **choices).method
    if recipe.arch in Arch.NO_NETWORKS and recipe.arch not in METHODS[method].takes:
        raise InputError(f"{method} cannot certify the architecture {recipe.arch}.")
    if len(recipe.classes) < 2:
        raise InputError("The certificate names fewer than two classes.")
    if rules not in RELEASED:
        odd = [f"{key} = {x!r}" for key, x in asdict(rules).items() if x != getattr(RULES, key)]
        raise InputError(f"No release of genbound up to this one has the rules {', '.join(odd)}.")
    if recipe.backbone and (recipe.arch in Arch.USERS_MODELS or File.ENCODING in files):
        raise InputError("No estimator and no table's encoding goes with a backbone.")
    stored = record.settings if record.rules else _format_1_settings(record)
    settings = ResolvedSettings({"fill_with_median": True} | stored)  # 0.1.0 had no other way.
    try:
        stage = rows.stored_stage(recipe, files, str(given["device"]), given.get("features"))
    except InputError as error:
        if recipe.backbone is None:
            raise
        raise IncompleteError(str(error)) from None  # A missing backbone shows nothing false.
    if isinstance(stage, Backbone):
        read, encoding = rows.labelled(sample, recipe, stage.identify(sample)), None
    else:
        read, encoding = rows.read_rows(sample, recipe, stage), stage
    codes = None if groups is None else groups.codes.astype(np.int64)
    if read.digest_with(codes) != record.data_sha256:
        raise InputError(
            f"The data differs from what was certified: a value, a label, a group, or the number "
            f"or order of the rows in {sample.name} is not the same."
        )
    if encoding is not None:
        own = rows.fit_columns(encoding.cells(sample), read.y, codes, recipe, rules, settings)
        if own != encoding.columns:
            raise InputError(f"{File.ENCODING} is not the encoding of the rows that learn.")
    job = job_class(method, recipe.arch)(
        recipe=recipe,
        delta=record.delta,
        rows=read,
        groups=codes,
        label=record.label,
        device=given["device"],
        files=files,
        options=cast(Options, given),
        rules=rules,
        settings=settings,
        encoding=encoding,
        stated=record.terms,
    )
    if isinstance(stage, Backbone):
        # Features are slow to compute, and `holdout` is checked on its held-out rows alone.
        needed = job.certifying if method == "holdout" else job.order
        job.rows = replace(read, x=stage.features_at(sample, set(needed.tolist())))
        if job.rows.x.shape[1:] != recipe.input_shape:
            raise InputError("The certificate's input is not the features of its backbone.")
    return job


def _format_1_settings(certificate: "Certificate") -> dict[str, Setting]:
    """The settings of a format that did not store them. These constants must never change."""
    recipe, terms, split = certificate.recipe, certificate.terms, certificate.split
    counted = [part for part in split if part.role.startswith(CERTIFY)]
    if not counted or any(part.stop <= part.start for part in counted):
        raise InputError("The certificate's split has no rows that certify.")
    aside, total = counted[0].start, counted[-1].stop
    n, kernel = total - aside, recipe.arch == Arch.KERNEL
    wavelets = recipe.features in ("gabor", "scattering")
    settings: dict[str, Setting] = {
        "rows_set_aside": aside,
        "standardise": not (wavelets or recipe.supplied) and (kernel or not recipe.preprocessing),
        "columns_that_share_a_spread": 64,
        "widths": {"mlp": (256, 256), "cnn": (32, 64, 64)}.get(recipe.arch, ()),
        "draws": int(terms.get("draws", 0)),
        "passes": int(terms.get("draws", 0)) // n,
        "monte_carlo_batch_rows": 512,
        "monte_carlo_batch_noise": 2**21,
        "stage_starts": tuple(part.start - aside for part in counted),
        "stop_ratio": 1.3,
        "kernel_width": 0.5 if wavelets else 1.0,
        "ridge": 0.3,
        "starting_rows": 0,
        "most_picks": min(n // 2, 6000, max(256, 400_000_000 // n) if kernel else n),
        "least_picks_a_step": 1 if kernel else len(recipe.classes),
        "picks_for_each_new_one": 48 if kernel else 8,
        "learner_batch_size": 64,
        "learner_least_epochs": 4,
        "learner_least_steps": 30,
        "learner_most_rate": 0.03,
        "learner_rate_gain": 0.06,
        "learner_rate_factor": 0.1 if recipe.prior_fraction or recipe.supplied == "prior" else 1.0,
    }
    for number, part in enumerate(counted, 1):
        draws = int(terms.get(f"stage_{number}_draws", 0))
        settings[f"stage_{number}_passes"] = draws // max(1, total - part.start)
    return settings


def _recompute(
    record: "Certificate", job: Job, sample: Sample, groups: Membership | None
) -> Verification:
    notes = _find_model(record, job)
    warnings = check_rows(sample, groups=groups)
    check_counters(sample)
    unchecked = [*job.unchecked, *job.replay()]
    try:
        assessment, deltas = job.bound(job.delta)
    except (RuntimeError, ValueError) as error:
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        raise InputError(f"The files do not fit the certificate's recipe: {error}") from error
    own = claims(job, assessment, deltas)
    unchecked += _compare_claims(record, own)
    if not job.recipe.prior_fraction:  # Otherwise only the trained weights were stored.
        check_supplied(job, None)
    if vouched(_SUSPICIOUS_PRIOR):
        doubt(_SUSPICIOUS_PRIOR, "The supplied weights are taken never to have seen these rows.")
    checked = list(own["checked"])
    if File.PICKS in job.files and (job.recipe.arch != Arch.FIT or job.fit is not None):
        checked.append("every pick, by running the learner again")
    _compare_files(job, assessment, checked, unchecked)
    if job.recipe.backbone is not None:
        checked.append("the backbone's hash, and its features of each row that the bound reads")
    if job.encoding is not None:
        checked.append(f"that {File.ENCODING} was fitted on rows that the bound does not use")
    headline = record._page().headline
    return Verification(
        status="verified",
        value=assessment.value,
        metric=job.recipe.metric,
        delta=record.delta,
        claim=headline if job.recipe.group or job.recipe.radius or record.require else None,
        summary=tuple(record._qualifiers()),
        passed=record.passed,
        claims=(headline,),
        checked=tuple(checked),
        unchecked=(*own["assumptions"], *unchecked, *_on_trust(record, job, sample), *notes),
        warnings=(*warnings, *job.warnings()),
        assumed=assumed(),
    )


def _compare_claims(record: "Certificate", own: dict[str, Any]) -> list[Note]:
    """Another release may have other words and assumptions, but no other number."""
    numbers = {name: value for name, value in own.items() if name not in _WORDED}
    stated = {name: getattr(record, name) for name in numbers}
    for fields, source in ((stated, vars(record)), (numbers, own)):
        fields["deltas"] = [item.delta for item in source["deltas"]]
        fields["the statement's percentages"] = _SHARE.findall(source["statement"])
    for difference in differences(to_jsonable_python(stated), to_jsonable_python(numbers)):
        raise InputError(f"The certificate gives {difference}.")
    if record.terms.keys() != own["terms"].keys():
        raise InputError(f"The certificate's terms are not {', '.join(own['terms'])}.")
    if record.genbound_version != __version__:
        return [Note("wording", "The wording is another release's. Only the numbers count.")]
    listed = {note.code for note in record.assumptions}
    for note in own["assumptions"]:
        if note.code not in listed:
            raise InputError(f"The certificate's assumptions leave this out: {note.message}")
    if record.statement != own["statement"]:
        raise InputError("The certificate's statement is not the one that its numbers give.")
    return []


def _on_trust(record: "Certificate", job: Job, sample: Sample) -> Iterator[Note]:
    if job.rules.order == "stored" and len(record.split) > 1:
        yield Note(
            "unsorted-rows",
            "The rows are stored in no order that depends on their values or labels. This "
            "certificate split them by their places.",
        )
    if unusual := ", ".join(f"{name} = {x}" for name, x in job.settings.unusual.items()):
        message = f"These settings were fixed beforehand, and are not the defaults: {unusual}."
        yield Note("unusual-settings", message)
    if record.label not in (None, sample.label):
        yield Note("label-name", f"The labels are those of a column {record.label!r}.")
    if record.test:
        yield Note("test-error", "The test error is no part of the proof, and was not recomputed.")
    if record.neighbour:
        yield Note("neighbour", "The distances to the trained model were not recomputed.")


def _compare_files(
    job: Job, assessment: Assessment, checked: list[str], unchecked: list[Note]
) -> None:
    """The folder must hold the certified predictor or none. A kernel machine is rebuilt."""
    certified = predictor_name(job)
    for name in File.PREDICTORS:
        if name != certified and name in job.files:
            raise InputError(f"The certificate lists {name}, but it is about {certified} alone.")
    for name, content in job.predictor_file(assessment).items():
        if job.recipe.arch == Arch.KERNEL and name not in job.files:
            job.files[name] = content
            continue
        if check_same_graph(name, job.files[name], content, job.rows.x):
            checked.append(f"that {name} is the certified predictor, node for node")
        else:
            message = (
                f"The weights in {name} differ from those recomputed here by rounding alone. The "
                "two give the same answers on random training rows."
            )
            unchecked.append(Note("rounded-weights", message))
