"""What each regulariser does to the error, the bounds and robustness: docs/results/training.md.

    python -m benchmarks.regularizers [--mnist FOLDER] [--table FILE] [--tiny]

FOLDER holds MNIST's four IDX files. Runs that the table lacks are added to it, so the script
resumes after a kill. Give a new --table to start afresh. With no folder it prints the stored runs.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats

import genbound
from benchmarks.idx import images
from genbound._base.files import write_file
from genbound._train.train import TrainingRecipe, build, train_model

# Each change from the plain recipe, with its strengths. For `orthogonal` that is the radius.
CHANGES = {
    "plain": [0],
    "l1": [5e-5, 5e-4],
    "l2": [5e-4, 5e-3],
    "spectral": [0.05, 0.5],
    "projection": [1 / 16],
    "normalised": [0],
    "orthogonal": [1],
}
TINY = {"plain": [0], "spectral": [0.05]}
SEEDS, SAMPLES, EPOCHS = 3, 10_000, 15
NORM = 10  # About that of a raw image, so that one learning rate suits both kinds of input.
RADII = (0.5, 1.0)
KEY = ["change", "strength", "seed"]


def one_run(folder, change, strength, seed):
    """Train with one change from the plain recipe. A seed fixes sample, start and batches."""
    (x, y), (test_x, test_y) = images(folder, "train"), images(folder, "t10k")
    rows = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))[:SAMPLES]
    x, y = x[rows], y[rows]
    settings, radius = {"arch": "mlp:128,128"}, None
    if change == "normalised":
        x, test_x = (NORM * genbound.Normalize()(part) for part in (x, test_x))
    elif change == "orthogonal":
        settings, radius = {"arch": "orthogonal:128,128"}, strength
    elif strength:
        settings |= {"regularize": change, "strength": strength}
    recipe = TrainingRecipe(
        epochs=EPOCHS, lr=0.01, batch_size=200, schedule="one-cycle", seed=seed, **settings
    )
    model = build(recipe, tuple(x.shape[1:]), 10)
    init = copy.deepcopy(model)
    train_model(model, x, y, 10, recipe, radius)
    profile = genbound.profile(model, (x, y), init=init)
    # Normalisation has no Lipschitz constant, so those runs have no radius in pixels.
    metrics = ["error", *(f"robust-error[{r:g}]" for r in RADII if change != "normalised")]
    held = genbound.holdout((test_x, test_y), model=model, metrics=metrics, classes=range(10))
    measured = {claim.metric: claim.estimate for claim in held.guarantees}
    robust = {f"robust_{r}": measured.get(f"robust-error[{r:g}]", np.nan) for r in RADII}
    return {
        "train_error": (profile.margins <= 0).mean(),
        "test_error": measured["error"],
        **robust,
        "log10_product": np.log10([layer.spectral for layer in profile.norms]).sum(),
        "log10_covering": genbound.theory.covering_bound(profile, 0.05).log10_uncapped,
    }


def run(changes, seeds, folder, table):
    rows = pd.read_csv(table).to_dict("records") if table.exists() else []
    done = {tuple(row[key] for key in KEY) for row in rows}
    for seed in range(seeds):
        for job in [(name, x, seed) for name, strengths in changes.items() for x in strengths]:
            if job not in done:
                rows.append(dict(zip(KEY, job, strict=True)) | one_run(folder, *job))
                write_file(table, pd.DataFrame(rows).to_csv(index=False, float_format="%.5g"))


def tabulate(runs):
    """Means over the seeds, with errors in percent and half of a 95 % Student interval."""
    groups = runs.groupby(KEY[:2], sort=False)
    means = groups.mean()
    halves = groups.sem().mul(stats.t.ppf(0.975, groups.size() - 1), axis=0)
    errors = ["test_error", *(f"robust_{r}" for r in RADII)]
    print("| Change | train_error |", " | ".join(errors), "| product of norms | covering |")
    for (change, strength), row in means.iterrows():
        cells = [
            f"{change} {strength:g}" if strength else change,
            f"{100 * row.train_error:.1f}",
            *(f"{100 * row[x]:.1f} ± {100 * halves[x][change, strength]:.1f}" for x in errors),
            f"{10**row.log10_product:.3g}",
            f"{10**row.log10_covering:,.0f}",
        ]
        print("|", " | ".join(cells), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mnist", metavar="FOLDER")
    parser.add_argument("--table", type=Path, default=Path(__file__).with_suffix(".csv"))
    parser.add_argument("--tiny", action="store_true", help="a few seconds, and keeps no file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "runs.csv") if arguments.tiny else arguments.table
        if arguments.tiny:
            run(TINY, 2, None, table)
        elif arguments.mnist:
            run(CHANGES, SEEDS, arguments.mnist, table)
        tabulate(pd.read_csv(table))


if __name__ == "__main__":
    main()
