"""Certificates beyond MNIST, one row a call: docs/results/certificates.md.

    python -m benchmarks.backbones ROW TRAIN [--test TEST] [--out DIR] [--model cifar_resnet20.th]

TRAIN and TEST are CIFAR-10's folders of PNG files, or SST-2's tables for the rows sst2 and
text-speed. A folder is shuffled once, from a fixed seed. An .npz is taken as shuffled already.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import genbound
from genbound._data.rows import read_pair
from genbound._data.sample import open_sample
from genbound._models.torch.backbones import open_backbone

DINOV2, MPNET = "hf:facebook/dinov2-small", "hf:sentence-transformers/all-mpnet-base-v2"
CERTIFICATES = {
    "dinov2": (10_000, {"features": DINOV2}),
    "dinov2-pick-to-learn": (10_000, {"features": DINOV2, "method": "pick-to-learn"}),
    "sst2": (None, {"features": MPNET}),
    "holdout": (None, {}),
    "pick-to-learn": (None, {"method": "pick-to-learn"}),
    "pac-bayes": (None, {"method": "pac-bayes"}),
    "compression": (None, {"method": "compression"}),
}
UNLABELLED_ROWS = 10_000
TUNING_ROWS = 10_000  # The first images, on which the kernel's start was settled.
IMAGENET = {"scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def images(path, rows=None, skip=0):
    """`rows` of the shuffled images after `skip`, channels first, and their classes' numbers."""
    _, x, y = zip(*open_sample(path).chunks(), strict=True)
    x, y = np.concatenate(x), np.unique(np.concatenate(y), return_inverse=True)[1]
    x = x.transpose(0, 3, 1, 2) if x.shape[3] == 3 else x
    order = np.random.default_rng(0).permutation(len(y)) if path.is_dir() else np.arange(len(y))
    return x[order[skip:][:rows]], y[order[skip:][:rows]]


def certificate(name, train, test, out, **settings):
    found = genbound.certify(train=train, test=test, out=out and out / name, **settings)
    error = f", test error {found.test.errors / found.test.n:.4f}" if found.test else ""
    print(f"{name}: {found.value:.5f}{error}; {found.recipe.arch}, n = {found.n}, {found.terms}")


def disagreement(options):
    """The ResNet-20 against the certificate that the row dinov2 left in --out."""
    from tests.models.resnet20 import ResNet20

    model, state = ResNet20(), torch.load(options.model, "cpu", weights_only=True)["state_dict"]
    model.load_state_dict({name.removeprefix("module."): x for name, x in state.items()})
    report = genbound.analyze(
        model.eval(),
        train=images(options.train, CERTIFICATES["dinov2"][0]),
        unlabelled=images(options.test, options.unlabelled)[0],
        surrogate=options.out / "dinov2",
        **IMAGENET,
    )
    print(f"verdict: {report.verdict}\n{report.bounds['disagreement']}")


def speed(name, rows, repeats=2):
    """Features from an empty store, against the model's own preprocessing and batches of 16."""
    sample = read_pair(rows, None, "x")
    backbone = open_backbone(name, sample)
    encoder = backbone._encoder  # Neither side's time counts its loading.
    prepare, model = encoder.preprocessor, encoder.model
    padding = {"padding": True} if backbone.record.reads == "text" else {}

    def plain():
        with torch.inference_mode():
            for start in range(0, len(rows), 16):
                model(**prepare(rows[start : start + 16], return_tensors="pt", **padding))

    def ours():
        list(backbone.apply(sample).chunks())
        backbone._store_path.unlink()

    seconds = {plain: [], ours: []}
    with tempfile.TemporaryDirectory() as os.environ["GENBOUND_CACHE"]:
        for work in [plain, ours] * repeats:
            start = time.process_time()
            work()
            seconds[work].append(time.process_time() - start)
    theirs, own = map(min, seconds.values())
    print(f"{len(rows)} rows: {own:.2f} s, a plain pass {theirs:.2f} s, ratio {own / theirs:.2f}")


def tiny():
    from tests.backbones.conftest import pictures, save_vision

    with tempfile.TemporaryDirectory() as folder:
        os.environ["GENBOUND_CACHE"] = str(Path(folder, "cache"))
        backbone = save_vision(Path(folder, "backbone"))
        certificate("tiny", pictures(60), None, None, features=backbone, epochs=5)
        speed(backbone, pictures(32)[0], 1)


def run(options):
    row, train, test = options.row, options.train, options.test
    if row == "disagreement":
        disagreement(options)
    elif row == "image-speed":
        x = images(train, 32)[0]
        speed(DINOV2, [Image.fromarray(a.transpose(1, 2, 0)) for a in x])
    elif row == "text-speed":
        speed(MPNET, next(open_sample(train).chunks())[1].iloc[:128, 0].tolist())
    else:
        rows, settings = CERTIFICATES[row]
        if row != "sst2":
            skip = TUNING_ROWS if row == "dinov2-pick-to-learn" else 0
            train, test = images(train, options.rows or rows, skip), test and images(test)
        certificate(row, train, test, options.out, **settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{time.process_time():.0f} s of CPU, peak memory {peak:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*CERTIFICATES, "disagreement", "image-speed", "text-speed"]
    parser.add_argument("row", nargs="?", choices=names)
    parser.add_argument("train", nargs="?", type=Path)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--out", type=Path, help="keeps each row's folder, to resume and to verify")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--rows", type=int, help="fewer images than the table's")
    parser.add_argument("--unlabelled", type=int, default=UNLABELLED_ROWS)
    parser.add_argument("--tiny", action="store_true", help="a random backbone on a few pictures")
    arguments = parser.parse_args()
    if not arguments.tiny and not arguments.train:
        parser.error("give ROW and TRAIN, or --tiny")
    if arguments.row == "disagreement" and not all(
        [arguments.test, arguments.out, arguments.model]
    ):
        parser.error("disagreement needs --test, --out and --model")
    tiny() if arguments.tiny else run(arguments)
