"""A graph's margins on a sample, for as long as it decides as the model itself does."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._base.progress import track
from genbound._data.examples import Examples
from genbound._models.evaluation import TIE, Answers
from genbound._models.kinds.module import full_precision
from genbound._network.affine import Affine, Conv
from genbound._network.network import Network
from genbound._network.ops import SLACK, NoRuleError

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
    n, start = examples.n, 0
    result = RowMargins(np.empty(n), np.empty(n))
    # Reading a batch has a cost of its own, which outweighs the cache a little longer.
    rows = batch_rows(-(-max(node.size for node in network.nodes) // 4), device)
    with torch.no_grad(), full_precision():
        probe = torch.from_numpy(next(examples.batches(_PROBE_ROWS)).x)
        run = _runner(network, probe, epsilon, device)
        for batch in track(examples.batches(rows), "Margins", -(-n // rows)):
            span = slice(start, start + len(batch.y))
            y = torch.from_numpy(batch.y).to(device)
            guesses = torch.from_numpy(answers.guesses[span]).to(device, torch.int64)
            logits, allowance, norms = run(torch.from_numpy(batch.x), y)
            if not (agree := _decides_alike(logits, allowance, guesses)).all():
                place = examples.sample.place(start + int(agree.byte().argmin()))
                raise NoRuleError(
                    f"the graph read from the model decides differently from the model itself on "
                    f"{examples.sample.name}, {place}"
                )
            margin = margins(logits, y) - allowance
            margin = torch.where(guesses == y, margin, margin.clamp_max(0))
            result.margins[span], result.input_norms[span] = margin.cpu(), norms.cpu()
            start = span.stop
    return result


def _decides_alike(logits: Tensor, allowance: Tensor, guesses: Tensor) -> Tensor:
    alike = (margins(logits, guesses.clamp_min(0)) >= -allowance) & (guesses >= 0)
    if (tied := guesses == TIE).any():
        top = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
        alike |= tied & (margins(logits, top) <= allowance)
    return alike


def _runner(
    network: Network, probe: Tensor, epsilon: float, device: torch.device
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    """From rows and labels to logits, the allowance for their rounding, and the rows' norms.

    The graph runs in float32. The allowance is 64 times the largest rounding error seen on the
    rows `probe`, in proportion to a row's logits and norm where those are larger. Rows run again
    in float64 if that is not small, or if the model is in float64 and their sign is in doubt.
    """
    exact, double = network.to(device), epsilon < 2.0**-30
    fast = network.with_layers([_quick(x.to(device, torch.float32)) for x in network.layers])

    def forward(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = x.to(device, None if double else torch.float32)
        entered = exact.enter(x.double() if network.stages else x)
        norms = torch.linalg.vector_norm(entered.flatten(1), dim=1, dtype=torch.float64) * SLACK
        return entered, norms, fast.logits(entered.float()).double()

    entered, norms, logits = forward(probe)
    precise = exact.logits(entered.double())
    usual_size, usual_norm = precise.abs().max(), norms.max().clamp_min(1e-300)
    seen = ((logits - precise).abs().max() / usual_size).nan_to_num(1 if logits.any() else 0)
    share = _SAFETY * float(seen.clamp_min(2.0**-23))
    models_share = max(min(share, _MOST_ALLOWANCE) * (2.0**-29 if double else 1), 4 * epsilon)

    def run(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        entered, norms, logits = forward(x)
        least = usual_size * (norms / usual_norm).clamp_min(1)
        size = torch.maximum(logits.abs().amax(1), least)
        allowance = max(share, models_share) * size
        again = ~size.isfinite() | (share > _MOST_ALLOWANCE)
        if double:
            again |= margins(logits, y).abs() <= allowance
        if again.any():
            logits[again] = exact.logits(entered[again].double())
            allowance[again] = (models_share * torch.maximum(logits.abs().amax(1), least))[again]
        return logits, allowance, norms

    return run


def _quick(layer: Affine) -> Affine:
    """With its kernel channels-last, a convolution and the pooling after it run faster."""
    if not isinstance(layer, Conv):
        return layer
    return replace(layer, weight=layer.weight.clone(memory_format=torch.channels_last))
