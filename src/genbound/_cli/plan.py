"""`genbound plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from typer import Argument, Option

from genbound._base.options import DataOptions, entry_point

if TYPE_CHECKING:
    from genbound._holdout.plan import Plan

_SIZE, _DRAW = "How many rows", "Which rows"


def _flag(panel: str, text: str) -> Any:
    return Option(help=text, rich_help_panel=panel)


@entry_point(without=("classes", "drop", "layout", "rotate", "scale", "mean", "std", "assume"))
def command(
    data: Annotated[
        Path | None, Argument(metavar="DATA", help="A table of unlabelled rows to draw from.")
    ] = None,
    metric: Annotated[
        str | None, _flag(_SIZE, "What is to be proved, as in 'recall[CLASS]'. By default, error.")
    ] = None,
    expect: Annotated[float | None, _flag(_SIZE, "The value you believe the metric has.")] = None,
    require: Annotated[float | None, _flag(_SIZE, "The limit that must be proved.")] = None,
    share: Annotated[
        float | None,
        _flag(_SIZE, "For a metric of one class, that class's share of all rows, as in 0.03."),
    ] = None,
    other_metrics: Annotated[int, _flag(_SIZE, "How many more metrics holdout will bound.")] = 0,
    subgroups: Annotated[int | None, _flag(_SIZE, "How many subgroups --by will have.")] = None,
    power: Annotated[float, _flag(_SIZE, "The chance of passing that you want.")] = 0.9,
    delta: Annotated[float, _flag(_SIZE, "The chance that the bound may fail.")] = 0.05,
    tries: Annotated[int, _flag(_SIZE, "How many models will be tried on the same rows.")] = 1,
    budget: Annotated[int | None, _flag(_DRAW, "How many rows you will label.")] = None,
    prediction: Annotated[str | None, _flag(_DRAW, "The column with one model's answers.")] = None,
    against: Annotated[
        str | None,
        _flag(_DRAW, "A second model's answers. Only rows on which the two differ are drawn."),
    ] = None,
    out: Annotated[
        Path | None,
        _flag(_DRAW, "The .csv or .xlsx file to write, with a blank column that --label names."),
    ] = None,
    **options: Unpack[DataOptions],
) -> "Plan":
    """Say how many labelled rows it takes to prove a limit, or draw the rows to label."""
    from genbound._holdout.plan import plan

    return plan(
        data,
        metric=metric,
        expect=expect,
        require=require,
        share=share,
        other_metrics=other_metrics,
        subgroups=subgroups,
        power=power,
        delta=delta,
        tries=tries,
        budget=budget,
        prediction=prediction,
        against=against,
        out=out,
        **options,
    )
