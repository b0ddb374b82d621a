"""A Gaussian posterior over the offsets, and the two methods that certify it.

`pac-bayes` draws fresh weights for each prediction (Maurer 2004). `single-draw` keeps one ordinary
network that was drawn from the posterior (Rivasplata et al. 2020).
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note
from genbound._base.progress import track
from genbound._certify import names
from genbound._certify.counting import count
from genbound._certify.job import Assessment, CertifyJob, Method
from genbound._certify.methods.offsets import (
    WIDEST_SCALE,
    Offsets,
    Space,
    descend,
    effort,
    scale_price,
    space_of,
)
from genbound._certify.modules import LayerUse, Logits, packed
from genbound._certify.names import ForgedError
from genbound._certify.split import stream
from genbound._models.torch.devices import evaluating
from genbound.theory._certificates import integer_price, maurer_bound, monte_carlo_upper
from genbound.theory._guarantee import Ledger

_OUTWARD = 1 + 1e-12
_LEAD = 1.0
_FIELDS = ("mean", "log_std", "scales")
ONE_POSTERIOR = Note(
    "one-posterior",
    "The posterior was fixed before its noise was drawn, and not picked among several by their "
    "draws. The noise is derived from the posterior's own bytes.",
)


def normal(rng: np.random.Generator, shape: Sequence[int], device: torch.device) -> Tensor:
    """Standard normal noise. It is drawn on the host, so that `verify` meets the same draws."""
    return torch.from_numpy(rng.standard_normal(tuple(shape), np.float32)).to(device)


def _kl(mean: Tensor, log_std: Tensor) -> Tensor:
    return (mean.square() + torch.expm1(2 * log_std) - 2 * log_std).sum() / 2


@dataclass(frozen=True, eq=False)
class Posterior:
    """Independent offsets z ~ N(mean, exp(log_std)²), against the prior N(0, 1)."""

    space: Space
    mean: Tensor
    log_std: Tensor
    scales: Tensor

    @classmethod
    def read(cls, job: CertifyJob, space: Space, stage: int = 0) -> Self:
        """One of the posteriors that `store` wrote."""
        with reraise(f"{names.POSTERIOR} is damaged"):
            stored = safetensors.torch.load(job.files[names.POSTERIOR])
            mean, log_std, scales = (stored[f"{stage}.{key}"].to(space.centre) for key in _FIELDS)
        shapes = (space.centre.shape, space.centre.shape, (len(space.layers),))
        if (mean.shape, log_std.shape, scales.shape) != shapes:
            raise ForgedError(f"{names.POSTERIOR} does not fit the architecture.")
        whole = scales.equal(scales.round().clamp(-WIDEST_SCALE, WIDEST_SCALE))
        if not whole or not _kl(mean, log_std).isfinite():
            raise ForgedError(f"{names.POSTERIOR} holds a value that is out of range.")
        return cls(space, mean, log_std, scales)

    @property
    def kl(self) -> float:
        """The divergence from the prior, in nats."""
        return float(_kl(self.mean.double(), self.log_std.double())) * _OUTWARD

    @property
    def price(self) -> float:
        """The nats paid for the prior's scales."""
        return integer_price(self.scales.tolist())

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each weight."""
        step = self.space.step(self.scales)
        return self.space.centre + step * self.mean, step * self.log_std.exp()

    def as_prior(self) -> Space:
        """The space whose prior, at scales of 0, is this posterior."""
        mean, std = self.moments()
        return replace(self.space, centre=mean, unit=std)


def store(job: CertifyJob, *stages: Posterior) -> None:
    """Write the posteriors to the job's files."""
    tensors = {f"{i}.{key}": getattr(one, key) for i, one in enumerate(stages) for key in _FIELDS}
    job.files[names.POSTERIOR] = packed(tensors)


class _Gaussian(Offsets):
    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.log_std = nn.Parameter(torch.zeros_like(space.centre))

    def variance(self, done: float) -> Tensor:
        return torch.exp(2 * self.log_std)

    def nats(self, scales: Tensor) -> Tensor:
        return _kl(self.mean, self.log_std) + scale_price(scales)

    def rates(self) -> list[tuple[nn.Parameter, float]]:
        # Adam's jitter adds to the KL of every weight, so many weights need a smaller step.
        rate = 0.12 * min(1.0, (1e4 / len(self.mean)) ** 0.3)
        return [(self.mean, rate), (self.log_std, rate / 4)]

    def begin_at(self, weights: Tensor) -> None:
        """Centre on trained weights, under a prior as wide as their distance from the start."""
        space = self.space
        distances = ((weights - space.centre) / space.unit).split(space.sizes)
        spreads = torch.stack([part.square().mean() for part in distances])
        self.scales.data = spreads.clamp_min(1.0).log2()
        self.mean.data = (weights - space.centre) / space.step(self.scales.data)
        self.log_std.data.fill_(-1)

    def begin_at_class_means(self, x: Tensor, y: Tensor) -> None:
        """Point each class's weights at its rows, just far enough to stand out among the noise."""
        weights = self.space.pairs(self.mean.data)[0][0]
        weights.index_add_(0, y, x - x.mean(0))
        length = math.sqrt(2 * math.log(len(weights))) + _LEAD
        weights.copy_(length * nn.functional.normalize(weights, dim=1))


def train_posterior(
    job: CertifyJob, space: Space, x: Tensor, y: Tensor, n: int, name: str = "posterior"
) -> Posterior:
    """The posterior that makes the bound for `n` rows small, judging by `x` and `y`."""
    gaussian = _Gaussian(space)
    if job.near is not None:
        prefix = "model." if isinstance(space.body, Logits) else ""
        trained = [job.near[x.removeprefix(prefix)].flatten() for x in space.named(space.centre)]
        gaussian.begin_at(torch.cat(trained).to(space.centre))
    elif effort(job, len(y)) < 1 and space.is_blank_linear_rule(x):
        gaussian.begin_at_class_means(x.flatten(1), y)
    descend(job, gaussian, x, y, n, name)
    mean, log_std = gaussian.mean.detach(), gaussian.log_std.detach()
    return Posterior(space, mean, log_std, gaussian.whole_scales())


def fit_posterior(job: CertifyJob) -> None:
    """Train a posterior on the certifying rows, and store it."""
    space = space_of(job)
    store(job, train_posterior(job, space, space.enter(job.x), job.y, len(job.y)))


class Draws(nn.Module):
    """The stochastic network, with fresh weights for each row of each call. It is exact.

    A dense layer that sees one vector has Gaussian pre-activations, which are drawn directly. In
    any other layer the positions share one draw, so each row gets a whole kernel of its own.
    """

    def __init__(self, posterior: Posterior, rng: np.random.Generator) -> None:
        super().__init__()
        self.space, self.rng = posterior.space, rng
        mean, std = posterior.moments()
        self.means, self.stds, self.variances = map(self.space.pairs, (mean, std, std.square()))
        self.direct = [layer.dense and layer.positions == 1 for layer in self.space.layers]
        drawn = zip(self.space.layers, self.space.sizes, self.direct, strict=True)
        self.noise = sum(layer.outputs if direct else size for layer, size, direct in drawn)

    def forward(self, x: Tensor) -> Tensor:
        return self.space.run(x, self._apply_layer)

    def _apply_layer(self, i: int, call: LayerUse) -> Tensor:
        rows, device = len(call.x), call.x.device
        if self.direct[i]:
            centre = call(call.x, *self.means[i])
            std = call(call.x.square(), *self.variances[i]).sqrt_()
            return centre.addcmul_(std, normal(self.rng, centre.shape, device))

        def draw(mean: Tensor, std: Tensor) -> Tensor:
            return normal(self.rng, (rows, *mean.shape), device).mul_(std).add_(mean)

        (weight, bias), (weight_std, bias_std) = self.means[i], self.stds[i]
        biases = None if bias is None or bias_std is None else draw(bias, bias_std)
        return call.each(draw(weight, weight_std), biases)


def draws_for(job: CertifyJob, posterior: Posterior, purpose: str) -> Draws:
    """The posterior's network, on a stream that could not be known while it was trained."""
    return Draws(posterior, stream(job.recipe.seed, purpose, job.files[names.POSTERIOR]))


class Sampler(nn.Module):
    """The stochastic predictor as a plain function, for export.

    Its input is one row: the flattened example as stored, then a standard normal for each weight.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, job: CertifyJob, posterior: Posterior) -> None:
        super().__init__()
        space, shape = posterior.space, job.recipe.input_shape
        self.fixed, self.body = nn.Sequential(job.declared, job.front, space.trunk), space.body
        for name, values in zip(("mean", "std"), posterior.moments(), strict=True):
            self.register_buffer(name, values)
        self.shape, self.size = shape, int(np.prod(shape))
        self.shapes = {name: value.shape for name, value in space.named(self.mean).items()}

    def forward(self, row: Tensor) -> Tensor:
        x = row[:, : self.size].reshape(-1, *self.shape)
        weights = self.mean + self.std * row[0, self.size :]
        parts = weights.split([shape.numel() for shape in self.shapes.values()])
        drawn = {
            key: part.view(self.shapes[key]) for key, part in zip(self.shapes, parts, strict=True)
        }
        logits: Tensor = torch.func.functional_call(self.body, drawn, (self.fixed(x),))
        return logits


# The error of a stochastic network, from a few passes with fresh weights for each example.
#
# Hoeffding's kl inequality needs only independent terms in [0, 1] whose means average to the error,
# so r passes over n rows count as r·n draws (Biggs 2022).


MOST_PASSES = 100_000
_MOST_DRAWS = 10**9
_WORK = 4.5e11
_MULTIPLICATIONS_PER_DRAW = 250
_BATCH_ROWS = 512
_BATCH_NOISE = 2**21


def default_passes(draws: Draws, n: int) -> int:
    """As many passes as a fixed amount of work buys, up to where more would barely help."""
    work = 2 * draws.space.summary.multiplications + _MULTIPLICATIONS_PER_DRAW * draws.noise
    return math.ceil(min(_WORK / work, 3_000_000, 200 * n) / n)


def check_passes(job: CertifyJob) -> None:
    """Refuse more draws than can be held."""
    if (job.recipe.passes or 0) * len(job.y) > _MOST_DRAWS:
        raise InputError(
            f"{argument('passes')} times the {len(job.y):,} certifying rows must be at most "
            f"{_MOST_DRAWS:,}."
        )


def resolve_passes(job: CertifyJob, name: str, default: int) -> int:
    """The user's number of passes, or else the default."""
    default = math.ceil(default * effort(job, len(job.y)))
    most, given = max(1, _MOST_DRAWS // len(job.y)), job.recipe.passes
    return job.settings.resolve(
        name, given or default, lambda x: 1 <= x <= most and given in (None, x)
    )


def shortfalls(job: CertifyJob, draws: Draws, x: Tensor, y: Tensor, passes: int) -> Tensor:
    """The shortfall of each row in each pass."""
    # The batches decide which row meets which noise.
    most_rows = job.settings.resolve("monte_carlo_batch_rows", _BATCH_ROWS)
    most_noise = job.settings.resolve("monte_carlo_batch_noise", _BATCH_NOISE)
    size, total = max(1, min(most_rows, most_noise // draws.noise)), passes * len(y)
    result = torch.empty(total, device=y.device)
    with evaluating():
        for start in track(range(0, total, size), "Monte Carlo"):
            rows = torch.arange(start, min(start + size, total), device=y.device) % len(y)
            result[start : start + size] = job.shortfall(draws(x[rows]), y[rows])
    return result


def _fit_stochastic(job: CertifyJob) -> None:
    check_passes(job)
    fit_posterior(job)


def _assess_stochastic(job: CertifyJob, ledger: Ledger) -> Assessment:
    share = Fraction(job.rules.monte_carlo_share)
    delta, sampling = ledger.spend("the PAC-Bayes bound", 1 - share), ledger.spend("Monte Carlo")
    space, n = space_of(job), len(job.y)
    posterior = Posterior.read(job, space)
    draws = draws_for(job, posterior, "monte carlo")
    passes = resolve_passes(job, "passes", default_passes(draws, n))

    def counted() -> int:
        found = shortfalls(job, draws, space.enter(job.x), job.y, passes)
        return count(found, "errors", job.stated)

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
    fit=_fit_stochastic,
    assess=_assess_stochastic,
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


_SINGLE_DRAW_WORK = 1e11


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
    affordable = int(_SINGLE_DRAW_WORK / (space.summary.multiplications * n))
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


def _fit_single_draw(job: CertifyJob) -> None:
    fit_posterior(job)
    space = space_of(job)
    posterior, x = Posterior.read(job, space), space.enter(job.x)
    candidates = _candidates(job, space)
    indices = track(range(candidates), "Drawing")
    delta = job.ledger()[0].spend("the draws", parts=candidates)
    best = min(indices, key=lambda index: _draw(job, posterior, x, index, delta).value)
    job.files[names.DRAW] = json.dumps({"draw": best}).encode()


def _assess_single_draw(job: CertifyJob, ledger: Ledger) -> Assessment:
    space, n = space_of(job), len(job.y)
    with reraise(f"{names.DRAW} is damaged"):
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
    fit=_fit_single_draw,
    assess=_assess_single_draw,
    subject="the network in model.onnx, whose weights were drawn once from a posterior",
    checked=("the draw, its log density ratio and its errors", "the price of the prior"),
    unchecked=(ONE_POSTERIOR,),
    options=("near",),
)
