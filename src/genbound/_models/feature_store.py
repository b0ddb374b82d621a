"""Features that a backbone has computed, kept on disk so that no row is computed twice."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

from genbound._base.errors import InputError, summary

VARIABLE = "GENBOUND_CACHE"
_WAIT_SECONDS = 120
_IN_USE = ContextVar("feature_store_in_use", default=True)

Vector = NDArray[np.float32]


@contextmanager
def without_store() -> Iterator[None]:
    """Inside the block, a backbone computes each sample that it is given afresh, and keeps none."""
    token = _IN_USE.set(False)
    try:
        yield
    finally:
        _IN_USE.reset(token)


def store_in_use() -> bool:
    """Whether this is outside every `without_store` block."""
    return _IN_USE.get()


class FeatureStore:
    """Vectors under the hashes of their rows, in one SQLite file that processes can share."""

    def __init__(self, name: str) -> None:
        cache = os.environ.get(VARIABLE) or platformdirs.user_cache_dir("genbound")
        self.path = Path(cache).expanduser() / "features" / f"{name}.sqlite"

    def read(self, keys: Iterable[bytes]) -> dict[bytes, Vector]:
        """The vectors of those keys that are there."""
        found = {}
        with self._opened() as database:
            for key in keys:
                for (content,) in database.execute("SELECT vector FROM rows WHERE key = ?", (key,)):
                    found[key] = np.frombuffer(content, "<f4")
        return found

    def write(self, vectors: Mapping[bytes, Vector]) -> None:
        """Keep all of these vectors or, if killed, none."""
        rows = [(key, vector.astype("<f4").tobytes()) for key, vector in vectors.items()]
        with self._opened() as database:
            database.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?)", rows)

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not self.path.exists():  # Closing it would drop the locks that SQLite holds.
                self.path.touch(0o600)
            # Features reveal much of a row, so a store that others could read is closed to them.
            if self.path.stat().st_mode & 0o077:
                self.path.chmod(0o600)
            with closing(sqlite3.connect(self.path, _WAIT_SECONDS)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, vector)")
                yield database
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot keep features in {self.path}: {summary(error)}. Delete that file if it "
                f"is damaged, or set {VARIABLE} to a folder that you can write in."
            ) from error
