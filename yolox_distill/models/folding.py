"""Folding BatchNorm into the convolution before it, for networks that no longer train."""

from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

from yolox_distill.models.blocks import BaseConv


def fold_batch_norm(network: nn.Module) -> None:
    """Folds in place, in float32. Blocks that a user has changed keep their BatchNorm."""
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
