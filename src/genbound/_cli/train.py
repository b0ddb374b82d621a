"""The commands that train a model: `certify` and `train`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Option

import genbound
from genbound._base.options import Options, TrainingOptions, entry_point
from genbound._cli import flags
from genbound._cli.ending import Gated
from genbound._cli.flags import flag, keywords
from genbound._results.page import missed_limit

_METHOD = "Method"


@entry_point()
def certify(
    train: Annotated[Path, Option(help="The data to learn from and to certify on.")],
    out: Annotated[Path, Option(help="The certificate's folder. A killed run resumes from it.")],
    method: Annotated[
        str | None,
        flag(
            _METHOD,
            "holdout (the default), pac-bayes, single-draw, compression, "
            "pick-to-learn or recursive.",
        ),
    ] = None,
    fit: Annotated[
        str | None,
        flag(
            "Model",
            "Your own training, as file.py:function. It trains a model on (x, y) and returns it. "
            "It is first tried on a few rows with their classes swapped round.",
        ),
    ] = None,
    group: Annotated[
        str | None,
        Option(help="A column that says which rows belong together, such as a patient's id."),
    ] = None,
    radius: Annotated[
        float | None,
        Option(help="Bound the share of inputs that a change of this ℓ₂ size can make wrong."),
    ] = None,
    prior_fraction: Annotated[
        float,
        Option(
            help="The share of rows that train the model or its prior. The bound uses the rest.",
            show_default=False,
            rich_help_panel=_METHOD,
        ),
    ] = 0.0,
    epochs: Annotated[int | None, flag(_METHOD, "Epochs in each stage of training.")] = None,
    passes: Annotated[
        int | None,
        flag(_METHOD, "Monte Carlo passes over the rows, for a predictor with random weights."),
    ] = None,
    tries: Annotated[
        int, flag(_METHOD, "How many runs you will make before keeping the best.")
    ] = 1,
    prior: Annotated[
        Path | None, flag("Model", "A model to start from, which never saw the data.")
    ] = None,
    near: Annotated[
        Path | None, flag("Model", "Certify a network close to this trained one.")
    ] = None,
    init: Annotated[
        Path | None, flag("Model", "The weights of --near from before its training.")
    ] = None,
    test: Annotated[
        Path | None, Option(help="Data to measure on. It never enters the certificate.")
    ] = None,
    keep_rows: Annotated[
        bool, Option("--keep-rows", help="Let the stored model hold training rows and rare values.")
    ] = False,
    delta: flags.Delta = 0.05,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    require: flags.Require = None,
    **options: Unpack[Options],
) -> Gated:
    """Train a model, and prove a bound on its error.

    Here --arch may also be trees or kernel. Without it, the shape of the data decides.
    """
    certificate = genbound.certify(**keywords(locals()))
    return Gated(certificate, missed_limit(certificate.value, require))


@entry_point(without=("weights", "trust", "input_shape", "output", "threshold", "positive"))
def train(
    train: Annotated[Path, Option(help="The data to train on.")],
    out: Annotated[
        Path, Option(help="The model's file, NAME.onnx. Its starting weights go to NAME.init.onnx.")
    ],
    test: Annotated[Path | None, Option(help="Data on which to measure the error.")] = None,
    radius: Annotated[
        float | None,
        flag(
            "Training",
            "Train to withstand changes of the stored input up to this Euclidean distance.",
        ),
    ] = None,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    **options: Unpack[TrainingOptions],
) -> object:
    """Train a classifier that has small bounds, or that is provably robust."""
    return genbound.train(**keywords(locals()))
