"""`genbound train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from genbound._base.files import check_outputs
from genbound._cli import options
from genbound._cli.output import emit

_REGULARISER, _OPTIMISER = "Regulariser", "Optimiser"


def command(
    train: Annotated[Path, Option(help="The data to train on.")],
    out: Annotated[Path, Option(help="NAME.onnx. The initialisation goes to NAME.init.onnx.")],
    test: Annotated[Path | None, Option(help="Data on which to measure the error.")] = None,
    arch: options.Arch = "mlp",
    features: options.Features = None,
    no_bias: options.NoBias = False,
    normalize: Annotated[
        bool,
        Option("--normalize", help="Centre each example, scale it to 1.", rich_help_panel="Model"),
    ] = False,
    regularize: Annotated[
        str,
        Option(help="none, l1, l2, spectral, projection or bound.", rich_help_panel=_REGULARISER),
    ] = "none",
    strength: Annotated[
        float | None,
        Option(help="Its weight; for projection, 1/logit scale.", rich_help_panel=_REGULARISER),
    ] = None,
    penalty: Annotated[
        str | None,
        Option(
            help="spectral: sum, log-lipschitz or log-complexity.", rich_help_panel=_REGULARISER
        ),
    ] = None,
    limit: Annotated[
        float | None,
        Option(help="projection: each layer's largest norm (1).", rich_help_panel=_REGULARISER),
    ] = None,
    bound: Annotated[
        str | None,
        Option(
            help="bound: pac-bayes-sharpness, frobenius, pac-bayes-margin or covering.",
            rich_help_panel=_REGULARISER,
        ),
    ] = None,
    epochs: Annotated[int, Option(help="Passes over the data.", rich_help_panel=_OPTIMISER)] = 10,
    batch_size: Annotated[
        int, Option(help="Examples in a step.", rich_help_panel=_OPTIMISER)
    ] = 128,
    optimizer: Annotated[
        str, Option(help="adam, adamw or sgd.", rich_help_panel=_OPTIMISER)
    ] = "adam",
    lr: Annotated[
        float, Option(help="The first learning rate.", rich_help_panel=_OPTIMISER)
    ] = 1e-3,
    weight_decay: Annotated[
        float | None, Option(help="0.01 for adamw, otherwise 0.", rich_help_panel=_OPTIMISER)
    ] = None,
    label: options.Label = None,
    classes: options.Classes = None,
    layout: options.Layout = None,
    scale: options.Scale = None,
    mean: options.Mean = None,
    std: options.Std = None,
    encoding: options.Encoding = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    json: options.Json = None,
) -> None:
    """Train a classifier with a regulariser, ready for analyze --init."""
    from genbound._train import train as training

    check_outputs(out, training.init_path(out), json, inputs=[train, test])
    result = training.train(
        train,
        out=out,
        arch=arch or "mlp",
        regularize=regularize,
        strength=strength,
        penalty=penalty,
        limit=limit,
        bound=bound,
        normalize=normalize,
        features=features,
        no_bias=no_bias,
        epochs=epochs,
        batch_size=batch_size,
        optimizer=optimizer,
        lr=lr,
        weight_decay=weight_decay,
        test=test,
        label=label,
        classes=classes,
        layout=layout,
        scale=scale,
        mean=mean,
        std=std,
        encoding=encoding,
        seed=seed,
        device=device,
    )
    emit(result, json=json)
