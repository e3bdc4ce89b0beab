"""The layers that backbone, neck and head are made of, and folding their BatchNorm for inference."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from yolox_distill.errors import UserError, suggestion


class SiLU(nn.SiLU):
    """A SiLU that works in place only without gradient: autograd needs the input, and would first copy it."""

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, inplace=not input.requires_grad)


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": SiLU,
    "relu": lambda: nn.ReLU(inplace=True),
    "lrelu": lambda: nn.LeakyReLU(0.1, inplace=True),
}


def scaled_width(channels: int, width: float) -> int:
    """Rounds the stem and scales the rest from it, so that the stages fit together at any width."""
    return channels * int(64 * width) // 64


def scaled_depth(depth: float) -> int:
    return max(round(3 * depth), 1)


class BaseConv(nn.Module):
    """Convolution, BatchNorm, activation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        ksize: int,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
        act: str = "silu",
    ) -> None:
        super().__init__()
        if act not in ACTIVATIONS:
            raise UserError(f"There is no activation {act!r}. {suggestion(act, ACTIVATIONS)}")
        self.conv = nn.Conv2d(in_channels, out_channels, ksize, stride, ksize // 2, groups=groups, bias=bias)
        self.bn: nn.Module = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.act = ACTIVATIONS[act]()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))


class DWConv(nn.Module):
    """A depthwise block, then a pointwise one."""

    def __init__(self, in_channels: int, out_channels: int, ksize: int, stride: int = 1, act: str = "silu") -> None:
        super().__init__()
        self.dconv = BaseConv(in_channels, in_channels, ksize, stride, groups=in_channels, act=act)
        self.pconv = BaseConv(in_channels, out_channels, 1, act=act)

    def forward(self, x: Tensor) -> Tensor:
        return self.pconv(self.dconv(x))


def conv3x3(in_channels: int, out_channels: int, stride: int, depthwise: bool, act: str) -> nn.Module:
    return (DWConv if depthwise else BaseConv)(in_channels, out_channels, 3, stride, act=act)


class Bottleneck(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shortcut: bool = True,
        expansion: float = 0.5,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        super().__init__()
        inner = int(out_channels * expansion)
        self.conv1 = BaseConv(in_channels, inner, 1, act=act)
        self.conv2 = conv3x3(inner, out_channels, 1, depthwise, act)
        self.shortcut = shortcut and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv2(self.conv1(x))
        return x + branch if self.shortcut else branch


class CSPLayer(nn.Module):
    """A cross-stage partial layer (Wang et al. 2020): half the channels pass `n` bottlenecks, half go round."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        n: int = 1,
        shortcut: bool = True,
        expansion: float = 0.5,
        depthwise: bool = False,
        act: str = "silu",
    ) -> None:
        super().__init__()
        half = int(out_channels * expansion)
        self.conv1 = BaseConv(in_channels, half, 1, act=act)
        self.conv2 = BaseConv(in_channels, half, 1, act=act)
        self.conv3 = BaseConv(2 * half, out_channels, 1, act=act)
        self.m = nn.Sequential(*(Bottleneck(half, half, shortcut, 1.0, depthwise, act) for _ in range(n)))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3(torch.cat([self.m(self.conv1(x)), self.conv2(x)], dim=1))


class SPPBottleneck(nn.Module):
    """Joins a map with its maxima over windows of 5, 9 and 13 (He et al. 2015)."""

    def __init__(self, channels: int, act: str) -> None:
        super().__init__()
        self.conv1 = BaseConv(channels, channels // 2, 1, act=act)
        self.conv2 = BaseConv(4 * (channels // 2), channels, 1, act=act)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.conv1(x)]
        # Pooling a pooled map by 5 widens its window by 4, at a fraction of the wide window's cost.
        for _ in range(3):
            maps.append(F.max_pool2d(maps[-1], 5, stride=1, padding=2))
        return self.conv2(torch.cat(maps, dim=1))


class Focus(nn.Module):
    """Stacks each 2×2 square's pixels as channels: top left, bottom left, top right, bottom right."""

    def __init__(self, out_channels: int, act: str) -> None:
        super().__init__()
        self.conv = BaseConv(12, out_channels, 3, act=act)

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type == "cpu":
            # A CPU copies runs of three values ten times as slowly as it applies these one-hot kernels.
            picks = torch.eye(12, dtype=x.dtype, device=x.device).view(12, 2, 2, 3).permute(0, 3, 2, 1)
            return self.conv(F.conv2d(x, picks, stride=2))
        squares = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))  # [images, colour, row, dy, column, dx]
        # One copy, straight into channels-last.
        stacked = squares.permute(0, 2, 4, 5, 3, 1).flatten(3)
        return self.conv(stacked.permute(0, 3, 1, 2))


def fold_batch_norm(network: nn.Module) -> None:
    """Folds each BatchNorm into its convolution, in place. Blocks that a user has changed keep theirs."""
    for block in list(network.modules()):
        if not (isinstance(block, BaseConv) and type(block).forward is BaseConv.forward):
            continue
        conv, norm = block.conv, block.bn
        if type(conv) is not nn.Conv2d or type(norm) is not nn.BatchNorm2d:
            continue
        if norm.running_mean is not None and norm.running_var is not None:
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            block.bn = nn.Identity()
