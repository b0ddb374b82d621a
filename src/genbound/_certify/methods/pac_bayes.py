"""A Gaussian posterior over the offsets or of the user's own, and the methods that certify one.

The error of a stochastic network comes from a few passes with fresh weights for each example.
Hoeffding's kl inequality needs only independent terms in [0, 1] whose means average to the error,
so r passes over n rows count as r·n draws (Biggs 2022).
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, reraise
from genbound._base.notes import Note, recomputing
from genbound._base.progress import track
from genbound._certify.gaussian import (
    OUTWARD,
    Gaussian,
    draw_scores,
    fixed_state,
    overwritable,
    unpack,
)
from genbound._certify.job import Assessment, Job, count, mark_errors, shortfall
from genbound._certify.methods.offsets import (
    Offsets,
    OffsetsJob,
    Space,
    descend,
    effort,
    scale_price,
)
from genbound._certify.modules import LayerUse, bare, distance, packed
from genbound._certify.recipe import (
    CERTIFY,
    FEWEST_ROWS,
    Arch,
    File,
    Indices,
    Neighbour,
    Part,
    stream,
)
from genbound._certify.rows import LabelledRows
from genbound._data.digests import of_model
from genbound._data.labels import positions
from genbound._models.torch.module import evaluating, inference
from genbound._network.onnx_writer import to_onnx
from genbound._results.result import Fingerprint
from genbound.theory._guarantee import Ledger
from genbound.theory._means import mean_bound
from genbound.theory._pac_bayes import (
    integer_price,
    maurer_bound,
    monte_carlo_upper,
    next_stage_bound,
)

ONE_POSTERIOR = Note(
    "one-posterior",
    "The posterior was fixed before its noise was drawn, and not picked among several by their "
    "draws. The noise is derived from the posterior's own bytes.",
)
_STAGES_APART = Note(
    "stages-apart",
    "No stage's posterior learned from a later stage's rows. verify does not repeat that training.",
)
_COUNTED = "the Monte Carlo errors, draw by draw"

MOST_DRAWS = 10**9
_LEAD = 1.0
_WORK, _SINGLE_DRAW_WORK = 4.5e11, 1e11
_MULTIPLICATIONS_PER_DRAW = 250
_BATCH_ROWS = 512
_BATCH_NOISE = 2**21
_LEAST_ROWS = 16
_ROWS_FOR_MORE_STAGES = (1000, 10_000)
_OWN_WORK, _OWN_MOST_ROWS = 2e11, 500_000
_OWN_FEWEST_DRAWS, _OWN_MOST_DRAWS = 1000, 10_000
_OWN_BATCH_ROWS, _OWN_TEST_BATCH_ROWS = 256, 4


def _normal(rng: np.random.Generator, shape: Sequence[int], device: torch.device) -> Tensor:
    """Standard normal noise. It is drawn on the CPU, so that `verify` meets the same draws."""
    return torch.from_numpy(rng.standard_normal(tuple(shape), np.float32)).to(device)


def _rng(job: Job, purpose: str) -> np.random.Generator:
    """A stream that could not be known while the posterior was trained."""
    return stream(job.recipe.seed, purpose, job.files[File.POSTERIOR])


def _kl(mean: Tensor, log_std: Tensor) -> Tensor:
    return (mean.square() + torch.expm1(2 * log_std) - 2 * log_std).sum() / 2


class Posterior(Offsets):
    """Independent offsets z ~ N(mean, exp(log_std)²), against the prior N(0, 1)."""

    def __init__(self, space: Space) -> None:
        super().__init__(space, 0.12)
        self.log_std = nn.Parameter(torch.zeros_like(space.centre))
        self.rates["log_std"] = self.rates["mean"] / 4

    @property
    def kl(self) -> float:
        """The divergence from the prior, in nats."""
        return float(_kl(self.mean.double(), self.log_std.double())) * OUTWARD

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

    def variance(self, done: float) -> Tensor:
        return torch.exp(2 * self.log_std)

    def nats(self, scales: Tensor) -> Tensor:
        return _kl(self.mean, self.log_std) + scale_price(scales)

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


class PosteriorJob(OffsetsJob):
    """Trains a posterior, stores it, and reads it back."""

    unchecked: ClassVar[tuple[Note, ...]] = (ONE_POSTERIOR,)

    @cached_property
    def stages(self) -> list[slice]:
        """The certifying rows that each posterior learns from. Each is the prior of the next."""
        return [slice(0, len(self.y))]

    def learn(self) -> None:
        super().learn()
        space, tensors = self.space, dict[str, Tensor]()
        for i, rows in enumerate(self.stages):
            posterior, x, y = Posterior(space), self.inputs[rows], self.y[rows]
            if self.near is not None:
                prefix = "" if bare(space.body) is space.body else "model."
                trained = [self.near[key.removeprefix(prefix)].flatten() for key in space.shapes]
                posterior.begin_at(torch.cat(trained).to(space.centre))
            elif effort(self, len(y)) < 1 and space.is_blank_linear_rule(x):
                posterior.begin_at_class_means(x.flatten(1), y)
            name = "posterior" if len(self.stages) == 1 else f"posterior {i + 1}"
            descend(self, posterior, x, y, len(self.y) - rows.start, name)
            tensors |= dict(posterior.named_parameters(prefix=str(i)))
            space = posterior.as_prior()
        self.files[File.POSTERIOR] = packed(tensors)
        del self.space  # The bound starts from a fresh module, as it does in `verify`.

    @cached_property
    def posteriors(self) -> list[Posterior]:
        """Each stage's, as it is stored. The last one is certified."""
        with reraise(f"{File.POSTERIOR} is damaged"):
            stored = safetensors.torch.load(self.files[File.POSTERIOR])
        found: list[Posterior] = []
        for i in range(len(self.stages)):
            posterior = Posterior(found[-1].as_prior() if found else self.space)
            for key, values in posterior.requires_grad_(False).named_parameters(prefix=str(i)):
                if key not in stored or stored[key].shape != values.shape:
                    raise InputError(f"{File.POSTERIOR} does not fit the architecture.")
                values.copy_(stored[key])
            whole = posterior.scales.equal(posterior.whole_scales())
            if not whole or not _kl(posterior.mean, posterior.log_std).isfinite():
                raise InputError(f"{File.POSTERIOR} holds a value that is out of range.")
            found.append(posterior)
        return found

    def weights(self) -> Tensor:
        """The certified weights, or their means if they are drawn anew for each answer."""
        return self.posteriors[-1].moments()[0]

    def neighbour(self) -> Neighbour | None:
        """Over all parameters, the ones that the method could not move included."""
        if self.near is None:
            return None
        start = dict(bare(self.space.body).named_parameters())
        own = dict(bare(self.space.network(self.weights())[1]).named_parameters())
        return Neighbour(distance(self.near, own), distance(own, start), distance(self.near, start))


class SingleDraw(PosteriorJob):
    """One ordinary network that was drawn from the posterior (Rivasplata et al. 2020)."""

    method = "single-draw"
    subject = "the network in model.onnx, whose weights were drawn once from a posterior"
    checked = ("the draw, its log density ratio and its errors", "the price of the prior")
    takes = ("near",)

    @cached_property
    def candidates(self) -> int:
        """How many draws are made. It is fixed by sizes alone."""
        n = len(self.y)
        affordable = int(_SINGLE_DRAW_WORK / (self.space.summary.multiplications * n))
        return self.settings.resolve("draws", max(1, min(64, n // 50, affordable)))

    @cached_property
    def kept(self) -> int:
        """The number of the draw that is certified."""
        with reraise(f"{File.DRAW} is damaged"):
            index = int(json.loads(self.files[File.DRAW])["draw"])
        if not 0 <= index < self.candidates:
            paid = f"only {self.candidates} are paid for"
            raise InputError(f"{File.DRAW} names draw {index}, but {paid}.")
        return index

    def learn(self) -> None:
        super().learn()
        delta = self.ledger()[0].spend("the draws", parts=self.candidates)
        indices = track(range(self.candidates), "Drawing")
        best = min(indices, key=lambda index: self._assess_draw(index, delta).value)
        self.files[File.DRAW] = json.dumps({"draw": best}).encode()

    def assess(self, ledger: Ledger) -> Assessment:
        purpose = f"the single-draw bound, shared by {self.candidates} draws"
        return self._assess_draw(self.kept, ledger.spend(purpose, parts=self.candidates))

    def weights(self) -> Tensor:
        return self._draw(self.kept)[0]

    def _draw(self, index: int) -> tuple[Tensor, float]:
        """A draw's weights, and the log of the ratio of their posterior and prior densities."""
        posterior, space = self.posteriors[-1], self.space
        noise = _normal(_rng(self, f"draw {index}"), posterior.mean.shape, self.device).double()
        log_std = posterior.log_std.double()
        z = posterior.mean + log_std.exp() * noise
        log_ratio = float(((z.square() - noise.square()) / 2 - log_std).sum()) + 1e-6
        return space.centre + space.step(posterior.scales) * z.float(), log_ratio

    def _assess_draw(self, index: int, delta: float) -> Assessment:
        weights, log_ratio = self._draw(index)
        network, n, price = self.space.network(weights), len(self.y), self.posteriors[-1].price
        errors = count(self.shortfalls(network[1], self.inputs, self.y), "errors", self.stated)
        value = maurer_bound(errors / n, log_ratio + price, n, delta)
        terms = {"errors": errors, "log_ratio": log_ratio, "price": price, "draws": self.candidates}
        return Assessment(value, n, errors / n, terms, network)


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
        self.direct = [layer.dense and layer.positions == 1 for layer in self.space.summary.layers]
        drawn = zip(self.space.summary.layers, self.space.sizes, self.direct, strict=True)
        self.noise = sum(layer.outputs if direct else size for layer, size, direct in drawn)

    def default_passes(self, n: int) -> int:
        """As many passes as a fixed amount of work buys, up to where more would barely help."""
        work = 2 * self.space.summary.multiplications + _MULTIPLICATIONS_PER_DRAW * self.noise
        return math.ceil(min(_WORK / work, 3_000_000, 200 * n) / n)

    def forward(self, x: Tensor) -> Tensor:
        return self.space.run(x, self._apply_layer)

    def _apply_layer(self, i: int, call: LayerUse) -> Tensor:
        rows, device = len(call.x), call.x.device
        if self.direct[i]:
            centre = call(call.x, *self.means[i])
            std = call(call.x.square(), *self.variances[i]).sqrt_()
            return centre.addcmul_(std, _normal(self.rng, centre.shape, device))

        def draw(mean: Tensor, std: Tensor) -> Tensor:
            return _normal(self.rng, (rows, *mean.shape), device).mul_(std).add_(mean)

        (weight, bias), (weight_std, bias_std) = self.means[i], self.stds[i]
        biases = None if bias is None or bias_std is None else draw(bias, bias_std)
        return call.each(draw(weight, weight_std), biases)


class Sampler(nn.Module):
    """The stochastic predictor as a plain function, for export.

    Its input is one row: the flattened example as stored, then a standard normal for each weight.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, job: Job, posterior: Posterior) -> None:
        super().__init__()
        space = posterior.space
        self.fixed, self.body = nn.Sequential(job.declared, job.front, space.trunk), space.body
        for name, values in zip(("mean", "std"), posterior.moments(), strict=True):
            self.register_buffer(name, values)
        self.space, self.shape = space, job.recipe.input_shape

    def forward(self, row: Tensor) -> Tensor:
        size = math.prod(self.shape)
        x = row[:, :size].reshape(-1, *self.shape)
        drawn = self.space.named(self.mean + self.std * row[0, size:])
        logits: Tensor = torch.func.functional_call(self.body, drawn, (self.fixed(x),))
        return logits


def _resolve_passes(job: Job, name: str, default: int) -> int:
    """The user's number of passes, or else the default."""
    default = math.ceil(default * effort(job, len(job.y)))
    most, given = max(1, MOST_DRAWS // len(job.y)), job.recipe.passes
    return job.settings.resolve(
        name, given or default, lambda x: 1 <= x <= most and given in (None, x)
    )


def _split_delta(job: Job, ledger: Ledger, purpose: str = "the PAC-Bayes bound") -> list[float]:
    """The δ of the PAC-Bayes inequality, and that of the Monte Carlo estimate."""
    share = 1 - Fraction(job.rules.monte_carlo_share)
    return [ledger.spend(purpose, share), ledger.spend("Monte Carlo")]


class PacBayes(PosteriorJob):
    """A network that draws fresh weights for each prediction (Maurer 2004)."""

    method = "pac-bayes"
    stochastic = True
    subject = (
        "a stochastic network, which draws fresh weights for each prediction; the bound does not "
        "hold for its mean weights, nor for any one draw"
    )
    checked = ("the KL divergence and the price of the prior", _COUNTED)
    takes: ClassVar[tuple[str, ...]] = ("passes", "near", Arch.GAUSSIAN)

    def monte_carlo(self, draws: Draws, start: int, passes: int) -> Tensor:
        """The shortfall of each certifying row from `start` on, in each pass."""
        x, y = self.inputs[start:], self.y[start:]
        # The batches decide which row meets which noise.
        most_rows = self.settings.resolve("monte_carlo_batch_rows", _BATCH_ROWS)
        most_noise = self.settings.resolve("monte_carlo_batch_noise", _BATCH_NOISE)
        size, total = max(1, min(most_rows, most_noise // draws.noise)), passes * len(y)
        result = torch.empty(total, device=y.device)
        with evaluating():
            for first in track(range(0, total, size), "Monte Carlo"):
                rows = torch.arange(first, min(first + size, total), device=y.device) % len(y)
                result[first : first + size] = shortfall(draws(x[rows]), y[rows], self.rules)
        return result

    @cached_property
    def _counted(self) -> tuple[int, int]:
        """The errors, and the draws that they are among."""
        draws = Draws(self.posteriors[-1], _rng(self, "monte carlo"))
        passes = _resolve_passes(self, "passes", draws.default_passes(len(self.y)))
        shortfalls = self.monte_carlo(draws, 0, passes)
        return count(shortfalls, "errors", self.stated), len(shortfalls)

    def assess(self, ledger: Ledger) -> Assessment:
        delta, sampling = _split_delta(self, ledger)
        (posterior,), (errors, draws) = self.posteriors, self._counted
        kl, price, n = posterior.kl, posterior.price, len(self.y)
        upper = monte_carlo_upper(errors, draws, sampling)
        terms = {"errors": errors, "draws": draws, "error_upper": upper, "kl": kl, "price": price}
        return Assessment(maurer_bound(upper, kl + price, n, delta), n, errors / draws, terms)

    def predictor_file(self, found: Assessment) -> dict[str, bytes]:
        size = math.prod(self.recipe.input_shape) + len(self.space.centre)
        return {File.SAMPLER: to_onnx(Sampler(self, self.posteriors[-1]), (size,))}

    def test_shortfalls(self, found: Assessment, rows: LabelledRows) -> Tensor:
        network = nn.Sequential(self.space.trunk, Draws(self.posteriors[-1], _rng(self, "test")))
        return self.shortfalls(network, self.prepared(rows.x), torch.from_numpy(rows.y))


class Recursive(PacBayes):
    """Each stage's posterior is the next one's prior (Wu et al. 2024).

    A stage is bounded on its own rows and all later ones, in two ways: directly, and as the bound
    of the stage before plus the chance of doing worse than it, less the chance of doing better.
    The paper's bound is a mixture of the two, so the lesser is never above it.
    """

    method = "recursive"
    subject = PacBayes.subject.replace("network,", "network, trained in stages,")
    checked = ("each stage's KL divergence and price", _COUNTED)
    unchecked = (ONE_POSTERIOR, _STAGES_APART)
    takes = ("passes",)

    @cached_property
    def stages(self) -> list[slice]:
        """Each stage's own certifying rows. The last stage has half of them."""
        n = len(self.y)
        if n < _LEAST_ROWS:
            raise InputError(f"recursive needs {_LEAST_ROWS} certifying rows, and there are {n}.")
        halvings = 1 + sum(n >= rows for rows in _ROWS_FOR_MORE_STAGES)

        def valid(starts: tuple[int, ...]) -> bool:
            rising = len(starts) > 1 and all(a < b for a, b in pairwise(starts))
            return rising and starts[0] == 0 and n - starts[-1] >= FEWEST_ROWS

        halves = (0, *(n >> power for power in range(halvings, 0, -1)))
        starts = self.settings.resolve("stage_starts", halves, valid)
        return [slice(start, stop) for start, stop in pairwise((*starts, n))]

    def parts(self) -> tuple[Part, ...]:
        first = self.split[-1].start
        stages = [
            Part(f"{CERTIFY}, stage {number}", first + rows.start, first + rows.stop)
            for number, rows in enumerate(self.stages, 1)
        ]
        return (*self.split[:-1], *stages)

    def assess(self, ledger: Ledger) -> Assessment:
        # The last stage's direct bound is nearly always the least, so it takes most of each δ.
        stages, earlier = len(self.stages), Fraction(self.rules.earlier_stages_share)
        purpose = f"the PAC-Bayes bounds of {stages} stages"
        ledgers = [Ledger(delta) for delta in _split_delta(self, ledger, purpose)]
        most = [x.spend("the last", 1 - earlier) for x in ledgers]
        each = [x.spend("the others", earlier, parts=3 * stages - 3) for x in ledgers]
        terms: dict[str, float] = {}

        def upper(name: str, shortfalls: Tensor, deltas: list[float]) -> float:
            """The present stage's bound on the chance of the event that `shortfalls` marks."""
            terms[name] = events = count(shortfalls, name, self.stated)
            share = monte_carlo_upper(events, len(shortfalls), deltas[1])
            return maurer_bound(share, posterior.kl + posterior.price, n, deltas[0])

        value = 1.0
        for i, (rows, posterior) in enumerate(zip(self.stages, self.posteriors, strict=True)):
            last, n, key = i == stages - 1, len(self.y) - rows.start, f"stage_{i + 1}"
            draws = Draws(posterior, _rng(self, key))
            default = max(1, draws.default_passes(n) // (1 if last else 8))
            passes = _resolve_passes(self, f"{key}_passes", default)
            own = self.monte_carlo(draws, rows.start, passes)
            terms |= {f"{key}_kl": posterior.kl, f"{key}_price": posterior.price}
            terms[f"{key}_draws"] = len(own)
            direct = upper(f"{key}_errors", own, most if last else each)
            if i > 0:
                before = Draws(self.posteriors[i - 1], _rng(self, f"{key} before"))
                # Here a doubtful margin must count as right, since that is what raises the bound.
                was_right = 2 - self.monte_carlo(before, rows.start, passes)
                worse = upper(f"{key}_worse", torch.minimum(own, was_right), each)
                not_better = upper(f"{key}_not_better", torch.maximum(own, was_right), each)
                direct = min(direct, next_stage_bound(value, worse, not_better))
            terms[f"{key}_bound"] = value = direct
        return Assessment(value, n, terms[f"{key}_errors"] / len(own), terms)


class OwnPosterior(Job):
    """`pac-bayes` for the user's own `Gaussian` prior and posterior, which its files hold.

    Proof: docs/theory/certificates/own-posterior.md.
    """

    method = "pac-bayes"
    stochastic = True
    subject = (
        "the user's module, with weights drawn afresh from the posterior for each prediction; the "
        "bound does not hold for its mean weights, nor for any one draw"
    )
    checked = ("the KL divergence", _COUNTED)
    unchecked = (ONE_POSTERIOR,)

    @cached_property
    def posterior(self) -> Gaussian:
        return unpack(self.files[File.POSTERIOR])

    def assess(self, ledger: Ledger) -> Assessment:
        delta, sampling = _split_delta(self, ledger)
        kl = self.posterior.kl(unpack(self.files[File.POSTERIOR], "prior"))
        wrong, n = self._wrong, len(self.y)
        upper = mean_bound(wrong.mean(1), sampling, "upper")
        counts = {"errors": float(wrong.sum()), "draws": len(wrong), "answers": wrong.size}
        terms = counts | {"error_upper": upper, "kl": kl}
        return Assessment(maurer_bound(upper, kl, n, delta), n, float(wrong.mean()), terms)

    @cached_property
    def _wrong(self) -> NDArray[np.bool_]:
        """For each draw of the weights, which rows of its batch are errors."""
        n, affordable = len(self.y), _OWN_WORK / sum(x.numel() for x in self.model.parameters())
        passes = math.ceil(min(affordable, _OWN_MOST_ROWS, 200 * n) / n)
        total = n * _resolve_passes(self, "passes", passes)
        size = math.ceil(total / min(max(n, _OWN_FEWEST_DRAWS), _OWN_MOST_DRAWS))
        size = self.settings.resolve("rows_for_each_draw", min(size, _OWN_BATCH_ROWS))
        # This refuses a module whose answer for a row depends on the rest of its batch.
        self.errors_at(self.posterior.means, self.rows.take(self.certifying[:64]))
        # Each batch is drawn with replacement, so the batches' error rates are i.i.d.
        rng = _rng(self, "monte carlo")
        batches = self.order[rng.integers(n, size=(math.ceil(total / size), size))]
        shortfalls = self._shortfalls(self.rows, list(batches), rng)
        return mark_errors(shortfalls, self.stated).reshape(batches.shape)

    def test_shortfalls(self, found: Assessment, rows: LabelledRows) -> Tensor:
        places = np.arange(len(rows.y))
        batches = np.array_split(places, math.ceil(len(places) / _OWN_TEST_BATCH_ROWS))
        return self._shortfalls(rows, batches, _rng(self, "test"))

    def _shortfalls(
        self, rows: LabelledRows, batches: list[Indices], rng: np.random.Generator
    ) -> Tensor:
        predictor, sample = self.predictor(rows)
        if not predictor.gives_scores:
            raise InputError(
                f"{predictor.name} gives one number for each row. Say above which value that means "
                f"the second class, as in {argument('threshold', 0)}."
            )
        own = positions(predictor.classes)
        y = torch.tensor([own[label] for label in self.recipe.classes])[rows.y]
        scores = draw_scores(predictor, sample, self.posterior, batches, rng)
        return shortfall(torch.from_numpy(scores), y[np.concatenate(batches)], self.rules)

    def supplied_weights(self) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        return unpack(self.files[File.POSTERIOR], "prior").means, self.posterior.means

    def errors_at(self, weights: Mapping[str, Tensor], rows: LabelledRows) -> int:
        # These weights are not the predictor's, so doubts about their scores do not count.
        with recomputing(), inference(self.model), overwritable(self.model, weights) as values:
            for name, x in values.items():
                x.data.copy_(weights[name])
            return int((self.stored_shortfalls(rows) >= 0).sum())

    def fingerprint(self) -> Fingerprint:
        """Of the part of the module that is not drawn."""
        fixed = fixed_state(self.model, self.posterior)
        return of_model(SimpleNamespace(state_dict=lambda: fixed))
