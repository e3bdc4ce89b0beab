"""The layers that backbone, neck and head are made of, and folding their BatchNorm for inference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from yolox_distill.errors import UserError, suggestion


class SiLU(nn.SiLU):
    """A SiLU that works in place only without gradient: autograd needs the input, and would first copy it."""

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, inplace=self.inplace and not input.requires_grad)


ACTIVATIONS: dict[str, Callable[[bool], nn.Module]] = {
    "silu": SiLU,
    "relu": nn.ReLU,
    "lrelu": lambda inplace: nn.LeakyReLU(0.1, inplace),
}


def get_activation(name: str = "silu", inplace: bool = True) -> nn.Module:
    """Returns a new activation layer: "silu", "relu" or "lrelu"."""
    if name not in ACTIVATIONS:
        raise UserError(f"There is no activation {name!r}. {suggestion(name, ACTIVATIONS)}")
    return ACTIVATIONS[name](inplace)


def scaled_width(channels: int, width: float) -> int:
    """Returns `channels` at this width. It rounds the stem and scales the rest from that, so that the stages fit."""
    return channels * int(64 * width) // 64


def scaled_depth(depth: float) -> int:
    return max(round(3 * depth), 1)


class BaseConv(nn.Module):
    """A convolution followed by BatchNorm and an activation."""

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
        self.conv = nn.Conv2d(in_channels, out_channels, ksize, stride, (ksize - 1) // 2, groups=groups, bias=bias)
        self.bn: nn.Module = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.act = get_activation(act)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def fuseforward(self, x: Tensor) -> Tensor:
        """Runs the block without its BatchNorm, for a caller that has folded that into the convolution."""
        return self.act(self.conv(x))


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
    """A 1×1 block and a 3×3 block, with the input added to their result if `shortcut` is set and it fits."""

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
        self.use_add = shortcut and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv2(self.conv1(x))
        return x + branch if self.use_add else branch


class ResLayer(nn.Module):
    """Darknet's residual block, which halves the channels and restores them."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.layer1 = BaseConv(in_channels, in_channels // 2, 1, act="lrelu")
        self.layer2 = BaseConv(in_channels // 2, in_channels, 3, act="lrelu")

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layer2(self.layer1(x))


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
    """Spatial pyramid pooling (He et al. 2015): joins a map with its maxima over windows of `kernel_sizes`."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_sizes: Sequence[int] = (5, 9, 13), activation: str = "silu"
    ) -> None:
        super().__init__()
        half = in_channels // 2
        self.conv1 = BaseConv(in_channels, half, 1, act=activation)
        self.m = nn.ModuleList(nn.MaxPool2d(window, 1, window // 2) for window in kernel_sizes)
        self.conv2 = BaseConv((1 + len(self.m)) * half, out_channels, 1, act=activation)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.conv1(x)]
        is_usual = [type(pool) is nn.MaxPool2d and pool.kernel_size for pool in self.m] == [5, 9, 13]
        for pool in self.m:
            # Pooling a pooled map by 5 widens its window by 4, at a fraction of the wide window's cost.
            maps.append(F.max_pool2d(maps[-1], 5, stride=1, padding=2) if is_usual else pool(maps[0]))
        return self.conv2(torch.cat(maps, dim=1))


class Focus(nn.Module):
    """Stacks each 2×2 square's pixels as channels: top left, bottom left, top right, bottom right."""

    def __init__(self, in_channels: int, out_channels: int, ksize: int = 1, stride: int = 1, act: str = "silu") -> None:
        super().__init__()
        self.conv = BaseConv(4 * in_channels, out_channels, ksize, stride, act=act)

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type == "cpu" and x.shape[1] == 3:
            # A CPU copies runs of three values ten times as slowly as it applies these one-hot kernels.
            # They are made from `x`, since torch.eye would write this device into an exported program.
            picks = x.new_ones(12).diag().view(12, 2, 2, 3).permute(0, 3, 2, 1)
            return self.conv(F.conv2d(x, picks, stride=2))
        squares = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))  # [images, colour, row, dy, column, dx]
        # One copy, straight into channels-last.
        stacked = squares.permute(0, 2, 4, 5, 3, 1).flatten(3)
        return self.conv(stacked.permute(0, 3, 1, 2))


def plain_blocks(network: nn.Module) -> list[Any]:
    """Returns the network's `BaseConv` blocks, except those in which a user has replaced `forward` or `conv`."""
    blocks = (block for block in network.modules() if isinstance(block, BaseConv))
    return [block for block in blocks if type(block).forward is BaseConv.forward and type(block.conv) is nn.Conv2d]


def fold_batch_norm(network: nn.Module) -> None:
    """Folds each BatchNorm into its convolution, in place. Blocks that a user has changed keep theirs."""
    for block in plain_blocks(network):
        if type(block.bn) is nn.BatchNorm2d and block.bn.running_mean is not None:
            block.conv.weight, block.conv.bias = folded_weights(block)
            block.bn = nn.Identity()


def folded_weights(block: Any) -> tuple[Tensor, Tensor]:
    """Returns the weight and the bias of the one convolution that equals a block's convolution and BatchNorm."""
    conv, norm = block.conv, block.bn
    return fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
