"""What an analysis says when a bound is of no use: why not, and what could help."""

import math
import shlex
from typing import TYPE_CHECKING

from genbound._analyze.figures import factors
from genbound._base.errors import argument, on_command_line
from genbound._results import numbers
from genbound._results.page import Section, Table
from genbound.theory._profile import Bound

if TYPE_CHECKING:
    from genbound._analyze.result import Report

COUNTED = ("holdout", "disagreement")
"""These bounds count errors on new rows. The others use the training rows alone."""

_REMEDIES = {
    "unlabelled": (
        "If you have new rows without labels",
        "genbound analyze {model} --train DATA --unlabelled NEW_ROWS",
        "genbound.analyze(model, train=data, unlabelled=new_rows)",
    ),
    "holdout": (
        "If you have labelled rows that were not used to train, tune or select the model",
        "genbound analyze {model} --holdout NEW_DATA",
        "genbound.analyze(model, holdout=new_data)",
    ),
    "init": (
        "If you kept the weights from before training, above all if some layers were frozen",
        "genbound analyze {model} --train DATA --init START",
        "genbound.analyze(model, train=data, init=start)",
    ),
    "train": (
        "Or train a small network to make its own bound small, and analyse that one",
        "genbound train --train DATA --arch mlp:20 --regularize bound --out small.onnx",
        "genbound.train(data, arch='mlp:20', regularize='bound', out='small.onnx')",
    ),
    "certify": (
        "Or let genbound train a model that comes with a bound",
        "genbound certify --train DATA --out certificate",
        "genbound.certify(train=data)",
    ),
}


def next_steps(record: "Report") -> Section:
    """The commands, or the calls, that could give this user a useful bound."""
    commands = [
        (purpose, command.format(model=shlex.quote(record.model)) if on_command_line() else call)
        for name, (purpose, command, call) in _REMEDIES.items()
        if name in record.remedies
    ]
    keep = f"Repeat any options that your model needs, such as {argument('scale')}."
    return Section(
        title="How to get a useful bound",
        commands=commands,
        remarks=[keep] if commands else [],
        shown="everywhere",
    )


def diagnosis(record: "Report") -> Section:
    """Why no bound from the training rows beats guessing, if none does."""
    bounds = {n: bound for n, bound in record.bounds.items() if bound.checked and n not in COUNTED}
    if not record.train or not bounds:
        return Section()
    if min(bound.value for bound in bounds.values()) < record.baseline_error:
        return Section()
    n, errors = record.train.n, record.train.errors
    if errors >= _NEAR_GUESSING * record.baseline_error * n:
        lines = [
            f"The model errs on {numbers.rate(errors, n)} of its own training rows, and no bound "
            "can be lower than that. Check the preprocessing, or train the model further."
        ]
    else:
        # The rows that a skipped count would need are a best case, so the other bounds go first.
        measured = [name for name in bounds if bounds[name].terms.get("passes") != 0]
        name = min(measured or bounds, key=lambda name: _needed(bounds[name]))
        lines = [_shortfall(name, bounds[name], n), *_cause(record, name, bounds)]
    title = "Why the training data alone proves nothing here"
    return Section(title=title, remarks=[" ".join(lines)], shown="everywhere")


_NEAR_GUESSING = 0.8
_WITHIN_REACH = 0.5
"""Regularising can shrink a complexity term by about this many powers of ten."""


def _needed(bound: Bound) -> float:
    return math.inf if bound.log10_samples_needed is None else bound.log10_samples_needed


def _shortfall(name: str, bound: Bound, n: int) -> str:
    if bound.log10_samples_needed is None:
        return "At these margins, no number of training rows would be enough."
    if not bound.vacuous:
        return f"The best bound, {name}, beats a random guess but not the commonest class."
    needed = numbers.count_power(max(bound.log10_samples_needed, math.log10(n)))
    return (
        f"The nearest bound, {name}, would need about {needed} training rows, and there are {n:,}."
    )


def _cause(record: "Report", name: str, bounds: dict[str, Bound]) -> list[str]:
    """The quantity and the layer that weigh most, and whether shrinking them is within reach."""
    assert record.train is not None
    nearest = bounds[name]
    if name == "head":
        kl, rows = nearest.terms.get("kl") or 0.0, nearest.terms.get("n") or 0.0
        return [
            f"The last layer's distance from its prior (a KL divergence of {kl:,.0f}) is large for "
            f"the {rows:,.0f} rows that test it. A stronger L2 penalty, or fewer features or "
            "classes, would lower it."
        ]
    if not record.layers:
        return []
    lines = []
    if name == "vc":
        layer = max(record.layers, key=lambda layer: layer.parameters)
        total = sum(layer.parameters for layer in record.layers)
        lines.append(
            f"It counts the {total:,} parameters, of which layer {layer.name} has "
            f"{layer.parameters:,}, so only a smaller network would lower it."
        )
        others = [other for other in bounds if other != "vc" and bounds[other].log10_factors]
        if not others:
            return lines
        name = min(others, key=lambda other: _needed(bounds[other]))
        nearest = bounds[name]
    # A complexity term falls as 1/√n, so it is too large by the root of the shortfall in rows.
    excess = (_needed(nearest) - math.log10(record.train.n)) / 2
    # The count of noisy errors has no factors, but it prices the same noise as this bound does.
    explained = nearest if nearest.log10_factors else bounds.get("pac-bayes-margin", nearest)
    if found := factors(explained):
        factor = max(found, key=found.__getitem__)
        steepest = max(record.layers, key=lambda layer: layer.norm_upper)
        lines.append(
            f"In {name}, the largest factor is “{factor}” "
            f"({numbers.nearest_power(found[factor])}). Layer {steepest.name} has the largest norm "
            f"({numbers.upper(steepest.norm_upper, 3)})."
        )
    if len(explained.layer_shares) == len(record.layers) > 1:
        share, heaviest = max(
            zip(explained.layer_shares, (x.name for x in record.layers), strict=True)
        )
        lines.append(f"Layer {heaviest} accounts for {numbers.percent(share)} of the complexity.")
    if 0 < excess <= _WITHIN_REACH:
        lines.append(
            f"The complexity would have to shrink {numbers.nearest_power(excess, 2)}-fold, which "
            "fewer units or a stronger penalty on the weights may achieve."
        )
    elif excess > _WITHIN_REACH:
        lines.append("With this many rows, regularising this network is unlikely to close the gap.")
    return lines


def disagreement_terms(record: "Report") -> Section:
    """The bound's two terms, and which of them is worth lowering."""
    surrogate, bound = record.surrogate, record.bounds.get("disagreement")
    if surrogate is None or bound is None or not bound.terms.get("unlabelled"):
        return Section()
    terms = {name: value or 0.0 for name, value in bound.terms.items()}
    certified, apart = terms.get("surrogate_bound", 1.0), terms.get("disagreement_bound", 1.0)
    rate = terms.get("disagreements", 0.0) / terms["unlabelled"]
    rows = [
        (term, f"{n:,.0f}", numbers.percent(seen), numbers.upper_percent(most))
        for term, n, seen, most in (
            ("The surrogate is wrong", surrogate.n, surrogate.error, certified),
            ("It differs from your model", terms["unlabelled"], rate, apart),
        )
    ]
    # Endless rows close the gap between a rate and its limit. A perfect surrogate closes its own,
    # and the gap between the sum of the two rates and the model's error, at least the smaller rate.
    by_rows, by_surrogate = apart - rate, certified - surrogate.error + min(surrogate.error, rate)
    points = f"about {numbers.nearest(100 * by_rows, 2)} percentage points"
    advice = (
        f"More unlabelled rows would help more than a better surrogate: they could save {points}."
        if by_rows > by_surrogate
        else f"A better surrogate would help more than more rows, which could save only {points}."
    )
    return Section(
        title="How the disagreement bound adds up",
        table=Table(("Where your model may be wrong", "Rows", "Counted", "Adds"), "lrrr", rows),
        remarks=[
            f"The surrogate, a second model with a bound of its own, is {surrogate.name}. Only the "
            f"sum of the two parts is a bound. {advice}"
        ],
        shown="everywhere",
    )
