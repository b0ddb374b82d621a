"""Small tasks and independent reference values for the training tests."""

import copy
from contextlib import contextmanager

import torch
from torch import nn

from genbound._train.train import build, train_model


def trained(x, y, classes, recipe, radius=None):
    """A new model that has been trained by the recipe, and its initialisation."""
    model = build(recipe, tuple(x.shape[1:]), classes)
    init = copy.deepcopy(model)
    train_model(model, x, y, classes, recipe, radius)
    return model, init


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


class MergingAdapter(nn.Linear):
    """A low-rank adapter that is added into its frozen weight for as long as it is in eval mode."""

    def __init__(self):
        super().__init__(5, 3)
        self.weight.requires_grad_(False)
        self.up, self.down = nn.Parameter(torch.randn(3, 2)), nn.Parameter(torch.randn(2, 5))
        self.merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.merged = not mode
            self.weight.data += (self.up @ self.down).detach() * (1 if self.merged else -1)
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


@contextmanager
def unchanged(model):
    """Fail if the block changes the model's tensors, gradients, modes or hooks, or torch's seed."""

    def tensors():
        gradients = {name: x.grad for name, x in model.named_parameters()}
        return copy.deepcopy([model.state_dict(), gradients, torch.get_rng_state()])

    def settings():
        flags = [(id(x), x.requires_grad) for x in model.parameters()]
        parts = [vars(part).items() for part in model.modules()]
        return flags, [
            {key: x if isinstance(x, bool) else len(x) for key, x in part if _is_setting(key, x)}
            for part in parts
        ]

    before = tensors(), settings()
    yield
    torch.testing.assert_close(tensors(), before[0], rtol=0, atol=0)
    assert settings() == before[1]


def _is_setting(key, value):
    return isinstance(value, bool) or key.endswith("hooks")
