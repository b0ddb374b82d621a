"""`genbound holdout`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from genbound._base.text import one_line
from genbound._cli import options
from genbound._cli.output import check_beside_record, emit
from genbound._cli.status import MISSED

_ANSWERS, _GATE = "Answers: a model, a column, or counts", "What to prove"


def command(
    data: Annotated[
        Path | None, Argument(metavar="DATA", help="Labelled rows that no choice has seen.")
    ] = None,
    model: Annotated[Path | None, Option(help="A model's file.", rich_help_panel=_ANSWERS)] = None,
    prediction: Annotated[
        str | None, Option(help="The column of predictions.", rich_help_panel=_ANSWERS)
    ] = None,
    score: Annotated[
        str | None, Option(help="The column of scores.", rich_help_panel=_ANSWERS)
    ] = None,
    threshold: Annotated[
        float | None,
        Option(help="A score above this means the second class.", rich_help_panel=_ANSWERS),
    ] = None,
    errors: Annotated[
        int | None, Option(help="With no DATA: how many were wrong.", rich_help_panel=_ANSWERS)
    ] = None,
    samples: Annotated[
        int | None, Option(help="And how many there were.", rich_help_panel=_ANSWERS)
    ] = None,
    metrics: Annotated[
        list[str] | None,
        Option(
            "--metric",
            help="error, balanced-error, recall[CLASS], precision[CLASS], "
            "false-positive-rate[CLASS] or within[T]. Repeat it for several.",
            rich_help_panel=_GATE,
        ),
    ] = None,
    by: Annotated[
        str | None, Option(help="Also bound each subgroup of this column.", rich_help_panel=_GATE)
    ] = None,
    group: Annotated[
        str | None,
        Option(help="The column that ties rows together, as a patient's.", rich_help_panel=_GATE),
    ] = None,
    against: Annotated[
        str | None,
        Option(help="A second model or column, to bound the difference.", rich_help_panel=_GATE),
    ] = None,
    tries: Annotated[
        int, Option(help="How many models are tried on these rows.", rich_help_panel=_GATE)
    ] = 1,
    require: Annotated[
        list[str] | None,
        Option(
            help="Exit with status 1 unless this is proved: a limit on the error, or a rule such "
            "as 'recall[CLASS]>=0.7'. Repeat it for several.",
            rich_help_panel=_GATE,
        ),
    ] = None,
    strict: Annotated[
        bool,
        Option("--strict", help="Also fail on signs of copied rows.", rich_help_panel=_GATE),
    ] = False,
    train: Annotated[
        Path | None,
        Option(help="The training data, to look for shared rows.", rich_help_panel=_GATE),
    ] = None,
    delta: options.Delta = 0.05,
    label: options.Label = None,
    classes: options.Classes = None,
    layout: options.Layout = None,
    encoding: options.Encoding = None,
    scale: options.Scale = None,
    mean: options.Mean = None,
    std: options.Std = None,
    arch: options.Arch = None,
    features: options.Features = None,
    no_bias: options.NoBias = False,
    trust: options.Trust = False,
    input_shape: options.InputShape = None,
    seed: options.Seed = 0,
    out: options.RecordFolder = None,
    json: options.Json = None,
    html: options.Html = None,
    latex: options.Latex = None,
) -> None:
    """Bound any model's error, recall or other metric from held-out data, and gate on it."""
    flags = {
        name: value for name, value in locals().items() if name not in ("json", "html", "latex")
    }
    check_beside_record(out, json, html, latex, inputs=[data, model, against, train])
    from genbound._holdout.holdout import holdout
    from genbound._holdout.result import missed

    result = holdout(**flags)
    emit(result, json=json, html=html, latex=latex)
    for line in missed(result):
        print(f"genbound: {one_line(line)}", file=sys.stderr)
    if not result.passed:
        raise Exit(MISSED)
