"""Provable bounds on the error of a trained classifier."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from genbound._base.errors import InputError
from genbound._base.version import __version__

if TYPE_CHECKING:
    from genbound import theory
    from genbound._analyze.analyze import analyze
    from genbound._analyze.operator_norms import operator_norms
    from genbound._analyze.profile import profile
    from genbound._analyze.result import Norms, Report
    from genbound._analyze.tracker import Tracker
    from genbound._certify.certificate import Certificate
    from genbound._certify.certify import certify
    from genbound._holdout.holdout import holdout
    from genbound._holdout.metrics import Loss
    from genbound._holdout.plan import Plan, plan
    from genbound._holdout.result import Holdout
    from genbound._network.normalize import Normalize
    from genbound._results.verification import Verification
    from genbound._study.measures import measures
    from genbound._study.result import Measures, Study
    from genbound._study.study import study
    from genbound._train.bound_loss import BoundLoss
    from genbound._train.regularizers import SpectralPenalty, SpectralProjection
    from genbound._train.result import Training
    from genbound._train.train import train
    from genbound._verify import load, verify
    from genbound.theory._guarantee import Guarantee

__all__ = [
    "BoundLoss",
    "Certificate",
    "Guarantee",
    "Holdout",
    "InputError",
    "Loss",
    "Measures",
    "Normalize",
    "Norms",
    "Plan",
    "Report",
    "SpectralPenalty",
    "SpectralProjection",
    "Study",
    "Tracker",
    "Training",
    "Verification",
    "__version__",
    "analyze",
    "certify",
    "holdout",
    "load",
    "measures",
    "operator_norms",
    "plan",
    "profile",
    "study",
    "theory",
    "train",
    "verify",
]

# Each name is imported on first use, so that the command starts without loading torch.
_HOMES = {
    "BoundLoss": "_train.bound_loss",
    "Certificate": "_certify.certificate",
    "Guarantee": "theory._guarantee",
    "Holdout": "_holdout.result",
    "Loss": "_holdout.metrics",
    "Measures": "_study.result",
    "Normalize": "_network.normalize",
    "Norms": "_analyze.result",
    "Plan": "_holdout.plan",
    "Report": "_analyze.result",
    "SpectralPenalty": "_train.regularizers",
    "SpectralProjection": "_train.regularizers",
    "Study": "_study.result",
    "Tracker": "_analyze.tracker",
    "Training": "_train.result",
    "Verification": "_results.verification",
    "analyze": "_analyze.analyze",
    "certify": "_certify.certify",
    "holdout": "_holdout.holdout",
    "load": "_verify",
    "measures": "_study.measures",
    "operator_norms": "_analyze.operator_norms",
    "plan": "_holdout.plan",
    "profile": "_analyze.profile",
    "study": "_study.study",
    "train": "_train.train",
    "verify": "_verify",
}


def __getattr__(name: str) -> Any:
    if name == "theory":
        return import_module("genbound.theory")
    if name not in _HOMES:
        raise AttributeError(f"module 'genbound' has no attribute {name!r}")
    return getattr(import_module(f"genbound.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
