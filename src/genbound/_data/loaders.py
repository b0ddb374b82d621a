"""PyTorch's Datasets and DataLoaders, and any other stream of (x, y) batches.

A DataLoader is not iterated as it is. Its dataset is read in index order with the loader's own
collate function and workers, so shuffling and `drop_last` change nothing.
"""

import copy
import pickle
import random
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as td

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, doubt
from genbound._base.progress import track
from genbound._data.files import upright
from genbound._data.labels import Array, flat_labels
from genbound._data.rows import (
    GIB,
    MAX_STREAM_BYTES,
    Chunk,
    Sample,
    are_arrays,
    as_rows,
    check_counts,
    check_size,
    chunk_rows,
    count,
    each,
    example_shape,
    numbered_row,
    off_device,
    parts,
    read_pair,
    shifted,
    split_dictionary,
    to_array,
)

_BATCH, _LARGEST_BATCH = 64, 512


@dataclass(frozen=True)
class _Unpacker:
    """How an example or a batch of the data `name` is taken apart into inputs and labels."""

    name: str
    label: str | None
    labelled: bool
    rotate: str | None

    def __call__(self, item: Any) -> tuple[Any, Any]:
        sequence = isinstance(item, list | tuple) and bool(item)
        if isinstance(item, Mapping):
            x, y, _ = split_dictionary(item, self.name, self.label, self.labelled)
        elif not self.labelled:
            wrapped = sequence and len(item) <= 2 and not np.isscalar(item[0])
            x, y = item[0] if wrapped or isinstance(item, tuple) else item, None
        elif sequence and len(item) == 2:
            x, y = item
        else:
            found = f"{len(item)} items" if sequence else f"a {type(item).__name__}"
            raise InputError(
                f"{self.name} must give pairs (x, y) of examples and labels, but gives {found}. "
                "Several inputs go in a dictionary, or as ((x1, x2), y)."
            )
        return upright(x, self.rotate, self.name), y

    def collate(self, items: list[Any]) -> tuple[Any, Any]:
        """Stack examples. PyTorch's own function refuses images, and transposes lists."""
        xs, ys = zip(*map(self, items), strict=True)
        return _stack(xs), _stack(ys) if self.labelled else None


def read_loader(
    data: Any, name: str, label: str | None, labelled: bool, rotate: str | None
) -> Sample:
    """A DataLoader, a Dataset of examples, or an iterable of batches."""
    unpack = _Unpacker(name, label, labelled, rotate)
    if _is_dataset(data, unpack):
        data = td.DataLoader(data, _BATCH)
    if not isinstance(data, td.DataLoader):
        return _spooled(data, unpack)
    stream = isinstance(data.dataset, td.IterableDataset)
    indices, notes = ((), ()) if stream else _indices(data, name)
    indices = indices if isinstance(indices, range) else sorted(indices)
    if type(data).__iter__ is not td.DataLoader.__iter__:  # A subclass that does more than load.
        if data.drop_last:
            raise InputError(f"{name} may drop its last rows. Make it with drop_last=False.")
        return replace(_spooled(data, unpack), notes=notes)
    usual = data.collate_fn is td.default_collate
    loader = partial(
        td.DataLoader,
        data.dataset,
        collate_fn=unpack.collate if usual else data.collate_fn,
        num_workers=data.num_workers,
        worker_init_fn=data.worker_init_fn,
        multiprocessing_context=data.multiprocessing_context,
    )
    if stream:
        return _spooled(loader(data.batch_size), unpack)
    check_size(name, len(indices), ())
    if data.batch_sampler is None:  # The dataset's items are batches already.
        return replace(_spooled(loader(None, sampler=indices), unpack), notes=notes)
    dataset = data.dataset
    if type(dataset) is td.TensorDataset and len(dataset.tensors) == 2 and usual and not notes:
        return read_pair(dataset.tensors[0], dataset.tensors[1] if labelled else None, name)
    size, state = data.batch_size or _BATCH, _own_state(name)

    x, y = next(_chunks(loader(size, sampler=indices[:size]), unpack, state))
    if usual:  # Only the user's own collate function can depend on the size of a batch.
        size = min(_LARGEST_BATCH, *(chunk_rows(example_shape(part)) for part in parts(x)))

    def read() -> Iterator[Chunk]:
        return _chunks(loader(size, sampler=indices), unpack, state)

    # Random transforms make copies of one item differ, so only its place can show them.
    origins = _origins(dataset, np.asarray(indices))
    if copies := len(origins) - len(np.unique(origins)):
        evidence = f"{copies:,} of the rows of {name} repeat an item of the same dataset."
        doubt("copied-rows", evidence, "Pass each item once.")
    return Sample(name, len(indices), example_shape(x), read, y, notes=notes, origins=origins)


def _origins(dataset: Any, indices: Array) -> Array:
    if type(dataset) is td.Subset:
        return _origins(dataset.dataset, np.asarray(dataset.indices)[indices])
    if type(dataset) is td.ConcatDataset:
        keys = [_origins(part, np.arange(len(part))) for part in dataset.datasets]  # type: ignore[arg-type]
        return np.concatenate(keys).take(indices)
    # An odd multiplier spreads the addresses of different datasets far apart.
    return np.uint64(id(dataset) * 0x9E3779B97F4A7C15 % 2**64) + indices.astype(np.uint64)


def check_sampler_order(keyword: str, data: Any) -> None:
    """Refuse a value for each row of a loader whose sampler has an order of its own."""
    if isinstance(data, td.DataLoader) and not isinstance(data.dataset, td.IterableDataset):
        indices = _indices(data, "the loader")[0]
        if (np.diff(indices) < 0).any():
            raise InputError(
                f"{argument(keyword)} has a value for each row, but the loader's sampler lists its "
                "rows out of order, so it is not clear which value is whose. Pass "
                "torch.utils.data.Subset(dataset, indices), and the values in that order."
            )


def _is_dataset(data: Any, unpack: _Unpacker) -> bool:
    """Whether the items of `data` are single examples."""
    if isinstance(data, list | tuple):
        return bool(data) and unpack.labelled and not to_array(unpack(data[0])[1], unpack.name).ndim
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexed or isinstance(data, td.Dataset)


def _stack(items: Sequence[Any]) -> Any:
    first = items[0]
    if isinstance(first, Mapping):
        return {key: _stack([item[key] for item in items]) for key in first}
    if isinstance(first, tuple) and are_arrays(first):
        return tuple(map(_stack, zip(*items, strict=True)))
    if np.isscalar(first):
        return list(items)
    tensors = all(isinstance(item, torch.Tensor) for item in items)
    arrays: list[Any] = list(items) if tensors else [np.asarray(item) for item in items]
    if len({tuple(item.shape) for item in arrays}) > 1:
        return arrays
    return torch.stack(arrays) if tensors else np.stack(arrays)


def _indices(loader: Any, name: str) -> tuple[Sequence[int], tuple[Note, ...]]:
    """The items of the dataset that a loader covers, in its order unless it shuffles them all."""
    batches = loader.batch_sampler
    custom = batches is not None and type(batches) is not td.BatchSampler
    sampler = loader.sampler if batches is None or custom else batches.sampler
    weighted = isinstance(sampler, td.WeightedRandomSampler)
    unfair = weighted or getattr(sampler, "replacement", False)
    with reraise(f"Cannot tell which rows {name} holds"), _private_randomness(_random_state()):
        total = len(loader.dataset)
        whole = type(sampler) in (td.SequentialSampler, td.RandomSampler) and len(sampler) == total
        if whole and not custom and not unfair:
            return range(total), ()
        if type(sampler) is td.SubsetRandomSampler:
            sampler = sampler.indices
        groups = islice(batches if custom else sampler, total + 1)  # A sampler may never end.
        drawn = [index for group in groups for index in np.ravel(group).tolist()]
    if unfair or len(set(drawn)) < len(drawn):
        raise InputError(
            f"{name} draws rows by weight or with replacement, so they are not a sample of the "
            "data. Pass its dataset, or a loader without that sampler."
        )
    message = (
        f"The sampler of {name} covers {len(drawn):,} of its dataset's {total:,} rows, and only "
        "those were used."
    )
    return drawn, (Note("sampler-subset", message),) if len(drawn) < total else ()


def _random_state() -> list[Any]:
    return [torch.get_rng_state(), np.random.get_state(), random.getstate()]


def _own_state(name: str) -> list[Any]:
    """Generators seeded from the global ones and from `name`, so that two samples differ."""
    state, salt = _random_state(), zlib.crc32(name.encode())
    with _private_randomness(state):
        torch.default_generator.manual_seed(int(torch.randint(2**31, (), device="cpu")) ^ salt)
        np.random.seed(np.random.randint(2**31) ^ salt)
        random.seed(random.getrandbits(31) ^ salt)
    return state


def _set_random_state(state: list[Any]) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])


@contextmanager
def _private_randomness(state: list[Any]) -> Iterator[None]:
    """Let the user's code draw from `state`, which moves on, in place of the global generators."""
    outer = _random_state()
    _set_random_state(state)
    try:
        yield
    finally:
        state[:] = _random_state()
        _set_random_state(outer)


def _chunks(batches: Iterable[Any], unpack: _Unpacker, state: list[Any]) -> Iterator[Chunk]:
    """The batches as rows. Random transforms repeat in every pass that starts from `state`."""
    name, state, start, end = unpack.name, list(state), 0, object()
    stream = chain(batches)  # It starts `batches` only at the first `next`, inside the guards.
    while True:
        with reraise(f"Cannot read {name}"), _private_randomness(state):
            batch = next(stream, end)
        if batch is end:
            return
        x, y = unpack(batch)
        y = None if y is None else to_array(y, name)
        if np.isscalar(x) or getattr(x, "shape", None) == () or (y is not None and not y.ndim):
            raise InputError(
                f"{name} gives single examples, not batches. Pass a pair (x, y) of arrays, a "
                "Dataset, or a DataLoader with a batch size."
            )
        if isinstance(x, tuple) and are_arrays(x):
            x = tuple(as_rows(part, name) for part in x)
        else:
            x = as_rows(x, name, None if y is None else len(y))
        x = off_device(x, name)
        if y is not None:
            check_counts(f"A batch of {name}", count(x), len(y))
            y = flat_labels(y, name, shifted(numbered_row, start))
        # The copies keep a batch from changing if the user's code reuses its buffers.
        yield each(copy.copy, x), copy.copy(y)
        start += count(x)


def _spooled(batches: Iterable[Any], unpack: _Unpacker) -> Sample:
    """A stream that may not bear a second pass, read once into a private temporary file."""
    name, n, shape = unpack.name, 0, None
    offsets: list[int] = []
    labels: list[Any] = []
    keeping = f"Cannot keep {name} in a temporary file"
    with reraise(keeping):
        spool = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as `read` does

    def read() -> Iterator[Chunk]:
        for offset, y in zip(offsets, labels, strict=True):
            spool.seek(offset)
            yield pickle.load(spool), y

    weakref.finalize(read, spool.close)
    for x, y in track(_chunks(batches, unpack, _own_state(name)), "Reading data"):
        if count(x):
            n, shape = n + count(x), example_shape(x) if shape is None else shape
            offsets.append(spool.tell())
            labels.append(y)
            with reraise(keeping):
                pickle.dump(x, spool, pickle.HIGHEST_PROTOCOL)
                spool.flush()
        if spool.tell() > MAX_STREAM_BYTES:
            raise InputError(
                f"{name} has not ended after {MAX_STREAM_BYTES // GIB} GiB, the limit for a "
                "stream. Pass a Dataset that has a length, or a file."
            )
    if shape is None:
        raise InputError(f"{name} holds no examples. If it is an iterator, was it used up?")
    return Sample(name, n, shape, read, np.concatenate(labels) if unpack.labelled else None)
