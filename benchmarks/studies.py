"""Studies: two workers against one, and the bookkeeping of many trivial runs.

python -m benchmarks.studies [workers | bookkeeping] [--tiny]

Both are timed by the clock, so they need a quiet machine with two free cores.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from genbound._study import study as driver
from genbound._study.result import Run
from genbound._study.workers import run_locally

DATA = '[data]\ntrain = "train.npz"\ntest = "test.npz"\n'


def write_data(folder: Path) -> None:
    random = np.random.default_rng(0)
    for name in ("train", "test"):
        x = random.standard_normal((2000, 64), dtype=np.float32)
        np.savez(folder / f"{name}.npz", x=x, y=x[:, :10].argmax(1))


def timed(folder: Path, grid: str, out: str, workers: int) -> float:
    (folder / "study.toml").write_text(f"{DATA}[grid]\n{grid}")
    start = time.perf_counter()
    result = driver.study(folder / "study.toml", out=folder / out, workers=workers)
    seconds = time.perf_counter() - start
    assert all(run.status == "done" for run in result.runs)
    return seconds


def workers(folder: Path, tiny: bool) -> None:
    """The same 60 runs, the start of the workers included."""
    grid = f'arch = "mlp:256,256"\nepochs = 40\nseed = {list(range(60))}'
    if tiny:
        grid = 'arch = "linear"\nepochs = 1\n[measures]\nonly = "l2"'
    one, two = (timed(folder, grid, f"workers-{count}", count) for count in (1, 2))
    tables = {(folder / f"workers-{count}/results.csv").read_bytes() for count in (1, 2)}
    assert len(tables) == 1
    print(f"one worker {one:.1f} s, two workers {two:.1f} s: {one / two:.2f} times as fast")


def bookkeeping(folder: Path, tiny: bool) -> None:
    """All but training: the grid, a worker's round trip, the store, the statistics, the tables."""
    random = np.random.default_rng(0)

    def trivial(_plan, tasks, count):
        for key, _ in run_locally(bool, tasks, count):
            gap, *values = random.random(5).tolist()
            measures = dict(zip("abcd", values, strict=True))
            settings = tasks[key].settings
            run = Run(id=key, settings=settings, status="done", gap=gap, measures=measures)
            yield key, (run, True)

    print(" runs  first start  per run  restart  per run")
    for runs in [25] if tiny else [2500, 10_000]:
        grid = 'arch = "linear"\nlr = [0.1, 0.2, 0.3, 0.4, 0.5]\nepochs = [1, 2, 3, 4, 5]\n'
        grid += f"seed = {list(range(runs // 25))}"
        with mock.patch.object(driver, "run_locally", trivial):
            times = [timed(folder, grid, f"runs-{runs}", 1) for _ in range(2)]
        print(f"{runs:5}    " + "".join(f"{t:7.1f} s {1000 * t / runs:5.1f} ms" for t in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["workers", "bookkeeping"])
    parser.add_argument("--tiny", action="store_true", help="a few seconds; it measures nothing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch))
        for part in (workers, bookkeeping):
            if arguments.part in (None, part.__name__):
                part(Path(scratch), arguments.tiny)


if __name__ == "__main__":
    main()
