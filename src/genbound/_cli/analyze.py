"""The commands for a trained model: `demo`, `analyze`, `norms` and `vc`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Argument, Option

import genbound
from genbound._base.options import ModelOptions, Options, entry_point
from genbound._cli import flags
from genbound._cli.ending import Gated
from genbound._cli.flags import keywords
from genbound._results.page import missed_limit


def demo(delta: flags.Delta = 0.05, seed: flags.Seed = 0) -> object:
    """Train a small network on handwritten digits, offline, and bound its error."""
    from genbound._analyze import demo

    return demo.demo(delta, seed)


@entry_point()
def analyze(
    model: flags.Model,
    train: Annotated[Path | None, Option(help="The data that the model was trained on.")] = None,
    holdout: Annotated[
        Path | None,
        Option(help="Labelled test data that was not used to train, tune or select the model."),
    ] = None,
    unlabelled: Annotated[
        Path | None, Option(help="New rows without labels. They give a bound for any model.")
    ] = None,
    surrogate: Annotated[
        Path | None,
        Option(
            help="The second model that yours is compared with on --unlabelled: a certificate's "
            "folder, or a model that never saw --train. By default genbound trains one."
        ),
    ] = None,
    init: flags.Init = None,
    group: Annotated[
        str | None, Option(help="The column that says which rows belong together, as a patient id.")
    ] = None,
    delta: flags.Delta = 0.05,
    gamma: Annotated[
        float | None,
        Option(help="The margin for the column Uncapped. By default, the median margin."),
    ] = None,
    require: flags.Require = None,
    strict: Annotated[
        bool, Option("--strict", help="Exit with status 1 on any warning, or if --assume is given.")
    ] = False,
    tries: Annotated[int, Option(help="How many models you will compare on this data.")] = 1,
    tight: flags.Tight = False,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    out: Annotated[
        Path | None, flags.flag("Output", "Store a record in this folder, for verify.")
    ] = None,
    **options: Unpack[Options],
) -> Gated:
    """Bound a trained classifier's error, and show what makes each bound large."""
    report = genbound.analyze(**keywords(locals()))
    missed = missed_limit(report.verdict.value if report.verdict else None, require)
    if report.passed is False and not missed:
        missed = ["--strict was missed: there is a warning, an --assume, or no bound."]
    return Gated(report, missed)


@entry_point(without=("threshold", "positive"))
def norms(
    model: flags.Model,
    tight: flags.Tight = False,
    seed: flags.Seed = 0,
    device: flags.Device = "cpu",
    **options: Unpack[ModelOptions],
) -> object:
    """Prove how much each layer, and the whole network, can stretch a change in its input."""
    return genbound.operator_norms(**keywords(locals()))


def vc(
    widths: Annotated[
        list[int], Argument(help="The layers' widths from input to output, as in 784 256 10.")
    ],
    samples: Annotated[
        int | None, Option(help="Also bound a network that fits this many examples.")
    ] = None,
    no_bias: Annotated[bool, Option("--no-bias", help="The layers have no biases.")] = False,
    delta: flags.Delta = 0.05,
) -> object:
    """Bound the VC dimension of a dense ReLU network from its widths."""
    from genbound._analyze.result import vc_record

    return vc_record(widths, samples, delta, bias=not no_bias)
