"""All that the theorems know of a network and a sample, and the result of one theorem."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError, check_nonnegative
from genbound._base.notes import Note


@dataclass(frozen=True)
class LayerShape:
    """The counts of one use of an affine layer. A shared layer has one for each use."""

    inputs: int
    """Columns of the unrolled matrix, the bias not counted."""
    outputs: int
    """Rows of the unrolled matrix: `channels * positions`."""
    channels: int
    groups: int
    positions: int
    """Places at which the layer is applied to one example, with or without a bias."""
    overlap: int
    """The most times that one input value appears in all patches together."""
    has_bias: bool
    parameters: int


@dataclass(frozen=True)
class Step:
    """One node of the graph. The fields after `layer` describe `fixed` steps."""

    name: str
    kind: Literal["input", "affine", "fixed", "sum", "concat"]
    inputs: tuple[int, ...]
    """Indices of earlier steps. One may stand twice, as in `x + x`."""
    size: int
    """Scalars in its output, for one example."""
    layer: LayerShape | None = None
    lipschitz: float = 1.0
    offset: float = 0.0
    """An upper bound on ‖φ(0)‖."""
    sign_tests: int | None = 0
    """Sign tests per example: 0 if the step is linear, `None` if not piecewise linear."""
    homogeneous: bool = True
    """Whether φ(cx) = cφ(x) for every c > 0."""
    elementwise: bool = False
    slope: float | None = None
    """α, if each output is z where its input z is positive and αz elsewhere: 0 for a ReLU."""
    window: int | None = None
    """For max-pooling, the most inputs in one window. `lipschitz` is then at least the square root
    of the most windows that hold one input."""


@dataclass(frozen=True)
class Graph:
    """A network without its weights, in topological order: the input first, the logits last."""

    steps: tuple[Step, ...]

    @property
    def layers(self) -> tuple[LayerShape, ...]:
        """The affine layers, in order."""
        return tuple(step.layer for step in self.steps if step.layer is not None)

    @property
    def outputs(self) -> int:
        """The number of logits. One output f stands for the logits (0, f)."""
        return self.steps[-1].size

    @property
    def classes(self) -> int:
        """The number of classes."""
        return max(2, self.outputs)


@dataclass(frozen=True)
class LayerNorms:
    """Upper bounds on the norms of one affine layer. W and b are unrolled, W⁰ is the reference."""

    spectral: float
    """‖W‖₂."""
    bias: float
    """‖b‖."""
    frobenius: float
    """‖W‖_F."""
    augmented: float
    """‖[[W, b], [0, 1]]‖₂, or ‖[W, b]‖₂ for the last layer. `spectral` if no layer has a bias."""
    distance: float
    """The Euclidean distance of the parameters (kernel and bias, not unrolled) from W⁰'s."""
    row_distance: float
    """The sum over rows of the Euclidean norm of that row of [W − W⁰, b − b⁰]."""

    def __post_init__(self) -> None:
        # A norm may come as a scalar tensor, whose arithmetic would be in single precision.
        for name, norm in vars(self).items():
            object.__setattr__(self, name, float(norm.item() if hasattr(norm, "item") else norm))


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """The parameters of an affine layer, after folding, as read-only arrays in PyTorch's layout."""

    kind: str
    """As in a report's table of layers, such as `dense` or `conv`."""
    weight: NDArray[np.float64]
    bias: NDArray[np.float64] | None
    reference_weight: NDArray[np.float64]
    """W⁰: the initialisation's weight, or zeros."""
    reference_bias: NDArray[np.float64] | None


@dataclass(frozen=True, eq=False)
class Profile:
    """A trained network and its training sample, as the theorems see them."""

    graph: Graph
    norms: tuple[LayerNorms, ...]
    """One for each of `graph.layers`."""
    margins: NDArray[np.float64]
    """A lower bound on each example's margin."""
    input_norms: NDArray[np.float64]
    """An upper bound on each example's Euclidean norm, at the graph's input."""
    head_difference: float | None = None
    """If two logits come straight from a dense layer: the norm of the difference of its two
    rows, the bias included."""
    weights: tuple[LayerWeights, ...] = ()
    """One for each of `graph.layers`, from `genbound.profile`, for a theorem that needs more."""


class NotApplicable(InputError):
    """A theorem does not cover this network or sample. The message says why."""


@dataclass(frozen=True)
class Curve:
    """Points of a curve, both coordinates as base-10 logarithms."""

    log10_x: tuple[float, ...]
    log10_y: tuple[float, ...]


@dataclass(frozen=True)
class Bound:
    """With probability 1 − `delta` over the sample, the true error is at most `value`."""

    value: float
    """Optimised over the theorem's free numbers, and capped at 1."""
    delta: float
    vacuous: bool
    """Whether `value` is no better than guessing, 1 − 1/k."""
    log10_uncapped: float | None
    """The bound at the median margin and the largest input norm, which compares networks."""
    log10_samples_needed: float | None
    """The least n at which the bound would beat guessing; `None` if no n does."""
    terms: dict[str, float | None] = field(default_factory=dict)
    assumptions: tuple[Note, ...] = ()
    log10_factors: dict[str, float] = field(default_factory=dict)
    """Named factors whose product is the complexity term of the uncapped bound."""
    layer_shares: tuple[float, ...] = ()
    """Each affine layer's share of that term. They sum to one."""
    by_gamma: Curve | None = None
    """The uncapped bound against γ."""
    by_samples: Curve | None = None
    """The uncapped bound against n, with the network and its margins held fixed."""
    checked: bool = True
    """`analyze` sets it to `False` for a theorem of the user's, which stays out of the verdict."""

    @classmethod
    def of(cls, value: float, delta: float, profile: Profile, **terms: float) -> "Bound":
        """A bound from its formula's value, which may exceed 1, and any numbers to show with it."""
        value = check_nonnegative("A bound's value", value)
        vacuous = value >= 1 - 1 / profile.graph.classes
        uncapped = math.log10(value) if 0 < value < math.inf else None
        shown: dict[str, float | None] = {name: float(term) for name, term in terms.items()}
        return cls(min(value, 1.0), float(delta), vacuous, uncapped, None, shown)
