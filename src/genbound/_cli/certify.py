"""`genbound certify`."""

from pathlib import Path
from typing import Annotated, Any, Unpack

from typer import Option

from genbound._base.options import Options, entry_point
from genbound._cli.options import Delta, Device, Require, Seed
from genbound._cli.output import Gated, missed_limit


def _method(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Method")


def _model(text: str) -> Any:
    return Option(help=text, rich_help_panel="Model")


@entry_point()
def command(
    train: Annotated[Path, Option(help="The data to learn from and to certify on.")],
    out: Annotated[Path, Option(help="The certificate's folder. A killed run resumes from it.")],
    method: Annotated[
        str | None,
        _method(
            "holdout (the default), pac-bayes, single-draw, compression, "
            "pick-to-learn or recursive."
        ),
    ] = None,
    fit: Annotated[
        str | None,
        _model(
            "Your own training, as file.py:function. It trains a model on (x, y) and returns it. "
            "It is first tried on a few rows with their classes swapped round."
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
            rich_help_panel="Method",
        ),
    ] = 0.0,
    epochs: Annotated[int | None, _method("Epochs in each stage of training.")] = None,
    passes: Annotated[
        int | None,
        _method("Monte Carlo passes over the rows, for a predictor with random weights."),
    ] = None,
    tries: Annotated[int, _method("How many runs you will make before keeping the best.")] = 1,
    prior: Annotated[
        Path | None, _model("A model to start from, which never saw the data.")
    ] = None,
    near: Annotated[Path | None, _model("Certify a network close to this trained one.")] = None,
    init: Annotated[Path | None, _model("The weights of --near from before its training.")] = None,
    test: Annotated[
        Path | None, Option(help="Data to measure on. It never enters the certificate.")
    ] = None,
    keep_rows: Annotated[
        bool, Option("--keep-rows", help="Let the stored model hold training rows and rare values.")
    ] = False,
    delta: Delta = 0.05,
    seed: Seed = 0,
    device: Device = "cpu",
    require: Require = None,
    **options: Unpack[Options],
) -> Gated:
    """Train a model, and prove a bound on its error.

    Here --arch may also be trees or kernel. Without it, the shape of the data decides.
    """
    arguments = dict(locals())
    from genbound._certify.certify import certify

    certificate = certify(**arguments.pop("options"), **arguments)
    return Gated(certificate, missed_limit(certificate.value, require))
