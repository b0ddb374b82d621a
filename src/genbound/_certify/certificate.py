"""What `certify` returns, and the folder that stores it."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, cast

from genbound._base.errors import InputError, reraise
from genbound._base.files import OutputFolder, PathLike, file_sha256, output_folder
from genbound._base.notes import Note, asking
from genbound._certify.page import certificate_page
from genbound._certify.recipe import (
    CertificateRecipe,
    File,
    Neighbour,
    Part,
    Rules,
    Setting,
)
from genbound._results.page import Page
from genbound._results.result import (
    Counts,
    Fingerprint,
    Result,
    json_text,
    own_files,
    read_document,
    result_file,
)
from genbound.theory._guarantee import Guarantee, Spent

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from genbound._certify.predicting import StoredPredictor


@dataclass(frozen=True, kw_only=True, repr=False)
class Certificate(Result):
    """With probability 1 − `delta` over the sample, `predict` errs on at most `value` of new data.

    `statement` says so in plain words, with all that is assumed.
    """

    kind: ClassVar[str] = "certificate"
    format: ClassVar[int] = 2

    genbound_version: str
    method: str
    value: float
    delta: float
    n: int
    """The rows that the bound counts, or their groups."""
    predictor: Literal["deterministic", "stochastic"]
    vacuous: bool
    """Whether `value` is no better than guessing, 1 − 1/k."""
    statement: str
    """A paragraph in plain words: which predictor is certified, and what is assumed."""
    classes: int
    baseline_error: float
    """The error of always guessing the commonest class."""
    empirical_error: float
    """The share of errors that the bound starts from."""
    test: Counts | None
    neighbour: Neighbour | None = None
    terms: dict[str, float]
    deltas: tuple[Spent, ...]
    split: tuple[Part, ...]
    checked: tuple[str, ...]
    """What `verify` recomputes."""
    assumptions: tuple[Note, ...]
    warnings: tuple[Note, ...]
    assumed: tuple[Note, ...] = ()
    """The refusals that the user overrode with `assume`."""
    recipe: CertificateRecipe
    data_sha256: str
    """Of the decoded values and labels, in row order."""
    files_sha256: dict[str, str]
    """Of each file beside `certificate.json`."""
    guarantees: tuple[Guarantee, ...] = ()
    label: str | None = None
    """The name of the column that is predicted, if the data gave it one."""
    settings: dict[str, Setting] = field(default_factory=dict)
    """What genbound chose where the user did not, such as the number of Monte Carlo passes."""
    rules: Rules | None = None
    """`None` in format 1, which stored neither these nor `settings`."""

    model_fingerprint: Fingerprint | None = None
    """What identifies the user's own model, where `verify` may be given it."""
    require: float | None = None

    # These are unannotated, so that they are no fields.
    _folder = cast("Path | None", None)
    _predictor = cast("StoredPredictor | None", None)

    @property
    def passed(self) -> bool | None:
        """Whether the bound is at most `require`. `None` if nothing was required."""
        return None if self.require is None else self.value <= self.require

    @property
    def model(self) -> Any:
        """The model that `fit` returned, or the fitted estimator. `None` after `load`."""
        return None if self._predictor is None else self._predictor.model

    def predict(
        self, x: Any, seed: int | None = None, *, trust: bool = False, **inputs: Any
    ) -> "NDArray[Any]":
        """The label of each row of `x`, which is given as the training data was stored.

        Labels come back as integers or booleans if they all are, and otherwise as text.

        Args:
            x: An array, a tensor, a frame or a path.
            seed: A stochastic predictor draws fresh weights for each row of each call. With a
                seed they follow from it, the row and its place in `x`, and so repeat.
            trust: Whether to unpickle an estimator that was loaded from a folder, which runs code.
            **inputs: For a predictor that is not in the certificate's folder: your own `model`,
                or `train` and whatever else `verify` needs to rebuild it. Give them once.
        """
        from genbound._certify.predicting import StoredPredictor

        predictor = self._predictor
        if inputs.keys() - {"model"}:
            from genbound._certify.recompute import rebuilt_predictor  # Imports torch.

            predictor = rebuilt_predictor(self, inputs | {"trust": trust})
        elif predictor is None or inputs:
            predictor = StoredPredictor(self, self._files, inputs.get("model"))
        object.__setattr__(self, "_predictor", predictor)
        with asking([note.code for note in self.assumed]):
            return predictor.predict(x, seed, trust)

    def save(self, path: PathLike) -> None:
        """Write the folder that `verify` checks, or a view such as `.json`, `.html` or `.md`."""
        if Path(path).suffix.lower() in (".json", ".html", ".md", ".tex", ".pdf"):
            super().save(path)
            return
        _ = self._files  # Damaged files are refused before the folder is made.
        with certificate_folder(path) as folder:
            self._write(folder)

    def _write(self, folder: OutputFolder) -> None:
        """Take the place of the folder's earlier certificate, and drop the run's progress."""
        files = {**self._files, File.CERTIFICATE: json_text(self.to_dict()).encode()}
        folder.replace(files, _earlier_files(folder.path))
        resume = folder.path / File.RESUME
        with suppress(OSError):  # The certificate is safe, and the user may keep files there.
            for file in (*resume.glob("*.checkpoint"), *resume.glob(".*.partial")):
                file.unlink()
            resume.rmdir()

    def to_dict(self) -> dict[str, Any]:
        """The certificate as strict JSON data, in the format that it was issued in."""
        return super().to_dict() | {"format": self.format if self.rules else 1}

    @classmethod
    def _from_dict(cls, document: dict[str, Any], source: PathLike) -> Self:
        is_format_1 = document.get("format") == 1
        current = document | {"format": cls.format} if is_format_1 else document
        found = super()._from_dict(current, source)
        if is_format_1 and not found.guarantees:
            stated = {name: getattr(found, name) for name in ("value", "n", "delta")}
            claim = Guarantee(metric="error", estimate=found.empirical_error, **stated)
            found = replace(found, guarantees=(claim,))
        object.__setattr__(found, "_folder", Path(source).absolute().parent)
        return found

    @cached_property
    def _files(self) -> dict[str, bytes]:
        """The files that it lists, each checked against its hash."""
        folder, files = self._folder, {}
        if folder is None:
            raise InputError("This certificate has no files. Load it from its folder.")
        for name, digest in self.files_sha256.items():
            if name not in File.ARTEFACTS:
                raise InputError(f"The listed file {name!r} is no file of a certificate.")
            if not (folder / name).is_file():
                raise InputError(f"{name} is missing from {folder}.")
            with reraise(f"Cannot read {folder / name}"):
                files[name] = (folder / name).read_bytes()
            if hashlib.sha256(files[name]).hexdigest() != digest:
                raise InputError(f"{name} was changed: its hash differs from the certificate's.")
        for name in (File.MODEL, File.SAMPLER):
            if name not in files and (folder / name).exists():
                raise InputError(f"{name} is in {folder}, but the certificate does not list it.")
        return files

    def _page(self) -> Page:
        return certificate_page(self)


def load_certificate(path: PathLike) -> Certificate:
    """The certificate in a folder or a JSON file. Its other files are read when first needed."""
    file = result_file(path)
    return Certificate._from_dict(read_document(file), file)


@contextmanager
def certificate_folder(path: PathLike, inputs: Iterable[object] = ()) -> Iterator[OutputFolder]:
    """Hold a folder for a certificate, unless one there would replace a file of the user's."""
    with output_folder(path, inputs) as held:
        held.check_free((File.CERTIFICATE, *File.ARTEFACTS), _earlier_files(held.path))
        yield held


def _earlier_files(folder: Path) -> list[str]:
    """The certificate that stands in a folder, and those of its files that are as it left them."""
    if not own_files(folder, File.CERTIFICATE):
        return []
    listed = read_document(folder / File.CERTIFICATE).get("files_sha256") or {}
    there = [name for name in File.ARTEFACTS if name in listed and (folder / name).is_file()]
    return [File.CERTIFICATE, *(x for x in there if file_sha256(folder / x) == listed[x])]
