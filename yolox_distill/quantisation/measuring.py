"""Measuring what the rounding in each convolution does to a network's detections.

One backward pass of a random sum of the detections gives the first-order effect of every layer's rounding at once.
The square of that effect is on average their squared error (Hutchinson 1989).
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolox_distill.quantisation.scheme import HIGHEST_CODE, Grid, Layer
from yolox_distill.quantisation.simulation import RoundedConvolution, Rounding, block_of
from yolox_distill.structures import Predictions, network_input

Options = dict[str, list[Layer]]  # the ways to quantise each convolution, by its path

_BOX_WEIGHT = 2.0
_KEPT_SHARES = 0.87 ** torch.arange(10.0)  # of either end of a range
_CLIPPING_WEIGHT = 16.0  # Clipped values lie side by side and err one way, so their errors add up.


class _Call(NamedTuple):
    """One run of a convolution, with the gradients of the random sum."""

    path: str
    input: Tensor
    output: Tensor
    at_input: Tensor
    at_output: Tensor


def convolutions(network: nn.Module) -> dict[str, nn.Conv2d]:
    """Returns the layers that can be quantised, by their paths."""
    layers = network.named_modules()
    return {path: layer for path, layer in layers if type(layer) is nn.Conv2d and layer.padding_mode == "zeros"}


@contextmanager
def visiting(network: nn.Module, visit: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
    """Calls `visit` with the path, input and output of each convolution that runs."""

    def hook(path: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        visit(path, inputs[0], output)
        return output.clone()  # The activation may work in place.

    with ExitStack() as stack:
        for path, conv in convolutions(network).items():
            # An input of its own, whose gradient is only what passes through this layer.
            stack.enter_context(conv.register_forward_pre_hook(lambda _, inputs: inputs[0].clone()))
            stack.enter_context(conv.register_forward_hook(partial(hook, path)))
        yield


@torch.no_grad()
def clipped(network: nn.Module, images: Tensor, options: Options, symmetric: bool) -> Options:
    """Returns the options with narrower grids, wherever finer steps gain more than clipping the extremes loses."""
    # For input and output, the squared gradients summed by code.
    sums = {path: torch.zeros(len(layers), 2, HIGHEST_CODE + 1) for path, layers in options.items()}
    for calls, _ in _probes(network, images):
        for call in calls:
            for layer, rows in zip(options[call.path], sums[call.path], strict=True):
                rows[0] += _by_code(layer.input, call.input, call.at_input)
                # Outside a block, this may be the file's own output, whose extremes its reader may want.
                if layer.output and block_of(network, call.path):
                    rows[1] += _by_code(layer.output, call.output, call.at_output)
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


def _by_code(grid: Grid, values: Tensor, gradient: Tensor) -> Tensor:
    rounding = Rounding(grid, values.device)
    codes = rounding.equalised(values).div_(grid.step).add_(grid.zero + 0.5).byte()
    weights = (gradient if rounding.scales is None else gradient * rounding.scales).square()
    codes, weights = (tensor.permute(0, 2, 3, 1).flatten() for tensor in (codes, weights))
    return torch.bincount(codes, weights, minlength=HIGHEST_CODE + 1).cpu()


def _narrowed(grid: Grid, weights: Tensor, symmetric: bool) -> Grid:
    values = (torch.arange(HIGHEST_CODE + 1) - grid.zero) * grid.step
    shares = _KEPT_SHARES[:, None].expand(-1, 2) if symmetric else torch.cartesian_prod(_KEPT_SHARES, _KEPT_SHARES)
    lows, highs = (shares * values[[0, -1]]).split(1, dim=1)
    rounding = ((highs - lows) / HIGHEST_CODE).square() / 12
    clipping = (values - values.clamp(lows, highs)).square()
    best = int(((rounding + _CLIPPING_WEIGHT * clipping) * weights).sum(1).argmin())
    return Grid.covering(float(lows[best]), float(highs[best]), symmetric, grid.channel_scales) if best else grid


@torch.no_grad()
def measure(network: nn.Module, images: Tensor, options: Options, highest_weight: int) -> dict[str, list[list[float]]]:
    """Returns each option's squared error, relative to the squared scores: from input and weights, then from output."""
    convs = convolutions(network)
    rounded = {
        path: [RoundedConvolution(convs[path], one, highest_weight) for one in options[path]] for path in options
    }
    errors, total = {path: torch.zeros(2, len(layers)) for path, layers in options.items()}, 1e-12
    for calls, scores in _probes(network, images):
        total += float(scores.square().sum())
        for path, before, after, _, gradient in calls:
            by_input = [conv(before, convs[path].weight, convs[path].bias) for conv in rounded[path]]
            by_output = [Rounding(one.output, after.device)(after) if one.output else after for one in options[path]]
            effects = [((changed - after) * gradient).sum() for changed in (*by_input, *by_output)]
            errors[path] += torch.stack(effects).view(2, -1).square().cpu()
    return {path: (error / total).tolist() for path, error in errors.items()}


def _probes(network: nn.Module, images: Tensor) -> Iterator[tuple[list[_Call], Tensor]]:
    """Yields each image's calls and scores."""
    random, seen = torch.Generator().manual_seed(0), list[tuple[str, Tensor, Tensor]]()
    for image in images.split(1):
        seen.clear()
        with torch.enable_grad(), visiting(network, lambda *call: seen.append(call)):
            values, scores = _detections(network(network_input(image).requires_grad_()))
            signs = torch.randn(values.shape, generator=random).sign().to(values.device)
            reached = [call for call in seen if call[1].requires_grad]
            tensors = [tensor for call in reached for tensor in call[1:]]
            gradients = iter(torch.autograd.grad(values, tensors, signs, materialize_grads=True))
        yield [_Call(*call, next(gradients), next(gradients)) for call in reached], scores


def _detections(predictions: Predictions) -> tuple[Tensor, Tensor]:
    """Returns each anchor's score and, weighted by it, its box in shares of the box's own size; and the scores."""
    scores = predictions.scores().amax(dim=2, keepdim=True)
    offsets, log_sizes = predictions.raw_boxes.chunk(2, dim=2)
    boxes = torch.cat([offsets / log_sizes.detach().exp().clamp(min=0.5), log_sizes], dim=2)
    return torch.cat([scores, _BOX_WEIGHT * scores.detach() * boxes], dim=2), scores.detach()
