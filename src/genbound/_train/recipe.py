"""Training in memory with a named regulariser: what `train` and studies share."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from genbound._base.errors import InputError, argument, check_choice, check_positive, reraise
from genbound._models.torch import zoo
from genbound._network.margins import class_logits
from genbound._network.normalize import Normalize
from genbound._train.bound_loss import BOUNDS, BoundLoss
from genbound._train.loop import Loss, Settings, cross_entropy, fit
from genbound._train.regularizers import PENALTIES, SpectralPenalty, SpectralProjection
from genbound._train.robust import RobustLoss, fit_orthogonal
from genbound.theory._sharpness import SHARPNESS

REGULARIZERS = ("none", "l1", "l2", "spectral", "projection", "bound")
_STRENGTHS = {"l1": 1e-5, "l2": 1e-4, "spectral": 0.01, "projection": 1 / 16, "covering": 0.05}


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Settings):
    """A model and how to train it. Making one checks every value and runs nothing.

    `strength` multiplies the penalty; for `projection` it is one over the logit scale.
    """

    arch: str = "mlp"
    features: str | None = None
    no_bias: bool = False
    normalize: bool = False
    regularize: str = "none"
    strength: float | None = None
    penalty: str | None = None
    limit: float | None = None
    bound: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("regularizer", self.regularize, REGULARIZERS)
        if self.orthogonal and self.regularize != "none":
            raise InputError(
                f"The norms of an orthogonal network are fixed. Leave out {argument('regularize')}."
            )
        if self.strength is not None:
            check_positive("strength", self.strength, or_zero=self.regularize != "projection")
        if self.penalty is not None:
            check_choice("penalty", self.penalty, PENALTIES)
        if self.limit is not None:
            check_positive("limit", self.limit)
        if self.bound is not None:
            check_choice("bound", self.bound, BOUNDS)

    @property
    def orthogonal(self) -> bool:
        """Whether the architecture is one whose layers are kept orthogonal."""
        return zoo.parse(self.arch).family in zoo.ORTHOGONAL


def train_model(
    model: nn.Module,
    x: ArrayLike | Tensor,
    y: ArrayLike | Tensor,
    classes: int,
    recipe: TrainingRecipe,
    radius: float | None = None,
    **options: Any,
) -> list[float]:
    """Train the result of `build` in place, leave it on the CPU, and return each epoch's loss.

    With a `radius`, in the units of `x`, the loss is the robust one. `fit` gets the `options`.
    """
    inputs, labels = torch.as_tensor(x, dtype=torch.float32), torch.as_tensor(y, dtype=torch.int64)
    body = model.to(recipe.device)
    # The zoo puts fixed features and normalisation first. They are computed once, not each epoch.
    if fixed := (recipe.features is not None) + recipe.normalize:
        assert isinstance(model, nn.Sequential)
        front, body = model[:fixed], model[fixed:]
        with torch.no_grad():
            inputs = torch.cat([front(rows.to(recipe.device)) for rows in inputs.split(256)])
    if recipe.orthogonal:
        losses = fit_orthogonal(body, inputs, labels, radius or 0, recipe, **options)
    else:
        loss, projection = _objective(recipe, body, inputs, classes, radius)
        losses = fit(body, inputs, labels, recipe, loss=loss, after_step=projection, **options)
        if projection is not None and losses:
            projection(proven=True)
    model.cpu().eval()
    return losses


def usual_settings(arch: str, rows: int) -> dict[str, Any]:
    """How to optimise this architecture, where that differs from the defaults of `Settings`."""
    if zoo.parse(arch).family not in zoo.ORTHOGONAL:
        return {}
    # A step has a large cost that does not depend on the batch, so batches are large.
    batch_size = min(500, max(16, rows // 100))
    return {
        "epochs": 20,
        "batch_size": batch_size,
        "optimizer": "muon",
        "lr": 0.01,
        "schedule": "one-cycle",
    }


def build(recipe: TrainingRecipe, shape: tuple[int, ...], classes: int) -> nn.Module:
    """The recipe's untrained model, in eval mode, checked against the data's shape and classes."""
    model = zoo.build(
        recipe.arch,
        shape,
        classes,
        features=recipe.features,
        bias=not recipe.no_bias,
        normalize=Normalize() if recipe.normalize else None,
        seed=recipe.seed,
    )
    with reraise(f"{recipe.arch} does not run on examples of shape {shape}"), torch.no_grad():
        outputs = class_logits(model.float().eval()(torch.zeros(2, *shape))).shape[1]
    if outputs != classes:
        raise InputError(
            f"{recipe.arch} has {outputs} classes, but the data has {classes}. List all the labels "
            f"with {argument('classes')}, or change the model."
        )
    return model


def _objective(
    recipe: TrainingRecipe, model: nn.Module, x: Tensor, classes: int, radius: float | None
) -> tuple[Loss | None, SpectralProjection | None]:
    """The loss, unless it is plain cross-entropy, and the projection that follows each step."""
    shape, name, steps = tuple(x.shape[1:]), recipe.regularize, recipe.steps(len(x))
    if radius is not None:
        return RobustLoss(model, shape, radius, warmup=steps or 1), None
    if name == "none":
        return None, None
    if name == "bound":
        bound = recipe.bound or _usual_bound(recipe, classes)
        # Measured from zero, training wears the random start away, which would act as more noise.
        init = None if bound == SHARPNESS and not zoo.parse(recipe.arch).file else deepcopy(model)
        trade = _STRENGTHS.get(bound) if recipe.strength is None else recipe.strength
        return BoundLoss(
            model, shape, len(x), bound=bound, init=init, strength=trade, warmup=steps // 4
        ), None
    strength = _STRENGTHS[name] if recipe.strength is None else recipe.strength
    if name == "projection":
        held = SpectralProjection(model, shape, limit=recipe.limit or 1, logit_scale=1 / strength)
        return lambda x, y: cross_entropy(held.logit_scale * model(x), y), held
    penalty: Callable[[], Tensor]
    if name == "spectral":
        penalty = SpectralPenalty(
            model, shape, penalty=recipe.penalty or "sum", init=deepcopy(model)
        )
    else:
        penalty = _weight_penalty(model, torch.abs if name == "l1" else torch.square)
    return lambda x, y: cross_entropy(model(x), y) + strength * penalty(), None


def _usual_bound(recipe: TrainingRecipe, classes: int) -> str:
    """Sharpness where it can beat guessing on many classes: with at most one hidden layer."""
    if classes == 2:
        return "frobenius"
    arch = zoo.parse(recipe.arch)
    shallow = arch.family == "linear" or (arch.family == "mlp" and len(arch.widths or ()) == 1)
    return SHARPNESS if shallow and recipe.strength is None else "covering"


def _weight_penalty(model: nn.Module, size: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
    """The usual L1 or L2 penalty: on matrices and kernels as stored, not on biases or BatchNorm."""
    weights = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    return lambda: sum((size(weight).sum() for weight in weights), torch.zeros(()))
