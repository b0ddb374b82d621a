"""A progress bar for long work."""

import multiprocessing
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`. After a second, show a bar on standard error if that is a terminal."""
    worker = multiprocessing.parent_process() is not None
    yield from tqdm(items, description, total, delay=1, leave=False, disable=worker or None)
