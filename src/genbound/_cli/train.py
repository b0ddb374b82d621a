"""`genbound train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from typer import Option

from genbound._base.options import Options, entry_point
from genbound._cli.options import Device, Seed

if TYPE_CHECKING:
    from genbound._train.result import Training


def _loss(text: str) -> Any:
    return Option(help=text, rich_help_panel="What to train for")


def _optimiser(text: str) -> Any:
    return Option(help=text, rich_help_panel="Optimiser")


@entry_point(without=("weights", "trust", "input_shape", "output", "threshold", "positive"))
def command(
    train: Annotated[Path, Option(help="The data to train on.")],
    out: Annotated[
        Path, Option(help="The model's file, NAME.onnx. Its starting weights go to NAME.init.onnx.")
    ],
    test: Annotated[Path | None, Option(help="Data on which to measure the error.")] = None,
    radius: Annotated[
        float | None,
        _loss("Train to withstand changes of the stored input up to this Euclidean distance."),
    ] = None,
    regularize: Annotated[str, _loss("none, l1, l2, spectral, projection or bound.")] = "none",
    strength: Annotated[
        float | None, _loss("The penalty's weight. For projection, the logits are divided by it.")
    ] = None,
    penalty: Annotated[
        str | None, _loss("For spectral: sum, log-lipschitz or log-complexity.")
    ] = None,
    limit: Annotated[
        float | None, _loss("For projection: the largest norm of a layer, by default 1.")
    ] = None,
    bound: Annotated[
        str | None,
        _loss("For bound: pac-bayes-sharpness, frobenius, pac-bayes-margin or covering."),
    ] = None,
    normalize: Annotated[
        bool, Option("--normalize", help="Centre each example, and scale it to norm 1.")
    ] = False,
    epochs: Annotated[
        int | None, _optimiser("Passes over the data: 10, or 20 for an orthogonal network.")
    ] = None,
    batch_size: Annotated[
        int | None, _optimiser("Examples in a step: 128, or up to 500 for an orthogonal network.")
    ] = None,
    optimizer: Annotated[
        str | None, _optimiser("adam (the default), adamw, sgd, or muon (for orthogonal networks).")
    ] = None,
    lr: Annotated[
        float | None,
        _optimiser("The largest learning rate: 0.001, or 0.01 for an orthogonal network."),
    ] = None,
    weight_decay: Annotated[
        float | None, _optimiser("By default 0.01 for adamw, and otherwise 0.")
    ] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    **options: Unpack[Options],
) -> "Training":
    """Train a classifier that has small bounds, or that is provably robust."""
    given = {name: value for name, value in locals().items() if name != "options"}
    from genbound._train.train import train as run

    return run(**given, **options)
