"""The published ways to an operator norm, written from their papers, for `norms.py` to race.

The first two convolution methods work on the shortest torus that holds the zero-padded layer. They
get three savings that their papers lack: a stride becomes extra channels on a smaller torus, a
1 × 1 kernel needs a single frequency, and one of each two conjugate frequencies is skipped.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

BATCH_ENTRIES = {"cpu": 2**19, "cuda": 2**28}


def without_stride(weight: Tensor, stride: int) -> Tensor:
    """The same convolution at stride 1, with each phase of the stride as a channel of its own."""
    kernel = weight.shape[-1]
    phases = min(kernel, stride)
    spare = -(-kernel // stride) * phases - kernel
    return functional.pixel_unshuffle(functional.pad(weight.float(), (0, spare, 0, spare)), phases)


def symbols(weight: Tensor, size: int, stride: int) -> tuple[Tensor, ...]:
    """Batches of the convolution's complex64 matrices, one matrix for each frequency."""
    split = without_stride(weight, stride)
    kernel, taps = weight.shape[-1], split.shape[-1]
    side = 1 if taps == 1 else -(-(size + kernel // 2) // stride)
    # With so few taps, a product with the Fourier matrix is quicker than an FFT.
    turns = torch.outer(torch.arange(side), torch.arange(taps)).to(weight.device) / side
    waves = torch.exp(-2j * torch.pi * turns)
    fourier = torch.kron(waves, waves[: side // 2 + 1])
    flat = split.flatten(2).flatten(0, 1).T.to(torch.complex64)
    matrices = (fourier @ flat).view(-1, *split.shape[:2])
    return matrices.split(max(1, BATCH_ENTRIES[weight.device.type] // matrices[0].numel()))


def per_frequency_svd(weight: Tensor, size: int, stride: int) -> float:
    """Sedghi, Gupta and Long (2019): the largest singular value of any frequency, in float32."""
    return max(float(torch.linalg.svdvals(batch).max()) for batch in symbols(weight, size, stride))


def gram_iteration(weight: Tensor, size: int, stride: int, steps: int = 6) -> float:
    """Delattre, Barthélemy, Araujo and Allauzen (2023): a Schatten norm by squaring, in float32."""
    best = 0.0
    for batch in symbols(weight, size, stride):
        gram = batch if batch.shape[1] >= batch.shape[2] else batch.mT
        log_scale = torch.zeros(len(batch), device=batch.device)
        for _ in range(steps):
            scale = frobenius(gram)
            gram = gram * scale.reciprocal()[:, None, None]
            gram = gram.mH @ gram
            log_scale = 2 * (log_scale + scale.log())
        best = max(best, float(((log_scale + frobenius(gram).log()) / 2**steps).max().exp()))
    return best


def zero_padding_gram_iteration(weight: Tensor, size: int, stride: int, steps: int = 4) -> float:
    """Delattre, Barthélemy and Allauzen (2024): a bound for zero padding at any size, in float32.

    On an unbounded map the Gram matrix of a convolution is again one, whose kernel is the first
    kernel's autocorrelation. After `steps` squarings, the largest absolute row sum bounds the norm.
    The correlations go through the Fourier transform, which is far less work than direct ones.
    """
    kernel, log_scale = without_stride(weight, stride), 0.0
    kernel = kernel if len(kernel) >= kernel.shape[1] else kernel.transpose(0, 1)
    kernel = kernel.permute(2, 3, 0, 1)
    for _ in range(steps):
        scale, sides = float(kernel.norm()), (2 * len(kernel) - 1,) * 2
        log_scale = 2 * (log_scale + math.log(scale))
        spectrum = torch.fft.rfft2(kernel / scale, sides, dim=(0, 1)).contiguous()
        kernel = torch.fft.irfft2(spectrum.mH @ spectrum, sides, dim=(0, 1))
        kernel = torch.fft.fftshift(kernel, dim=(0, 1))
    return math.exp((log_scale + math.log(kernel.abs().sum((0, 1, 3)).max())) / 2**steps)


def frobenius(batch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(torch.view_as_real(batch), dim=(1, 2, 3))


def dense_svd(weight: Tensor) -> float:
    """The largest singular value by LAPACK or cuSOLVER, in float64, without the vectors."""
    driver = "gesvd" if weight.is_cuda else None  # Twice as fast as the default on large matrices.
    return float(torch.linalg.svdvals(weight.double(), driver=driver)[0])
