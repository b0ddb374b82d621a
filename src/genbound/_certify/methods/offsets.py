"""Weights as offsets from a start, and their training on the bound itself.

A weight is w = centre + unit · 2^(j/2) · z, with one integer j for each layer. The centre and the
units owe nothing to the certifying rows. PAC-Bayes puts the prior N(0, 1) on each z and pays for j.
Compression makes each z an integer and writes it down with j. The training need not be exact, since
the certificate is computed anew.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.text import listing
from genbound._certify.job import Job
from genbound._certify.modules import Interceptor, LayerSummary, LayerUse, find_layers, in_batches
from genbound._network.found_layers import tensors_in
from genbound._network.margins import class_logits
from genbound._train.loop import Settings, fit
from genbound.theory import kl_inverse

WIDEST_SCALE = 80
_BATCH = 500
_MOST_STEPS = 2400
_WORK = 15 * 10**11
_SCALES_SETTLE = 0.6
_TRAINED_BLUR = 0.3
_MANY_CLASSES = 64
_ENOUGH_OF_A_CLASS = 25
_LEAST_EFFORT = 0.2


@dataclass(frozen=True, eq=False)
class Space:
    """The weights that may move, flattened into one vector, layer after layer."""

    trunk: nn.Module
    """A part in front that stays as it is, and so is run only once."""
    body: nn.Module
    summary: LayerSummary
    centre: Tensor
    unit: Tensor

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """The shape of each parameter that moves, by its name in the body."""
        names = (name for layer in self.summary.layers for name in layer.names)
        return {name: self.body.get_parameter(name).shape for name in names}

    @cached_property
    def sizes(self) -> list[int]:
        """The number of weights in each layer."""
        return [sum(self.shapes[x].numel() for x in layer.names) for layer in self.summary.layers]

    def is_blank_linear_rule(self, x: Tensor) -> bool:
        """Whether all that moves is one dense layer from the rows `x` to the logits, now zero."""
        fits = next(iter(self.shapes.values()))[1:] == (x[0].numel(),) and self.summary.has_head
        return len(self.sizes) == 1 and fits and not self.centre.any()

    def step(self, scales: Tensor) -> Tensor:
        """The change in each weight for a change of 1 in its z."""
        factors = torch.exp2(scales / 2).to(self.unit)
        units = self.unit.split(self.sizes)
        return torch.cat([unit * factor for unit, factor in zip(units, factors, strict=True)])

    def named(self, flat: Tensor) -> dict[str, Tensor]:
        """A vector by the names of the body's parameters."""
        parts = flat.split([shape.numel() for shape in self.shapes.values()])
        return {x: part.view(self.shapes[x]) for x, part in zip(self.shapes, parts, strict=True)}

    def pairs(self, flat: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """A vector as each layer's weight and bias."""
        parts = iter(self.named(flat).values())
        return [(next(parts), next(parts) if x.names[1:] else None) for x in self.summary.layers]

    def run(self, x: Tensor, apply: Callable[[int, LayerUse], Tensor]) -> Tensor:
        """The body's logits, with `apply(i, call)` in place of its i-th moving layer."""
        layers = enumerate(self.summary.layers)
        waiting = {id(self.body.get_parameter(layer.names[0])): i for i, layer in layers}
        known = set(waiting)

        def handle(call: LayerUse) -> Tensor:
            if id(call.weight) not in known:
                return call(call.x, call.weight, call.bias)
            if id(call.weight) not in waiting:
                raise InputError("How often a layer is used depends on the input. Use holdout.")
            return apply(waiting.pop(id(call.weight)), call)

        with Interceptor(handle):
            logits: Tensor = self.body(x)
        return logits

    def network(self, weights: Tensor) -> nn.Sequential:
        """An ordinary network with these weights: the trunk, then the body."""
        # A module may keep its last activations, and torch cannot copy those that have a gradient.
        kept = tensors_in([vars(module) for module in self.body.modules()])
        body = copy.deepcopy(self.body, {id(x): x.detach() for x in kept if x.grad_fn})
        body.load_state_dict(self.named(weights), strict=False)
        return nn.Sequential(self.trunk, body).eval()


class OffsetsJob(Job):
    """What the methods that move weights away from a start share."""

    @cached_property
    def space(self) -> Space:
        """All layers of an untrained start, or the last layer of a trained one."""
        trunk: nn.Module = nn.Identity()
        body, shape = self.start().requires_grad_(False), self.shape
        if self.starts_trained and type(body) is nn.Sequential and type(body[-1]) is nn.Linear:
            # Slices would drop a hook on the whole, but they are what is exported and certified.
            trunk, body = body[:-1].eval(), copy.deepcopy(body[-1:]).eval()
            shape = tuple(trunk(torch.zeros(2, *shape)).shape[1:])
        summary = find_layers(body, shape)
        if not summary.layers:
            raise InputError(
                f"{self.method} needs a dense or convolutional layer whose weights are plain "
                "parameters and are used once, and the model has none. Use holdout."
            )
        if self.starts_trained:
            summary = replace(summary, layers=summary.layers[-1:])
        spread = self.rules.trained_spread if self.starts_trained else self.rules.untrained_spread
        centres, units = [], []
        for layer in summary.layers:
            tensors = [body.get_parameter(name) for name in layer.names]
            fan_in = tensors[0][0].numel()
            unit = spread / math.sqrt(fan_in)
            # A random last layer would only have to be undone.
            from_seed = not self.starts_trained and not self.recipe.supplied
            zero = from_seed and summary.has_head and layer is summary.layers[-1]
            for tensor, gain in zip(tensors, (1, fan_in**0.25), strict=False):
                centres.append(tensor.flatten() * (not zero))
                units.append(torch.full((tensor.numel(),), unit * gain))
        vectors = torch.cat(centres).to(self.device), torch.cat(units).to(self.device)
        return Space(trunk.to(self.device), body.to(self.device), summary, *vectors)

    @cached_property
    def inputs(self) -> Tensor:
        """The certifying rows as the space's body takes them."""
        trunk = self.space.trunk
        return self.x if isinstance(trunk, nn.Identity) else in_batches(trunk, self.x, self.device)

    def warnings(self) -> tuple[Note, ...]:
        """Name the parameters that could not move from an untrained start."""
        frozen = [x for x, _ in self.space.body.named_parameters() if x not in self.space.shapes]
        if not frozen or self.starts_trained:
            return ()
        message = (
            f"{listing(frozen, 6)} kept their initial values: only dense and convolutional layers "
            "that are used once are trained. The bound still holds."
        )
        return (Note("frozen-weights", message),)


class Offsets(nn.Module):
    """A distribution over the offsets z, with the state of its own training."""

    least_steps = 300
    steps_done: Tensor
    error: Tensor

    def __init__(self, space: Space, rate: float) -> None:
        super().__init__()
        self.space = space
        # Adam's jitter adds to the price of every weight, so many weights need a smaller step.
        self.rates = {"mean": rate * min(1.0, (1e4 / len(space.centre)) ** 0.3), "scales": 0.03}
        """Adam's step for each parameter."""
        self.mean = nn.Parameter(torch.zeros_like(space.centre))
        self.scales = nn.Parameter(space.centre.new_zeros(len(space.sizes)))
        self.register_buffer("steps_done", torch.zeros((), dtype=torch.int64))
        self.register_buffer("error", torch.tensor(0.3))

    def whole_scales(self) -> Tensor:
        """Each layer's j."""
        return self.scales.detach().round().clamp(-WIDEST_SCALE, WIDEST_SCALE)

    def variance(self, done: float) -> Tensor:
        """The variance of each z, when the share `done` of training is over."""
        raise NotImplementedError

    def nats(self, scales: Tensor) -> Tensor:
        """What the bound charges for the distribution."""
        raise NotImplementedError


def scale_price(scales: Tensor) -> Tensor:
    """`integer_price`, with a gradient."""
    return torch.log(1.5 * (scales.abs() + 1) * (scales.abs() + 2)).sum()


def effort(job: Job, rows: int) -> float:
    """The share of the usual work to do. With many small classes it costs much and gains little."""
    classes = len(job.recipe.classes)
    if classes < _MANY_CLASSES:
        return 1.0
    return min(1.0, max(_LEAST_EFFORT, rows / classes / _ENOUGH_OF_A_CLASS))


def descend(job: Job, offsets: Offsets, x: Tensor, y: Tensor, n: int, name: str) -> None:
    """Train `offsets` to minimise kl⁻¹(error, nats/n), with the error measured on `x` and `y`."""
    space, batches = offsets.space, math.ceil(len(y) / _BATCH)
    affordable = max(offsets.least_steps, _WORK // (_BATCH * space.summary.multiplications))
    steps = min(_MOST_STEPS, affordable, offsets.least_steps + len(y) // 12)
    steps = math.ceil(steps * effort(job, len(y)))
    setting = name.replace(" ", "_") + "_epochs"
    epochs = job.settings.resolve(setting, job.epochs(len(y), _BATCH, steps))
    blur = _TRAINED_BLUR if job.starts_trained else 1e-4
    confidence = math.log(2 * math.sqrt(n) / job.ledger()[0].delta)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        done = int(offsets.steps_done) / (epochs * batches)
        scales = offsets.scales if done < _SCALES_SETTLE else offsets.whole_scales()
        step = space.step(scales)
        mean, variance = space.centre + step * offsets.mean, step**2 * offsets.variance(done)
        log_right = _log_chance_right(space, x, y, mean, variance, blur)
        nats = offsets.nats(scales)
        offsets.steps_done += 1
        offsets.error.lerp_(1 - log_right.detach().exp().mean(), 0.1)
        # From the convex −log p, which finds the basin, to 1 − p, which is the error.
        power = min(1.0, 0.05 + 3 * done)
        error = (1 - (power * log_right).exp()).mean() / power
        cost = nats.item() + confidence + (1 - power) * 0.02 * n
        return error + _exchange_rate(offsets.error.item(), cost / n) * nats / n

    groups = [
        {"params": [parameter], "lr": offsets.rates[key], "betas": (0.9, 0.99)}
        for key, parameter in offsets.named_parameters()
    ]
    run = Settings(epochs=epochs, batch_size=_BATCH, seed=job.recipe.seed, device=str(job.device))
    file, doing = job.checkpoint(name), f"Training the {name}"
    fit(offsets, x, y, run, loss=loss, groups=groups, checkpoint=file, description=doing)
    offsets.requires_grad_(False).scales.copy_(offsets.whole_scales())


def _exchange_rate(error: float, cost: float) -> float:
    """The rise in `error` that raises kl⁻¹(error, cost) as much as a rise of 1 in `cost` does."""
    if not math.isfinite(error + cost):
        return 1.0  # The loop reports the divergence.
    q = min(max(error, 1e-3), 0.5)
    p = min(kl_inverse(q, max(cost, 1e-6)), 0.99)
    return 1 / math.log(p * (1 - q) / (q * (1 - p)))


def _log_chance_right(
    space: Space, x: Tensor, y: Tensor, mean: Tensor, variance: Tensor, blur: float
) -> Tensor:
    """The log of the chance that a draw gets each row right, given the noise of earlier layers.

    Noise is added to pre-activations. The last layer's is integrated out, but for the true class.
    """
    means, variances = space.pairs(mean), space.pairs(variance)
    head: list[Tensor] = []

    def apply(i: int, call: LayerUse) -> Tensor:
        centre, spread = call(call.x, *means[i]), call(call.x.square(), *variances[i])
        if space.summary.has_head and i == len(means) - 1:
            head.extend([centre.clone(), spread])
            return centre
        return centre + (spread.clamp_min(0) + 1e-12).sqrt() * torch.randn_like(centre)

    logits = space.run(x, apply)
    centre, spread = map(class_logits, head or [logits, torch.ones_like(logits)])
    std, own = (spread + blur**2).sqrt(), y[:, None]
    if logits.numel() == len(y):  # One output: its rival is the constant 0.
        gaps = ((2 * own - 1) * centre[:, 1:] / std[:, 1:]).expand_as(centre)
    else:
        drawn = centre.gather(1, own) + std.gather(1, own) * torch.randn_like(std[:, :1])
        gaps = (drawn - centre) / std
    logs: Tensor = torch.special.log_ndtr(gaps.clamp(-30, 30))
    return logs.scatter(1, own, 0.0).sum(1)
