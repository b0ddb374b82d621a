"""`pac-bayes`: a network that draws fresh weights for each prediction (Maurer 2004)."""

from fractions import Fraction

from torch import nn

from genbound._certify import names
from genbound._certify.counting import count
from genbound._certify.job import Assessment, CertifyJob, Method
from genbound._certify.methods import posterior as monte_carlo
from genbound._certify.methods.offsets import space_of
from genbound._certify.methods.posterior import (
    ONE_POSTERIOR,
    Posterior,
    Sampler,
    draws_for,
    fit_posterior,
)
from genbound.theory._certificates import maurer_bound, monte_carlo_upper
from genbound.theory._guarantee import Ledger


def _fit(job: CertifyJob) -> None:
    monte_carlo.check_passes(job)
    fit_posterior(job)


def _assess(job: CertifyJob, ledger: Ledger) -> Assessment:
    share = Fraction(job.rules.monte_carlo_share)
    delta, sampling = ledger.spend("the PAC-Bayes bound", 1 - share), ledger.spend("Monte Carlo")
    space, n = space_of(job), len(job.y)
    posterior = Posterior.read(job, space)
    draws = draws_for(job, posterior, "monte carlo")
    passes = monte_carlo.resolve_passes(job, "passes", monte_carlo.default_passes(draws, n))

    def counted() -> int:
        shortfalls = monte_carlo.shortfalls(job, draws, space.enter(job.x), job.y, passes)
        return count(shortfalls, "errors", job.stated)

    errors = job.once("errors", counted)
    upper = monte_carlo_upper(errors, passes * n, sampling)
    return Assessment(
        value=maurer_bound(upper, posterior.kl + posterior.price, n, delta),
        n=n,
        empirical_error=errors / (passes * n),
        terms={
            "errors": errors,
            "draws": passes * n,
            "error_upper": upper,
            "kl": posterior.kl,
            "price": posterior.price,
        },
        network=nn.Sequential(space.trunk, draws_for(job, posterior, "test")),
        moved=space.named(posterior.moments()[0]),
        sampler=Sampler(job, posterior),
        warnings=space.warnings(job),
    )


PAC_BAYES = Method(
    fit=_fit,
    assess=_assess,
    stochastic=True,
    subject="a stochastic network, which draws fresh weights for each prediction; the bound does "
    "not hold for its mean weights, nor for any one draw",
    checked=(
        "the KL divergence and the price of the prior",
        "the Monte Carlo errors, draw by draw",
    ),
    unchecked=(ONE_POSTERIOR,),
    options=("passes", "near"),
    learners=(names.GAUSSIAN,),
)
