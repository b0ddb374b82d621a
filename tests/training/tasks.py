"""Small tasks and independent reference values for the training tests."""

import torch
from torch import nn


def blobs(n, classes=2, size=8, seed=0, spread=0.35):
    """Gaussian clouds around the first `classes` unit vectors."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (n,), generator=generator)
    return torch.eye(size)[y] + spread * torch.randn(n, size, generator=generator), y


def error(model, x, y):
    logits = model(x)
    guesses = logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()
    return (guesses != y).float().mean().item()


def exact_norm(layer, shape):
    """The largest singular value of an affine module's Jacobian, differentiably."""
    basis = torch.eye(torch.Size(shape).numel()).reshape(-1, *shape)
    matrix = (layer(basis) - layer(torch.zeros(1, *shape))).flatten(1)
    return torch.linalg.matrix_norm(matrix, 2)


def conv_bn():
    """A convolution and a BatchNorm whose statistics and scales are far from 1, then a head."""
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1, bias=False),
        nn.BatchNorm2d(3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(3 * 5 * 5, 3),
    )
    model[1].running_var.copy_(torch.tensor([0.04, 0.5, 2.0]))
    model[1].weight.data.copy_(torch.tensor([1.5, -0.7, 0.3]))
    return model.eval()
