"""Preparing a float network for a converter that quantises it by each tensor's extremes, as RKNN's and TFLite's do.

Such a converter neither clips nor corrects biases, so both are built into the float network.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from yolox_distill.quantisation.calibration import Parameters, clipped, extremes
from yolox_distill.quantisation.dataflow import FIXED, Dataflow, Partition, Site, dataflow, folded_copy
from yolox_distill.quantisation.equalising import channel_scales, rescale
from yolox_distill.quantisation.measuring import observed_ranges
from yolox_distill.quantisation.scheme import HIGHEST_INT8, QUANT_MAX
from yolox_distill.quantisation.simulation import block_of

_RELU6_END = 6.0


@torch.no_grad()
def prepared(network: nn.Module, images: Tensor, *, symmetric_weights: bool = True) -> nn.Module:
    """Returns a float copy that loses less in a converter's int8 than `equalised`, and is not exactly the network.

    It is equalised, its ReLUs clip rare extremes as ReLU6, and its weights are already rounded, with their biases
    corrected. So verify a file against this copy, and score it against the original.

    Args:
        images: Typical input in uint8, as [images, height, width, 3].
        symmetric_weights: The converter rounds each filter to ±127 steps, as TFLite's does. Otherwise it spreads 255
            steps from a filter's lowest weight to its highest, as RKNN's does.
    """
    network = folded_copy(network)
    images = images.to(next(network.parameters()).device)
    flow = dataflow(network, images)
    ranges = observed_ranges(network, flow, images)
    scales = channel_scales(network, flow, ranges, images, QUANT_MAX / HIGHEST_INT8, corrects_bias=True)
    rescale(network, scales)
    ranges |= {site: ranges[site] / by_channel for site, by_channel in scales.items()}
    for site in (site for site in flow if site.side == "input"):
        _round_weights(network.get_submodule(site.path), ranges[site].means, symmetric_weights)
    if scales:
        _clip(network, flow, *clipped(network, flow, images, [extremes(flow, ranges, False)], False))
    return network


def _round_weights(conv: Any, input_means: Tensor, symmetric: bool) -> None:
    """Rounds each filter as the converter will, and has its bias make up for the mean error (Nagel et al. 2019)."""
    exact = conv.weight.flatten(1)
    if symmetric:
        step = exact.abs().amax(1, keepdim=True) / HIGHEST_INT8
    else:
        step = (exact.amax(1, keepdim=True).clamp(min=0) - exact.amin(1, keepdim=True).clamp(max=0)) / QUANT_MAX
    error = ((exact / step).round() * step - exact).nan_to_num(0, 0, 0).view_as(conv.weight)
    means = input_means.to(error.device).view(conv.groups, 1, -1)
    correction = -(error.sum(dim=(2, 3)).unflatten(0, (conv.groups, -1)) * means).sum(2).flatten()
    conv.weight += error
    conv.bias = nn.Parameter(correction if conv.bias is None else conv.bias + correction, False)


def _clip(network: nn.Module, flow: Dataflow, narrowed: Parameters) -> None:
    """Scales tensors so that their narrowed ranges end at 6, where a ReLU6, which converters fuse, then clips them.

    Tensors that are added or joined share that factor, and the widest of them decides it.
    """
    tied = Partition()
    for role in flow.values():
        for number in role.scales:
            tied.unite(number, ("group", role.group))
    ends: dict[Hashable, float] = defaultdict(float)
    for site, role in flow.items():
        block, root = block_of(network, site.path), tied.root(role.scales[0])
        if site.side == "output" and block and type(block.act) is nn.ReLU and root != tied.root(FIXED):
            ends[root] = max(ends[root], narrowed[site].scale * (QUANT_MAX - narrowed[site].zero_point))
            block.act = nn.ReLU6()
    factors: dict[Site, Tensor] = {
        site: torch.full((len(role.scales),), end / _RELU6_END)
        for site, role in flow.items()
        if (end := ends.get(tied.root(role.scales[0])))
    }
    rescale(network, factors)
