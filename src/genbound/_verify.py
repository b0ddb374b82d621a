"""`genbound.load` and `genbound.verify`, for every kind of stored result."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

from pydantic import ConfigDict, TypeAdapter, ValidationError

from genbound._analyze.result import Capacity, Norms, Report
from genbound._base.errors import InputError, argument, check_share
from genbound._base.files import PathLike
from genbound._base.notes import Note, recomputing
from genbound._base.options import Options, entry_point
from genbound._base.text import listing
from genbound._certify.certificate import Certificate
from genbound._holdout.gate import IllegitimateClaims
from genbound._holdout.plan import Plan
from genbound._holdout.record import (
    DATA,
    NEVER_STORED,
    as_recorded,
    fingerprint,
    input_name,
    is_input,
    readable_twice,
)
from genbound._holdout.result import Holdout
from genbound._models.model import without_store
from genbound._results import numbers
from genbound._results.page import missed_limit
from genbound._results.result import Record, Result, differences, read_document, result_file
from genbound._results.verification import Verification
from genbound._study.result import Measures, Study
from genbound._train.result import Training

_CLASSES: tuple[type[Result], ...] = (
    Report,
    Norms,
    Measures,
    Study,
    Training,
    Certificate,
    Capacity,
    Holdout,
    Plan,
    Verification,
)
_KINDS = {stored.kind: stored for stored in _CLASSES}


def read_result(file: Path) -> Result:
    """The result in a JSON file."""
    document = read_document(file)
    if document["kind"] not in _KINDS:
        raise InputError(
            f"{file} is of kind {document['kind']!r}; genbound opens {', '.join(_KINDS)}."
        )
    return _KINDS[document["kind"]]._from_dict(document, file)


def load(path: PathLike) -> Any:
    """Open any stored result: a JSON file, or the folder of a certificate or a study.

    The result is of the class that made the file, such as `Report`, `Norms` or `Certificate`.
    Loading checks a file's form and not its truth: `verify` does that for a certificate.
    """
    return read_result(result_file(path))


_OF_THE_FILE = ("label", "layout", "encoding", "sheet", "features")
"""These may differ from the stored options, since the inputs may be saved in another way."""
_IN_WORDS = {
    "holdout": "held-out data",
    "train": "training data",
    "unlabelled": "unlabelled data",
    "against": "second model",
    "init": "initialisation",
}
_LIMIT_THE_ERROR = (("error", "upper"), ("robust-error", "upper"), ("accuracy", "lower"))
_PRECISION = (
    " If its numbers were rounded when it was saved, save them in full precision, as Parquet does."
)
_AUTHOR = Note(
    "not-signed",
    "Nobody replaced this record. Records are not signed, so anyone can make another.",
)


@entry_point(without=["assume"])
@without_store()
def verify(
    folder: PathLike,
    train: Any = None,
    *,
    model: Any = None,
    holdout: Any = None,
    unlabelled: Any = None,
    against: Any = None,
    prediction: Any = None,
    score: Any = None,
    value: Any = None,
    judge: Any = None,
    init: Any = None,
    surrogate: Any = None,
    fit: Any = None,
    metrics: Any = None,
    theorems: Any = None,
    by: Any = None,
    group: Any = None,
    id: Any = None,
    require: float | None = None,
    device: str = "cpu",
    **options: Unpack[Options],
) -> Verification:
    """Recompute a certificate, or a record of `holdout` or `analyze`, trusting no number in it.

    The result is true only if everything was recomputed and agrees, and `require` is met. Its
    `status` is "verified", "failed" or "incomplete", and `reason` says why. `evidence` lists what
    in the data speaks against an assumption, and any such evidence meets no `require`.

    A certificate needs `train`. A record needs whatever it could not store, each by the keyword
    that it was made with: the data, the models, and Python objects such as a `Loss` in `metrics`
    or an array as `by`. The `data` of `holdout` is called `holdout` here.

    Args:
        folder: What `out` named. No code from it is run without `trust`.
        train: The same rows in the same order, in any format.
        require: A limit on the error, which must be proved in every subgroup.
        device: cpu or cuda.
        **options: How to read the data or open the model, where the stored result does not say.
    """
    named = {
        name: x for name, x in locals().items() if name not in ("folder", "require", "options")
    }
    given = {
        name: x for name, x in {**named, **options}.items() if x is not None and x is not False
    }
    if require is not None and not check_share(argument("require"), require):
        raise InputError(f"{argument('require')} must be above 0, as in 0.05 for 5 %.")
    stored = load(folder)
    if isinstance(stored, Holdout | Report):
        found = _verify_record(stored, given)
    elif isinstance(stored, Certificate):
        from genbound._certify.proving import verify_certificate

        found = verify_certificate(stored, **given)
    else:
        raise InputError(f"{folder} is of kind {stored.kind!r}, which holds nothing to verify.")
    if require is None or found.status != "verified":
        return found
    if missed := _missed(stored, found, require):
        return replace(found, missed=missed)
    return replace(found, summary=(f"Your {argument('require', require)} is met.", *found.summary))


def _missed(stored: Any, found: Verification, require: float) -> tuple[str, ...]:
    """Why a verified result does not prove that the error is at most `require`."""
    if found.evidence or getattr(stored, "voided_by", ()):
        why = "the data contradicts what the bound assumes"
        return (f"{argument('require', require)} was missed: {why}.",)
    bounds = [
        (math.nextafter(1 - x.value, 1) if x.metric == "accuracy" else x.value, x.subset or "")
        for x in stored.guarantees
        if (x.metric.partition("[")[0], x.side) in _LIMIT_THE_ERROR
    ]
    worst, subgroup = max(bounds, default=(None, ""))
    return tuple(missed_limit(worst, require, subgroup))


def _verify_record(stored: Holdout | Report, given: Mapping[str, Any]) -> Verification:
    """Hash the inputs, recompute the stored claims from them, and compare."""
    if (record := stored.record) is None:
        return _ended("failed", "The file holds no record of the call that made it.")
    run, recompute = _makers(stored)
    parameters = inspect.signature(run).parameters
    keywords = {input_name(keyword): keyword for keyword in parameters}
    for name in given:
        if name not in (*record.inputs, *record.options, *NEVER_STORED, *Options.__annotations__):
            raise InputError(f"The record was made without {argument(name)}. Leave it out.")
        if record.options.get(name) not in (None, False) and name not in _OF_THE_FILE:
            raise InputError(f"The record stores its own {argument(name)}. Leave it out.")
    if (problem := _unfit(record, keywords, parameters)) is not None:
        return _ended("failed", problem)
    if lacking := [name for name in record.inputs if name not in given]:
        return _ended("incomplete", _lacking(record, lacking))

    merged = {**_once_guessed(stored), **record.options, **given}
    arguments = readable_twice({keywords[x]: value for x, value in merged.items() if x in keywords})
    checked, unchecked = [], []
    for name, was in record.inputs.items():
        keyword = keywords[name]
        if name in DATA:
            if (rows := as_recorded(keyword, arguments, was)) is None:
                changed = "a cell has changed, or the number or order of its rows or columns."
                return _ended("failed", _not_the_same(name, changed + _PRECISION))
            arguments[keyword] = rows
        elif (now := fingerprint(keyword, arguments)).of != was.of or was.of == "nothing":
            message = (
                f"The given {name} is the one that the record was made with. It has no hash to "
                "compare, but the record's numbers are true of it."
            )
            unchecked.append(Note("unhashed", message))
            continue
        elif now != was:
            return _ended("failed", _not_the_same(name, "its content has changed."))
        checked.append(f"the hash of the {_IN_WORDS.get(name, name)}")
    try:
        with recomputing() as evidence:
            own = recompute(stored, arguments)
    except IllegitimateClaims as error:
        return _ended("failed", str(error))
    except InputError as error:
        return _ended("incomplete", f"The call cannot be made again. {error}")
    for difference in _false_claims(stored, own):
        return _ended("failed", f"The record gives {difference}.")
    page = own._page()
    return Verification(
        of="record",
        status="verified",
        claim=page.headline,
        summary=tuple(page.summary),
        metric=own.guarantees[0].metric if own.guarantees else "error",
        value=own.guarantees[0].value if own.guarantees else None,
        delta=own.delta,
        passed=own.passed,
        claims=_claims(own),
        checked=(*checked, "every count, bound and rule in the record"),
        unchecked=(*(x for x in page.assumptions if isinstance(x, Note)), *unchecked, _AUTHOR),
        warnings=(*own.warnings, *_omitted(stored, own)),
        assumed=own.assumed,
        evidence=tuple(dict.fromkeys(evidence)),
    )


def _omitted(stored: Holdout | Report, own: Holdout | Report) -> Iterator[Note]:
    """A warning about assumptions that the record hides. Another release may have had others."""
    codes = {x.code for x in own.assumptions} - {x.code for x in stored.assumptions}
    if codes and stored.genbound_version == own.genbound_version:
        message = f"The record leaves out the assumptions {listing(sorted(codes))}."
        yield Note("omitted-assumptions", f"{message} Rely on those that verify lists.")


def _once_guessed(stored: Holdout | Report) -> dict[str, Any]:
    """The options that give what release 0.1.0 chose by itself, where later releases ask."""
    if stored.genbound_version != "0.1.0":
        return {}
    return {"rotate": "none"} | ({} if stored.label is None else {"label": stored.label})


def _makers(stored: Holdout | Report) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The function that makes such a record, and the one that recomputes its stored claims."""
    if isinstance(stored, Holdout):
        from genbound._holdout import holdout as gate

        return gate.holdout, gate.recompute
    from genbound._analyze import analyze as analysis

    return analysis.analyze, lambda report, arguments: analysis.recompute(report, **arguments)


def _false_claims(stored: Holdout | Report, own: Holdout | Report) -> Iterator[str]:
    """Only claims are compared. Wording, warnings and descriptions may change between releases."""
    stated, found = _claimed(stored, stored=True), _claimed(own, stored=False)
    # Norms come from long computations, which differ a little between machines.
    yield from differences(stated, found, close=1e-9 if isinstance(own, Holdout) else 1e-6)
    if isinstance(stored, Report):
        yield from (
            f"a bound {x!r} that does not apply"
            for x in stated["bounds"]
            if x not in found["bounds"]
        )
        # Any number above a true upper bound is one too.
        if (upper := stored.lipschitz_upper) is not None:
            least = getattr(own, "lipschitz_upper", None) or math.inf
            if upper < least * (1 - 1e-6):
                yield f"lipschitz_upper as {upper}, but it is {least}"
        if stored.passed and not (stored.verdict and stored.verdict.value <= (stored.require or 1)):
            yield "passed as True, which does not follow from its verdict"
    elif stored.passed != (all(rule.met for rule in stored.rules) and not stored.voided_by):
        yield f"passed as {stored.passed}, which does not follow from its rules"
    # Under `strict` a warning fails the gate, and only a later release may know a new warning.
    strict = stored.record is not None and stored.record.options.get("strict")
    warned = strict and own.warnings and stored.genbound_version == own.genbound_version
    if stored.passed and (warned or (own.passed is False and not strict)):
        yield "passed as True, but it is False"


def _claimed(result: Holdout | Report, *, stored: bool) -> dict[str, Any]:
    def pick(document: Any, keys: str, optional: str = "") -> Any:
        """Some keys of a document. The optional ones are those that an older release lacked."""
        kept = [
            *keys.split(),
            *(x for x in optional.split() if not stored or document.get(x) is not None),
        ]
        return {key: document[key] for key in kept} if document else None

    whole = result.to_dict()
    claims = pick(whole, "delta deltas group")
    claims["assumed"] = sorted({note.code for note in result.assumed})
    claims["guarantees"] = [
        pick(x, "metric subset side value estimate n delta", "bound errors")
        for x in whole["guarantees"]
    ]
    if isinstance(result, Holdout):
        claims["rules"] = [
            pick(x, "rule metric limit met missed_in", "disproved_by")
            | ({} if stored and x["outcome"] == "undecided" else pick(x, "outcome"))
            for x in whole["rules"]
        ]
        claims |= {key: bool(whole[key]) for key in ("model", "against")}  # A file may be renamed.
        counts = (
            "errors n value tries groups by label where rows_read labelled judge sequential curve"
        )
        return dict(claims | pick(whole, counts, "threshold against_threshold positive"))
    claims["bounds"] = {name: pick(x, "value delta") for name, x in whole["bounds"].items()}
    claims["layers"] = [pick(layer, "norm_upper") for layer in whole["layers"]]
    claims["verdict"] = whole["verdict"] and pick(whole["verdict"], "value delta")
    claims["per_class"] = [pick(x, "label n errors value delta") for x in whole["per_class"]]
    return dict(claims | pick(whole, "classes train holdout require"))


def _claims(result: Holdout | Report) -> tuple[str, ...]:
    """A line for each guarantee and each rule."""
    lines = [
        f"{one.metric}{f' in {one.subset}' if one.subset else ''} is "
        + (
            f"at most {numbers.upper(one.value)}"
            if one.side == "upper"
            else f"at least {numbers.lower(one.value)}"
        )
        for one in result.guarantees
    ]
    rules = result.rules if isinstance(result, Holdout) else ()
    return (*lines, *(f"the rule {x.rule} is {x.outcome}" for x in rules))


def _not_the_same(name: str, how: str) -> str:
    return f"{argument(name)} is not what the record was made with: {how}"


def _ended(status: Literal["failed", "incomplete"], reason: str) -> Verification:
    return Verification(of="record", status=status, reason=reason)


def _unfit(
    record: Record, keywords: Mapping[str, str], parameters: Mapping[str, inspect.Parameter]
) -> str | None:
    """Why no call can have made this record. It may not choose a file to read, or code to run.

    An option that this release does not know is passed over, since the claims are recomputed.
    """
    for name in (*record.inputs, *record.options):
        if name in NEVER_STORED or (name in record.inputs and name not in keywords):
            return f"The record has the argument {name!r}, which no record of genbound has."
    for name, value in record.options.items():
        if name not in keywords:
            continue
        adapter = TypeAdapter[Any](
            parameters[keywords[name]].annotation, config=ConfigDict(arbitrary_types_allowed=True)
        )
        try:
            adapter.validate_python(value, strict=True)
        except ValidationError:
            return f"The record's {name} is {value!r:.200}, which that argument does not take."
        if is_input(name, value):
            return f"The record's {name} is {value!r:.200}, which names a file or code."
    return None


def _lacking(record: Record, names: list[str]) -> str:
    reason = f"Pass {', '.join(map(argument, names))} too. The record stores no data and no model."
    if objects := [name for name in names if record.inputs[name].of == "nothing"]:
        reason += (
            f" It was made with Python objects as {' and '.join(objects)}, such as a function or "
            "a Loss, so it can only be verified by passing those to genbound.verify."
        )
    return reason
