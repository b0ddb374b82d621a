"""Writing files and folders whole or not at all, and never over an input.

A folder's new files are first written to a hidden folder inside it, and one rename of that folder
commits them. They then move into place. If the run dies among those moves, whoever opens the folder
next finishes them. The user's other files in the folder are never touched.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from genbound._base.errors import InputError, reraise, summary
from genbound._base.notes import keep_private

PathLike = str | os.PathLike[str]


_IN_USE: ContextVar[set[Path] | None] = ContextVar("in_use", default=None)
_RESULT_SUFFIXES = (".json", ".html", ".htm", ".tex", ".pdf")


@contextmanager
def guarding_inputs() -> Iterator[None]:
    """Inside the block, `check_outputs` also knows each file that was read, side files too."""
    token = _IN_USE.set(set())
    try:
        yield
    finally:
        _IN_USE.reset(token)


def in_use(path: Path) -> Path:
    """Note that this run needs `path` as it is, and return it."""
    if (files := _IN_USE.get()) is not None:
        files.add(path.absolute())
    return path


def existing(path: PathLike) -> Path:
    """Return `path` if something is there."""
    found = Path(path).expanduser()
    if not os.path.exists(found):  # noqa: PTH110 - Path.exists raises on an overlong name
        raise InputError(f"{path}: no such file or folder.")
    keep_private(found)
    return in_use(found)


def file_sha256(path: Path) -> str:
    """The SHA-256 of a file's bytes, as `sha256sum` gives it."""
    with reraise(f"Cannot read {path}"), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def check_outputs(*outputs: PathLike | None, inputs: Iterable[PathLike | None] = ()) -> None:
    """Before long work, refuse an output file that cannot be written or would replace an input."""
    sources = [Path(path).expanduser() for path in inputs if path is not None]
    sources += _IN_USE.get() or ()
    targets: set[Path] = set()
    for path in outputs:
        if path is None or path == "-":
            continue
        with reraise(f"Cannot write {path}"):
            target = Path(path).expanduser().resolve()
            if target in targets:
                raise InputError(f"Cannot write {path} twice. Give each output its own name.")
            targets.add(target)
            _check_writable(path, target, sources)


def _check_writable(path: PathLike, target: Path, sources: list[Path]) -> None:
    if target.exists():
        if not target.is_file():
            raise InputError(f"Cannot write {path}: it is not an ordinary file. Name a file.")
        # A folder of data may well hold last time's report.
        result = target.suffix.lower() in _RESULT_SUFFIXES
        if any(is_inside(target, x) for x in sources if not (result and x.is_dir())):
            raise InputError(f"Cannot write {path}: it is one of the inputs. Choose another name.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir():
        raise InputError(f"Cannot write {path}: {folder} is not a folder.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: no permission to write in {folder}.")


def write_output(path: PathLike, content: str | bytes) -> None:
    """Write a file that the user named, unless this run has read it or made it for another end."""
    content, target = content.encode() if isinstance(content, str) else content, Path(path)
    with reraise(f"Cannot write {path}"):
        there = target.is_file() and target.stat().st_size == len(content)
        if there and target.read_bytes() == content:
            return
    check_outputs(path)
    write_file(path, content)


def is_inside(file: PathLike, source: PathLike) -> bool:
    """Whether writing `file` would replace the input `source`, or a file in that input folder."""
    target, source = Path(file).expanduser().resolve(), Path(source).expanduser()
    if not target.exists() or not os.path.exists(source):  # noqa: PTH110
        return False
    return any(map(source.samefile, (target, *target.parents)))


def write_file(path: PathLike, content: str | bytes, shown_as: PathLike | None = None) -> None:
    """Write a file whole or not at all, even on Ctrl-C, creating its folder. Text is UTF-8."""
    with _staged(path, content, shown_as) as (partial, target):
        partial.replace(target)


def write_pair(first: tuple[PathLike, bytes], second: tuple[PathLike, bytes]) -> None:
    """Replace two files together. A kill can leave the second alone, but never a mixed pair."""
    with (
        _staged(*first) as (partial, target),
        _staged(*second) as (last_partial, last),
        _staged(first[0], b"") as (earlier, _),
    ):
        existed = target.exists()
        try:
            if existed:
                target.replace(earlier)
            last_partial.replace(last)
        finally:
            if not last_partial.exists():
                partial.replace(target)
            elif existed and not target.exists():
                earlier.replace(target)


@contextmanager
def _staged(
    path: PathLike, content: str | bytes, shown_as: PathLike | None = None
) -> Iterator[tuple[Path, Path]]:
    """A hidden file with this content, and the file beside it that it is to replace."""
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not an ordinary file.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as stream:
                stream.write(content.encode() if isinstance(content, str) else content)
                stream.flush()
                os.fsync(stream.fileno())
            yield partial, target
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {shown_as or path}: {summary(error)}.") from error


_LOCK, _STAGED, _COMMITTED, _STALE = ".genbound.lock", ".staged", ".committed", ".stale.json"


@dataclass(frozen=True)
class OutputFolder:
    """A folder that this run alone may write in."""

    path: Path
    inputs: tuple[PathLike, ...]

    def check_free(self, names: Iterable[str], ours: Collection[str]) -> None:
        """Refuse to write `names` over an input, or over a file that is not among `ours`.

        `ours` are the files that the result now in the folder lists as its own.
        """
        for name in names:
            file = self.path / name
            if any(is_inside(file, source) for source in self.inputs):
                raise InputError(f"Cannot write {file}: it is an input. Choose another folder.")
            if os.path.lexists(file) and (name not in ours or file.is_dir()):
                raise InputError(
                    f"{file} is not part of an earlier result, and would be replaced. Move it, or "
                    "choose another folder."
                )

    def replace(self, files: Mapping[str, str | bytes], ours: Collection[str]) -> None:
        """Put `files` in the place of the earlier result's files, `ours`."""
        self.check_free({*files, *ours}, ours)
        staged = self.path / _STAGED
        with _writing(self.path):
            try:
                write_file(staged / _STALE, json.dumps(sorted(set(ours) - set(files))))
                for name, content in files.items():
                    write_file(staged / name, content, shown_as=self.path / name)
                staged.replace(self.path / _COMMITTED)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
            _finish(self.path)
        for name in files:
            in_use(self.path / name)


@contextmanager
def output_folder(path: PathLike, inputs: Iterable[object] = ()) -> Iterator[OutputFolder]:
    """Create the folder and hold it until the block ends. Only paths count as `inputs`."""
    folder = Path(path).expanduser()
    sources = tuple(x for x in inputs if isinstance(x, str | os.PathLike))
    with _writing(folder):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{path} is a file, and a folder is needed.")
        folder.mkdir(parents=True, exist_ok=True)
    with _held(folder, wait=0):
        with _writing(folder):
            shutil.rmtree(folder / _STAGED, ignore_errors=True)
            _finish(folder)
        yield OutputFolder(folder, sources)


def settle(folder: Path) -> None:
    """Before a folder is read, finish the replacement that a killed run left half done."""
    if os.path.isdir(folder / _COMMITTED):  # noqa: PTH112 - Path.is_dir raises on an overlong name
        with _held(folder, wait=10), _writing(folder):
            _finish(folder)


@contextmanager
def _held(folder: Path, wait: float) -> Iterator[None]:
    lock = FileLock(folder / _LOCK)
    with _writing(folder):
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            raise InputError(
                f"Another run is writing in {folder}. Wait for it, or choose another folder."
            ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {summary(error)}.") from error


def _finish(folder: Path) -> None:
    committed = folder / _COMMITTED
    if not committed.is_dir():
        return
    if (committed / _STALE).exists():
        for file in committed.iterdir():
            if file.name != _STALE:
                file.replace(folder / file.name)
        stale = json.loads((committed / _STALE).read_bytes())
        for file in folder.iterdir():
            if file.name in stale:
                file.unlink()
    shutil.rmtree(committed)
