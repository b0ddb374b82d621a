"""Guarantees fail no more than δ allows, and do fail once a correction is taken out."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import genbound
from benchmarks.holdout import TRUE, UNGROUPED, WORLDS, World, rows
from genbound._holdout import bounds

DELTA, RUNS = 0.25, 60
FEW = 20  # A broken bound fails so often that fewer runs show it.


def few_at_most(rate, runs=RUNS):
    return rate <= DELTA + 2 * np.sqrt(DELTA * (1 - DELTA) / runs)


@pytest.fixture
def estimates_as_bounds(monkeypatch):
    claim = bounds.Claim.guarantee

    def measured(self, name, value, estimate, *rest):
        return claim(self, name, estimate or 0, estimate, *rest)

    return lambda: monkeypatch.setattr(bounds.Claim, "guarantee", measured)


@pytest.mark.parametrize("name", [*TRUE, "paired"])
def test_each_metric_on_sorted_rows(name, estimates_as_bounds):
    assert few_at_most(WORLDS[name].failure_rate(RUNS, DELTA))
    estimates_as_bounds()
    assert not few_at_most(WORLDS[name].failure_rate(RUNS, DELTA))


def test_all_metrics_at_once(monkeypatch):
    world = WORLDS["all metrics"]
    assert few_at_most(world.failure_rate(RUNS, DELTA))
    in_cells = bounds._in_cells
    monkeypatch.setattr(bounds, "_in_cells", lambda *given: in_cells(*given[:-1], DELTA))
    assert not few_at_most(world.failure_rate(FEW, DELTA), FEW)


def test_subgroups_found_in_the_sample(monkeypatch):
    world = WORLDS["error by subgroup"]
    assert few_at_most(world.failure_rate(RUNS, DELTA))
    over_rows = bounds._over_rows
    monkeypatch.setattr(bounds, "_over_rows", lambda *given: over_rows(*given[:-1], DELTA / 2))
    assert not few_at_most(world.failure_rate(FEW, DELTA), FEW)


@pytest.mark.parametrize(
    ("name", "runs"), [("groups", RUNS), ("all metrics, groups and subgroups", 15)]
)
def test_groups_of_unequal_size_whose_rows_are_copies(name, runs):
    assert few_at_most(WORLDS[name].failure_rate(runs, DELTA), runs)
    assert not few_at_most(WORLDS[name].failure_rate(10, DELTA, **UNGROUPED), 10)


def test_many_small_subgroups_of_groups(monkeypatch):
    def draw(rng):
        patient = np.arange(600)
        return pd.DataFrame(
            {"y": 0, "p": rng.integers(0, 2, 600), "id": patient, "site": patient % 40}
        )

    world = World(draw, {"group": "id", "by": "site"}, {"error": 0.5})
    assert few_at_most(world.failure_rate(12, DELTA), 12)
    betting = bounds.betting_upper
    monkeypatch.setattr(bounds, "betting_upper", lambda losses, delta: betting(losses, 0.9))
    assert not few_at_most(world.failure_rate(12, DELTA), 12)


@pytest.mark.parametrize(("tries", "covered"), [(8, True), (1, False)])
def test_the_best_of_several_models(tries, covered):
    rng = np.random.default_rng(0)
    best = rng.binomial(200, 0.3, (200, 8)).min(axis=1).tolist()
    values = [genbound.holdout(errors=k, samples=200, delta=DELTA, tries=tries).value for k in best]
    assert few_at_most(np.mean(np.array(values) < 0.3), 200) == covered


def test_a_class_that_the_sample_often_lacks(monkeypatch):
    """It is always missed, so leaving it out of the average would halve the balanced error."""

    def draw(rng):
        y = rng.choice(3, 300, p=[0.5, 0.499, 0.001])
        return pd.DataFrame({"y": y, "p": y % 2})

    world = replace(WORLDS["balanced-error"], draw=draw, truth={"balanced-error": 1 / 3})
    assert world.failure_rate(20, DELTA) == 0
    monkeypatch.setattr(bounds, "_average", lambda values, side: values[0])
    assert not few_at_most(world.failure_rate(20, DELTA), 20)


def test_no_order_of_the_rows_changes_any_guarantee():
    world = WORLDS["all metrics, groups and subgroups"]
    for table, group in (
        (world.draw(np.random.default_rng(0)), "patient"),
        (rows(np.random.default_rng(1)), None),
    ):
        asked = {**world.asked, "label": "y", "prediction": "p", "group": group}
        stored, shuffled = (
            genbound.holdout(x, **asked) for x in (table, table.sample(frac=1, random_state=0))
        )
        pd.testing.assert_frame_equal(stored.to_frame(), shuffled.to_frame(), rtol=1e-8)
