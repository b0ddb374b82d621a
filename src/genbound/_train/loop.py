"""The one training loop, which `train`, `certify` and studies all run, and its augmentation."""

import io
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from genbound._base.errors import (
    InputError,
    argument,
    check_choice,
    check_count,
    check_positive,
    reraise,
)
from genbound._base.files import write_file
from genbound._base.progress import track
from genbound._models.model import seeded
from genbound._models.torch.module import open_device
from genbound._models.torch.zoo import LOGIT_SCALE, LONGEST_SIDE
from genbound._network.margins import class_logits

Loss = Callable[[Tensor, Tensor], Tensor]
OPTIMIZERS = ("adam", "adamw", "sgd", "muon")
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "one-cycle": lambda done: min(0.04 + 4.8 * done, (1 - done) / 0.8),
}
_MUON_RATE = 30  # Muon's learning rate over that of AdamW beside it.


class DivergedError(InputError):
    """The loss or a weight stopped being finite."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How to optimise. `momentum` is SGD's.

    `weight_decay` is decoupled under both `adam` and `adamw`, which differ only in `usual_decay`.
    """

    epochs: int = 10
    batch_size: int = 128
    optimizer: str = "adam"
    lr: float = 1e-3
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: str = "cosine"
    seed: int = 0
    device: str = "cpu"

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_count("epochs", self.epochs, 0, 10**9)
        check_count("batch_size", self.batch_size, 1, 10**12)
        check_count("seed", self.seed, 0, 2**64 - 1)
        check_positive("lr", self.lr)
        check_positive("weight_decay", self.weight_decay, or_zero=True)
        if not 0 <= self.momentum < 1:
            raise InputError(f"momentum must be at least 0 and below 1, not {self.momentum!r}.")
        open_device(self.device)

    def steps(self, rows: int) -> int:
        """The number of steps in a run on this many rows."""
        return self.epochs * math.ceil(rows / self.batch_size)


def usual_decay(optimizer: str) -> float:
    """The weight decay where the user gives none: PyTorch's default for this optimiser."""
    return 0.01 if optimizer == "adamw" else 0.0


class SavedProgress:
    """Keeps a run's progress in `file`, if there is one, for a later run on the same `inputs`."""

    def __init__(self, file: Path | None, inputs: list[Any]) -> None:
        self._file, as_array = file, partial(Tensor.numpy, force=True)
        self._identity = file and joblib.hash(tree_map_only(Tensor, as_array, inputs))

    def load(self) -> dict[str, Any]:
        """What such a run saved last, or nothing."""
        if self._file is None or not self._file.is_file():
            return {}
        with reraise(f"Cannot resume from {self._file}; remove it to start afresh"):
            state = torch.load(self._file, map_location="cpu", weights_only=True)
            return state if state["identity"] == self._identity else {}

    def save(self, **state: Any) -> None:
        if self._file is not None:
            torch.save({"identity": self._identity, **state}, content := io.BytesIO())
            write_file(self._file, content.getvalue())


def fit(
    module: nn.Module,
    x: Tensor,
    y: Tensor,
    settings: Settings,
    *,
    loss: Loss | None = None,
    groups: Iterable[dict[str, Any]] | None = None,
    augment: Callable[[Tensor], Tensor] | None = None,
    after_step: Callable[[], object] | None = None,
    stop_loss: float | None = None,
    checkpoint: Path | None = None,
    description: str = "Training",
) -> list[float]:
    """Train `module` in place, leave it in eval mode on the device, and return each epoch's loss.

    Args:
        module: Holds all that is learned.
        loss: `loss(x, y)` runs the module on a batch and gives a scalar. Cross-entropy if left out.
        groups: The optimiser's parameter groups, each with its own `lr` or `weight_decay` if
            wanted. All trainable parameters if left out.
        augment: Applied to each batch of `x`. It and the loss may draw from torch's global
            generators, which are seeded here and put back afterwards.
        stop_loss: Training ends once an epoch's mean loss is at most this.
        checkpoint: Written after each epoch, and left for the caller to remove. It is resumed only
            by a call with the same starting weights, data, settings and `description`, so name
            there whatever else sets the loss.
    """
    device = torch.device(settings.device)
    saved = SavedProgress(checkpoint, [f"{description} {settings}", x, y, module.state_dict()])
    module.to(device)
    x, y = x.to(device), y.to(device)
    optimizer = _optimizer(module, groups, settings)
    rates = [group["lr"] for group in optimizer.param_groups]
    history: list[float] = []
    if state := saved.load():
        module.load_state_dict(state["module"])
        optimizer.load_state_dict(state["optimizer"])
        history = state["history"]
    # Batches of near-equal size: a last batch of one row would break BatchNorm.
    batches = math.ceil(len(x) / settings.batch_size)
    steps = settings.steps(len(x))
    counter = track(range(len(history) * batches, steps), description)

    for epoch in range(len(history), settings.epochs):
        # A stream for each epoch makes a resumed run equal an unbroken one.
        stream = np.random.SeedSequence([settings.seed, epoch]).generate_state(1)[0]
        with seeded(int(stream), device), torch.enable_grad():
            module.train()
            order, total = torch.randperm(len(x)).to(device), torch.zeros((), device=device)
            for rows, step in zip(order.tensor_split(batches), counter, strict=False):
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * SCHEDULES[settings.schedule](step / steps)
                inputs = x[rows] if augment is None else augment(x[rows])
                value = loss(inputs, y[rows]) if loss else cross_entropy(module(inputs), y[rows])
                optimizer.zero_grad()
                value.backward()
                optimizer.step()
                total += value.detach() * len(rows)
                if after_step is not None:
                    after_step()
        history.append(total.item() / len(x))
        if not (total.isfinite() and all(p.isfinite().all() for p in module.parameters())):
            raise DivergedError(
                f"Training diverged in epoch {epoch + 1}: the loss or a weight is no longer "
                "finite. Lower the learning rate, or scale the inputs to about 1 with "
                f"{argument('scale')}."
            )
        saved.save(history=history, module=module.state_dict(), optimizer=optimizer.state_dict())
        if stop_loss is not None and history[-1] <= stop_loss:
            break
    optimizer.zero_grad()
    module.eval()
    return history


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """The mean cross-entropy. One output f stands for the logits (0, f)."""
    return functional.cross_entropy(class_logits(logits), y)


def _optimizer(
    module: nn.Module, groups: Iterable[dict[str, Any]] | None, settings: Settings
) -> torch.optim.Optimizer:
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError("The model has no parameters to train.")
    groups = groups or [{"params": trainable}]
    if settings.optimizer == "sgd":
        return torch.optim.SGD(
            groups, settings.lr, settings.momentum, weight_decay=settings.weight_decay
        )
    kind = _Muon if settings.optimizer == "muon" else torch.optim.AdamW
    return kind(groups, settings.lr, weight_decay=settings.weight_decay, fused=True)


class _Muon(torch.optim.AdamW):
    """Muon (Jordan et al. 2024) for every matrix but the last one, and AdamW for the rest.

    Muon steps along the momentum with its singular values evened out. torch's own version does
    that in bfloat16, which most processors run many times more slowly than float32.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        matrices = [
            (x, group) for group in self.param_groups for x in group["params"] if x.ndim > 1
        ]
        for weight, group in matrices[:-1]:
            if weight.grad is None:
                continue
            # AdamW passes over a parameter that has no gradient.
            gradient, weight.grad = weight.grad, None
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            update = gradient.lerp(momentum.lerp_(gradient, 0.1), 0.9).flatten(1)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(_newton_schulz(update).reshape_as(weight), alpha=_MUON_RATE * group["lr"])
        return super().step(closure)


def _newton_schulz(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by three steps of Muon's polynomial."""
    if len(matrix) > matrix.shape[1]:
        return _newton_schulz(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-30)
    for _ in range(3):
        gram = matrix @ matrix.T
        terms = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, terms, matrix, beta=3.4445)
    return matrix


_LOOKED_AT = 8000
_FLAT_SHARE = 0.25
_LOPSIDED_SHARE = 0.03

_MOST_EPOCHS = 30
_PIXELS_SEEN = 16 * 40_000 * 32 * 32
"""Sixteen passes over CIFAR-10's learning rows, which two cores do in under half an hour."""
_PHOTONET = Settings(optimizer="sgd", lr=0.3, momentum=0.85, schedule="one-cycle")
_PHOTONET_DECAY = 8e-4
_PHOTONET_BOOSTS = {"conv": 1, "norm": 64, "fc": LOGIT_SCALE**2}
"""BatchNorm's shifts learn faster, and the last layer as if its outputs were scaled down."""


def are_photographs(x: Tensor) -> bool:
    """Whether these images lack the blank background of digits, glyphs and cut-outs."""
    flat = (x[..., 1:] == x[..., :-1]).all(1)
    return float(flat.float().mean()) < _FLAT_SHARE


def mirror_keeps_class(x: Tensor, y: Tensor) -> bool:
    """Whether each class looks on average like its mirror image, as cats do and digits do not.

    Edge maps are split into a part that a mirror keeps and a part that it negates. The second must
    tell the classes apart far less than the first does.
    """
    grey = functional.adaptive_avg_pool2d(x[:_LOOKED_AT].mean(1, keepdim=True), 32)
    y = y[:_LOOKED_AT]
    own, mirrored = _edge_map(grey), _edge_map(grey.flip(-1))
    return _class_spread(own - mirrored, y) <= _LOPSIDED_SHARE * _class_spread(own + mirrored, y)


def _edge_map(grey: Tensor) -> Tensor:
    """How strong the edges of each diagonal direction are, on a coarse grid."""
    falling = grey[..., 1:, 1:] - grey[..., :-1, :-1]
    rising = grey[..., 1:, :-1] - grey[..., :-1, 1:]
    edges = functional.adaptive_avg_pool2d(torch.cat([falling, rising], 1).abs(), 6)
    return functional.normalize(edges.flatten(1), dim=1)


def _class_spread(rows: Tensor, y: Tensor) -> float:
    """The sum of squares between the classes' means, less a generous share for chance."""
    rows, counts = rows - rows.mean(0), y.bincount()
    sums = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, y, rows)
    between = (sums.square().sum(1) / counts.clamp_min(1)).sum()
    return float(between - 1.5 * (counts.count_nonzero() - 1) * rows.square().sum(1).mean())


def augment(x: Tensor, mirror: bool) -> Tensor:
    """Shift each image by up to a sixteenth of its size and, if asked, mirror half of them."""
    n, _, height, width = x.shape
    reach = max(1, min(height, width) // 16)
    padded = functional.pad(x, (reach,) * 4, "reflect")
    down, across = torch.randint(2 * reach + 1, (2, n), device=x.device)
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    x = windows[torch.arange(n, device=x.device), :, down, across]
    if mirror:
        x = torch.where(torch.rand(n, 1, 1, 1, device=x.device) < 0.5, x.flip(-1), x)
    return x.contiguous(memory_format=torch.channels_last)


def photonet_epochs(x: Tensor) -> int:
    """As many passes over these images as are useful and affordable."""
    pixels = min(x[0, 0].numel(), LONGEST_SIDE**2)
    return min(_MOST_EPOCHS, math.ceil(_PIXELS_SEEN / (len(x) * pixels)))


def fit_photonet(
    network: nn.Module, x: Tensor, y: Tensor, *, epochs: int, seed: int, checkpoint: Path | None
) -> None:
    """Train a `photonet` in place, on the device of `x`, by one cycle of SGD with augmentation."""
    learned = [(name, p) for name, p in network.named_parameters() if p.requires_grad]
    groups = [
        {
            "params": [parameter for name, parameter in learned if name.startswith(kind)],
            "lr": _PHOTONET.lr * boost,
            "weight_decay": _PHOTONET_DECAY / boost,
            "nesterov": True,
        }
        for kind, boost in _PHOTONET_BOOSTS.items()
    ]
    fit(
        network,
        x,
        y,
        replace(_PHOTONET, epochs=epochs, seed=seed, device=str(x.device)),
        loss=lambda x, y: functional.cross_entropy(network(x), y, label_smoothing=0.2),
        groups=groups,
        augment=partial(augment, mirror=mirror_keeps_class(x.cpu(), y.cpu())),
        checkpoint=checkpoint,
    )
