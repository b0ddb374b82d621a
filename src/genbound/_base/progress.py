"""A progress bar for long work."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`. After a second, show a bar on standard error if that is a terminal."""
    yield from tqdm(items, description, total, delay=1, leave=False, disable=None)
