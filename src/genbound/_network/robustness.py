"""How far each row is from any input that the model gets wrong. See docs/theory/robustness.md."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._data.examples import Examples
from genbound._data.rows import Sample
from genbound._models.answers import Answers
from genbound._models.predictor import Predictor
from genbound._models.torch.module import evaluating, open_device
from genbound._network.affine import Diagonal
from genbound._network.lipschitz import pair_constants
from genbound._network.margins import GraphPass, class_logits
from genbound._network.network import Network
from genbound._network.ops import SIGMOID, SLACK, SOFTMAX, NoRuleError, Opaque, Reshape
from genbound._network.readers.read import read_network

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
    constants = pair_constants(network.after(gains).to(device))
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
