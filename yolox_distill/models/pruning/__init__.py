"""Pruning a smaller YOLOX out of a trained one, from images alone.

Channels are chosen by how much of the predictions they explain, and each convolution is then solved by least squares
to reproduce the trained network at those channels (after He et al. 2017).
"""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from yolox_distill.models.blocks import BaseConv, DWConv, scaled_depth, scaled_width
from yolox_distill.models.network import Architecture, to_channels_last
from yolox_distill.models.pruning.fitting import fit_dense, fit_depthwise, sample_targets
from yolox_distill.models.pruning.survey import Survey, is_depthwise, last_block
from yolox_distill.progress import task
from yolox_distill.structures import network_input

_PIXELS = 2**23  # of all images together: enough positions to solve the layers at stride 32
_MOST_IMAGES = 256
_PIXELS_AT_ONCE = 2**19
_SURVEYED_BATCHES = 4  # only some, because the survey takes a backward pass


def images_needed(size: tuple[int, int]) -> int:
    """Returns how many images of this size `prune` should get."""
    return min(max(_PIXELS // (size[0] * size[1]), 8), _MOST_IMAGES)


def shape_of(architecture: Architecture) -> tuple[int, int, bool]:
    """Returns what decides the tensors' shapes, classes aside: the stem's channels, the bottlenecks, and depthwise."""
    return scaled_width(64, architecture.width), scaled_depth(architecture.depth), architecture.depthwise


def can_prune(source: Architecture, student: Architecture) -> bool:
    """Returns whether both have the CSPDarknet backbone, and `student` is nowhere wider or deeper than `source`."""
    is_smaller = all(own <= given for own, given in zip(shape_of(student)[:2], shape_of(source), strict=False))
    return is_smaller and source.backbone == student.backbone == "cspdarknet"


@torch.no_grad()
def prune(source: nn.Module, student: nn.Module, images: Tensor) -> None:
    """Sets the weights of `student` so that it predicts as nearly as it can what `source` does.

    Both are standard YOLOX networks of one class count, and are left in eval mode. `images` is [n, height, width, 3]
    in uint8, on their device. The result depends on nothing else.
    """
    for network in (source, student):
        to_channels_last(network.eval())
    generator = torch.Generator().manual_seed(0)
    batches = images.split(max(_PIXELS_AT_ONCE // images[0, ..., 0].numel(), 1))
    survey = Survey(source, batches[:_SURVEYED_BATCHES], generator)
    originals = dict(_pair_layers(student, source, survey))
    kept = {
        original: survey.choose_channels(original, layer.conv.out_channels) if isinstance(layer, BaseConv) else None
        for layer, original in originals.items()
        if not is_depthwise(layer)
    }
    positions, targets = sample_targets(source, kept, batches, generator)

    def fit(layer: nn.Module, arguments: tuple[Tensor]) -> None:
        original, inputs = originals[layer], arguments[0]
        if isinstance(layer, BaseConv) and is_depthwise(layer):
            fit_depthwise(layer, original, survey.choose_channels(survey.producers[original], inputs.shape[1]), inputs)
        else:
            fit_dense(layer, original, kept[original], inputs, positions, targets[original])
        solving.advance()

    # Each layer is solved just before it runs, from the input that the layers before it really give. So it makes up
    # for their errors, and never needs to know which input channel is which.
    with ExitStack() as hooks, task("Pruning: fitting the layers", len(originals)) as solving:
        for layer in originals:
            hooks.enter_context(layer.register_forward_pre_hook(fit))
        student(network_input(images))


def _pair_layers(layer: nn.Module, original: nn.Module, survey: Survey) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yields each block and output convolution of the student with the one that it stands in for."""
    if isinstance(layer, BaseConv | nn.Conv2d):
        yield layer, last_block(original)
    elif isinstance(layer, DWConv) and isinstance(original, BaseConv):
        yield from ((layer.dconv, original), (layer.pconv, original))
    else:
        own, given = list(layer.children()), list(original.children())
        # Bottlenecks without a shortcut all tie, so the first ones stay, whose input is still the same.
        useful = sorted(given, key=lambda child: -survey.usefulness.get(child, 0.0))[: len(own)]
        for pair in zip(own, (child for child in given if child in useful), strict=True):
            yield from _pair_layers(*pair, survey)
