"""Fake quantisation: a float network computes what its int8 file will, with straight-through gradients.

The simulation follows Jacob et al. (2018), and the correction of the bias Nagel et al. (2019).
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolox_distill.models.blocks import BaseConv
from yolox_distill.precision import float32_region
from yolox_distill.quantisation.scheme import QUANT_MAX, LayerScheme, QuantisationParameters, Scheme

_SMALLEST_SCALE = 1e-30  # for a filter of zeros


class _FakeQuantise(torch.autograd.Function):
    """Clamps and rounds to multiples of `scale`. It divides as QuantizeLinear does, where torch's own multiplies."""

    @staticmethod
    def forward(context: Any, values: Tensor, scale: float, low: float, high: float) -> Tensor:
        context.save_for_backward(values)
        context.limits = low - scale / 2, high + scale / 2
        return values.clamp(low, high).div_(scale).round_().mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return torch.ops.aten.hardtanh_backward(gradient, *context.saved_tensors, *context.limits), None, None, None


class FakeQuantiser:
    """Quantises a feature map and dequantises it again, in float32 under every precision."""

    def __init__(self, parameters: QuantisationParameters, device: torch.device) -> None:
        scale, zero_point = parameters.scale, parameters.zero_point
        self.scale, self.low, self.high = scale, -zero_point * scale, (QUANT_MAX - zero_point) * scale
        given = filter(None, (parameters.channel_scales, parameters.folded_scales))
        factors = [torch.tensor(scales, device=device)[:, None, None] for scales in given]
        self.channel_scales = torch.stack(factors).prod(0) if factors else None
        self.inverse_channel_scales = None if self.channel_scales is None else 1 / self.channel_scales

    def equalised(self, values: Tensor) -> Tensor:
        """Returns the fake-quantised values, still divided by their channels' scales."""
        values = values.float() if self.inverse_channel_scales is None else values.float() * self.inverse_channel_scales
        return _FakeQuantise.apply(values, self.scale, self.low, self.high)

    def __call__(self, values: Tensor) -> Tensor:
        return self.equalised(values) if self.channel_scales is None else self.equalised(values) * self.channel_scales

    def as_hook(self, _: nn.Module, __: object, output: Tensor) -> Tensor:
        return self(output)


class FakeQuantisedConvolution:
    """Convolves a fake-quantised input with fake-quantised weights.

    Each filter has its own scale, so a BatchNorm that is folded in later changes none of its quantised weights.
    """

    def __init__(self, conv: nn.Conv2d, layer: LayerScheme, scheme: Scheme, norm: nn.BatchNorm2d | None = None) -> None:
        self.norm, self.quantises_bias = norm, not scheme.symmetric
        self.geometry: tuple[Any, ...] = (conv.stride, conv.padding, conv.dilation, conv.groups)
        self.quantiser, self.highest_weight = FakeQuantiser(layer.input, conv.weight.device), scheme.highest_weight

        def by_weight(of_inputs: Tensor) -> Tensor:
            by_group = of_inputs.view(conv.groups, -1, 1, 1)
            return by_group.repeat_interleave(conv.out_channels // conv.groups, dim=0)

        means = torch.tensor(layer.input_means, device=conv.weight.device)
        scales = self.quantiser.channel_scales
        self.means = by_weight(means if scales is None else means / scales.flatten())
        self.channel_scales = None if scales is None else by_weight(scales)

    def parameters(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the fake-quantised weights for an equalised input, and the bias that keeps each output's mean."""
        with float32_region():
            weight = weight if self.channel_scales is None else weight * self.channel_scales
            exact = weight.detach()
            scale = (exact.abs().amax(dim=(1, 2, 3), keepdim=True) / self.highest_weight).clamp(min=_SMALLEST_SCALE)
            error = (exact / scale).round() * scale - exact
            correction = -(error * self.means).sum(dim=(1, 2, 3))
            bias = correction if bias is None else bias + correction
            if self.quantises_bias:
                whole, unit = (bias + self._shift_of_norm()).detach(), scale.flatten() * self.quantiser.scale
                bias = bias + ((whole / unit).round() * unit - whole).nan_to_num(0, 0, 0)
            return weight + error, bias

    def _shift_of_norm(self) -> Tensor | float:
        """Returns the bias that the BatchNorm will add once it is folded in, in units of the unfolded output."""
        norm: Any = self.norm
        return norm.bias * (norm.running_var + norm.eps).sqrt() / norm.weight - norm.running_mean if norm else 0.0

    def __call__(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(self.quantiser.equalised(images), *self.parameters(weight, bias), *self.geometry)


def simulated(network: nn.Module, scheme: Scheme) -> nn.Module:
    """Returns a copy of the network that is fake-quantised by `scheme`."""
    network = copy.deepcopy(network)
    simulate(network, scheme)
    return network


def block_of(network: nn.Module, path: str) -> BaseConv | None:
    """Returns the ordinary block whose convolution is at `path`, if there is one."""
    parent, _, name = path.rpartition(".")
    block = network.get_submodule(parent)
    return block if name == "conv" and isinstance(block, BaseConv) and type(block).forward is BaseConv.forward else None


def simulate(network: nn.Module, scheme: Scheme) -> None:
    """Fake-quantises the network by `scheme`, in place and on its present device. Its state dict stays as it is."""
    for path, layer in scheme.layers.items():
        conv: Any = network.get_submodule(path)
        block = block_of(network, path)
        norm = block.bn if block and type(block.bn) is nn.BatchNorm2d and block.bn.track_running_stats else None
        # Not `forward`, which a float32 island replaces.
        conv._conv_forward = FakeQuantisedConvolution(conv, layer, scheme, norm)
        if layer.output and not scheme.symmetric:
            (norm or conv).register_forward_hook(FakeQuantiser(layer.output, conv.weight.device).as_hook)
    device = next(network.parameters()).device
    for path, parameters in () if scheme.symmetric else scheme.outputs.items():
        network.get_submodule(path).register_forward_hook(FakeQuantiser(parameters, device).as_hook)
