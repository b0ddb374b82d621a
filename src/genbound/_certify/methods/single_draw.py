"""`single-draw`: one ordinary network, drawn from a posterior (Rivasplata et al. 2020)."""

import json
from dataclasses import dataclass

from torch import Tensor, nn

from genbound._base.errors import blame
from genbound._base.progress import track
from genbound._certify import names
from genbound._certify.counting import count
from genbound._certify.job import Assessment, CertifyJob, Method
from genbound._certify.methods.offsets import Space, space_of
from genbound._certify.methods.posterior import ONE_POSTERIOR, Posterior, fit_posterior, normal
from genbound._certify.names import ForgedError
from genbound._certify.split import stream
from genbound.theory._certificates import maurer_bound
from genbound.theory._guarantee import Ledger

_WORK = 1e11


@dataclass(frozen=True)
class _Draw:
    network: nn.Module
    weights: Tensor
    errors: int
    log_ratio: float
    value: float


def _candidates(job: CertifyJob, space: Space) -> int:
    """How many draws are made. It is fixed by sizes alone."""
    n = len(job.y)
    affordable = int(_WORK / (space.summary.multiplications * n))
    return job.settings.resolve("draws", max(1, min(64, n // 50, affordable)))


def _draw(job: CertifyJob, posterior: Posterior, x: Tensor, index: int, delta: float) -> _Draw:
    space, n = posterior.space, len(job.y)
    rng = stream(job.recipe.seed, f"draw {index}", job.files[names.POSTERIOR])
    noise = normal(rng, posterior.mean.shape, job.device).double()
    log_std = posterior.log_std.double()
    z = posterior.mean + log_std.exp() * noise
    log_ratio = float(((z.square() - noise.square()) / 2 - log_std).sum()) + 1e-6
    weights = space.centre + space.step(posterior.scales) * z.float()
    network = space.network(weights)
    errors = count(job.shortfalls(network[1], x, job.y), "errors", job.stated)
    value = maurer_bound(errors / n, log_ratio + posterior.price, n, delta)
    return _Draw(network, weights, errors, log_ratio, value)


def _fit(job: CertifyJob) -> None:
    fit_posterior(job)
    space = space_of(job)
    posterior, x = Posterior.read(job, space), space.enter(job.x)
    candidates = _candidates(job, space)
    indices = track(range(candidates), "Drawing")
    delta = job.ledger()[0].spend("the draws", parts=candidates)
    best = min(indices, key=lambda index: _draw(job, posterior, x, index, delta).value)
    job.files[names.DRAW] = json.dumps({"draw": best}).encode()


def _assess(job: CertifyJob, ledger: Ledger) -> Assessment:
    space, n = space_of(job), len(job.y)
    with blame(f"{names.DRAW} is damaged"):
        index = int(json.loads(job.files[names.DRAW])["draw"])
    candidates = _candidates(job, space)
    if not 0 <= index < candidates:
        raise ForgedError(f"{names.DRAW} names draw {index}, but only {candidates} are paid for.")
    posterior = Posterior.read(job, space)
    delta = ledger.spend(f"the single-draw bound, shared by {candidates} draws", parts=candidates)
    draw = _draw(job, posterior, space.enter(job.x), index, delta)
    return Assessment(
        value=draw.value,
        n=n,
        empirical_error=draw.errors / n,
        terms={
            "errors": draw.errors,
            "log_ratio": draw.log_ratio,
            "price": posterior.price,
            "draws": candidates,
        },
        network=draw.network,
        moved=space.named(draw.weights),
        warnings=space.warnings(job),
    )


SINGLE_DRAW = Method(
    fit=_fit,
    assess=_assess,
    subject="the network in model.onnx, whose weights were drawn once from a posterior",
    checked=("the draw, its log density ratio and its errors", "the price of the prior"),
    unchecked=(ONE_POSTERIOR,),
    options=("near",),
)
