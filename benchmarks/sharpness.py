"""What `pac-bayes-sharpness` gives for trained networks, and adds to the time of `analyze`.

    python -m benchmarks.sharpness FOLDER MODEL...
    python -m benchmarks.sharpness --tiny

FOLDER holds MNIST's IDX files, and each MODEL takes images with values from 0 to 1.
"""

import argparse
from contextlib import suppress
from time import process_time

from torch import nn

from benchmarks.idx import images
from genbound._analyze.evaluated import Data, EvaluatedModel
from genbound._analyze.sharpness import Sharpness
from genbound.theory import NotApplicable
from genbound.theory._norm_bounds import BOUNDS


def measure(model, data):
    # Imports are not to be timed.
    EvaluatedModel(model, Data({}, tuple(part[:100] for part in data)), {})
    start = process_time()
    evaluated, others = EvaluatedModel(model, Data({}, data), {}), []
    for theorem in BOUNDS.values():
        with suppress(NotApplicable):
            others.append(theorem(evaluated.profile, 0.05).value)
    between = process_time()
    bound = Sharpness(evaluated, 0.05, 0).bound(0.05)
    added = (process_time() - between) / (between - start)
    print(
        f"{evaluated.predictor.name}: {bound.value:.4f} after {bound.terms['passes']:.0f} passes, "
        f"for {added:.1%} more time. The other norm bounds give {min(others):.4f}.",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?")
    source.add_argument("--tiny", action="store_true", help="an untrained model on 8 × 8 digits")
    parser.add_argument("models", nargs="*")
    arguments = parser.parse_args()
    for model in arguments.models or [nn.Sequential(nn.Flatten(), nn.Linear(64, 10))]:
        measure(model, images(arguments.folder, "train"))


if __name__ == "__main__":
    main()
