"""Ordinary training, on the rows set aside to learn: for `holdout`, and for a learned prior."""

import math

from torch import Tensor, nn

from genbound._certify.task import Task
from genbound._training.loop import Settings, class_logits, fit

_EPOCHS = 10
_FEWEST_STEPS = 300


def learning_rate(network: nn.Module) -> float:
    """Adam's step, smaller where a unit sums many inputs."""
    fan_in = max((p[0].numel() for p in network.parameters() if p.ndim > 1), default=1)
    return min(0.03, 0.06 / math.sqrt(fan_in))


def learn_start(task: Task) -> None:
    """Train the starting network on the rows that learn, and store it as the new start."""
    part, network = task.split[0], task.start()
    x, y = task.inputs(part), task.stored.y[task.positions(part)]
    batch_size = min(256 if len(task.shape) == 1 else 128, max(32, len(y) // 16))
    settings = Settings(
        epochs=task.recipe.epochs or max(_EPOCHS, task.epochs(len(y), batch_size, _FEWEST_STEPS)),
        batch_size=batch_size,
        lr=learning_rate(network) * (0.1 if task.recipe.supplied else 1),
        weight_decay=0.05,
        schedule="one-cycle",
        seed=task.recipe.seed,
        device=str(task.device),
    )

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(class_logits(network(x)), y, label_smoothing=0.1)

    fit(network, x, y, settings, loss=loss, checkpoint=task.checkpoint("start"))
    task.keep_start(network)
