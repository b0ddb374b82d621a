"""All that defines a convolution as a linear map, apart from its kernel."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.nn import functional

PaddingMode = Literal["zeros", "circular", "reflect", "replicate"]


@dataclass(frozen=True)
class ConvGeometry:
    """A convolution on maps of `size` (height, width). A 1-D convolution has height 1.

    `padding` is (top, bottom, left, right).
    """

    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    padding_mode: PaddingMode = "zeros"

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Convolve a batch of shape (n, channels, height, width). Gradients flow."""
        top, bottom, left, right = self.padding
        if self.padding_mode == "zeros" and (top, left) == (bottom, right):
            padding = (top, left)
        else:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, padding = functional.pad(x, (left, right, top, bottom), mode), (0, 0)
        return functional.conv2d(x, weight, bias, self.stride, padding, self.dilation, self.groups)
