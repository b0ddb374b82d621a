"""`genbound demo`."""

from genbound._base.errors import check_delta
from genbound._cli import options
from genbound._cli.output import emit

_NEW_ROWS = 600


def command(
    delta: options.Delta = 0.05,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    json: options.Json = None,
    html: options.Html = None,
    latex: options.Latex = None,
) -> None:
    """Train a small network on scikit-learn's digits, offline, and bound its error."""
    check_delta(delta)
    from dataclasses import replace

    import torch
    from sklearn.datasets import load_digits
    from sklearn.svm import SVC

    from genbound._analyze.analyze import analyze
    from genbound._certify.certify import certify
    from genbound._models.torch.devices import open_device
    from genbound._models.torch.zoo import build
    from genbound._results.result import Counts
    from genbound._train.loop import Settings, fit

    open_device(device)
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    x, y = torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    train, (new_rows, hidden) = (x[_NEW_ROWS:], y[_NEW_ROWS:]), (x[:_NEW_ROWS], y[:_NEW_ROWS])
    model, init = (build("mlp:64", (64,), 10, seed=seed) for _ in range(2))
    fit(model, *train, Settings(epochs=60, batch_size=64, lr=0.01, seed=seed))
    report = analyze(
        model,
        train,
        unlabelled=new_rows,
        surrogate=certify(SVC(C=10), train, seed=seed),
        init=init,
        delta=delta,
        seed=seed,
        device=device,
    )
    hidden_from_bounds = "no bound saw the new rows' labels, which only show the real error here"
    shown = replace(
        report,
        model="a 64-64-10 network on scikit-learn's digits",
        holdout=Counts(_NEW_ROWS, int((model(new_rows).argmax(1) != hidden).sum())),
        not_applicable=report.not_applicable | {"holdout": hidden_from_bounds},
    )
    emit(shown, json=json, html=html, latex=latex)
