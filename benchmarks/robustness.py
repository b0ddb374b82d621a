"""The speed of the robust error beside `analyze`, and of orthogonal layers beside PyTorch's.

    python -m benchmarks.robustness MODEL DATA
    python -m benchmarks.robustness --tiny

Times are one thread's processor time, and the least of three runs.
"""

import argparse
import time
import timeit

import torch
from torch import nn
from torch.nn.utils import parametrizations

import genbound
from benchmarks.idx import images
from genbound._models.torch import zoo
from genbound._train.losses import orthogonalize


def seconds(work):
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))


def robust_error(model, data):
    """`profile` is the part of `analyze` that makes the passes and proves the norms."""
    ours = seconds(lambda: genbound.holdout(data, model=model, metrics="robust-error[1]"))
    theirs = seconds(lambda: genbound.profile(model, data))
    print(f"holdout {ours:.2f} s, passes and norms {theirs:.2f} s: {ours / theirs:.2f} times")


def orthogonal_layer(outputs, inputs):
    """Making one orthogonal matrix from the free one, and the backward pass through that."""
    free = torch.randn(outputs, inputs, requires_grad=True)
    ours = seconds(lambda: orthogonalize(free).sum().backward())
    print(f"{outputs} × {inputs}: genbound {1000 * ours:.1f} ms", end="")
    for name in ("cayley", "householder", "matrix_exp"):
        layer = parametrizations.orthogonal(nn.Linear(inputs, outputs), orthogonal_map=name)
        theirs = seconds(lambda layer=layer: layer.weight.sum().backward())
        print(f", {name} {theirs / ours:.1f} times", end="")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", metavar="MODEL DATA")
    parser.add_argument("--tiny", action="store_true", help="an untrained network on 8 × 8 digits")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.tiny:
        robust_error(zoo.build("mlp:8", (1, 8, 8), 10), images(None, "t10k"))
    elif arguments.files:
        robust_error(*arguments.files)
    for shape in [(64, 64)] if arguments.tiny else [(384, 384), (384, 784)]:
        orthogonal_layer(*shape)


if __name__ == "__main__":
    main()
