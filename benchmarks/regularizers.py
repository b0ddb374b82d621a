"""The survey's two conjectures, tested on networks that fit: docs/results/regularizers.md.

    python -m benchmarks.regularizers [--mnist FOLDER] [--fashion FOLDER] [--table FILE]
    python -m benchmarks.regularizers --tiny

Each FOLDER holds a data set's four IDX files. Runs that the table lacks are added to it, so the
script resumes after a kill: give a new --table to start afresh. With no folder it only draws.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib import ticker
from matplotlib.figure import Figure
from scipy import stats

import genbound
from benchmarks.idx import images
from genbound._base.files import write_file
from genbound._base.progress import track
from genbound._train.recipe import TrainingRecipe, train_arrays


class Task(NamedTuple):
    title: str
    epochs: int
    lr: float
    seeds: int
    strengths: dict


TASKS = {
    "mnist": Task(
        "MNIST", 15, 0.01, 4, {"l1": (1e-5, 5e-5), "l2": (1e-4, 5e-4), "spectral": (0.01, 0.05)}
    ),
    "fashion": Task(
        "Fashion-MNIST", 60, 0.005, 3, {"l1": (3e-6,), "l2": (3e-5,), "spectral": (0.005,)}
    ),
}
TINY = Task("digits", 3, 0.01, 2, {"spectral": (0.01,)})
SAMPLES = 10_000
NORM = 10  # About that of a raw image, so that one learning rate suits both kinds of input.
KEY = ["data", "change", "strength", "seed"]
BOUNDS = ["covering", "pac-bayes-margin"]


def one_run(task, folder, change, strength, seed):
    """Train with one change from the plain recipe. A seed fixes sample, start and batches."""
    (x, y), (test_x, test_y) = images(folder, "train"), images(folder, "t10k")
    rows = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))[:SAMPLES]
    x, y = x[rows], y[rows]
    if change == "normalised":
        x, test_x = (NORM * genbound.Normalize()(part) for part in (x, test_x))
    recipe = TrainingRecipe(
        arch="mlp:128,128",
        regularize=change if strength else "none",
        strength=strength,
        epochs=task.epochs,
        lr=task.lr,
        batch_size=200,
        schedule="one-cycle",
        seed=seed,
    )
    model, init, _ = train_arrays(x, y, 10, recipe, progress=False)
    report = genbound.analyze(model, (x, y), init=init)
    with torch.no_grad():
        wrong = model(test_x).argmax(1) != test_y
    return {
        "train_error": report.train.errors / report.train.n,
        "test_error": wrong.double().mean().item(),
        "log10_product": np.log10([layer.norm_upper for layer in report.layers]).sum(),
        **{name: report.bounds[name].log10_uncapped for name in BOUNDS},
    }


def run(task, folder, table):
    rows = pd.read_csv(table).to_dict("records") if table.exists() else []
    done = {tuple(row[key] for key in KEY) for row in rows}
    penalties = [(name, value) for name, values in task.strengths.items() for value in values]
    changes = [("plain", 0.0), *penalties, ("normalised", 0.0)]
    jobs = [(task.title, *change, seed) for seed in range(task.seeds) for change in changes]
    for job in track([job for job in jobs if job not in done], task.title):
        rows.append(dict(zip(KEY, job, strict=True)) | one_run(task, folder, *job[1:]))
        write_file(table, pd.DataFrame(rows).to_csv(index=False, float_format="%.5g"))


def half_width(groups):
    """Of a 95 % Student interval."""
    return groups.sem() * stats.t.ppf(0.975, groups.count() - 1)


def summarise(runs):
    """For each change: its means, and its difference from the plain run of the same seed."""
    runs = runs.set_index(KEY[1:]).drop(columns="data")
    runs[["train_error", "test_error"]] *= 100
    differences = runs.sub(runs.xs("plain").droplevel("strength"), level="seed")
    own, paired = (frame.groupby(KEY[1:3], sort=False) for frame in (runs, differences))
    return own.mean(), own.max(), paired.mean(), half_width(paired)


def label(change, strength):
    return f"{change} {strength:g}" if strength else change


def draw(runs, path):
    parts = list(runs.groupby("data", sort=False))
    heights = [len(part.groupby(KEY[1:3])) + 1 for _, part in parts]
    figure = Figure(figsize=(8.4, 1 + 0.33 * sum(heights)), layout="constrained")
    grid = figure.subplots(len(parts), 3, sharey="row", height_ratios=heights, squeeze=False)
    for (title, part), (fit, test, bound) in zip(parts, grid, strict=True):
        mean, _, change, half = summarise(part)
        places = np.arange(len(mean))
        fit.barh(places, mean["train_error"], height=0.5, color="#7b8491")
        fit.set(yticks=places, yticklabels=[label(*key) for key in mean.index])
        fit.set(xlabel="training error, %", ylim=(len(mean) - 0.5, -0.5))
        fit.set_title(title, loc="left", fontsize=10, weight="bold")
        test.errorbar(change["test_error"], places, xerr=half["test_error"], fmt="ok", ms=4)
        test.axvline(0, color="#7b8491", lw=0.8)
        test.set_xlabel("test error less plain's, points")
        for name, shift, style in zip(BOUNDS, (-0.15, 0.15), ("oC0", "sC1"), strict=True):
            ends = 10 ** (change[name].to_numpy() + np.outer([-1, 0, 1], half[name]))
            bound.errorbar(ends[1], places + shift, xerr=np.diff(ends, axis=0), fmt=style, ms=4)
        bound.axvline(1, color="#7b8491", lw=0.8)
        bound.set(xscale="log", xlabel="uncapped bound over plain's")
        bound.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 4, 6, 8)))
        bound.xaxis.set(major_formatter="{x:g}", minor_locator=ticker.NullLocator())
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(bound.containers, BOUNDS, loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def tabulate(runs):
    for title, part in runs.groupby("data", sort=False):
        mean, worst, change, half = summarise(part)
        print(f"\n{title}, {part['seed'].nunique()} seeds")
        for key, row in mean.iterrows():
            cells = [
                label(*key),
                f"{row.train_error:.2f} ({worst.train_error[key]:.2f})",
                f"{row.test_error:.2f}",
                f"{change.test_error[key]:+.2f} ± {half.test_error[key]:.2f}".replace("-", "−"),
                *(f"{10 ** row[name]:,.0f}" for name in ("log10_product", *BOUNDS)),
            ]
            print("|", " | ".join(cells), "|")


def main():
    here = Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in TASKS:
        parser.add_argument(f"--{name}", metavar="FOLDER")
    parser.add_argument("--table", type=Path, default=here / "regularizers.csv")
    parser.add_argument("--figure", type=Path, default=here.parent / "docs/img/regularizers.png")
    parser.add_argument("--tiny", action="store_true", help="a few seconds, and keeps no file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table, figure = arguments.table, arguments.figure
        if arguments.tiny:
            table, figure = Path(scratch, "runs.csv"), Path(scratch, "runs.png")
            run(TINY, None, table)
        for name, task in TASKS.items():
            if folder := getattr(arguments, name):
                run(task, folder, table)
        runs = pd.read_csv(table)
        draw(runs, figure)
        tabulate(runs)


if __name__ == "__main__":
    main()
