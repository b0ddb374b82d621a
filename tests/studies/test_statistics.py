import itertools
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
from scipy import stats

from genbound._study import statistics as pairs
from genbound._study.statistics import score

TEST_SIZE = 10_000


@pytest.fixture(scope="module")
def grid():
    """A 3 × 2 × 2 grid with 5 seeds and ties, less a few failed runs, and its scores."""
    random = np.random.default_rng(1)
    cells = np.array(list(itertools.product(range(3), range(2), range(2), range(5))))[:, :3]
    cells = np.delete(cells, [3, 17, 18, 40], axis=0)
    gaps = np.round(cells @ [0.05, 0.03, 0.005] + random.normal(0, 0.01, len(cells)), 3)
    measures = {
        "noisy": list(gaps + random.normal(0, 0.03, len(cells))),
        "tied": list(cells[:, 0] - 1.0 * cells[:, 1]),
        "gappy": [None if i % 4 == 0 else g + random.normal(0, 0.02) for i, g in enumerate(gaps)],
    }
    axes = {name: list(cells[:, i]) for i, name in enumerate("abc")}
    return cells, gaps, measures, {s.measure: s for s in score(measures, gaps, axes, TEST_SIZE)}


def ordered_pairs(values):
    return itertools.permutations([i for i, v in enumerate(values) if v is not None], 2)


def agreement(values, gaps, i, j):
    return np.sign(values[i] - values[j]) * np.sign(gaps[i] - gaps[j])


def test_tau_is_scipys_without_ties():
    x, noise = np.random.default_rng(0).normal(size=(2, 150))
    (found,) = score({"x": x}, x + noise, {}, TEST_SIZE)
    assert found.kendall_tau.value == pytest.approx(stats.kendalltau(x, x + noise).statistic)
    assert found.granulated_tau is None and found.robust_sign_error is None


def test_interval_is_close_to_scipys_bootstrap():
    x, noise = np.random.default_rng(0).normal(size=(2, 80))
    (found,) = score({"x": x}, x + noise, {}, TEST_SIZE)
    peer = stats.bootstrap(
        (x, x + noise),
        lambda a, b: stats.kendalltau(a, b).statistic,
        paired=True,
        vectorized=False,
        n_resamples=1000,
        method="percentile",
        rng=1,
    ).confidence_interval
    assert (found.kendall_tau.low, found.kendall_tau.high) == pytest.approx(peer, abs=0.02)


@pytest.mark.parametrize(("runs", "widest"), [(8, 1.5), (40, 0.6)])
def test_interval_covers_the_true_tau(runs, widest):
    random = np.random.default_rng(2)
    # At correlation 1/√2, τ = (2/π)·arcsin(ρ) = 1/2.
    covered = 0
    for _ in range(100):
        gaps, noise = random.normal(size=(2, runs))
        tau = score({"x": gaps + noise}, gaps, {}, TEST_SIZE)[0].kendall_tau
        covered += tau.low <= 0.5 <= tau.high
        assert tau.high - tau.low < widest
    assert covered >= 88


@pytest.mark.parametrize("name", ["noisy", "tied", "gappy"])
def test_taus_against_brute_force(grid, name):
    cells, gaps, measures, scores = grid
    values, found = measures[name], scores[name]
    overall = np.mean([agreement(values, gaps, i, j) for i, j in ordered_pairs(values)])
    assert found.kendall_tau.value == pytest.approx(overall)
    assert found.runs == sum(v is not None for v in values)
    by_axis = {}
    for axis, label in enumerate("abc"):
        signs = defaultdict(list)
        for i, j in ordered_pairs(values):
            if list(np.flatnonzero(cells[i] != cells[j])) == [axis]:
                signs[tuple(np.delete(cells[i], axis))].append(agreement(values, gaps, i, j))
        by_axis[label] = np.mean([np.mean(group) for group in signs.values()])
    assert found.tau_by_axis == pytest.approx(by_axis)
    assert found.granulated_tau.value == pytest.approx(np.mean(list(by_axis.values())))


@pytest.mark.parametrize("name", ["noisy", "tied", "gappy"])
def test_mutual_information_against_joint_entropies(grid, name):
    cells, gaps, measures, scores = grid
    values, ratios = measures[name], []
    for given in [(), (0,), (1,), (2,), (0, 1), (0, 2), (1, 2)]:
        events = [
            (
                tuple(cells[i, list(given)]),
                np.sign(gaps[i] - gaps[j]),
                np.sign(values[i] - values[j]),
            )
            for i, j in ordered_pairs(values)
            if gaps[i] != gaps[j] and all(cells[i, a] == cells[j, a] for a in given)
        ]
        u, ug, um, ugm = (
            stats.entropy(list(Counter(tuple(e[k] for k in part) for e in events).values()))
            for part in [(0,), (0, 1), (0, 2), (0, 1, 2)]
        )
        ratios.append((ug + um - ugm - u) / (ug - u))
    assert scores[name].mutual_information.value == pytest.approx(min(ratios), abs=1e-9)


@pytest.mark.parametrize("name", ["noisy", "tied"])
def test_sign_errors_against_brute_force(grid, name):
    cells, gaps, measures, scores = grid
    environments = defaultdict(list)
    for i, j in ordered_pairs(measures[name]):
        if (cells[i] != cells[j]).sum() == 1:
            miss = 2 * math.exp(-2 * TEST_SIZE * (abs(gaps[i] - gaps[j]) / 2) ** 2)
            weight = max(0, max(0, 1 - miss) ** 2 - 0.5)
            loss = (1 - agreement(measures[name], gaps, i, j)) / 2
            environments[tuple(cells[i]), tuple(cells[j])].append((weight, loss))
    errors = []
    for weights, losses in (np.array(e).T for e in environments.values()):
        if weights.any() and weights.sum() ** 2 / (weights**2).sum() >= min(12, 0.75 * len(losses)):
            errors.append(np.average(losses, weights=weights))
    assert 0 < len(errors) < len(environments)
    assert scores[name].robust_sign_error.value == pytest.approx(max(errors))
    assert scores[name].mean_sign_error.value == pytest.approx(np.mean(errors))


def test_a_perfect_a_constant_and_a_reversed_measure(grid):
    cells, gaps, _, _ = grid
    gaps = gaps + np.arange(len(gaps)) * 1e-9
    none = [None] * len(gaps)
    measures = {"none": none, "reversed": -gaps, "constant": 0 * gaps, "perfect": gaps}
    *found, undefined = score(measures, gaps, {"a": cells[:, 0], "b": cells[:, 1]}, TEST_SIZE)
    assert [s.measure for s in found] == ["perfect", "constant", "reversed"]
    assert [s.granulated_tau.value for s in found] == [1, 0, -1]
    assert [s.mutual_information.value for s in found] == pytest.approx([1, 0, 1])
    assert [s.robust_sign_error.value for s in found] == [0, 0.5, 1]
    assert (undefined.runs, undefined.kendall_tau) == (0, None)


def test_sampled_pairs_stay_close_to_all_pairs(monkeypatch):
    monkeypatch.setattr(pairs, "MOST_PAIRS", 20_000)
    x, noise = np.random.default_rng(0).normal(size=(2, 1500))
    (found,) = score({"x": x}, x + noise, {}, TEST_SIZE)
    exact = stats.kendalltau(x, x + noise).statistic
    assert found.kendall_tau.value == pytest.approx(exact, abs=0.02)


def test_too_few_runs():
    assert score({"x": [1.0]}, [0.1], {}, TEST_SIZE) == ()
    (found,) = score({"x": range(8)}, range(8), {"a": [0, 1] * 4}, TEST_SIZE)
    assert found.kendall_tau.low < 0.5 and found.kendall_tau.value == found.kendall_tau.high == 1
    assert (found.granulated_tau.value, found.granulated_tau.low) == (1, None)
