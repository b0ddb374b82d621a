"""What SpectralPenalty adds to a training step, beside PyTorch's `spectral_norm`.

    python -m benchmarks.penalty [--device cuda] [--only NAME ...] [--tiny]

A step is forward, backward and Adam. The variants take turns, so that a busy machine slows them
alike. On a CPU the time is one thread's processor time.
"""

import argparse
import copy
import time

import numpy as np
import torch
from scipy.stats import sem
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import genbound
from benchmarks.resnet import Block, convolution
from genbound._models.torch.zoo import build
from genbound._train.loop import Settings, cross_entropy, fit

EVERY = 4  # Steps are averaged in groups of this size, so that the lazy penalty pays its share.


def dense():
    layers = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(1024, 10))


def resnet20():
    layers, channels = [convolution(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU()], 16
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        layers.append(Block(channels, width, width // channels, bottleneck=False))
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class Transformer(nn.Module):
    """A text classifier of four blocks, for up to 64 tokens out of 1,000."""

    def __init__(self, width):
        super().__init__()
        self.words, self.places = nn.Embedding(1000, width), nn.Parameter(torch.zeros(64, width))
        block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
        self.blocks, self.head = nn.TransformerEncoder(block, 4), nn.Linear(width, 10)

    def forward(self, ids):
        return self.head(self.blocks(self.words(ids) + self.places[: ids.shape[1]]).mean(1))


# The model, a maker of one batch, rounds, and timed steps in a round.
MODELS = {
    "dense": (dense, lambda: torch.randn(128, 784), 40, EVERY),
    "resnet-20": (resnet20, lambda: torch.randn(128, 3, 32, 32), 12, 1),
    "transformer": (lambda: Transformer(64), lambda: torch.randint(1000, (32, 32)), 40, 1),
}
TINY = {"tiny": (lambda: Transformer(8), lambda: torch.randint(1000, (2, 4)), 2 * EVERY, 1)}


def stepper(variant, model, shape, device):
    """A function that takes one training step of a copy of `model`."""
    model = copy.deepcopy(model).to(device)
    penalty = project = None
    if variant == "torch spectral_norm":
        for layer in list(model.modules()):
            if isinstance(layer, nn.Linear | nn.Conv2d):
                spectral_norm(layer)
    elif variant == "SpectralProjection":
        project = genbound.SpectralProjection(model, shape)
    elif variant != "plain":
        penalty = genbound.SpectralPenalty(model, shape, every=EVERY if "every" in variant else 1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        (loss + 0.01 * penalty() if penalty else loss).backward()
        optimizer.step()
        if project:
            project()

    return step


def compare(name, model, batch, rounds, length, device):
    def clock():
        if device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()

    variants = ["plain", "SpectralPenalty", f"SpectralPenalty, every={EVERY}"]
    variants += ["SpectralProjection", "torch spectral_norm"]
    shape = tuple(batch().shape[1:])
    steps = {variant: stepper(variant, model, shape, device) for variant in variants}
    times = {variant: [] for variant in variants}
    for turn in range(rounds):
        # An untimed step warms the caches, as the step before would in a real run.
        untimed = int(turn == 0 or length > 1)
        x = torch.stack([batch() for _ in range(untimed + length)]).to(device)
        y = torch.randint(10, x.shape[:2], device=device)
        for variant, step in steps.items():
            if untimed:
                step(x[0], y[0])
            start = clock()
            for pair in zip(x[untimed:], y[untimed:], strict=True):
                step(*pair)
            times[variant].append((clock() - start) / length)
    means = {variant: np.reshape(times[variant], (-1, EVERY)).mean(1) for variant in variants}
    print(f"{name}: a step, and what it adds with its standard error")
    for variant, taken in means.items():
        added = taken / means["plain"] - 1
        print(f"  {variant:26}{1e3 * taken.mean():8.2f} ms{added.mean():+8.1%} ± {sem(added):.1%}")


def hold(arch, limit):
    """Train on scikit-learn's digits under the projection alone, then prove the norms."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, model = x.float().view(-1, 1, 8, 8) / 16, build(arch, (1, 8, 8), 10)
    projection = genbound.SpectralProjection(model, (1, 8, 8), limit=limit)

    def loss(x, y):
        return cross_entropy(projection.logit_scale * model(x), y)

    fit(model, x, y, Settings(epochs=15, lr=3e-3), loss=loss, after_step=projection)
    layers = genbound.operator_norms(model, input_shape=(1, 8, 8)).layers
    ratios = ", ".join(f"{layer.norm_upper / limit:.4f}" for layer in layers)
    print(f"{arch} under a limit of {limit}: proven norms over the limit are {ratios}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=[*MODELS, "hold"], default=[*MODELS, "hold"])
    parser.add_argument("--tiny", action="store_true", help="a few seconds; it measures nothing")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    chosen = TINY if arguments.tiny else {n: MODELS[n] for n in MODELS if n in arguments.only}
    for name, (make, *timing) in chosen.items():
        compare(name, make(), *timing, arguments.device)
    if "hold" in arguments.only:
        limits = {"linear": 1} if arguments.tiny else {"mlp:256,256": 1, "cnn:16,32": 2}
        for arch, limit in limits.items():
            hold(arch, limit)


if __name__ == "__main__":
    main()
