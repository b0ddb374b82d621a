"""Figures of one analysis, or of several laid over each other."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from genbound._results import figures as drawing
from genbound._results import numbers
from genbound._results.figures import GREY, GUESSING, INK, Style
from genbound._results.page import Plot
from genbound._results.result import Layer
from genbound.theory._profile import Bound, Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from genbound._analyze.result import Report


_NORMS, _MARGIN = "product of layer norms", "1 / margin"
_SEARCHED = (
    "gamma",
    "input_radius",
    "empirical_loss",
    "price",
    "log10_kl",
    "epsilon",
    "norm_over_margin",
)


def factors(bound: Bound) -> dict[str, float]:
    """The stored factors, with the norms and the margin as one ratio: scaling moves both alike."""
    found = dict(bound.log10_factors)
    if _NORMS in found and _MARGIN in found:
        return {"norms over margin": found.pop(_NORMS) + found.pop(_MARGIN), **found}
    return found


def largest_factor(bound: Bound) -> str:
    """Its name and size, or nothing for a bound without factors."""
    if not bound.log10_factors:
        return ""
    name, log10 = max(factors(bound).items(), key=lambda factor: factor[1])
    return f"{name.replace('_', ' ')} ({numbers.nearest_power(log10)})"


def terms(bound: Bound) -> dict[str, float]:
    """The terms that mean something. Where no choice beats guessing, the one found is arbitrary."""
    searched = bound.checked and "price" in bound.terms
    hidden = _SEARCHED if bound.vacuous and searched else ()
    return {name: x for name, x in bound.terms.items() if x is not None and name not in hidden}


Analyses = Mapping[str, "Report"]


def ranked(record: "Report") -> dict[str, Bound]:
    """The bounds, best first, and then the user's own."""

    def rank(item: tuple[str, Bound]) -> tuple[bool, float, float]:
        bound, uncapped = item[1], item[1].log10_uncapped
        return not bound.checked, bound.value, math.inf if uncapped is None else uncapped

    return dict(sorted(record.bounds.items(), key=rank))


def shown_name(name: str, bound: Bound) -> str:
    """A bound's name in a table."""
    return name if bound.checked else f"{name} (yours, unchecked)"


def bounds_plot(analyses: Analyses) -> list[Plot]:
    """Each bound on a log axis, against guessing and the measured error."""
    names = list(dict.fromkeys(name for record in analyses.values() for name in ranked(record)))
    several = len(analyses) > 1

    def draw(axes: "Axes") -> None:
        entries: list[tuple[str, Style]] = [
            ("proved", {"color": INK, "marker": "o", "linestyle": ""}),
            ("uncapped", {"color": INK, "marker": "o", "linestyle": "", "mfc": "white"}),
            ("guessing", GUESSING),
        ]
        if not all(b.checked for record in analyses.values() for b in record.bounds.values()):
            entries.append(("yours, unchecked", {"color": GREY, "marker": "s", "linestyle": ""}))
        axes.margins(x=0.08)
        measured: Style = {"linestyle": ":", "linewidth": 1.4}
        errors = [drawing.log10(measured_error(record)) for record in analyses.values()]
        if any(error is not None for error in errors):
            entries.append(("measured error", {"color": INK, **measured}))
        for index, (label, record) in enumerate(analyses.items()):
            shade = drawing.colour(index)
            axes.axvline(_guessing(record), **GUESSING)
            if (error := errors[index]) is not None:
                axes.axvline(error, color=shade if several else INK, **measured)
            for name, bound in record.bounds.items():
                row = names.index(name) + 0.8 * ((index + 0.5) / len(analyses) - 0.5)
                _dumbbell(axes, bound, row, shade if several else drawing.bound_colour(name))
            if several:
                entries.append((label, {"color": shade}))
        low, high = axes.get_xlim()
        low = min(math.floor(low), -1)
        axes.axvspan(low, min(map(_guessing, analyses.values())), color="#e6f3ee", zorder=0)
        axes.set_xlim(low, high)
        axes.set_xlabel("error rate (log scale)")
        drawing.logarithmic(axes.xaxis)
        drawing.name_rows(axes, [drawing.label(name) for name in names])
        drawing.legend(axes, entries)

    caption = (
        "A bound promises something only in the green, left of the error of a random guess. A "
        "filled dot is what is proved, which never passes 1. An open dot is the same formula "
        "uncapped, which compares networks. The measured error is on held-out data if there is "
        "any, and otherwise on the training data."
    )
    height = 1.2 + len(names) * (0.14 + 0.2 * len(analyses))
    height += drawing.legend_height(len(analyses) * several)
    return [Plot("bounds", "The bounds", caption, draw, height)] if names else []


def _dumbbell(axes: "Axes", bound: Bound, row: float, shade: str) -> None:
    end, text = drawing.log10(bound.value), numbers.upper_percent(bound.value)
    if end is None:
        return
    axes.plot(end, row, "o" if bound.checked else "s", color=shade, zorder=4)
    uncapped = bound.log10_uncapped
    if uncapped is not None and uncapped > end + 0.01:
        axes.plot([end, uncapped], [row, row], color=shade, alpha=0.45)
        axes.plot(uncapped, row, "o", color=shade, mfc="white", zorder=3)
        text = numbers.upper_power(uncapped) if bound.vacuous else text
    drawing.annotate(axes, text, row)


def factors_plot(analyses: Analyses) -> list[Plot]:
    """The factors whose product is each bound's complexity term."""
    named: dict[str, dict[str, None]] = {}
    for record in analyses.values():
        for name, bound in record.bounds.items():
            if bound.log10_factors:
                named.setdefault(name, {}).update(dict.fromkeys(factors(bound)))
    rows = [(name, factor) for name in named for factor in (None, *named[name])]
    several = len(analyses) > 1

    def draw(axes: "Axes") -> None:
        thickness = 0.74 / len(analyses)
        for index, record in enumerate(analyses.values()):
            for row, (name, factor) in enumerate(rows):
                found = factors(record.bounds[name]) if name in record.bounds else {}
                if factor not in found:
                    continue
                shade = drawing.colour(index) if several else drawing.bound_colour(name)
                place = row + thickness * (index + 0.5) - 0.37
                axes.barh(place, found[factor], thickness, color=shade)
                if not several:
                    drawing.annotate(axes, numbers.nearest_power(found[factor]), place)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set_xlabel("factor (log scale)")
        drawing.logarithmic(axes.xaxis)
        drawing.name_rows(axes, [drawing.label((f or n).replace("_", " "), 26) for n, f in rows])
        for text, (_, factor) in zip(axes.get_yticklabels(), rows, strict=True):
            if factor is None:  # The fonts for other scripts have no bold.
                text.set(fontweight="bold", fontfamily="DejaVu Sans")
        if several:
            drawing.legend(axes, drawing.series(analyses))

    caption = (
        "The complexity term of each uncapped bound is the product of its factors. A bar to the "
        "right raises the bound, and one to the left lowers it."
    )
    height = 0.7 + 0.19 * len(rows) + drawing.legend_height(len(analyses) * several)
    return [Plot("factors", "Factor by factor", caption, draw, height)] if rows else []


def gamma_plot(analyses: Analyses) -> list[Plot]:
    """Each uncapped bound against γ."""
    caption = (
        "A larger γ shrinks the complexity term, but counts more training examples as errors. "
        "Only under the dashed line does a bound beat guessing."
    )
    names = ("gamma", "Bound against γ", caption)
    return _curves(analyses, _over_median_margin, "γ over the median margin", *names)


def _over_median_margin(record: "Report", name: str) -> Curve | None:
    curve = record.bounds[name].by_gamma
    if curve is None or record.margins is None:
        return None
    quantiles = record.margins.quantiles
    if (unit := drawing.log10(quantiles[len(quantiles) // 2])) is None:
        return None
    return Curve(tuple(x - unit for x in curve.log10_x), curve.log10_y)


def samples_plot(analyses: Analyses) -> list[Plot]:
    """Each uncapped bound against n."""
    caption = (
        "With the network and its margins held fixed. A network trained on more examples would "
        "have other norms, so this is no forecast. Dots mark the present sample."
    )
    names = ("samples", "Bound against n", caption)
    return _curves(analyses, _by_training_samples, "examples n", *names)


def _by_training_samples(record: "Report", name: str) -> Curve | None:
    return None if name == "holdout" else record.bounds[name].by_samples


def _curves(
    analyses: Analyses,
    pick: Callable[["Report", str], Curve | None],
    x_label: str,
    plot_name: str,
    title: str,
    caption: str,
) -> list[Plot]:
    curves = [
        (index, record, name, curve)
        for index, record in enumerate(analyses.values())
        for name in record.bounds
        if (curve := pick(record, name)) and curve.log10_x
    ]
    several = len(analyses) > 1
    styles: dict[str, Style] = {
        name: {"color": INK, "linestyle": drawing.bound_dashes(name)}
        if several
        else {"color": drawing.bound_colour(name)}
        for _, _, name, _ in curves
    }
    entries = [*styles.items(), ("guessing", GUESSING), *(drawing.series(analyses) * several)]

    def draw(axes: "Axes") -> None:
        for index, record, name, curve in curves:
            style: Style = styles[name] | ({"color": drawing.colour(index)} if several else {})
            points = list(zip(curve.log10_x, curve.log10_y, strict=False))
            axes.plot(*zip(*points, strict=True), **style)
            axes.axhline(_guessing(record), **GUESSING)
            counts, now = record.train, record.bounds[name].log10_uncapped
            if plot_name == "samples" and counts and counts.n > 0 and now is not None:
                axes.plot(math.log10(counts.n), now, "o", color=style["color"], markersize=4.5)
        axes.set(xlabel=x_label, ylabel="uncapped bound")
        drawing.logarithmic(axes.xaxis)
        drawing.logarithmic(axes.yaxis)
        drawing.legend(axes, entries)

    height = 2.7 + drawing.legend_height(len(entries))
    return [Plot(plot_name, title, caption, draw, height)] if curves else []


def _guessing(record: "Report") -> float:
    return math.log10(1 - 1 / max(record.classes, 2))


def measured_error(record: "Report") -> float | None:
    """The error on held-out data where there is any, and otherwise on the training data."""
    counts = record.holdout or record.train
    return counts.errors / counts.n if counts and counts.n else None


Networks = Mapping[str, Sequence[Layer]]

_NAMED = 8
"""A network with more layers than this has them numbered, not named."""


def norms_plot(networks: Networks) -> list[Plot]:
    """Each layer's operator norm."""
    series = [
        (name, drawing.colour(index), [layer.norm_upper for layer in layers])
        for index, (name, layers) in enumerate(networks.items())
    ]
    caption = (
        "Proven upper bounds on how much each layer can stretch its input. Along a path through "
        "the network they multiply. The margin bounds read that product over the margin, so "
        "scaling a layer down shrinks no bound if the margins shrink with it."
    )
    layers = next(iter(networks.values()), ()) if len(networks) == 1 else ()
    return _by_layer("norms", "Operator norms", caption, "operator norm", series, layers)


def shares_plot(record: "Report") -> list[Plot]:
    """Each layer's share of each bound's complexity term."""
    series = [
        (name, drawing.bound_colour(name), [100 * share for share in bound.layer_shares])
        for name, bound in record.bounds.items()
        if bound.layer_shares
    ]
    caption = "Each layer's share of each bound's complexity term. A bound's shares sum to 100 %."
    return _by_layer("layers", "Layer by layer", caption, "share, %", series, record.layers)


def _by_layer(
    name: str,
    title: str,
    caption: str,
    quantity: str,
    series: Sequence[tuple[str, str, Sequence[float]]],
    layers: Sequence[Layer],
) -> list[Plot]:
    """Bars by name for a shallow network, lines by depth for a deep one or for several."""
    named = 0 < len(layers) <= _NAMED
    entries: list[tuple[str, Style]] = [(label, {"color": shade}) for label, shade, _ in series]
    if name == "norms" and len(series) == 1:
        entries = []

    def bars(axes: "Axes") -> None:
        thickness = 0.7 / len(series)
        for index, (_, shade, values) in enumerate(series):
            rows = [row + thickness * (index + 0.5) - 0.35 for row in range(len(values))]
            axes.barh(rows, values, thickness, color=shade)
        axes.set_xlabel(quantity)
        drawing.name_rows(axes, [drawing.label(layer.name, 20) for layer in layers])
        drawing.legend(axes, entries)

    def lines(axes: "Axes") -> None:
        for _, shade, values in series:
            marker = "o" if len(values) <= 60 else ""
            axes.plot(range(1, len(values) + 1), values, color=shade, marker=marker, ms=3, lw=1.2)
        axes.set(xlabel="layer, from input to output", ylabel=quantity, ylim=(0, None))
        axes.locator_params(axis="x", integer=True)
        drawing.legend(axes, entries)

    height = 0.8 + len(layers) * (0.25 + 0.07 * len(series)) if named else 2.7
    height += drawing.legend_height(len(entries))
    found = any(values for _, _, values in series)
    return [Plot(name, title, caption, bars if named else lines, height)] if found else []


def spectrum_plot(networks: Networks) -> list[Plot]:
    """Each layer's singular values."""
    several = len(networks) > 1
    depth = max(map(len, networks.values()), default=0)

    def draw(axes: "Axes") -> None:
        from matplotlib import colormaps

        entries: dict[str, Style] = dict(drawing.series(networks)) if several else {}
        for index, layers in enumerate(networks.values()):
            for place, layer in enumerate(layers):
                style: Style = {"color": drawing.colour(index if several else place)}
                if not several and depth <= _NAMED:
                    entries[layer.name] = style
                elif not several:
                    style = {"color": colormaps["viridis"](0.9 * place / depth)}
                    if place in (0, depth // 2, depth - 1):
                        entries[f"layer {place + 1}"] = style
                values = layer.singular_values
                ranks = [100 * level for level in drawing.levels(values)]
                marker = "o" if len(values) == 1 else ""
                axes.plot(ranks, values, marker=marker, lw=1.6 if depth <= _NAMED else 0.8, **style)
        axes.axhline(1, color=GREY, linewidth=0.8)
        axes.set(xlabel="rank, % of the layer's", ylabel="singular value", ylim=(0, None))
        drawing.legend(axes, list(entries.items()))

    caption = (
        "One line for each layer, estimated for drawing: no bound uses them. A line that falls "
        "steeply means that a few directions set the layer's norm."
    )
    found = any(layer.singular_values for layers in networks.values() for layer in layers)
    height = 2.6 + drawing.legend_height(len(networks) if several else min(depth, _NAMED))
    return [Plot("singular-values", "Singular values", caption, draw, height)] if found else []


Distribution = tuple[Sequence[float], float, Style]
"""Quantiles, the logarithm of what to divide them by, and how to draw them."""


def margins_plot(analyses: Mapping[str, "Report"]) -> list[Plot]:
    """The margins of each analysis: normalised, unless one of them has no normaliser."""
    found = [(i, r.margins) for i, r in enumerate(analyses.values()) if r.margins is not None]
    normalised = all(margins.log10_normalizer is not None for _, margins in found)
    curves: list[Distribution] = [
        (m.quantiles, (m.log10_normalizer or 0) * normalised, {"color": drawing.colour(index)})
        for index, m in found
    ]
    entries = [drawing.series(analyses)[index] for index, _ in found] if len(analyses) > 1 else []
    return distributions_plot(curves, entries, normalised=normalised)


def distributions_plot(
    curves: Sequence[Distribution], entries: Sequence[tuple[str, Style]], *, normalised: bool
) -> list[Plot]:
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
        drawing.legend(axes, entries)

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
    height = 2.7 + drawing.legend_height(len(entries))
    return [Plot("margins", title, caption, draw, height)] if curves else []
