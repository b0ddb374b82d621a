"""Hashes of rows and models: quick ones to find repeats, and SHA-256 for what records omit."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError, reraise
from genbound._base.files import existing, file_sha256
from genbound._data.labels import Array, label_text
from genbound._data.rows import Rows, is_numeric, is_sparse, is_table
from genbound._results.result import Fingerprint

NOTHING = Fingerprint("nothing", None)
_CACHED_VALUES = 2**16


def row_hashes(rows: Rows) -> NDArray[np.uint64]:
    """A hash of each row. Equal numbers hash alike in any dtype, and in an array or a table."""
    if isinstance(rows, dict | tuple):
        inputs = [rows[key] for key in sorted(rows, key=str)] if isinstance(rows, dict) else rows
        each = np.stack([row_hashes(part) for part in inputs], axis=1)
        return np.asarray(each @ (_keys(len(inputs)) | np.uint64(1)))
    if hasattr(rows, "iloc"):
        return _table_hashes(rows if rows.ndim == 2 else rows.to_frame())
    if is_sparse(rows):
        return _sparse_hashes(rows)
    if not is_numeric(rows):
        digests = b"".join(hashlib.blake2b(_bytes(row), digest_size=8).digest() for row in rows)
        return np.frombuffer(digests, np.uint64)
    flat = rows.reshape(len(rows), -1)
    hashes = _float32_hashes(flat)
    if flat.dtype.itemsize >= 4 and flat.dtype != np.float32:
        with np.errstate(all="ignore"):
            large = np.abs(flat) > 2**24
            if large.any():  # Times and identifiers differ in digits that float32 drops.
                hashes += _float32_hashes(np.where(large, flat - flat.astype(np.float32), 0))
    return hashes


def _bytes(row: object) -> bytes:
    if hasattr(row, "__array__") or hasattr(row, "__array_interface__"):
        row = np.asarray(row)
        if is_numeric(row):
            return row.tobytes()
        row = row.tolist()
    return repr(row).encode(errors="backslashreplace")


def _table_hashes(frame: Any) -> NDArray[np.uint64]:
    import pandas as pd

    numeric = np.array([dtype.kind in "biuf" for dtype in frame.dtypes])
    hashes = np.zeros(len(frame), np.uint64)
    if numeric.any():
        hashes += row_hashes(frame.loc[:, numeric].to_numpy(np.float64, na_value=np.nan))
    if not numeric.all():
        texts = frame.loc[:, ~numeric].astype(str)
        hashes += pd.util.hash_pandas_object(texts, index=False).to_numpy()
    return hashes


def _sparse_hashes(rows: Any) -> NDArray[np.uint64]:
    """As for the dense rows, since a zero adds nothing to the sum."""
    terms = _words(rows.data) * _keys(rows.shape[1])[rows.indices]
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
    return np.asarray(np.diff(sums[rows.indptr]))


def _words(values: Array) -> NDArray[np.uint64]:
    """Values rounded to float32, as words with the high half folded into the low half.

    Otherwise rows that differ only in signs and exponents would differ only in a sum's top bits.
    """
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32)
    rounded += 0.0  # −0.0 becomes 0.0
    words = rounded.view(np.uint32)
    words ^= words >> 16
    return words.astype(np.uint64)


def _float32_hashes(rows: Array) -> NDArray[np.uint64]:
    """The sum of key × word modulo 2⁶⁴ over each row, with fixed pseudo-random keys."""
    keys = _keys(rows.shape[1])
    hashes = np.empty(len(rows), np.uint64)
    step = max(1, _CACHED_VALUES // len(keys))
    for start in range(0, len(rows), step):
        words = _words(rows[start : start + step])
        hashes[start : start + step] = np.einsum("ij,j->i", words, keys)
    return hashes


@lru_cache(maxsize=8)
def _keys(width: int) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_128(b"genbound").digest(8 * width), "<u8")


def of_rows(chunks: Iterable[Rows]) -> Fingerprint:
    """A hash of decoded rows, in their order. It is the same in any format, dtype and chunking."""
    columns: dict[str, Any] = {}
    for chunk in chunks:
        for name, cells in _columns(chunk, ""):
            columns.setdefault(name, hashlib.sha256()).update(_encoded(cells))
    whole = repr([(name, column.hexdigest()) for name, column in columns.items()])
    return Fingerprint("rows", hashlib.sha256(whole.encode()).hexdigest())


def as_float32(frame: Any) -> Iterator[Any]:
    """The frames that a text file's may have been before it was saved, if they held float32.

    A float32 is saved in its shortest digits, which read back as a slightly different float64. A
    column of few digits, such as prices, may have had either type, so both are tried.
    """
    import pyarrow as pa

    short: list[str] = []
    long: list[str] = []
    for title, column in frame.items():
        if column.dtype == np.float64:
            with np.errstate(over="ignore"):
                values, narrow = column.to_numpy(), column.to_numpy().astype(np.float32)
            saved = pa.array(narrow).cast(pa.string()).cast(pa.float64()).to_numpy()
            if np.array_equal(saved, values, equal_nan=True):
                few_digits = np.array_equal(values.round(6), values, equal_nan=True)
                (short if few_digits else long).append(title)
    for titles in dict.fromkeys([tuple(long), (*long, *short)]):
        if titles:
            yield frame.astype(dict.fromkeys(titles, np.float32))


def of_model(model: Any) -> Fingerprint:
    """A hash of a model's file or folder, or of the parameters of a module or an estimator."""
    if isinstance(model, str | os.PathLike):
        if Path(model).suffix.lower() == ".onnx" and (beside := _weights_beside(Path(model))):
            return _of_files([Path(model), *beside], named=False)
        return of_file(model)
    if hasattr(model, "state_dict") or hasattr(model, "get_params"):
        state = model.state_dict() if hasattr(model, "state_dict") else model
        with suppress(TypeError, RecursionError):  # It may hold what cannot be pickled either.
            return Fingerprint("parameters", _of_object(state, ()).hex())
    return NOTHING


def of_file(path: str | os.PathLike[str]) -> Fingerprint:
    """A file's hash, as `sha256sum` gives it, or a hash of those of a folder's visible files."""
    found = Path(path).expanduser()
    if os.path.isdir(found):  # noqa: PTH112 - Path.is_dir raises on an overlong name
        return _of_files(sorted(x for x in found.glob("[!.]*") if x.is_file()), named=True)
    if not os.path.isfile(found):  # noqa: PTH113
        return NOTHING
    return Fingerprint("file", file_sha256(found))


def _of_files(files: list[Path], *, named: bool) -> Fingerprint:
    listed = repr([(file.name * named, of_file(file).sha256) for file in files])
    return Fingerprint("file", hashlib.sha256(listed.encode()).hexdigest())


def _weights_beside(path: Path) -> list[Path]:
    """The files in which an ONNX model keeps its weights, if not in itself."""
    import onnx

    with suppress(InputError), reraise(f"Cannot read {path}"):
        graph = onnx.load(existing(path), load_external_data=False).graph
        entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
        return sorted({path.parent / entry.value for entry in entries if entry.key == "location"})
    return []  # A damaged file has a hash too, and it differs.


def _columns(rows: Rows, name: str) -> Iterator[tuple[str, Rows]]:
    if isinstance(rows, dict | tuple):
        for key, part in rows.items() if isinstance(rows, dict) else enumerate(rows):
            yield from _columns(part, f"{name}/{key}")
    elif is_table(rows):
        yield from ((f"{name}/{title}", cells) for title, cells in rows.items())
    elif rows is not None:
        yield name, rows


def _encoded(cells: Rows) -> bytes:
    """Numbers as 64-bit floats; all else as text, each cell led by its length."""
    if is_sparse(cells):
        return b"".join(_encoded(row.indices) + b"|" + _encoded(row.data) for row in cells.tocsr())
    if hasattr(cells, "iloc"):
        if cells.dtype == "category":
            cells = cells.astype(object).infer_objects()
        if cells.dtype.kind == "f" or (cells.dtype.kind in "biu" and cells.hasnans):
            cells = cells.to_numpy(np.float64, na_value=np.nan)
        elif cells.dtype.kind in "biu":
            cells = np.asarray(cells)
        else:
            cells = cells.to_numpy(object, na_value=None)
    if is_numeric(cells) and (cells.dtype.kind in "bf" or np.abs(cells).max(initial=0) <= 2**53):
        floats = cells.astype("<f8") + 0.0  # −0.0 becomes 0.0
        return bytes(np.where(np.isnan(floats), np.nan, floats).tobytes())
    encoded = map(_cell, cells.tolist() if isinstance(cells, np.ndarray) else cells)
    return b"".join(b"%d:%b" % (len(cell), cell) for cell in encoded)


def _cell(cell: Any) -> bytes:
    if isinstance(cell, str):
        return cell.encode(errors="surrogatepass")
    if hasattr(cell, "__array__") or hasattr(cell, "__array_interface__"):
        return repr(np.shape(cell)).encode() + _encoded(np.ravel(cell))
    return cell if isinstance(cell, bytes) else label_text(cell).encode()


def _of_object(value: Any, inside: tuple[int, ...]) -> bytes:
    """A hash of what pickle would store, without what differs between equal objects.

    That is their sharing of parts, the order of sets, and the padding in arrays of records.
    """
    if id(value) in inside:
        return b"cycle"
    items: Iterable[Any]
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return hashlib.sha256(f"{value}".encode(errors="surrogatepass")).digest()
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(value).digest()
    if hasattr(value, "__qualname__"):  # A class or a function.
        items = [value.__qualname__]
    elif hasattr(value, "detach"):
        tensor = value.detach().cpu().to_dense()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor
        items = [(tensor.double() if tensor.is_floating_point() else tensor).numpy()]
    elif isinstance(value, np.ndarray):
        fields = [value[name] for name in value.dtype.names or ()]
        items = fields or [
            value.shape,
            value.tolist() if value.dtype.kind in "OT" else value.tobytes(),
        ]
    elif isinstance(value, Mapping | set | frozenset):
        members = value.items() if isinstance(value, Mapping) else value
        items = sorted(_of_object(member, (*inside, id(value))) for member in members)
    elif isinstance(value, list | tuple):
        items = value
    else:
        items = value.__reduce_ex__(4)
    digest = hashlib.sha256()
    for item in items:
        digest.update(_of_object(item, (*inside, id(value))))
    return digest.digest()
