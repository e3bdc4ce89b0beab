"""Choosing a network's int8 ranges, and measuring which of its layers cannot bear them.

A layer that hurts is first equalised: its channels are scaled to one range, after Xiao et al. (2023), SmoothQuant.
One that still hurts stays in float.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError, suggestion
from yolox_distill.models.blocks import Focus, fold_batch_norm
from yolox_distill.quantisation.measuring import clipped, convolutions, measure, visiting
from yolox_distill.quantisation.scheme import Grid, Layer, Scheme
from yolox_distill.quantisation.simulation import block_of
from yolox_distill.structures import network_input

CALIBRATION_IMAGES = 64
_MEASURED_IMAGES = 32
_HARMLESS = 2e-4  # a squared error of the detections, relative to their squared scores
_WORTH_FLOAT = 0.02  # of all layers' error
_MOST_IN_FLOAT = 0.1  # of the multiply-adds
_QUIETEST_CHANNEL = 0.25  # of the median one. A channel that was quiet on these images may not be on others.
_FLAT_BELOW = {nn.SiLU: -8.0, nn.ReLU: 0.0}  # Lower inputs give the same output, so they need no codes.


@dataclass(frozen=True)
class _Ranges:
    """The lowest, mean and highest value of each channel of a tensor."""

    lows: Tensor
    means: Tensor
    highs: Tensor

    def grid(self, symmetric: bool) -> Grid:
        return Grid.covering(float(self.lows.min()), float(self.highs.max()), symmetric)

    def equalised_grid(self, symmetric: bool, strength: float = 1.0) -> Grid:
        reach = torch.maximum(-self.lows, self.highs)
        scales = reach.clamp(min=max(_QUIETEST_CHANNEL * float(reach.median()), 1e-3)) ** strength
        low, high = float((self.lows / scales).min()), float((self.highs / scales).max())
        return Grid.covering(low, high, symmetric, scales.tolist())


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
        symmetric: Every grid is centred on 0.
        float_layers: Patterns of the paths that stay in float. With None, they are found by measuring.
        equalise: Layers may get a scale for each channel.
    """
    network = copy.deepcopy(network).eval().requires_grad_(False)
    fold_batch_norm(network)
    images = images.to(next(network.parameters()).device)
    inputs, outputs, costs = _observe(network, images)
    stems = [layer for block in network.modules() if isinstance(block, Focus) for layer in block.modules()]
    plain, equalised = {}, {}
    for path, conv in convolutions(network).items():
        if path in costs:
            before, after, means = inputs[path], _needed(outputs[path], network, path), inputs[path].means.tolist()
            plain[path] = Layer(before.grid(symmetric), None if symmetric else after.grid(False), means)
            # The weights take over the scales. That is free where each filter reads one channel, and else is shared.
            grid = before.equalised_grid(symmetric, 1.0 if conv.groups == conv.in_channels else 0.5)
            if conv in stems:  # Without channel scales, the export can merge the slicing into it.
                grid = plain[path].input
            equalised[path] = Layer(grid, None if symmetric else after.equalised_grid(False), means)
    if not plain:
        raise UserError("The network has no plain Conv2d layer, and only those are quantised. Leave --int8 off.")
    scheme = Scheme(plain, [], symmetric, 1.0, len(images))
    options = {path: [plain[path], *[equalised[path]] * equalise] for path in plain}
    options = clipped(network, images, options, symmetric)
    plain, errors = {path: layers[0] for path, layers in options.items()}, dict[str, float]()
    if equalise or float_layers is None:
        measured = measure(network, images[:_MEASURED_IMAGES], options, scheme.highest_weight)
        for path, (of_input, of_output) in measured.items():
            first, last = (int(error[0] - error[-1] > _HARMLESS) for error in (of_input, of_output))
            plain[path] = replace(options[path][first], output=options[path][last].output)
            errors[path] = of_input[first] + of_output[last]
    in_float = _most_harmful(errors, costs) if float_layers is None else matching(list(plain), float_layers)
    layers = {path: layer for path, layer in plain.items() if path not in in_float}
    if not layers:
        raise UserError("int8_float_layers names every convolution, so nothing would be quantised. Name fewer.")
    share = sum(costs[path] for path in layers) / sum(costs.values())
    return replace(scheme, layers=layers, float_layers=[path for path in plain if path in in_float], int8_share=share)


def matching(paths: Sequence[str], patterns: Sequence[str]) -> set[str]:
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
def _observe(network: nn.Module, images: Tensor) -> tuple[dict[str, _Ranges], dict[str, _Ranges], dict[str, int]]:
    """Returns the ranges of each convolution's input and output, and its multiply-adds."""
    seen: tuple[dict[str, list[Tensor]], ...] = (defaultdict(list), defaultdict(list))
    costs: dict[str, int] = defaultdict(int)

    def visit(path: str, *tensors: Tensor) -> None:
        for rows, tensor in zip(seen, tensors, strict=True):
            values = tensor.transpose(0, 1).flatten(1).contiguous()
            rows[path].append(torch.stack([values.amin(1), values.mean(1), values.amax(1)]))
        costs[path] += tensors[1].numel() * network.get_parameter(f"{path}.weight")[0].numel()

    with visiting(network, visit):
        for image in images.split(1):
            network(network_input(image))

    def summed_up(rows: list[Tensor]) -> _Ranges:
        table = torch.stack(rows)
        if not table.isfinite().all():
            raise UserError("The network's values are not finite: it has diverged. Use an earlier checkpoint.")
        return _Ranges(table[:, 0].amin(0), table[:, 1].mean(0), table[:, 2].amax(0))

    inputs, outputs = ({path: summed_up(rows) for path, rows in side.items()} for side in seen)
    return inputs, outputs, costs


def _needed(output: _Ranges, network: nn.Module, path: str) -> _Ranges:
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
