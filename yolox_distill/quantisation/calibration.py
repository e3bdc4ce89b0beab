"""Choosing one int8 range for each tensor of a network, after equalising its channels.

Channels that pass a SiLU cannot be equalised through the weights. Where that hurts, they get scales that the file
applies in float, after Xiao et al. (2023), SmoothQuant.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError
from yolox_distill.models.blocks import Focus
from yolox_distill.quantisation.dataflow import FIXED, Dataflow, Site, dataflow, folded_copy
from yolox_distill.quantisation.equalising import Scales, channel_scales, rescale
from yolox_distill.quantisation.measuring import (
    CLIPPING_WEIGHT,
    MEASURED_IMAGES,
    ChannelRanges,
    Ranges,
    backward_passes,
    layer_calls,
    observed_ranges,
)
from yolox_distill.quantisation.scheme import (
    HIGHEST_INT8,
    QUANT_MAX,
    LayerScheme,
    QuantisationParameters,
    Scheme,
    highest_weight,
)
from yolox_distill.quantisation.simulation import FakeQuantisedConvolution, FakeQuantiser, block_of

Parameters = dict[Site, QuantisationParameters]

CALIBRATION_IMAGES = 64
_HARMLESS = 2e-4  # a squared error of the detections, relative to their squared scores
_QUIETEST_CHANNEL = 0.25  # of the median one. A channel that was quiet on these images may not be on others.
_KEPT_SHARES = 0.87 ** torch.arange(10.0)  # of either end of a range


def calibrate(network: nn.Module, images: Tensor, *, symmetric: bool = False) -> Scheme:
    """Returns the scheme for a float network, which is left as it was.

    Args:
        images: Typical input in uint8, as [images, height, width, 3].
        symmetric: Every range is centred on 0.
    """
    network = folded_copy(network)
    images = images.to(next(network.parameters()).device)
    flow = dataflow(network, images)
    if not any(site.side == "input" for site in flow):
        raise UserError("The network has no plain Conv2d layer, and only those are quantised. Leave --int8 off.")
    empty = Scheme({}, symmetric, len(images), highest_weight(symmetric))
    ranges = observed_ranges(network, flow, images)
    weight_step = (HIGHEST_INT8 if symmetric else QUANT_MAX) / empty.highest_weight
    folded = channel_scales(network, flow, ranges, images, weight_step, corrects_bias=True)
    rescale(network, folded)
    ranges |= {site: ranges[site] / scales for site, scales in folded.items()}

    options = [_extremes(flow, ranges, symmetric), _with_channel_scales(network, flow, ranges, symmetric)]
    plain, scaled = _clipped(network, flow, images, options, symmetric)
    if scaled:
        schemes = [_scheme(empty, one, ranges, {}) for one in (plain, plain | scaled)]
        gains = _gains(network, flow, images[:MEASURED_IMAGES], schemes)
        plain |= {site: one for site, one in scaled.items() if gains[site] > _HARMLESS}
    return _scheme(empty, plain, ranges, folded)


def min_max_scheme(network: nn.Module, images: Tensor) -> Scheme:
    """Returns the scheme that an NPU's converter makes by default: every tensor's extremes, and no correction.

    With `simulated`, it estimates what a float network will score there.
    """
    network = folded_copy(network)
    flow = dataflow(network, images, rounds_silu=True)
    ranges = {
        site: replace(seen, means=torch.zeros_like(seen.means))
        for site, seen in observed_ranges(network, flow, images).items()
    }
    return _scheme(Scheme({}, False, len(images), HIGHEST_INT8), _extremes(flow, ranges, False), ranges, {})


def _extremes(flow: Dataflow, ranges: Ranges, symmetric: bool) -> Parameters:
    """Returns the parameters that cover all that was seen in each site's group."""
    ends: dict[int, list[float]] = defaultdict(list)
    for site, role in flow.items():
        useful = ranges[site].within(role.limits)
        ends[role.group] += float(useful.lows.min()), float(useful.highs.max())
    by_group = {group: QuantisationParameters.of_range(min(one), max(one), symmetric) for group, one in ends.items()}
    return {site: by_group[role.group] for site, role in flow.items()}


def _scheme(empty: Scheme, parameters: Parameters, ranges: Ranges, folded: Scales) -> Scheme:
    """Returns the scheme for the network as it was before it took over the `folded` scales."""
    parameters = parameters | {site: replace(parameters[site], folded_scales=folded[site].tolist()) for site in folded}
    layers = {
        site.path: LayerScheme(
            one, parameters[Site(site.path, "output")], (ranges[site].means * folded.get(site, 1)).tolist()
        )
        for site, one in parameters.items()
        if site.side == "input"
    }
    return replace(
        empty, layers=layers, outputs={at.path: one for at, one in parameters.items() if at.path not in layers}
    )


def _with_channel_scales(network: nn.Module, flow: Dataflow, ranges: Ranges, symmetric: bool) -> Parameters:
    """Returns parameters with a scale for each channel, for the convolutions that border on float."""
    # The first such input is the image. A network with no other stays in integers.
    _, *in_float = (site for site, role in flow.items() if site.side == "input" and role.rounds)
    sizes, found = Counter(role.group for role in flow.values()), {}
    # Without channel scales, the export can merge the slicing into a stem.
    stems = [layer for block in network.modules() if isinstance(block, Focus) for layer in block.modules()]
    for site, role in flow.items() if in_float else ():
        conv: Any = network.get_submodule(site.path)
        if type(conv) is not nn.Conv2d or sizes[role.group] > 1 or set(role.scales) != {FIXED}:
            continue
        if site.side == "output" and not symmetric:
            found[site] = _by_channel(ranges[site].within(role.limits), False, 1.0)
        elif site.side == "input" and conv not in stems:
            # The weights take over the scales. That is free where each filter reads one channel, and else is shared.
            found[site] = _by_channel(ranges[site], symmetric, 1.0 if conv.groups == conv.in_channels else 0.5)
    return found


def _by_channel(seen: ChannelRanges, symmetric: bool, strength: float) -> QuantisationParameters:
    scales = seen.reach.clamp(min=max(_QUIETEST_CHANNEL * float(seen.reach.median()), 1e-3)) ** strength
    seen /= scales
    return QuantisationParameters.of_range(float(seen.lows.min()), float(seen.highs.max()), symmetric, scales.tolist())


@torch.no_grad()
def _clipped(
    network: nn.Module, flow: Dataflow, images: Tensor, options: list[Parameters], symmetric: bool
) -> list[Parameters]:
    """Returns the options with narrower ranges, wherever finer steps gain more than clipping the extremes loses."""

    def is_measured(site: Site) -> bool:
        if symmetric or site.side == "input":
            return site.side == "input" and (symmetric or flow[site].rounds)
        # Outside a block, this may be the file's own output, whose extremes its reader may want.
        return sizes[flow[site].group] > 1 or Site(site.path, "input") not in flow or bool(block_of(network, site.path))

    sizes = Counter(role.group for role in flow.values())
    # For each group, the squared gradients summed by quantised value.
    sums = [defaultdict[int, Tensor](lambda: torch.zeros(QUANT_MAX + 1)) for _ in options]
    for samples, _ in backward_passes(network, list(filter(is_measured, flow)), images):
        for site, values, gradient in samples:
            for option, by_group in zip(options, sums, strict=True):
                if site in option:
                    by_group[flow[site].group] += _gradient_histogram(option[site], values, gradient)
    return [
        {site: _narrowed(one, by_group[flow[site].group], symmetric) for site, one in option.items()}
        for option, by_group in zip(options, sums, strict=True)
    ]


def _gradient_histogram(qparams: QuantisationParameters, values: Tensor, gradient: Tensor) -> Tensor:
    """Returns the sum of the squared gradients at each quantised value."""
    quantiser = FakeQuantiser(qparams, values.device)
    integers = quantiser.equalised(values).div_(qparams.scale).add_(qparams.zero_point + 0.5).byte()
    weights = (gradient if quantiser.channel_scales is None else gradient * quantiser.channel_scales).square()
    integers, weights = (tensor.permute(0, 2, 3, 1).flatten() for tensor in (integers, weights))
    return torch.bincount(integers, weights, minlength=QUANT_MAX + 1).cpu()


def _narrowed(qparams: QuantisationParameters, weights: Tensor, symmetric: bool) -> QuantisationParameters:
    """Returns the parameters of the range with the least error from rounding and clipping, under these weights."""
    values = (torch.arange(QUANT_MAX + 1) - qparams.zero_point) * qparams.scale
    shares = _KEPT_SHARES[:, None].expand(-1, 2) if symmetric else torch.cartesian_prod(_KEPT_SHARES, _KEPT_SHARES)
    lows, highs = (shares * values[[0, -1]]).split(1, dim=1)
    rounding = ((highs - lows) / QUANT_MAX).square() / 12
    clipping = (values - values.clamp(lows, highs)).square()
    best = int(((rounding + CLIPPING_WEIGHT * clipping) * weights).sum(1).argmin())
    narrowed = QuantisationParameters.of_range(float(lows[best]), float(highs[best]), symmetric, qparams.channel_scales)
    return narrowed if best else qparams


@torch.no_grad()
def _gains(network: nn.Module, flow: Dataflow, images: Tensor, schemes: list[Scheme]) -> dict[Site, float]:
    """Returns by how much the second scheme's squared error at each site is less, relative to the squared scores.

    The error at a convolution's input includes that of its weights.
    """
    convs: dict[str, Any] = {path: network.get_submodule(path) for path in schemes[0].layers}
    quantised = {
        path: [FakeQuantisedConvolution(conv, one.layers[path], one) for one in schemes] for path, conv in convs.items()
    }
    gains, total = defaultdict[Site, float](float), 1e-12
    for samples, scores in backward_passes(network, flow, images):
        total += float(scores.square().sum())
        for before, (site, after, gradient) in layer_calls(samples):
            conv, outputs = convs[site.path], (one.layers[site.path].output for one in schemes)
            by_input = [one(before.values, conv.weight, conv.bias) for one in quantised[site.path]]
            by_output = [FakeQuantiser(one, after.device)(after) for one in outputs if one]
            for side, results in ((before.site, by_input), (site, by_output)):
                first, second = (float(((result - after) * gradient).sum()) ** 2 for result in results)
                gains[side] += first - second
    return {site: gains[site] / total for site in flow}
