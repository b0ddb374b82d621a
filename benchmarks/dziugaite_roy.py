"""The experiment T-600 of Dziugaite and Roy (2017), with `certify --near` in place of their method.

    python -m benchmarks.dziugaite_roy FOLDER [--out DIR]
    python -m benchmarks.dziugaite_roy --tiny

FOLDER holds MNIST's four IDX files. The task, the network, its initialisation, its training and the
confidence are the paper's. docs/results/certificates.md compares the results. With --out, the
certificate is kept, and a run that was killed goes on from there.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import nn

import genbound
from benchmarks.idx import images
from genbound._train.loop import Settings, fit

DELTA = 0.035  # The paper's 0.025 for the bound and 0.01 for Monte Carlo.


def initial_network(inputs, width):
    """Truncated normal weights of deviation 0.04, and a bias of 0.1 in the hidden layer."""
    network = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, 1))
    for layer, bias in ((network[0], 0.1), (network[2], 0.0)):
        nn.init.trunc_normal_(layer.weight, std=0.04, a=-0.08, b=0.08)
        nn.init.constant_(layer.bias, bias)
    return network


def halves(folder, part, rows):
    """Flat images, labelled 1 for the digits 0 to 4."""
    x, y = images(folder, part)
    return x[:rows].flatten(1), (y[:rows] < 5).long()


@torch.no_grad()
def error(network, x, y):
    return ((network(x)[:, 0] > 0) != y).double().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?")
    source.add_argument("--tiny", action="store_true", help="a few seconds, on 8 × 8 digits")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    train, test = halves(arguments.folder, "train", 55_000), halves(arguments.folder, "t10k", None)

    torch.manual_seed(0)
    network = initial_network(train[0].shape[1], 16 if arguments.tiny else 600)
    init, out = copy.deepcopy(network), arguments.out
    sgd = Settings(epochs=20, batch_size=100, optimizer="sgd", lr=0.01, schedule="constant")
    fit(network, *train, sgd, checkpoint=out and out / "sgd.pt")
    print(f"SGD: training error {error(network, *train):.4f}, test {error(network, *test):.4f}")

    options = {"epochs": 5, "passes": 2} if arguments.tiny else {}
    options |= {"delta": DELTA, "out": out and out / "certificate"}
    result = genbound.certify(train=train, test=test, near=network, init=init, **options)
    print(result)


if __name__ == "__main__":
    main()
