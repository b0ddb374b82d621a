"""`genbound.load` and `genbound.verify`, for every kind of stored result."""

import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from genbound._analyze.result import Norms, Report
from genbound._analyze.vc import Capacity
from genbound._base.errors import InputError, argument
from genbound._base.files import PathLike
from genbound._base.notes import Note
from genbound._certify.certificate import Certificate
from genbound._holdout.plan import Plan
from genbound._holdout.record import (
    DATA,
    NEVER_STORED,
    fingerprint,
    input_name,
    is_input,
    readable_twice,
)
from genbound._holdout.result import Holdout
from genbound._models.feature_store import without_store
from genbound._results.result import (
    Record,
    Result,
    read_document,
    result_file,
)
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


# Norms come from long floating-point computations, which differ a little between machines.
_CLOSE = {"holdout": 1e-9, "analysis": 1e-6}
_UNCOMPARED = ("genbound_version", "record", "message")
_NAMES = ("model", "against")  # A file may be renamed.
_WORDING = Note("wording", "The record's names of files and wording of notes. Their codes match.")
_AUTHOR = Note(
    "not-signed",
    "That this is the record that was first made: anyone can make another with other settings.",
)


def verify_record(
    stored: Holdout | Report, run: Callable[..., Holdout | Report], given: Mapping[str, Any]
) -> Verification:
    """Check `stored` against a new call of `run`. `given` has the record's inputs, by name."""
    record, parameters = stored.record, inspect.signature(run).parameters
    if record is None:
        return _failed("The file holds no record of the call that made it.")
    keywords = {input_name(keyword): keyword for keyword in parameters}
    for name, value in given.items():
        if name not in (*record.inputs, *record.options, *NEVER_STORED, "layout", "encoding"):
            raise InputError(f"The record was made without {argument(name)}. Leave it out.")
        if name in record.options and is_input(name, value):
            raise InputError(f"The record stores its own {argument(name)}. Leave it out.")
    if (problem := _unfit(record, keywords, parameters)) is not None:
        return _failed(problem)
    if lacking := [name for name in record.inputs if name not in given]:
        return Verification(of="record", status="incomplete", reason=_lacking(record, lacking))

    arguments = readable_twice(
        {keywords[name]: value for name, value in {**record.options, **given}.items()}
    )
    checked, unchecked = [], []
    for name, was in record.inputs.items():
        now = fingerprint(keywords[name], arguments)
        if now.of == was.of != "nothing" or name in DATA:
            if now != was:
                what = (
                    "a cell, a label, or the number or order of its rows"
                    if name in DATA
                    else now.of
                )
                return _failed(
                    f"{argument(name)} is not what the record was made with: {what} changed."
                )
            checked.append(f"the SHA-256 of {name} ({now.of})")
        else:
            message = (
                f"That {name} is the very one that the record was made with: there are no two "
                "hashes to compare. The record's numbers are true of the one given."
            )
            unchecked.append(Note("unhashed", message))
    try:
        own = run(**arguments)
    except InputError as error:
        return Verification(
            of="record", status="incomplete", reason=f"The call cannot be made again. {error}"
        )
    for place, stated, found in _differences(stored.to_dict(), own.to_dict(), "", _CLOSE[own.kind]):
        other = stored.genbound_version != own.genbound_version
        return _failed(
            f"The record gives {place[1:]} as {stated!r:.200}, but it is {found!r:.200}."
            + f" It was made by genbound {stored.genbound_version}." * other
        )
    if isinstance(own, Holdout):
        metric, value = own.guarantees[0].metric, None if own.voided_by else own.value
    else:
        metric, value = "error", own.verdict.value if own.verdict else None
    return Verification(
        of="record",
        status="verified",
        claim=own._page().headline,
        metric=metric,
        value=value,
        delta=own.delta,
        checked=(*checked, "every count, bound, rule and warning in the record"),
        unchecked=(*own.assumptions, *unchecked, _WORDING, _AUTHOR),
    )


def _failed(reason: str) -> Verification:
    return Verification(of="record", status="failed", reason=reason)


def _unfit(
    record: Record, keywords: Mapping[str, str], parameters: Mapping[str, inspect.Parameter]
) -> str | None:
    """Why no call can have made this record. It may not choose a file to read, or code to run."""
    for name in (*record.inputs, *record.options):
        if name not in keywords or name in NEVER_STORED:
            return f"The record has the argument {name!r}, which no record of this genbound has."
    for name, value in record.options.items():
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
    reason = f"Give again what the record does not store: {', '.join(map(argument, names))}."
    if objects := [name for name in names if record.inputs[name].of == "nothing"]:
        reason += (
            f" It was made with Python objects as {' and '.join(objects)}, such as a function or "
            "a Loss. Without those, passed to genbound.verify, nothing in it can be verified."
        )
    return reason


def _differences(stated: Any, own: Any, place: str, close: float) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(own, dict) and isinstance(stated, dict):
        if stated.keys() != own.keys():
            yield place, sorted(stated), sorted(own)
        elif place != ".not_applicable":  # Its values are wording.
            for key in own:
                if key in _NAMES and not place:
                    yield from _differences(bool(stated[key]), bool(own[key]), f".{key}", close)
                elif key not in _UNCOMPARED or place == ".bounds":
                    yield from _differences(stated[key], own[key], f"{place}.{key}", close)
    elif isinstance(own, list) and isinstance(stated, list):
        if len(stated) != len(own):
            yield f"{place}'s length", len(stated), len(own)
        for index, pair in enumerate(zip(stated, own, strict=False)):
            yield from _differences(*pair, f"{place}[{index}]", close)
    elif isinstance(own, float) and isinstance(stated, float):
        drawn = "singular_values" in place or "quantiles" in place  # These may be nearly zero.
        if not math.isclose(stated, own, rel_tol=close, abs_tol=close * drawn):
            yield place, stated, own
    elif stated != own:
        yield place, stated, own


@without_store()
def verify(
    folder: PathLike,
    train: Any = None,
    *,
    model: Any = None,
    holdout: Any = None,
    unlabelled: Any = None,
    against: Any = None,
    init: Any = None,
    surrogate: Any = None,
    arch: Any = None,
    features: PathLike | None = None,
    trust: bool = False,
    label: str | None = None,
    layout: str | None = None,
    encoding: str | None = None,
    device: str = "cpu",
    **objects: Any,
) -> Verification:
    """Recompute a certificate, or a record of `holdout` or `analyze`, trusting no number in it.

    The result is true only if all was recomputed and agrees. Its `status` is "verified", "failed"
    or "incomplete", `reason` says why not, and `unchecked` lists what no computation can show.

    A certificate needs `train`. A record needs the data and models that it was made with, each by
    the same keyword; the `data` of `holdout` is `holdout` here.

    Args:
        folder: What `out` named. No code from it is run without `trust`.
        train: The same rows in the same order, in any format.
        arch: The architecture, if it was the user's own: a module or file.py:factory.
        features: A copy of the backbone, if it is not where it was.
        trust: Load a file that can run code, such as a certified estimator's pickle.
        label: A table's label column, if it is not named as it was.
        layout: How images are stored, if not as they were.
        encoding: A text table's encoding, if not UTF-8.
        device: cpu or cuda.
        **objects: Any other argument that a record could not store, such as `metrics` with a
            `Loss` in it, `theorems`, or an array as `by`.
    """
    stored = read_result(result_file(folder))
    objects |= {"model": model, "holdout": holdout, "unlabelled": unlabelled}
    objects |= {"against": against, "init": init, "surrogate": surrogate}
    given = {name: value for name, value in objects.items() if value is not None}
    reading = {"arch": arch, "label": label, "layout": layout, "encoding": encoding}
    reading["features"] = None if features is None else os.fspath(features)
    if isinstance(stored, Holdout | Report):
        given |= {name: x for name, x in {"train": train, **reading}.items() if x is not None}
        if isinstance(stored, Holdout):
            from genbound._holdout.holdout import holdout as run

            return verify_record(stored, run, {**given, "trust": trust})
        from genbound._analyze.analyze import analyze

        return verify_record(stored, analyze, {**given, "trust": trust, "device": device})
    if not isinstance(stored, Certificate):
        raise InputError(f"{folder} is of kind {stored.kind!r}, which verify cannot recompute.")
    from genbound._certify.recompute import verify_certificate

    return verify_certificate(stored, train, trust=trust, device=device, **reading, **given)
