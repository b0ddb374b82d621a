"""How often each method's certificate is below the true error, on tasks where that is known.

    python -m benchmarks.coverage_of_certificates [--runs 100] [--rows 400] [--sorted] [--tiny]

Random labels have a true error of exactly 1/2. The other tasks' is measured on 50,000 new rows.
With --sorted the rows are stored in order of their label, and every run has the same seed.
"""

import argparse
import itertools
import statistics

import numpy as np

from genbound._certify.methods import METHODS
from genbound._certify.opening import Request, open_job
from genbound._certify.rows import LabelledRows
from genbound._data.sample import open_sample

TASKS = ("blobs", "ring", "random")
VARIANTS = {name: {"method": name} for name in METHODS}
VARIANTS["learned-prior"] = {"method": "pac-bayes", "prior_fraction": 0.5}


def draw(task: str, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows of a task, in columns of very different scales."""
    x, y = rng.standard_normal((n, 2 if task == "ring" else 5)), rng.integers(0, 2, n)
    if task == "blobs":  # The best possible error is Φ(−1.7), 4.5 %.
        x[:, :2] += (2 * y[:, None] - 1) * 1.7 / np.sqrt(2)
    if task == "ring":
        y = ((x**2).sum(1) > 2 * np.log(2)).astype(np.int64)
    scales = np.logspace(-2, 3, x.shape[1])
    return ((x + 20) * scales).astype(np.float32), y


def run(
    task: str, settings: dict, n: int, delta: float, seed: int, ordered: bool = False
) -> tuple[float, float]:
    """One certificate on a new sample, and its predictor's true error."""
    rng = np.random.default_rng([seed, n])
    request = Request(seed=0 if ordered else seed, delta=delta, **settings)
    x, y = draw(task, n, rng)
    rows = np.argsort(y, kind="stable") if ordered else np.arange(n)
    job = open_job(request, open_sample((x[rows], y[rows])))
    job.learn()
    evidence, _ = job.bound(delta)
    if task == "random":
        return evidence.value, 0.5
    x, y = draw(task, 50_000, rng)
    shortfalls = job.test_shortfalls(evidence, LabelledRows(x, y, np.zeros(len(y), np.uint64)))
    return evidence.value, int((shortfalls >= 0).sum()) / len(y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--delta", type=float, default=0.1)
    parser.add_argument("--methods", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--sorted", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.tiny:
        options.runs, options.rows, options.methods = 1, 100, ["holdout"]
    print("task, method: median certificate, median true error, failures")
    for name, task in itertools.product(options.methods, TASKS):
        found = [
            run(task, VARIANTS[name], options.rows, options.delta, seed, options.sorted)
            for seed in range(options.runs)
        ]
        values, errors = zip(*found, strict=True)
        print(
            f"{task}, {name}: {statistics.median(values):.3f}, {statistics.median(errors):.3f}, "
            f"{sum(value < error for value, error in found)} of {options.runs}",
            flush=True,
        )


if __name__ == "__main__":
    main()
