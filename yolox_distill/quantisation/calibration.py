"""Choosing a network's int8 ranges, and measuring which of its layers cannot bear them.

A layer that hurts is first equalised: its channels are scaled to one range, after Xiao et al. (2023), SmoothQuant.
One that still hurts stays in float.

The harm is measured by one backward pass of a random sum of the detections, which gives the first-order effect of
every layer's quantisation at once. The square of that effect is on average their squared error (Hutchinson 1989).
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError, suggestion
from yolox_distill.models.blocks import Focus, fold_batch_norm
from yolox_distill.quantisation.scheme import QUANT_MAX, LayerScheme, QuantisationParameters, Scheme
from yolox_distill.quantisation.simulation import FakeQuantisedConvolution, FakeQuantiser, block_of
from yolox_distill.structures import Predictions, network_input

_Options = dict[str, list[LayerScheme]]  # the ways to quantise each convolution, by its path

CALIBRATION_IMAGES = 64
_MEASURED_IMAGES = 32
_HARMLESS = 2e-4  # a squared error of the detections, relative to their squared scores
_WORTH_FLOAT = 0.02  # of all layers' error
_MOST_IN_FLOAT = 0.1  # of the multiply-adds
_QUIETEST_CHANNEL = 0.25  # of the median one. A channel that was quiet on these images may not be on others.
_FLAT_BELOW = {nn.SiLU: -8.0, nn.ReLU: 0.0}  # Lower inputs give the same output, so the range may end there.
_BOX_WEIGHT = 2.0
_KEPT_SHARES = 0.87 ** torch.arange(10.0)  # of either end of a range
_CLIPPING_WEIGHT = 16.0  # Clipped values lie side by side and err one way, so their errors add up.


@dataclass(frozen=True)
class _ChannelRanges:
    """The lowest, mean and highest value of each channel of a tensor."""

    lows: Tensor
    means: Tensor
    highs: Tensor

    def per_tensor(self, symmetric: bool) -> QuantisationParameters:
        return QuantisationParameters.of_range(float(self.lows.min()), float(self.highs.max()), symmetric)

    def equalised(self, symmetric: bool, strength: float = 1.0) -> QuantisationParameters:
        reach = torch.maximum(-self.lows, self.highs)
        scales = reach.clamp(min=max(_QUIETEST_CHANNEL * float(reach.median()), 1e-3)) ** strength
        low, high = float((self.lows / scales).min()), float((self.highs / scales).max())
        return QuantisationParameters.of_range(low, high, symmetric, scales.tolist())


class _ConvolutionCall(NamedTuple):
    """One run of a convolution, with the gradients of the random sum."""

    path: str
    input: Tensor
    output: Tensor
    at_input: Tensor
    at_output: Tensor


def calibrate(
    network: nn.Module,
    images: Tensor,
    *,
    symmetric: bool = False,
    float_layers: Sequence[str] | None = None,
    equalise: bool = True,
) -> Scheme:
    """Returns the scheme for a float network, which is left as it was.

    Args:
        images: Typical input in uint8, as [images, height, width, 3].
        symmetric: Every range is centred on 0.
        float_layers: Patterns of the paths that stay in float. With None, they are found by measuring.
        equalise: Layers may get a scale for each channel.
    """
    network = copy.deepcopy(network).eval().requires_grad_(False)
    fold_batch_norm(network)
    images = images.to(next(network.parameters()).device)
    inputs, outputs, costs = _observed_ranges(network, images)
    stems = [layer for block in network.modules() if isinstance(block, Focus) for layer in block.modules()]
    plain, equalised = {}, {}
    for path, conv in _convolutions(network).items():
        if path in costs:
            before, after = inputs[path], _useful_range(outputs[path], network, path)
            means, of_output = before.means.tolist(), None if symmetric else after.per_tensor(False)
            plain[path] = LayerScheme(before.per_tensor(symmetric), of_output, means)
            # The weights take over the scales. That is free where each filter reads one channel, and else is shared.
            of_input = before.equalised(symmetric, 1.0 if conv.groups == conv.in_channels else 0.5)
            if conv in stems:  # Without channel scales, the export can merge the slicing into it.
                of_input = plain[path].input
            equalised[path] = LayerScheme(of_input, None if symmetric else after.equalised(False), means)
    if not plain:
        raise UserError("The network has no plain Conv2d layer, and only those are quantised. Leave --int8 off.")
    scheme = Scheme(plain, [], symmetric, 1.0, len(images))
    options = {path: [plain[path], *[equalised[path]] * equalise] for path in plain}
    options = _clipped(network, images, options, symmetric)
    plain, errors = {path: layers[0] for path, layers in options.items()}, dict[str, float]()
    if equalise or float_layers is None:
        measured = _sensitivities(network, images[:_MEASURED_IMAGES], options, scheme.highest_weight)
        for path, (by_input, by_output) in measured.items():
            first, last = (int(error[0] - error[-1] > _HARMLESS) for error in (by_input, by_output))
            plain[path] = replace(options[path][first], output=options[path][last].output)
            errors[path] = by_input[first] + by_output[last]
    in_float = _most_harmful(errors, costs) if float_layers is None else _matching(list(plain), float_layers)
    layers = {path: layer for path, layer in plain.items() if path not in in_float}
    if not layers:
        raise UserError("int8_float_layers names every convolution, so nothing would be quantised. Name fewer.")
    share = sum(costs[path] for path in layers) / sum(costs.values())
    return replace(scheme, layers=layers, float_layers=[path for path in plain if path in in_float], int8_share=share)


def _matching(paths: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """Returns the paths that match a shell-style pattern, or lie inside a module that does."""
    found = set()
    for pattern in patterns:
        matches = {path for path in paths if fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")}
        if not matches:
            raise UserError(
                f"int8_float_layers: no convolution's path matches {pattern!r}. {suggestion(pattern, paths)}"
            )
        found |= matches
    return found


@torch.no_grad()
def _observed_ranges(
    network: nn.Module, images: Tensor
) -> tuple[dict[str, _ChannelRanges], dict[str, _ChannelRanges], dict[str, int]]:
    """Returns the ranges of each convolution's input and output, and its multiply-adds."""
    seen: tuple[dict[str, list[Tensor]], ...] = (defaultdict(list), defaultdict(list))
    costs: dict[str, int] = defaultdict(int)

    def visit(path: str, *tensors: Tensor) -> None:
        for rows, tensor in zip(seen, tensors, strict=True):
            values = tensor.transpose(0, 1).flatten(1).contiguous()
            rows[path].append(torch.stack([values.amin(1), values.mean(1), values.amax(1)]))
        costs[path] += tensors[1].numel() * network.get_parameter(f"{path}.weight")[0].numel()

    with _observing(network, visit):
        for image in images.split(1):
            network(network_input(image))

    def summed_up(rows: list[Tensor]) -> _ChannelRanges:
        table = torch.stack(rows)
        if not table.isfinite().all():
            raise UserError("The network's values are not finite: it has diverged. Use an earlier checkpoint.")
        return _ChannelRanges(table[:, 0].amin(0), table[:, 1].mean(0), table[:, 2].amax(0))

    inputs, outputs = ({path: summed_up(rows) for path, rows in side.items()} for side in seen)
    return inputs, outputs, costs


def _useful_range(output: _ChannelRanges, network: nn.Module, path: str) -> _ChannelRanges:
    """Returns the part of a convolution's range that its activation tells apart."""
    block = block_of(network, path)
    for kind, floor in _FLAT_BELOW.items():
        if block and isinstance(block.bn, nn.Identity) and isinstance(block.act, kind):
            return replace(output, lows=output.lows.clamp(min=floor))
    return output


def _most_harmful(errors: dict[str, float], costs: dict[str, int]) -> set[str]:
    """Returns the layers to leave in float: of those that hurt, the ones that hurt most for their cost."""
    chosen, room = set(), _MOST_IN_FLOAT * sum(costs.values())
    for path in sorted(errors, key=lambda path: -errors[path] / costs[path]):
        if errors[path] > max(_HARMLESS, _WORTH_FLOAT * sum(errors.values())) and costs[path] <= room:
            chosen.add(path)
            room -= costs[path]
    return chosen


def _convolutions(network: nn.Module) -> dict[str, nn.Conv2d]:
    """Returns the layers that can be quantised, by their paths."""
    layers = network.named_modules()
    return {path: layer for path, layer in layers if type(layer) is nn.Conv2d and layer.padding_mode == "zeros"}


@contextmanager
def _observing(network: nn.Module, visit: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
    """Calls `visit` with the path, input and output of each convolution that runs."""

    def hook(path: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        visit(path, inputs[0], output)
        return output.clone()  # The activation may work in place.

    with ExitStack() as stack:
        for path, conv in _convolutions(network).items():
            # An input of its own, whose gradient is only what passes through this layer.
            stack.enter_context(conv.register_forward_pre_hook(lambda _, inputs: inputs[0].clone()))
            stack.enter_context(conv.register_forward_hook(partial(hook, path)))
        yield


@torch.no_grad()
def _clipped(network: nn.Module, images: Tensor, options: _Options, symmetric: bool) -> _Options:
    """Returns the options with narrower ranges, wherever finer steps gain more than clipping the extremes loses."""
    # For input and output, the squared gradients summed by quantised value.
    sums = {path: torch.zeros(len(layers), 2, QUANT_MAX + 1) for path, layers in options.items()}
    for calls, _ in _backward_passes(network, images):
        for call in calls:
            for layer, rows in zip(options[call.path], sums[call.path], strict=True):
                rows[0] += _gradient_histogram(layer.input, call.input, call.at_input)
                # Outside a block, this may be the file's own output, whose extremes its reader may want.
                if layer.output and block_of(network, call.path):
                    rows[1] += _gradient_histogram(layer.output, call.output, call.at_output)
    return {
        path: [
            replace(
                layer,
                input=_narrowed(layer.input, rows[0], symmetric),
                output=layer.output and _narrowed(layer.output, rows[1], symmetric),
            )
            for layer, rows in zip(layers, sums[path], strict=True)
        ]
        for path, layers in options.items()
    }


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
    best = int(((rounding + _CLIPPING_WEIGHT * clipping) * weights).sum(1).argmin())
    narrowed = QuantisationParameters.of_range(float(lows[best]), float(highs[best]), symmetric, qparams.channel_scales)
    return narrowed if best else qparams


@torch.no_grad()
def _sensitivities(
    network: nn.Module, images: Tensor, options: _Options, highest_weight: int
) -> dict[str, list[list[float]]]:
    """Returns each option's squared error, relative to the squared scores: from input and weights, then from output."""
    convs = _convolutions(network)
    quantised = {
        path: [FakeQuantisedConvolution(convs[path], one, highest_weight) for one in options[path]] for path in options
    }
    errors, total = {path: torch.zeros(2, len(layers)) for path, layers in options.items()}, 1e-12
    for calls, scores in _backward_passes(network, images):
        total += float(scores.square().sum())
        for path, before, after, _, gradient in calls:
            by_input = [conv(before, convs[path].weight, convs[path].bias) for conv in quantised[path]]
            by_output = [
                FakeQuantiser(one.output, after.device)(after) if one.output else after for one in options[path]
            ]
            effects = [((changed - after) * gradient).sum() for changed in (*by_input, *by_output)]
            errors[path] += torch.stack(effects).view(2, -1).square().cpu()
    return {path: (error / total).tolist() for path, error in errors.items()}


def _backward_passes(network: nn.Module, images: Tensor) -> Iterator[tuple[list[_ConvolutionCall], Tensor]]:
    """Yields for each image the calls of the convolutions, with their gradients, and the anchors' scores."""
    random, seen = torch.Generator().manual_seed(0), list[tuple[str, Tensor, Tensor]]()
    for image in images.split(1):
        seen.clear()
        with torch.enable_grad(), _observing(network, lambda *call: seen.append(call)):
            values, scores = _detections(network(network_input(image).requires_grad_()))
            signs = torch.randn(values.shape, generator=random).sign().to(values.device)
            reached = [call for call in seen if call[1].requires_grad]
            tensors = [tensor for call in reached for tensor in call[1:]]
            gradients = iter(torch.autograd.grad(values, tensors, signs, materialize_grads=True))
        yield [_ConvolutionCall(*call, next(gradients), next(gradients)) for call in reached], scores


def _detections(predictions: Predictions) -> tuple[Tensor, Tensor]:
    """Returns each anchor's score and, weighted by it, its box in shares of the box's own size; and the scores."""
    scores = predictions.scores().amax(dim=2, keepdim=True)
    offsets, log_sizes = predictions.raw_boxes.chunk(2, dim=2)
    boxes = torch.cat([offsets / log_sizes.detach().exp().clamp(min=0.5), log_sizes], dim=2)
    return torch.cat([scores, _BOX_WEIGHT * scores.detach() * boxes], dim=2), scores.detach()
