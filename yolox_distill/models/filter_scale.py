"""Changing the scale of a network's filters without changing what it computes.

A convolution before a BatchNorm gives the same at any scale. AdamW's step is absolute, so the scale still decides how
soon trained weights are overwritten, and files of the same network differ in it a thousandfold.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from yolox_distill.models.blocks import plain_blocks

_WIDE_FILTER = 256  # weights; past this many, the same step on each would turn a filter of fixed norm too far
_SAFE_VARIANCE = 2.0**14  # a quarter of float16's largest number


@torch.no_grad()
def normalise_filters(network: nn.Module, norm: float) -> None:
    """Gives this norm to each filter that will be trained, or more to a wide one."""
    for block in _scalable_blocks(network):
        filters = block.conv.weight.flatten(1)
        if block.conv.weight.requires_grad:
            lengths = filters.double().norm(dim=1)
            wanted = norm * max(filters.shape[1] / _WIDE_FILTER, 1.0) ** 0.5
            # A filter that weight decay has erased has no direction left to keep.
            _scale(block, torch.where(lengths > 1e-6 * lengths.max(), wanted / lengths, 1.0))


@torch.no_grad()
def within_half_range(network: nn.Module) -> nn.Module:
    """Returns a copy whose BatchNorm statistics fit float16, for tools that cast a whole network with `.half()`."""
    network = copy.deepcopy(network)
    for block in _scalable_blocks(network):
        _scale(block, (_SAFE_VARIANCE / block.bn.running_var.double()).sqrt().clamp(max=1))
    return network


def _scalable_blocks(network: nn.Module) -> Iterator[Any]:
    """Yields the blocks in which nothing but an ordinary BatchNorm sees the convolution's output."""
    for block in plain_blocks(network):
        norm = block.bn
        if type(norm) is nn.BatchNorm2d and norm.affine and norm.track_running_stats and block.conv.bias is None:
            yield block


def _scale(block: Any, factors: Tensor) -> None:
    norm, variance = block.bn, block.bn.running_var.double()
    # BatchNorm's eps does not scale along, so its weight makes up the difference.
    norm.weight.mul_(((variance * factors**2 + norm.eps) / (variance + norm.eps)).sqrt() / factors)
    norm.running_mean.mul_(factors)
    norm.running_var.mul_(factors**2)
    block.conv.weight.mul_(factors[:, None, None, None])
