"""Per-example normalisation of the input, as a module."""

from torch import Tensor, nn


class Normalize(nn.Module):
    """Centre each example on its own mean and scale it to Euclidean norm 1.

    It has no weights, so as a model's first operation it is part of the data, and `analyze`
    measures input norms after it. A constant example becomes zero.

    Examples:
        >>> import torch
        >>> Normalize()(torch.tensor([[1.0, 1.0, 3.0, 3.0]]))
        tensor([[-0.5000, -0.5000,  0.5000,  0.5000]])
    """

    def forward(self, x: Tensor) -> Tensor:
        """Normalise a batch, keeping its shape."""
        axes = tuple(range(1, x.ndim))
        centred = x - x.mean(axes, keepdim=True)
        return centred / centred.square().sum(axes, keepdim=True).clamp_min(1e-12).sqrt()
