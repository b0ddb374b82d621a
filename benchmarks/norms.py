"""Race genbound's proven norms against the published estimates, side by side in one run.

    python -m benchmarks.norms [--device cuda] [--threads N] [--only PART ...] [--tiny]

On one CPU thread the times are processor time, so other work on the machine counts for little.
"""

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

import genbound
from benchmarks import baselines, resnet
from genbound._network.conv_norm import ConvGeometry, conv_norm
from genbound._network.dense_norm import Interval, dense_norm

T = TypeVar("T")


class Layer(NamedTuple):
    name: str
    weight: Tensor
    geometry: ConvGeometry


def timed(work: Callable[[], T], device: str) -> tuple[T, float]:
    """The result and its seconds. Every method returns floats, so a GPU has finished by then."""
    alone = device == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    start = clock()
    return work(), clock() - start


def percent(interval: Interval) -> float:
    return 100 * (interval.upper / interval.lower - 1)


@torch.no_grad()
def convolutions(model: nn.Module, device: str, fold: bool) -> list[Layer]:
    """The model's convolutions at 224 × 224, each with the BatchNorm after it if `fold`."""
    layers, modules = [], list(model.named_modules())

    def record(name: str, norm: nn.Module, conv: nn.Conv2d, inputs: tuple[Tensor]) -> None:
        weight = conv.weight.detach()
        if fold:
            gain = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
            weight = weight * gain[:, None, None, None]
        geometry = ConvGeometry(tuple(inputs[0].shape[2:]), conv.stride, conv.padding * 2)
        layers.append(Layer(name, weight.to(device), geometry))

    for (name, module), (_, following) in pairwise(modules):
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(partial(record, name, following))
    model(torch.zeros(1, 3, 224, 224))
    return layers


def network(name: str, parts: list[str]) -> nn.Module:
    return (
        resnet.ResNet((1,) * 4, False, width=2).eval()
        if "tiny" in parts
        else resnet.pretrained(name)
    )


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def resnet50(device: str, parts: list[str]) -> None:
    model = network("resnet50", parts)
    jobs = [partial(conv_norm, *layer[1:]) for layer in convolutions(model, device, fold=True)]
    jobs.append(partial(dense_norm, model.fc.weight.to(device)))
    intervals, seconds = timed(lambda: [job() for job in jobs], device)
    print(
        f"ResNet-50, {len(jobs)} layers with BatchNorm folded: {seconds:.2f} s, "
        f"widest gap {max(map(percent, intervals)):.2f} %, peak memory {peak_gigabytes():.2f} GB"
    )


def resnet18(device: str, parts: list[str]) -> None:
    def peer(method: Callable[..., float], layer: Layer) -> float:
        return method(layer.weight, layer.geometry.size[0], layer.geometry.stride[0])

    methods = {"genbound": lambda layer: conv_norm(*layer[1:])}
    if "tight" in parts:
        methods["tight"] = lambda layer: conv_norm(*layer[1:], tight=True)
    methods["Gram 2023"] = partial(peer, baselines.gram_iteration)
    methods["Gram 2024"] = partial(peer, baselines.zero_padding_gram_iteration)
    if "svd" in parts:
        methods["SVD"] = partial(peer, baselines.per_frequency_svd)

    layers = convolutions(network("resnet18", parts), device, fold=False)
    if device != "cpu":  # Load the GPU's libraries and kernels before timing.
        for layer in layers:
            methods["genbound"](layer), methods["Gram 2023"](layer)
    print("ResNet-18: seconds, and how far above the best lower bound each method ends")
    print(f"{'layer':22}{'map':>4}{'lower':>10}", *(f"{name:>18}" for name in methods))
    totals, widest = dict.fromkeys(methods, 0.0), dict.fromkeys(methods, 0.0)
    for layer in layers:
        runs = {name: timed(partial(method, layer), device) for name, method in methods.items()}
        lower = max(found.lower for found, _ in runs.values() if isinstance(found, Interval))
        cells = []
        for name, (found, seconds) in runs.items():
            # genbound answers for its own lower bound.
            gap = percent(found if isinstance(found, Interval) else Interval(lower, found))
            totals[name], widest[name] = totals[name] + seconds, max(widest[name], gap)
            cells.append(f"{seconds:10.3f}{gap:6.2f} %")
        print(f"{layer.name:22}{layer.geometry.size[0]:4}{lower:10.4f}", *cells, flush=True)
    print(f"{'total, widest':36}", *(f"{totals[m]:10.3f}{widest[m]:6.2f} %" for m in methods))
    print(
        f"{'times genbound':36}",
        *(f"{totals[m] / totals['genbound']:10.1f}{'':8}" for m in methods),
    )


def vit(device: str, parts: list[str]) -> None:
    """All of `operator_norms` on a model that has no graph."""
    if "tiny" in parts:
        model, shape = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (4, 8)
    else:
        from transformers import ViTForImageClassification

        model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
        shape = (3, 224, 224)
    norms, seconds = timed(lambda: genbound.operator_norms(model, shape, device=device), device)
    print(
        f"ViT, {len(norms.layers)} layers: {seconds:.1f} s, peak memory {peak_gigabytes():.2f} GB"
    )


def dense(device: str, parts: list[str]) -> None:
    for size in (128,) if "tiny" in parts else (256, 1024, 4096):
        weight = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device)
        if device != "cpu":
            dense_norm(weight)
        interval, seconds = timed(partial(dense_norm, weight), device)
        exact, svd_seconds = timed(partial(baselines.dense_svd, weight), device)
        if not interval.lower <= exact <= interval.upper:
            raise SystemExit(f"The SVD's {exact} lies outside {interval}.")
        print(
            f"Dense {size} × {size}: {seconds:.3f} s, gap {percent(interval):.1e} %; "
            f"float64 SVD {svd_seconds:.3f} s, {svd_seconds / seconds:.1f} times as long"
        )


def shapes(device: str, parts: list[str]) -> None:
    """Gaussian kernels, the hardest kind: every frequency and direction is near the top."""

    def square(size: int, kernel: int = 3, **options: object) -> ConvGeometry:
        return ConvGeometry((size, size), padding=(kernel // 2,) * 4, **options)

    cases = {
        "1 → 16 on 28 × 28": ((16, 1, 3, 3), square(28)),
        "16 → 32 on 14 × 14": ((32, 16, 3, 3), square(14)),
        "64 → 64 on 8 × 8": ((64, 64, 3, 3), square(8)),
        "256 → 256 on 4 × 4": ((256, 256, 3, 3), square(4)),
        "512 → 512 on 7 × 7": ((512, 512, 3, 3), square(7)),
        "depthwise 7 × 7, 96 on 56 × 56": ((96, 1, 7, 7), square(56, 7, groups=96)),
        "9 taps, 16 → 16 on 10⁶ steps": ((16, 16, 1, 9), ConvGeometry((1, 10**6))),
        "circular, 64 → 64 on 56 × 56": ((64, 64, 3, 3), square(56, padding_mode="circular")),
        "reflect, 16 → 16 on 32 × 32": ((16, 16, 3, 3), square(32, padding_mode="reflect")),
        "reflect, 64 → 64 on 56 × 56": ((64, 64, 3, 3), square(56, padding_mode="reflect")),
    }
    print("Gaussian kernels: seconds and gap, by default and then tight")
    for name, (shape, geometry) in list(cases.items())[: 2 if "tiny" in parts else None]:
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
        settings = (False, True) if "tight" in parts else (False,)
        runs = [timed(partial(conv_norm, weight, geometry, tight=t), device) for t in settings]
        print(f"{name:36}", *(f"{s:10.3f}{percent(found):6.2f} %" for found, s in runs), flush=True)


BENCHMARKS = (resnet50, vit, resnet18, dense, shapes)  # The first two report peak memory.


def main() -> None:
    names = [benchmark.__name__ for benchmark in BENCHMARKS] + ["tight", "svd"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, help="tight and svd add columns"
    )
    parser.add_argument("--tiny", action="store_true", help="small random models, and no download")
    arguments = parser.parse_args()
    parts = [*set(arguments.only) - {"tight"}, "tiny"] if arguments.tiny else arguments.only
    torch.set_num_threads(arguments.threads)
    conv_norm(torch.randn(80, 80, 3, 3, device=arguments.device), ConvGeometry((3, 3)))  # Warm up.
    for benchmark in BENCHMARKS:
        if benchmark.__name__ in parts:
            benchmark(arguments.device, parts)


if __name__ == "__main__":
    main()
