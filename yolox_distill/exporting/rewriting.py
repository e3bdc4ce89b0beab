"""Rewriting a network's stem and pools, in place, into equal ones that converters take. Module paths stay."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolox_distill.models.blocks import BaseConv, Focus, SPPBottleneck

_USUAL_WINDOWS = [5, 9, 13]


class _MergedFocus(Focus):
    """A Focus whose convolution reads the image itself."""

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)


class _StackedPools(SPPBottleneck):
    """Pools by 3×3 windows only. Each widens the window of the map before it by 2."""

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.conv1(x)]
        for _ in range(2 * len(_USUAL_WINDOWS)):
            maps.append(F.max_pool2d(maps[-1], 3, stride=1, padding=1))
        return self.conv2(torch.cat(maps[::2], dim=1))


def merge_stem(network: nn.Module) -> None:
    """Replaces each Focus's slicing by doubling the kernel, the stride and the padding of its convolution."""
    for focus in network.modules():
        if type(focus) is Focus and type(focus.conv) is BaseConv and type(focus.conv.conv) is nn.Conv2d:
            conv: Any = focus.conv.conv
            by_square = conv.weight.unflatten(1, (2, 2, -1))  # [filter, dx, dy, colour, row, column]
            conv.weight = nn.Parameter(by_square.permute(0, 3, 4, 2, 5, 1).flatten(4).flatten(2, 3), False)
            conv.in_channels, conv.kernel_size = conv.weight.shape[1], tuple(conv.weight.shape[2:])
            conv.stride, conv.padding = (tuple(2 * side for side in pair) for pair in (conv.stride, conv.padding))
            focus.__class__ = _MergedFocus


def stack_pools(network: nn.Module) -> None:
    """Replaces the usual pools of each SPPBottleneck by six of 3×3."""
    for block in (block for block in network.modules() if type(block) is SPPBottleneck):
        if [type(pool) is nn.MaxPool2d and pool.kernel_size for pool in block.m] == _USUAL_WINDOWS:
            block.__class__ = _StackedPools
