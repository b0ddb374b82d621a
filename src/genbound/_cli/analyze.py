"""`genbound analyze`."""

from pathlib import Path
from typing import Annotated, Unpack

from typer import Option

from genbound._base.options import Options, entry_point
from genbound._cli import options as shared
from genbound._cli.output import Gated, missed_limit


@entry_point()
def command(
    model: shared.Model,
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
    init: shared.Init = None,
    group: Annotated[
        str | None, Option(help="The column that says which rows belong together, as a patient id.")
    ] = None,
    delta: shared.Delta = 0.05,
    gamma: Annotated[
        float | None, Option(help="The margin for the uncapped values, in place of the median.")
    ] = None,
    require: shared.Require = None,
    strict: Annotated[
        bool, Option("--strict", help="Exit with status 1 on any warning, or if --assume is given.")
    ] = False,
    tries: shared.Tries = 1,
    tight: shared.Tight = False,
    seed: shared.Seed = 0,
    device: shared.Device = "cpu",
    out: shared.RecordFolder = None,
    **options: Unpack[Options],
) -> Gated:
    """Bound a trained classifier's error, and show what makes each bound large."""
    flags = {name: value for name, value in locals().items() if name != "options"}
    from genbound._analyze.analyze import analyze

    report = analyze(**flags, **options)
    missed = missed_limit(report.verdict.value if report.verdict else None, require)
    if report.passed is False and not missed:
        missed = ["--strict was missed: there is a warning, an --assume, or no bound."]
    return Gated(report, missed)
