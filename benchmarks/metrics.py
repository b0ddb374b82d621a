"""The metrics of `genbound.holdout`: how often their guarantees are false, and their slack.

All data is simulated, so the true value of each metric is known.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import norm, rankdata

import genbound

Z = norm.ppf(0.95)
SCORED = {"label": "y", "score": "s", "positive": 1}


@dataclass(frozen=True)
class Scores:
    """Two classes whose scores are normal, or rounded to whole numbers so that most of them tie.

    A rival's scores tell the classes apart less well. Both sites have the same distribution, so
    the true gap between them is 0.
    """

    n: int
    share: float
    tied: bool = False
    shift: float = 1.5

    def draw(self, rng):
        """Rows that are stored sorted by label and score."""
        y = (rng.random(self.n) < self.share).astype(int)
        s, old = rng.normal(size=(2, self.n)) + np.outer([self.shift, 1], y)
        s, old = (s.round(), old.round()) if self.tied else (s, old)
        rows = pd.DataFrame({"y": y, "s": s, "old": old, "site": rng.integers(0, 2, self.n)})
        return rows.sort_values(["y", "s"], ignore_index=True)

    def rates(self, threshold, shift=None):
        """The true recall and false-positive rate of `score > threshold`."""
        cut = np.floor(threshold) + 0.5 if self.tied else threshold
        return norm.sf(cut - (self.shift if shift is None else shift)), norm.sf(cut)

    def truth(self, threshold, shift=None, share=None):
        """Every metric's true value, in a population with this share of positives."""
        shift, p = self.shift if shift is None else shift, self.share if share is None else share
        r, f = self.rates(threshold, shift)
        tp, fn, fp, tn = p * r, p * (1 - r), (1 - p) * f, (1 - p) * (1 - f)
        auc = norm.cdf(shift / np.sqrt(2))
        if self.tied:
            edges = np.arange(-12, 13) + 0.5
            good, bad = np.diff(norm.cdf(edges - shift)), np.diff(norm.cdf(edges))
            auc = good @ (bad.cumsum() - bad / 2)
        return {
            "error": fn + fp,
            "accuracy": tp + tn,
            "balanced-error": (1 - r + f) / 2,
            "recall[1]": r,
            "false-positive-rate[1]": f,
            "precision[1]": tp / (tp + fp),
            "f1[1]": 2 * tp / (2 * tp + fp + fn),
            "macro-f1": tp / (2 * tp + fp + fn) + tn / (2 * tn + fp + fn),
            "auc": auc,
        }

    def truths(self, threshold, share=None):
        """Also each metric's difference from the rival's, and its gap between the sites."""
        own, old = self.truth(threshold, share=share), self.truth(threshold, 1, share)
        differences = {f"{name}-difference": own[name] - old[name] for name in own}
        return own | differences | {f"{name}-gap": 0.0 for name in own}


@dataclass(frozen=True)
class Trial:
    """A source of tables, what is asked of them, and the true values given a result."""

    draw: Callable
    asked: dict
    truth: Callable

    def failures(self, runs, delta=0.05):
        """The share of runs with a false guarantee, and how many runs were refused."""
        rng, false, refused = np.random.default_rng(0), 0, 0
        for _ in range(runs):
            try:
                result = genbound.holdout(self.draw(rng), delta=delta, **self.asked)
            except genbound.InputError:
                refused += 1
                if refused == runs:
                    raise
                continue
            truth = self.truth(result)
            false += any(
                (one.value - truth[one.metric]) * (1 if one.side == "upper" else -1) < 0
                for one in result.guarantees
            )
        return false / (runs - refused), refused


def scored_trials(world):
    """Each question that is asked of two classes and their scores."""

    def trial(share=None, **asked):
        asked = {**SCORED, "threshold": 0.7} | asked
        chosen = asked["threshold"] == "choose"
        return Trial(
            world.draw, asked, lambda x: world.truths(x.threshold if chosen else 0.7, share)
        )

    single = ("accuracy", "recall[1]", "precision[1]", "f1[1]", "macro-f1", "auc")
    paired = ("error-difference", "f1[1]-difference", "auc-difference")
    return {
        **{name: trial(metrics=name) for name in single},
        **{name: trial(metrics=name, against="old") for name in paired},
        "error-gap": trial(metrics="error-gap", by="site"),
        "error, known shares": trial(0.03, metrics="error", shares={1: 0.03, 0: 0.97}),
        "precision, known shares": trial(0.03, metrics="precision[1]", shares={1: 0.03, 0: 0.97}),
        "threshold for a recall": trial(
            threshold="choose", metrics="recall[1]", require="recall[1]>=0.7"
        ),
        "threshold for a false-positive rate": trial(
            threshold="choose",
            metrics="false-positive-rate[1]",
            require="false-positive-rate[1]<=0.1",
        ),
        "threshold for F1": trial(threshold="choose", metrics="f1[1]", require="f1[1]>=0.2"),
    }


def value_trials(world):
    """The metrics that need no two classes, on as many rows, with or without ties."""

    def ratings(rng):
        values = 10 * np.sort(rng.random(world.n))
        return pd.DataFrame({"v": values.round() if world.tied else values})

    def regression(rng):
        errors = 2 * np.sort(rng.random(world.n))
        y = rng.normal(size=world.n)
        return pd.DataFrame({"y": y, "p": y + (errors.round() if world.tied else errors)})

    def five_classes(rng):  # A tie for second place counts as an error.
        scores = rng.integers(0, 2, (world.n, 5)) if world.tied else rng.random((world.n, 5))
        features = np.column_stack([scores, rng.random(world.n)]).astype(np.float32)
        return features, np.sort(rng.integers(0, 5, world.n))

    top = {"model": lambda x: x[:, :5], "metrics": "top-error[2]"}
    absolute = {"label": "y", "prediction": "p", "metrics": "absolute-error[1]"}
    return {
        "mean": Trial(ratings, {"value": "v", "range": (0, 10)}, lambda _: {"mean": 5}),
        "absolute-error": Trial(regression, absolute, lambda _: {"absolute-error[1]": 0.75}),
        "top-error": Trial(
            five_classes, top, lambda _: {"top-error[2]": 27 / 32 if world.tied else 0.6}
        ),
    }


WORLDS = {
    "sorted": Scores(400, 0.3),
    "ties": Scores(400, 0.3, tied=True),
    "20 positives": Scores(400, 0.05, shift=2.33),
}


def coverage(runs):
    """The share of samples with a false guarantee, at δ = 0.05."""
    table = {}
    for column, world in WORLDS.items():
        trials = scored_trials(world) | (value_trials(world) if world.share > 0.1 else {})
        for name, trial in trials.items():
            false, refused = trial.failures(runs)
            table.setdefault(name, {})[column] = f"{false:.3f}" + f" ({refused} refused)" * bool(
                refused
            )
    print(f"False guarantees in {runs} samples\n{pd.DataFrame(table).T.fillna('')}")


def slack_of(result, metric):
    """How far a metric's bound is from its estimate."""
    one = next(x for x in result.guarantees if x.metric == metric)
    return abs(one.value - one.estimate)


def delong_deviation(y, scores):
    """The standard error of DeLong, DeLong and Clarke-Pearson (1988)."""
    ranks, variance = rankdata(scores), 0.0
    for own in (y == 1, y == 0):
        placements = (ranks[own] - rankdata(scores[own])) / (~own).sum()
        variance += placements.var(ddof=1) / own.sum()
    return np.sqrt(variance)


def slack(runs):
    """The mean slack over that of the usual approximation, which is no guarantee."""
    rng = np.random.default_rng(0)

    def mean():
        values = rng.random(1000)
        result = genbound.holdout(pd.DataFrame({"v": values}), value="v")
        return slack_of(result, "mean"), Z * values.std(ddof=1) / np.sqrt(1000)

    def pair():
        kind, y = rng.choice(4, 10_000, p=[0.825, 0.025, 0.025, 0.125]), rng.integers(0, 2, 10_000)
        rows = pd.DataFrame({"y": y, "p": y ^ kind % 2, "old": y ^ kind // 2})
        result = genbound.holdout(rows, label="y", prediction="p", against="old")
        return slack_of(result, "error-difference"), Z * (kind % 2 - kind // 2).std(ddof=1) / 100

    def auc(value, positives, negatives):
        y = rng.permutation(np.repeat([1, 0], [positives, negatives]))
        s = rng.normal(size=len(y)) + np.sqrt(2) * norm.ppf(value) * y
        result = genbound.holdout(pd.DataFrame({"y": y, "s": s}), metrics="auc", **SCORED)
        return slack_of(result, "auc"), Z * delong_deviation(y, s)

    def ratio(name, sample, *settings):
        own, usual = np.mean([sample(*settings) for _ in range(runs)], axis=0)
        print(f"Slack of {name}{settings or ''}: {own:.5f} over {usual:.5f} is {own / usual:.3f}")
        return own / usual

    ratio("a mean", mean)
    ratio("a difference", pair)
    settings = (0.85, 1000, 1000), (0.85, 500, 9500), (0.75, 200, 800), (0.93, 3846, 12_435)
    print(f"The AUCs on average: {np.mean([ratio('an AUC', auc, *x) for x in settings]):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a few seconds")
    parser.add_argument("--only", choices=["coverage", "slack"])
    flags = parser.parse_args()
    if flags.only in (None, "coverage"):
        coverage(2 if flags.tiny else 400)
    if flags.only in (None, "slack"):
        slack(1 if flags.tiny else 200)
