"""What a held-out result assumes, and what in its data calls that into doubt."""

from collections.abc import Iterator, Sequence

import numpy as np

from genbound._base.errors import argument
from genbound._base.notes import Note
from genbound._base.text import fold, listing
from genbound._data.checks import (
    COPIED_FROM_TRAIN,
    COPIED_ROWS,
    copied_from_train,
    copied_rows,
    repeated_rows,
    shared_rows,
)
from genbound._data.digests import row_hashes
from genbound._data.groups import Membership, distinct
from genbound._data.labels import Array
from genbound._data.readers.base import find_column
from genbound._data.readers.tables import Table
from genbound._holdout.metrics import Metric
from genbound._holdout.outcomes import Outcomes
from genbound._holdout.result import too_small
from genbound.theory._guarantee import Guarantee
from genbound.theory._holdout import IID, UNSEEN

_SHARED_GROUPS, _NOT_COMPARED = "shared-groups", "train-not-compared"
VOIDING = (COPIED_ROWS, COPIED_FROM_TRAIN, _SHARED_GROUPS)
"""The codes of the warnings that void an assumption."""


def sampling(tries: int, groups: Membership | None = None) -> tuple[Note, Note]:
    """The two assumptions of every held-out bound."""
    drawn, unseen = IID, UNSEEN
    if groups:
        drawn = Note(
            "iid-groups",
            f"The groups by {groups.name} are independent draws from those that the model will "
            "meet. Rows within a group may depend on each other in any way.",
        )
    if tries > 1:
        unseen = Note(
            UNSEEN.code,
            f"At most {tries:,} models were tried on the held-out examples, and none was made "
            "after seeing how another did on them.",
        )
    return drawn, unseen


def scope(metrics: Sequence[Metric], outcomes: Outcomes, by: Membership | None) -> Iterator[Note]:
    """What the guarantees range over, where the sample had a say in that."""
    if by:
        yield Note("seen-subgroups", f"Nothing is claimed of a value of {by.name} that no row has.")
    if any(metric.balanced for metric in metrics):
        message = (
            f"balanced-error averages over the classes {listing(outcomes.classes)}, no others."
        )
        yield Note("listed-classes", message)
    if any(metric.reads == "either" for metric in metrics):
        message = "Your loss, and its range, were fixed without the sample, and hold for every row."
        yield Note("own-loss", message)


def thin_evidence(
    metrics: Sequence[Metric],
    outcomes: Outcomes,
    subsets: Sequence[Array],
    guarantees: Sequence[Guarantee],
) -> Iterator[Note]:
    """Warnings on what had too few rows, and on ties."""
    if small := dict.fromkeys(g.subset or "all rows" for g in guarantees if too_small(g)):
        names = dict.fromkeys(g.metric for g in guarantees if too_small(g))
        message = f"Too small to say anything of {', '.join(names)}: {listing(small)}."
        yield Note("small-subgroup", message)
    if any(metric.balanced for metric in metrics):
        absent = np.zeros(len(outcomes.classes), bool)
        for rows in subsets:
            absent |= np.bincount(outcomes.truth[rows], minlength=len(absent)) == 0
        if absent.any():
            where = "Some subgroup has no row" if len(subsets) > 1 else "There is no row"
            labels = listing(np.array(outcomes.classes)[absent].tolist())
            message = (
                f"{where} labelled {labels}. The bound on balanced-error counts a class "
                "with no rows as always wrong. If it is no class, list the real ones with "
                f"{argument('classes')}."
            )
            yield Note("unseen-class", message)
    for one in filter(None, (outcomes, outcomes.rival)):
        if one.ties is not None and (ties := int(one.ties.sum())):
            message = (
                f"{one.name} ties on {ties:,} of the rows. Each tie is settled the way that makes "
                "the bound worse."
            )
            yield Note("ties", message)


def weak_rival(outcomes: Outcomes) -> tuple[Note, ...]:
    """Warn of a second model that guessing would beat, as it would one that is wrongly read."""
    if (rival := outcomes.rival) is None:
        return ()
    sizes = np.bincount(rival.truth)
    errors = np.bincount(rival.truth[rival.wrong], minlength=len(sizes))[sizes > 0]
    balanced, chance = np.mean(errors / sizes[sizes > 0]), 1 - 1 / len(errors)
    if errors.sum() <= sizes.sum() - sizes.max() or balanced < 0.8 * chance:
        return ()
    message = (
        f"The second model, {rival.name}, errs on {rival.wrong.mean():.0%} of the rows, more than "
        "always guessing one class does. Both get the same preprocessing, threshold and order of "
        "classes: if those are wrong for it, error-difference is too good."
    )
    return (Note("weak-rival", message),)


def repeats(hashes: Array, groups: Membership | None, name: str) -> tuple[Note, ...]:
    """Warnings on rows that stand more than once. Within one group they may."""
    if groups:
        order = np.lexsort((hashes, groups.codes))
        hashes, codes = hashes[order], groups.codes[order]
        hashes = hashes[np.append(True, (np.diff(hashes) != 0) | (np.diff(codes) != 0))]
    chance = repeated_rows(hashes, name)
    return chance and _judged(chance[0], copied_rows(hashes, name))


def overlap(train: Array, held_out: Array, name: str) -> tuple[Note, ...]:
    """Warnings on rows that the training data has too."""
    chance = shared_rows(train, held_out, name)
    return chance and _judged(chance[0], copied_from_train(train, held_out, name))


def _judged(found: Note, copies: tuple[Note, ...]) -> tuple[Note, ...]:
    calm = Note(found.code, f"{found.message} Chance can explain this many.")
    return (found, *copies) if copies else (calm,)


def overlap_of_tables(
    train: Table | None, held_out: Table, *choices: Sequence[str]
) -> tuple[Note, ...]:
    """As `overlap`, over the first choice of columns of which the training data has any."""
    common = ([name for name in choice if train and name in train.columns] for choice in choices)
    if train is None or not (names := next(filter(None, common), None)):
        message = (
            f"The training data has none of the features of {held_out.name}, so no rows were "
            "compared. Add the features to both, or an id that is not just the row's number."
        )
        return (Note(_NOT_COMPARED, message),)
    return overlap(_hashes(train, names), _hashes(held_out, names), held_out.name)


def _hashes(table: Table, names: Sequence[str]) -> Array:
    frames = table.frames([table.position(name) for name in names])
    return np.concatenate(list(map(row_hashes, frames)))


def overlap_of_predictions(
    train: Table | None, held_out: Table, label: str | None, answers: Sequence[str]
) -> tuple[Note, ...]:
    """With no model to say which columns are features, any that both tables have will do.

    An id is compared by itself. Failing all else, so is the sequence of labels.
    """
    index = held_out.row_numbers(label)
    apart = {*map(held_out.position, answers), *index}
    features = [x for at, x in enumerate(held_out.columns) if at not in apart and x != label]
    notes = overlap_of_tables(
        train, held_out, features, [held_out.columns[held_out.position(x)] for x in answers]
    )
    if train is None or any(note.code == COPIED_FROM_TRAIN for note in notes):
        return notes
    compared = tuple(note for note in notes if note.code != _NOT_COMPARED)
    names = [held_out.columns[at] for at in index]
    if ids := [name for name in names if name in train.columns and _identifies(held_out, name)]:
        return overlap_of_tables(train, held_out, ids) or compared
    if notes != compared and label in train.columns and train.n == held_out.n:
        theirs, ours = (_hashes(table, [label]) for table in (train, held_out))
        if np.array_equal(theirs, ours):
            return copied_from_train(theirs, ours, held_out.name) or notes
    return notes


def _identifies(table: Table, index: str) -> bool:
    """Whether an index is an id, and not a count that each file starts anew, perhaps with gaps."""
    cells = table.column(index)
    counts = cells.dtype.kind in "iuf" and cells.min() in (0, 1) and cells.max() <= 2 * table.n
    return fold(index) == "id" and not counts


def shared_groups(train: Table | None, groups: Membership | None) -> tuple[Note, ...]:
    """Warn of held-out groups, such as patients, that have other rows in the training data."""
    if groups is None:
        return ()
    if train is None or find_column(train.columns, groups.name) is None:
        message = (
            f"The training data has no column {groups.name}, so nothing shows that it holds no "
            "other rows of the held-out groups."
        )
        return (Note("groups-not-compared", message),)
    trained_on, _ = distinct(train.labels(groups.name), train.n) or ((), None)
    if not (both := set(trained_on) & set(groups.values)):
        return ()
    message = (
        f"{len(both):,} of the {len(groups.values):,} held-out values of {groups.name} also stand "
        "in the training data. A group that the model was trained on is not held out."
    )
    return (Note(_SHARED_GROUPS, message),)
