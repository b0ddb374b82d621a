"""How the rows were sampled and labelled: their groups, subgroups, class shares and blank labels.

A combination that has no proof is refused here, with the reason.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from genbound._base.errors import InputError, argument
from genbound._base.notes import Note, ask, doubt, recomputing, vouched
from genbound._base.options import listed
from genbound._base.text import fold, listing, quote
from genbound._data.checks import check_ids
from genbound._data.evidence import Columns
from genbound._data.labels import Array, check_spellings, label_text
from genbound._data.rows import numbered_row
from genbound._data.sample import Membership, open_groups
from genbound._data.tables import Table, find_column
from genbound._holdout.bounds import Design
from genbound._holdout.draw import recognise_draw
from genbound._holdout.gate import CHOOSE, Gate, second_look
from genbound._holdout.metrics import AVERAGED, Metric, Outcomes
from genbound._holdout.record import MOST_COLUMNS
from genbound._holdout.sources import HeldOut, blank_cells

_MOST_SUBGROUPS = 10_000
_TRIES = ("epoch", "trial", "attempt", "repeat", "try", "rollout", "run", "seed")
_RUNS = {"doc_id": "filter", "testIdx": "promptIdx"}
"""In the logs of lm-evaluation-harness and promptfoo, the columns of the question and the run."""
_NOT_PROVED = {
    ("sequential", "judge"): "the bound with a judge is proved only for a single look",
    ("sequential", "choose"): "each look would choose another threshold",
    ("sequential", "auc"): "the bound on AUC is proved only for a single look",
    ("group", "judge"): "its proof needs independent rows. Keep one row of each group",
    ("group", "auc"): "its proof needs independent rows. Keep one row of each group",
    ("group", "f1"): "F1 is no average over groups. Bound the precision and the recall",
    ("group", "shares"): "a group may hold rows of several classes",
    ("shares", "by"): "each subgroup has other class shares. Pick one subgroup with where",
    ("shares", "judge"): "a sample that was drawn by class has all its labels",
    ("shares", "value"): "values have no classes",
    ("shares", "by-answer"): "which rows that metric counts depends on the answers",
    ("choose", "judge"): "the threshold would need labels of its own",
    ("choose", "robust-error"): "the distance to a wrong answer depends on the threshold",
    ("judge", "robust-error"): "the distance to a wrong answer needs the true label",
    ("judge", "auc"): "a judge only helps with an average over rows",
    ("judge", "f1"): "a judge only helps with an average over rows",
    ("judge", "by-class"): "which rows that metric counts depends on labels that are missing",
}


def check_combination(gate: Gate) -> None:
    """Refuse options and metrics that no proof covers together."""
    names = {name: argument(name) for name in gate.call.given}
    if gate.call.threshold == CHOOSE:
        names["choose"] = argument("threshold", CHOOSE)
    for metric in gate.metrics:
        if metric.kind in ("auc", "f1", "macro-f1", "robust-error"):
            names[metric.kind.removeprefix("macro-")] = metric.name
        by_label = metric.condition is not None and metric.condition_reads != "answer"
        if by_label or metric.kind == "balanced-error":
            names["by-class"] = metric.name
        if metric.condition and metric.condition_reads != "label" and metric.kind != "precision":
            names["by-answer"] = metric.name
        if metric.form == "gap":
            names["gap"] = metric.name
    for (one, other), reason in _NOT_PROVED.items():
        if one in names and other in names:
            ask(f"{names[one]} cannot be combined with {names[other]}, because {reason}.")
    if "by" not in names and (name := names.get("gap") or names.get("subgroups")):
        ask(f"{name} is about the subgroups of a column. Name that column with {argument('by')}.")
    if {"sequential", "by"} <= set(names) and "subgroups" not in names:
        ask(
            f"With {argument('sequential', True)}, the subgroups must be the same at every look. "
            f"List them, as in {argument('subgroups', 'A,B')}."
        )
    if "choose" in names and not any(rule.claim.metric.needs == "answers" for rule in gate.rules):
        ask(
            f"{names['choose']} needs a rule that the threshold must meet, as in "
            f"{argument('require', 'recall[bad]>=0.9')}."
        )
    if {"sequential", "group"} <= set(names):
        doubt(
            "complete-groups",
            "Repeated looks are only proved for groups that never gain a row between looks.",
            "Add only whole new groups.",
        )
        if any(metric.kind == "balanced-error" for metric in gate.metrics):
            ask("balanced-error over groups cannot be sequential. Bound each class's recall.")


def _membership(held: HeldOut, keyword: str, given: Any) -> Membership:
    if isinstance(given, str):
        found = open_groups(held.named(keyword, given).name, held.table, held.n, keyword)
    else:
        found = open_groups(held.aligned(keyword, given), held.table, held.n, keyword)
        if isinstance(name := getattr(given, "name", None), str):
            found = replace(found, name=name)
    if keyword == "by" and len(found.values) > _MOST_SUBGROUPS:
        raise InputError(
            f"{found.name} has over {_MOST_SUBGROUPS:,} different values, too many for subgroups. "
            f"Put them in bands or, if they identify people, use {argument('group')}."
        )
    check_spellings(found.values, f"the column {found.name}")
    return found


def groups_of(held: HeldOut) -> Membership | None:
    """The groups, if any. Refuses a log that holds repeated tries or several runs side by side."""
    groups = None if held.call.group is None else _membership(held, "group", held.call.group)
    if (table := held.table) is None:
        return groups
    remedy = f"Name the column that identifies the question with {argument('group')}."
    for evidence in _signs_of_tries(table, held.ids, groups):
        doubt("repeated-ids", evidence, remedy)
    for mark, name in _RUNS.items():
        unpicked = {mark, name} <= set(table.columns) and name not in held.aside
        if unpicked and len(values := Membership.of(name, table.labels(name)).values) > 1:
            doubt(
                "several-runs",
                f"The log has {len(values):,} values of {quote(name)}, and they are averaged.",
                f"Pick one of {listing(values)}, as in {argument('where', f'{name}={values[0]}')}.",
            )
    return groups


def _signs_of_tries(table: Table, ids: Sequence[str], groups: Membership | None) -> Iterator[str]:
    units = np.arange(table.n) if groups is None else groups.codes
    # promptfoo gives each repeat of a test a number of its own, so only the prompt tells.
    is_promptfoo = table.find("testIdx") is not None and table.find("prompt.raw") is not None
    names = [*ids, "prompt.raw"] if is_promptfoo else ids
    codes = {name: pd.factorize(table.labels(name), use_na_sentinel=False)[0] for name in names}
    for name, own in codes.items():
        alone = name not in ids or len(ids) == 1
        if alone and len(pd.unique(own * table.n + units)) > own.max() + 1:
            yield f"Rows that count as independent have the same {quote(name)}."
    if groups is not None:
        return
    sizes = [int(codes[name].max()) + 1 for name in ids]
    if sum(size > 1 for size in sizes) > 1 and math.prod(sizes) == table.n:
        yield f"The rows are every combination of {listing(ids)}, as repeated tries are."
    for name in table.columns:
        if fold(name) in _TRIES and not table.holds_lists(name):
            counts = table.column(name).value_counts()
            if len(counts) > 1 and counts.min() == counts.max() > 1:
                yield f"The column {quote(name)} shows {len(counts):,} tries of the same rows."


def tied_rows(table: Table, label: str, answers: Sequence[str]) -> tuple[Note, ...]:
    """For `plan`: what `holdout` would refuse once the labels are in. `where` may yet mend that."""
    with suppress(InputError), recomputing() as seen:
        check_ids(Columns(table, label, answers))
    signs = [*(note.message for note in seen), *_signs_of_tries(table, (), None)]
    remedy = (
        "holdout cannot use a draw from such rows. Before you label any, keep one row of each "
        "question or person, and draw again."
    )
    return tuple(Note("repeated-ids", f"{sign} {remedy}") for sign in signs[:1])


def subgroups_of(held: HeldOut, gate: Gate) -> list[Membership]:
    """The subgroups of each column. A row outside those that are listed has the code −1."""
    by, subgroups, items = held.call.by, held.call.subgroups, listed(held.call.by)
    several = len(items) <= MOST_COLUMNS and all(isinstance(x, str) or np.ndim(x) for x in items)
    columns: list[Membership] = []
    for given in items if several else [by]:
        found = _membership(held, "by", given)
        if found.name not in [column.name for column in columns]:
            columns.append(found)
        elif not isinstance(given, str):
            columns.append(replace(found, name=f"{found.name} {len(columns) + 1}"))
    if subgroups is not None:
        items = subgroups.split(",") if isinstance(subgroups, str) else listed(subgroups)
        columns = _listed_subgroups(columns, items, held.call.sequential)
    for column in columns:
        if len(column.values) < 2 and any(metric.form == "gap" for metric in gate.metrics):
            ask(f"A gap needs two subgroups, and {column.name} has only one value.")
        many = subgroups is None and len(column.values) > 50
        if many and np.median(np.bincount(column.codes)) <= 2:
            doubt(
                "rare-subgroups",
                f"Most values of {column.name} have one or two rows, and the result would list "
                "them all.",
                f"Put them in bands or, if they identify people, use {argument('group')}.",
            )
    return columns


def _listed_subgroups(
    columns: list[Membership], items: list[Any], sequential: bool
) -> list[Membership]:
    wanted: dict[str, list[str]] = {column.name: [] for column in columns}
    for item in map(str, items):
        name, sign, value = item.strip().partition("=")
        if not sign or name not in wanted:
            name, value = columns[0].name if len(columns) == 1 else "", item
        wanted.setdefault(name, []).append(label_text(value))
    if len(wanted) > len(columns) or not all(wanted.values()):
        raise InputError(
            "With several columns, list subgroups of each, and write each with its column, as in "
            f"{argument('subgroups', f'{columns[0].name}=A')}."
        )
    found = []
    for column in columns:
        places = {value: at for at, value in enumerate(dict.fromkeys(wanted[column.name]))}
        check_spellings((*column.values, *places), f"the column {column.name} and its subgroups")
        absent = [value for value in places if value not in column.values]
        if absent and (not sequential or len(absent) == len(places)):
            raise InputError(
                f"No row has {listing(absent)} in {quote(column.name)}. Its values are "
                f"{listing(column.values)}."
            )
        found.append(Membership(column.name, tuple(places), column.mapped(places, -1)))
    return found


def open_shares(shares: Any) -> dict[str, float] | None:
    """Each class's share of all cases, from a dictionary or from text such as a=0.1,b=0.9."""
    if shares is None:
        return None
    try:
        texts = str(shares).split(",")
        pairs = shares.items() if hasattr(shares, "items") else [x.rsplit("=", 1) for x in texts]
        found = [(label_text(label), float(share)) for label, share in pairs]
    except (TypeError, ValueError):
        found = []
    whole = math.fsum(share for _, share in found)
    if len(dict(found)) < len(found) or not abs(whole - 1) < 1e-6 or min(dict(found).values()) <= 0:
        raise InputError(
            f"{argument('shares')} gives each class once, with a share above 0, and the shares add "
            f"up to 1, as in {argument('shares', 'bad=0.03,good=0.97')}."
        )
    return dict(found)


def _check_label_free(held: HeldOut, rows: Outcomes, by: Sequence[Membership]) -> None:
    """Refuse to pick rows by something that only the labelled ones have, such as the label."""
    names, table = (*held.where, *(column.name for column in by)), held.whole
    tied = [name for name in names if find_column(held.draw_columns, name) is not None]
    if rows.labelled is not None:
        for column in by:
            missing = column.has("") | (column.codes < 0)
            tied += [column.name] if missing[~rows.labelled].all() else []
    if held.where and table and held.label:
        blank = blank_cells(table.labels(held.label))
        tied += [x for x in held.where if blank.any() and blank_cells(table.labels(x))[blank].all()]
    if tied:
        raise InputError(
            f"The column {quote(tied[0])} depends on which rows were labelled, so the rows that it "
            f"picks are no fair sample. Leave it out of {argument('where')} and {argument('by')}."
        )


def settle_labels(
    held: HeldOut, rows: Outcomes, gate: Gate, design: Design
) -> tuple[Design, Array | None]:
    """What blank labels allow: the design, and the rows to count unless all do."""
    _check_label_free(held, rows, design.by)
    labelled, table, draw, judged = rows.has_label, held.whole, None, rows.verdicts is not None
    if rows.labelled is None and not held.draw_columns:
        return replace(design, labels="judged" if judged else "all"), None
    blank = (held.table.place if held.table else numbered_row)(int(labelled.argmin()))
    differ = rows.differ() if rows.rival is not None and rows.classes else None
    if held.draw_columns:
        assert table is not None and held.label is not None
        differing = differ  # The draw is recognised in the whole table, whichever rows are picked.
        if differ is not None and held.kept is not None:
            differing = np.isin(np.arange(table.n), held.kept[differ])
        draw = recognise_draw(table, ~blank_cells(table.labels(held.label)), differing)
        if draw and not draw.fixed_size and not design.sequential:
            second_look("The number of labels was not fixed before the first of them came in.")
    of_errors = all(x.paired and x.kind in ("error", "accuracy") for x in gate.metrics)
    comparable = of_errors and differ is not None and not judged
    if comparable and design.shares is None:
        complete = labelled[differ].all()
        # Whether a budget covers all the differing rows depends on the data, and so does the look
        # at which they are complete. Neither may choose the inequality. Groups have only this one.
        growing = design.sequential and (draw is not None or vouched("random-labels"))
        budgeted = draw is not None and not (design.groups and draw.among_differing)
        if complete and not growing and not budgeted:
            return replace(design, labels="differing"), None
    only_differing = differ is not None and differ[labelled].all() and differ.mean() < 0.9
    if (draw.pool < draw.rows if draw else only_differing) and not comparable:
        raise InputError(
            "Only rows on which two models differ have labels, so they can only compare those two, "
            f"with the second given as {argument('against')}. They serve error-difference and "
            "accuracy-difference, and no other metric, and take no judge."
        )
    if rows.labelled is not None and (design.groups or design.shares):
        keyword = argument("group" if design.groups else "shares")
        raise InputError(f"With {keyword}, every row needs its label, but {blank} has none.")
    if draw is None:
        doubt(
            "random-labels",
            f"{np.count_nonzero(~labelled):,} of the {rows.n:,} rows have no "
            f"{'value' if gate.reads == 'values' else 'label'}, and nothing shows that the others "
            "were picked at random.",
            f"The first is {blank}. Fill the blanks in, and count a failed run as the worst "
            "outcome. To label only some rows, let genbound plan draw them.",
        )
    if judged:
        return replace(design, labels="judged"), None
    if comparable and (draw is None or draw.among_differing):
        return replace(design, labels="sampled"), None
    return design, np.flatnonzero(labelled)


def check_classes(rows: Outcomes, gate: Gate, design: Design) -> None:
    """Refuse metrics that the classes or the scores do not allow."""
    sizes = rows.take(rows.labelled).sizes if rows.classes else np.zeros(0)
    tied = any(own.ties.any() for own in rows.models)
    if design.shares is not None:
        named = np.isin(np.arange(len(sizes)), [rows.index(label) for label in design.shares])
        if (named != (sizes > 0)).any() or len(design.shares) != named.sum():
            raise InputError(
                f"{argument('shares')} must give the classes that have rows, and no others: "
                f"{listing(np.array(rows.classes)[sizes > 0].tolist())}."
            )
    for metric in gate.metrics:
        for own in rows.models if metric.paired else [rows]:
            _check_scores(metric, own)
        needed = list(range(len(sizes))) if metric.kind in ("macro-f1", "auc") else []
        if metric.label is not None and metric.kind in ("recall", "f1"):
            needed = [rows.index(metric.label)]
        absent = [rows.classes[at] for at in needed if not sizes[at]]
        if absent and not design.sequential and gate.stored is None:
            raise InputError(
                f"{metric.name} needs rows of the class {quote(absent[0])}, and no row has "
                "that label."
            )
        unsure = design.sequential or (rows.unknown_answers is not None and gate.stored is None)
        known = gate.call.classes is not None or rows.fixed_classes
        if metric.kind in AVERAGED and unsure and not known:
            why = "may include answers that no row has as its label"
            why = "must be the same at each look" if design.sequential else why
            ask(
                f"{metric.name} averages over the classes, which {why}. List them with "
                f"{argument('classes')}."
            )
        if metric.condition is not None and rows.verdicts is not None and tied:
            ask(f"A judge cannot help with {metric.name} where a model's scores tie.")


def _check_scores(metric: Metric, rows: Outcomes) -> None:
    if metric.needs == "radii" and rows.radii is None:
        raise InputError(f"{metric.name} needs the network itself: give {argument('model')}.")
    if metric.needs != "scores":
        return
    if rows.scores is None:
        raise InputError(
            f"{metric.name} needs scores, and {rows.name} gives only answers. Use "
            f"{argument('score')}, or a model that has scores."
        )
    if metric.kind == "auc" and rows.scores.ndim > 1:
        raise InputError(f"auc is for two classes, and there are {len(rows.classes):,}.")
    if metric.kind == "top-error" and rows.scores.ndim == 1:
        raise InputError(f"{metric.name} needs a score for each of three or more classes.")
