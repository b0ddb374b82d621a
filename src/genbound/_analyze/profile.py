"""`profile`, which a theorem reads, and the theorems that users bring.

Users' theorems are shown beside the others, and never reach the verdict.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from genbound._analyze.data import open_before_data, open_data
from genbound._analyze.subject import Subject, open_subject
from genbound._analyze.theorems import HOLDOUT, Theorems, built_in_names
from genbound._base.errors import InputError, argument, summary
from genbound._base.notes import Note
from genbound._base.options import Options, entry_point
from genbound._models.torch.devices import seeded
from genbound._network.affine import Affine
from genbound._results.result import faults
from genbound.theory._profile import Bound, LayerWeights, NotApplicable, Profile
from genbound.theory._summary import guessing


@entry_point()
def profile(
    model: Any,
    train: Any,
    *,
    init: Any = None,
    group: Any = None,
    tight: bool = False,
    device: str | torch.device = "cpu",
    **options: Unpack[Options],
) -> Profile:
    """A network's graph, proven norms, weights and training margins, as `analyze` reads them.

    The functions of `genbound.theory` take it, and so do your own `theorems=`. The arguments are
    those of `analyze`.

    Examples:
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> model.weight.data = torch.tensor([[3.0, 4.0]])
        >>> found = profile(model, train=([[1.0, 0.0], [0.0, -1.0]], [1, 0]))
        >>> round(found.norms[0].spectral, 3), found.margins.round(3).tolist()
        (5.0, [3.0, 4.0])

    Raises:
        NotApplicable: The model cannot be read as a graph. The message says why.
        InputError: The model, the data or an argument is at fault.
    """
    if train is None:
        raise InputError(f"A profile needs the training data: {argument('train')}.")
    with seeded(0):
        model = open_before_data(model, options)
        data = open_data(options, train, model=model, group=group)
        subject = open_subject(model, data, options, init=init, device=device, tight=tight)
    subject.start.check()
    if subject.rows is None:
        raise NotApplicable(f"{subject.predictor.name} has no profile: {subject.obstacle}.")
    return users_profile(subject)


def users_profile(subject: Subject) -> Profile:
    """The subject's profile with the weights, in arrays of its own that refuse to be written to."""
    found = subject.profile
    assert subject.network is not None
    return replace(
        found,
        margins=_frozen(found.margins),
        input_norms=_frozen(found.input_norms),
        weights=tuple(map(_weights, subject.network.layers, subject.reference)),
    )


def _weights(layer: Affine, reference: Affine | None) -> LayerWeights:
    def pair(name: str) -> tuple[Any, Any]:
        own, start = getattr(layer, name), getattr(reference, name, None)
        if own is None:
            return None, None
        if start is None:
            return _frozen(own.detach().numpy()), np.broadcast_to(0.0, own.shape)
        return _frozen(own.detach().numpy()), _frozen(start.detach().numpy())

    (weight, reference_weight), (bias, reference_bias) = pair("weight"), pair("bias")
    return LayerWeights(layer.kind, weight, bias, reference_weight, reference_bias)


def _frozen(values: NDArray[np.float64]) -> NDArray[np.float64]:
    copy = values.astype(np.float64)
    copy.flags.writeable = False
    return copy


_UNCHECKED = Note("unchecked-theorem", "Your own theorem is true. genbound has not checked it.")


class OwnBounds(NamedTuple):
    """What the user's theorems gave, why each of the others gave nothing, and which failed."""

    bounds: dict[str, Bound]
    reasons: dict[str, str]
    warnings: tuple[Note, ...]


def check_theorems(theorems: Theorems | None) -> Theorems:
    """Refuse, before the long work, what is not a mapping from new names to functions."""
    if theorems is None:
        return {}
    if not isinstance(theorems, Mapping):
        raise InputError(
            f"{argument('theorems')} takes a dict from names to functions of (profile, delta), "
            f"not a {type(theorems).__name__}."
        )
    for name, theorem in theorems.items():
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InputError(f"A theorem's name must be a line of text, not {name!r}.")
        if name.strip().casefold() in (*built_in_names(), HOLDOUT):
            raise InputError(f"{name!r} is a bound of genbound's. Give your theorem another name.")
        if not callable(theorem):
            raise InputError(
                f"The theorem {name!r} must be a function of (profile, delta), not a "
                f"{type(theorem).__name__}."
            )
    return theorems


def own_bounds(theorems: Theorems, subject: Subject, delta: float) -> OwnBounds:
    """Apply each theorem. One that fails is named, and does not stop the others."""
    profile = cache(lambda: users_profile(subject))
    bounds, reasons, warnings = {}, {}, []
    for name, theorem in theorems.items():
        try:
            result = theorem(profile(), delta)
        except NotApplicable as error:
            reasons[name] = summary(error)
            continue
        except Exception as error:
            outcome: Bound | str = f"it raised {type(error).__name__}: {summary(error)}"
        else:
            outcome = _marked(result, profile().graph.classes)
        if isinstance(outcome, Bound):
            bounds[name] = outcome
        else:
            reasons[name] = outcome
            warnings.append(Note("theorem-failed", f"Your theorem {name!r} failed: {outcome}."))
    return OwnBounds(bounds, reasons, tuple(warnings))


def _marked(result: object, classes: int) -> Bound | str:
    """The result as it would be read back from a file, marked as unchecked; or its fault."""
    if not isinstance(result, Bound):
        return f"it returned a {type(result).__name__}, not a genbound.theory.Bound"
    stored = TypeAdapter(Bound)
    try:
        bound = stored.validate_json(stored.dump_json(stored.validate_python(vars(result))))
    except ValidationError as error:
        first = error.errors()[0]
        return f"its Bound cannot be stored, at {'.'.join(map(str, first['loc']))}: {first['msg']}"
    bound = replace(
        bound,
        value=min(bound.value, 1.0),
        vacuous=bound.value >= guessing(classes),
        assumptions=(_UNCHECKED, *bound.assumptions),
        checked=False,
    )
    return next((f"its Bound cannot be stored, at {fault}" for fault in faults(bound)), bound)
