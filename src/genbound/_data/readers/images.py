"""A folder of images, in a folder for each class. They are decoded as they are needed."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from genbound._base.errors import InputError, blame
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._base.text import listing, quote, tidy
from genbound._data.labels import Array
from genbound._data.rows import check_size, chunk_rows
from genbound._data.source import Sample, with_labels

_SUFFIXES = ".png .jpg .jpeg .bmp .gif .tif .tiff .webp .ppm .pgm .pbm".split()  # noqa: SIM905
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY, _DEEP = {"1", "L", "LA"}, {"I", "I;16", "I;16B", "I;16L", "F"}
_MAX_DEPTH = 32
_SPLIT = re.compile(
    r"(?i)(?:.*[ _-])?(train|test|val|dev|eval|holdout)(?:ing|id|idation)?(?:[ _-].*|\d*)"
)


def read_images(folder: Path, *, labelled: bool = True) -> Sample:
    """Images as (C, H, W), in the order of their paths. Nothing is resized.

    Chunks are arrays if the images have one size, and otherwise lists of arrays. Unless
    `labelled`, images may stand anywhere below `folder`.
    """
    files, stray = [], []
    with blame(f"Cannot read {folder}"):
        for parts in _walk(folder, (), frozenset()):
            wanted = (len(parts) > 1 or not labelled) and Path(
                parts[-1]
            ).suffix.lower() in _SUFFIXES
            if wanted and not any(map(_hidden, parts)):
                files.append("/".join(parts))
            else:
                stray.append("/".join(parts))
    if not files:
        lacks = (
            f"class folders of images, as in {folder / 'cat' / '1.png'}" if labelled else "images"
        )
        raise InputError(
            f"{folder} has no {lacks}." + (f" It holds {listing(stray, 5)}." if stray else "")
        )
    _check_no_splits(folder, files)
    sizes, mode, notes = _survey(folder, files)
    width, height = next(iter(sizes))
    shape = (3 if mode == "RGB" else 1, height, width)
    labels = np.array([file.partition("/")[0] for file in files]) if labelled else None
    if stray:
        what = "images in a class folder" if labelled else "images"
        message = f"Left out of {folder}, as not {what}: {listing(stray, 5)}."
        notes.append(Note("stray-files", message))

    def decode(file: str) -> Array:
        with _opened(folder / file) as image:
            if mode == "F":
                return np.asarray(image, np.float32)[None]
            plain = image.convert("RGBA") if image.mode == "P" else image
            pixels = np.asarray(plain.convert(mode))
            return pixels.transpose(2, 0, 1) if mode == "RGB" else pixels[None]

    def pieces() -> Iterator[Array | list[Array]]:
        step = min(64, chunk_rows((shape[0], max(w * h for w, h in sizes))))
        for start in range(0, len(files), step):
            pictures = [decode(file) for file in files[start : start + step]]
            yield np.stack(pictures) if len(sizes) == 1 else pictures

    return Sample(
        str(folder),
        len(files),
        shape,
        lambda: with_labels(pieces(), labels),
        labels,
        layout="nchw",
        notes=tuple(notes),
        place=lambda row: quote(files[row]),
        uneven=_uneven(folder, sizes) if len(sizes) > 1 else None,
    )


def _uneven(folder: Path, sizes: dict[tuple[int, int], str]) -> str:
    both = " but ".join(f"{quote(at)} is {w} × {h}" for (w, h), at in [*sizes.items()][:2])
    return (
        f"The images in {folder} differ in size: {both}. Resize them as in training, or pass a "
        "Dataset that does."
    )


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


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _walk(
    folder: Path, parts: tuple[str, ...], above: frozenset[Path]
) -> Iterator[tuple[str, ...]]:
    """Every file below `folder`, and every hidden or empty folder, in a fixed order."""
    real = folder.resolve()
    if real in above or len(parts) > _MAX_DEPTH:
        raise InputError(f"{folder} links back to itself, or lies over {_MAX_DEPTH} folders deep.")
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: (tidy(entry.name), entry.name))
    if parts and not entries:
        yield (*parts, "")
    for entry in entries:
        if entry.is_dir() and not _hidden(entry.name):
            yield from _walk(Path(entry), (*parts, entry.name), above | {real})
        else:
            yield (*parts, entry.name)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    if not path.is_file():
        raise InputError(f"{path} is a broken link, or not an ordinary file.")
    with blame(f"Cannot read the image {path}"):
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
        with image:
            check_size(str(path), 1, (len(image.getbands()), *image.size))
            yield image


def _check_as_stored(path: Path, image: ImageFile.ImageFile) -> None:
    """Refuse an image whose stored values Pillow would not give."""
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        raise InputError(
            f"{path} is a TIFF with an orientation tag, which some libraries obey and others do "
            "not. Save it as the model should see it, without the tag."
        )
    if image.mode not in _DEEP and any(_is_deep(tile[0], tile[3]) for tile in image.tile):
        raise InputError(
            f"{path} has 16 bits in each of several channels, and only 8 could be read. Save the "
            "images with 8 bits, or their values in an .npz file."
        )


def _is_deep(decoder: str, settings: Any) -> bool:
    """Whether a part of an image is stored with over 8 bits in a channel."""
    if decoder.startswith("ppm") and isinstance(settings, tuple):
        return isinstance(settings[-1], int) and settings[-1] > 255
    return bool(re.search(";16[BLN]", str(settings)))


def _survey(folder: Path, files: list[str]) -> tuple[dict[tuple[int, int], str], str, list[Note]]:
    """From the headers: an image of each size, the mode to read all in, and what that loses."""
    sizes: dict[tuple[int, int], str] = {}
    modes: dict[str, str] = {}
    transparent, animated = [], []
    for file in track(files, "Checking images", len(files)):
        with _opened(folder / file) as image:
            _check_as_stored(folder / file, image)
            sizes.setdefault(image.size, file)
            modes.setdefault(
                "L" if image.mode in _GREY else "F" if image.mode in _DEEP else "RGB", file
            )
            transparent += [file] * image.has_transparency_data
            animated += [file] * getattr(image, "is_animated", False)
    if "F" in modes and len(modes) > 1:
        raise InputError(
            f"The images in {folder} differ in depth: {quote(modes['F'])} has over 8 bits a "
            "pixel, and others do not. Save them all alike."
        )
    losses = [
        ("grey-images", [modes["L"]] if len(modes) > 1 else [], "grey images were read as RGB"),
        ("transparency", transparent, "transparency was left out"),
        ("first-frame", animated, "only the first of several frames was read"),
    ]
    notes = [
        Note(code, f"In {folder}, {what}: {listing(which, 3)}.")
        for code, which, what in losses
        if which
    ]
    return sizes, "RGB" if "RGB" in modes else next(iter(modes)), notes
