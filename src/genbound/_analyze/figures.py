"""Figures of one analysis, or of several laid over each other."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from genbound._results import figures as drawing
from genbound._results import numbers
from genbound._results.figures import GREY, GUESSING, INK, Style
from genbound._results.page import Plot, Section
from genbound._results.result import Layer
from genbound.theory._profile import Bound, guessing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from genbound._analyze.result import Report

Analyses = Mapping[str, "Report"]
Networks = Mapping[str, Sequence[Layer]]
Legend = list[tuple[str, Style]]

_NORMS, _MARGIN = "product of layer norms", "1 / margin"
COUNTED = ("holdout", "disagreement")
"""These bounds count errors on new rows. The others use the training rows alone."""
_NAMED = 8
"""A network with more layers than this has them numbered, not named."""


def factors(bound: Bound) -> dict[str, float]:
    """The stored factors, with the norms and the margin as one ratio: scaling moves both alike."""
    found = {name.replace("_", " "): log10 for name, log10 in bound.log10_factors.items()}
    if _NORMS in found and _MARGIN in found:
        return {"norms over margin": found.pop(_NORMS) + found.pop(_MARGIN), **found}
    return found


def examples_needed(bound: Bound) -> float:
    """Their logarithm, which is infinite if no number of examples would beat guessing."""
    return math.inf if bound.log10_samples_needed is None else bound.log10_samples_needed


def ranked(record: "Report") -> dict[str, Bound]:
    """The bounds, best first, and then the user's own."""

    def rank(item: tuple[str, Bound]) -> tuple[bool, float, float]:
        bound, uncapped = item[1], item[1].log10_uncapped
        return not bound.checked, bound.value, math.inf if uncapped is None else uncapped

    return dict(sorted(record.bounds.items(), key=rank))


def measured_error(record: "Report") -> float | None:
    """The error on held-out data where there is any, and otherwise on the training data."""
    counts = record.holdout or record.train
    return counts.errors / counts.n if counts and counts.n else None


def _guessing(record: "Report") -> float:
    return math.log10(guessing(max(record.classes, 2)))


def _colour(analyses: Analyses, index: int, bound: str) -> str:
    """Colours tell several analyses apart, or else the bounds of the only one."""
    return drawing.colour(index) if len(analyses) > 1 else drawing.bound_colour(bound)


def _if_several(results: Mapping[str, Any]) -> Legend:
    return drawing.series(results) if len(results) > 1 else []


def bounds_plot(analyses: Analyses) -> list[Plot]:
    """Each bound on a log axis, against guessing and the measured error."""
    names = list(dict.fromkeys(name for record in analyses.values() for name in ranked(record)))
    dot: Style = {"color": INK, "marker": "o", "linestyle": ""}
    measured: Style = {"linestyle": ":", "linewidth": 1.4}
    legend = [("proved", dot), ("uncapped", dot | {"mfc": "white"}), ("guessing", GUESSING)]
    if not all(bound.checked for x in analyses.values() for bound in x.bounds.values()):
        legend.append(("yours, unchecked", dot | {"color": GREY, "marker": "s"}))
    if any(map(measured_error, analyses.values())):
        legend.append(("measured error", {"color": INK, **measured}))

    def draw(axes: "Axes") -> None:
        axes.margins(x=0.08)
        for index, record in enumerate(analyses.values()):
            axes.axvline(_guessing(record), **GUESSING)
            if error := measured_error(record):
                colour = drawing.colour(index) if len(analyses) > 1 else INK
                axes.axvline(math.log10(error), color=colour, **measured)
            for name, bound in record.bounds.items():
                row = names.index(name) + 0.8 * ((index + 0.5) / len(analyses) - 0.5)
                _dumbbell(axes, bound, row, _colour(analyses, index, name))
        low, high = min(math.floor(axes.get_xlim()[0]), -1), axes.get_xlim()[1]
        axes.axvspan(low, min(map(_guessing, analyses.values())), color="#e6f3ee", zorder=0)
        axes.set(xlim=(low, high), xlabel="error rate (log scale)")
        drawing.logarithmic(axes.xaxis)
        drawing.name_rows(axes, [drawing.label(name) for name in names])

    caption = (
        "A bound promises something only in the green, left of the error of a random guess. A "
        "filled dot is what is proved, which never passes 1. An open dot is the same formula "
        "uncapped, which compares networks. The measured error is on held-out data if there is "
        "any, and otherwise on the training data."
    )
    height = 0.8 + len(names) * (0.14 + 0.2 * len(analyses))
    legend += _if_several(analyses)
    return [Plot("bounds", "The bounds", caption, draw, height, legend)] if names else []


def _dumbbell(axes: "Axes", bound: Bound, row: float, colour: str) -> None:
    end, text = drawing.log10(bound.value), numbers.upper_percent(bound.value)
    if end is None:
        return
    axes.plot(end, row, "o" if bound.checked else "s", color=colour, zorder=4)
    uncapped = bound.log10_uncapped
    if uncapped is not None and uncapped > end + 0.01:
        axes.plot([end, uncapped], [row, row], color=colour, alpha=0.45)
        axes.plot(uncapped, row, "o", color=colour, mfc="white", zorder=3)
        text = numbers.upper_power(uncapped) if bound.vacuous else text
    drawing.annotate(axes, text, row)


def factors_plot(analyses: Analyses) -> list[Plot]:
    """The factors whose product is each bound's complexity term."""
    bars = [
        (index, name, factor, log10)
        for index, record in enumerate(analyses.values())
        for name, bound in record.bounds.items()
        for factor, log10 in factors(bound).items()
    ]
    # Each bound has a row for its name, and under that a row for each factor.
    names = [name for _, name, _, _ in bars]
    rows = list(dict.fromkeys((name, x) for _, name, factor, _ in bars for x in ("", factor)))
    rows.sort(key=lambda row: names.index(row[0]))

    def draw(axes: "Axes") -> None:
        thickness = 0.74 / len(analyses)
        for index, name, factor, log10 in bars:
            place = rows.index((name, factor)) + thickness * (index + 0.5) - 0.37
            axes.barh(place, log10, thickness, color=_colour(analyses, index, name))
            if len(analyses) == 1:
                drawing.annotate(axes, numbers.nearest_power(log10), place)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set_xlabel("factor (log scale)")
        drawing.logarithmic(axes.xaxis)
        drawing.name_rows(axes, [drawing.label(factor or name, 26) for name, factor in rows])
        for text, (_, factor) in zip(axes.get_yticklabels(), rows, strict=True):
            if not factor:  # The fonts for other scripts have no bold.
                text.set(fontweight="bold", fontfamily="DejaVu Sans")

    caption = (
        "The complexity term of each uncapped bound is the product of its factors. A bar to the "
        "right raises the bound, and one to the left lowers it."
    )
    height, legend = 0.7 + 0.19 * len(rows), _if_several(analyses)
    return [Plot("factors", "Factor by factor", caption, draw, height, legend)] if rows else []


def curves_section(analyses: Analyses) -> Section:
    """Each uncapped bound against γ, and against n."""
    gamma = (
        "A larger γ shrinks the complexity term, but counts more training examples as errors. "
        "Only under the dashed line does a bound beat guessing."
    )
    samples = (
        "With the network and its margins held fixed. A network trained on more examples would "
        "have other norms, so this is no forecast."
    )
    plots = _curves_plot(analyses, "gamma", "Bound against γ", gamma, "γ over the median margin")
    plots += _curves_plot(analyses, "samples", "Bound against n", samples, "examples n")
    return Section(title="Other margins, more examples", plots=plots)


def _curves_plot(analyses: Analyses, kind: str, title: str, caption: str, x: str) -> list[Plot]:
    styles: dict[str, Style] = {}
    lines: list[tuple[list[tuple[float, float]], Style, float]] = []
    for index, record in enumerate(analyses.values()):
        quantiles = record.margins.quantiles if record.margins else (0,)
        unit = drawing.log10(quantiles[len(quantiles) // 2]) if kind == "gamma" else 0
        for name, bound in record.bounds.items():
            curve = bound.by_gamma if kind == "gamma" else bound.by_samples
            if curve and curve.log10_x and unit is not None and name not in COUNTED:
                points = [(x - unit, y) for x, y in zip(curve.log10_x, curve.log10_y, strict=False)]
                dashed = {"color": INK, "linestyle": drawing.bound_dashes(name)}
                colour = {"color": _colour(analyses, index, name)}
                styles[name] = dashed if len(analyses) > 1 else colour
                lines.append((points, styles[name] | colour, _guessing(record)))

    def draw(axes: "Axes") -> None:
        for points, style, guess in lines:
            axes.plot(*zip(*points, strict=True), **style)
            axes.axhline(guess, **GUESSING)
        axes.set(xlabel=x, ylabel="uncapped bound")
        drawing.logarithmic(axes.xaxis)
        drawing.logarithmic(axes.yaxis)

    legend = [*styles.items(), ("guessing", GUESSING), *_if_several(analyses)]
    return [Plot(kind, title, caption, draw, 2.7, legend)] if lines else []


def layer_plots(networks: Networks) -> list[Plot]:
    """Each layer's operator norm, and its singular values."""
    series = [
        (drawing.colour(index), [layer.norm_upper for layer in layers])
        for index, layers in enumerate(networks.values())
    ]
    caption = (
        "Proven upper bounds on how much each layer can stretch its input. Along a path through "
        "the network they multiply. The margin bounds divide that product by the margin, so "
        "scaling a layer down shrinks no bound if the margins shrink with it."
    )
    layers = next(iter(networks.values())) if len(networks) == 1 else ()
    draw = _by_layer("operator norm", series, layers)
    plot = Plot("norms", "Operator norms", caption, draw, legend=_if_several(networks))
    return [plot, *_spectrum_plot(networks)] if any(networks.values()) else []


def shares_plot(record: "Report") -> list[Plot]:
    """Each layer's share of each bound's complexity term."""
    shares = {name: x.layer_shares for name, x in record.bounds.items() if x.layer_shares}
    series = [(drawing.bound_colour(name), [100 * x for x in shares[name]]) for name in shares]
    legend: Legend = [(name, {"color": drawing.bound_colour(name)}) for name in shares]
    caption = "Each layer's share of each bound's complexity term. A bound's shares sum to 100 %."
    draw = _by_layer("share, %", series, record.layers)
    return [Plot("layers", "Layer by layer", caption, draw, legend=legend)] if shares else []


def _by_layer(
    quantity: str, series: list[tuple[str, list[float]]], layers: Sequence[Layer]
) -> Callable[["Axes"], None]:
    """A line by depth for each colour and its values."""

    def draw(axes: "Axes") -> None:
        for colour, values in series:
            size = min(5, 150 / (len(values) + 1))
            axes.plot(range(1, len(values) + 1), values, "o-", color=colour, ms=size, lw=1.2)
        axes.update_datalim([(1, 0)])
        axes.set(xlabel="layer, from input to output", ylabel=quantity, ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
        if 0 < len(layers) <= _NAMED:
            names = [drawing.label(layer.name, 20) for layer in layers]
            axes.set_xticks(range(1, len(layers) + 1), names, rotation=30, ha="right")

    return draw


def _spectrum_plot(networks: Networks) -> list[Plot]:
    legend, lines = _if_several(networks), []
    for index, layers in enumerate(networks.values()):
        for place, layer in enumerate(layers):
            style: Style = {"color": drawing.colour(index), "linewidth": 1.2}
            if len(networks) == 1:  # Its layers go from dark blue to orange.
                depth = place / max(1, len(layers) - 1)
                style["color"] = (0.95 * depth, 0.2 + 0.4 * depth, 0.6 * (1 - depth))
                if place % math.ceil(len(layers) / _NAMED) == 0:
                    legend.append((layer.name, style))
            lines.append((layer.singular_values, style))

    def draw(axes: "Axes") -> None:
        for values, style in lines:
            ranks = [100 * level for level in drawing.levels(values)]
            axes.plot(ranks, values, marker="o" if len(values) == 1 else "", **style)
        axes.set(xlabel="rank, % of the layer's", ylabel="singular value", ylim=(0, None))

    caption = (
        "One line for each layer, estimated for drawing: no bound uses them. A line that falls "
        "steeply means that a few directions set the layer's norm."
    )
    found = any(values for values, _ in lines)
    return [Plot("singular-values", "Singular values", caption, draw, 2.6, legend)] if found else []


Distribution = tuple[Sequence[float], float, Style]
"""Quantiles, the logarithm of what to divide them by, and how to draw them."""


def margins_plot(analyses: Analyses) -> list[Plot]:
    """The margins of each analysis: normalised, unless one of them has no normaliser."""
    found = [(i, r.margins) for i, r in enumerate(analyses.values()) if r.margins is not None]
    normalised = all(margins.log10_normalizer is not None for _, margins in found)
    curves: list[Distribution] = [
        (m.quantiles, (m.log10_normalizer or 0) * normalised, {"color": drawing.colour(index)})
        for index, m in found
    ]
    legend = [drawing.series(analyses)[index] for index, _ in found] if len(analyses) > 1 else []
    return distributions_plot(curves, legend, normalised)


def distributions_plot(curves: list[Distribution], legend: Legend, normalised: bool) -> list[Plot]:
    """Cumulative distributions of margins."""
    curves = [curve for curve in curves if any(curve[0])]

    def draw(axes: "Axes") -> None:
        # Normalised margins can underflow a float, so the axis counts in a power of ten.
        reaches = [max(map(abs, quantiles)) for quantiles, _, _ in curves]
        sizes = [math.log10(r) - curve[1] for r, curve in zip(reaches, curves, strict=True)]
        unit = math.floor(max(sizes)) if abs(max(sizes)) > 2 else 0
        for (quantiles, _, style), reach, size in zip(curves, reaches, sizes, strict=True):
            margins = [margin / reach * 10 ** (size - unit) for margin in quantiles]
            axes.plot(margins, [100 * level for level in drawing.levels(quantiles)], **style)
        axes.axvline(0, color=GREY, linewidth=0.8)
        name = "normalised margin" if normalised else "margin"
        axes.set_xlabel(f"{name}, in units of {numbers.power_of_ten(unit)}" if unit else name)
        axes.set(ylabel="% of examples at or below", ylim=(0, 101))

    caption = (
        "A training example's margin is the lead of its true class over the next; at or left of "
        "zero it is an error. "
    )
    if normalised:
        caption += (
            "Dividing by the spectral complexity and the size of the inputs makes networks "
            "comparable: further right is better."
        )
    title = "Normalised margins" if normalised else "Margins"
    return [Plot("margins", title, caption, draw, 2.7, legend)] if curves else []
