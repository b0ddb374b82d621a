"""Evidence that an initialisation has seen the training rows, which would make bounds false."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, doubt, settle
from genbound._data.examples import Examples
from genbound._models.unseen import fits_all, sign_of_having_seen
from genbound._network.layers import Reference
from genbound._network.margins import batch_rows, margins
from genbound._network.network import Network
from genbound._results.result import Counts

UNSEEN = Note("unseen-init", "The initialisation never saw the training data.")

_SAME, _NEAR = 1e-6, 0.05
_MOST_ROWS = 4096


@dataclass(frozen=True)
class Start:
    """How a model compares with its initialisation."""

    moved: float = math.inf
    """The distance between their weights, as a share of the trained weights' norm."""
    sign: str = ""
    """What the initialisation's answers give away."""

    @property
    def same(self) -> bool:
        """Whether the weights differ by no more than rounding."""
        return self.moved <= _SAME

    @property
    def near(self) -> bool:
        """Whether the initialisation has nearly the trained weights."""
        return self.moved < _NEAR

    def check(self) -> None:
        """Refuse an initialisation that shows a sign of having seen the training rows."""
        remedy = f"Give the weights that training started from, or leave {argument('init')} out."
        if self.same:
            raise InputError(f"{argument('init')} is the trained model itself. {remedy}")
        sign = f"is within {_NEAR * 100:.0f} % of the trained weights" if self.near else self.sign
        if sign:
            evidence = f"{argument('init')} {sign}, so it seems to have seen the training data."
            doubt("suspicious-init", evidence, remedy)
        settle()


@torch.no_grad()
def compare_with_start(
    network: Network,
    initial: Network,
    reference: Reference,
    train: Examples,
    fresh: Examples | None = None,
) -> Start:
    """Compare the weights, and count the initialisation's errors on training and `fresh` rows."""
    pairs = [
        ((layer.unfolded or layer).weight, start.weight)
        for layer, start in zip(network.layers, reference, strict=True)
        if start is not None
    ]
    if not pairs:
        return Start()
    moved = math.hypot(*(float((now - before).norm()) for now, before in pairs))
    size = math.hypot(*(float(now.norm()) for now, _ in pairs))
    quick, (x, y) = initial.to(None, torch.float32), _spaced_rows(train)
    counts = _errors(quick, x, y)
    other = fresh and _errors(quick, *_spaced_rows(fresh))
    if other is None and fits_all(counts):
        other = _errors_of_class_means(x.flatten(1), y)
        # Where classes lie far apart, random weights often fit every row as well.
        sign = "" if fits_all(other) else sign_of_having_seen(counts)
    else:
        sign = sign_of_having_seen(counts, other)
    return Start(moved / size if size else math.inf, sign)


def _spaced_rows(examples: Examples) -> tuple[Tensor, Tensor]:
    stride, seen, inputs, labels = -(-examples.n // _MOST_ROWS), 0, [], []
    for batch in examples.batches(256):
        picked, seen = slice(-seen % stride, None, stride), seen + len(batch.y)
        inputs.append(batch.x[picked].astype(np.float32))
        labels.append(batch.y[picked])
    return torch.from_numpy(np.concatenate(inputs)), torch.from_numpy(np.concatenate(labels))


def _errors(network: Network, x: Tensor, y: Tensor) -> Counts:
    rows = batch_rows(max(node.size for node in network.nodes), x.device)
    logits = torch.cat([network(part) for part in x.reshape(-1, *network.input_shape).split(rows)])
    return Counts(len(y), int((~(margins(logits, y) > 0)).sum()))


def _errors_of_class_means(x: Tensor, y: Tensor) -> Counts:
    """The errors on half of the rows of the nearest class mean, taken from the other half."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    taught, tested = order.chunk(2)
    labels = y[taught].unique()
    means = torch.stack([x[taught[y[taught] == label]].mean(0) for label in labels])
    guesses = labels[torch.cdist(x[tested], means).argmin(1)]
    return Counts(len(tested), int((guesses != y[tested]).sum()))
