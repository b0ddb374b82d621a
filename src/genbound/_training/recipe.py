"""Training in memory with a named regulariser: what `train` and studies share."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from genbound._base.errors import check_choice
from genbound._formats import zoo
from genbound._training.loop import Settings, check_positive, cross_entropy, fit

REGULARIZERS = ("none", "l1", "l2", "spectral", "projection", "bound")


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """A model and how to train it. Making one checks every value and runs nothing."""

    arch: str = "mlp"
    features: str | None = None
    no_bias: bool = False
    normalize: bool = False
    regularize: str = "none"
    strength: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        zoo.parse(self.arch)
        check_choice("regularizer", self.regularize, REGULARIZERS)
        if self.strength is not None:
            check_positive("strength", self.strength, or_zero=True)


class Trained(NamedTuple):
    """A trained model and its initialisation, both in eval mode on the CPU."""

    model: nn.Module
    init: nn.Module
    losses: list[float]


def train_arrays(
    x: ArrayLike | Tensor,
    y: ArrayLike | Tensor,
    classes: int,
    recipe: Recipe,
    *,
    after_epoch: Callable[[nn.Module, int, float], object] | None = None,
    progress: bool = True,
) -> Trained:
    """Build and train a model. `after_epoch(model, epochs, loss)` returns `True` to stop."""
    inputs, labels = torch.as_tensor(x, dtype=torch.float32), torch.as_tensor(y, dtype=torch.int64)
    model = zoo.build(
        recipe.arch,
        inputs.shape[1:],
        classes,
        features=recipe.features,
        bias=not recipe.no_bias,
        normalize=recipe.normalize,
        seed=recipe.seed,
    )
    init = copy.deepcopy(model).eval()
    losses = fit(
        model,
        inputs,
        labels,
        recipe,
        loss=lambda x, y: cross_entropy(model(x), y),
        after_epoch=after_epoch and (lambda epochs, loss: after_epoch(model, epochs, loss)),
        progress=progress,
    )
    return Trained(model.cpu(), init, losses)
