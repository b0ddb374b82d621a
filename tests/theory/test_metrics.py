"""The bounds on metrics, against scikit-learn, exact enumeration and simulation."""

from functools import cache

import numpy as np
import pytest
from scipy.stats import beta, binom, multinomial, norm
from sklearn.metrics import f1_score, precision_score, roc_auc_score

from benchmarks.few_labels import looking_every_ten_rows
from genbound import InputError
from genbound.theory import _metrics as metrics
from genbound.theory._means import mean_bound, rate_bound, weighted_bound

SIDES = pytest.mark.parametrize(("side", "sign"), [("upper", 1), ("lower", -1)])


def triples(n):
    return np.array([(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)])


@SIDES
def test_a_mean_is_scaled_from_its_range(side, sign):
    exact = beta.ppf(0.95, 31, 70) if side == "upper" else beta.ppf(0.05, 30, 71)
    bound = mean_bound([7] * 30 + [-3] * 70, 0.05, side, low=-3, high=7)
    assert 0 <= sign * (bound - (10 * exact - 3)) < 1e-9
    assert mean_bound([], 0.05, side, low=-3, high=7) == 2 + 5 * sign
    with pytest.raises(InputError):
        mean_bound([0, 8], 0.05, side, low=-3, high=7)


def test_looking_again_and_again_is_paid_for_and_a_fixed_size_bound_would_not_be():
    def gate(sequential):
        return cache(lambda k, n: rate_bound(k, n, 0.05, "upper", sequential=sequential) <= 0.15)

    assert 0.025 < looking_every_ten_rows(gate(True), 0.15, 1500)[0] <= 0.05
    assert looking_every_ten_rows(gate(False), 0.15, 1500)[0] > 0.2
    assert looking_every_ten_rows(gate(True), 0.05, 500)[1] < 85


@SIDES
def test_a_sequential_mean_holds_at_every_look(side, sign):
    streams = np.random.default_rng(0).beta(0.5, 1.5, (40, 200))
    false = [
        any(
            sign * (mean_bound(x[:n], 0.2, side, sequential=True) - 0.25) < 0 for n in (20, 60, 200)
        )
        for x in streams
    ]
    assert np.mean(false) <= 0.2
    flags = streams[0] < 0.2
    assert mean_bound(flags * 1.0, 0.2, side, sequential=True) == pytest.approx(
        rate_bound(int(flags.sum()), 200, 0.2, side, sequential=True)
    )


@SIDES
@pytest.mark.parametrize("classes", [2, 40])
def test_a_weighted_mean_is_covered(classes, side, sign):
    rng = np.random.default_rng(0)
    rates, shares = rng.uniform(0.3, 0.7, classes), rng.uniform(1, 9, classes)
    bounds = [
        weighted_bound(rng.random((classes, 60)) < rates[:, None], shares, 0.1, side)
        for _ in range(100)
    ]
    slack = sign * (np.array(bounds) - np.average(rates, weights=shares))
    assert np.mean(slack < 0) <= 0.1 and slack.mean() < 0.2 / np.sqrt(classes)


@SIDES
def test_f1_fails_no_more_than_delta(side, sign):
    counts = triples(25)
    bounds = np.array([metrics.f1_bound(hits, wrong, 0.1, side) for hits, wrong, _ in counts])
    failures = [
        multinomial.pmf(counts, 25, [a, b, 1 - a - b])[
            sign * (bounds - 2 * a / (2 * a + b)) < 0
        ].sum()
        for a in (0.05, 0.2, 0.45)
        for b in (0.05, 0.2, 0.45)
    ]
    assert 0.05 < max(failures) <= 0.1


def test_macro_f1_shares_delta_and_counts_an_empty_class_as_worst():
    each = metrics.f1_bound(80, 40, 0.01, "lower")
    assert metrics.f1_bound([80, 80, 0], [40, 40, 0], 0.03, "lower") == pytest.approx(2 * each / 3)


def test_a_gap_is_between_two_different_subgroups():
    assert metrics.gap_bound([0, 0.5], [1, 0.75], "upper") == 0.75
    assert metrics.gap_bound([0, 0.5, 0.25], [0.125, 0.75, 1], "lower") == 0.375
    assert metrics.gap_bound([0.25], [0.5], "upper") == 0


def test_metrics_from_rates_are_scikit_learns_at_the_worse_share():
    y, p = [1, 1, 0, 0], [1, 0, 1, 0]
    weights = [0.1 * 0.8, 0.1 * 0.2, 0.9 * 0.05, 0.9 * 0.95]
    for name, score in {"precision": precision_score, "f1": f1_score}.items():
        bound = metrics.bound_from_rates(name, 0.8, 0.05, (0.1, 0.3), "lower")
        assert bound == pytest.approx(score(y, p, sample_weight=weights))
    assert metrics.bound_from_rates("error", 0.8, 0.05, (0.1, 0.3), "upper") == pytest.approx(0.095)
    assert metrics.bound_from_rates("precision", 0, 0, (0.1, 0.1), "lower") == 0


@SIDES
@pytest.mark.parametrize(("positives", "tied"), [(20, False), (60, True)])
def test_auc_is_covered_on_sorted_rows(positives, tied, side, sign):
    rng, labels = np.random.default_rng(0), np.arange(100) < positives
    truth = 0.5 + (norm.cdf(0.5) - norm.cdf(-0.5)) / 2 if tied else norm.cdf(1 / np.sqrt(2))
    false = []
    for _ in range(100):
        scores = rng.normal(size=100) + labels
        scores = scores > 0.5 if tied else scores
        order = np.argsort(scores)
        false.append(
            sign * (metrics.auc_bound(labels[order], scores[order], 0.3, side) - truth) < 0
        )
    assert 0 < np.mean(false) <= 0.3
    assert metrics.auc(labels, scores) == pytest.approx(roc_auc_score(labels, scores))


def test_each_blocks_auc_is_scikit_learns():
    first, second = np.random.default_rng(0).integers(0, 6, (2, 23))
    for block, value in enumerate(metrics._block_aucs(first[:9], second, 4)):
        a, b = first[:9][block::4], second[block::4]
        assert value == pytest.approx(roc_auc_score([1] * len(a) + [0] * len(b), [*a, *b]))


@pytest.mark.parametrize("positives", [400, 600])
def test_no_rewriting_of_the_same_scores_deals_the_blocks_anew(positives):
    rng, labels = np.random.default_rng(0), np.arange(1200) < positives
    new, old = (rng.normal(size=(2, 1200)) + labels * np.array([[1.5], [0.5]])).round(1)
    bound, order = metrics.auc_bound(labels, new, 0.05, "lower"), rng.permutation(1200)
    assert metrics.auc_bound(labels[order], np.exp(new[order]), 0.05, "lower") == bound
    assert metrics.auc_bound(~labels, -new, 0.05, "lower") == bound
    lead = metrics.auc_bound(labels, new, 0.05, "lower", rival=old)
    assert 0.1 < lead < roc_auc_score(labels, new) - roc_auc_score(labels, old)
    assert metrics.auc_bound(labels, old, 0.05, "upper", rival=new) == pytest.approx(-lead)


@pytest.mark.parametrize("n", [20, 60, 333])
def test_a_chosen_threshold_is_the_best_that_fails_no_more_than_delta(n):
    missed = round(metrics.recall_threshold(np.arange(n), 0.76, 0.1))
    alarms = n - 1 - metrics.false_positive_threshold(np.arange(n), 0.24, 0.1)
    assert missed == alarms
    assert binom.cdf(missed, n, 0.24) <= 0.1 < binom.cdf(missed + 1, n, 0.24)


def test_a_chosen_threshold_keeps_the_rows_that_tie_on_its_good_side():
    # NumPy compares in the scores' own precision, which must not round the threshold up.
    scores = np.repeat(np.float32([0.1, 0.3, 0.7]), [2, 96, 2])
    assert np.mean(scores > metrics.recall_threshold(scores, 0.8, 0.05)) == 0.98
    assert np.mean(scores > metrics.false_positive_threshold(scores, 0.2, 0.05)) == 0.02


def test_too_few_rows_give_no_threshold():
    assert metrics.recall_threshold(np.arange(28), 0.9, 0.05) == -np.inf
    assert -1 < metrics.recall_threshold(np.arange(29), 0.9, 0.05) < 0
    assert metrics.false_positive_threshold([], 0.1, 0.05) == np.inf


def test_the_learning_rows_are_the_same_in_any_order():
    scores = np.random.default_rng(0).random(300)
    marked = metrics.learning_rows(scores > 0.3, scores)
    assert marked.sum() == 100 and 0.4 < scores[marked].mean() < 0.6
    assert (metrics.learning_rows(scores[::-1] > 0.3, scores[::-1]) == marked[::-1]).all()


@SIDES
def test_a_biased_judge_costs_no_coverage_and_a_good_one_narrows_the_bound(side, sign):
    rng, slacks = np.random.default_rng(0), []
    for _ in range(60):
        draws = np.sort(rng.random(200)), np.sort(rng.random(3000))
        values, (judged, others) = 10.0 * (draws[0] < 0.4), (10.0 * (x < 0.33) for x in draws)
        both = (
            metrics.judged_bound(values, judged, others, 0.2, side, high=10),
            mean_bound(values, 0.2, side, high=10),
        )
        slacks.append(sign * (np.array(both) - 4))
    helped, alone = np.transpose(slacks)
    assert np.sum(helped < 0) <= binom.ppf(0.99, 60, 0.2) and helped.std() < 0.8 * alone.std()
    assert sign * (both[0] - metrics.judged_mean(values, judged, others)) < 0.3


def test_labels_where_two_models_differ_up_to_a_budget_fail_no_more_than_delta():
    n, budget, delta, bounds = 12, 4, 0.3, {}
    for differing in range(n + 1):
        counts = triples(min(differing, budget))
        samples = [np.repeat([1, -1, 0], row) for row in counts]
        bounds[differing] = (
            counts,
            np.array(
                [metrics.sampled_difference_bound(x, differing, n, delta, "upper") for x in samples]
            ),
        )

    def failure(rate, chances):
        truth = rate * (chances[0] - chances[1])
        return sum(
            binom.pmf(differing, n, rate)
            * multinomial.pmf(counts, counts[0].sum(), chances)[own < truth].sum()
            for differing, (counts, own) in bounds.items()
            if differing
        ) + (1 - rate) ** n * (bounds[0][1][0] < truth)

    mixes = [row / 4 for row in triples(4)]
    assert 0.1 < max(failure(rate, p) for rate in (0.15, 0.3, 0.5, 0.9) for p in mixes) <= delta


def test_choosing_how_many_to_label_by_the_number_that_differ_can_exceed_delta():
    """This is why a result lists the assumption `labelling-plan`."""
    n, rate, worse, cut = 10_000, 0.1, 0.72, 985
    truth, differing = rate * worse, np.arange(880, 1120)
    most = max(k for k in range(670, 690) if rate_bound(k, n, 0.05, "upper") < truth)
    assert mean_bound(np.repeat([1.0, 0], [most, n - most]), 0.05, "upper", low=-1) < truth
    of_all = binom.cdf(most, differing, worse)
    too_low = [metrics.sampled_difference_bound([0] * 3, x, n, 0.05, "upper") for x in differing]
    of_three = (1 - worse) ** 3 * (np.array(too_low) < truth)
    chances = binom.pmf(differing, n, rate)
    assert chances @ of_all <= 0.05 < chances @ np.where(differing <= cut, of_all, of_three)


@pytest.mark.parametrize(
    ("errors", "n", "limit"), [(0, 30, 0.01), (40, 400, 0.11), (40, 400, 0.085)]
)
def test_the_forecast_rows_about_settle_a_rule(errors, n, limit):
    side, sign = ("upper", 1) if errors / n < limit else ("lower", -1)
    total = n + metrics.rows_to_settle(n, errors / n, rate_bound(errors, n, 0.05, side), limit)
    for factor, settled in ((0.7, False), (1.2, True)):
        size = 10 * round(total * factor / 10)
        assert (sign * (rate_bound(size * errors // n, size, 0.05, side) - limit) <= 0) == settled
    assert metrics.rows_to_settle(n, limit, 0.5, limit) is None
