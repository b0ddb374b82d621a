"""The settings of each release, and which rows learn and which certify.

Proof: docs/theory/certificates/split.md.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError
from genbound._certify import names
from genbound._certify.names import ForgedError
from genbound._certify.recipe import Part, Rules, Setting
from genbound._data.groups import split

if TYPE_CHECKING:
    from genbound._certify.certificate import Certificate


def stream(seed: int, purpose: str, after: bytes = b"") -> np.random.Generator:
    """A generator that nothing else uses. It cannot be known until the bytes `after` are fixed."""
    digest = hashlib.sha256(after).digest() if after else b""
    return np.random.default_rng([seed, *purpose.encode(), *digest])


# The settings that genbound resolves for itself, and the rules of each release.
#
# A certificate stores both, and `verify` reads them there. So a default may change freely. A rule
# may not: add the new rules to `RELEASED`, and keep the old.


T = TypeVar("T", bool, int, float, tuple[int, ...])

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


def released(rules: Rules) -> Rules:
    """`rules`, if a release had them."""
    if rules not in RELEASED:
        own = asdict(RULES)
        odd = ", ".join(f"{key} = {x!r}" for key, x in asdict(rules).items() if x != own[key])
        raise ForgedError(f"No release of genbound up to this one has the rules {odd}.")
    return rules


def _positive(value: Any) -> bool:
    return bool(0 < value < math.inf)


class ResolvedSettings:
    """Records each default that `certify` takes, or gives `verify` the `stored` one instead."""

    def __init__(self, stored: Mapping[str, Setting] | None = None) -> None:
        self._stored = stored
        self.values: dict[str, Setting] = {}
        self.unusual: dict[str, Setting] = {}
        """The stored settings that were read, and are not today's defaults."""

    def resolve(
        self, name: str, default: T, valid: Callable[[T], bool] = _positive, before: T | None = None
    ) -> T:
        """The setting `name`. Every value that `valid` passes must give a true bound.

        `before` is its value in certificates from before the setting existed.
        """
        if self._stored is None:
            return cast(T, self.values.setdefault(name, default))
        if name not in self._stored:
            if before is not None:
                return before
            raise ForgedError(f"The certificate lacks the setting {name}.")
        value = cast(T, self._stored[name])
        if type(value) is not type(default) or not valid(value):
            raise ForgedError(f"The certificate's setting {name} cannot be {value!r}.")
        if value != default:
            self.unusual[name] = value
        self.values[name] = value
        return value


# The settings of a certificate in format 1, which did not store them.
#
# The constants here are those of the release that wrote that format. They never change.


_WIDTHS = {"mlp": (256, 256), "cnn": (32, 64, 64)}


def format_1_settings(certificate: "Certificate") -> dict[str, Setting]:
    """What that release resolved: read off the certificate's own terms, or fixed."""
    recipe, terms, split = certificate.recipe, certificate.terms, certificate.split
    counted = [part for part in split if part.role.startswith(names.CERTIFY)]
    if not counted or any(part.stop <= part.start for part in counted):
        raise ForgedError("The certificate's split has no rows that certify.")
    aside, total = counted[0].start, counted[-1].stop
    n, kernel = total - aside, recipe.arch == names.KERNEL
    wavelets = recipe.features in ("gabor", "scattering")
    settings: dict[str, Setting] = {
        "rows_set_aside": aside,
        "standardise": not (wavelets or recipe.supplied) and (kernel or not recipe.preprocessing),
        "columns_that_share_a_spread": 64,
        "widths": _WIDTHS.get(recipe.arch, ()),
        "draws": int(terms.get("draws", 0)),
        "passes": int(terms.get("draws", 0)) // n,
        "monte_carlo_batch_rows": 512,
        "monte_carlo_batch_noise": 2**21,
        "stage_starts": tuple(part.start - aside for part in counted),
        "stop_ratio": 1.3,
        "kernel_width": 0.5 if wavelets else 1.0,
        "ridge": 0.3,
        "starting_rows": 0,
        "most_picks": min(n // 2, 6000, max(256, 400_000_000 // n) if kernel else n),
        "least_picks_a_step": 1 if kernel else len(recipe.classes),
        "picks_for_each_new_one": 48 if kernel else 8,
        "learner_batch_size": 64,
        "learner_least_epochs": 4,
        "learner_least_steps": 30,
        "learner_most_rate": 0.03,
        "learner_rate_gain": 0.06,
        "learner_rate_factor": 0.1 if recipe.prior_fraction or recipe.supplied == "prior" else 1.0,
    }
    for number, part in enumerate(counted, 1):
        draws = int(terms.get(f"stage_{number}_draws", 0))
        settings[f"stage_{number}_passes"] = draws // max(1, total - part.start)
    return settings


FEWEST_ROWS = 8  # Maurer's bound needs them.
_ONE_IN = 16


def shuffle(
    hashes: NDArray[np.uint64],
    y: NDArray[np.int64],
    classes: Sequence[str],
    seed: int,
    rules: Rules,
    groups: NDArray[np.int64] | None = None,
) -> NDArray[np.int64]:
    """The row numbers in a random order that does not depend on how the rows are stored.

    A permutation from the seed alone would pick fixed places, which in sorted rows are no random
    sample. So the rows are put in a canonical order, and their digest keys the permutation.
    With `groups`, whole groups are shuffled, and each group's rows stay together.
    """
    if rules.order == "stored" and groups is None:
        return stream(seed, "split").permutation(len(y))
    present, inverse = np.unique(y, return_inverse=True)
    labels, ranks = np.unique(np.array(classes)[present], return_inverse=True)
    canonical = np.lexsort((ranks[inverse], hashes))
    if groups is not None:
        content = np.stack([hashes, ranks[inverse].astype(np.uint64)], axis=1).astype("<u8")
        members = [canonical[rows] for rows in split(groups[canonical])]
        digests = [hashlib.sha256(content[rows].tobytes()).digest() for rows in members]
        ordered = sorted(range(len(members)), key=digests.__getitem__)
        rng = stream(
            seed, "split", json.dumps(labels.tolist()).encode() + b"".join(sorted(digests))
        )
        return np.concatenate([members[at] for at in rng.permutation(ordered)])
    key = b"".join(
        [
            json.dumps(labels.tolist()).encode(),
            hashes[canonical].astype("<u8").tobytes(),
            ranks[inverse][canonical].astype("<i8").tobytes(),
        ]
    )
    return canonical[stream(seed, "split", key).permutation(len(y))]


def roles(
    order: NDArray[np.int64],
    groups: NDArray[np.int64] | None,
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
    role, aside = names.LEARN, max(2, round(n * learning_share))
    if not learning_share:
        role, aside = names.SCALE, min(500, max(6, n // _ONE_IN)) if standardises else 0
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
    return (*([Part(role, 0, first)] if first else []), Part(names.CERTIFY, first, len(order)))
