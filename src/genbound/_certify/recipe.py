"""What a certificate fixes in advance: its recipe, the roles of its rows, and the rules."""

from dataclasses import dataclass, field
from typing import Literal, cast

from pydantic import JsonValue

from genbound._base.options import Options
from genbound._models.model import BackboneRecord

DATA_OPTIONS = ("drop", "sheet", "rotate")
ANSWER_OPTIONS = ("input_shape", "output", "threshold", "positive")
Setting = bool | int | float | tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """The rows that played one role: positions `start` to `stop` of the seeded shuffle."""

    role: str
    start: int
    stop: int


@dataclass(frozen=True)
class Neighbour:
    """Euclidean distances between weights, under `near`. They play no part in the certificate."""

    from_trained: float
    """Of the certified weights, or of their mean if they are drawn anew for each answer."""
    from_init: float
    trained_from_init: float


@dataclass(frozen=True, kw_only=True)
class CertificateRecipe:
    """All that was fixed before the certifying rows were looked at."""

    arch: str
    features: str | None
    bias: bool
    seed: int
    tries: int
    prior_fraction: float
    epochs: int | None
    passes: int | None
    supplied: Literal["prior", "init"] | None
    """Whether the starting weights came from the user, and as what."""
    buffers: tuple[str, ...]
    """Those of the user's module that a fresh initialisation leaves as they were."""
    input_shape: tuple[int, ...]
    classes: tuple[str, ...]
    columns: tuple[str, ...] | None
    label: str | None
    layout: str | None
    preprocessing: dict[str, float | tuple[float, ...]] | None
    """The `scale`, `mean` and `std` that the user declared, if any."""
    backbone: BackboneRecord | None = None
    """The frozen backbone in front of all else. `input_shape` is then that of its features."""
    group: str | None = None
    """What the rows are grouped by. The groups are then the independent draws."""
    radius: float | None = None
    """A row counts as an error unless no change of at most this ℓ₂ size can make it one."""
    keep_rows: bool = False
    """Whether the user allows the files to hold rows and rare values."""
    options: dict[str, JsonValue] = field(default_factory=dict)
    """Other arguments that say how the data is read, or what the model's answers mean."""

    @property
    def metric(self) -> str:
        """What the certificate bounds."""
        return "error" if self.radius is None else f"robust-error[{self.radius:.15g}]"

    def stored_options(self, *keys: str) -> Options:
        """Those of `keys` that were given. A forged file can slip in no others, such as `trust`."""
        return cast(Options, {key: self.options[key] for key in keys if key in self.options})


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The settings that bear on soundness. `verify` accepts only those of a release."""

    order: Literal["stored", "canonical"]
    """Whether the seed shuffles the rows as they are stored, or rows and seed key the shuffle."""
    allowance: float
    """A margin below this share of the row's largest logit counts as an error."""
    least_logit: float
    """The least size that is taken for that logit: with few outputs, all vanish with the margin."""
    near_tie: float
    """How close two margins must be, in the same measure, for rounding to reorder two picks."""
    untrained_spread: float
    """A prior's standard deviation at the scale that is cheapest, times √(the layer's inputs)."""
    trained_spread: float
    """The same, around a start that has learned something."""
    lattice: float
    """The step of `compression`'s lattice, in those standard deviations."""
    monte_carlo_share: float
    """Of δ."""
    earlier_stages_share: float
    """Of δ, for all of `recursive`'s bounds but the last stage's direct one."""
