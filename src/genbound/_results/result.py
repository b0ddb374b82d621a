"""What every result can do: show itself, and go to and from strict JSON with a format version."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, cast

from pydantic import JsonValue, TypeAdapter, ValidationError

from genbound._base.errors import InputError, check_choice, reraise
from genbound._base.files import PathLike, existing, settle, write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from genbound._results.page import Page


_LARGEST_COUNT, _LARGEST_LOGARITHM = 10**100, 1e12
_DRAWABLE = 1e300  # A linear axis needs room to spare.
_COUNTS = "n errors classes parameters inputs outputs samples tries groups runs start stop"
_SHARES = "delta baseline_error empirical_error train_error test_error expect require power"

# A key has the same range in every kind of result.
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(_COUNTS.split(), (0, math.inf)),
    **dict.fromkeys(("norm_upper", "norm_lower", "singular_values"), (0, _DRAWABLE)),
    **dict.fromkeys(("lipschitz_upper", "lipschitz_lower"), (0, math.inf)),
    **dict.fromkeys(("terms", "settings", "options", "quantiles"), (-math.inf, math.inf)),
    "measures": (-_DRAWABLE, math.inf),
    **dict.fromkeys(_SHARES.split(), (0, 1)),
    "gap": (-1, 1),
}
_ERROR_BOUNDS = ("Bound", "Certificate")


def faults(value: Any, place: str = "", limits: tuple[float, float] | None = None) -> Iterator[str]:
    """Where a result, or a part of one, holds an impossible value, and what is wrong with it."""
    if isinstance(value, float) and not math.isfinite(value):
        yield f"{place}: it is not a finite number"
    elif isinstance(value, int) and abs(value) > _LARGEST_COUNT:
        yield f"{place}: the number is too large"
    elif isinstance(value, int | float):
        if limits and not limits[0] <= value <= limits[1]:
            yield f"{place}: {value!r} is not from {limits[0]:g} to {limits[1]:g}"
    elif isinstance(value, str):
        if value.encode(errors="replace").decode() != value:
            yield f"{place}: it is not Unicode text"
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from faults(key, place)
            yield from faults(item, f"{place}.{key}", limits)
    elif isinstance(value, tuple | list):
        if not value and place.endswith(".quantiles"):
            yield f"{place}: it is empty"
        for index, item in enumerate(value):
            yield from faults(item, f"{place}.{index}", limits)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            inside = f"{place}.{field.name}".lstrip(".")
            yield from faults(getattr(value, field.name), inside, _limits(value, field.name))


def _limits(owner: Any, key: str) -> tuple[float, float]:
    if "log10" in key:
        return -_LARGEST_LOGARITHM, _LARGEST_LOGARITHM
    if key == "errors" and isinstance(n := getattr(owner, "n", None), int):
        return 0, min(n, _LARGEST_COUNT)
    if key == "value" and type(owner).__name__ in _ERROR_BOUNDS:
        return 0, 1
    return _RANGES.get(key, (-_DRAWABLE, _DRAWABLE))


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class Result:
    """Base of every result. Each is a frozen dataclass with `repr=False` and `genbound_version`."""

    kind: ClassVar[str]
    format: ClassVar[int]

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data: a number too large for a float is `None`."""
        fields = json.loads(_adapter(type(self)).dump_json(self))
        return {"kind": self.kind, "format": self.format, **fields}

    @classmethod
    def _from_dict(cls, document: dict[str, Any], source: PathLike) -> Self:
        kind, version = document.get("kind"), document.get("format")
        if kind != cls.kind:
            raise InputError(f"{source} is of kind {kind!r}, not {cls.kind!r}.")
        if version != cls.format:
            raise InputError(
                f"{source} is in format {version!r}; this genbound reads {cls.kind} files up to "
                f"format {cls.format}. Upgrade genbound."
            )
        try:
            result = cast(Self, _adapter(cls).validate_python(document))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise InputError(f"{source} is damaged at {place}: {first['msg']}.") from error
        if fault := next(faults(result), None):
            raise InputError(f"{source} is damaged at {fault}.")
        return result

    def save(self, path: PathLike) -> None:
        """Write the result as `.json`, `.html`, `.md`, `.tex` (a table) or `.pdf` (the figures)."""
        from genbound._results.writers import FORMATS

        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            write_file(path, json_text(self.to_dict()))
        elif suffix in FORMATS:
            write_file(path, FORMATS[suffix](self._page()))
        else:
            raise InputError(
                f"Cannot save {path}: end its name in .json, .html, .md, .tex or .pdf."
            )

    def figure(self, name: str) -> "Figure":
        """One figure of the page, such as `"bounds"` or `"margins"`, as a matplotlib object."""
        from genbound._results.figures import as_figure

        page = self._page()
        plots = {plot.name: plot for plot in page.on_request} | page.plots
        if not plots:
            raise InputError("This result has no figures.")
        return as_figure(plots[check_choice("figure", name, plots)])

    def _page(self) -> "Page":
        """What is said of this result, on any medium."""
        raise NotImplementedError

    def __repr__(self) -> str:
        from genbound._base.text import one_line

        return f"<{type(self).__name__}: {one_line(self._page().headline)}>"

    def __str__(self) -> str:
        from genbound._results.terminal import as_text

        return as_text(self._page())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from genbound._results.writers import as_fragment

        return as_fragment(self._page())


def differences(stated: Any, own: Any, place: str = "", *, close: float = 1e-9) -> Iterator[str]:
    """The one comparison of a stored claim with its recomputed value, both as JSON data.

    Only the keys that both have are compared, since a later release may add or drop a field.
    """
    if isinstance(stated, dict) and isinstance(own, dict):
        for key in (key for key in stated if key in own):
            yield from differences(stated[key], own[key], f"{place}.{key}", close=close)
    elif isinstance(stated, list | tuple) and isinstance(own, list | tuple):
        if len(stated) != len(own):
            yield f"{place.lstrip('.')} as {len(stated)} items, but there are {len(own)}"
        for at, pair in enumerate(zip(stated, own, strict=False)):
            yield from differences(*pair, f"{place}[{at}]", close=close)
    elif stated != own and not (
        isinstance(stated, float)
        and isinstance(own, float)
        and math.isclose(stated, own, rel_tol=close)
    ):
        yield f"{place.lstrip('.')} as {stated!r:.200}, but it is {own!r:.200}"


def json_text(document: dict[str, Any]) -> str:
    """A result's JSON, as it is stored and printed."""
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def read_document(path: PathLike) -> dict[str, Any]:
    """The JSON object in a stored result."""

    def refuse(constant: str) -> None:
        raise ValueError(f"it holds {constant}")

    with reraise(f"{path} is not a genbound result, which is a JSON file or an --out folder"):
        document = json.loads(existing(path).read_bytes(), parse_constant=refuse)
    if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
        raise InputError(f"{path} is not a genbound result: it has no 'kind'.")
    return document


RECORD_FILE = "record.json"


@dataclass(frozen=True)
class Fingerprint:
    """What identifies an argument that is not stored."""

    of: Literal["rows", "file", "parameters", "nothing"]
    """Data is hashed by its decoded rows, a model by its file or else by its parameters."""
    sha256: str | None
    """`None` for what has no stable content, such as a Python function."""


@dataclass(frozen=True)
class Record:
    """The arguments of a call."""

    options: dict[str, JsonValue]
    """Those that are plain values."""
    inputs: dict[str, Fingerprint]
    """The data, the models and any code. `verify` must be given each again."""
    date: str | None = None
    """The day on which the call was made, as its maker's clock gave it."""


FOLDER_FILES = ("certificate.json", "study.json", RECORD_FILE)


def own_files(folder: Path, name: str) -> tuple[str, ...]:
    """The file of an earlier result of this kind, which a new one may replace.

    Any other file of that name is the user's, and a result of another kind must not be hidden.
    """
    for other in FOLDER_FILES:
        if other != name and _stored(folder / other):
            raise InputError(f"{folder} holds a {other}. Give each result a folder of its own.")
    return (name,) if _stored(folder / name) else ()


def companions(folder: Path) -> tuple[str, ...]:
    """The other files that a certificate or a study in this folder consists of."""
    tables = ("results.csv", "results.parquet") if _stored(folder / "study.json") else ()
    return (*_stored(folder / "certificate.json").get("files_sha256", ()), *tables)


def _stored(file: Path) -> dict[str, Any]:
    """The result in a file, or nothing if it holds none."""
    try:
        document = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return document if isinstance(document, dict) and "genbound_version" in document else {}


def result_file(path: PathLike) -> Path:
    """The file itself, or the result in the folder of a certificate, a study or a record."""
    found = existing(path)
    if not found.is_dir():
        return found
    settle(found)
    inside = [found / name for name in FOLDER_FILES if (found / name).is_file()]
    inside = [file for file in inside if file.name != RECORD_FILE] or inside  # A common name.
    if len(inside) != 1:
        both = "both " + " and ".join(file.name for file in inside)
        problem = both if inside else "neither " + " nor ".join(FOLDER_FILES)
        raise InputError(f"{path} holds {problem}. Name a result's file.")
    return inside[0]


@dataclass(frozen=True)
class Layer:
    """One affine layer, with its operator norm at its real input size."""

    name: str
    kind: str
    inputs: int
    outputs: int
    parameters: int
    norm_upper: float
    norm_lower: float
    singular_values: tuple[float, ...] = ()
    """Estimates, for drawing: evenly spaced in rank, from the largest to the smallest."""


@dataclass(frozen=True)
class Counts:
    """Errors on one sample. A tie is an error."""

    n: int
    errors: int
