"""`genbound measures`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from genbound._cli import options
from genbound._cli.output import emit


def command(
    model: options.Model,
    train: Annotated[Path, Option(help="The data that the model was trained on.")],
    init: options.Init = None,
    only: Annotated[str | None, Option(help="Only these measures: l2,path_norm,…")] = None,
    extra: Annotated[
        list[str] | None, Option(help="A measure of your own, as file.py:function. Repeatable.")
    ] = None,
    radius: Annotated[float, Option(help="How far from the weights sharpness searches.")] = 0.25,
    examples: Annotated[int, Option(help="The most examples for flatness and sharpness.")] = 2000,
    draws: Annotated[int, Option(help="Draws of noise for each level that flatness tries.")] = 10,
    arch: options.Arch = None,
    features: options.Features = None,
    no_bias: options.NoBias = False,
    trust: options.Trust = False,
    input_shape: options.InputShape = None,
    label: options.Label = None,
    classes: options.Classes = None,
    threshold: options.Threshold = None,
    layout: options.Layout = None,
    encoding: options.Encoding = None,
    scale: options.Scale = None,
    mean: options.Mean = None,
    std: options.Std = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    json: options.Json = None,
    html: options.Html = None,
    latex: options.Latex = None,
) -> None:
    """Compute complexity measures, which compare networks and bound nothing."""
    from genbound._study.measures import measures

    result = measures(
        model,
        train,
        init=init,
        only=only,
        extra=extra or (),
        radius=radius,
        examples=examples,
        draws=draws,
        arch=arch,
        features=features,
        no_bias=no_bias,
        trust=trust,
        input_shape=input_shape,
        label=label,
        classes=classes,
        threshold=threshold,
        layout=layout,
        encoding=encoding,
        scale=scale,
        mean=mean,
        std=std,
        seed=seed,
        device=device,
    )
    emit(result, json=json, html=html, latex=latex)
