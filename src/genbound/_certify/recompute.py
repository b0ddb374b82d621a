"""`genbound.verify` for a certificate: rebuild its job, and compare what follows from that."""

import re
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import onnx
from pydantic_core import to_jsonable_python

from genbound._base.errors import InputError, argument, out_of_memory, reraise
from genbound._base.notes import Note, asking, assumed, doubt, recomputing, vouched
from genbound._base.options import Options
from genbound._base.version import __version__
from genbound._certify import proving, rows
from genbound._certify.fit import open_fit, unfitted
from genbound._certify.gaussian import drawn_parameters
from genbound._certify.job import Assessment, Job, is_code
from genbound._certify.methods import METHODS, job_class
from genbound._certify.opening import Request, own_module
from genbound._certify.page import headline
from genbound._certify.predicting import StoredGraph, StoredPredictor, not_stored, unpickled
from genbound._certify.proving import Surrogate
from genbound._certify.recipe import (
    CERTIFY,
    CHOICES,
    DATA_OPTIONS,
    FORMAT_1_RULES,
    RELEASED,
    RULES,
    Arch,
    File,
    IncompleteError,
    ResolvedSettings,
    Setting,
    stream,
)
from genbound._data.checks import check_counters, check_rows
from genbound._data.labels import Array
from genbound._data.rows import Sample
from genbound._data.sample import Membership
from genbound._models.torch.backbones import Backbone
from genbound._models.torch.module import open_device, unwrap
from genbound._network.ops import NoRuleError
from genbound._results.result import differences
from genbound._results.verification import Verification

if TYPE_CHECKING:
    from genbound._certify.certificate import Certificate

_SHARE = re.compile(r"(\S+?)\s*%")
_FOR_THE_DATA = ("train", *DATA_OPTIONS, "label", "layout", "encoding")
_FOR_THE_MODEL = ("arch", "features", "no_bias", "weights", "trust", "device")
_FOR_OWN_MODELS = {Arch.FIT: ("model", "fit"), Arch.GAUSSIAN: ("model",)}
_WORDED = ("statement", "assumptions", "checked", "deltas")
_COMPARED_ROWS = 256

Given = dict[str, Any]
"""The arguments of `verify`, by name."""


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
    own = proving.claims(job, assessment, deltas)
    unchecked += _compare_claims(record, own)
    if not job.recipe.prior_fraction:  # Otherwise only the trained weights were stored.
        proving.check_supplied(job, None)
    if vouched(code := proving.SUSPICIOUS_PRIOR):
        doubt(code, "The supplied weights are taken never to have seen these rows.")
    checked = list(own["checked"])
    if File.PICKS in job.files and (job.recipe.arch != Arch.FIT or job.fit is not None):
        checked.append("every pick, by running the learner again")
    _compare_files(job, assessment, checked, unchecked)
    if job.recipe.backbone is not None:
        checked.append("the backbone's hash, and its features of each row that the bound reads")
    if job.encoding is not None:
        checked.append(f"that {File.ENCODING} was fitted on rows that the bound does not use")
    return Verification(
        status="verified",
        value=assessment.value,
        metric=job.recipe.metric,
        delta=record.delta,
        claim=headline(record) if job.recipe.group or job.recipe.radius else None,
        claims=(headline(record),),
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
    certified = proving.predictor_name(job)
    for name in File.PREDICTORS:
        if name != certified and name in job.files:
            raise InputError(f"The certificate lists {name}, but it is about {certified} alone.")
    for name, content in job.predictor_file(assessment).items():
        if job.recipe.arch == Arch.KERNEL and name not in job.files:
            job.files[name] = content
            continue
        match compare_graphs(name, job.files[name], content, job.rows.x):
            case "same":
                checked.append(f"that {name} is the certified predictor, node for node")
            case "rounded":
                message = (
                    f"The weights in {name} differ from those recomputed here by rounding "
                    "alone. The two give the same answers on random training rows."
                )
                unchecked.append(Note("rounded-weights", message))
            case "other":
                raise IncompleteError(
                    f"The bound was recomputed, but {name} does not have the operations that this "
                    "installation writes for the certified predictor. The two agree on random "
                    "training rows, which shows nothing of other inputs. Verify with the versions "
                    "of genbound, torch and onnxscript that wrote it."
                )


def compare_graphs(
    name: str, stored: bytes, rebuilt: bytes, x: Array
) -> Literal["same", "rounded", "other"]:
    """How a stored file stands to the one rebuilt here. Another predictor is refused.

    Names, the order of nodes and attributes left at their defaults make no difference. Another
    processor may have rounded the weights otherwise. If the operations differ, the file is
    `other`: all that is known is that it answers alike on some of the rows `x`.
    """
    if stored == rebuilt:
        return "same"
    with reraise(f"{name} is not a valid ONNX model"):
        models = [onnx.load_model_from_string(content) for content in (stored, rebuilt)]
        (operations, weights), (own_operations, own_weights) = map(_canonical_form, models)
    marks, own_marks = (sorted((x.key, x.value) for x in one.metadata_props) for one in models)
    if [mark for mark in marks if mark[0].startswith("genbound.")] != own_marks:
        raise InputError(f"{name} names other classes, columns or preprocessing than it should.")
    alike = operations is not None and operations == own_operations
    pairs = list(zip(weights, own_weights, strict=True)) if alike else []
    if not all(_rounded_alike(*pair) for pair in pairs):
        raise InputError(f"{name} is not the certified predictor: its weights differ.")
    graphs, rng = [StoredGraph(name, own) for own in (stored, rebuilt)], stream(0, "verify", stored)
    for row in x[rng.permutation(len(x))[:_COMPARED_ROWS]]:
        whole = graphs[1].with_noise(row, rng)
        a, b = (graph.scores(whole) for graph in graphs)
        if a.shape != b.shape or not np.allclose(a, b, rtol=0, atol=2e-3 * np.abs(b).max()):
            raise InputError(f"{name} is not the certified predictor: it answers differently.")
    if not alike:
        return "other"
    return "same" if all(np.array_equal(*pair) for pair in pairs) else "rounded"


def _canonical_form(model: onnx.ModelProto) -> tuple[list[object] | None, list[Array]]:
    """A graph's operations and weights, in the order that a walk from its output meets them.

    There are no operations if a name or an operation could have a second meaning.
    """
    graph, opsets = model.graph, {x.domain: x.version for x in model.opset_import}
    makers = {value: node for node in graph.node for value in node.output if value}
    names = [x.name for x in (*graph.input, *graph.initializer)]
    names += [value for node in graph.node for value in node.output if value]
    repeated = len(set(names)) < len(names) or len(opsets) < len(model.opset_import)
    if repeated or model.functions or graph.sparse_initializer or len(graph.input) != 1:
        return None, []
    constants = {x.name: x for x in graph.initializer}
    for value, node in makers.items():
        if node.op_type == "Constant" and not node.domain and node.attribute[0].name == "value":
            constants[value] = node.attribute[0].t
    kind = graph.input[0].type.tensor_type
    form: list[object] = [kind.elem_type, [x.dim_value for x in kind.shape.dim], len(graph.output)]
    weights, seen, waiting = [], {names[0]: -1}, [x.name for x in graph.output]
    while waiting:
        if (value := waiting.pop()) in seen:
            form.append(seen[value])
        elif value in constants:
            if constants[value].data_location == onnx.TensorProto.EXTERNAL:
                raise InputError(f"The weight {value} is in a side file, which is not allowed.")
            array = onnx.numpy_helper.to_array(constants[value])
            # Whole numbers, such as a shape or an axis, are part of the operation.
            real = array.dtype.kind == "f"
            form.append((array.dtype, array.shape, None if real else array.tobytes()))
            weights += [array] if real else []
        elif value in makers and (operation := _operation(makers[value], opsets)):
            # An optional input that is left out has a blank name, or none if it comes last.
            inputs = {at: name for at, name in enumerate(makers[value].input) if name}
            seen[value] = len(form)
            form.append((operation, list(inputs), list(makers[value].output).index(value)))
            waiting += inputs.values()
        else:
            return None, []
    return form, weights


def _operation(node: onnx.NodeProto, opsets: dict[str, int]) -> tuple[object, ...] | None:
    """What a node computes, with its defaults filled in, or `None` if that cannot be told."""
    version = opsets.get(node.domain, 0)
    if not onnx.defs.has(node.op_type, version, node.domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, version, node.domain)
    attributes = {key: x.default_value for key, x in schema.attributes.items()}
    attributes |= {x.name: x for x in node.attribute}
    if any(x.HasField("g") for x in attributes.values()):  # A body reads values by name.
        return None
    values = {key: onnx.helper.get_attribute_value(x) for key, x in attributes.items() if x.type}
    outputs = [at for at, name in enumerate(node.output) if name]
    return node.domain, node.op_type, schema.since_version, outputs, values


def _rounded_alike(stated: Array, own: Array) -> bool:
    sizes = np.abs(own[np.isfinite(own)]).astype(np.float64)
    # The lesser of two middle values, so that one huge entry excuses nothing in the others.
    usual = np.quantile(sizes, 0.5, method="lower") if sizes.size else 0
    return np.allclose(stated.astype(np.float64), own, rtol=1e-4, atol=1e-3 * usual)
