"""A frozen pretrained backbone: the stage that turns pictures or sentences into features."""

import copy
import hashlib
import importlib.util
import json
import os
import re
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from importlib.metadata import version
from itertools import islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from genbound._base.errors import InputError, argument, reraise, summary
from genbound._base.files import file_sha256
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._base.text import listing, quote, tidy
from genbound._data.examples import features_of
from genbound._data.rows import Chunk, Sample, channels_last, is_sparse, is_table, to_array
from genbound._models.model import STORE_IN_USE, BackboneRecord, Reads, seeded, with_rows
from genbound._models.torch.features import FEATURES
from genbound._models.torch.module import evaluating, open_device

HUB = "hf:"
_HERE = Path()
_PATTERNS = ("*.json", "*.txt", "*.model", "*.safetensors")
_LOADED = (
    *("config.json", "*processor_config.json", "adapter_config.json", "adapter_model.safetensors"),
    *("model.safetensors", "tokenizer*.json", "*.model"),
    *("special_tokens_map.json", "added_tokens.json", "*vocab*.txt", "*vocab*.json", "merges.txt"),
)
"""The files that transformers reads. A copy of a backbone may have more, or lack the others."""
_PREPROCESSORS = {"images": ("*processor_config.json",), "text": ("tokenizer*", "vocab.*")}
_SAFELY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}

_VERSION = 1
"""Of the vectors' definition. Those kept under another version are not used."""
_MOST_TOKENS = 512
_BATCH_VALUES = {"text": 1024, "images": 4 * 3 * 224 * 224}
_GPU_FACTOR = 16
_ROUNDING = 1e-5
_WINDOW = {"images": 16, "text": 2048}
"""Rows that are read together. Among so many sentences, most find others of their length."""
_WAIT_SECONDS = 120

Row = Image.Image | str
Inputs = dict[str, Tensor]
Vector = NDArray[np.float32]


def is_backbone(features: str | None, folder: Path = _HERE) -> bool:
    """Whether `features` names a backbone, and not fixed features. Paths start at `folder`."""
    if not features or features in (*FEATURES, "none"):
        return False
    return features.startswith(HUB) or "/" in features or (folder / features).is_dir()


def open_backbone(name: str, sample: Sample, device: str = "cpu") -> "Backbone":
    """The backbone `hf:NAME`, `hf:NAME@REVISION` or a folder, ready for rows like the sample's."""
    folder, revision = _locate(name)
    kinds = [x for x, marks in _PREPROCESSORS.items() if _files(folder, marks)]
    if not kinds:
        raise InputError(f"{name} has no image processor and no tokenizer. Save its own beside it.")
    record = BackboneRecord(
        name=name.partition("@")[0] if revision else str(folder.resolve()),
        revision=revision,
        reads=_kind_of_rows(name, kinds, sample),
        sha256=_sha256(folder, _loaded_files(folder)),
        column=_text_column(sample),
    )
    return Backbone(record, folder, device)


def reopen_backbone(
    record: BackboneRecord, device: str = "cpu", elsewhere: str | None = None
) -> "Backbone":
    """The very backbone that `record` names. `elsewhere` says where it is now, if it has moved."""
    name = str(elsewhere or record.name)
    folder, _ = _locate(name, None if elsewhere else record.revision)
    # Certificates of version 0.1.0 hash every file that could have been downloaded.
    hashed = _loaded_files(folder), _files(folder, _PATTERNS)
    if all(_sha256(folder, files) != record.sha256 for files in hashed):
        raise InputError(
            f"The files of {name} are not those of the backbone {record.description}. If that one "
            f"is somewhere else, name it with {argument('features')}."
        )
    return Backbone(record, folder, device)


def _locate(name: str, revision: str | None = None) -> tuple[Path, str | None]:
    """The folder of `hf:NAME`, `hf:NAME@REVISION` or a path, and the hub's commit if it has one."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError("A backbone needs the package transformers: pip install transformers.")
    folder, commit = Path(name).expanduser(), None
    if name.startswith(HUB):
        repository, _, asked = name.removeprefix(HUB).partition("@")
        folder = _download(repository, revision or asked or None)
        commit = folder.name
    if not (folder / "config.json").is_file():
        raise InputError(
            f"{name} is not a backbone: there is no config.json. Give hf:NAME, or a folder that "
            "save_pretrained wrote."
        )
    if not any(folder.glob("*.safetensors")):
        raise InputError(
            f"{name} has no weights in .safetensors, and other formats can run code. If you trust "
            "it, load it with transformers and give the folder that save_pretrained writes."
        )
    return folder, commit


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if sys.stderr.isatty() else disable_progress_bars():
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=list(_PATTERNS), ignore_patterns="*/*"
            )
    except Exception as error:
        reason = re.sub(r"\.? \(Request ID.*", "", summary(error))
        raise InputError(
            f"Cannot get the backbone {HUB}{repository}: {reason}. Check its name and your "
            "connection, or give a folder that holds it."
        ) from error
    return Path(folder)


def _files(folder: Path, patterns: Sequence[str]) -> set[str]:
    names = (file.name for file in folder.iterdir() if not file.name.startswith("."))
    return {name for name in names for pattern in patterns if fnmatchcase(name, pattern)}


def _loaded_files(folder: Path) -> set[str]:
    """The configuration, the preprocessing, and the weights under whatever names those give."""
    with reraise(f"Cannot read the configuration in {folder}"):
        config = json.loads((folder / "config.json").read_bytes())
        index = folder / (config.get("transformers_weights") or "model.safetensors.index.json")
        weights = {index.name}
        if index.suffix == ".json" and index.is_file():
            weights.update(json.loads(index.read_bytes())["weight_map"].values())
    return _files(folder, _LOADED) | (weights & _files(folder, ["*"]))


def _sha256(folder: Path, files: Collection[str]) -> str:
    lines = (f"{file_sha256(folder / name)}  {name}\n" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class Backbone:
    """A backbone whose files are at hand."""

    record: BackboneRecord
    folder: Path
    device: str

    def apply(self, sample: Sample) -> Sample:
        """The sample with features, each row of mean square 1, in place of its images or text.

        They are computed as they are first read, so that other faults can be found before that.
        """
        record = self.record
        (chunks,) = tee(self._chunks(self._rows(sample), sample.n, STORE_IN_USE.get()), 1)
        unread = [name for name in sample.columns or () if record.column not in (None, name)]
        message = f"{record.name} reads {quote(str(record.column))}, and not {listing(unread)}."
        notes = (*sample.notes, Note("unread-columns", message)) if unread else sample.notes
        shape = next(copy.copy(chunks))[0].shape[1:]
        features = with_rows(sample, lambda: copy.copy(chunks), shape)
        return replace(features, layout=None, uneven=None, notes=notes)

    def features_at(self, sample: Sample, positions: Collection[int]) -> NDArray[np.float32]:
        """The features of the rows at these positions, and NaN for all other rows."""
        chosen = (pair for at, pair in enumerate(self._rows(sample)) if at in positions)
        chunks = self._chunks(chosen, len(positions), STORE_IN_USE.get())
        found = np.concatenate([x for x, _ in chunks])
        x = np.full((sample.n, found.shape[1]), np.nan, np.float32)
        x[sorted(positions)] = found
        return x

    def identify(self, sample: Sample) -> tuple[NDArray[np.uint64], bytes]:
        """A hash of each picture or sentence, and the SHA-256 of them all."""
        keys = b"".join(_key(x) for x, _ in track(self._rows(sample), "Reading data", sample.n))
        return np.frombuffer(keys, "<u8")[::4].copy(), hashlib.sha256(keys).digest()

    def _rows(self, sample: Sample) -> Iterator[tuple[Row, Any]]:
        """Each row with its label, which is `None` in unlabelled data."""
        reads = _kind_of_rows(self.record.name, [self.record.reads], sample)
        for start, cells, labels in sample.chunks():
            if is_table(cells):
                titles = [tidy(str(title)) for title in cells.columns]
                if (wanted := self.record.column or _text_column(sample)) not in titles:
                    raise InputError(
                        f"The backbone reads the column {quote(str(wanted))}, but {sample.name} "
                        f"has {listing(titles)}."
                    )
                cells = cells.iloc[:, titles.index(str(wanted))]
            for at, cell in enumerate(cells):
                try:
                    row = _sentence(cell) if reads == "text" else as_picture(cell, sample.layout)
                except InputError as error:
                    place = sample.place(start + at)
                    raise InputError(f"{sample.name}, {place}: {error}") from None
                yield row, None if labels is None else labels[at]

    def _chunks(self, pairs: Iterator[tuple[Row, Any]], n: int, remember: bool) -> Iterator[Chunk]:
        pairs = track(pairs, "Features", n)
        size = 8  # A short first window tells the features' width at once.
        while window := list(islice(pairs, size)):
            rows, labels = zip(*window, strict=True)
            yield self._features(rows, remember), None if labels[0] is None else np.array(labels)
            size = _WINDOW[self.record.reads]

    def _features(self, rows: Sequence[Row], remember: bool) -> NDArray[np.float32]:
        keys, known = list(map(_key, rows)), {}
        if remember:
            with self._store() as store:
                for key in keys:
                    for (blob,) in store.execute("SELECT vector FROM rows WHERE key = ?", (key,)):
                        known[key] = np.frombuffer(blob, "<f4")
        if new := {key: row for key, row in zip(keys, rows, strict=True) if key not in known}:
            for vectors in self._encoder.vectors(new):
                known |= vectors
                if remember:  # Batch by batch, so that an interrupted run keeps what it did.
                    blobs = [(key, x.astype("<f4").tobytes()) for key, x in vectors.items()]
                    with self._store() as store:
                        store.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?)", blobs)
        x = np.stack([known[key] for key in keys])
        return np.asarray(x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-12))

    @cached_property
    def _encoder(self) -> "Encoder":
        return Encoder(self.record.name, self.folder, self.record.reads, open_device(self.device))

    @cached_property
    def _store_path(self) -> Path:
        cache = os.environ.get("GENBOUND_CACHE") or platformdirs.user_cache_dir("genbound")
        name = f"{self.record.sha256}-{_VERSION}-{version('transformers')}-{version('pillow')}"
        return Path(cache).expanduser() / "features" / f"{name}.sqlite"

    @contextmanager
    def _store(self) -> Iterator[sqlite3.Connection]:
        """The vectors computed so far, by their rows' hashes, in a file that processes share."""
        path = self._store_path
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not path.exists():  # Closing it would drop the locks that SQLite holds.
                path.touch(0o600)
            # Features reveal much of a row, so a store that others could read is closed to them.
            if path.stat().st_mode & 0o077:
                path.chmod(0o600)
            with closing(sqlite3.connect(path, _WAIT_SECONDS)) as store, store:
                store.execute("CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, vector)")
                yield store
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot keep features in {path}: {summary(error)}. Delete that file if it is "
                "damaged, or set GENBOUND_CACHE to a folder that you can write in."
            ) from error


def _kind_of_rows(name: str, readable: Collection[str], sample: Sample) -> Reads:
    """Whether the sample holds images or text. It must be a kind that the backbone can read."""
    rows = features_of(sample, sample.first)
    found: Reads | None = None
    if is_table(rows):
        found = "text" if _text_columns(rows) else None
    elif not isinstance(rows, dict | tuple) and not is_sparse(rows):
        if any(isinstance(row, str) for row in rows):
            found = "text"
        elif np.ndim(next(iter(rows))) in (2, 3):
            found = "images"
    if found is None or found not in readable:
        raise InputError(
            f"{name} reads {' or '.join(readable)}, but {sample.name} holds "
            f"{found or 'numbers that are not images'}."
        )
    return found


def _text_column(sample: Sample) -> str | None:
    """The one column of a table that holds text, if the sample is a table."""
    if not is_table(sample.first):
        return None
    columns = _text_columns(features_of(sample, sample.first))
    if len(columns) > 1:
        raise InputError(
            f"A backbone reads one text for each row, but {sample.name} has text in "
            f"{listing(columns)}. Join those columns or keep one; if one holds the labels, name "
            f"it with {argument('label')}."
        )
    return columns[0]


def _text_columns(frame: Any) -> list[str]:
    texts = (title for title, cells in frame.items() if any(isinstance(x, str) for x in cells))
    return [tidy(str(title)) for title in texts]


def _sentence(cell: object) -> str:
    if not isinstance(cell, str):
        raise InputError(f"the text is missing: the cell reads as {cell}. Fill or drop that row.")
    return str(cell)


def as_picture(cell: Any, layout: str | None) -> Image.Image:
    """A picture or its pixels, in RGB. No other row bears on how it is read."""
    if isinstance(cell, Image.Image):
        if cell.mode[0] not in "IF":
            return (cell.convert("RGBA") if cell.mode == "P" else cell).convert("RGB")
        layout = None
    pixels = to_array(cell, "the image")
    if pixels.ndim == 3 and not (layout == "nhwc" if layout else channels_last(pixels.shape)):
        pixels = pixels.transpose(1, 2, 0)
    numbers = pixels.dtype.kind in "biuf" and pixels.size
    if not numbers or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"an example of shape {np.shape(cell)} is not an image of 1, 3 or 4 channels. Say "
            f"where its channels are with {argument('layout')}."
        )
    low, high = float(pixels.min()), float(pixels.max())
    shares = pixels.dtype.kind in "bf" and high <= 1
    if not 0 <= low <= high <= 255 or not (shares or (pixels == pixels.round()).all()):
        raise InputError(
            f"the pixels run from {low:.4g} to {high:.4g}. A pretrained model does its own "
            "preprocessing, so give whole numbers to 255, or floats from 0 to 1."
        )
    pixels = (pixels * 255.0 if shares else pixels).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB")


def _key(row: Row) -> bytes:
    """The SHA-256 of a sentence, or of a picture's size and pixels."""
    if isinstance(row, str):
        return hashlib.sha256(b"text " + row.encode(errors="surrogatepass")).digest()
    return hashlib.sha256(f"{row.width} × {row.height} ".encode() + row.tobytes()).digest()


class Encoder:
    """A model with its own preprocessing.

    Text gives the mean of the last layer's tokens. An image gives the first token beside the mean
    of the others or, from a convolutional model, the mean of each of the last layer's maps.
    """

    def __init__(self, name: str, folder: Path, reads: Reads, device: torch.device) -> None:
        self.name, self.reads, self.device = name, reads, device
        # Loading draws random weights for what the file lacks, such as a pooler.
        with _loading(name) as transformers, seeded(0):
            if reads == "text":
                self.preprocessor = transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)
            else:
                from transformers.models.auto.image_processing_auto import AutoImageProcessor

                # Pillow even where torchvision is installed, which resizes a little differently.
                load = AutoImageProcessor.from_pretrained
                self.preprocessor = load(folder, backend="pil", **_SAFELY)
            model, report = transformers.AutoModel.from_pretrained(
                folder,
                use_safetensors=True,
                dtype=torch.float32,
                attn_implementation=None,  # A configuration can name code on the hub here.
                output_loading_info=True,
                **_SAFELY,
            )
        # The pooler's output is not used, and many checkpoints leave it out.
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise InputError(f"The weights of {name} lack {missing[0]}, which would be random.")
        if hasattr(model, "vision_model") and hasattr(model, "text_model"):
            model = model.vision_model if reads == "images" else model.text_model
        elif getattr(model.config, "is_encoder_decoder", False) and reads == "text":
            model = model.get_encoder()
        self.model = model.eval().to(device)
        self._check_rows_stand_alone()

    def vectors(self, rows: Mapping[bytes, Row]) -> Iterator[dict[bytes, Vector]]:
        """The rows' vectors, in batches of inputs of one shape: none is ever padded."""
        alike: dict[tuple[torch.Size, ...], list[tuple[bytes, Inputs]]] = defaultdict(list)
        for key, inputs in zip(rows, self._prepared(list(rows.values())), strict=True):
            alike[tuple(x.shape for x in inputs.values())].append((key, inputs))
        room = _BATCH_VALUES[self.reads] * (_GPU_FACTOR if self.device.type == "cuda" else 1)
        for shapes, group in alike.items():
            size = max(1, room // max(1, shapes[0].numel()))
            for start in range(0, len(group), size):
                keys, batch = zip(*group[start : start + size], strict=True)
                yield dict(zip(keys, self._run(batch), strict=True))

    def _prepared(self, rows: Sequence[Row]) -> list[Inputs]:
        with reraise(f"The preprocessing of {self.name} failed"):
            if self.reads == "images":  # One at a time: some processors pad to a batch's largest.
                return [dict(self.preprocessor(row, return_tensors="pt")) for row in rows]
            positions = getattr(self.model.config, "max_position_embeddings", None) or _MOST_TOKENS
            most = min(self.preprocessor.model_max_length, positions, _MOST_TOKENS)
            tokens = self.preprocessor(rows, truncation=True, max_length=most)
        return [
            {name: torch.tensor([values[at]]) for name, values in tokens.items()}
            for at in range(len(rows))
        ]

    def _run(self, batch: Sequence[Inputs]) -> NDArray[np.float32]:
        inputs = {name: torch.cat([x[name] for x in batch]).to(self.device) for name in batch[0]}
        with evaluating(), reraise(f"The backbone {self.name} does not run on {self.reads}"):
            states: Tensor = self.model(**inputs).last_hidden_state
        if states.ndim == 4:
            pooled = states.mean((2, 3))
        elif self.reads == "text":
            pooled = states.mean(1)
        else:
            pooled = torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)
        if not pooled.isfinite().all():
            raise InputError(f"The backbone {self.name} gives features that are not finite.")
        return pooled.cpu().numpy()

    def _check_rows_stand_alone(self) -> None:
        rows: list[Row] = ["one small dog", "one small cat"]
        if self.reads == "images":
            noise = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
            rows = [Image.fromarray(pixels) for pixels in noise]
        first, second = self._prepared(rows)
        if self.reads == "text":  # As long as the first, however the words are split.
            second = {name: x.flip(1) for name, x in first.items()}
        with seeded(0, self.device):
            alone, together = self._run([first])[0], self._run([second, first])[1]
        if np.linalg.norm(alone - together) > _ROUNDING * np.linalg.norm(alone):
            raise InputError(
                f"The features that {self.name} gives a row depend on chance, or on the other rows "
                "of the batch. No bound holds for such a backbone."
            )


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """The transformers package, kept from printing bars and tables of unused weights."""
    import transformers
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with reraise(f"Cannot load the backbone {name}"):
            yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
