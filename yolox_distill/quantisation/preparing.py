"""Preparing a float network for a converter that quantises it by each tensor's extremes, as RKNN's and TFLite's do.

Such a converter neither clips nor corrects biases, so both are built into the float network. A channel is clipped
above by a ReLU6, which converters fuse, and below by moving a part of its bias into the layers that read it (Nagel et
al. 2019).
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from yolox_distill.quantisation.dataflow import FIXED, Dataflow, Partition, Site, dataflow, folded_copy
from yolox_distill.quantisation.equalising import channel_scales, expected_reach, rescale
from yolox_distill.quantisation.gating import gate_uneven_blocks
from yolox_distill.quantisation.measuring import (
    CLIPPING_WEIGHT,
    MEASURED_IMAGES,
    ChannelRanges,
    Ranges,
    backward_passes,
    observed_ranges,
)
from yolox_distill.quantisation.rounding import round_weights
from yolox_distill.quantisation.scheme import HIGHEST_INT8, QUANT_MAX
from yolox_distill.quantisation.simulation import block_of

_RELU6_END = 6.0
_BINS = 48
_WORTH_CLIPPING = 2e-4  # of the rounding error of all channels. For less, clipping is not worth its risk.
_EVEN_SHARE = 0.1  # of the gradients, spread over all positions: on other images, objects lie elsewhere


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
    original, network = network, folded_copy(network)
    images = images.to(next(network.parameters()).device)
    gate_uneven_blocks(network, images)
    flow = dataflow(network, images)
    ranges = observed_ranges(network, flow, images)
    ties = _ties(flow)
    rectified = [
        site
        for site, role in flow.items()
        if site.side == "output" and ties.root(role.scales[0]) != ties.root(FIXED)
        if (block := block_of(network, site.path)) and type(block.act) is nn.ReLU and role.limits[0] == 0
    ]
    _narrow(network, flow, ranges, images, rectified)
    scales = channel_scales(network, flow, ranges, images, QUANT_MAX / HIGHEST_INT8, corrects_bias=True)
    if scales:
        # Tensors that are added or joined share one factor, which brings the widest of them to the end of a ReLU6.
        ends: dict[Hashable, float] = defaultdict(float)
        for site in rectified:
            root = ties.root(flow[site].scales[0])
            ends[root] = max(ends[root], float((expected_reach(ranges, flow, site) / scales[site]).max()))
            network.set_submodule(f"{site.path.removesuffix('conv')}act", nn.ReLU6())
        factors = {site: ends.get(ties.root(flow[site].scales[0]), _RELU6_END) / _RELU6_END for site in scales}
        rescale(network, {site: scales[site] * factors[site] for site in scales})
    elif rectified:  # Its dataflow was misread, so the biases must not move either.
        network = folded_copy(original)
    round_weights(network, [site for site in flow if site.side == "input"], images[:MEASURED_IMAGES], symmetric_weights)
    return network


def _ties(flow: Dataflow) -> Partition:
    """Returns the sets of scales that meet in some range."""
    ties = Partition()
    for role in flow.values():
        for number in role.scales:
            ties.unite(number, ("group", role.group))
    return ties


def _narrow(network: nn.Module, flow: Dataflow, ranges: Ranges, images: Tensor, rectified: list[Site]) -> None:
    """Narrows `ranges` at these ReLUs' inputs to each channel's best window, and moves that to start at 0."""
    lows = {site: ranges[site].lows.clamp(min=0) for site in rectified}
    widths = {site: (ranges[site].highs - lows[site]).clamp(min=1e-6) / _BINS for site in rectified}
    harms = _harms_by_value(network, images, lows, widths)
    before = {site: harms[site].sum(1) * (ranges[site].highs / QUANT_MAX) ** 2 / 12 for site in rectified}
    least_gain = _WORTH_CLIPPING * sum(float(errors.sum()) for errors in before.values())
    for site in rectified:
        readers = _unpadded_readers(network, flow, site)
        edges = lows[site][:, None] + widths[site][:, None] * torch.arange(_BINS + 1)
        starts, ends, errors = _best_windows(edges, harms[site], may_shift=bool(readers))
        gains, seen = before[site] - errors > least_gain, ranges[site]
        starts, ends = starts * gains, torch.where(gains, ends, seen.highs)
        narrowed = ChannelRanges(torch.where(gains, 0, seen.lows), seen.means - starts, ends - starts)
        ranges[site] = narrowed
        for reader in readers:
            ranges[reader] = ChannelRanges(narrowed.lows, ranges[reader].means - starts, narrowed.highs)
            conv: Any = network.get_submodule(reader.path)
            sums = conv.weight.sum(dim=(2, 3)).unflatten(0, (conv.groups, -1))
            _add_bias(conv, (sums @ starts.to(sums.device).view(conv.groups, -1, 1)).flatten())
        _add_bias(network.get_submodule(site.path), -starts)


def _add_bias(conv: Any, values: Tensor) -> None:
    conv.bias = nn.Parameter(values.to(conv.weight.device) + (0 if conv.bias is None else conv.bias), False)


def _unpadded_readers(network: nn.Module, flow: Dataflow, site: Site) -> list[Site]:
    """Returns the convolutions that read a tensor, if nothing else does and none of them pads it with zeros."""
    readers = flow[site].readers
    return readers if all(network.get_submodule(one.path).padding == (0, 0) for one in readers) else []


def _harms_by_value(
    network: nn.Module, images: Tensor, lows: dict[Site, Tensor], widths: dict[Site, Tensor]
) -> dict[Site, Tensor]:
    """Returns the squared gradients at each site, summed by channel and by bin of the value."""
    sums = {site: torch.zeros(2, len(low), _BINS) for site, low in lows.items()}
    for samples, _ in backward_passes(network, lows, images) if lows else ():
        for site, *tensors in samples:
            values, gradient = (tensor.permute(0, 2, 3, 1).flatten(0, 2).cpu() for tensor in tensors)
            bins = ((values - lows[site]) / widths[site]).clamp_(0, _BINS - 1).int()
            bins = (bins + _BINS * torch.arange(len(lows[site]), dtype=torch.int32)).flatten()
            for total, weights in zip(sums[site], (gradient.square(), (values > 0).float()), strict=True):
                total += torch.bincount(bins, weights.flatten(), total.numel()).view_as(total)
    return {
        site: harms + _EVEN_SHARE * harms.sum(1, keepdim=True) * counts / counts.sum(1, keepdim=True).clamp(min=1)
        for site, (harms, counts) in sums.items()
    }


def _best_windows(edges: Tensor, harms: Tensor, may_shift: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each channel's start and end with the least error from rounding and clipping, and that error."""
    middles = (edges[:, None, 1:] + edges[:, None, :-1]) / 2
    starts = edges if may_shift else torch.zeros_like(edges[:, :1])
    below = ((starts[..., None] - middles).clamp(min=0) ** 2 * harms[:, None]).sum(2)
    above = ((middles - edges[..., None]).clamp(min=0) ** 2 * harms[:, None]).sum(2)
    spans = edges[:, None] - starts[..., None]
    rounding = harms.sum(1)[:, None, None] * (spans / QUANT_MAX) ** 2 / 12
    errors = (rounding + CLIPPING_WEIGHT * (below[..., None] + above[:, None])).masked_fill(spans <= 0, torch.inf)
    least, best = errors.flatten(1).min(1)
    rows = torch.arange(len(edges))
    return starts[rows, best // edges.shape[1]], edges[rows, best % edges.shape[1]], least
