"""A graph's margins on a sample, for as long as it decides as the model itself does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from genbound._base.progress import track
from genbound._data.examples import Examples
from genbound._data.labels import Array
from genbound._models.answers import TIE, Answers
from genbound._models.torch.module import evaluating
from genbound._network.network import Network
from genbound._network.ops import SLACK, Affine, Conv, NoRuleError

_SAFETY = 64
_MOST_ALLOWANCE = 2.0**-9
_PROBE_ROWS = 16


@dataclass(frozen=True, eq=False)
class RowMargins:
    """For each row, a lower bound on its margin and an upper bound on its norm."""

    margins: NDArray[np.float64]
    input_norms: NDArray[np.float64]


def margins(logits: Tensor, y: Tensor) -> Tensor:
    """The label's logit less the largest other. One output f stands for the logits (0, f)."""
    if logits.shape[1] == 1:
        return logits[:, 0] * (2 * y - 1)
    label = y[:, None]
    return logits.gather(1, label)[:, 0] - logits.scatter(1, label, -math.inf).amax(1)


def class_logits(logits: Tensor) -> Tensor:
    """One column for each class: a single output f becomes (0, f)."""
    logits = logits.reshape(len(logits), -1)
    return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def batch_rows(largest: int, device: torch.device) -> int:
    """Rows in a batch, so that a tensor of `largest` numbers for each stays near the cache."""
    return max(4, min(2**11, 2**19 // largest)) * (1 if device.type == "cpu" else 32)


def graph_margins(
    network: Network, examples: Examples, answers: Answers, epsilon: float, device: torch.device
) -> RowMargins:
    """One pass of the graph. Raises `NoRuleError` at a row that it decides unlike the model.

    `answers` are the model's own, and `epsilon` is the rounding error of its arithmetic. A row
    within the allowance for rounding may be decided either way, and counts as an error.
    """
    result = RowMargins(np.empty(examples.n), np.empty(examples.n))
    with evaluating():
        for rows, found in GraphPass(network, examples, epsilon, device).checked(answers):
            margin = (margins(found.logits, found.y) - found.allowance).cpu().numpy()
            result.margins[rows] = np.where(answers.wrong[rows], np.minimum(margin, 0), margin)
            result.input_norms[rows] = found.input_norms.cpu()
    return result


class Logits(NamedTuple):
    """A batch's logits and labels, with what bears on the rounding of each row's margin."""

    logits: Tensor
    y: Tensor
    input_norms: Tensor
    sizes: Tensor
    """The scale that a row's rounding errors are in proportion to."""
    allowance: Tensor


class GraphPass:
    """Runs a graph on a sample in float32, and allows for the rounding.

    The allowance is 64 times the largest rounding error seen on the first rows, in proportion to
    a row's logits and norm where those are larger. Rows run again in float64 if that allowance is
    not small, or if the model is in float64 and the sign of their margin is in doubt. With
    `precise`, all the rows of a float64 model do. Use it inside `evaluating()`.
    """

    def __init__(
        self,
        network: Network,
        examples: Examples,
        epsilon: float,
        device: torch.device,
        *,
        precise: bool = False,
    ) -> None:
        self._examples, self._device, self._precise = examples, device, precise
        self._exact, self._double = network.to(device), epsilon < 2.0**-30
        self._fast = network.with_layers(
            [_channels_last(layer.to(device, torch.float32)) for layer in network.layers]
        )
        entered, norms, logits = self._forward(next(examples.batches(_PROBE_ROWS)).x)
        exact = self._exact.logits(entered.double())
        self.usual_size, self.usual_norm = exact.abs().max(), norms.max().clamp_min(1e-300)
        seen = ((logits - exact).abs().max() / self.usual_size).nan_to_num(1 if logits.any() else 0)
        self.share = _SAFETY * float(seen.clamp_min(2.0**-23))
        """The allowance for float32's rounding, as a share of a row's size."""
        capped = min(self.share, _MOST_ALLOWANCE) * (2.0**-29 if self._double else 1)
        self._models_share = max(capped, 4 * epsilon)

    def checked(self, answers: Answers) -> Iterator[tuple[slice, Logits]]:
        """Each batch's rows and logits. `NoRuleError` where the model's own answer differs."""
        examples, start = self._examples, 0
        # Reading a batch has a cost of its own, which outweighs the cache a little longer.
        size = batch_rows(-(-max(node.size for node in self._exact.nodes) // 4), self._device)
        for batch in track(examples.batches(size), "Margins", -(-examples.n // size)):
            rows = slice(start, start + len(batch.y))
            found = self._run(batch.x, torch.from_numpy(batch.y).to(self._device))
            guesses = torch.from_numpy(answers.guesses[rows]).to(self._device, torch.int64)
            if not (agree := _decides_alike(found.logits, found.allowance, guesses)).all():
                place = examples.sample.place(start + int(agree.byte().argmin()))
                raise NoRuleError(
                    f"the graph read from the model decides differently from the model itself on "
                    f"{examples.sample.name}, {place}"
                )
            yield rows, found
            start = rows.stop

    def _forward(self, rows: Array) -> tuple[Tensor, Tensor, Tensor]:
        x = torch.from_numpy(rows).to(self._device, None if self._double else torch.float32)
        entered = self._exact.enter(x.double() if self._exact.stages else x)
        norms = torch.linalg.vector_norm(entered.flatten(1), dim=1, dtype=torch.float64) * SLACK
        return entered, norms, self._fast.logits(entered.float()).double()

    def _run(self, x: Array, y: Tensor) -> Logits:
        entered, norms, logits = self._forward(x)
        least = self.usual_size * (norms / self.usual_norm).clamp_min(1)
        sizes = torch.maximum(logits.abs().amax(1), least)
        allowance = max(self.share, self._models_share) * sizes
        again = ~sizes.isfinite() | (self.share > _MOST_ALLOWANCE)
        if self._double:
            again |= (margins(logits, y).abs() <= allowance) | self._precise
        if again.any():
            logits[again] = self._exact.logits(entered[again].double())
            sizes = torch.maximum(logits.abs().amax(1), least)
            allowance[again] = self._models_share * sizes[again]
        return Logits(logits, y, norms, sizes, allowance)


def _decides_alike(logits: Tensor, allowance: Tensor, guesses: Tensor) -> Tensor:
    alike = (margins(logits, guesses.clamp_min(0)) >= -allowance) & (guesses >= 0)
    if (tied := guesses == TIE).any():
        top = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
        alike |= tied & (margins(logits, top) <= allowance)
    return alike


def _channels_last(layer: Affine) -> Affine:
    """With its kernel channels-last, a convolution and the pooling after it run faster."""
    if not isinstance(layer, Conv):
        return layer
    return replace(layer, weight=layer.weight.clone(memory_format=torch.channels_last))
