"""What `analyze` costs beside a plain pass and the norms, and how that grows with the sample.

python -m benchmarks.analysis [--device cuda] [--tiny]
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

import genbound
from benchmarks.resnet import resnet18
from genbound._models.torch.zoo import build


def seconds(job: Callable[[], object]) -> float:
    """Wall-clock time, the device's queue included."""
    start = time.perf_counter()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def sample(folder: str, shape: tuple[int, ...], n: int) -> tuple[Path, np.ndarray]:
    """Random bytes with random labels, in a file that streams."""
    rng = np.random.default_rng(0)
    x, path = rng.integers(256, size=(n, *shape), dtype=np.uint8), Path(folder) / f"{n}.npz"
    np.savez(path, x=x, y=rng.integers(10, size=n))
    return path, x


def overhead(name: str, model: nn.Module, shape: tuple[int, ...], n: int, device: str) -> None:
    """Print `analyze`'s time over that of a float32 pass, at its best batch size, and the norms."""
    model = model.eval().to(device)
    with tempfile.TemporaryDirectory() as folder:
        path, x = sample(folder, shape, n)

        @torch.no_grad()
        def plain(rows: int, count: int) -> None:
            for batch in torch.from_numpy(x[:count]).split(rows):
                model(batch.to(device).float() / 255).argmax(1).cpu()

        sizes = [rows for rows in (8, 32, 128, 512, 2048) if rows <= n // 8]
        best = min(sizes, key=lambda rows: seconds(lambda: plain(rows, n // 8)))
        passing = seconds(lambda: plain(best, n))
        norms = seconds(lambda: genbound.operator_norms(model, shape, device=device))
        whole = seconds(lambda: genbound.analyze(model, path, scale=1 / 255, device=device))
    ratio = whole / (passing + norms)
    print(f"| {name} | {n:,} | {passing:.1f} s | {norms:.1f} s | {whole:.1f} s | {ratio:.2f} |")


def growth(rows: int, device: str) -> None:
    """Print how time and the peak of traced memory change at ten times the examples."""
    model, results = build("mlp:64", (196,), 10), []
    for n in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            path = sample(folder, (196,), n)[0]

            def job(path: Path = path) -> None:
                genbound.analyze(model, path, scale=1 / 255, device=device)

            took = seconds(job)
            tracemalloc.start()
            job()
            results.append((took, tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
    (short, low), (long, high) = results
    print(f"\nTen times the rows: {long / short:.1f} times the time ({short:.1f} s, {long:.1f} s),")
    print(f"and {(high - low) / (9 * rows):.0f} bytes more at the peak for each row.")


def main() -> None:
    """Run both benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tiny", action="store_true", help="one small network on few rows")
    arguments = parser.parse_args()
    device = arguments.device
    warm = build("cnn", (1, 8, 8), 2)  # The first capture imports torch's tracer.
    genbound.analyze(warm, (torch.randn(9, 1, 8, 8), torch.arange(9) % 2), device=device)
    print("| Network | Rows | Plain pass | Norms | `analyze` | Ratio |\n|---|---|---|---|---|---|")
    image = (1, 28, 28)
    if arguments.tiny:
        overhead("784-16-10", build("mlp:16", image, 10), image, 200, device)
    else:
        overhead("784-1024-1024-10", build("mlp:1024,1024", image, 10), image, 60_000, device)
        overhead("`--arch cnn`", build("cnn", image, 10), image, 60_000, device)
        overhead("ResNet-18, 224 × 224", resnet18(), (3, 224, 224), 400, device)
    growth(100 if arguments.tiny else 200_000, device)


if __name__ == "__main__":
    main()
