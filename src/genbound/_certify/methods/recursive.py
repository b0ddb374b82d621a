"""`recursive`: each stage's posterior is the next one's prior (Wu et al. 2024).

A stage is bounded on its own rows and all later ones, in two ways: directly, and as the bound of
the stage before plus the chance of doing worse than it, less the chance of doing better. The
paper's bound is a mixture of the two, so the lesser is never above it.
"""

from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import torch
from torch import Tensor, nn

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._certify import names
from genbound._certify.counting import count
from genbound._certify.job import Assessment, CertifyJob, Method
from genbound._certify.methods import pac_bayes as monte_carlo
from genbound._certify.methods.offsets import space_of
from genbound._certify.methods.pac_bayes import (
    ONE_POSTERIOR,
    Posterior,
    Sampler,
    draws_for,
    store,
    train_posterior,
)
from genbound._certify.recipe import Part
from genbound._certify.split import FEWEST_ROWS
from genbound.theory._certificates import maurer_bound, monte_carlo_upper, next_stage_bound
from genbound.theory._guarantee import Ledger

_LEAST_ROWS = 16
_ROWS_FOR_MORE_STAGES = (1000, 10_000)
_STAGES_APART = Note(
    "stages-apart",
    "No stage's posterior learned from a later stage's rows. verify does not repeat that training.",
)


def _starts(job: CertifyJob) -> tuple[int, ...]:
    """Where each stage begins among the certifying rows. The last stage has half of them."""
    n = len(job.y)
    if n < _LEAST_ROWS:
        raise InputError(f"recursive needs {_LEAST_ROWS} certifying rows, and there are {n}.")
    halvings = 1 + sum(n >= rows for rows in _ROWS_FOR_MORE_STAGES)

    def valid(starts: tuple[int, ...]) -> bool:
        rising = len(starts) > 1 and all(a < b for a, b in pairwise(starts))
        return rising and starts[0] == 0 and n - starts[-1] >= FEWEST_ROWS

    halves = (0, *(n >> power for power in range(halvings, 0, -1)))
    return job.settings.resolve("stage_starts", halves, valid)


def _fit(job: CertifyJob) -> None:
    monte_carlo.check_passes(job)
    space, n = space_of(job), len(job.y)
    x, starts, stages = space.enter(job.x), _starts(job), []
    for number, (start, stop) in enumerate(zip(starts, [*starts[1:], n], strict=True), 1):
        rows, name = slice(start, stop), f"posterior {number}"
        stages.append(train_posterior(job, space, x[rows], job.y[rows], n - start, name))
        space = stages[-1].as_prior()
    store(job, *stages)


@dataclass(frozen=True)
class _Stage:
    """The bounds that one posterior gives, on the `n` rows that its prior never saw."""

    job: CertifyJob
    posterior: Posterior
    n: int
    terms: dict[str, float]

    def upper(self, name: str, shortfalls: Tensor, deltas: tuple[float, float]) -> float:
        """A bound on the chance of the event that `shortfalls` marks.

        `deltas` are those of the PAC-Bayes bound and of Monte Carlo.
        """
        self.terms[name] = events = count(shortfalls, name, self.job.stated)
        share = monte_carlo_upper(events, len(shortfalls), deltas[1])
        nats = self.posterior.kl + self.posterior.price
        return maurer_bound(share, nats, self.n, deltas[0])


def _shares(job: CertifyJob, ledger: Ledger, stages: int) -> list[tuple[float, float]]:
    """The two δ of the last stage's direct bound, and the two of each other bound.

    That bound is nearly always the least, so it takes most.
    """
    sampling, earlier = map(Fraction, (job.rules.monte_carlo_share, job.rules.earlier_stages_share))
    bounds = Ledger(ledger.spend(f"the PAC-Bayes bounds of {stages} stages", 1 - sampling))
    draws = Ledger(ledger.spend("Monte Carlo"))
    return [
        (bounds.spend(name, share, parts=parts), draws.spend(name, share, parts=parts))
        for name, share, parts in (
            ("the last", 1 - earlier, 1),
            ("others", earlier, 3 * stages - 3),
        )
    ]


def _assess(job: CertifyJob, ledger: Ledger) -> Assessment:
    space, total = space_of(job), len(job.y)
    x, starts = space.enter(job.x), _starts(job)
    most, each = _shares(job, ledger, len(starts))
    terms: dict[str, float] = {}
    value, previous = 1.0, None
    for number, start in enumerate(starts, 1):
        last, n, key = number == len(starts), total - start, f"stage_{number}"
        posterior = Posterior.read(job, space, number - 1)
        draws = draws_for(job, posterior, key)
        passes = max(1, monte_carlo.default_passes(draws, n) // (1 if last else 8))
        rows = x[start:], job.y[start:], monte_carlo.resolve_passes(job, f"{key}_passes", passes)
        own = monte_carlo.shortfalls(job, draws, *rows)
        terms |= {f"{key}_kl": posterior.kl, f"{key}_price": posterior.price}
        terms[f"{key}_draws"] = len(own)
        stage = _Stage(job, posterior, n, terms)
        direct = stage.upper(f"{key}_errors", own, most if last else each)
        if previous is not None:
            before = monte_carlo.shortfalls(job, draws_for(job, previous, f"{key} before"), *rows)
            # Here a doubtful margin must count as right, since that is what raises the bound.
            was_right = 2 - before
            worse = stage.upper(f"{key}_worse", torch.minimum(own, was_right), each)
            not_better = stage.upper(f"{key}_not_better", torch.maximum(own, was_right), each)
            direct = min(direct, next_stage_bound(value, worse, not_better))
        terms[f"{key}_bound"] = value = direct
        space, previous = posterior.as_prior(), posterior

    first = job.split[-1].start
    edges = zip(starts, [*starts[1:], total], strict=True)
    return Assessment(
        value=value,
        n=n,
        empirical_error=terms[f"{key}_errors"] / len(own),
        terms=terms,
        network=nn.Sequential(space.trunk, draws_for(job, posterior, "test")),
        sampler=Sampler(job, posterior),
        split=tuple(
            Part(f"{names.CERTIFY}, stage {number}", first + start, first + stop)
            for number, (start, stop) in enumerate(edges, 1)
        ),
        warnings=space.warnings(job),
    )


RECURSIVE = Method(
    fit=_fit,
    assess=_assess,
    stochastic=True,
    subject="a stochastic network, trained in stages, which draws fresh weights for each "
    "prediction; the bound does not hold for its mean weights, nor for any one draw",
    checked=("each stage's KL divergence and price", "the Monte Carlo errors, draw by draw"),
    unchecked=(ONE_POSTERIOR, _STAGES_APART),
    options=("passes",),
)
