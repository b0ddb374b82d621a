"""What files and folders hold: text, a workbook's sheet, arrays, Parquet parts or images.

An array's header is checked against the file's size, and its values are streamed. Leaving out a
file of a folder could change a bound, so only hidden files and well-known side files are skipped.
"""

import gzip
import math
import os
import re
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from genbound._base.errors import InputError, argument, reraise
from genbound._base.files import in_use
from genbound._base.notes import Note, doubt
from genbound._base.options import DataOptions
from genbound._base.progress import track
from genbound._base.text import listing, quote, tidy
from genbound._data.labels import Array, flat_labels
from genbound._data.rows import (
    GIB,
    MAX_TABLE_BYTES,
    MAX_VALUES,
    Sample,
    check_counts,
    check_expansion,
    check_size,
    choose_arrays,
    chunk_rows,
    numbered_row,
    with_labels,
)

_SIDE_FILE = re.compile(
    r"(?i)thumbs\.db|desktop\.ini|icon\r|(readme|licen[cs]e|notice)(\.rst)?|metadata\.parquet"
    r"|_(success|(common_)?metadata|(started|committed)_.*)|.*\.(txt|md|csv|jsonl?|xml|ya?ml|xmp)"
)
_SPLIT = re.compile(
    r"(?i)(?:.*[ _=-])?(train|test|val|dev|eval|holdout)(?:ing|id|idation)?(?:[ _.-].*|\d*)"
)
_MAX_DEPTH = 32
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

_IMAGE = re.compile(
    r"(?i).*\.(a?png|jpe?g|jpe|jfif|pjpe?g|bmp|dib|gif|tiff?|webp|p[bgnp]m|avif|jp2)|[^.]*"
)
_FORMATS = ("PNG", "JPEG", "BMP", "DIB", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_GREY, _DEEP = {"1", "L", "LA"}, {"I", "I;16", "I;16B", "I;16L", "F"}
_ORIENTATION = 0x0112  # The number of the EXIF tag that says how to turn a photograph.


def _open(path: Path) -> AbstractContextManager[Any]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def read_utf8(path: Path, encoding: str | None) -> bytes:
    """A text file, plain or gzipped, as UTF-8 without a byte-order mark."""
    pieces: list[bytes] = []
    with reraise(f"Cannot read {path}"), _open(path) as stream:
        stored = path.stat().st_size
        while piece := stream.read(2**26):
            pieces.append(piece)
            check_expansion(str(path), stored, size := sum(map(len, pieces)))
            if max(stored, size) > MAX_TABLE_BYTES:
                raise InputError(
                    f"{path} holds over {MAX_TABLE_BYTES // GIB} GiB, the limit for "
                    "text tables. Save it as Parquet or .npz, which are streamed."
                )
    data = b"".join(pieces)
    if encoding is None and data.isascii() and b"\0" not in data[:8]:
        return data
    with reraise(f"Cannot read {path}"), suppress(UnicodeError):
        text = data.decode(encoding or "utf-8").removeprefix("\ufeff")
        if "\0" not in text[:8]:  # UTF-16 often passes for UTF-8 with these between letters.
            return text.encode()
    raise InputError(
        f"{path} is not {encoding or 'UTF-8'} text. Name its encoding, as in "
        f"{argument('encoding', 'cp1252')} or {argument('encoding', 'utf-16')}, or save it as "
        "'CSV UTF-8'."
    )


def read_sheet(path: Path, sheet: str | None, main: bool) -> list[list[Any]]:
    """The rows of `sheet`, or of the only sheet with a table. Formulas give their saved values."""
    import openpyxl

    with reraise(f"{path} is truncated, or is not an .xlsx workbook"), path.open("rb") as file:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        check_expansion(str(path), path.stat().st_size, unpacked)
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # About styles.
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            rows = list(_sheet_rows(_choose_sheet(path, book.worksheets, sheet, main)))
    width = max(map(len, rows), default=0)
    if width * len(rows) > MAX_VALUES:
        raise InputError(
            f"{path} spans {width * len(rows):,} cells; the limit is {MAX_VALUES:,}. "
            "Remove stray cells, or save the table as CSV."
        )
    return [row + [None] * (width - len(row)) for row in rows]


def _choose_sheet(path: Path, sheets: list[Any], wanted: str | None, main: bool) -> Any:
    if named := [sheet for sheet in sheets if sheet.title.casefold() == str(wanted).casefold()]:
        return named[0]
    filled = [sheet for sheet in sheets if any(_sheet_rows(sheet))]
    tables = [sheet for sheet in filled if not _is_prose(sheet)] or filled or sheets[:1]
    hidden = [sheet.title for sheet in tables if sheet.sheet_state != "visible"]
    if len(tables) > 1 or hidden or (wanted is not None and main):
        raise InputError(
            f"{path} has the sheets {listing(sheet.title for sheet in filled)}"
            + (f" (hidden: {listing(hidden)})" if hidden else "")
            + f". Choose one of them with {argument('sheet')}."
        )
    return tables[0]


def _is_prose(sheet: Any) -> bool:
    """Whether a sheet, such as a cover, is short and lacks even two rows of two cells."""
    rows = list(islice(filter(None, _sheet_rows(sheet)), 20))
    return len(rows) < 20 and sum(len(row) - row.count(None) > 1 for row in rows) < 2


def _sheet_rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # Some programs state a sheet's size wrongly, and rows would be lost.
    for values in sheet.iter_rows(values_only=True):
        row = list(values)
        while row and row[-1] in (None, ""):
            row.pop()
        yield row


@dataclass(frozen=True)
class _Stored:
    """An array whose values begin `offset` bytes into a stream."""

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
        """Refuse a header that does not match the `held` bytes of its stream."""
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
        with reraise(f"{self.name} is truncated or damaged"), self.open() as stream:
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
    with reraise(f"{path} is truncated, or is not an .npz file"), zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        x_key, y_key = choose_arrays(str(path), list(members), options, labelled, main)
        x = _npy(path, x_key, members.pop(x_key))
        y = None if y_key is None else _npy(path, y_key, members.pop(y_key))
    message = f"The arrays {listing(members)} of {path} were not read."
    unused = members and labelled and options.get("sheet") is None
    return _sample(str(path), x, y, (Note("unused-arrays", message),) if unused else ())


def _npy(path: Path, key: str, member: zipfile.ZipInfo) -> _Stored:
    name = f"{key} in {path}"

    def opened() -> Any:
        with zipfile.ZipFile(path) as archive:  # Its file stays open until the member is closed.
            return archive.open(member.filename)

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
    with reraise(f"Cannot read {path}"), _open(path) as stream:
        magic = stream.read(4)
    return len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_TYPES


def read_idx(path: Path, labelled: bool) -> Sample:
    """An IDX images file, with the labels file beside it."""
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


def _idx(path: Path) -> _Stored:
    if not is_idx(path):
        raise InputError(f"{path} is not an IDX file.")
    with reraise(f"{path} is truncated or damaged"), _open(path) as stream:
        _, _, kind, rank = stream.read(4)
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        dtype = np.dtype(_IDX_TYPES[kind])
        stored = _Stored(str(path), lambda: _open(path), 4 + 4 * rank, shape, dtype)
        held = path.stat().st_size
        if isinstance(stream, gzip.GzipFile):
            check_expansion(str(path), held, stored.size)
            # A gzip file ends with its size modulo 2³². Only if that disagrees is it unpacked here.
            with path.open("rb") as packed:
                packed.seek(-4, os.SEEK_END)
                agrees = int.from_bytes(packed.read(), "little") == stored.size % 2**32
            held = stored.size if agrees else stream.seek(stored.size + 1)
    stored.check(held)
    return stored


def _files(folder: Path, parts: str = "") -> Iterator[str]:
    """The relative path of each file below `folder` that may hold data, in a fixed order."""
    if parts.count("/") > _MAX_DEPTH:
        raise InputError(f"{folder} links back to itself, or lies over {_MAX_DEPTH} folders deep.")
    with reraise(f"Cannot read {folder}"), os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: (tidy(entry.name), entry.name))
        folders = {entry.name for entry in entries if entry.is_dir()}
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.name in folders:
            yield from _files(Path(entry), f"{parts}{entry.name}/")
        elif not _SIDE_FILE.fullmatch(entry.name):
            yield parts + entry.name


def parquet_parts(path: Path) -> list[Path]:
    """A Parquet file, or the parts in a folder in the order that pandas reads them. Else none."""
    if path.is_file():
        return [path] if _is_parquet(path) else []
    if (path / "_delta_log").exists():
        raise InputError(
            f"{path} is a Delta table, whose files may hold deleted rows. Export it as Parquet."
        )
    first = next(_files(path), None)
    if first is None or not (_is_parquet(path / first) or any(path.glob("[!._]*.parquet"))):
        return []
    # pandas skips the names that begin with an underscore, such as Spark's _temporary.
    files = sorted((file for file in _files(path) if "/_" not in f"/{file}"), key=Path)
    if not any(_is_parquet(path / file) for file in files):
        return []
    splits = {
        x[1].lower(): file for file in files for x in map(_SPLIT.fullmatch, file.split("/")) if x
    }
    if len(splits) > 1:
        doubt(
            "several-splits",
            f"{path} holds the splits {listing(splits)}, which would be read as one table.",
            "Give the file or folder of one of them.",
        )
    tables = [x for x in path.rglob("[!._]*") if x.suffix.lower() in (".csv", ".jsonl")]
    if tables:
        raise InputError(f"{path} holds Parquet files and also {tables[0]}. Move one kind away.")
    return [path / file for file in files]


def _is_parquet(path: Path) -> bool:
    if (named := path.suffix.lower() in (".parquet", ".pq")) or not path.is_file():
        return named
    with reraise(f"Cannot read {path}"), path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"


def read_images(folder: Path, rotate: str | None, labelled: bool) -> Sample:
    """Images as (C, H, W), in the order of their paths. Nothing is resized.

    Chunks are arrays if the images have one size, and otherwise lists of arrays. Unless
    `labelled`, images may be anywhere below `folder`.
    """
    found = list(_files(folder))
    files = [x for x in found if ("/" in x or not labelled) and _IMAGE.fullmatch(x.split("/")[-1])]
    stray = sorted(set(found).difference(files))
    if not files:
        example = folder / "cat" / "1.png"
        lacks = f"class folders of images, as in {example}" if labelled else "images"
        holds = f" It holds {listing(stray, 5)}." if stray else ""
        raise InputError(f"{folder} has no {lacks}, and no Parquet files.{holds}")
    _check_no_splits(folder, files)
    if stray:
        doubt(
            "stray-files",
            f"{len(stray):,} of the files in {folder} would be left out, as they are in no class "
            "folder or in no image format that genbound reads.",
            f"They are {listing(stray, 5)}. Convert them or move them.",
        )
    sizes, mode, notes = _read_headers(folder, files, rotate)
    width, height = next(iter(sizes))
    shape = (3 if mode == "RGB" else 1, height, width)
    labels = np.array([file.partition("/")[0] for file in files]) if labelled else None

    def decode(file: str) -> Array:
        with _opened(folder / file) as image:
            largest = _largest_value(image)
            picture = upright(image, rotate, str(folder / file))
            pixels = np.asarray(picture, np.float32) if mode == "F" else picture.convert(mode)
            pixels = np.asarray(pixels)
        if largest is not None:  # Pillow stretches a PGM or PPM file's values to 8 or 16 bits.
            stretch = (255 if largest < 256 else 65535) / largest
            pixels = np.rint(pixels / stretch).astype(pixels.dtype)
        return pixels.transpose(2, 0, 1) if mode == "RGB" else pixels[None]

    def pieces() -> Iterator[Array | list[Array]]:
        step = min(64, chunk_rows((shape[0], max(w * h for w, h in sizes))))
        for start in range(0, len(files), step):
            pictures = [decode(file) for file in files[start : start + step]]
            yield np.stack(pictures) if len(sizes) == 1 else pictures

    both = " but ".join(f"{quote(at)} is {w} × {h}" for (w, h), at in [*sizes.items()][:2])
    uneven = (
        f"The images in {folder} differ in size: {both}. Resize them as in training, or pass a "
        "Dataset that does."
    )
    return Sample(
        str(folder),
        len(files),
        shape,
        lambda: with_labels(pieces(), labels),
        labels,
        layout="nchw",
        decoded=True,
        notes=tuple(notes),
        place=lambda row: quote(files[row]),
        uneven=uneven if len(sizes) > 1 else None,
    )


def upright(x: Any, rotate: str | None, name: str) -> Any:
    """Pillow's pictures, alone or in a list, turned as `rotate` says and in plain colours.

    NumPy would read a palette's indices or CMYK's inks as if they were pixels.
    """
    if isinstance(x, list | tuple) and x and hasattr(x[0], "getexif"):
        return [upright(picture, rotate, name) for picture in x]
    if not hasattr(x, "getexif"):
        return x
    from PIL import ImageOps

    if _orientation(x, rotate, name) != 1:
        x = ImageOps.exif_transpose(x)
    if x.mode in ("P", "PA"):
        return x.convert("RGBA").convert("RGB")
    if x.mode in ("1", "CMYK", "YCbCr", "HSV", "LAB"):
        return x.convert("L" if x.mode == "1" else "RGB")
    return x


def _orientation(picture: Any, rotate: str | None, name: str) -> int:
    """The EXIF orientation to obey, from 1 (none) to 8."""
    from PIL import Image

    # The base class reads the header alone, where a PNG's own method would decode the picture.
    tag = 1 if rotate == "none" else Image.Image.getexif(picture).get(_ORIENTATION)
    if tag is None or tag not in range(2, 9):
        return 1
    if rotate is None:
        raise InputError(
            f"A picture has a rotation tag, in {name}. Some programs turn such a picture and some "
            f"do not. Pass {argument('rotate', 'exif')} if the model sees it upright, as with "
            f"OpenCV, or {argument('rotate', 'none')} if as stored, as with Pillow and torchvision."
        )
    return int(tag)


def _check_no_splits(folder: Path, files: list[str]) -> None:
    """Refuse a folder whose folders are train and test. A class may still be named train."""
    nested: dict[str, bool] = {}
    for top, *rest in (file.split("/") for file in files if "/" in file):
        nested[top] = nested.get(top, True) and len(rest) > 1
    splits = {top: match[1].lower() for top in nested if (match := _SPLIT.fullmatch(top))}
    deep = {splits[top] for top in splits if nested[top]}
    only_splits = len(splits) == len(nested) and (deep or len(set(splits.values())) > 1)
    if only_splits or len(deep) > 1:
        raise InputError(
            f"{folder} holds splits of the data, {listing(splits)}, where its classes should be. "
            f"Give one of them, such as {folder / next(iter(splits))}."
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    if not path.is_file():
        raise InputError(f"{path} is a broken link, or not an ordinary file.")
    with reraise(f"Cannot read the image {path}"):
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
        with image:
            check_size(str(path), 1, (len(image.getbands()), *image.size))
            yield image


def _largest_value(image: Any) -> int | None:
    """The value of white in a PGM or PPM file, if Pillow would rescale by it."""
    for decoder, _, _, settings in image.tile:
        if decoder.startswith("ppm") and isinstance(settings[-1], int):
            return settings[-1]
    return None


def _check_as_stored(path: Path, image: Any) -> None:
    """Refuse an image whose stored values Pillow would not give."""
    if image.format == "TIFF" and image.getexif().get(_ORIENTATION, 1) != 1:
        raise InputError(
            f"{path} is a TIFF with an orientation tag, which some libraries obey and others do "
            "not. Save it as the model should see it, without the tag."
        )
    deep = (_largest_value(image) or 0) > 255 or re.search(";16[BLN]", str(image.tile))
    if deep and image.mode not in _DEEP:
        raise InputError(
            f"{path} has 16 bits in each of several channels, and only 8 could be read. Save the "
            "images with 8 bits, or their values in an .npz file."
        )


def _read_headers(
    folder: Path, files: list[str], rotate: str | None
) -> tuple[dict[tuple[int, int], str], str, list[Note]]:
    """An image of each size, the Pillow mode to read all images in, and what that mode loses."""
    sizes: dict[tuple[int, int], str] = {}
    modes: dict[str, list[str]] = {}
    transparent = animated = 0
    for file in track(files, "Checking images", len(files)):
        with _opened(folder / file) as image:
            _check_as_stored(folder / file, image)
            sideways = _orientation(image, rotate, str(folder / file)) > 4
            sizes.setdefault(image.size[::-1] if sideways else image.size, file)
            mode = "L" if image.mode in _GREY else "F" if image.mode in _DEEP else "RGB"
            modes.setdefault(mode, []).append(file)
            transparent += image.has_transparency_data
            animated += getattr(image, "is_animated", False)
    if "F" in modes and len(modes) > 1:
        raise InputError(
            f"The images in {folder} differ in depth: {quote(modes['F'][0])} has over 8 bits a "
            "pixel, and others do not. Save them all alike."
        )
    losses = [
        ("grey-images", len(modes["L"]) if len(modes) > 1 else 0, "are grey, and were read as RGB"),
        ("transparency", transparent, "have transparency, which was left out"),
        ("first-frame", animated, "have several frames, of which the first was read"),
    ]
    notes = [
        Note(code, f"{count:,} of the images in {folder} {what}.")
        for code, count, what in losses
        if count
    ]
    return sizes, "RGB" if "RGB" in modes else next(iter(modes)), notes
