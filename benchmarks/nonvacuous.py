"""Train for small norm bounds, and confirm them with `analyze`: docs/results/training.md.

    python -m benchmarks.nonvacuous FOLDER --out DIR [--rows halves-relu halves-linear ...]
    python -m benchmarks.nonvacuous --tiny

FOLDER holds the four IDX files of MNIST or Fashion-MNIST. The script writes them to DIR as .npz
files, once with ten classes and once relabelled as 0–4 against 5–9, and prints each command.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.idx import images

BOUND = "--no-bias --normalize --regularize bound --epochs 10 --batch-size 500 --lr 0.01"
MARGIN = f"{BOUND} --bound pac-bayes-margin"
ORDINARY = "--arch mlp:256,256 --scale 0.00392156862745098 --epochs 20 --batch-size 256"
ROWS = {
    "halves-relu": f"--arch mlp:128 {BOUND}",
    "halves-linear": f"--arch linear {BOUND}",
    "ten-linear": f"--arch linear {MARGIN}",
    "ten-relu": f"--arch mlp:10 {MARGIN}",
    "ten-gabor-linear": f"--arch linear --features gabor --scale 0.00392156862745098 {MARGIN}",
    "ten-sharp-gabor": "--arch mlp:20 --features gabor --regularize bound",
    "ten-sharp-pixels": "--arch mlp:20 --scale 0.00392156862745098 --regularize bound",
    "ten-plain": f"{ORDINARY} --lr 0.006",
    "ten-plain-slow": f"{ORDINARY} --lr 0.001",
    "ten-shrunk": f"{ORDINARY} --lr 0.006 --regularize bound --bound covering --strength 0.2",
}


def write_data(folder, out):
    for part, prefix in (("train", "train"), ("test", "t10k")):
        x, y = images(folder, prefix)
        x, y = (255 * x[:, 0]).round().numpy(), y.numpy()
        np.savez(out / f"ten-{part}.npz", x=x.astype(np.uint8), y=y)
        np.savez(out / f"halves-{part}.npz", x=x.astype(np.uint8), y=(y > 4).astype(int))


def genbound(command, result, out):
    command += f" --json {result}"
    print(f"$ genbound {command}", flush=True)
    arguments = [sys.executable, "-m", "genbound", *command.split()]
    subprocess.run(arguments, cwd=out, check=True, stdout=subprocess.DEVNULL)
    return json.loads((out / result).read_bytes())


def measure(row, out):
    task = row.partition("-")[0]
    data = f"--train {task}-train.npz"
    command = f"train {data} --test {task}-test.npz {ROWS[row]} --out {row}.onnx"
    run = genbound(command, f"{row}.training.json", out)
    report = genbound(f"analyze {row}.onnx --init {row}.init.onnx {data}", f"{row}.json", out)
    error, verdict = run["test"]["errors"] / run["test"]["n"], report["verdict"]
    print(f"  {run['nonzero_parameters']:,} non-zero parameters, test error {error:.4f}")
    print(f"  verdict {verdict['value']:.5f} by {verdict['bound']}")
    for name, bound in report["bounds"].items():
        log = bound["log10_uncapped"]
        uncapped = "" if log is None else f"  uncapped {10**log:.5g}"
        print(f"  {name:20}{bound['value']:.5f}{uncapped}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?")
    source.add_argument("--tiny", action="store_true", help="one row, on 8 × 8 digits")
    parser.add_argument("--out", type=Path, help="where to keep the files")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        write_data(arguments.folder, out)
        for row in ["halves-linear"] if arguments.tiny else arguments.rows:
            measure(row, out)


if __name__ == "__main__":
    main()
