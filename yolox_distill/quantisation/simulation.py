"""Making a float network compute what its int8 file will, with gradients that pass straight through the rounding.

The simulation follows Jacob et al. (2018), and the correction of the bias Nagel et al. (2019).
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolox_distill.models.blocks import BaseConv
from yolox_distill.precision import float32_region
from yolox_distill.quantisation.scheme import HIGHEST_CODE, Grid, Layer, Scheme

_SMALLEST_STEP = 1e-30  # for a filter of zeros


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, step: float, low: float, high: float) -> Tensor:
        context.save_for_backward(values)
        context.limits = low - step / 2, high + step / 2
        return values.clamp(low, high).div_(step).round_().mul_(step)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return torch.ops.aten.hardtanh_backward(gradient, *context.saved_tensors, *context.limits), None, None, None


class Rounding:
    """Rounds a feature map to a grid, in float32 under every precision."""

    def __init__(self, grid: Grid, device: torch.device) -> None:
        self.step, self.low, self.high = grid.step, -grid.zero * grid.step, (HIGHEST_CODE - grid.zero) * grid.step
        self.scales = torch.tensor(grid.channel_scales, device=device)[:, None, None] if grid.channel_scales else None
        self.inverse_scales = None if self.scales is None else 1 / self.scales

    def equalised(self, values: Tensor) -> Tensor:
        """Returns the rounded values, still divided by their channels' scales."""
        values = values.float() if self.inverse_scales is None else values.float() * self.inverse_scales
        return _Round.apply(values, self.step, self.low, self.high)

    def __call__(self, values: Tensor) -> Tensor:
        return self.equalised(values) if self.scales is None else self.equalised(values) * self.scales

    def as_hook(self, _: nn.Module, __: object, output: Tensor) -> Tensor:
        return self(output)


class RoundedConvolution:
    """Convolves a rounded input with rounded weights.

    Each filter has its own step, so a BatchNorm that is folded in later changes none of its codes.
    """

    def __init__(self, conv: nn.Conv2d, layer: Layer, highest_weight: int, norm: nn.BatchNorm2d | None = None) -> None:
        self.norm, self.rounds_bias = norm, layer.output is not None
        self.geometry: tuple[Any, ...] = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.rounding, self.highest_weight = Rounding(layer.input, conv.weight.device), highest_weight

        def by_weight(of_inputs: Tensor) -> Tensor:
            by_group = of_inputs.view(conv.groups, -1, 1, 1)
            return by_group.repeat_interleave(conv.out_channels // conv.groups, dim=0)

        means, scales = torch.tensor(layer.input_means, device=conv.weight.device), self.rounding.scales
        self.means = by_weight(means if scales is None else means / scales.flatten())
        self.scales = None if scales is None else by_weight(scales)

    def parameters(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the rounded weights for an equalised input, and the bias that keeps each output's mean."""
        with float32_region():
            weight = weight if self.scales is None else weight * self.scales
            exact = weight.detach()
            step = (exact.abs().amax(dim=(1, 2, 3), keepdim=True) / self.highest_weight).clamp(min=_SMALLEST_STEP)
            error = (exact / step).round() * step - exact
            correction = -(error * self.means).sum(dim=(1, 2, 3))
            bias = correction if bias is None else bias + correction
            if self.rounds_bias:
                whole, unit = (bias + self._shift_of_norm()).detach(), step.flatten() * self.rounding.step
                bias = bias + ((whole / unit).round() * unit - whole).nan_to_num(0, 0, 0)
            return weight + error, bias

    def _shift_of_norm(self) -> Tensor | float:
        """Returns the bias that the BatchNorm will add once it is folded in, in units of the unfolded output."""
        norm: Any = self.norm
        return norm.bias * (norm.running_var + norm.eps).sqrt() / norm.weight - norm.running_mean if norm else 0.0

    def __call__(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(self.rounding.equalised(images), *self.parameters(weight, bias), *self.geometry)


def simulated(network: nn.Module, scheme: Scheme) -> nn.Module:
    """Returns a copy that rounds as `scheme` says."""
    network = copy.deepcopy(network)
    simulate(network, scheme)
    return network


def block_of(network: nn.Module, path: str) -> BaseConv | None:
    """Returns the ordinary block whose convolution is at `path`, if there is one."""
    parent, _, name = path.rpartition(".")
    block = network.get_submodule(parent)
    return block if name == "conv" and isinstance(block, BaseConv) and type(block).forward is BaseConv.forward else None


def simulate(network: nn.Module, scheme: Scheme) -> None:
    """Makes the network round as `scheme` says, in place and on its present device. Its state dict stays as it is."""
    for path, layer in scheme.layers.items():
        conv: Any = network.get_submodule(path)
        block = block_of(network, path)
        norm = block.bn if block and type(block.bn) is nn.BatchNorm2d and block.bn.track_running_stats else None
        # Not `forward`, which a float32 island replaces.
        conv._conv_forward = RoundedConvolution(conv, layer, scheme.highest_weight, norm)
        if layer.output:
            (norm or conv).register_forward_hook(Rounding(layer.output, conv.weight.device).as_hook)
