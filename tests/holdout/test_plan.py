import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

import genbound


def test_the_size_from_which_every_larger_one_has_the_power(cli, tmp_path):
    run = cli("plan", "--expect", 0.01, "--require", 0.02, "--power", 0.9, "--json", tmp_path / "p")
    assert run.status == 0 and run.out.startswith("Hold out 1,390 examples")
    stored = json.loads((tmp_path / "p").read_text())
    assert genbound.load(tmp_path / "p").samples == stored["samples"] == 1390
    for errors, passed in ((stored["errors"], True), (stored["errors"] + 1, False)):
        assert genbound.holdout(errors=errors, samples=1390, require=0.02).passed == passed


@pytest.mark.parametrize(
    ("expect", "require", "power", "delta", "tries"),
    [
        (0, 0.01, 0.9, 0.05, 1),
        (0.1, 0.15, 0.5, 0.05, 20),
        (0.3, 0.4, 0.99, 0.001, 1),
        (0.02, 0.05, 0.02, 0.3, 1),
        (0.1, 0.99, 0.8, 0.05, 1),
        (0.9, 0.95, 0.8, 0.05, 1),
    ],
)
def test_against_brute_force(expect, require, power, delta, tries):
    plan = genbound.plan(expect=expect, require=require, power=power, delta=delta, tries=tries)
    sizes = np.arange(1, 3 * plan.samples + 100)
    allowed = binom.ppf(delta / tries, sizes, require) - 1
    short = sizes[binom.cdf(allowed, sizes, expect) < power]
    assert plan.samples == short.max(initial=0) + 1
    assert plan.errors == allowed[plan.samples - 1]


@pytest.mark.parametrize("metric", ["recall[a]", "precision[a]", "f1[a]"])
def test_the_planned_errors_are_the_most_that_holdout_passes(metric):
    plan = genbound.plan(metric=metric, expect=0.9, require=0.8, other_metrics=1, subgroups=2)
    wrong = ("b", "a") if metric == "precision[a]" else ("a", "b")
    for errors in (plan.errors, plan.errors + 1):
        pairs = [wrong] * errors + [("a", "a")] * (plan.samples - errors) + [("b", "b")] * 50
        rows = pd.DataFrame(pairs, columns=["y", "p"])
        rows = pd.concat([rows.assign(site=1), rows.assign(site=2)], ignore_index=True)
        asked = {"metrics": ["error", metric], "require": f"{metric}>=0.8", "by": "site"}
        result = genbound.holdout(rows, label="y", prediction="p", **asked)
        assert result.passed == (errors == plan.errors)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--expect 0.8 --require 0.7", "--metric accuracy"),
        ("--metric recall[a] --expect 0.1 --require 0.2", "at least 0.2"),
        ("--metric macro-f1 --expect 0.8 --require 0.7", "Cannot plan"),
        ("--expect 0.1 --require 0.2 --share 0", "--share"),
        ("--expect 0.1 --require 0.2 --budget 5", "cannot be combined"),
        ("", "cannot be combined"),
        ("--expect 1 --require 2", "--require must lie"),
        ("--expect nan --require 0.1", "--expect must lie"),
        ("--expect 0.1 --require 0.2 --power 1", "--power"),
        ("--expect 0.1 --require 0.1000001", "too near"),
        ("--expect 0 --require 1e-300", "too near"),
        ("--expect 0.1 --require 0.2 --tries 0", "--tries"),
    ],
)
def test_bad_input(cli, flags, words):
    run = cli("plan", *flags.split())
    assert (run.status, run.out) == (2, "") and words in run.err
