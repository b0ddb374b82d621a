"""What the norms are tested against: the unrolled matrix, as PyTorch applies it."""

import torch
from hypothesis import strategies as st

from genbound._network.conv_norm import ConvGeometry

MODES = ("zeros", "circular", "reflect", "replicate")


def unrolled(weight, geometry):
    shape = (weight.shape[1] * geometry.groups, *geometry.size)
    basis = torch.eye(shape[0] * shape[1] * shape[2], dtype=torch.float64).view(-1, *shape)
    return geometry.apply(basis, weight.double()).flatten(1).T


def exact_norm(weight, geometry):
    return float(torch.linalg.matrix_norm(unrolled(weight, geometry), 2))


def same(size, kernel=3, **options):
    """A square map, padded by half the kernel."""
    return ConvGeometry((size, size), padding=(kernel // 2,) * 4, **options)


def gap(interval):
    return interval.upper / interval.lower - 1


@st.composite
def axes(draw, mode, sizes):
    size, stride, dilation = draw(sizes), draw(st.integers(1, 4)), draw(st.integers(1, 3))
    most = min(5, {"reflect": size - 1, "circular": size}.get(mode, 5))  # PyTorch's own limits.
    before, after = draw(st.integers(0, most)), draw(st.integers(0, most))
    taps = draw(st.integers(1, min(4, (size + before + after - 1) // dilation + 1)))
    return size, stride, dilation, before, after, taps


@st.composite
def convolutions(draw, modes=MODES, heights=(1, 7), widths=(1, 9)):
    """A weight and its geometry. Random kernels are flat in frequency, so some get a peak."""
    mode = draw(st.sampled_from(modes))
    rows, columns = (draw(axes(mode, st.integers(*sizes))) for sizes in (heights, widths))
    size, stride, dilation, _, _, kernel = zip(rows, columns, strict=True)
    groups, outputs, inputs = (draw(st.integers(1, 3)) for _ in range(3))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    weight = torch.randn(groups * outputs, inputs, *kernel, generator=generator)
    weight += draw(st.sampled_from([0, 2]))
    return weight, ConvGeometry(size, stride, (*rows[3:5], *columns[3:5]), dilation, groups, mode)
