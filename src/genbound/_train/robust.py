"""Training for certified robustness: the loss, and the trainer of orthogonal networks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from genbound._base.errors import InputError, check_count, check_positive
from genbound._models.torch.zoo import shift_kernel
from genbound._network.layers import last_rows
from genbound._network.margins import class_logits
from genbound._train.loop import Settings, are_photographs, augment, fit, mirror_keeps_class
from genbound._train.regularizers import LiveNetwork, check_logits, logs
from genbound.theory._complexity import log_lipschitz

_OVERSHOOT = 1.17
"""The loss asks for a little more than the radius, so that unseen rows reach the radius too."""
_TEMPERATURE = 0.027
"""How softly it asks, as a share of a typical input's distance from the mean input."""
_LAST_POWER = 0.25
"""The exponent q that the generalised cross-entropy ends at."""
_SPREAD = 0.25
"""The standard deviation that inputs are scaled to in training. The learning rate suits it."""


def robust_cross_entropy(
    logits: Tensor, x: Tensor, y: Tensor, rows: Tensor, radius: float, progress: float
) -> Tensor:
    """Cross-entropy on how far each row's certified distance to each class falls short of `radius`.

    The distance between two of the `rows` is the Lipschitz constant of the difference of their
    logits. As `progress` goes from 0 to 1, the loss turns into the bounded cross-entropy of Zhang
    and Sabuncu (2018), which spends less effort on rows that are out of reach.
    """
    logits, label = class_logits(logits), y[:, None]
    constants = torch.cdist(rows, rows)[y].clamp_min(1e-12).scatter(1, label, 1.0)
    distances = (logits.gather(1, label) - logits) / constants
    # The radius stands in where a batch has no spread, as one of a single row has none.
    spread = float(x.detach().var(0, correction=0).sum().sqrt()) or radius or 1.0
    shortfalls = (_OVERSHOOT * radius - distances).scatter(1, label, 0.0)
    losses = functional.cross_entropy(shortfalls / (_TEMPERATURE * spread), y, reduction="none")
    power = _LAST_POWER * progress
    return (-torch.expm1(-power * losses) / power if power else losses).mean()


class RobustLoss:
    """A loss that trains for a small `robust-error[radius]`: `loss = criterion(x, y)`.

    It divides each row's margins by an estimate of their Lipschitz constants, and pushes the
    resulting distances past `radius`. It proves nothing itself: `holdout` does.

    Args:
        model: The module being trained. It must have a Lipschitz bound and end in a dense layer.
        input_shape: The shape of one example, without the batch axis.
        radius: An ℓ₂ distance between inputs, as the module takes them.
        warmup: The number of steps over which the loss comes to give less weight to rows that are
            far from being certified. The length of the whole run is a good choice.

    Examples:
        >>> model = nn.Linear(1, 2, bias=False)
        >>> _ = model.weight.data.copy_(torch.tensor([[-1.0], [1.0]]))
        >>> x, y = torch.tensor([[1.5], [-1.5]]), torch.tensor([1, 0])
        >>> bool(RobustLoss(model, (1,), 1.0)(x, y) < RobustLoss(model, (1,), 2.0)(x, y))
        True
    """

    def __init__(
        self, model: nn.Module, input_shape: Sequence[int], radius: float, *, warmup: int = 500
    ) -> None:
        self._radius = check_positive("radius", radius)
        self._warmup = check_count("warmup", warmup, 1, 10**15)
        self._model, self._live, self._steps = model, LiveNetwork(model, input_shape), 0
        with self._live.up_to_date(), torch.no_grad():
            network = self._live.network()
        check_logits(network)
        if network.stages:
            raise InputError(
                "The model normalises each example first, and that step has no Lipschitz constant. "
                "Take it out of the model."
            )
        if last_rows(network, self._live.graph) is None:
            raise InputError("Training for a radius needs a model that ends in a dense layer.")

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """The loss on a batch of inputs and their output indices."""
        logits, live = self._model(x), self._live
        self._steps += torch.is_grad_enabled()
        with live.up_to_date():
            network = live.network()
            head = last_rows(network, live.graph)
            assert head is not None
            log_norms = logs(live.norm_estimates(live.layers(network), passes=2))
            before_head = log_lipschitz(live.graph, functional.pad(log_norms[:-1], (0, 1)), torch)
            rows, progress = head[0] * before_head.exp(), min(1, self._steps / self._warmup)
            return robust_cross_entropy(
                logits.float(), x.float(), y.long(), rows, self._radius, progress
            )


def fit_orthogonal(
    network: nn.Module, x: Tensor, y: Tensor, radius: float, settings: Settings, **options: Any
) -> list[float]:
    """Train one of the zoo's orthogonal networks in place by `fit`, which gets the `options`.

    Its layers stay plain ones, and get their new weights at the end. Photographs are shifted and
    mirrored at random if the network is convolutional.
    """
    # Only the biases depend on the inputs' units, so the same settings serve bytes and floats.
    unit = float(x[:: 1 + len(x) // 4096].var(0).mean().sqrt().nan_to_num()) / _SPREAD or 1.0
    parts = list(network.to(settings.device).children())
    twins: dict[Any, _Reparametrized] = {
        part: _Reparametrized(part, unit, orthogonal=part is not parts[-1])
        for part in parts
        if isinstance(part, nn.Linear | nn.Conv2d)
    }
    model = nn.Sequential(*(twins.get(part, part) for part in parts))
    head = list(twins.values())[-1]
    steps, done = settings.steps(len(x)), 0

    def loss(x: Tensor, y: Tensor) -> Tensor:
        nonlocal done
        done += 1
        logits = model(x / unit) * unit
        return robust_cross_entropy(logits, x, y, head.weight, radius, done / steps)

    if isinstance(parts[0], nn.Conv2d) and are_photographs(x):
        options["augment"] = partial(augment, mirror=mirror_keeps_class(x.cpu(), y.cpu()))
    if losses := fit(model, x, y, settings, loss=loss, **options):
        for layer, twin in twins.items():
            twin.store_in(layer)
    return losses


class _Reparametrized(nn.Module):
    """A layer in training, with a free matrix that is made orthogonal at each call.

    It subtracts the running mean of its inputs. That changes no Lipschitz constant, ends up in the
    bias, and makes training several times faster. A 3 × 3 convolution of the zoo runs as its two
    factors, a shift and a 1 × 1 convolution, which is a ninth of the work.
    """

    mean: Tensor
    shift: Tensor | None

    def __init__(self, layer: nn.Linear | nn.Conv2d, unit: float, *, orthogonal: bool) -> None:
        super().__init__()
        weight, self.unit, self.orthogonal = layer.weight.detach(), unit, orthogonal
        self.convolution, shift = None, None
        if weight.shape[2:] == (3, 3):
            shift = shift_kernel(weight.shape[1]).to(weight)
            weight = weight.sum((2, 3), keepdim=True)
        if isinstance(layer, nn.Conv2d):
            padding = layer.padding if shift is None else 0
            self.convolution = partial(functional.conv2d, stride=layer.stride, padding=padding)
        self.shape = weight.shape
        self.weight = nn.Parameter(weight.flatten(1).clone())
        self.bias = None if layer.bias is None else nn.Parameter(layer.bias.detach() / unit)
        self.register_buffer("shift", shift)
        self.register_buffer("mean", weight.new_zeros(weight.shape[1]))
        self.batches = 0

    def forward(self, x: Tensor) -> Tensor:
        if self.shift is not None:
            x = functional.conv2d(x, self.shift, padding=1, groups=len(self.shift))
        self.batches += 1
        mean = x.detach().mean([0, *range(2, x.ndim)])
        self.mean.lerp_(mean, max(0.1, 1 / self.batches))
        return (self.convolution or functional.linear)(x, *self._weights(self.weight))

    @torch.no_grad()
    def store_in(self, layer: nn.Linear | nn.Conv2d) -> None:
        """Give the plain layer the weights that make it compute the same, in the data's units."""
        weight, bias = self._weights(self.weight.double())
        layer.weight.copy_(weight if self.shift is None else weight * self.shift[:, 0])
        if layer.bias is not None and bias is not None:
            layer.bias.copy_(bias * self.unit)

    def _weights(self, matrix: Tensor) -> tuple[Tensor, Tensor | None]:
        weight = (orthogonalize(matrix) if self.orthogonal else matrix).reshape(self.shape)
        if self.bias is None:
            return weight, None
        per_channel = weight.reshape(*self.shape[:2], -1).sum(2)
        return weight, self.bias - per_channel @ self.mean.to(weight)


def orthogonalize(matrix: Tensor) -> Tensor:
    """The rows made orthonormal by Gram–Schmidt, or the columns if those are fewer."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    result: Tensor = _OrthonormalRows.apply(matrix)  # type: ignore[no-untyped-call]
    return result


class _OrthonormalRows(torch.autograd.Function):
    """Q = L⁻¹W for the Cholesky factor L of WWᵀ (Hu, Leino, Wang and Fredrikson 2024).

    The gradient in closed form takes three matrix products, which is quicker than autograd's.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        factor = torch.linalg.cholesky_ex(matrix @ matrix.T).L
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        rows: Tensor = inverse @ matrix
        ctx.save_for_backward(inverse, rows)
        return rows

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (inverse, rows), (gradient,) = ctx.saved_tensors, gradients
        along = gradient @ rows.T
        result: Tensor = inverse.T @ (gradient - (along.tril() + along.tril(-1).T) @ rows)
        return result
