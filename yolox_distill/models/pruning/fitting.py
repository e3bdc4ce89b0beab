"""Solving a student's layers so that they give what a trained network's give before their activations."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolox_distill.models.blocks import BaseConv, folded_weights
from yolox_distill.models.pruning.survey import is_depthwise, watching
from yolox_distill.progress import track
from yolox_distill.structures import Predictions, network_input

_POSITIONS = 16384  # in each regression
_SHARE_ON_OBJECTS = 0.8  # of those; boxes and classes mean nothing elsewhere
_RIDGE = 1e-2
_NEARLY_LINEAR = 2.0  # standard deviations above zero, where every activation is close to a straight line


def sample_targets(
    source: nn.Module, kept: Mapping[nn.Module, Tensor | None], batches: Sequence[Tensor], generator: torch.Generator
) -> tuple[dict[int, Tensor], dict[nn.Module, Tensor]]:
    """Returns sampled positions by the height of their map, and each layer's values there in its kept channels."""
    before_activation = {getattr(layer, "bn", layer): layer for layer in kept}
    positions, targets, maps = defaultdict(list), defaultdict(list), dict[nn.Module, Tensor]()

    def keep(module: nn.Module, _: Tensor, output: Tensor) -> None:
        channels = kept[before_activation[module]]
        maps[before_activation[module]] = output if channels is None else output[:, channels]

    first = 0
    for batch in track(batches, "Pruning: running the trained network"):
        with watching(before_activation, keep):
            predictions = source(network_input(batch))
        picks = {}
        for layer, values in maps.items():
            rows, columns = values.shape[2:]
            if rows not in picks:
                picks[rows] = _pick_positions(predictions, rows, columns, _POSITIONS // len(batches), generator)
                positions[rows].append(picks[rows] + torch.tensor([[first], [0], [0]]))
            image, row, column = picks[rows]
            targets[layer].append(values[image, :, row, column])
        first += len(batch)
    return (
        {rows: torch.cat(parts, dim=1) for rows, parts in positions.items()},
        {layer: torch.cat(parts) for layer, parts in targets.items()},
    )


def _pick_positions(
    predictions: Predictions, rows: int, columns: int, count: int, generator: torch.Generator
) -> Tensor:
    """Returns [3, count]: the image, row and column of positions in a map, most of them where objects are seen."""
    shapes = predictions.level_shapes
    levels = predictions.objectness.sigmoid().cpu().split([height * width for height, width in shapes], dim=1)
    presence = torch.stack(
        [
            F.adaptive_max_pool2d(level.unflatten(1, shape), (rows, columns))
            for level, shape in zip(levels, shapes, strict=True)
        ]
    )
    on_objects = (presence / presence.sum((1, 2, 3), keepdim=True).clamp(min=1e-12)).mean(0)
    odds = _SHARE_ON_OBJECTS * on_objects + (1 - _SHARE_ON_OBJECTS) / on_objects.numel()
    drawn = torch.multinomial(odds.flatten(), count, replacement=True, generator=generator)
    return torch.stack(torch.unravel_index(drawn, odds.shape))


def fit_dense(
    layer: nn.Module,
    original: nn.Module,
    channels: Tensor | None,
    inputs: Tensor,
    positions: Mapping[int, Tensor],
    target: Tensor,
) -> None:
    """Solves a convolution by ridge regression, as a correction to the original's weights where their shape fits."""
    conv: Any = getattr(layer, "conv", layer)
    side, stride = conv.kernel_size[0], conv.stride[0]
    image, row, column = positions[inputs.shape[2] // stride]
    padded = F.pad(inputs, (side // 2,) * 4) if side > 1 else inputs
    taps = [padded[image, :, stride * row + y, stride * column + x] for y in range(side) for x in range(side)]
    patches = torch.stack(taps, dim=2).flatten(1)
    prior = original.weight if isinstance(original, nn.Conv2d) else folded_weights(original)[0][channels]
    weight = (prior if prior.shape == conv.weight.shape else torch.zeros_like(conv.weight)).flatten(1)

    centred = patches - patches.mean(0)
    gram = (centred.T @ centred).double()
    ridge = _RIDGE * (gram.diagonal() + 0.01 * gram.diagonal().mean()) + 1e-6
    unexplained = (centred.T @ (target - target.mean(0) - centred @ weight.T)).double()
    weight = weight + torch.linalg.solve(gram + ridge.diag(), unexplained).T.float()
    _install(layer, weight.reshape(conv.weight.shape), target.mean(0) - weight @ patches.mean(0), inputs)


def fit_depthwise(layer: BaseConv, original: nn.Module, channels: Tensor, inputs: Tensor) -> None:
    """Copies depthwise kernels, or gives each input channel the one kernel that best stands for its dense ones."""
    weight, bias = folded_weights(original)
    if is_depthwise(original):
        _install(layer, weight[channels], bias[channels], inputs)
        return
    kernels = torch.linalg.svd(weight[:, channels].flatten(2).transpose(0, 1), full_matrices=False).Vh[:, 0]
    _install(layer, kernels.reshape(layer.conv.weight.shape), bias.new_zeros(len(channels)), inputs)
    # The original has no activation between its two halves.
    layer.bn.get_parameter("weight").fill_(1.0)
    layer.bn.get_parameter("bias").fill_(_NEARLY_LINEAR)


def _install(layer: Any, weight: Tensor, bias: Tensor, inputs: Tensor) -> None:
    """Makes `layer` compute this convolution before its activation, with BatchNorm's statistics those of `inputs`."""
    if isinstance(layer, nn.Conv2d):
        layer.load_state_dict({"weight": weight, "bias": bias})
        return
    layer.conv.weight.copy_(weight)
    norm, output = layer.bn, layer.conv(inputs)
    mean = output.mean((0, 2, 3))
    variance = output.sub_(mean[:, None, None]).square_().mean((0, 2, 3))
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
    norm.weight.copy_((variance + norm.eps).sqrt())
    norm.bias.copy_(mean + bias)
