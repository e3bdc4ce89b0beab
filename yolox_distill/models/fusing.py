"""Running a frozen network's convolutions and SiLUs as one oneDNN call each, on a CPU in float32."""

from typing import Any

import torch
from torch import Tensor, nn

from yolox_distill.models.blocks import BaseConv, SiLU


def fuse_for_cpu(network: nn.Module) -> None:
    """Fuses, in place, each plain block whose BatchNorm is folded. The weights must not change from here on.

    A block keeps its layers, and runs them as before under autocast, for a gradient, for a hook and when compiled.
    """
    if not torch.backends.mkldnn.is_available():
        return
    for block in network.modules():
        if isinstance(block, BaseConv) and _is_plain(block) and block.conv.weight.is_cpu:
            block.forward = _FusedForward(block)  # type: ignore[method-assign]


def _is_plain(block: BaseConv) -> bool:
    conv = block.conv
    return (
        type(block).forward is BaseConv.forward
        and not any("forward" in vars(module) for module in block.modules())
        and (type(conv), type(block.bn)) == (nn.Conv2d, nn.Identity)
        and type(block.act) in (SiLU, nn.SiLU)
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
    )


class _FusedForward:
    """A block's `forward`. It is no closure, so that deepcopy and pickle bind it to the block's copy."""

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
