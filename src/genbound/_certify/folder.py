"""A certificate's folder: writing it whole, and reading its files back."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from genbound._base.errors import InputError, blame
from genbound._base.files import OutputFolder, PathLike, output_folder, settle
from genbound._certify import names
from genbound._certify.certificate import Certificate
from genbound._certify.names import ForgedError
from genbound._results.result import json_text, read_document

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

    def write(self, certificate: Certificate, files: Mapping[str, bytes]) -> None:
        """Put a certificate in the place of the earlier one, and drop the run's progress."""
        document = json_text(certificate.to_dict())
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
    try:
        listed = _read(folder / names.CERTIFICATE).files_sha256
    except InputError:  # There is none, or the file of that name is something else.
        return []
    there = [name for name in names.ARTEFACTS if name in listed and (folder / name).is_file()]
    return [names.CERTIFICATE, *(x for x in there if sha256(_content(folder / x)) == listed[x])]


def load_certificate(path: PathLike) -> Certificate:
    """The certificate in a folder or a JSON file. Its other files are read when first needed."""
    file = Path(path).expanduser()
    if not file.is_dir():
        settle(file.parent)
        return _read(file)
    settle(file)
    return _read(file / names.CERTIFICATE)


def read_files(certificate: Certificate, folder: Path) -> dict[str, bytes]:
    """The files that a certificate lists, each checked against its hash."""
    files = {}
    for name, digest in certificate.files_sha256.items():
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


def _read(file: Path) -> Certificate:
    return Certificate._from_dict(read_document(file), file)


def _content(file: Path) -> bytes:
    with blame(f"Cannot read {file}"):
        return file.read_bytes()
