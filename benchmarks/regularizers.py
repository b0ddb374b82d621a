"""Regularisers against one another: the experiment of docs/regularizers.md.

    python benchmarks/regularizers.py run FOLDER [--device cuda] [--workers N] [--table FILE]
    python benchmarks/regularizers.py draw [--table FILE] [--figure FILE]

FOLDER holds Fashion-MNIST's four IDX files. `run` adds the runs that the table lacks, so it resumes
after a kill: give a new --table to start afresh. `draw` needs only the table.
"""

import argparse
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib import ticker
from matplotlib.figure import Figure
from scipy import stats

import genbound
from genbound._base.files import write_file
from genbound._base.progress import track
from genbound._data.examples import bind
from genbound._data.sample import open_sample
from genbound._training.recipe import Recipe, train_arrays

HERE = Path(__file__).parent
ARCHS = {"dense": "mlp:128,128", "convolutional": "cnn:8,8"}
NOISES = (0.0, 0.3)
INPUTS = ("raw", "normalised")
STRENGTHS = {
    "none": (0.0,),
    "l1": (1e-5, 5e-5, 2e-4, 1e-3),
    "l2": (1e-4, 5e-4, 2e-3, 1e-2),
    "spectral": (2e-3, 1e-2, 4e-2, 2e-1),
    "projection": (1e-3, 5e-3, 2e-2, 1e-1),
}
TRAINING = {"epochs": 35, "batch_size": 100, "lr": 7e-3}
SIZES = (1000, 5000)  # Training and validation images.
SEEDS, TUNING_SEED = range(5), 5
CELL = ["network", "noise", "inputs", "regularize"]
KEY = [*CELL, "strength", "seed"]
COLUMNS = {
    "test_error": "test error, %",
    "covering": "uncapped covering",
    "pac-bayes-margin": "uncapped pac-bayes-margin",
}


@cache
def images(folder, part):
    """Images averaged down to 14 × 14, with values from 0 to 1, and their labels."""
    sample = open_sample(next(Path(folder).glob(f"{part}-images*")))
    x, y = bind(sample, input_shape=(1, 28, 28), outputs=10).arrays()
    return torch.nn.functional.avg_pool2d(torch.from_numpy(x), 2) / 255, torch.from_numpy(y)


def draw_sample(folder, noise, seed):
    """Training and validation images. A share `noise` of all labels moves to another class."""
    x, y = images(folder, "train")
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randperm(len(y), generator=generator)[: sum(SIZES)]
    wrong = torch.rand(len(rows), generator=generator) < noise
    labels = (y[rows] + wrong * torch.randint(1, 10, (len(rows),), generator=generator)) % 10
    return zip(x[rows].split(SIZES), labels.split(SIZES), strict=True)


@torch.no_grad()
def error(model, x, y, device):
    guesses = torch.cat([model(rows.to(device)).argmax(1).cpu() for rows in x.split(1000)])
    return (guesses != y).double().mean().item()


def one_run(job, folder, device):
    torch.set_num_threads(1)
    network, noise, inputs, regularize, strength, seed = job
    train, validation = draw_sample(folder, noise, seed)
    recipe = Recipe(
        arch=ARCHS[network],
        no_bias=network == "convolutional",  # Hence no BatchNorm, which would undo L1 and L2.
        normalize=inputs == "normalised",
        regularize=regularize,
        strength=strength,
        seed=seed,
        device=device,
        **TRAINING,
    )
    model, init, _ = train_arrays(*train, 10, recipe, progress=False)
    row = dict(zip(KEY, job, strict=True))
    if seed == TUNING_SEED:
        return row | {"validation_error": error(model.to(device), *validation, device)}
    report = genbound.analyze(model, train, init=init)
    return row | {
        "train_error": report.train.errors / report.train.n,
        "test_error": error(model.to(device), *images(folder, "t10k"), device),
        "log10_lipschitz": report.log10_lipschitz_upper,
        "median_margin": float(np.median(report.margins.quantiles)),
        **{name: report.bounds[name].log10_uncapped for name in list(COLUMNS)[1:]},
    }


def run(folder, table, device, workers):
    rows = pd.read_csv(table).to_dict("records") if table.exists() else []
    cells = list(itertools.product(ARCHS, NOISES, INPUTS, STRENGTHS))

    def complete(pool, jobs, description):
        done = {tuple(row[key] for key in KEY) for row in rows}
        futures = [pool.submit(one_run, job, folder, device) for job in jobs if job not in done]
        for future in track(as_completed(futures), description, len(futures)):
            rows.append(future.result())
            frame = pd.DataFrame(rows).sort_values(KEY)
            write_file(table, frame.to_csv(index=False, float_format="%.5g"))

    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        trials = [(*cell, s, TUNING_SEED) for cell in cells for s in STRENGTHS[cell[-1]]]
        complete(pool, trials, "Tuning")
        tuned = pd.read_csv(table).query(f"seed == {TUNING_SEED}")
        best = tuned.loc[tuned.groupby(CELL)["validation_error"].idxmin(), KEY[:-1]].to_numpy()
        complete(pool, [(*choice, seed) for choice in best for seed in SEEDS], "Seeds")


def summarise(table):
    """Each cell's mean and the half-width of its 95 % Student interval. Bounds are logarithms."""
    runs = pd.read_csv(table).query(f"seed != {TUNING_SEED}")
    runs[["test_error", "train_error"]] *= 100
    groups = runs.drop(columns=["seed", "validation_error"]).groupby(CELL)
    return groups.mean(), groups.sem() * stats.t.ppf(0.975, groups.count() - 1)


def zoom(axes, mean, half):
    """Keep a cell with a collapsed run from hiding the others, and write its mean at the edge."""
    tight = half < 10
    axes.set_xlim((mean - half)[tight].min() - 0.3, (mean + half)[tight].max() + 0.3)
    for (_, name), value in mean[~tight].items():
        place = axes.get_xlim()[1], list(STRENGTHS).index(name) - 0.25
        axes.text(*place, f"mean {value:.1f} →", ha="right", va="bottom", fontsize=8)


def draw(table, path):
    mean, half = summarise(table)
    figure = Figure(figsize=(9, 8.5), layout="constrained")
    grid = figure.subplots(len(ARCHS) * len(NOISES), len(COLUMNS), sharey=True)
    for panels, (network, noise) in zip(grid, itertools.product(ARCHS, NOISES), strict=True):
        title = f"{network}, {f'{noise:.0%} noisy' if noise else 'clean'} labels"
        panels[0].set_title(title.replace("%", " %"), loc="left", fontsize=10, weight="bold")
        for axes, (column, label) in zip(panels, COLUMNS.items(), strict=True):
            for inputs, shift, style in zip(INPUTS, (-0.15, 0.15), ("oC0", "sC1"), strict=True):
                cells = [(network, noise, inputs, name) for name in STRENGTHS]
                middle, width = (frame.loc[cells, column].to_numpy() for frame in (mean, half))
                points = np.array([middle - width, middle, middle + width])
                points = points if column == "test_error" else 10**points
                places, bars = np.arange(len(cells)) + shift, np.diff(points, axis=0)
                axes.errorbar(points[1], places, xerr=bars, fmt=style, ms=4, label=inputs)
            axes.set(xlabel=label, xscale="linear" if column == "test_error" else "log")
            axes.set(yticks=range(len(STRENGTHS)), yticklabels=list(STRENGTHS), ylim=(4.5, -0.5))
            if column == "test_error":
                zoom(axes, mean.loc[network, noise][column], half.loc[network, noise][column])
            else:
                axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
                axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
                axes.tick_params(which="minor", labelbottom=False)
            axes.grid(axis="x", alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.savefig(path, dpi=110)


def tabulate(table):
    """Print the page's tables. Runs with one seed share their sample, so changes are paired."""
    mean, half = summarise(table)
    errors = 100 * pd.read_csv(table).query(f"seed != {TUNING_SEED}").pivot(
        index=CELL, columns="seed", values="test_error"
    )
    for network, noise in itertools.product(ARCHS, NOISES):
        print(f"\n{network}, label noise {noise}")
        for name, inputs in itertools.product(STRENGTHS, INPUTS):
            m, h = (frame.loc[network, noise, inputs, name] for frame in (mean, half))
            bounds = [
                "{:,.0f} ({:,.0f}–{:,.0f})".format(*10 ** (m[key] + h[key] * np.array([0, -1, 1])))
                for key in list(COLUMNS)[1:]
            ]
            strength = f"{m.strength:g}" if m.strength else ""
            tested = f"{m.test_error:.1f} ± {h.test_error:.1f}"
            cell = errors.loc[network, noise, inputs]
            gaps = cell.loc[name] - cell.loc["none"]
            width = gaps.sem() * stats.t.ppf(0.975, len(gaps) - 1)
            change = "" if name == "none" else f"{gaps.mean():+.1f} ± {width:.1f}".replace("-", "−")
            print("|", " | ".join([name, inputs, strength, tested, change, *bounds]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["run", "draw"])
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--table", type=Path, default=HERE / "regularizers.csv")
    parser.add_argument("--figure", type=Path, default=HERE.parent / "docs/img/regularizers.png")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.action == "draw":
        draw(arguments.table, arguments.figure)
        tabulate(arguments.table)
    elif arguments.folder is None:
        parser.error("run needs the folder of Fashion-MNIST")
    else:
        run(arguments.folder, arguments.table, arguments.device, arguments.workers)


if __name__ == "__main__":
    main()
