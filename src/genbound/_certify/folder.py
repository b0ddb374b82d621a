"""A certificate's folder: writing it whole, and reading its files back."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genbound._base.errors import reraise
from genbound._base.files import OutputFolder, PathLike, output_folder
from genbound._certify import names
from genbound._certify.names import ForgedError
from genbound._results.result import json_text, own_files, read_document

_CHECKPOINT = ".checkpoint"


def sha256(content: bytes) -> str:
    """A file's hash, as the certificate records it."""
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class CertificateFolder:
    """A folder that this run holds, and in which a certificate replaces nothing of the user's."""

    held: OutputFolder

    def checkpoint(self, name: str) -> Path:
        """Where a long run keeps the progress of one of its steps."""
        return self.held.path / names.RESUME / (name + _CHECKPOINT)

    def write(self, certificate: dict[str, Any], files: Mapping[str, bytes]) -> None:
        """Put a certificate in the place of the earlier one, and drop the run's progress."""
        document = json_text(certificate)
        self.held.replace({**files, names.CERTIFICATE: document}, _earlier_files(self.held.path))
        resume = self.held.path / names.RESUME
        with suppress(OSError):  # The certificate is safe, and the user may keep files there.
            for file in (*resume.glob(f"*{_CHECKPOINT}"), *resume.glob(".*.partial")):
                file.unlink()
            resume.rmdir()


@contextmanager
def certificate_folder(
    path: PathLike, inputs: Iterable[object] = ()
) -> Iterator[CertificateFolder]:
    """Hold a folder for a certificate, unless one there would replace a file of the user's."""
    with output_folder(path, inputs) as held:
        held.check_free((names.CERTIFICATE, *names.ARTEFACTS), _earlier_files(held.path))
        yield CertificateFolder(held)


def _earlier_files(folder: Path) -> list[str]:
    """The certificate that stands in a folder, and those of its files that are as it left them."""
    if not own_files(folder, names.CERTIFICATE):
        return []
    listed = read_document(folder / names.CERTIFICATE).get("files_sha256") or {}
    there = [name for name in names.ARTEFACTS if name in listed and (folder / name).is_file()]
    return [names.CERTIFICATE, *(x for x in there if sha256(_content(folder / x)) == listed[x])]


def read_files(listed: Mapping[str, str], folder: Path) -> dict[str, bytes]:
    """The files that a certificate lists, each checked against its hash."""
    files = {}
    for name, digest in listed.items():
        if name not in names.ARTEFACTS:
            raise ForgedError(f"The certificate lists {name!r}, which is no file of a certificate.")
        if not (folder / name).is_file():
            raise ForgedError(f"{name} is missing from {folder}.")
        files[name] = _content(folder / name)
        if sha256(files[name]) != digest:
            raise ForgedError(f"{name} was changed: its hash is not the one in the certificate.")
    for name in (names.MODEL, names.SAMPLER):
        if name not in files and (folder / name).exists():
            raise ForgedError(f"{name} stands in {folder}, but the certificate does not list it.")
    return files


def _content(file: Path) -> bytes:
    with reraise(f"Cannot read {file}"):
        return file.read_bytes()
