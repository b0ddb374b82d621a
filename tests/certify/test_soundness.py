"""The things that each theorem needs, and the certificates against known truth."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.kernel_ridge import KernelRidge
from torch import nn

import genbound
from benchmarks import coverage_of_certificates as simulation
from genbound._certify.job import Job, count, shortfall
from genbound._certify.methods import compression as code
from genbound._certify.methods import pick_to_learn
from genbound._certify.methods.pac_bayes import Draws, Posterior
from genbound._certify.methods.pick_to_learn import KernelLearner
from genbound._certify.modules import find_layers
from genbound._certify.recipe import RULES, File, shuffle
from genbound._train import loop
from genbound.theory._pac_bayes import integer_price
from tests.certify.conftest import blobs
from tests.certify.test_own_models import job_for, prove


@pytest.mark.parametrize("name", simulation.VARIANTS)
def test_certificates_stand_above_the_true_error(name):
    settings = simulation.VARIANTS[name] | {"epochs": 150 if name == "compression" else 30}
    seeds = range(1 if name in ("holdout", "compression") else 3)
    noise = [simulation.run("random", settings, 100, 0.01, seed) for seed in seeds]
    value, error = simulation.run("blobs", settings, 400, 0.01, 0)
    assert all(bound >= truth for bound, truth in noise)
    assert error <= value < 0.4


def test_no_certifying_row_reaches_the_standardiser_or_the_prior():
    x, y = blobs(200)
    first = job_for((x, y), prior_fraction=0.5, epochs=2)
    rows = first.certifying
    x, y = x.copy(), y.copy()
    x[rows], y[rows] = 1000 * x[rows], 1 - y[rows]
    second = job_for((x, y), prior_fraction=0.5, epochs=2)
    second.order = first.order
    for job in (first, second):
        Job.learn(job)
    assert first.files == second.files
    assert first.front.standardise.std.equal(second.front.standardise.std)


def test_pick_to_learn_is_a_compression_scheme():
    """On its picks and errors alone it picks the same rows."""
    x, y = blobs(300, (3,))
    whole = job_for((x, y), method="pick-to-learn")
    network = prove(whole).network
    steps = json.loads(whole.files[File.PICKS])
    rows = torch.tensor(whole.certifying)
    wrong = rows[shortfall(network(whole.x), whole.y, RULES) >= 0].tolist()
    kept = sorted({*wrong, *(row for step in steps for row in step)})
    assert len(kept) < 60

    run = whole.learner()
    run.rest = torch.isin(rows, torch.tensor(kept))
    for step, size in zip(steps, run.sizes, strict=False):
        picks = run.wrong(run.scores())[:size]
        assert rows[picks].tolist() == step
        run.take(picks)


def test_the_first_pick_goes_by_content_and_not_by_position():
    x, y = blobs(60)
    for seed in (0, 1):
        job = job_for((x, y), method="pick-to-learn", seed=seed)
        job.settings.values["starting_rows"] = 0  # So all margins start equal.
        prove(job)
        rows = job.certifying
        assert json.loads(job.files[File.PICKS])[0][0] == rows[job.rows.hashes[rows].argmin()]


def test_the_kernel_learner_is_ridge_regression_on_the_rows_set_aside_and_the_picks():
    job = job_for(blobs(100), method="pick-to-learn")
    learner = KernelLearner(job)
    for rows in torch.arange(20).split(7):
        learner.take(rows.tolist())
        learner.scores()
    seen = job.order[: 6 + 20]
    x, y = job.prepared(job.rows.x[seen]), job.rows.y[seen]
    peer = KernelRidge(0.3, kernel="rbf", gamma=1 / 4).fit(x, np.eye(2)[y])
    for scores in (learner.scores(), learner.network()(job.x)):
        np.testing.assert_allclose(scores, peer.predict(job.x), atol=1e-5)


def test_the_kernel_starts_from_no_more_rows_than_it_can_hold(monkeypatch):
    monkeypatch.setattr(pick_to_learn, "_MOST_START_VALUES", 4 * 94)
    assert len(KernelLearner(job_for(blobs(100), method="pick-to-learn")).rows) == 4


def random_posterior(model, shape):
    space = job_for(blobs(40, shape), model=model, method="pac-bayes").space
    posterior = Posterior(space).requires_grad_(False)
    posterior.mean.normal_()
    posterior.log_std.normal_(0, 0.25)
    posterior.scales.fill_(3)
    return posterior


def test_the_kl_is_that_of_the_weights():
    posterior = random_posterior(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2)), (4,))
    space, gaussian = posterior.space, torch.distributions.Normal
    prior = gaussian(space.centre, space.unit * 2**1.5)
    expected = torch.distributions.kl_divergence(gaussian(*posterior.moments()), prior).sum()
    assert posterior.kl == pytest.approx(float(expected), rel=1e-5)


def test_the_prices_of_the_scales_are_a_distribution():
    assert 0.999 < sum(np.exp(-integer_price([j])) for j in range(-2000, 2001)) <= 1


@pytest.mark.parametrize(
    ("first", "shape"),
    [
        (nn.Conv2d(2, 2, 2, groups=2), (2, 3, 3)),
        (nn.Conv1d(1, 2, 3, padding=1, padding_mode="circular"), (1, 4)),
        (nn.Linear(3, 2), (1, 4, 3)),
        (nn.Linear(3, 8), (3,)),
    ],
)
def test_draws_have_the_law_of_whole_networks(first, shape):
    """With all positions alike, noise drawn for each by itself would average out."""
    model = nn.Sequential(first, nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))
    posterior = random_posterior(model, shape)
    space, (mean, std), x = posterior.space, posterior.moments(), torch.ones(1, *shape)
    assert len(space.sizes) == 2

    def whole(noise):
        return torch.func.functional_call(space.body, space.named(mean + std * noise), (x,))[0, 0]

    fast = Draws(posterior, np.random.default_rng(0))(x.expand(8000, *shape))[:, 0]
    assert stats.ks_2samp(fast, torch.vmap(whole)(torch.randn(8000, len(mean)))).pvalue > 0.001


def test_a_weight_that_is_used_twice_or_otherwise_does_not_move():
    class Tangle(nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.tied, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

        def forward(self, x):
            return self.head(self.tied(self.twice(self.twice(x))) @ self.tied.weight)

    assert [x.names for x in find_layers(Tangle(), (4,)).layers] == [("head.weight", "head.bias")]


def test_ties_and_nan_are_errors_and_no_count_below_the_strict_one_is_accepted():
    logits = torch.tensor([[1.0, 1], [0, 0], [torch.nan, 0], [1.00001, 1], [2, 1]])
    found = shortfall(logits, torch.zeros(5, dtype=torch.long), RULES)
    assert [count(found, "errors", {"errors": claim}) for claim in (2, 3, 4, 5)] == [4, 3, 4, 4]


@given(
    st.integers(0, 2**32 - 1),
    st.integers(-80, 80),
    st.lists(st.integers(-300, 300) | st.just(0), min_size=1, max_size=40),
)
def test_the_code_round_trips_and_is_prefix_free(seed, scale, weights):
    content = code.encode(seed, [scale], [np.array(weights)])
    read_seed, scales, (layer,) = code.decode(content, [len(weights)])
    assert (read_seed, scales, layer.tolist()) == (seed, [scale], weights)
    for other in (content[:-1], content + b"\0"):
        with pytest.raises(ValueError, match=r"cut short|goes on"):
            code.decode(other, [len(weights)])


@pytest.mark.parametrize("method", ["pac-bayes", "pick-to-learn"])
def test_a_killed_run_resumes_and_ends_as_an_unbroken_one(method, tmp_path, monkeypatch):
    def job():
        return replace(job_for(blobs(2000), method=method, epochs=6, **passes), folder=tmp_path)

    passes = {"passes": 1} if method == "pac-bayes" else {}
    whole = replace(job(), folder=None)
    expected = prove(whole).value
    write, writes = loop.write_file, []

    def dying(path, content):
        write(path, content)
        writes.append(content)
        if len(writes) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "write_file", dying)
    with pytest.raises(KeyboardInterrupt):
        prove(job())
    again = job()
    assert prove(again).value == expected and again.files == whole.files
    assert writes[0] not in writes[3:]


def test_the_split_does_not_depend_on_the_stored_order_nor_on_that_of_the_classes():
    x, y = blobs(100)
    other = np.random.default_rng(0).permutation(100)
    first, second = job_for((x, y)), job_for((x[other], y[other]), classes=[1, 0])
    assert first.order.tolist() == other[second.order].tolist()
    assert sorted(first.order) == list(range(100))
    assert first.order.tolist() != job_for((x, y), seed=1).order.tolist()


def test_rows_sorted_by_label_give_the_held_out_part_a_binomial_share():
    """With one seed for all samples. By the seed alone, the count would hardly vary."""
    rng, counts = np.random.default_rng(0), []
    for _ in range(1500):
        y = np.sort(rng.random(500) < 0.04).astype(np.int64)
        order = shuffle(rng.integers(0, 2**63, 500).astype(np.uint64), y, ["a", "b"], 0, RULES)
        counts.append(y[order[350:]].sum())
    limits = np.arange(12)
    observed = (np.array(counts)[:, None] <= limits).mean(0)
    assert observed == pytest.approx(stats.binom.cdf(limits, 150, 0.04), abs=0.04)


def test_many_small_classes_start_at_their_means_and_too_many_scores_are_refused(monkeypatch):
    rng, y = np.random.default_rng(0), np.arange(640) % 64
    x = rng.standard_normal((64, 32))[y] + rng.standard_normal((640, 32)) / 4
    job = job_for((x, y), method="pac-bayes", epochs=3, passes=2)
    assert prove(job).empirical_error < 0.5
    monkeypatch.setattr(pick_to_learn, "_MOST_SCORES", 600 * 64 - 1)
    with pytest.raises(genbound.InputError, match="600 rows and 64 classes"):
        prove(job_for((x, y), method="pick-to-learn"))


def test_a_single_output_has_an_allowance_too():
    found = shortfall(torch.tensor([[1e-7], [1e-3]]), torch.ones(2, dtype=torch.long), RULES)
    assert [count(found, "errors", {"errors": claim}) for claim in (0, 1, 2)] == [0, 1, 1]
