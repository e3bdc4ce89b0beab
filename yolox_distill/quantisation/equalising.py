"""Equalising a network's channels without changing its function, after Nagel et al. (2019).

ReLU(y / s) = ReLU(y) / s for s > 0, and so for leaky ReLU, pools, upsampling, additions and concatenations. So a layer
may divide a channel by s if all that read the channel multiply their weights by s. A small s gives the channel finer
steps, and its weights coarser ones. The scales are those with the least error in the detections from both.
"""

import copy
from collections import defaultdict
from typing import Any

import torch
from loguru import logger
from torch import Tensor, nn

from yolox_distill.quantisation.dataflow import FIXED, Dataflow, Site, convolutions, dataflow, folded_copy
from yolox_distill.quantisation.gating import GatedSiLU
from yolox_distill.quantisation.measuring import MEASURED_IMAGES, Ranges, backward_passes, layer_calls, observed_ranges
from yolox_distill.quantisation.scheme import HIGHEST_INT8, QUANT_MAX
from yolox_distill.quantisation.simulation import block_of
from yolox_distill.structures import network_input

Scales = dict[Site, Tensor]  # by which the channels at a site are divided

_POWER = 32  # of the norm that stands for a maximum
_ITERATIONS = 100
_QUIETEST_CHANNEL = 0.1  # of its span before the ReLU. A channel that was quiet on these images may not be on others.
_DEAD_CHANNEL = 1e-3  # of the widest one
_LEAST_HARM = 0.01  # of the mean channel's. One that did not matter on these images may on others.
_TOLERANCE = 5e-3
_CHECKED_IMAGES = 2


def equalised(network: nn.Module, images: Tensor) -> nn.Module:
    """Returns a copy with the same predictions, whose channels are equalised wherever that is valid.

    Its BatchNorm is folded in, and its feature maps have other scales. `images` are typical input in uint8, as
    [images, height, width, 3].
    """
    network = folded_copy(network)
    images = images.to(next(network.parameters()).device)
    flow = dataflow(network, images)
    ranges = observed_ranges(network, flow, images)
    rescale(network, channel_scales(network, flow, ranges, images, QUANT_MAX / HIGHEST_INT8, corrects_bias=False))
    return network


def channel_scales(
    network: nn.Module, flow: Dataflow, ranges: Ranges, images: Tensor, weight_step: float, *, corrects_bias: bool
) -> Scales:
    """Returns the scales of the sites that have any, for a network with folded BatchNorm.

    Args:
        weight_step: A weight's step as a share of its filter's largest, over an activation's as a share of its range.
        corrects_bias: The biases will make up for the mean error of the rounded weights.
    """
    free = [site for site, role in flow.items() if set(role.scales) != {FIXED}]
    if not free:
        return {}
    of_channels, of_weights = _harms(network, flow, ranges, images[:MEASURED_IMAGES], free, corrects_bias)
    filters = [
        _Filters(network.get_parameter(f"{site.path}.weight"), harm * weight_step**2, flow[site].scales)
        for site, harm in of_weights.items()
    ]
    values = _balanced(flow, ranges, of_channels, filters)
    scales = {site: values[flow[site].scales].float() for site in free}
    if not _keeps_function(network, scales, images[:_CHECKED_IMAGES]):
        logger.warning(
            "The channels are not equalised, since that would change this network's output, so int8 will lose more. "
            "Look for a custom layer that is random, shares weights, or changes a tensor through a view."
        )
        return {}
    return scales


@torch.no_grad()
def rescale(network: nn.Module, scales: Scales) -> None:
    """Divides the channels at each site by their scales, through the weights of the layers there."""
    for (path, side), by_channel in scales.items():
        layer: Any = network.get_submodule(path)
        if type(layer) not in (nn.Conv2d, nn.BatchNorm2d):
            continue
        by_channel = by_channel.to(layer.weight.device)
        if side == "input":
            layer.weight.unflatten(0, (layer.groups, -1)).mul_(by_channel.view(layer.groups, 1, -1, 1, 1))
        else:
            for tensor in (one for one in (layer.weight, layer.bias) if one is not None):
                tensor.movedim(0, -1).div_(by_channel)
            if (block := block_of(network, path)) and isinstance(block.act, GatedSiLU):
                block.act.scales *= by_channel[:, None, None]


@torch.no_grad()
def _keeps_function(network: nn.Module, scales: Scales, images: Tensor) -> bool:
    original, changed = copy.deepcopy(network), copy.deepcopy(network)
    rescale(changed, scales)
    before, after = (one(network_input(images)) for one in (original, changed))
    return all(
        torch.allclose(getattr(before, name), getattr(after, name), _TOLERANCE, _TOLERANCE)
        for name in ("raw_boxes", "objectness", "classes")
    )


@torch.no_grad()
def _harms(
    network: nn.Module, flow: Dataflow, ranges: Ranges, images: Tensor, free: list[Site], corrects_bias: bool
) -> tuple[dict[Site, Tensor], dict[Site, Tensor]]:
    """Returns the squared gradients by channel, and for layers that mix channels by group, filter and channel."""
    layers = convolutions(network)
    of_channels = {site: torch.zeros(len(role.scales)) for site, role in flow.items() if role.rounds}
    of_weights: dict[Site, Tensor] = defaultdict(lambda: torch.zeros(()))
    mixing = {site for site in free if site.side == "input" and layers[site.path].weight.shape[1] > 1}
    for samples, _ in backward_passes(network, flow, images):
        for site, _, gradient in samples:
            if site in of_channels:
                of_channels[site] += gradient.square().sum(dim=(0, 2, 3)).cpu()
        for (site, values, _), after in layer_calls(samples):
            if site in mixing:
                conv: Any = layers[site.path]
                if corrects_bias:
                    values = values - ranges[site].means.to(values.device)[:, None, None]
                with torch.enable_grad():
                    weight = conv.weight.detach().requires_grad_()
                    (gradient,) = torch.autograd.grad(conv._conv_forward(values, weight, None), weight, after.gradient)
                by_weight = gradient.square().sum(dim=(2, 3)).unflatten(0, (conv.groups, -1))
                of_weights[site] = of_weights[site] + by_weight.cpu()
    return of_channels, of_weights


class _Filters:
    """The error from rounding one layer's weights, each filter in steps that follow its largest weight."""

    def __init__(self, weight: Tensor, harms: Tensor, scales: list[int]) -> None:
        sizes = weight.abs().amax(dim=(2, 3)).cpu().double().view(harms.shape)
        largest = sizes.amax(dim=2, keepdim=True).clamp(min=1e-30)
        self.powers, self.harms = (sizes / largest) ** _POWER, harms.double() * largest**2
        self.numbers = torch.tensor(scales)

    def slopes(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the parts of the error that rise with each channel's scale, and those that fall."""
        scales = values[self.numbers].view(len(self.harms), -1, 1)
        raised, inverse = (scales / scales.max()) ** _POWER, (scales.max() / scales) ** 2
        sums = (self.powers @ raised).clamp(min=1e-250)
        steps = sums ** (2 / _POWER)  # squared
        rising = raised * (self.powers.mT @ (self.harms @ inverse * steps / sums))
        return rising.flatten(), (inverse * (self.harms.mT @ steps)).flatten()


def _balanced(flow: Dataflow, ranges: Ranges, harms: dict[Site, Tensor], filters: list[_Filters]) -> Tensor:
    """Returns the value of each scale at which the errors that rise with it equal those that fall.

    The total is convex in the logarithms of the scales, so that is its minimum.
    """
    numbers = torch.tensor([number for site in harms for number in flow[site].scales])
    groups = torch.tensor([flow[site].group for site in harms for _ in flow[site].scales])
    reach = torch.cat([expected_reach(ranges, flow, site) for site in harms]).double()
    harm = torch.cat(list(harms.values())).double()

    def by_group(terms: Tensor, reduce: str) -> Tensor:
        empty = terms.new_zeros(int(groups.max()) + 1)
        return empty.scatter_reduce(0, groups, terms, reduce, include_self=False)[groups]

    values = reach.new_ones(max(max(role.scales) for role in flow.values()) + 1)
    values.scatter_reduce_(0, numbers, reach / by_group(reach, "amax"), "amax", include_self=False)[FIXED] = 1
    harm += _LEAST_HARM * by_group(harm * values[numbers] ** 2, "mean") / values[numbers] ** 2
    for _ in range(_ITERATIONS):
        widths = reach / values[numbers]
        widest = by_group(widths, "amax")
        shares = (widths / widest) ** _POWER
        total = by_group(shares, "sum")
        errors = harm * (values[numbers] * widest) ** 2 * total ** (2 / _POWER)
        rising, falling = (
            torch.full_like(values, 1e-100).index_add_(0, numbers, terms)
            for terms in (errors, by_group(errors, "sum") * shares / total)
        )
        for layer in filters:
            for sums, terms in zip((rising, falling), layer.slopes(values), strict=True):
                sums.index_add_(0, layer.numbers, terms)
        values *= ((falling / rising) ** (0.5 / _POWER)).clamp(0.9, 1.1)
        values[FIXED] = 1
    return values


def expected_reach(ranges: Ranges, flow: Dataflow, site: Site) -> Tensor:
    """Returns the largest size that each channel is expected to take."""
    seen = ranges[site]
    reach = torch.maximum(seen.within(flow[site].limits).reach, _QUIETEST_CHANNEL * (seen.highs - seen.lows))
    return reach.clamp(min=max(_DEAD_CHANNEL * float(reach.max()), 1e-6))
