"""`genbound holdout`: how often its guarantees fail, and what they cost."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

import genbound

# Row by label, column by prediction.
CONFUSION = np.array([[0.42, 0.12, 0.06], [0.06, 0.18, 0.06], [0.02, 0.02, 0.06]])
COSTS = np.array([[0, 1, 1], [5, 0, 1], [2, 2, 0]])
COST = genbound.Loss(lambda y, p: COSTS[y, p], 0, 5, name="cost")
TRUE = {
    "error": 0.34,
    "balanced-error": (0.3 + 0.4 + 0.4) / 3,
    "recall[1]": 0.6,
    "precision[1]": 0.18 / 0.32,
    "false-positive-rate[1]": 0.14 / 0.7,
    "within[1]": 0.92,
    "cost": float((CONFUSION * COSTS).sum()),
}


@dataclass(frozen=True)
class World:
    """A source of held-out tables, what is asked of them, and the true value of each metric."""

    draw: Callable[[np.random.Generator], pd.DataFrame]
    asked: dict
    truth: dict = field(default_factory=lambda: TRUE)

    def failure_rate(self, runs, delta, **changes):
        """The share of runs in which any guarantee is false."""
        rng, failures = np.random.default_rng(0), 0
        for _ in range(runs):
            asked = {"label": "y", "prediction": "p", "delta": delta, **self.asked, **changes}
            failures += self.fails(genbound.holdout(self.draw(rng), **asked))
        return failures / runs

    def fails(self, result):
        """Whether any guarantee of a result is false."""
        return any(
            (g.value - self.truth[g.metric]) * (1 if g.side == "upper" else -1) < 0
            for g in result.guarantees
        )


def rows(rng, n=300):
    """Independent rows, stored sorted by label and prediction, in subgroups of unequal size."""
    y, p = np.divmod(np.sort(rng.choice(9, n, p=CONFUSION.ravel())), 3)
    return pd.DataFrame({"y": y, "p": p, "site": rng.geometric(0.3, n)})


def patients(rng, n=100):
    """Each patient's rows are copies of one, and a patient with a wrong answer has fewer rows.

    The average over patients is as for `rows`. The average over rows flatters the model. A
    patient is seen at up to two sites.
    """
    table = rows(rng, n).rename_axis("patient").reset_index()
    sites = rng.integers(0, 3, (n, 2))
    table = table.loc[table.index.repeat(rng.integers(2, np.where(table.y == table.p, 10, 6)))]
    return table.assign(site=sites[table.patient, np.arange(len(table)) % 2])


def pairs(rng, n=300):
    """The first model alone errs on 0.1 of the rows, and the second alone on 0.15."""
    kind = np.sort(rng.choice(4, n, p=[0.65, 0.1, 0.15, 0.1]))
    return pd.DataFrame({"y": 0, "p": kind % 2, "old": kind // 2})


EVERY_METRIC = [COST if name == "cost" else name for name in TRUE]
UNGROUPED = {"group": None, "assume": ["repeated-ids", "dependent-rows"]}
CLASSES = {"classes": [0, 1, 2]}
WORLDS = {
    **{
        name: World(rows, {"metrics": [x], **CLASSES})
        for name, x in zip(TRUE, EVERY_METRIC, strict=True)
    },
    "all metrics": World(rows, {"metrics": EVERY_METRIC, **CLASSES}),
    "error by subgroup": World(rows, {"by": "site"}),
    "groups": World(patients, {"group": "patient"}),
    "all metrics, groups and subgroups": World(
        patients, {"metrics": EVERY_METRIC, "group": "patient", "by": "site", **CLASSES}
    ),
    "paired": World(pairs, {"against": "old"}, {"error-difference": -0.05}),
}


def coverage(runs):
    """At δ = 0.05, and with the groups ignored for comparison."""
    for name, world in WORLDS.items():
        print(f"{name}: failed in {world.failure_rate(runs, 0.05):.3f} of {runs} runs")
    ignored = WORLDS["groups"].failure_rate(runs, 0.05, **UNGROUPED)
    print(f"groups, ignored: failed in {ignored:.3f}")


def child_seconds(command):
    """The processor time of a command."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def speed(n, repeats):
    """The least processor time of several runs, taken in turn."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, n)
    table = pd.DataFrame({"y": y, "p": y ^ (rng.random(n) < 0.1)})
    subgroups = table.assign(one=0, many=rng.integers(0, 100, n))
    with tempfile.TemporaryDirectory() as folder:
        plain, split = Path(folder, "plain.csv"), Path(folder, "split.csv")
        table.to_csv(plain, index=False)
        subgroups.to_csv(split, index=False)
        gate = ["-m", "genbound", "holdout", "--label", "y", "--prediction", "p"]
        commands = {
            "pandas": ["-c", f"import pandas; pandas.read_csv({str(plain)!r})"],
            "holdout": [*gate, plain],
            "one": [*gate, split, "--by", "one"],
            "many": [*gate, split, "--by", "many"],
        }
        runs = [{name: child_seconds(x) for name, x in commands.items()} for _ in range(repeats)]
    least = pd.DataFrame(runs).min()
    for by in ("one", "many"):
        times = []
        for _ in range(repeats):
            start = time.process_time()
            genbound.holdout(subgroups, label="y", prediction="p", by=by)
            times.append(time.process_time() - start)
        least[f"{by}, in Python"] = min(times)
    for top, bottom in (
        ("holdout", "pandas"),
        ("many", "one"),
        ("many, in Python", "one, in Python"),
    ):
        ratio = least[top] / least[bottom]
        print(f"{n:,} rows: {top} {least[top]:.3f} s, {bottom} {least[bottom]:.3f} s: {ratio:.2f}")


def speed_of_scores(n, repeats):
    """The processor time of a mean and of an AUC, against scikit-learn's AUC with no bound."""
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, n)
    table = pd.DataFrame({"y": y, "s": 1 / (1 + np.exp(-rng.normal(y)))})
    calls = {
        "roc_auc_score": lambda: roc_auc_score(table.y, table.s),
        "mean": lambda: genbound.holdout(table, value="s"),
        "auc": lambda: genbound.holdout(table, label="y", score="s", metrics="auc"),
    }
    least = {
        name: min(timeit.repeat(call, timer=time.process_time, number=1, repeat=repeats))
        for name, call in calls.items()
    }
    for name in ("mean", "auc"):
        ratio = least[name] / least["roc_auc_score"]
        print(f"{n:,} scores: {name} {least[name]:.3f} s: {ratio:.2f} times roc_auc_score")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a few seconds")
    parser.add_argument("--only", choices=["coverage", "speed"])
    flags = parser.parse_args()
    if flags.only in (None, "coverage"):
        coverage(3 if flags.tiny else 200)
    if flags.only in (None, "speed"):
        size = (1000, 1) if flags.tiny else (10**6, 3)
        speed(*size)
        speed_of_scores(*size)
