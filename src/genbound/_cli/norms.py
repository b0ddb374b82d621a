"""`genbound norms`."""

from typing import Unpack

from genbound._base.options import ModelOptions, entry_point
from genbound._cli import options as shared


@entry_point(without=("threshold", "positive"))
def command(
    model: shared.Model,
    tight: shared.Tight = False,
    seed: shared.Seed = 0,
    device: shared.Device = "cpu",
    **options: Unpack[ModelOptions],
) -> object:
    """Prove how much each layer, and the whole network, can stretch a change in its input."""
    from genbound._analyze.operator_norms import operator_norms

    return operator_norms(model, tight=tight, seed=seed, device=device, **options)
