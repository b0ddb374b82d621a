"""The time to read a file of predictions, as a multiple of the time that pandas takes.

python -m benchmarks.tables [--tiny]
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from genbound._data.sample import table_of


def read(path: Path) -> None:
    """Read the labels, and the predictions or the scores."""
    table = table_of(path)
    assert table is not None
    table.labels("y")
    table.column("score") if "score" in table.columns else table.labels("p")


def seconds(function: Callable[[Path], object], path: Path) -> float:
    """The least CPU time of three calls."""
    times = []
    for _ in range(3):
        start = time.process_time()
        function(path)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    """Print a line for each kind of file."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a thousand rows, not a million")
    n = 1000 if parser.parse_args().tiny else 10**6
    rng = np.random.default_rng(0)
    (y, p), words = rng.integers(2, size=(2, n)), np.array(["good", "bad"])
    files = {
        "whole numbers": ({"y": y, "p": p}, csv.QUOTE_MINIMAL),
        "scores": ({"y": y, "score": rng.random(n)}, csv.QUOTE_MINIMAL),
        "words": ({"y": words[y], "p": words[p]}, csv.QUOTE_MINIMAL),
        "quoted words": ({"id": range(n), "y": words[y], "p": words[p]}, csv.QUOTE_NONNUMERIC),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "predictions.csv")
        for kind, (columns, quoting) in files.items():
            pd.DataFrame(columns).to_csv(path, index=False, quoting=quoting)
            peer, opening, whole = (seconds(f, path) for f in (pd.read_csv, table_of, read))
            print(
                f"{kind}: pandas {peer:.3f} s; opened in {opening / peer:.2f} times that, and with "
                f"both columns read in {whole / peer:.2f}"
            )
        path = path.with_suffix(".jsonl")
        pd.DataFrame({"id": range(n), "y": y, "p": p}).to_json(path, orient="records", lines=True)
        peer, whole = seconds(partial(pd.read_json, lines=True), path), seconds(read, path)
        print(f"JSON Lines: pandas {peer:.3f} s; read in {whole / peer:.2f} times that")


if __name__ == "__main__":
    main()
