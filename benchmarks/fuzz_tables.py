"""Fuzz the readers of tables.

    python -m benchmarks.fuzz_tables [--seconds 600] [--seed 0]

Each round writes a random frame in a random format. The file must read back as pandas reads it.
Then it is damaged, and must either be read with all its rows or be refused with an `InputError`.
"""

import argparse
import gzip
import itertools
import random
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from genbound import InputError
from genbound._data.examples import bind
from genbound._data.sample import open_sample, table_of

CELLS = {
    "whole": [0, 1, -7, 250, 2**53 + 1],
    "huge": [2**63 + 5, 1, 2**64 - 1],
    "real": [0.1, -2.5e-300, 1 / 3, 1e22, 5e-324, 0.30000000000000004],
    "gaps": [1.0, np.nan, 0.25],
    "truth": [True, False],
    "text": ["cat", " dog ", "été", 'a "b", c', "two\nlines", "x;y", "0x1F", "2024-01-02", np.nan],
}
SCRAPS = [
    *(mark.encode() for mark in ',;\t|"\n\r .-+e#\0\ufeff−\u2028\x1c'),
    *(b"", b"\xff", b"NA", b"inf", b"1e999", b"1,234", b"1.234", b"True", b"9" * 400, b"id"),
    *(b"label", b"Unnamed: 0", b",,,\n", b' "', b"[1, 2]", b"[]", b"{}", b"null", b'"\\ud800"'),
]
FORMATS = (".csv",) * 4 + (".tsv", ".csv.gz", ".jsonl", ".json", ".parquet", ".xlsx")


def random_frame(rng: random.Random) -> pd.DataFrame:
    """A few columns of random kinds, and labels."""
    rows = rng.choice([2, 3, 12, 120])
    kinds = rng.sample(list(CELLS), rng.randint(1, 4))
    columns = {kind: [CELLS[kind][0], *rng.choices(CELLS[kind], k=rows - 1)] for kind in kinds}
    return pd.DataFrame(columns).assign(label=np.arange(rows) % 2)


def write(frame: pd.DataFrame, path: Path, rng: random.Random) -> pd.DataFrame | None:
    """Write the frame, and return what pandas reads from the file if that is to be matched."""
    if path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=rng.choice([2, 50]), compression=None)
        return pd.read_parquet(path)
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
        return None
    if path.suffix in (".json", ".jsonl"):
        frame.to_json(path, orient="records", lines=path.suffix == ".jsonl")
        return None
    separator = "\t" if path.suffix == ".tsv" else rng.choice(",;")
    frame.to_csv(path, sep=separator, index=False, lineterminator=rng.choice(["\n", "\r\n"]))
    # Before 3.1, pandas may miss a float's last digit.
    return pd.read_csv(path, sep=separator).assign(**frame.filter(["real"]))


def damage(path: Path, rng: random.Random) -> None:
    """Cut, repeat or overwrite a few pieces of the file, or of the text inside it."""
    inside = path.suffix == ".gz" and rng.random() < 0.5
    data = bytearray(gzip.decompress(path.read_bytes()) if inside else path.read_bytes())
    for _ in range(rng.choice([1, 1, 2, 6])):
        start = rng.randrange(min(len(data), rng.choice([40, 10**9])) + 1)
        stop = start + rng.choice([0, 1, 1, 3, 20, 10**9 if rng.random() < 0.2 else 0])
        same_size = rng.randbytes(len(data[start:stop]))
        data[start:stop] = rng.choice([*SCRAPS, data[start:stop] * 2, *[same_size] * 10])
    path.write_bytes(gzip.compress(data) if inside else data)


def read_every_way(path: Path, rng: random.Random) -> None:
    """Read the file as each kind of caller would."""
    table = table_of(path)
    assert table is not None
    name = rng.choice(table.columns)
    assert len(table.column(name)) == len(table.labels(name)) == table.n
    table.place(table.n - 1)
    with suppress(InputError):
        assert len(table.take(np.arange(table.n)[::-1]).numbers(name)) == table.n
    labelled, aside = rng.random() < 0.8, rng.choice([[], [], [name]])
    sample = open_sample(table, labelled=labelled, aside=aside)
    assert sum(len(rows) for _, rows, _ in sample.chunks()) == table.n
    if labelled:
        x, _ = bind(sample, input_shape=sample.natural_shape, outputs=None).arrays()
        assert len(x) == table.n


def one_round(seed: int, folder: Path) -> str:
    """Raise on a fault. Otherwise say whether the damaged file was read or refused."""
    rng = random.Random(seed)
    frame, path = random_frame(rng), folder / f"table{rng.choice(FORMATS)}"
    expected = write(frame, path, rng)
    table = table_of(path)
    assert table is not None
    found = pd.concat(table.frames())
    assert found.shape == frame.shape
    if expected is not None:
        pd.testing.assert_frame_equal(found, expected, check_exact=True)
    damage(path, rng)
    try:
        read_every_way(path, rng)
    except InputError:
        return "refused"
    return "read"


def main() -> None:
    """Run rounds until the time is up, or one fails."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--tiny", action="store_true", help="one second")
    options = parser.parse_args()
    end = time.process_time() + (1 if options.tiny else options.seconds)
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error"):
        for seed in itertools.takewhile(
            lambda _: time.process_time() < end, itertools.count(options.seed)
        ):
            try:
                outcomes[one_round(seed, Path(folder))] += 1
            except Exception as error:
                error.add_note(f"To repeat this round, pass --seed {seed}.")
                raise
    print(f"{outcomes.total():,} rounds with no fault: {dict(outcomes)}")


if __name__ == "__main__":
    main()
