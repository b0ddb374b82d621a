"""Warnings and assumptions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """A warning or an assumption. Only `code` is stable; `message` is for people."""

    code: str
    message: str
