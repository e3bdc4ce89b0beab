"""Half the multiplications for a frozen network's wide 3×3 convolutions on a CPU.

This is Winograd's F(4, 3) (Lavin and Gray 2016) along the height alone: four rows of output take six 1×3 convolutions
in place of twelve. Along both sides, eager operators would spend the gain on moving tiles about. cuDNN has its own.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# With fewer channels or rows, the additions cost about what the multiplications save.
_LEAST_CHANNELS, _LEAST_ROWS = 128, 24
_KERNEL_TRANSFORM = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))  # in 24ths


def use_winograd(network: nn.Module) -> None:
    """Gives the convolutions that gain from it a `forward` whose result differs only by float32's rounding.

    They keep their class and their weights, and run as before on a GPU, in half, for a gradient and when compiled.
    """
    for conv in network.modules():
        if (
            type(conv) is nn.Conv2d
            and "forward" not in vars(conv)
            and min(conv.in_channels, conv.out_channels) >= _LEAST_CHANNELS
            and (conv.kernel_size, conv.stride, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
            and (conv.groups, conv.padding_mode) == (1, "zeros")
        ):
            conv.forward = partial(_forward, conv)  # type: ignore[method-assign]


def _forward(conv: nn.Conv2d, x: Tensor) -> Tensor:
    applies = (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dim() == 4
        and x.shape[2] >= _LEAST_ROWS
        and x.dtype == conv.weight.dtype == torch.float32
        and not (torch.is_autocast_enabled("cpu") or torch.is_grad_enabled())
    )
    return _convolve(x, conv.weight, conv.bias) if applies else nn.Conv2d.forward(conv, x)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `conv2d(x, weight, bias, padding=1)`. As in the paper, `d` is a tile's rows and `m` their products."""
    images, _, rows, columns = x.shape
    whole_rows = rows + -rows % 4
    padded = F.pad(x, (0, 0, 1, whole_rows - rows + 1))
    d = [padded[:, :, row : row + whole_rows - 3 : 4] for row in range(6)]
    kernels = torch.tensordot(weight.new_tensor(_KERNEL_TRANSFORM) / 24, weight.permute(2, 0, 3, 1), dims=1)

    def product(index: int, mixed_rows: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.conv2d(mixed_rows, kernels[index, :, None].permute(0, 3, 1, 2), bias, padding=(0, 1))

    even, odd = d[4].sub(d[2], alpha=4), d[3].sub(d[1], alpha=4)
    m1 = product(1, even + odd, bias)  # Every row of the output takes this one once.
    m2 = product(2, even.sub_(odd))
    even, odd = d[4] - d[2], d[3] - d[1]
    m3 = product(3, even.add(odd, alpha=2))
    m4 = product(4, even.sub(odd, alpha=2))
    m0 = product(0, even.add_(d[0] - d[2], alpha=4))
    m5 = product(5, (d[5] - d[3]).sub_(odd, alpha=4))

    sum12, sum34, difference12, difference34 = m1 + m2, m3 + m4, m1.sub_(m2), m3.sub_(m4)
    output = x.new_empty(images, whole_rows, columns, len(weight)).permute(0, 3, 1, 2)
    torch.add(m0.add_(sum12), sum34, out=output[:, :, 0::4])
    torch.add(difference12, difference34, alpha=2, out=output[:, :, 1::4])
    torch.add(sum12, sum34, alpha=4, out=output[:, :, 2::4])
    torch.add(m5.add_(difference12), difference34, alpha=8, out=output[:, :, 3::4])
    return output if rows == whole_rows else output[:, :, :rows].contiguous(memory_format=torch.channels_last)
