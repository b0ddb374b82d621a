"""`genbound demo`: a bound without test labels, and a check of it against labels kept hidden."""

from dataclasses import dataclass, replace

import torch
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from genbound._analyze.analyze import analyze
from genbound._analyze.result import Report
from genbound._base.errors import check_delta
from genbound._base.notes import Note
from genbound._certify.certify import certify
from genbound._models.torch.zoo import build
from genbound._results import numbers
from genbound._results.page import Page, Section
from genbound._results.result import Counts
from genbound._train.loop import Settings, fit

_NEW_ROWS = 600
_ASSUMED = (
    Note("iid-demo", "The images were drawn independently, from the source of future images."),
    Note("unseen-demo", "Neither model was trained or tuned on the rows that test it."),
)


def demo(delta: float, seed: int) -> Report:
    """Train a small network on scikit-learn's digits, and analyse it."""
    check_delta(delta)
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    x, y = torch.tensor(pixels / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    train, (new_rows, hidden) = (x[_NEW_ROWS:], y[_NEW_ROWS:]), (x[:_NEW_ROWS], y[:_NEW_ROWS])
    model, init = (build("mlp:64", (64,), 10, seed=seed) for _ in range(2))
    fit(model, *train, Settings(epochs=60, batch_size=64, lr=0.01, seed=seed))
    surrogate = certify(SVC(C=10), train, seed=seed)
    report = analyze(
        model, train, unlabelled=new_rows, surrogate=surrogate, init=init, delta=delta, seed=seed
    )
    hidden_from_bounds = "the new images' labels were hidden from every bound"
    return replace(
        _Explained(**vars(report)),
        model="a 64-64-10 network on scikit-learn's digits",
        holdout=Counts(_NEW_ROWS, int((model(new_rows).argmax(1) != hidden).sum())),
        not_applicable=report.not_applicable | {"holdout": hidden_from_bounds},
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class _Explained(Report):
    """The report, with a terminal screen for someone who has not read the manual."""

    def _page(self) -> Page:
        assert self.train and self.holdout and self.surrogate
        page, terms = super()._page(), self.bounds["disagreement"].terms
        proof = [
            f"A second model learned from some of the training images, and was tested on the other "
            f"{self.surrogate.n:,}.",
            f"The two models answer differently on {terms['disagreements']:.0f} of {_NEW_ROWS} new "
            "images, which need no labels.",
            "The network can be wrong only where the second model is wrong, or where the two "
            "differ. The bound adds those two rates, each with room for bad luck.",
        ]
        remark = "The textbook bounds, which use only the training images, prove nothing here."
        vacuous = all(x.vacuous for name, x in self.bounds.items() if name != "disagreement")
        steps = [
            ("To see every bound with its figures", "genbound demo --html demo.html"),
            (
                "To bound your own model, from a table of its answers on labelled test rows",
                "genbound holdout answers.csv --label truth --prediction answer",
            ),
        ]
        return replace(
            page,
            summary=[
                f"This demo trained a small neural network on {self.train.n:,} images of "
                "handwritten digits. genbound then proved how often, at most, it misreads a new "
                "image, without using any test labels.",
                f"As a check, the network misread {self.holdout.errors} of {_NEW_ROWS} images "
                f"whose labels were kept hidden ({numbers.rate(self.holdout.errors, _NEW_ROWS)}).",
            ],
            sections=[
                Section(
                    title="How that was proved",
                    items=proof,
                    remarks=[remark] if vacuous else [],
                    shown="terminal",
                ),
                Section(title="What to try next", commands=steps, shown="terminal"),
                *(replace(x, shown="page") for x in page.part("everywhere", "page")),
                *page.part("appendix"),
            ],
            assumptions=_ASSUMED,
        )
