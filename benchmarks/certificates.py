"""The table of certificates on MNIST and Fashion-MNIST, and the methods compared by sample size.

    python -m benchmarks.certificates table FOLDER [--rows holdout compression] [--verify]
    python -m benchmarks.certificates sizes FOLDER [--sizes 300 3000]
    python -m benchmarks.certificates --tiny

FOLDER holds the four IDX files of either data set, under their usual names.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import genbound
from benchmarks.idx import images
from genbound._certify.methods import METHODS
from genbound._data.examples import bind
from genbound._data.sample import open_sample

DELTA = 0.035
TRAIN, TEST = "train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte.gz"
ROWS = {name: {"method": name} for name in METHODS} | {
    "learned-prior": {"method": "pac-bayes", "prior_fraction": 0.7},
    "plain-network": {"method": "pac-bayes", "arch": "mlp:600,600,600"},
}


def table(options: argparse.Namespace) -> None:
    """One certificate for each row. Times include reading the data and writing the folder."""
    if options.tiny:
        train, test = (tuple(part[:200] for part in images(None, x)) for x in ("train", "t10k"))
    else:
        train, test = options.folder / TRAIN, options.folder / TEST
    for row in options.rows:
        with tempfile.TemporaryDirectory() as out:
            settings = {"delta": DELTA, "device": options.device, **ROWS[row]}
            started = time.process_time()
            found = genbound.certify(train=train, test=test, out=out, **settings)
            seconds, checked = time.process_time() - started, ""
            if options.verify:
                status = genbound.verify(out, train, device=options.device).status
                checked = f", {status} in {time.process_time() - started - seconds:.0f} s"
        print(
            f"{row}: {found.value:.5f}, test error {found.test.errors / found.test.n:.4f}, "
            f"{seconds:.0f} s of CPU{checked}; n = {found.n}, {found.terms}",
            flush=True,
        )


def sizes(options: argparse.Namespace) -> None:
    """The median certificate of each method's defaults, on random subsets of the training set."""
    sample = open_sample(options.folder / TRAIN)
    x, y = bind(sample, input_shape=sample.natural_shape, outputs=None).arrays()
    for size in options.sizes:
        for name in (row for row in options.rows if row != "plain-network"):
            values = []
            for seed in range(options.repeats):
                rows = np.random.default_rng(seed).choice(len(y), size, replace=False)
                common = {"delta": DELTA, "seed": seed, "device": options.device}
                values.append(
                    genbound.certify(train=(x[rows], y[rows]), **common, **ROWS[name]).value
                )
            print(f"{size} rows, {name}: {statistics.median(values):.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["table", "sizes"], nargs="?", default="table")
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--verify", action="store_true")
    parser.add_argument("--sizes", nargs="+", type=int, default=[300, 3000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.tiny:
        arguments.job, arguments.rows = "table", ["pick-to-learn"]
    elif arguments.folder is None:
        parser.error("name the FOLDER, or pass --tiny")
    {"table": table, "sizes": sizes}[arguments.job](arguments)
