"""Fewer labels: repeated looks, a judge, and labels only where two models differ.

`--xstest` takes a table of XSTest's verdicts (Röttger et al. 2024), with the human one under
`final_label` and GPT-4's under `gpt4_label`. If ppi_py is installed, it gets the same samples.
"""

import argparse
import importlib.util
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binom

import genbound


def gate(limit, *, sequential=True):
    """Whether `holdout` passes so many errors in so many rows."""
    asked = {"require": limit, "sequential": sequential}
    return lambda errors, n: genbound.holdout(errors=errors, samples=n, **asked).passed


def looking_every_ten_rows(passes, rate, rows):
    """The chance that a model with this error rate ever passes, and the mean rows at the stop.

    Both are exact: `going` holds the chance of each count of errors among the runs that go on.
    """
    going, allowed, used = np.ones(1), -1, 0.0
    for n in range(10, rows + 1, 10):
        used += 10 * going.sum()
        going = np.convolve(going, binom.pmf(range(11), 10, rate))
        while passes(allowed + 1, n):
            allowed += 1
        going[: allowed + 1] = 0
        if going.sum() < 1e-6:
            break
    return 1 - going.sum(), used


def looks(rows):
    """False passes at the limit, and the rows that a good model needs."""
    for sequential in (True, False):
        false, _ = looking_every_ten_rows(gate(0.02, sequential=sequential), 0.02, rows)
        print(f"False passes up to {rows:,} rows, sequential={sequential}: {false:.4f}")
    for rate, limit in ((0.01, 0.02), (0.1, 0.15), (0.05, 0.15)):
        _, used = looking_every_ten_rows(gate(limit), rate, 3 * rows)
        fixed = genbound.plan(expect=rate, require=limit).samples
        print(
            f"Error {rate}, limit {limit}: {used:.0f} rows on average; a fixed size needs {fixed}"
        )


def judge(name, human, verdicts, rows, labels, runs):
    """Resample rows from a population, and give each tool's false lower bounds and mean slack."""
    rng, found = np.random.default_rng(0), {}
    for _ in range(runs):
        picks = rng.integers(0, len(human), rows)
        y, f = human[picks].astype(float), verdicts[picks].astype(float)
        table = pd.DataFrame({"human": np.where(np.arange(rows) < labels, y, np.nan), "judge": f})
        results = {
            "labels alone": genbound.holdout(table[["human"]][:labels], value="human"),
            "with the judge": genbound.holdout(
                table, value="human", judge="judge", assume="random-labels"
            ),
        }
        bounds = {tool: (x.value, x.guarantees[0].estimate) for tool, x in results.items()}
        if importlib.util.find_spec("ppi_py"):
            from ppi_py import ppi_mean_ci

            # The lower end of a 90 % interval is a one-sided bound at 95 %.
            low, high = ppi_mean_ci(y[:labels], f[:labels], f[labels:], alpha=0.1)
            bounds["ppi_py"] = low.item(), (low + high).item() / 2
        for tool, (bound, estimate) in bounds.items():
            found.setdefault(tool, []).append((bound > human.mean(), estimate - bound))
    print(f"{name}, which agrees on {np.mean(human == verdicts):.2f}; {labels} labels:")
    for tool, outcomes in found.items():
        false, mean = np.mean(outcomes, axis=0)
        ratio = mean / np.mean(found["labels alone"], axis=0)[1]
        print(f"  {tool}: false in {false:.3f} of {runs}, slack {mean:.4f}, ratio {ratio:.3f}")


def judges(xstest, rows, runs):
    """A real judge if one is given, a good simulated one, and a useless one."""
    rng = np.random.default_rng(0)
    human = rng.random(100_000) < 0.5
    if xstest:
        refused = pd.read_csv(xstest)[["final_label", "gpt4_label"]].map(lambda x: "refusal" in x)
        human, verdicts = refused.to_numpy().T
        for labels in (30, 300):
            judge("XSTest's judge", human, verdicts, rows, labels, runs)
        human = np.tile(human, 50)
    judge("A good judge", human, human ^ (rng.random(len(human)) < 0.1), rows, 300, runs)
    judge("A useless judge", human, rng.permutation(human), rows, 300, runs)


def two_models(rows):
    """Three classes, and two models that differ on a twentieth of the rows."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 3, rows)
    old = np.where(rng.random(rows) < 0.85, y, (y + 1) % 3)
    new = np.where(rng.permutation(rows) < rows // 20, (old + rng.integers(1, 3, rows)) % 3, old)
    table = pd.DataFrame({"id": np.arange(rows), "new": new, "old": old})
    models = {"prediction": "new", "against": "old"}
    whole = genbound.holdout(table.assign(label=y), label="label", **models)
    print(f"Two models, all {rows:,} labels: {whole.value:.6f}")
    few = genbound.holdout(table.assign(label=np.where(new != old, y, np.nan)), **models)
    print(f"  the {rows // 20} rows on which they differ: {few.value:.6f}")
    with tempfile.TemporaryDirectory() as folder:
        for budget in (rows // 20, rows // 50):
            out = Path(folder, f"{budget}.csv")
            genbound.plan(table, budget=budget, out=out, **models)
            drawn = pd.read_csv(out)
            drawn["label"] = np.where(drawn.to_label == "yes", y[drawn.id], np.nan)
            print(f"  a draw of {budget}: {genbound.holdout(drawn, **models).value:.6f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a few seconds")
    parser.add_argument("--only", choices=["looks", "judges", "models"])
    parser.add_argument("--xstest", type=Path, help="a CSV file of XSTest's verdicts")
    flags = parser.parse_args()
    if flags.only in (None, "looks"):
        looks(100 if flags.tiny else 10_000)
    if flags.only in (None, "judges"):
        judges(flags.xstest, *((1000, 2) if flags.tiny else (20_000, 1000)))
    if flags.only in (None, "models"):
        two_models(1000 if flags.tiny else 10_000)
