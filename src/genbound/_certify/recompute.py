"""`genbound.verify`, for a certificate."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict, is_dataclass, replace
from typing import Any

import torch
from torch import nn

from genbound._base.errors import InputError, check_delta, out_of_memory
from genbound._base.files import PathLike
from genbound._base.notes import Note
from genbound._base.version import __version__
from genbound._certify import names
from genbound._certify.certificate import Certificate, CertificateRecipe
from genbound._certify.encoding import RowEncoder, TableEncoding, fit_encoding, stored_stage
from genbound._certify.folder import load_certificate
from genbound._certify.job import CertifyJob, is_code
from genbound._certify.names import ForgedError, IncompleteError
from genbound._certify.opening import CertifyRequest, identified, read_rows
from genbound._certify.predicting import compare_graphs
from genbound._certify.proving import METHODS, assess, claims, predictor_file, predictor_name
from genbound._certify.sources import own_module, suspicions
from genbound._certify.split import FORMAT_1_RULES, ResolvedSettings, format_1_settings, released
from genbound._data.checks import repeated_rows
from genbound._data.sample import Sample, open_sample
from genbound._models.torch.backbones import Backbone
from genbound._models.torch.devices import open_device
from genbound._network.ops import NoRuleError
from genbound._results.verification import Verification

_CLOSE = 1e-9
_SHARE = re.compile(r"(\S+?)\s*%")

_LEARNED_APART = Note(
    "learned-apart",
    "That the stored weights learned only from the rows set aside for that: training is not "
    "replayed.",
)
_UNSORTED = Note(
    "unsorted-rows",
    "That the rows are stored in no order that depends on their values or labels: this certificate "
    "split them by their places.",
)
_HONEST_CODE = Note(
    "trusted-pickle",
    f"That the code in {names.PICKLE} is honest: it ran inside verify, and could sway it.",
)
_WORDED = ("statement", "assumptions", "checked", "deltas")
_WORDING = Note("wording", "The certificate's wording, which is another version's.")
_NEIGHBOUR = Note("neighbour", "The distances to the trained model, which is not stored.")
_TEST = Note("test-error", "The test error, which is no part of the certificate.")


def verify_certificate(
    folder: PathLike,
    train: Any,
    *,
    arch: str | nn.Module | None = None,
    features: str | None = None,
    label: str | None = None,
    layout: str | None = None,
    encoding: str | None = None,
    trust: bool = False,
    device: str = "cpu",
) -> Verification:
    """Recompute a certificate from its folder and the training data, trusting no number in it."""
    record, place = load_certificate(folder), open_device(device)
    sample = open_sample(
        train,
        label=label or record.recipe.label,
        layout=layout or record.recipe.layout,
        encoding=encoding,
        name="the training data",
    )
    module = own_module(arch, record.recipe.input_shape)
    return verify_sample(record, sample, place, module, trust, features)[0]


def verify_sample(
    record: Certificate,
    sample: Sample,
    device: torch.device,
    module: nn.Module | None,
    trust: bool,
    features: str | None = None,
) -> tuple[Verification, CertifyJob | None]:
    """What `verify` finds and, if the certificate holds, the job that it was recomputed from."""
    try:
        job = _job(record, sample, device, features)
        job.module, job.trust = module if is_code(record.recipe.arch) else None, trust
        return _recompute(record, job, sample), job
    except IncompleteError as error:
        return Verification(status="incomplete", reason=str(error)), None
    except (InputError, NoRuleError) as error:
        return Verification(status="failed", reason=str(error)), None


class _Files(dict[str, bytes]):
    def __missing__(self, name: str) -> bytes:
        raise ForgedError(f"The certificate lacks {name}.")


def _job(
    record: Certificate, sample: Sample, device: torch.device, features: str | None
) -> CertifyJob:
    recipe, files = record.recipe, _Files(record._files)
    method = CertifyRequest(
        method=record.method,
        prior_fraction=recipe.prior_fraction,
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
    if reading.digest != record.data_sha256:
        raise ForgedError(
            f"The data differs from what was certified: a value, a label, or the number or order "
            f"of the rows in {sample.name} is not the same."
        )
    if isinstance(stage, TableEncoding):
        y = reading.rows.y.numpy()
        if stage != fit_encoding(stage.names, stage.cells(sample), y, recipe, rules, settings):
            raise ForgedError(f"{names.ENCODING} is not what the rows set aside for it give.")
    job = CertifyJob(
        method=method,
        recipe=recipe,
        delta=check_delta(record.delta),
        files=files,
        rules=rules,
        settings=settings,
        stored=reading.rows,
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
    if recipe.arch == names.ESTIMATOR or names.ENCODING in files:
        raise ForgedError("No estimator and no table's encoding goes with a backbone.")
    try:
        return stored_stage(recipe, files, str(device), features)
    except InputError as error:  # The backbone is not at hand, which shows nothing false.
        raise IncompleteError(str(error)) from None


def _recompute(record: Certificate, job: CertifyJob, sample: Sample) -> Verification:
    method = METHODS[job.method]
    unchecked = [*method.unchecked, *(method.replay(job) if method.replay else ())]
    try:
        evidence, deltas = assess(job, job.delta)
    except (RuntimeError, ValueError) as error:
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        raise ForgedError(f"The files do not fit the certificate's recipe: {error}") from error

    own = claims(job, evidence, deltas)
    unchecked += _compare_claims(record, own)
    assumed, checked = own["assumptions"], list(own["checked"])
    signs = [*repeated_rows(job.stored.hashes, "the data"), *evidence.warnings]
    if not job.recipe.prior_fraction:
        signs += suspicions(job, None)
    listed = {note.code for note in (*record.assumptions, *record.warnings)}
    for note in (*assumed, *signs):
        if note.code not in listed:
            raise ForgedError(f"The certificate leaves this out: {note.message}")

    certified = predictor_name(job)
    for name in names.PREDICTORS:
        if name != certified and name in job.files:
            raise ForgedError(f"The certificate lists {name}, but it is about {certified} alone.")
    for name, content in predictor_file(job, evidence).items():
        match compare_graphs(name, job.files[name], content, job.stored.x.numpy()):
            case "same":
                checked.append(f"that {name} is the certified predictor, node for node")
            case "rounded":
                message = (
                    f"That the weights in {name} differ from those recomputed here by rounding "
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
    if job.recipe.backbone is not None:
        checked.append("the backbone's hash, and its features of each row that the bound reads")
    if job.encoding is not None:
        checked.append(f"that {names.ENCODING} was fitted on the rows set aside")
    return Verification(
        status="verified",
        value=evidence.value,
        delta=record.delta,
        checked=tuple(checked),
        unchecked=(*assumed, *unchecked, *_on_trust(record, job, sample)),
    )


def _compare_claims(record: Certificate, own: dict[str, Any]) -> list[Note]:
    """Another version may have used other words, but no other number."""
    reworded = record.genbound_version != __version__ or record.rules is None
    if reworded:
        shares = (_SHARE.findall(text) for text in (record.statement, own["statement"]))
        _compare("the statement's percentages", *shares)
        _compare("deltas", *([x.delta for x in items] for items in (record.deltas, own["deltas"])))
    for name in own:
        if not reworded or name not in _WORDED:
            _compare(name, getattr(record, name), own[name])
    return [_WORDING] * reworded


def _on_trust(record: Certificate, job: CertifyJob, sample: Sample) -> Iterator[Note]:
    if job.rules.order == "stored" and len(record.split) > 1:
        yield _UNSORTED
    if unusual := ", ".join(f"{name} = {x}" for name, x in job.settings.unusual.items()):
        message = f"That these settings, no defaults of today, were fixed beforehand: {unusual}."
        yield Note("unusual-settings", message)
    if record.label not in (None, sample.label):
        yield Note("label-name", f"That the labels are those of a column {record.label!r}.")
    if record.recipe.prior_fraction:
        yield _LEARNED_APART
    if record.recipe.arch == names.ESTIMATOR:
        yield _HONEST_CODE
    if record.test:
        yield _TEST
    if record.neighbour:
        yield _NEIGHBOUR


def _compare(name: str, stated: Any, own: Any) -> None:
    if is_dataclass(own) and not isinstance(own, type):
        stated, own = asdict(stated), asdict(own)
    if isinstance(own, dict) and stated.keys() == own.keys():
        for key in own:
            _compare(f"{name}.{key}", stated[key], own[key])
    elif isinstance(own, list | tuple) and len(stated) == len(own):
        for index, pair in enumerate(zip(stated, own, strict=True)):
            _compare(f"{name}[{index}]", *pair)
    elif stated != own and not (
        isinstance(own, float) and math.isclose(stated, own, rel_tol=_CLOSE)
    ):
        raise ForgedError(f"The certificate gives {name} as {stated!r}, but it is {own!r}.")
