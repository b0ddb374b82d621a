"""`genbound analyze`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from genbound._cli import options
from genbound._cli.output import check_beside_record, check_require, emit, gate


def command(
    model: options.Model,
    train: Annotated[Path | None, Option(help="The data that the model was trained on.")] = None,
    holdout: Annotated[Path | None, Option(help="Data that no choice has seen.")] = None,
    unlabelled: Annotated[
        Path | None, Option(help="New rows without labels, for the disagreement bound.")
    ] = None,
    surrogate: Annotated[
        Path | None,
        Option(help="A certificate's folder, or a model that never saw --train, to compare with."),
    ] = None,
    init: options.Init = None,
    delta: options.Delta = 0.05,
    gamma: Annotated[
        float | None, Option(help="The margin for the uncapped values, in place of the median.")
    ] = None,
    require: options.Require = None,
    arch: options.Arch = None,
    features: options.Features = None,
    no_bias: options.NoBias = False,
    trust: options.Trust = False,
    input_shape: options.InputShape = None,
    label: options.Label = None,
    classes: options.Classes = None,
    layout: options.Layout = None,
    scale: options.Scale = None,
    mean: options.Mean = None,
    std: options.Std = None,
    encoding: options.Encoding = None,
    threshold: options.Threshold = None,
    tries: options.Tries = 1,
    tight: options.Tight = False,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    out: options.RecordFolder = None,
    json: options.Json = None,
    html: options.Html = None,
    latex: options.Latex = None,
) -> None:
    """Bound a trained classifier's error, and show what makes each bound large."""
    inputs = [model, train, holdout, unlabelled, surrogate, init]
    check_beside_record(out, json, html, latex, inputs=inputs)
    check_require(require)
    from genbound._analyze.analyze import analyze

    report = analyze(
        model,
        train,
        holdout,
        unlabelled=unlabelled,
        surrogate=surrogate,
        init=init,
        delta=delta,
        gamma=gamma,
        arch=arch,
        features=features,
        no_bias=no_bias,
        trust=trust,
        input_shape=input_shape,
        label=label,
        classes=classes,
        layout=layout,
        scale=scale,
        mean=mean,
        std=std,
        encoding=encoding,
        threshold=threshold,
        tries=tries,
        out=out,
        tight=tight,
        seed=seed,
        device=device,
    )
    emit(report, json=json, html=html, latex=latex)
    gate(report.verdict.value if report.verdict else None, require)
