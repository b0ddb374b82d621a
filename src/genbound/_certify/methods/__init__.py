"""The ways to a certificate. Each is a subclass of `Job`."""

from genbound._certify.job import Job
from genbound._certify.methods.compression import Compression
from genbound._certify.methods.holdout import HoldOut
from genbound._certify.methods.pac_bayes import OwnPosterior, PacBayes, Recursive, SingleDraw
from genbound._certify.methods.pick_to_learn import PickToLearn
from genbound._certify.recipe import Arch

METHODS: dict[str, type[Job]] = {
    kind.method: kind
    for kind in (HoldOut, PacBayes, SingleDraw, Compression, PickToLearn, Recursive)
}


def job_class(method: str, arch: str) -> type[Job]:
    """The class that certifies `arch` by `method`."""
    return OwnPosterior if arch == Arch.GAUSSIAN else METHODS[method]
