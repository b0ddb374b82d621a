"""The complexity terms of the norm bounds, computed by one recursion over a network's graph.

They work in logarithms, and over an array namespace `xp`, so that training can differentiate them
with torch. Arguments named in the plural are 1-D arrays of natural logarithms, with an entry for
each of `graph.layers`. To differentiate, keep them finite by clamping a zero norm. Nothing here is
rounded or priced: the theorems do that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import dropwhile, pairwise
from typing import Any

import numpy as np

from genbound._base.errors import InputError, check_count
from genbound.theory._profile import Graph, LayerShape, NotApplicable, Step

_ABSENT = -1e30  # This stands for ln 0. It is finite, so that no gradient becomes NaN.


def dense_graph(widths: Sequence[int], *, bias: bool = True) -> Graph:
    """The graph of a dense ReLU network, from its widths: the input first, the logits last.

    Examples:
        >>> sum(layer.parameters for layer in dense_graph([784, 256, 10]).layers)
        203530
    """
    if len(widths) < 2:
        raise InputError(
            "Give at least two widths, the input's and the output's, as in 784 256 10."
        )
    sizes = [check_count("A width", width, 1, 10**12) for width in widths]
    steps = [Step("input", "input", (), sizes[0])]
    for i, (d, m) in enumerate(pairwise(sizes), start=1):
        shape = LayerShape(d, m, m, 1, 1, 1, bias, m * (d + bias))
        steps.append(Step(f"layer{i}", "affine", (len(steps) - 1,), m, shape))
        last = (len(steps) - 1,)
        steps.append(Step(f"relu{i}", "fixed", last, m, sign_tests=m, elementwise=True, slope=0.0))
    return Graph(tuple(steps[:-1]))


def margin_lipschitz(graph: Graph) -> float:
    """λ: how far the margin can move when the logits move by 1."""
    return 1.0 if graph.outputs == 1 else math.sqrt(2)


def has_bias(graph: Graph) -> bool:
    """Whether the chain theorems need a constant coordinate."""
    return any(layer.has_bias for layer in graph.layers)


def log_chain_gain(graph: Graph) -> float:
    """ln of the product of a homogeneous chain's fixed Lipschitz constants.

    Before the last layer of a chain with biases, a step also passes the constant coordinate on, so
    it counts for at least 1.
    """
    for i, step in enumerate(graph.steps[1:]):
        if step.kind not in ("affine", "fixed"):
            raise NotApplicable(f"it needs a chain of layers; step {step.name} joins branches")
        if step.inputs != (i,):
            raise NotApplicable(f"it needs a chain of layers; step {step.name} starts a branch")
        if step.kind == "fixed" and (step.offset or not step.homogeneous):
            raise NotApplicable(
                f"it needs steps that scale with their input, like ReLU; step {step.name} does not"
            )
    log_gain, to_come = 0.0, len(graph.layers) if has_bias(graph) else 0
    for step in graph.steps:
        if step.kind == "affine":
            to_come -= 1
        elif step.kind == "fixed":
            log_gain += math.log(max(step.lipschitz, 1.0 if to_come > 0 else 2.0**-64))
    return log_gain


def walk(
    graph: Graph, start: Any, affine: Callable[[int, Any], Any], xp: Any, *, offsets: bool = False
) -> tuple[list[Any], Any]:
    """Carry the logarithm of a norm from the input to the logits.

    `affine(i, value)` is the rule for layer i. With `offsets` the norm is an activation's, to which
    a fixed step adds ‖φ(0)‖; without, it is the distance between two activations. Returns the
    values at the layers' inputs, and the value at the logits.
    """
    values: list[Any] = []
    seen: list[Any] = []
    for step in graph.steps:
        incoming = [values[i] for i in step.inputs]
        if step.kind == "input":
            value = start
        elif step.kind == "affine":
            value = affine(len(seen), incoming[0])
            seen.append(incoming[0])
        elif step.kind == "fixed":
            value = incoming[0] + (math.log(step.lipschitz) if step.lipschitz else -math.inf)
            value = plus(value, step.offset if offsets else 0, xp)
        elif step.kind == "sum":
            value = reduce(xp.logaddexp, incoming)
        elif step.kind == "concat":
            value = reduce(xp.logaddexp, [2 * part for part in incoming]) / 2
        else:
            raise NotApplicable(f"step {step.name} is of the unknown kind {step.kind!r}")
        values.append(value)
    return seen, values[-1]


def log_lipschitz(graph: Graph, log_norms: Any, xp: Any = np) -> Any:
    """ln of the Lipschitz bound from the input to the logits; −∞ if that bound is 0."""
    return _stretches(graph, log_norms, xp)[1]


def log_activations(graph: Graph, log_norms: Any, log_biases: Any, log_input: Any, xp: Any) -> Any:
    """Bounds on the norm of each layer's input, along a new last axis of `log_input`.

    The entry of `log_biases` for a layer without a bias is not read.
    """
    layers = graph.layers

    def affine(i: int, value: Any) -> Any:
        value = value + log_norms[i]
        return xp.logaddexp(value, log_biases[i]) if layers[i].has_bias else value

    start = log_input + xp.zeros_like(log_norms[0])
    return xp.stack(walk(graph, start, affine, xp, offsets=True)[0], -1)


def log_sensitivities(graph: Graph, log_norms: Any, xp: Any) -> Any:
    """The Lipschitz bound from each layer's output to the logits."""
    is_layer = xp.diag(xp.ones_like(log_norms)) > 0

    def affine(i: int, value: Any) -> Any:
        return xp.where(is_layer[i], 0.0, value + log_norms[i])

    return walk(graph, xp.full_like(log_norms, _ABSENT), affine, xp)[1]


def log_spectral_complexity(
    graph: Graph, log_norms: Any, log_row_distances: Any, xp: Any = np
) -> Any:
    """ln of Πsᵢ (Σ (aᵢ/sᵢ)^(2/3))^(3/2). On a graph, layer i's term takes the paths through it."""
    before = xp.stack(_stretches(graph, log_norms, xp)[0])
    return log_combined(before + log_row_distances + log_sensitivities(graph, log_norms, xp), xp)


def log_combined(log_terms: Any, xp: Any) -> Any:
    """ln (Σ xᵢ^(2/3))^(3/2) along the last axis: what it costs when layers share one allowance."""
    top = xp.clip(xp.amax(log_terms, -1), _ABSENT, None)
    with np.errstate(divide="ignore"):
        return top + 1.5 * xp.log(xp.exp((log_terms - top[..., None]) / 1.5).sum(-1))


def plus(log_x: Any, constant: float, xp: Any) -> Any:
    """ln(x + constant), for a constant that is at least 0."""
    return xp.logaddexp(log_x, xp.full_like(log_x, math.log(constant))) if constant else log_x


def _stretches(graph: Graph, log_norms: Any, xp: Any) -> tuple[list[Any], Any]:
    start = xp.zeros_like(log_norms[0]) if len(log_norms) else 0.0
    return walk(graph, start, lambda i, value: value + log_norms[i], xp)


def log_covering_terms(
    graph: Graph, log_norms: Any, log_biases: Any, log_row_distances: Any, log_input: Any, xp: Any
) -> Any:
    """Each layer's λ √(2 ln(2dm)) a c ρ / √n in `covering`. `log_input` is of ‖X‖_F / √n."""
    inputs = log_activations(graph, log_norms, log_biases, log_input, xp)
    sized = [
        plus(2 * inputs[i], layer.has_bias, xp) / 2
        + math.log(2 * math.log(2 * (layer.inputs + layer.has_bias) * layer.outputs)) / 2
        for i, layer in enumerate(graph.layers)
    ]
    reach = log_sensitivities(graph, log_norms, xp) + math.log(margin_lipschitz(graph))
    return xp.stack(sized) + log_row_distances + reach


@dataclass(frozen=True)
class Noise:
    """How far Gaussian noise on the weights of a network's first layers can move a margin.

    Each of those layers has an entry in `log_ts`: its output may move by the mean norm of the move
    plus t of its deviations. With `dense_head`, the last layer may move by t deviations alone.
    """

    graph: Graph
    log_norms: Any
    log_biases: Any
    log_ts: Sequence[Any]
    xp: Any
    dense_head: bool = False

    def log_gain(self, i: int, log_input: Any) -> Any:
        """The move of layer i's output under noise of σ = 1, given a bound on its input's norm."""
        layers, xp = self.graph.layers, self.xp
        layer, ones = layers[i], layers[i].positions * layers[i].has_bias
        patches = 2 * log_input + math.log(max(1, layer.overlap))
        deviations = plus(patches, ones, xp) / 2 + self.log_ts[i]
        if self.dense_head and i == len(layers) - 1:
            return deviations
        mean = (plus(patches - math.log(layer.groups), ones, xp) + math.log(layer.channels)) / 2
        return xp.logaddexp(mean, deviations)

    def log_weights(self, log_radius: Any) -> list[Any]:
        """The wᵢ for which small noise moves the margin of an input in the ball by Σ wᵢσᵢ."""
        graph, xp = self.graph, self.xp
        inputs = log_activations(graph, self.log_norms, self.log_biases, log_radius, xp)
        reach = log_sensitivities(graph, self.log_norms, xp) + math.log(margin_lipschitz(graph))
        return [self.log_gain(i, inputs[..., i]) + reach[i] for i in range(len(self.log_ts))]

    def log_shift(self, log_sigmas: Any, log_radius: Any) -> Any:
        """ln λΔ: that move for noise of any size. The layers lie along the last axis."""
        clean = log_activations(self.graph, self.log_norms, self.log_biases, log_radius, np)

        def affine(i: int, moved: Any) -> Any:
            if i >= len(self.log_ts):
                return moved + self.log_norms[i]
            gain = self.log_gain(i, np.logaddexp(clean[..., i], moved))
            return np.logaddexp(moved + self.log_norms[i], log_sigmas[..., i] + gain)

        moved = walk(self.graph, np.full_like(log_radius, -np.inf), affine, np)[1]
        return moved + math.log(margin_lipschitz(self.graph))


def even_noise(graph: Graph, log_norms: Any, log_biases: Any, epsilon: Any, xp: Any) -> Noise:
    """The noise of `pac-bayes-margin`, where all layers share a chance ε < ½ of failure equally."""
    share, head = np.asarray(epsilon, dtype=np.float64) / len(log_norms), graph.steps[-1].layer
    log_ts = [np.log(-2 * np.log(share)) / 2] * len(log_norms)
    # Where a dense layer gives the logits, only k − 1 differences of them matter, on one side.
    if dense := head is not None and head.positions == head.groups == 1:
        from scipy.special import ndtri  # Slow to import.

        log_ts[-1] = np.log(-ndtri(share / (graph.classes - 1)))
    return Noise(graph, log_norms, log_biases, log_ts, xp, dense)


def log_augmented_frobenius(graph: Graph, log_frobenius: Any, log_biases: Any, xp: Any) -> Any:
    """Each layer's Frobenius norm in homogeneous coordinates: [[W, b], [0, 1]], and last [W, b]."""
    layers, biased, squares = graph.layers, has_bias(graph), []
    for i, layer in enumerate(layers):
        square = 2 * log_frobenius[i]
        if layer.has_bias:
            square = xp.logaddexp(square, 2 * log_biases[i])
        squares.append(plus(square, biased and i < len(layers) - 1, xp))
    return xp.stack(squares) / 2


def log_frobenius_product(
    graph: Graph, log_frobenius: Any, log_biases: Any, log_head: Any | None, xp: Any
) -> Any:
    """ln of the product of the augmented Frobenius norms and the fixed steps' constants.

    `log_head` is of `Profile.head_difference`, or `None`.
    """
    norms = log_augmented_frobenius(graph, log_frobenius, log_biases, xp)
    if log_head is None or graph.outputs != 2 or graph.steps[-1].layer is None:
        log_head = norms[-1] + math.log(margin_lipschitz(graph))
    return norms[:-1].sum() + log_head + log_chain_gain(graph)


def frobenius_constant(graph: Graph) -> float:
    """C, where `frobenius` is the ramp loss of m/‖x‖ + C Π‖Wᵢ‖_F / (γ√n) + confidence."""
    if graph.classes != 2:
        raise NotApplicable(f"it needs two classes; this model has {graph.classes}")
    a = np.array(_linear_shares(graph))
    p = np.arange(1, len(a) + 2)
    log_moment = np.cumsum(np.log(2 * p - 1)) / (2 * p)  # A normal's moment 2p is (2p − 1)!!.
    log_peeling = np.log(a + (1 - a) * 2 ** (0.5 / p[:, None])).sum(-1)
    best = np.argmin(log_moment + log_peeling)
    rademacher = math.exp(log_moment[best] + log_peeling[best])
    pools = 2.0 ** sum(_halvings(step) for step in _after_first_layer(graph))
    return pools * (2 * rademacher - (math.exp(log_moment[best]) - 0.5) * float(a.prod()))


def _linear_shares(graph: Graph) -> list[float]:
    """The |a| of each kink in a chain, when it is written a·z + b·|z| with |a| + |b| = 1."""
    log_chain_gain(graph)  # It refuses all but homogeneous chains.
    shares: list[float] = []
    bent = mixed = False  # Since the last layer: a kink, and then a step that mixes its outputs.
    for step in _after_first_layer(graph):
        if step.kind == "affine":
            bent = mixed = False
        elif step.sign_tests == 0:
            mixed = mixed or (bent and not step.elementwise)
        elif mixed:
            raise NotApplicable(
                f"it needs a layer between step {step.name} and the linear step before"
            )
        elif step.slope is not None:
            shares.append(abs(1 + step.slope) / (2 * max(1, abs(step.slope))))
            bent = True
        elif step.window is not None:
            shares += [0.5] * _halvings(step)
            bent = True
        else:
            raise NotApplicable(
                f"it needs ReLU, leaky ReLU or max-pooling; step {step.name} is none of these"
            )
    return shares


def _halvings(step: Step) -> int:
    """The rounds of pairwise maxima that make up a max-pool."""
    return ((step.window or 1) - 1).bit_length()


def _after_first_layer(graph: Graph) -> list[Step]:
    return list(dropwhile(lambda step: step.layer is None, graph.steps))
