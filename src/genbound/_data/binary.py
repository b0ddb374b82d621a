"""IDX and .npz files. Headers are checked against the files' sizes, and values are streamed."""

import gzip
import math
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from genbound._base.errors import InputError, blame
from genbound._base.files import in_use
from genbound._base.notes import Note
from genbound._base.options import DataOptions
from genbound._base.text import listing
from genbound._data.arrays import choose_arrays
from genbound._data.labels import Array, flat_labels
from genbound._data.rows import check_expansion, check_size, chunk_rows
from genbound._data.source import Sample, check_counts, numbered_row, with_labels

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


@dataclass(frozen=True)
class _Stored:
    """An array that stands `offset` bytes into a stream."""

    name: str
    open: Callable[[], AbstractContextManager[Any]]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool = False

    @property
    def size(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def check(self, held: int) -> None:
        if held != self.size:
            amount = "more" if held > self.size else f"only {held:,}"
            raise InputError(
                f"{self.name} is truncated or damaged: its header claims {self.size:,} bytes "
                f"(shape {self.shape}), but it holds {amount}."
            )
        if not self.shape:
            raise InputError(f"{self.name} is a single value, not one row per example.")
        check_size(self.name, self.shape[0], self.shape[1:])

    def pieces(self) -> Iterator[Array]:
        n, shape = self.shape[0], self.shape[1:]
        # In Fortran order every row is spread over the whole file.
        step = n if self.fortran else chunk_rows(shape)
        with blame(f"{self.name} is truncated or damaged"), self.open() as stream:
            stream.read(self.offset)
            for start in range(0, n, step):
                rows = min(step, n - start)
                data = stream.read(rows * math.prod(shape) * self.dtype.itemsize)
                if start + rows == n:
                    stream.read(1)  # Reaching the end verifies the checksum.
                piece = np.frombuffer(data, self.dtype)
                yield piece.reshape((rows, *shape), order="F" if self.fortran else "C")


def _sample(name: str, x: _Stored, y: _Stored | None, notes: tuple[Note, ...] = ()) -> Sample:
    if x.dtype.kind not in "biuf":
        raise InputError(f"{x.name} must hold real numbers, not {x.dtype}.")
    labels = None
    if y is not None:
        check_counts(name, x.shape[0], y.shape[0])
        labels = flat_labels(np.concatenate(list(y.pieces())), name, numbered_row)
    return Sample(
        name, x.shape[0], x.shape[1:], lambda: with_labels(x.pieces(), labels), labels, notes=notes
    )


def read_npz(path: Path, options: DataOptions, labelled: bool, main: bool) -> Sample:
    """The arrays `x` and, if `labelled`, `y` of an .npz file. Nothing is unpickled."""
    with blame(f"{path} is truncated, or is not an .npz file"), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        x_key, y_key = choose_arrays(str(path), list(members), options, labelled, main)
        x = _npy(path, x_key, members.pop(x_key))
        y = None if y_key is None else _npy(path, y_key, members.pop(y_key))
    message = f"The arrays {listing(members)} of {path} were not read."
    unused = members and labelled and options.get("sheet") is None
    return _sample(str(path), x, y, (Note("unused-arrays", message),) if unused else ())


def _npy(path: Path, key: str, member: zipfile.ZipInfo) -> _Stored:
    name = f"{key} in {path}"

    @contextmanager
    def opened() -> Iterator[Any]:
        with zipfile.ZipFile(path) as archive, archive.open(member.filename) as stream:
            yield stream

    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f"{name} is not compressed as numpy.savez_compressed would. Save it so.")
    check_expansion(name, min(member.compress_size, path.stat().st_size), member.file_size)
    with opened() as stream:
        first = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        stored = _Stored(name, opened, stream.tell(), shape, dtype, fortran)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds Python objects, and loading those could run code. Save it as numbers "
            f"or strings, as with {key}.astype(float) or {key}.astype(str)."
        )
    stored.check(member.file_size)
    return stored


def is_idx(path: Path) -> bool:
    """Whether a file begins as an IDX file does."""
    with blame(f"Cannot read {path}"), _open_idx(path) as stream:
        magic = stream.read(4)
    return len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_TYPES


def read_idx(path: Path, labelled: bool) -> Sample:
    """An IDX images file, with the labels file that stands beside it."""
    x = _idx(path)
    if len(x.shape) == 1:
        raise InputError(f"{path} is an IDX labels file. Give the images file beside it.")
    if not labelled:
        return _sample(str(path), x, None)
    stem = re.sub(r"idx\d", "idx1", path.name.removesuffix(".gz"))
    stem = "labels".join(stem.rsplit("images", 1))
    names = [f"{stem}.gz", stem] if path.suffix == ".gz" else [stem, f"{stem}.gz"]
    for labels in map(path.with_name, names):
        if "images" in path.name and labels.is_file():
            return _sample(str(path), x, _idx(in_use(labels)))
    expected = names[0] if "images" in path.name else "named with 'labels' in place of 'images'"
    raise InputError(f"{path} needs its labels file beside it, {expected}.")


def _open_idx(path: Path) -> AbstractContextManager[Any]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _idx(path: Path) -> _Stored:
    if not is_idx(path):
        raise InputError(f"{path} is not an IDX file.")
    with blame(f"{path} is truncated or damaged"), _open_idx(path) as stream:
        _, _, kind, rank = stream.read(4)
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        dtype = np.dtype(_IDX_TYPES[kind])
        stored = _Stored(str(path), lambda: _open_idx(path), 4 + 4 * rank, shape, dtype)
        held = path.stat().st_size
        if isinstance(stream, gzip.GzipFile):
            check_expansion(str(path), held, stored.size)
            # A gzip file ends with its size modulo 2³². Only if that disagrees is it unpacked here.
            agrees = _last_word(path) == stored.size % 2**32
            held = stored.size if agrees else stream.seek(stored.size + 1)
    stored.check(held)
    return stored


def _last_word(path: Path) -> int:
    with path.open("rb") as stream:
        stream.seek(-4, 2)
        return int.from_bytes(stream.read(4), "little")
