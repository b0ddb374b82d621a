"""Provable bounds on the error of a trained classifier."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from genbound._base.errors import InputError
from genbound._base.version import __version__

# Each name is imported on first use, so that the command starts without loading torch.
_HOMES = {
    "BoundLoss": "_training.bound_loss",
    "Certificate": "_certify.certificate",
    "Norms": "_results.norms",
    "Normalize": "_network.normalize",
    "Report": "_results.report",
    "SpectralPenalty": "_training.penalty",
    "SpectralProjection": "_training.projection",
    "Tracker": "_training.tracker",
    "analyze": "_analysis.analyze",
    "certify": "_certify.certify",
    "load": "_load",
    "measures": "_measures.measures",
    "operator_norms": "_analysis.operator_norms",
    "study": "_studies.study",
    "train": "_training.train",
    "verify": "_certify.verify",
}


def __getattr__(name: str) -> Any:
    if name == "theory":
        return import_module("genbound.theory")
    if name not in _HOMES:
        raise AttributeError(f"module 'genbound' has no attribute {name!r}")
    return getattr(import_module(f"genbound.{_HOMES[name]}"), name)
