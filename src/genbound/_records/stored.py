"""Stored results: strict JSON with a kind and a format version, to and from frozen dataclasses."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Self, cast

from pydantic import TypeAdapter, ValidationError

from genbound._base.errors import InputError, blame
from genbound._base.files import PathLike, existing

_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


class Stored:
    """Base of every stored dataclass. Each also has a `genbound_version` field."""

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
            return cast(Self, _adapter(cls).validate_python(document))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise InputError(f"{source} is damaged at {place}: {first['msg']}.") from error


def json_text(document: dict[str, Any]) -> str:
    """A result's JSON, as it is stored and printed."""
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def read_document(path: PathLike) -> dict[str, Any]:
    """The JSON object in a stored result."""

    def refuse(constant: str) -> None:
        raise ValueError(f"it holds {constant}")

    with blame(f"{path} is not a genbound result"):
        document = json.loads(existing(path).read_bytes(), parse_constant=refuse)
    if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
        raise InputError(f"{path} is not a genbound result: it has no 'kind'.")
    return document
