"""Draw the figures of docs/results/training.md from the example studies, and print its tables.

Usage: python examples/studies/figures.py RESULTS IMAGES

RESULTS holds the `--out` folder of each study, under the name of its file.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

import genbound

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"]
BOUNDS = ["pac-bayes-spectral", "covering", "pac-bayes-margin", "vc"]
UNCAPPED = [f"log10_uncapped.{name}" for name in BOUNDS]


def table(folder):
    return pd.read_parquet(folder / "results.parquet")


def panels(count, height=3.0, **keywords):
    figure = Figure(figsize=(8.4, height), layout="constrained")
    row = figure.subplots(1, count, **keywords)
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e9ecef")
        axes.set_axisbelow(True)
    return figure, row


def band(axes, values, keys, color, label=None, style="o-"):
    """The mean over seeds, with their range shaded."""
    spread = values.groupby(keys).agg(["mean", "min", "max"])
    axes.plot(spread.index, spread["mean"], style, color=color, label=label, markersize=4)
    axes.fill_between(spread.index, spread["min"], spread["max"], color=color, alpha=0.15, lw=0)


def log_axis(axes, values, label):
    ticks = sorted(set(values))
    axes.set(xscale="log", xlabel=label)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())


def margins(folder):
    figure, (left, right) = panels(2)
    runs, rows = genbound.load(folder / "study.json").runs, table(folder)
    rows["median"] = [np.median(run.normalized_margins) for run in runs]
    names = {0.0: "true labels", 0.25: "a quarter random", 1.0: "random labels"}
    for (noise, name), color in zip(names.items(), COLORS, strict=False):
        for run in (run for run in runs if run.settings["label_noise"] == noise):
            levels = np.linspace(0, 1, len(run.normalized_margins))
            label = name if run.settings["seed"] == 0 else None
            left.plot(run.normalized_margins, levels, color=color, label=label, lw=1.2)
        chosen = rows[rows["label_noise"] == noise]
        right.plot(chosen["median"], chosen["gap"], "o", color=color, label=name)
    left.set(xscale="log", xlabel="normalised margin", ylabel="share of training examples")
    right.set(xlabel="median normalised margin", ylabel="gap", xlim=(0, None), ylim=(0, 1))
    right.locator_params(axis="x", nbins=4)
    right.legend(frameon=False)
    shown = ["train_error", "test_error", "measure.inverse_margin", "median", *UNCAPPED]
    return figure, rows.groupby("label_noise")[shown].mean()


def width(folder):
    figure, (left, right) = panels(2)
    rows = table(folder)
    for name, column, color in zip(BOUNDS, UNCAPPED, COLORS, strict=True):
        band(left, 10 ** rows[column], rows["width"], color, name)
    band(right, rows["gap"], rows["width"], "black")
    left.set(yscale="log", ylabel="uncapped bound")
    right.set(ylabel="gap", ylim=(0, None))
    for axes in (left, right):
        log_axis(axes, rows["width"], "width")
    figure.legend(frameon=False, loc="outside upper center", ncols=4)
    return figure, rows.groupby("width")[["measure.params", "gap", *UNCAPPED]].mean()


def samples(folder):
    figure, (left, right) = panels(2, height=3.4)
    rows = table(folder)
    for (batch, chosen), style in zip(rows.groupby("batch_size"), ["o-", "s--"], strict=True):
        for name, column, color in zip(BOUNDS, UNCAPPED, COLORS, strict=True):
            label = name if style == "o-" else None
            band(left, 10 ** chosen[column], chosen["samples"], color, label, style)
        band(right, chosen["gap"], chosen["samples"], "black", f"batches of {batch}", style)
    left.set(yscale="log", ylabel="uncapped bound")
    right.set(ylabel="gap", ylim=(0, None))
    for axes in (left, right):
        log_axis(axes, rows["samples"], "training examples")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    shown = ["train_error", "gap", "measure.l2_dist", "measure.log_lipschitz", *UNCAPPED]
    return figure, rows.groupby(["batch_size", "samples"])[shown].mean()


def ranking(folder):
    study = genbound.load(folder / "study.json")
    scores = sorted([*study.scores, study.baseline], key=lambda score: -score.kendall_tau.value)
    titles = {
        "kendall_tau": "Kendall's τ",
        "granulated_tau": "granulated τ",
        "mutual_information": "information",
        "mean_sign_error": "sign-error:\nmean, worst (×)",
    }
    figure, row = panels(4, height=7.6, sharey=True)
    for axes, (key, title) in zip(row, titles.items(), strict=True):
        axes.set_title(title, fontsize=10)
        axes.tick_params(labelsize=8)
        for place, score in enumerate(scores):
            estimate = getattr(score, key)
            color = COLORS[score.measure.startswith("log10_uncapped")]
            if score is study.baseline:
                color = "black"
                axes.axvline(estimate.value, color=color, lw=0.8, linestyle="--")
            if estimate.low is not None:
                axes.plot([estimate.low, estimate.high], [place, place], color=color, lw=1)
            axes.plot(estimate.value, place, "o", color=color, markersize=3.5)
    worst = [score.robust_sign_error.value for score in scores]
    row[3].plot(worst, range(len(scores)), "x", color="black", markersize=4)
    row[0].set_yticks(range(len(scores)), [score.measure for score in scores])
    row[0].set_ylim(len(scores), -1)
    values = {
        score.measure: {key: getattr(score, key).value for key in (*titles, "robust_sign_error")}
        | {"low": score.kendall_tau.low, "high": score.kendall_tau.high}
        | score.tau_by_axis
        for score in scores
    }
    return figure, pd.DataFrame(values).T


def capacity(folder):
    figure, (left, right) = panels(2)
    rows = table(folder)
    # For each seed, the better of the learning rates.
    best = rows.groupby(["arch", "samples", "seed"], sort=False)["train_error"].min().reset_index()
    error = best["train_error"].clip(1e-12)
    best["bits"] = best["samples"] * (1 + error * np.log2(error) + (1 - error) * np.log2(1 - error))
    for (arch, chosen), color in zip(best.groupby("arch", sort=False), COLORS, strict=False):
        band(left, chosen["train_error"], chosen["samples"], color, arch)
        band(right, chosen["bits"], chosen["samples"], color)
    for axes, label in ((left, "training error"), (right, "bits stored")):
        axes.set(xlabel="random labels", ylabel=label, xticks=sorted(set(best["samples"])))
    left.legend(frameon=False)
    return figure, best.groupby(["arch", "samples"], sort=False)[["train_error", "bits"]].mean()


def tightness(results):
    """log₁₀ of each other bound over the covering bound, on all the MNIST networks."""
    rows = pd.concat(table(results / name) for name in ("margins", "width", "samples", "ranking"))
    ratios = rows[UNCAPPED].sub(rows["log10_uncapped.covering"], axis=0)
    return ratios.agg(["count", "min", "median", "max"]).to_string()


if __name__ == "__main__":
    results, images = map(Path, sys.argv[1:])
    images.mkdir(parents=True, exist_ok=True)
    for draw in (margins, width, samples, ranking, capacity):
        figure, numbers = draw(results / draw.__name__)
        figure.savefig(images / f"findings-{draw.__name__}.png", dpi=100)
        print(f"{draw.__name__}\n{numbers.to_string(float_format='{:.3g}'.format)}\n")
    print(tightness(results))
