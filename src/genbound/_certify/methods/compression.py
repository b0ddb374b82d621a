"""`compression`: the network that a short prefix-free code decodes to (Lotfi et al. 2022)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genbound._base.errors import reraise
from genbound._certify import names
from genbound._certify.counting import count
from genbound._certify.job import Assessment, CertifyJob, Method
from genbound._certify.methods.offsets import (
    WIDEST_SCALE,
    Offsets,
    Space,
    descend,
    scale_price,
    space_of,
)
from genbound._certify.names import ForgedError
from genbound.theory._certificates import occam_bound
from genbound.theory._guarantee import Ledger

# A prefix-free code for sparse integer weights.
#
# It holds, as Exp-Golomb numbers: the seed; then for each layer its scale j, its count of non-zero
# weights, the orders of the two codes that follow, and for each such weight the zeros skipped, its
# size less one, and a sign bit. Zeros fill the last byte. The decoder reads to the end of that byte
# and no further, so no valid file is the beginning of another.


_LONGEST = 40


@dataclass(frozen=True, eq=False)
class Message:
    """All that was chosen after seeing the data, and the seed."""

    seed: int
    scales: Sequence[int]
    layers: Sequence[NDArray[np.int64]]


def encode(message: Message) -> bytes:
    """The file.

    >>> encode(Message(0, [-1], [np.array([0, 0, 2, 0])])).hex()
    'a5b4'
    """
    words = [_word(message.seed)]
    for scale, weights in zip(message.scales, message.layers, strict=True):
        places = np.flatnonzero(weights)
        gaps = (np.diff(places, prepend=-1) - 1).tolist()
        sizes = (np.abs(weights[places]) - 1).tolist()
        orders = _best_order(gaps), _best_order(sizes)
        words += [_word(2 * abs(scale) - (scale < 0)), _word(len(places)), *map(_word, orders)]
        for gap, size, weight in zip(gaps, sizes, weights[places], strict=True):
            words += [_word(gap, orders[0]), _word(size, orders[1]), "1" if weight < 0 else "0"]
    return np.packbits(np.frombuffer("".join(words).encode(), np.uint8) - ord("0")).tobytes()


def decode(content: bytes, sizes: Sequence[int]) -> Message:
    """The message in a file, for layers with `sizes` weights. A bad file raises `ValueError`."""
    bits = iter(np.unpackbits(np.frombuffer(content, np.uint8)).tolist())
    seed, scales, layers = _number(bits), [], []
    for size in sizes:
        folded, count, gap_order, size_order = (_number(bits) for _ in range(4))
        scales.append(-(folded + 1) // 2 if folded % 2 else folded // 2)
        weights, place = np.zeros(size, np.int64), -1
        for _ in range(count):
            place += _number(bits, gap_order) + 1
            if place >= size:
                raise ValueError("it holds a weight past the end of its layer")
            weights[place] = (_number(bits, size_order) + 1) * (1 - 2 * _take(bits, 1))
        layers.append(weights)
    rest = list(bits)
    if len(rest) > 7 or any(rest):
        raise ValueError("it goes on after its last weight")
    return Message(seed, scales, layers)


def _word(number: int, order: int = 0) -> str:
    digits = f"{number + (1 << order):b}"
    return "0" * (len(digits) - order - 1) + digits


def _best_order(numbers: Sequence[int]) -> int:
    def length(order: int) -> int:
        return len(_word(order)) + sum(len(_word(number, order)) for number in numbers)

    return min(range(max(numbers, default=0).bit_length() + 1), key=length)


def _number(bits: Iterator[int], order: int = 0) -> int:
    width = order
    while not _take(bits, 1):
        width += 1
    if width > _LONGEST:
        raise ValueError("it holds a number that is too large")
    return (1 << width) + _take(bits, width) - (1 << order)


def _take(bits: Iterator[int], count: int) -> int:
    taken = list(islice(bits, count))
    if len(taken) < count:
        raise ValueError("it is cut short")
    return sum(bit << shift for shift, bit in enumerate(reversed(taken)))


_LENGTH_WEIGHTS = (1.0, 2.0)
_QUICK = 10**8


class _Rounded(Offsets):
    """Each offset is rounded at random to a neighbouring integer.

    That noise is brought in gradually. It is least at the integers, which it draws offsets to.
    `length_weight` weighs the estimate of the code's length.
    """

    least_steps = 900

    def __init__(self, space: Space, length_weight: float) -> None:
        super().__init__(space)
        self.length_weight = length_weight

    def variance(self, done: float) -> Tensor:
        part = self.mean - self.mean.detach().floor()
        rounding = min(1.0, max(0.0, (done - 0.3) / 0.6))
        return rounding * part * (1 - part) + (0.15 - 0.1 * done) ** 2

    def nats(self, scales: Tensor) -> Tensor:
        sizes = self.mean.abs()
        place = torch.log(len(sizes) / ((sizes > 0.5).sum() + 1 + len(sizes) / 1000)).clamp_min(0)
        weights = (place + 2) * sizes.clamp(max=1) + 2 * sizes.clamp_min(1).log()
        return self.length_weight * weights.sum() + scale_price(scales)

    def rates(self) -> list[tuple[nn.Parameter, float]]:
        return [(self.mean, 0.06 * min(1.0, (1e4 / len(self.mean)) ** 0.3))]


def _lattice(job: CertifyJob) -> Space:
    space = space_of(job)
    return replace(space, unit=space.unit * job.rules.lattice)


def _fit(job: CertifyJob) -> None:
    """Keep the best of a few files. The length of the one that is kept pays for that choice."""
    space = _lattice(job)
    x, n = space.enter(job.x), len(job.y)
    files = [_constant(job, space)]
    for length_weight in _LENGTH_WEIGHTS[
        : 1 if space.summary.multiplications * n > _QUICK else None
    ]:
        offsets = _Rounded(space, length_weight)
        descend(job, offsets, x, job.y, n, f"code {len(files)}")
        files.append(_file(job, space, offsets.mean.detach().round(), offsets.whole_scales()))
    delta = job.ledger()[0].delta
    job.files[names.CODE] = min(
        files, key=lambda file: _assess_file(job, space, x, file, delta).value
    )


def _constant(job: CertifyJob, space: Space) -> bytes:
    """The file that only raises the commonest class's bias: with no weight at all, classes tie."""
    z = torch.zeros_like(space.centre)
    bias, commonest = space.pairs(z)[-1][1], int(job.y.bincount().argmax())
    if bias is not None and len(bias) == len(job.recipe.classes):
        bias[commonest] = 1
    return _file(job, space, z, torch.zeros(len(space.layers)))


def _file(job: CertifyJob, space: Space, z: Tensor, scales: Tensor) -> bytes:
    layers = [part.numpy() for part in z.long().cpu().split(space.sizes)]
    return encode(Message(job.recipe.seed, scales.long().tolist(), layers))


def _assess(job: CertifyJob, ledger: Ledger) -> Assessment:
    space, delta = _lattice(job), ledger.spend("the compression bound")
    return _assess_file(job, space, space.enter(job.x), job.files[names.CODE], delta)


def _assess_file(
    job: CertifyJob, space: Space, x: Tensor, content: bytes, delta: float
) -> Assessment:
    n = len(job.y)
    with reraise(f"{names.CODE} does not decode"):
        message = decode(content, space.sizes)
    if message.seed != job.recipe.seed or max(map(abs, message.scales)) > WIDEST_SCALE:
        raise ForgedError(f"{names.CODE} holds another seed, or a scale that is out of range.")
    z = torch.tensor(np.concatenate(message.layers)).to(space.centre)
    network = space.network(space.centre + space.step(torch.tensor(message.scales)) * z)
    shortfalls = job.shortfalls(network[1], x, job.y)
    errors, bits = count(shortfalls, "errors", job.stated), 8 * len(content)
    return Assessment(
        value=occam_bound(errors, bits, n, delta),
        n=n,
        empirical_error=errors / n,
        terms={"errors": errors, "bits": bits, "weights_coded": int(z.count_nonzero())},
        network=network,
        warnings=space.warnings(job),
    )


COMPRESSION = Method(
    fit=_fit,
    assess=_assess,
    subject="the network in model.onnx, which is what the file model.code decodes to",
    checked=("the length of model.code", "the errors of the network that it decodes to"),
)
