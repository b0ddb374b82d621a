"""What a certificate fixes in advance: its recipe, its rules, its settings and its split.

Proof for the split: docs/theory/certificates/split.md.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from genbound._base.errors import InputError
from genbound._base.notes import Note
from genbound._base.options import Options
from genbound._data.sample import split
from genbound._models.model import BackboneRecord

Indices = NDArray[np.int64]
Setting = bool | int | float | tuple[int, ...]
T = TypeVar("T", bool, int, float, tuple[int, ...])

DATA_OPTIONS = ("drop", "sheet", "rotate")
ANSWER_OPTIONS = ("input_shape", "output", "threshold", "positive")
CHOICES = ("prior_fraction", "radius", "passes", "epochs", "tries", "seed", "keep_rows")
"""The arguments of `certify` that a recipe records under their own names."""
IGNORED_ARGUMENTS = "fit-ignores-arguments"
"""The code that, if it is assumed, skips the trial of a training function."""
ASSUMES = "It assumes the following."
"""In a certificate's statement, what stands between the claim and the assumptions."""


class IncompleteError(InputError):
    """The certificate may be true, but this run cannot show it. Any other refusal fails it."""


class File:
    """The names of the files in a certificate's folder."""

    CERTIFICATE = "certificate.json"
    MODEL = "model.onnx"
    SAMPLER = "sampler.onnx"
    GRAPH = "graph.onnx"
    START = "start.safetensors"
    POSTERIOR = "posterior.safetensors"
    DRAW = "draw.json"
    CODE = "model.code"
    PICKS = "picks.json"
    ENCODING = "encoding.json"
    PICKLE = "model.pkl"
    UNFITTED = "estimator.pkl"
    WEIGHTS = "weights.safetensors"
    RESUME = ".resume"  # A folder, where a long run keeps its progress.
    PREDICTORS = (MODEL, SAMPLER, PICKLE)
    LEARNED = (POSTERIOR, DRAW, CODE, PICKS, WEIGHTS)
    ARTEFACTS = (*PREDICTORS, *LEARNED, GRAPH, START, ENCODING, UNFITTED)


class Arch:
    """What a recipe records as its `arch`, other than a network of the zoo."""

    KERNEL = "kernel"  # The kernel machine of pick-to-learn.
    TREES = "trees"  # The boosted trees of holdout.
    MODULE = "module"  # The user's own nn.Module.
    GRAPH = File.GRAPH  # A network that was read from a file.
    ESTIMATOR = "estimator"  # The user's scikit-learn estimator, fitted as it is.
    FIT = "fit"  # Whatever the user's training function returns.
    GAUSSIAN = "gaussian"  # The user's module, with weights drawn from the user's posterior.
    USERS_MODELS = (ESTIMATOR, FIT, GAUSSIAN)
    """These get the rows as they are, and are called as `holdout` would call them."""
    NO_NETWORKS = (KERNEL, TREES, *USERS_MODELS)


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

    @property
    def unit(self) -> str:
        """What the independent draws are."""
        return "rows" if self.group is None else "groups"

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


# A certificate stores its rules and its settings, and `verify` reads both there. So a default
# setting may change freely. A rule may not: add the new rules to `RELEASED`, and keep the old.
FORMAT_1_RULES = Rules(
    order="stored",
    allowance=3e-5,
    least_logit=0.1,
    near_tie=1e-4,
    untrained_spread=0.5,
    trained_spread=0.02,
    lattice=4.0,
    monte_carlo_share=0.125,
    earlier_stages_share=0.25,
)
RULES = replace(FORMAT_1_RULES, order="canonical")
RELEASED = (FORMAT_1_RULES, RULES)


class ResolvedSettings:
    """Records each default that `certify` takes, or gives `verify` the `stored` one instead."""

    def __init__(self, stored: Mapping[str, Setting] | None = None) -> None:
        self._stored = stored
        self.values: dict[str, Setting] = {}
        self.unusual: dict[str, Setting] = {}
        """The stored settings that were read, and are not today's defaults."""

    def resolve(self, name: str, default: T, valid: Callable[[Any], bool] = lambda x: x > 0) -> T:
        """The setting `name`. Every value that `valid` passes must give a true bound."""
        if self._stored is None:
            return cast(T, self.values.setdefault(name, default))
        if name not in self._stored:
            raise InputError(f"The certificate lacks the setting {name}.")
        value = cast(T, self._stored[name])
        if type(value) is not type(default) or not valid(value):
            raise InputError(f"The certificate's setting {name} cannot be {value!r}.")
        if value != default:
            self.unusual[name] = value
        self.values[name] = value
        return value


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


SCALE, LEARN, CERTIFY = "standardise", "learn", "certify"
FEWEST_ROWS = 8  # Maurer's bound needs them.
_ONE_IN = 16
RANDOM_SPLIT = Note(
    "random-split",
    "Nobody could have guessed the exact rows in advance, and nobody tried other seeds to get a "
    "favourable split.",
)


def stream(seed: int, purpose: str, after: bytes = b"") -> np.random.Generator:
    """A generator that nothing else uses. It cannot be known until the bytes `after` are fixed."""
    digest = hashlib.sha256(after).digest() if after else b""
    return np.random.default_rng([seed, *purpose.encode(), *digest])


def shuffle(
    hashes: NDArray[np.uint64],
    y: Indices,
    classes: Sequence[str],
    seed: int,
    rules: Rules,
    groups: Indices | None = None,
) -> Indices:
    """The row numbers in a random order that does not depend on how the rows are stored.

    A permutation from the seed alone would pick fixed places, which in sorted rows are no random
    sample. So the rows are put in a canonical order, and their digest keys the permutation.
    With `groups`, whole groups are shuffled, and each group's rows stay together.
    """
    if rules.order == "stored" and groups is None:
        return stream(seed, "split").permutation(len(y))
    present, inverse = np.unique(y, return_inverse=True)
    labels, places = np.unique(np.array(classes)[present], return_inverse=True)
    ranks, names = places[inverse].astype("<u8"), json.dumps(labels.tolist()).encode()
    canonical = np.lexsort((ranks, hashes))
    if groups is None:
        key = names + hashes[canonical].astype("<u8").tobytes() + ranks[canonical].tobytes()
        return canonical[stream(seed, "split", key).permutation(len(y))]
    content = np.stack([hashes, ranks], axis=1).astype("<u8")
    members = [canonical[rows] for rows in split(groups[canonical])]
    digests = [hashlib.sha256(content[rows].tobytes()).digest() for rows in members]
    ordered = sorted(range(len(members)), key=digests.__getitem__)
    rng = stream(seed, "split", names + b"".join(sorted(digests)))
    return np.concatenate([members[at] for at in rng.permutation(ordered)])


def roles(
    order: Indices,
    groups: Indices | None,
    learning_share: float,
    standardises: bool,
    encodes: bool,
    settings: ResolvedSettings,
) -> tuple[Part, ...]:
    """The parts of the shuffle. The last certifies, and one before it learns or standardises.

    With `groups`, the shares are of the groups, and no group has rows in two parts.
    """
    starts = np.flatnonzero(np.diff(order if groups is None else groups[order], prepend=-1))
    n, unit = len(starts), "rows" if groups is None else "groups"
    role, aside = LEARN, max(2, round(n * learning_share))
    if not learning_share:
        role, aside = SCALE, min(500, max(6, n // _ONE_IN)) if standardises else 0
        if encodes:  # A few rows would miss most categories.
            aside = max(aside, min(50, n // 4), 2)
    needed = bool(aside)
    aside = settings.resolve(f"{unit}_set_aside", aside, lambda x: x >= 2 if needed else x == 0)
    if n - aside < FEWEST_ROWS:
        raise InputError(
            f"Too few {unit}: of {n:,}, {aside:,} are needed to {role}, and a certificate needs "
            f"at least {FEWEST_ROWS} more."
        )
    first = int(starts[aside])
    return (*([Part(role, 0, first)] if first else []), Part(CERTIFY, first, len(order)))
