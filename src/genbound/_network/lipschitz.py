"""A whole network's Lipschitz constant, from both sides. Proofs: docs/theory/lipschitz.md."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from genbound._network.affine import Affine, Dense, Diagonal
from genbound._network.builder import Extreme
from genbound._network.network import Network, Node
from genbound._network.norms.dense import chain_flops, log_chain_bound
from genbound._network.ops import SLACK, Activation, Concat, Reshape
from genbound._results.result import Layer
from genbound.theory._complexity import log_lipschitz
from genbound.theory._profile import Graph

_CHAIN_FLOPS, _TIGHT_CHAIN_FLOPS = 5e10, 1e12
_STRETCHES = (1.0, 1.3, 1.6)
_SEARCH_FLOPS = 2e9
_MOST_PAIRS, _MOST_ROUNDS = 8, 24


class Lipschitz(NamedTuple):
    """Bounds on the Lipschitz constant of the logits. Each is `None` where it is no float."""

    upper: float | None = None
    log10_upper: float | None = None
    lower: float | None = None


def lipschitz_bounds(network: Network, records: Sequence[Layer], *, tight: bool) -> Lipschitz:
    """A proven upper and a witnessed lower bound, for a float64 network with these layer norms."""
    log = _log_upper(network, records, _TIGHT_CHAIN_FLOPS if tight else _CHAIN_FLOPS)
    if log == -math.inf:
        return Lipschitz(0.0, None, 0.0)
    log += 2.0**-36 * (1 + abs(log))
    upper = max(math.exp(log), math.ulp(0)) if log < 709 else None
    return Lipschitz(upper, log / math.log(10), _witnessed_slope(network))


def _log_upper(network: Network, records: Sequence[Layer], flops: float) -> float:
    """The sum over paths of the product of constants, less what is saved on chains and maxima."""
    with np.errstate(divide="ignore"):
        log_norms = np.log([record.norm_upper for record in records])
    layers = network.layers
    for chain in _dense_chains(network):
        weights, places = [x.weight for x in chain], [layers.index(x) for x in chain]
        cost = chain_flops(weights)
        if cost <= flops and np.isfinite(log_norms[places]).all():
            stretches = _STRETCHES if 50 * cost <= flops else _STRETCHES[:1]
            log = min(log_chain_bound(weights, stretch) for stretch in stretches)
            log_norms[places[-1]] = min(log_norms[places[-1]], log - log_norms[places[:-1]].sum())
    return float(log_lipschitz(_with_sharper_maxima(network, log_norms), log_norms))


def _dense_chains(network: Network) -> Iterator[list[Affine]]:
    """Runs of dense layers with only rising activations between them, and no branch."""
    readers = Counter(source for node in network.nodes for source in node.inputs)
    ending_at: dict[Node, list[Affine]] = {}
    for node in network.nodes[1:]:
        op, source = node.op, node.inputs[0]
        passes = isinstance(op, Reshape) or (isinstance(op, Activation) and op.rising)
        follows = source in ending_at and readers[source] == 1
        if isinstance(op, Dense):
            follows = follows and len(ending_at[source][-1].weight) == op.input_shape[-1]
            ending_at[node] = [*ending_at.pop(source), op] if follows else [op]
        elif passes and follows:
            ending_at[node] = ending_at.pop(source)
    return (chain for chain in ending_at.values() if len(chain) > 1)


def _with_sharper_maxima(network: Network, log_norms: NDArray[np.float64]) -> Graph:
    """The graph, with the larger constant of two branches wherever their maximum has no more."""
    steps = list(network.graph().steps)
    for index, node in enumerate(network.nodes):
        pair = node.inputs[0] if isinstance(node.op, Extreme) else None
        if pair is None or not isinstance(pair.op, Concat) or len(pair.inputs) != 2:
            continue
        first, second = pair.inputs
        stacked = isinstance(node.op, Extreme) and node.op.axes == (0,) and first.shape[0] == 1
        stacked = stacked and first.shape == second.shape and pair.shape[0] == 2
        if stacked and (node.size == 1 or _pointwise_source(first) is _pointwise_source(second)):
            ends = steps[steps[index].inputs[0]].inputs
            low, high = sorted(log_lipschitz(Graph(tuple(steps[: i + 1])), log_norms) for i in ends)
            if low > -math.inf:
                share = SLACK / math.hypot(1, math.exp(low - high))
                steps[index] = replace(steps[index], lipschitz=share)
    return Graph(tuple(steps))


def _pointwise_source(node: Node) -> Node:
    """The earliest node whose i-th value alone decides this one's i-th."""
    while isinstance(node.op, Activation | Diagonal | Reshape):
        node = node.inputs[0]
    return node


def _witnessed_slope(network: Network) -> float:
    """The largest difference quotient that a short search finds, less an allowance for rounding."""
    with torch.inference_mode(False), torch.no_grad():
        fast = network.to(None, torch.float32)
        with torch.autocast(fast.layers[0].weight.device.type, enabled=False):
            pair = _steep_pair(fast)
            logits, rough = network.logits(pair.double()), fast.logits(pair)
    # float64 rounds 2²⁹ times as finely as float32, whose error can be seen.
    allowance = 2.0**-19 * (logits - rough).norm() + 2.0**-44 * logits.norm()
    rise, run = (logits[0] - logits[1]).norm(), (pair[0].double() - pair[1].double()).norm()
    slope = float((rise - allowance) / run) / SLACK
    return slope if 0 < slope < math.inf else 0.0


def _steep_pair(network: Network) -> Tensor:
    """Two inputs whose logits are far apart, by gradient ascent on pairs that draw together."""
    flops = sum(8 * x.weight.numel() * x.shape().positions for x in network.layers)
    pairs = max(1, min(_MOST_PAIRS, int(_SEARCH_FLOPS / (flops * _MOST_ROUNDS))))
    rounds = max(2, min(_MOST_ROUNDS, int(_SEARCH_FLOPS / (flops * pairs))))
    entry, like = network.nodes[0], network.layers[0].weight
    noise = torch.randn(2, pairs, entry.size, generator=torch.Generator().manual_seed(0))
    sizes = math.sqrt(entry.size) * 2.0 ** (1 - torch.arange(pairs)[:, None] % 4 * 2).to(like)
    centre, direction = functional.normalize(noise.to(like), dim=2)
    centre, best, steepest = centre * sizes, torch.empty(0), -1.0
    for shrink in np.geomspace(0.3, 0.003, rounds + 1):
        step = float(shrink) * sizes
        ends = torch.stack([centre + step * direction, centre - step * direction])
        with torch.enable_grad():
            logits = network.logits(ends.requires_grad_().view(-1, *entry.shape))
            rises = (logits[:pairs] - logits[pairs:]).double().norm(dim=1)
            total = rises.sum()
        slopes = (rises / step[:, 0]).nan_to_num(0, 0)
        if float(slopes.max()) > steepest:
            best, steepest = ends[:, int(slopes.argmax())].detach(), float(slopes.max())
        if (rounds := rounds - 1) < 0:
            break
        ahead, behind = torch.autograd.grad(total, ends)[0].double().nan_to_num(0, 0, 0)
        direction = functional.normalize(
            functional.normalize(ahead - behind, eps=1e-300).to(like) + 1e-3 * direction
        )
        centre = centre + step * functional.normalize(ahead + behind, eps=1e-300).to(like)
    return best.reshape(2, *entry.shape)
