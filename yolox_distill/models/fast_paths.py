"""Faster `forward` methods for the standard layers in a training step.

The layers keep their class, since users' code finds them by it, and their state-dict keys. No replacement is a closure,
so that deepcopy and pickle bind it to the layer's copy.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolox_distill.models.blocks import BaseConv, SiLU, plain_blocks


def stop_counting_batches(network: nn.Module) -> None:
    """Makes each plain BatchNorm leave `num_batches_tracked` as it is, which only one without a momentum reads.

    Counting takes a kernel launch for each layer, and launches are what a small network's step on a GPU waits for.
    """
    for norm in network.modules():
        if type(norm) is nn.BatchNorm2d and "forward" not in vars(norm):
            norm.forward = partial(_uncounted_forward, norm)  # type: ignore[method-assign]


def _uncounted_forward(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    if not (norm.training and norm.track_running_stats) or norm.momentum is None:
        return nn.BatchNorm2d.forward(norm, x)
    return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, True, norm.momentum, norm.eps)


def fuse_for_cpu(network: nn.Module) -> None:
    """Makes each folded block of a frozen network run its convolution and SiLU as one oneDNN call, on a CPU in float32.

    The weights must not change from here on. A block runs its own layers as before under autocast, for a gradient, for
    a hook and when compiled.
    """
    if not torch.backends.mkldnn.is_available():
        return
    for block in plain_blocks(network):
        if _can_fuse(block):
            block.forward = _FusedForward(block)


def _can_fuse(block: BaseConv) -> bool:
    return (
        block.conv.weight.is_cpu
        and not any("forward" in vars(module) for module in block.modules())
        and type(block.bn) is nn.Identity
        and type(block.act) in (SiLU, nn.SiLU)
        and block.conv.padding_mode == "zeros"
        and not isinstance(block.conv.padding, str)
    )


class _FusedForward:
    """A block's fused `forward`, which keeps the weights in oneDNN's layout."""

    def __init__(self, block: BaseConv) -> None:
        self.block = block
        self._packed: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_packed": None}  # oneDNN's tensors cannot be copied.

    def __call__(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not self._applies_to(x):
            return BaseConv.forward(self.block, x)
        conv = self.block.conv
        geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        # These are the operators that torch.compile uses for frozen networks; torch has no public name for them.
        if self._packed is None:
            # torch would bring the weights into oneDNN's layout on every call.
            self._packed = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *geometry, x.shape)
        return torch.ops.mkldnn._convolution_pointwise(x, self._packed, conv.bias, *geometry, "swish", [], "")

    def _applies_to(self, x: Tensor) -> bool:
        weight = self.block.conv.weight
        return (
            x.is_cpu
            and bool(torch.backends.mkldnn.enabled)
            and x.dtype == weight.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
            and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in self.block.children())
        )
