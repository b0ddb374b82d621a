"""`genbound.verify`, for a certificate."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import torch
from pydantic_core import to_jsonable_python

from genbound._base.errors import InputError, argument, check_delta, out_of_memory
from genbound._base.notes import Note, asking, assumed, doubt, recomputing, vouched
from genbound._base.options import Options
from genbound._base.version import __version__
from genbound._certify import names
from genbound._certify.encoding import RowEncoder, TableEncoding, fit_encoding, stored_stage
from genbound._certify.fit import note_skipped_trial, open_fit
from genbound._certify.fitted import unfitted
from genbound._certify.gaussian import drawn_parameters
from genbound._certify.job import LEARNED_APART, Assessment, CertifyJob, is_code
from genbound._certify.names import ForgedError, IncompleteError
from genbound._certify.opening import (
    CertifyRequest,
    check_counters,
    identified,
    open_training_data,
    read_rows,
    with_groups,
)
from genbound._certify.page import headline
from genbound._certify.predicting import StoredPredictor, compare_graphs, how_to_rebuild, unpickled
from genbound._certify.proving import (
    METHODS,
    assess,
    claims,
    method_of,
    predictor_file,
    predictor_name,
)
from genbound._certify.recipe import DATA_OPTIONS, CertificateRecipe
from genbound._certify.sources import (
    SUSPICIOUS_PRIOR,
    check_supplied,
    model_fingerprint,
    own_module,
)
from genbound._certify.split import FORMAT_1_RULES, ResolvedSettings, format_1_settings, released
from genbound._data.checks import check_rows
from genbound._data.groups import Membership
from genbound._data.sample import Sample
from genbound._models.kinds.module import unwrap
from genbound._models.torch.backbones import Backbone
from genbound._models.torch.devices import open_device
from genbound._network.ops import NoRuleError
from genbound._results.result import differences
from genbound._results.verification import Verification

if TYPE_CHECKING:
    from genbound._certify.certificate import Certificate

_SHARE = re.compile(r"(\S+?)\s*%")
_READING = (
    *DATA_OPTIONS,
    "label",
    "layout",
    "encoding",
    "arch",
    "features",
    "no_bias",
    "weights",
    "trust",
)
_WORDED = ("statement", "assumptions", "checked", "deltas")

_UNSORTED = Note(
    "unsorted-rows",
    "The rows are stored in no order that depends on their values or labels. This certificate "
    "split them by their places.",
)
_HONEST_CODE = Note(
    "trusted-pickle", "The code in the certificate's pickle is honest. verify had to run it."
)
_UNHASHED = Note(
    "unhashed",
    "The model given is the one that was certified. It has no hash to compare, but makes the "
    "stated number of errors.",
)
_WORDING = Note(
    "wording", "The certificate's wording is another release's. Only its numbers count."
)
_NEIGHBOUR = Note("neighbour", "The distances to the trained model were not recomputed.")
_TEST = Note("test-error", "The test error is no part of the certificate, and was not recomputed.")


def verify_certificate(record: "Certificate", train: Any, **inputs: Any) -> Verification:
    """Recompute a certificate from its folder and the training data, trusting no number in it.

    `inputs` are `model`, `fit`, `group`, `device` and the shared options.
    """
    return _verified(record, train, **inputs)[0]


def rebuilt_predictor(record: "Certificate", train: Any = None, **inputs: Any) -> StoredPredictor:
    """The predictor of a certificate that verifies, even if no file holds it."""
    found, job = _verified(record, train, **inputs)
    if job is None:
        raise InputError(f"The predictor could not be rebuilt. {found.reason}")
    return StoredPredictor(record, job.files, job.model)


def _verified(
    record: "Certificate",
    train: Any,
    *,
    model: Any = None,
    fit: Any = None,
    group: Any = None,
    device: str = "cpu",
    **given: Unpack[Options],
) -> tuple[Verification, CertifyJob | None]:
    recipe = record.recipe
    if train is None:
        raise InputError(f"Give the data that the certificate was made from: {argument('train')}.")
    takes = {
        "model": model is None or recipe.arch in (names.FIT, names.GAUSSIAN),
        "fit": fit is None or recipe.arch == names.FIT,
        "group": group is None or recipe.group is not None,
        **{key: key in _READING or x is None or x is False for key, x in given.items()},
    }
    if unused := [key for key, fine in takes.items() if not fine]:
        raise InputError(f"verify takes no {argument(unused[0])} for this certificate.")
    if model is not None and fit is not None:
        raise InputError(f"Give {argument('model')} or {argument('fit')}, not both.")
    options: Any = {"label": recipe.label, "layout": recipe.layout}
    if record.genbound_version == "0.1.0":  # These are the choices that it made without asking.
        options |= {"rotate": "none", "sheet": "x"}
    options |= recipe.stored_options(*DATA_OPTIONS)
    options |= {key: value for key, value in given.items() if value is not None}
    sample, groups = open_training_data(
        train, recipe.group if group is None else group, options, record
    )
    trainer = None if fit is None else partial(open_fit, fit, train)
    return verify_sample(record, sample, groups, open_device(device), options, model, trainer)


def verify_sample(
    record: "Certificate",
    sample: Sample,
    groups: Membership | None,
    device: torch.device,
    options: Options,
    model: Any = None,
    trainer: Callable[[CertifyJob], Any] | None = None,
) -> tuple[Verification, CertifyJob | None]:
    """What `verify` finds and, if the certificate holds, the job that it was recomputed from."""
    code = is_code(record.recipe.arch)
    module = own_module(options.get("arch"), record.recipe.input_shape) if code else None
    try:
        with recomputing() as evidence, asking([note.code for note in record.assumed]):
            job = _job(record, sample, groups, device, options.get("features"))
            job.module, job.options, job.model = module, options, model
            job.fit = None if trainer is None else trainer(job)
            notes = _find_model(record, job)
            warnings = check_rows(sample, groups=groups)
            check_counters(sample)
            found = _recompute(record, job, sample)
            found = replace(
                found,
                unchecked=(*found.unchecked, *notes),
                warnings=(*warnings, *found.warnings),
                assumed=assumed(),
            )
        return replace(found, evidence=tuple(dict.fromkeys(evidence))), job
    except IncompleteError as error:
        return Verification(status="incomplete", reason=str(error)), None
    except (InputError, NoRuleError) as error:
        return Verification(status="failed", reason=str(error)), None


def _find_model(record: "Certificate", job: CertifyJob) -> list[Note]:
    """Give the job the user's own model, or the means to train it again."""
    recipe, trust = job.recipe, bool(job.options.get("trust"))
    if recipe.arch not in names.USERS_MODELS or job.fit is not None:
        return []
    if job.model is not None:
        if recipe.arch == names.GAUSSIAN:
            drawn_parameters(job.model, {})
            job.model = unwrap(job.model)
        stated, own = record.model_fingerprint, model_fingerprint(job)
        if stated is None or own is None or stated.of != own.of or own.of == "nothing":
            return [_UNHASHED]
        if stated != own:
            raise ForgedError(f"{argument('model')} is not the model that was certified.")
        return []
    if names.PICKLE in job.files:
        job.model = unpickled(names.PICKLE, job.files[names.PICKLE], trust)
    elif recipe.arch == names.ESTIMATOR:
        job.estimator = unfitted(unpickled(names.UNFITTED, job.files[names.UNFITTED], trust))
    else:
        raise IncompleteError(
            "The files and the data match their hashes, but the model is not in the "
            f"certificate's folder. {how_to_rebuild(recipe)}"
        )
    return [_HONEST_CODE]


class _Files(dict[str, bytes]):
    def __missing__(self, name: str) -> bytes:
        raise ForgedError(f"The certificate lacks {name}.")


def _job(
    record: "Certificate",
    sample: Sample,
    groups: Membership | None,
    device: torch.device,
    features: str | None,
) -> CertifyJob:
    recipe, files = record.recipe, _Files(record._files)
    method = CertifyRequest(
        method=record.method,
        prior_fraction=recipe.prior_fraction,
        group=recipe.group,
        radius=recipe.radius,
        passes=recipe.passes,
        epochs=recipe.epochs,
        tries=recipe.tries,
        seed=recipe.seed,
    ).checked_method()
    if recipe.arch in names.NO_NETWORKS and recipe.arch not in METHODS[method].learners:
        raise ForgedError(f"{method} cannot certify the architecture {recipe.arch}.")
    if len(recipe.classes) < 2:
        raise ForgedError("The certificate names fewer than two classes.")
    rules = released(record.rules or FORMAT_1_RULES)
    settings = ResolvedSettings(record.settings if record.rules else format_1_settings(record))
    stage = _stage(recipe, files, device, features)
    if isinstance(stage, Backbone):
        reading = identified(sample, recipe, stage)
    else:
        reading = read_rows(sample, recipe, stage)
    if with_groups(reading.digest, groups) != record.data_sha256:
        raise ForgedError(
            f"The data differs from what was certified: a value, a label, a group, or the number "
            f"or order of the rows in {sample.name} is not the same."
        )
    codes = None if groups is None else groups.codes.astype("int64")
    if isinstance(stage, TableEncoding):
        cells, y = stage.cells(sample), reading.rows.y.numpy()
        if stage != fit_encoding(stage.names, cells, y, recipe, rules, settings, codes):
            raise ForgedError(f"{names.ENCODING} is not the encoding of the rows that learn.")
    job = CertifyJob(
        method=method,
        recipe=recipe,
        delta=check_delta(record.delta),
        files=files,
        rules=rules,
        settings=settings,
        stored=reading.rows,
        groups=codes,
        label=record.label,
        device=device,
        stated=record.terms,
    )
    if isinstance(stage, Backbone):
        # Features are slow to compute, and `holdout` is checked on its held-out rows alone.
        needed = job.positions(job.split[-1]).tolist() if method == "holdout" else range(sample.n)
        x = torch.from_numpy(stage.features_at(sample, set(needed)))
        if x.shape[1:] != recipe.input_shape:
            raise ForgedError("The certificate's input is not the features of its backbone.")
        job.stored = replace(job.stored, x=x)
    return job


def _stage(
    recipe: CertificateRecipe, files: _Files, device: torch.device, features: str | None
) -> RowEncoder | None:
    if recipe.backbone is None:
        return stored_stage(recipe, files)
    if recipe.arch in names.USERS_MODELS or names.ENCODING in files:
        raise ForgedError("No estimator and no table's encoding goes with a backbone.")
    try:
        return stored_stage(recipe, files, str(device), features)
    except InputError as error:  # The backbone is not at hand, which shows nothing false.
        raise IncompleteError(str(error)) from None


def _recompute(record: "Certificate", job: CertifyJob, sample: Sample) -> Verification:
    method = method_of(job)
    unchecked = list(method.unchecked)
    if method.replay is not None:
        unchecked += method.replay(job)
    elif record.recipe.prior_fraction:
        unchecked.append(LEARNED_APART)
    try:
        assessment, deltas = assess(job, job.delta)
    except (RuntimeError, ValueError) as error:
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        raise ForgedError(f"The files do not fit the certificate's recipe: {error}") from error
    own = claims(job, assessment, deltas)
    unchecked += _compare_claims(record, own)
    if not job.recipe.prior_fraction:  # Otherwise only the trained weights were stored.
        check_supplied(job, None)
    if vouched(SUSPICIOUS_PRIOR):
        doubt(SUSPICIOUS_PRIOR, "The supplied weights are taken never to have seen these rows.")
    note_skipped_trial(job)
    checked = list(own["checked"])
    if names.PICKS in job.files and (job.recipe.arch != names.FIT or job.fit is not None):
        checked.append("every pick, by running the learner again")
    _compare_files(job, assessment, checked, unchecked)
    if job.recipe.backbone is not None:
        checked.append("the backbone's hash, and its features of each row that the bound reads")
    if job.encoding is not None:
        checked.append(f"that {names.ENCODING} was fitted on rows that the bound does not use")
    return Verification(
        status="verified",
        value=assessment.value,
        metric=job.recipe.metric,
        delta=record.delta,
        claim=headline(record) if job.recipe.group or job.recipe.radius else None,
        claims=(headline(record),),
        checked=tuple(checked),
        unchecked=(*own["assumptions"], *unchecked, *_on_trust(record, job, sample)),
        warnings=assessment.warnings,
    )


def _compare_files(
    job: CertifyJob, assessment: Assessment, checked: list[str], unchecked: list[Note]
) -> None:
    """The folder must hold the certified predictor or none. A kernel machine is rebuilt."""
    certified = predictor_name(job)
    for name in names.PREDICTORS:
        if name != certified and name in job.files:
            raise ForgedError(f"The certificate lists {name}, but it is about {certified} alone.")
    for name, content in predictor_file(job, assessment).items():
        if job.recipe.arch == names.KERNEL and name not in job.files:
            job.files[name] = content
            continue
        match compare_graphs(name, job.files[name], content, job.stored.x.numpy()):
            case "same":
                checked.append(f"that {name} is the certified predictor, node for node")
            case "rounded":
                message = (
                    f"The weights in {name} differ from those recomputed here by rounding "
                    "alone. The two give the same answers on random training rows."
                )
                unchecked.append(Note("rounded-weights", message))
            case "respelt":
                raise IncompleteError(
                    f"The bound was recomputed, but {name} does not have the operations that this "
                    "installation writes for the certified predictor. The two agree on random "
                    "training rows, which shows nothing of other inputs. Verify with the versions "
                    "of genbound, torch and onnxscript that wrote it."
                )


def _compare_claims(record: "Certificate", own: dict[str, Any]) -> list[Note]:
    """Another release may have other words and assumptions, but no other number."""
    numbers = {name: value for name, value in own.items() if name not in _WORDED}
    stated = {name: getattr(record, name) for name in numbers}
    for fields, source in ((stated, vars(record)), (numbers, own)):
        fields["deltas"] = [item.delta for item in source["deltas"]]
        fields["the statement's percentages"] = _SHARE.findall(source["statement"])
    for difference in differences(to_jsonable_python(stated), to_jsonable_python(numbers)):
        raise ForgedError(f"The certificate gives {difference}.")
    if record.terms.keys() != own["terms"].keys():
        raise ForgedError(f"The certificate's terms are not {', '.join(own['terms'])}.")
    if record.genbound_version != __version__:
        return [_WORDING]
    listed = {note.code for note in record.assumptions}
    for note in own["assumptions"]:
        if note.code not in listed:
            raise ForgedError(f"The certificate's assumptions leave this out: {note.message}")
    if record.statement != own["statement"]:
        raise ForgedError("The certificate's statement is not the one that its numbers give.")
    return []


def _on_trust(record: "Certificate", job: CertifyJob, sample: Sample) -> Iterator[Note]:
    if job.rules.order == "stored" and len(record.split) > 1:
        yield _UNSORTED
    if unusual := ", ".join(f"{name} = {x}" for name, x in job.settings.unusual.items()):
        message = f"These settings were fixed beforehand, and are not the defaults: {unusual}."
        yield Note("unusual-settings", message)
    if record.label not in (None, sample.label):
        yield Note("label-name", f"The labels are those of a column {record.label!r}.")
    if record.test:
        yield _TEST
    if record.neighbour:
        yield _NEIGHBOUR
