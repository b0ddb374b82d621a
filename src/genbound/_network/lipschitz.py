"""A whole network's Lipschitz constant, from both sides, and the radii that it certifies.

Proofs: docs/theory/lipschitz.md and docs/theory/robustness.md.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._data.examples import Examples, Preprocessing
from genbound._data.rows import Sample
from genbound._models.answers import Answers
from genbound._models.predictor import Predictor
from genbound._models.torch.module import evaluating, open_device
from genbound._network.dense_norm import ChainEnd, chain_end, log_chain_bound
from genbound._network.margins import GraphPass, class_logits
from genbound._network.network import Network, Node, ancestry, evaluate
from genbound._network.ops import (
    SIGMOID,
    SLACK,
    SOFTMAX,
    Activation,
    Affine,
    Concat,
    Dense,
    Diagonal,
    Extreme,
    Mixing,
    NoRuleError,
    Opaque,
    Reshape,
)
from genbound._network.read import read_network
from genbound._results.result import Layer
from genbound.theory._complexity import log_lipschitz
from genbound.theory._profile import Graph

_CHAIN_FLOPS, _TIGHT_CHAIN_FLOPS = 5e10, 1e12
_STRETCHES = (1.0, 1.3, 1.6)
_MOST_HEAD_WEIGHTS = 2**24
_SEARCH_FLOPS = 2e9
_MOST_PAIRS, _MOST_ROUNDS = 8, 24


class Lipschitz(NamedTuple):
    """Bounds on the Lipschitz constant from the stored input to the logits.

    Each is `None` where it is no float, or where the preprocessing has no known constant.
    """

    upper: float | None = None
    log10_upper: float | None = None
    lower: float | None = None
    after_preprocessing: float | None = None
    """Where the preprocessing has no known constant, the upper bound for what follows it."""


def lipschitz_bounds(
    network: Network, records: Sequence[Layer], preprocessing: Preprocessing | None, *, tight: bool
) -> Lipschitz:
    """A proven upper and a witnessed lower bound, for a float64 network with these layer norms.

    `preprocessing` comes before the network's own stages. `None` stands for a step with no known
    constant, such as a backbone.
    """
    flops = _TIGHT_CHAIN_FLOPS if tight else _CHAIN_FLOPS
    norms = [record.norm_upper for record in records]
    log = _log_upper(network, _with_chains(network, norms, _dense_chains(network), flops))
    scalings = [stage.scaling for stage in network.stages]
    if preprocessing is None or None in scalings:
        return Lipschitz(after_preprocessing=_exp_up(log))
    if log == -math.inf:
        return Lipschitz(0.0, None, 0.0)
    declared = abs(preprocessing.scale) / torch.tensor(preprocessing.std, dtype=torch.float64)
    gains = [declared, *(scaling.weight.abs() for scaling in scalings if scaling)]
    least, most = (math.prod(float(end(x)) for x in gains) for end in (torch.min, torch.max))
    log += math.log(most)
    return Lipschitz(_exp_up(log), _log_up(log) / math.log(10), _witnessed_slope(network) * least)


def pair_constants(network: Network) -> Tensor:
    """Lipschitz bounds on the difference of each two logits, from the graph's first node.

    They form a square matrix, whose further last row and column are for a logit that is always
    zero. That column therefore holds each logit's own constant.
    """
    network = _with_merged_head(network)
    head, chains = network.nodes[-1].op, _dense_chains(network)
    if not isinstance(head, Dense) or head.shape().positions > 1:
        norms = [layer.norm().upper for layer in network.layers]
        log = _log_upper(network, _with_chains(network, norms, chains, _CHAIN_FLOPS))
        return _row_distances(ChainEnd(0.0, torch.eye(network.nodes[-1].size), 0.0), log)

    last = next((chain for chain in chains if chain[-1] is head), [head])
    norms = [1.0 if layer is head else layer.norm().upper for layer in network.layers]
    log_norms = _with_chains(network, norms, [x for x in chains if x is not last], _CHAIN_FLOPS)
    constants = _row_distances(ChainEnd(0.0, head.weight, 0.0), _log_upper(network, log_norms))
    # The recursion stands for all the layers of the last chain, so their norms drop out.
    log_norms[[network.layers.index(layer) for layer in last]] = 0
    weights = [layer.weight for layer in last]
    for stretch in _stretches(weights, _CHAIN_FLOPS) if len(last) > 1 else ():
        if end := chain_end(weights, stretch):
            constants = constants.minimum(_row_distances(end, _log_upper(network, log_norms)))
    return constants


def _row_distances(end: ChainEnd, log_factor: float) -> Tensor:
    rows = functional.pad(end.matrix.double(), (0, 0, 0, 1))
    # Subtracting the rows keeps a small distance accurate, which a matrix product would not.
    distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist")
    factor = _exp_up(end.log_scale + log_factor)
    if factor is None:
        return torch.full_like(distances, math.inf)
    return (distances + 2 * end.error) * (factor * SLACK)


def _with_merged_head(network: Network) -> Network:
    """The network with the linear steps at its end multiplied out into one dense layer.

    Biases are left out, since they change no Lipschitz constant.
    """
    logits = start = network.nodes[-1]
    while isinstance(start.op, Affine | Mixing | Reshape):
        if start.inputs[0].size * logits.size > _MOST_HEAD_WEIGHTS:
            break
        start = start.inputs[0]
    if start is logits:
        return network
    with torch.inference_mode(False), torch.enable_grad():
        like = network.layers[0].weight
        zeros = like.new_zeros(logits.size, *start.shape).requires_grad_()
        # Row i of the batch gives the gradient of logit i, which is row i of the matrix.
        outputs = evaluate(ancestry(logits, start), zeros).reshape(logits.size, -1)
        matrix = torch.autograd.grad(outputs.trace(), zeros)[0].reshape(logits.size, -1)
    flat = Node("flatten", Reshape((1, start.size)), (start,), (1, start.size))
    head = Dense("head", matrix, None, flat.shape)
    return replace(network, nodes=ancestry(Node("head", head, (flat,), (1, logits.size))))


def _log_up(log: float) -> float:
    """A logarithm, raised past the rounding of the sums that it came from."""
    return log + 2.0**-36 * (1 + abs(log))


def _exp_up(log: float) -> float | None:
    if log == -math.inf:
        return 0.0
    return max(math.exp(_log_up(log)), math.ulp(0)) if log < 709 else None


def _log_upper(network: Network, log_norms: NDArray[np.float64]) -> float:
    """The sum over paths of the product of constants, less what is saved on maxima."""
    return float(log_lipschitz(_with_sharper_maxima(network, log_norms), log_norms))


def _with_chains(
    network: Network, norms: Sequence[float], chains: Sequence[list[Affine]], flops: float
) -> NDArray[np.float64]:
    """The layers' log norms, with what is saved on each chain taken off its last layer."""
    with np.errstate(divide="ignore"):
        log_norms: NDArray[np.float64] = np.log(norms)
    layers = network.layers
    for chain in chains:
        weights, places = [x.weight for x in chain], [layers.index(x) for x in chain]
        if np.isfinite(log_norms[places]).all():
            logs = (log_chain_bound(weights, stretch) for stretch in _stretches(weights, flops))
            rest = min(logs, default=math.inf) - log_norms[places[:-1]].sum()
            log_norms[places[-1]] = min(log_norms[places[-1]], rest)
    return log_norms


def _stretches(weights: Sequence[Tensor], flops: float) -> Sequence[float]:
    """The stretches of the recursion that are worth their cost on this chain."""
    cost = sum(
        len(weight) ** 2 * (weight.shape[1] + len(weight) / 3 + len(following))
        for weight, following in pairwise(weights)
    )
    if cost > flops:
        return ()
    return _STRETCHES if 50 * cost <= flops else _STRETCHES[:1]


def _dense_chains(network: Network) -> list[list[Affine]]:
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
    return [chain for chain in ending_at.values() if len(chain) > 1]


def _with_sharper_maxima(network: Network, log_norms: NDArray[np.float64]) -> Graph:
    """The graph, with the larger constant of two branches wherever their maximum has no more."""
    steps = list(network.graph().steps)
    for index, node in enumerate(network.nodes):
        if not (isinstance(node.op, Extreme) and node.op.axes == (0,)):
            continue
        pair = node.inputs[0]
        if not (isinstance(pair.op, Concat) and len(pair.inputs) == pair.shape[0] == 2):
            continue
        # The earliest node whose i-th value alone decides a branch's i-th.
        sources = {x.before(Activation | Diagonal | Reshape) for x in pair.inputs}
        stacked = all(x.shape[0] == 1 for x in pair.inputs)
        if stacked and (node.size == 1 or len(sources) == 1):
            ends = steps[steps[index].inputs[0]].inputs
            low, high = sorted(log_lipschitz(Graph(tuple(steps[: i + 1])), log_norms) for i in ends)
            if low > -math.inf:
                share = SLACK / math.hypot(1, math.exp(low - high))
                steps[index] = replace(steps[index], lipschitz=share)
    return Graph(tuple(steps))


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
    for index, shrink in enumerate(np.geomspace(0.3, 0.003, rounds + 1)):
        step = float(shrink) * sizes
        ends = torch.stack([centre + step * direction, centre - step * direction])
        with torch.enable_grad():
            logits = network.logits(ends.requires_grad_().view(-1, *entry.shape))
            rises = (logits[:pairs] - logits[pairs:]).double().norm(dim=1)
            total = rises.sum()
        slopes = (rises / step[:, 0]).nan_to_num(0, 0)
        if float(slopes.max()) > steepest:
            best, steepest = ends[:, int(slopes.argmax())].detach(), float(slopes.max())
        if index == rounds:
            break
        ahead, behind = torch.autograd.grad(total, ends)[0].double().nan_to_num(0, 0, 0)
        direction = functional.normalize(
            functional.normalize(ahead - behind, eps=1e-300).to(like) + 1e-3 * direction
        )
        centre = centre + step * functional.normalize(ahead + behind, eps=1e-300).to(like)
    return best.reshape(2, *entry.shape)


_FLOAT32_EPSILON = 2.0**-23
_SATURATED = 8.0
"""Beyond this logit, sigmoids are so flat that rounding could make two outputs tie."""

_ROUNDING = Note(
    "rounding-allowance",
    "Under attack, the model's rounding errors stay below 64 times those seen on the data.",
)


@dataclass(frozen=True, eq=False)
class Radii:
    """For each row, an ℓ₂ distance within which the model gives the row's label to every input.

    Distances are between inputs as they are stored. A row that the model gets wrong has radius 0,
    and a row is certified at radius r if its value is above r.
    """

    values: NDArray[np.float64]
    assumptions: tuple[Note, ...] = (_ROUNDING,)


def certified_radii(
    predictor: Predictor, sample: Sample, answers: Answers, *, device: str | torch.device = "cpu"
) -> Radii:
    """The radii of a labelled sample, on which the model gave these `answers`.

    Raises:
        InputError: The model, with its preprocessing, has no known Lipschitz constant.
    """
    try:
        if answers.one_at_a_time:
            raise NoRuleError("its answers depend on chance or on the rest of the batch")
        if predictor.model.backbone is not None:
            raise NoRuleError("its input passes through a backbone first")
        network = _from_stored_input(read_network(predictor, [sample]))
        with evaluating():
            values = _radii(network, predictor, sample, answers, open_device(device))
    except NoRuleError as error:
        raise InputError(
            f"The robust error needs a Lipschitz bound, and {predictor.name} has none: {error}."
        ) from error
    return Radii(np.where(answers.wrong, 0.0, values))


def _from_stored_input(network: Network) -> Network:
    """The network with the preprocessing in its own file as a part of the graph."""
    for stage in reversed(network.stages):
        if (scaling := stage.scaling) is None:
            raise NoRuleError(
                "it begins with fixed features or by normalising each example, and that step has "
                "no known constant"
            )
        network = network.after(scaling)
    return network


def _radii(
    network: Network, predictor: Predictor, sample: Sample, answers: Answers, device: torch.device
) -> NDArray[np.float64]:
    examples, epsilon = predictor.examples(sample), predictor.model.epsilon(sample.first)
    gains = _declared_gains(examples, network)
    constants = pair_constants(network.after(gains).to(device)).to(device)
    if network.nodes[-1].size == 1:  # One output f stands for the logits (0, f).
        constants = constants[[1, 0, 1]][:, [1, 0, 1]]
    pairs, singles = constants[:-1, :-1], constants[-1, :-1]

    graph = GraphPass(network, examples, epsilon, device, precise=True)
    share = graph.share * epsilon / _FLOAT32_EPSILON
    # The model's rounding errors grow with its input and logits, which an attack can enlarge.
    growth = singles.max() + gains.weight.abs().max() * graph.usual_size / graph.usual_norm
    slope, saturates = _flattest_slope(network, predictor.threshold)

    radii = np.empty(examples.n)
    for rows, found in graph.checked(answers):
        logits, label = class_logits(found.logits), found.y[:, None]
        own = logits.gather(1, label)
        allowance = (found.allowance + share * found.sizes + 16 * epsilon / slope)[:, None]
        distances = (own - logits - allowance) / (pairs[found.y] + share * growth)
        distances.scatter_(1, label, math.inf)
        if saturates:
            room = (_SATURATED - logits).scatter(1, label, _SATURATED + own)
            distances = distances.minimum((room - allowance) / (singles + share * growth))
        radii[rows] = (distances.amin(1) / SLACK).nan_to_num(0).clamp_min(0).cpu()
    return radii


def _declared_gains(examples: Examples, network: Network) -> Diagonal:
    """What the user's scale and std multiply each input by. The mean changes no distance."""
    shape = network.nodes[0].shape
    gains = torch.as_tensor(examples.preprocessing.scale / examples.std, dtype=torch.float64)
    gains = gains.expand(math.prod(shape)).reshape(shape)
    return Diagonal(name="scale", weight=_without_repeats(gains), bias=None, input_shape=shape)


def _without_repeats(values: Tensor) -> Tensor:
    """Shrink each axis along which nothing changes to length 1, so that the scale can be folded."""
    for axis in range(values.ndim):
        if (values == (first := values.narrow(axis, 0, 1))).all():
            values = first
    return values


def _flattest_slope(network: Network, threshold: float | None) -> tuple[float, bool]:
    """How little the model's last squashing may magnify a margin, and whether it can saturate.

    The model decides on its rounded outputs, so a margin must still show after that step.
    """
    if network.ending is None:
        return math.inf, False
    if network.nodes[-1].size == 1:
        probability = 0.5 if threshold is None else threshold
        return probability * (1 - probability), False
    first = next(x.op for x in network.ending.nodes[1:] if not isinstance(x.op, Reshape))
    if first is SIGMOID:
        return math.exp(-_SATURATED) / 2, True
    if isinstance(first, Opaque) and first.what == SOFTMAX:
        return 0.25, False
    raise NoRuleError("its last step is neither a softmax nor a sigmoid. Return the logits")
