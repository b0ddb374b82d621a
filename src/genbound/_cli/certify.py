"""`genbound certify`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from genbound._base.errors import InputError
from genbound._certify import names
from genbound._cli import options
from genbound._cli.output import check_require, emit, gate

_METHOD, _MODEL = "Method", "Model"


def command(
    train: Annotated[Path, Option(help="The data to learn from and to certify on.")],
    out: Annotated[Path, Option(help="The certificate's folder. A killed run resumes from it.")],
    method: Annotated[
        str | None,
        Option(
            help="holdout, pac-bayes, single-draw, compression, pick-to-learn or recursive.",
            rich_help_panel=_METHOD,
        ),
    ] = None,
    prior_fraction: Annotated[
        float, Option(help="The share of rows that train a prior.", rich_help_panel=_METHOD)
    ] = 0.0,
    epochs: Annotated[
        int | None, Option(help="Epochs in each spell of training.", rich_help_panel=_METHOD)
    ] = None,
    passes: Annotated[
        int | None, Option(help="Monte Carlo passes over the rows.", rich_help_panel=_METHOD)
    ] = None,
    tries: Annotated[
        int, Option(help="Pay for keeping the best of so many runs.", rich_help_panel=_METHOD)
    ] = 1,
    arch: Annotated[
        str | None,
        Option(
            help="linear, mlp, mlp:600,600, cnn, photonet, file.py:factory, trees or kernel.",
            rich_help_panel=_MODEL,
        ),
    ] = None,
    features: Annotated[
        str | None,
        Option(
            help="gabor, scattering, colour, random, none, or a backbone: hf:NAME or a folder.",
            rich_help_panel=_MODEL,
        ),
    ] = None,
    no_bias: options.NoBias = False,
    prior: Annotated[
        Path | None,
        Option(help="A model to start from, which never saw the data.", rich_help_panel=_MODEL),
    ] = None,
    near: Annotated[
        Path | None,
        Option(help="A trained model to certify a neighbour of.", rich_help_panel=_MODEL),
    ] = None,
    init: options.Init = None,
    trust: options.Trust = False,
    test: Annotated[
        Path | None, Option(help="Data to measure on. It never enters the certificate.")
    ] = None,
    label: options.Label = None,
    encoding: options.Encoding = None,
    classes: options.Classes = None,
    layout: options.Layout = None,
    scale: options.Scale = None,
    mean: options.Mean = None,
    std: options.Std = None,
    delta: options.Delta = 0.05,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    require: options.Require = None,
    json: options.Json = None,
    html: options.Html = None,
    latex: options.Latex = None,
) -> None:
    """Train a model together with a small, true bound on its error."""
    check_require(require)
    _check_apart(out, json, html, latex)
    from genbound._certify.certify import certify

    certificate = certify(
        train=train,
        out=out,
        method=method,
        prior_fraction=prior_fraction,
        epochs=epochs,
        passes=passes,
        tries=tries,
        arch=arch,
        features=features,
        no_bias=no_bias,
        prior=prior,
        near=near,
        init=init,
        trust=trust,
        test=test,
        label=label,
        encoding=encoding,
        classes=classes,
        layout=layout,
        scale=scale,
        mean=mean,
        std=std,
        delta=delta,
        seed=seed,
        device=device,
    )
    emit(certificate, json=json, html=html, latex=latex)
    gate(certificate.value, require)


def _check_apart(out: Path, json: str | None, *pages: Path | None) -> None:
    """Refuse a view that would take the place of the certificate's folder, or of a file in it."""
    folder = Path(os.path.realpath(out.expanduser()))
    for path in filter(None, (None if json == "-" else json, *pages)):
        target = Path(os.path.realpath(Path(path).expanduser()))
        # The JSON that is asked for is certificate.json itself, so it may stand there.
        own = (*names.ARTEFACTS, names.RESUME, *([] if path is json else [names.CERTIFICATE]))
        if folder.is_relative_to(target) or any(target.is_relative_to(folder / x) for x in own):
            raise InputError(
                f"Cannot write {path}: the certificate in {out} needs that name. Choose another."
            )
