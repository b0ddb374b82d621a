"""The samples of an analysis: opened, checked, and reduced to independent rows if in groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note
from genbound._base.options import Options
from genbound._certify.split import stream
from genbound._data.checks import check_rows, check_unlabelled
from genbound._data.groups import Membership, check_order, open_groups
from genbound._data.rows import count, join, take
from genbound._data.sample import Sample, open_sample, table_of
from genbound._models.model import UserModel
from genbound._models.opening import open_model
from genbound._models.predictor import sample_for

_NAMES = {
    "train": "the training data",
    "holdout": "the held-out data",
    "unlabelled": "the unlabelled data",
}


@dataclass(frozen=True, eq=False)
class Data:
    """The samples that the bounds count.

    The theorems need independent rows. One random row from each group is such a sample, and a
    model's error on it is the average over groups. So with groups, `train` and `unlabelled` hold
    only those rows. The held-out bound and the surrogate can use every row of a group.
    """

    train: Sample | None
    holdout: Sample | None = None
    unlabelled: Sample | None = None
    group: str | None = None
    holdout_groups: Membership | None = None
    independent_holdout: Sample | None = None
    all_train: Sample | None = None
    train_groups: Membership | None = None
    given_train: Any = None
    """As the user passed it. A training function of theirs gets its rows in that form."""
    notes: tuple[Note, ...] = ()


def open_before_data(model: Any, options: Options) -> Any:
    """The opened model. Bare weights wait, since their layers depend on the data's shape."""
    return model if options.get("arch") else open_model(model, options, [])


def open_data(
    options: Options,
    train: Any,
    holdout: Any = None,
    unlabelled: Any = None,
    *,
    model: Any = None,
    group: Any = None,
    seed: int = 0,
    checked: bool = True,
) -> Data:
    """Open the samples and, if `checked`, look for evidence that their rows are dependent.

    An opened `model` helps to read them: a column that it names is no label.
    """
    if train is None and holdout is None:
        raise InputError(
            f"Give the model's data: {argument('train')}, {argument('holdout')} or both."
        )
    if unlabelled is not None and train is None:
        raise InputError(
            f"{argument('unlabelled')} needs the labelled training data as well, to certify a "
            f"surrogate on: {argument('train')}."
        )
    given = dict(zip(_NAMES, (train, holdout, unlabelled), strict=True))
    given = {role: data for role, data in given.items() if data is not None}
    grouping = _grouping(group, list(given))
    samples: dict[str, Sample] = {}
    groups: dict[str, Membership] = {}
    for role, data in given.items():
        by, own = grouping.get(role), options
        # A `drop` or a `sheet` has to apply to the first sample only.
        reading: dict[str, Any] = {"name": _NAMES[role], "main": not samples}
        table = table_of(data, options, **reading) if isinstance(by, str) else None
        reading["aside"] = [by] if isinstance(by, str) else []
        read = partial(sample_for, model) if isinstance(model, UserModel) else open_sample
        if role == "unlabelled":
            own, reading["labelled"] = options | {"label": samples["train"].label}, False
            if features := samples["train"].columns:  # None of these is a label, whatever its name.
                read = partial(open_sample, inputs=features)
        samples[role] = read(data if table is None else table, own, **reading)
        if by is not None:
            check_order("group", by, data)
            groups[role] = open_groups(by, table, samples[role].n)
    independent = samples | {x: _one_of_each(samples[x], groups[x], seed) for x in groups}
    inputs = model.columns if isinstance(model, UserModel) else None
    return Data(
        train=independent.get("train"),
        holdout=samples.get("holdout"),
        unlabelled=independent.get("unlabelled"),
        group=next((found.name for found in groups.values()), None),
        holdout_groups=groups.get("holdout"),
        independent_holdout=independent.get("holdout"),
        all_train=samples.get("train"),
        train_groups=groups.get("train"),
        given_train=train,
        notes=_check(samples, groups, inputs) if checked else (),
    )


def _grouping(group: Any, roles: list[str]) -> Mapping[str, Any]:
    """For each sample, the column or the values that give its groups."""
    if group is None:
        return {}
    if not isinstance(group, Mapping) and (isinstance(group, str) or len(roles) == 1):
        return dict.fromkeys(roles, group)
    if isinstance(group, Mapping) and {x for x in group if group[x] is not None} == set(roles):
        return group
    wanted = ", ".join(f"{role!r}: …" for role in roles)
    raise InputError(f"{argument('group')} needs the groups of every sample, as in {{{wanted}}}.")


def _check(
    samples: dict[str, Sample], groups: dict[str, Membership], inputs: Sequence[str] | None
) -> tuple[Note, ...]:
    train = samples.get("train")
    notes: list[Note] = []
    if train is not None:
        notes += check_rows(train, groups=groups.get("train"), inputs=inputs)
    for role, sample in samples.items():
        own: dict[str, Any] = {"groups": groups.get(role), "train_groups": groups.get("train")}
        if role == "holdout":
            notes += check_rows(sample, train=train, held_out=True, inputs=inputs, **own)
        elif role == "unlabelled" and train is not None:
            notes += check_unlabelled(sample, train, **own)
    return tuple(notes)


def _one_of_each(sample: Sample, groups: Membership, seed: int) -> Sample:
    order = stream(seed, "groups").permutation(sample.n)
    chosen = np.zeros(sample.n, bool)
    chosen[order[np.unique(groups.codes[order], return_index=True)[1]]] = True
    return some_rows(sample, chosen)


def some_rows(sample: Sample, chosen: NDArray[np.bool_]) -> Sample:
    """The chosen rows of a sample, in memory. Messages still give their places in the whole."""
    inputs, labels, places = [], [], np.flatnonzero(chosen)
    for start, x, y in sample.chunks():
        keep = np.flatnonzero(chosen[start : start + count(x)])
        inputs.append(take(x, keep))
        labels += [] if y is None else [y[keep]]
    chunk = join(inputs), np.concatenate(labels) if labels else None
    return replace(
        sample,
        n=len(places),
        read=lambda: iter([chunk]),
        place=lambda row: sample.place(int(places[row])),
    )
