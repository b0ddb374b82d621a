"""`compression`: the network that a short prefix-free code decodes to (Lotfi et al. 2022).

The code holds, as Exp-Golomb numbers: the seed; then for each layer its scale j, its count of
non-zero weights, the orders of the two codes that follow, and for each such weight the zeros
skipped, its size less one, and a sign bit. Zeros fill the last byte. The decoder reads to the end
of that byte and no further, so no valid file is the beginning of another.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from genbound._base.errors import InputError, reraise
from genbound._certify.job import Assessment, count
from genbound._certify.methods.offsets import (
    WIDEST_SCALE,
    Offsets,
    OffsetsJob,
    Space,
    descend,
    scale_price,
)
from genbound._certify.recipe import File, Indices
from genbound.theory._guarantee import Ledger
from genbound.theory._pac_bayes import occam_bound

_LONGEST = 40
_QUICK = 10**8
"""With at most this many multiplications in a pass over the rows, a second code is trained."""


class Compression(OffsetsJob):
    """Occam's razor on the length of the file."""

    method = "compression"
    subject = "the network in model.onnx, which is what the file model.code decodes to"
    checked = ("the length of model.code", "the errors of the network that it decodes to")

    @cached_property
    def lattice(self) -> Space:
        """The space in which the offsets are integers."""
        return replace(self.space, unit=self.space.unit * self.rules.lattice)

    def learn(self) -> None:
        """Keep the best of a few files. The length of the one that is kept pays for that choice."""
        super().learn()
        space, n = self.lattice, len(self.y)
        # The first file only raises the commonest class's bias: with no weight at all, classes tie.
        constant = torch.zeros_like(space.centre)
        bias = space.pairs(constant)[-1][1]
        if bias is not None and len(bias) == len(self.recipe.classes):
            bias[int(self.y.bincount().argmax())] = 1
        files = [self._file(constant, torch.zeros(len(space.sizes)))]
        for length_weight in [1.0] if space.summary.multiplications * n > _QUICK else [1.0, 2.0]:
            offsets = _Rounded(space, length_weight)
            descend(self, offsets, self.inputs, self.y, n, f"code {len(files)}")
            files.append(self._file(offsets.mean.round(), offsets.scales))
        delta = self.ledger()[0].delta
        self.files[File.CODE] = min(files, key=lambda file: self._assess_file(file, delta).value)

    def _file(self, z: Tensor, scales: Tensor) -> bytes:
        layers = [part.numpy() for part in z.long().cpu().split(self.space.sizes)]
        return encode(self.recipe.seed, scales.long().tolist(), layers)

    def assess(self, ledger: Ledger) -> Assessment:
        return self._assess_file(self.files[File.CODE], ledger.spend("the compression bound"))

    def _assess_file(self, content: bytes, delta: float) -> Assessment:
        space, n, bits = self.lattice, len(self.y), 8 * len(content)
        with reraise(f"{File.CODE} does not decode"):
            seed, scales, layers = decode(content, space.sizes)
        if seed != self.recipe.seed or max(map(abs, scales)) > WIDEST_SCALE:
            raise InputError(f"{File.CODE} holds another seed, or a scale that is out of range.")
        z = torch.tensor(np.concatenate(layers)).to(space.centre)
        network = space.network(space.centre + space.step(torch.tensor(scales)) * z)
        errors = count(self.shortfalls(network[1], self.inputs, self.y), "errors", self.stated)
        terms = {"errors": errors, "bits": bits, "weights_coded": float(z.count_nonzero())}
        return Assessment(occam_bound(errors, bits, n, delta), n, errors / n, terms, network)


class _Rounded(Offsets):
    """Each offset is rounded at random to a neighbouring integer.

    That noise is brought in gradually. It is least at the integers, which it draws offsets to.
    `length_weight` weighs the estimate of the code's length.
    """

    least_steps = 900

    def __init__(self, space: Space, length_weight: float) -> None:
        super().__init__(space, 0.06)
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


def encode(seed: int, scales: Sequence[int], layers: Sequence[Indices]) -> bytes:
    """The file that holds the seed, and all that was chosen after seeing the data.

    >>> encode(0, [-1], [np.array([0, 0, 2, 0])]).hex()
    'a5b4'
    """
    words = [_word(seed)]
    for scale, weights in zip(scales, layers, strict=True):
        places = np.flatnonzero(weights)
        gaps = (np.diff(places, prepend=-1) - 1).tolist()
        sizes = (np.abs(weights[places]) - 1).tolist()
        orders = _best_order(gaps), _best_order(sizes)
        words += [_word(2 * abs(scale) - (scale < 0)), _word(len(places)), *map(_word, orders)]
        for gap, size, weight in zip(gaps, sizes, weights[places], strict=True):
            words += [_word(gap, orders[0]), _word(size, orders[1]), "1" if weight < 0 else "0"]
    return np.packbits(np.frombuffer("".join(words).encode(), np.uint8) - ord("0")).tobytes()


def decode(content: bytes, sizes: Sequence[int]) -> tuple[int, list[int], list[Indices]]:
    """What `encode` was given, for layers with `sizes` weights. A bad file raises `ValueError`."""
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
    return seed, scales, layers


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
