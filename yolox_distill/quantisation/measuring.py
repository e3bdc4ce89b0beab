"""Measuring a network's tensors: their ranges, and how much an error in each harms the detections.

The harm is measured by one backward pass of a random sum of the detections, which gives the first-order effect of
every tensor's rounding at once. The square of that effect is on average their squared error (Hutchinson 1989).
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError
from yolox_distill.progress import track
from yolox_distill.quantisation.dataflow import Site
from yolox_distill.structures import Predictions, network_input

MEASURED_IMAGES = 32
CLIPPING_WEIGHT = 16.0  # Clipped values lie side by side and err one way, so their errors add up.
_BOX_WEIGHT = 2.0


@dataclass(frozen=True)
class ChannelRanges:
    """The lowest, mean and highest value of each channel of a tensor."""

    lows: Tensor
    means: Tensor
    highs: Tensor

    @property
    def reach(self) -> Tensor:
        return torch.maximum(-self.lows, self.highs)

    def within(self, limits: tuple[float, float]) -> "ChannelRanges":
        return replace(self, lows=self.lows.clamp(*limits), highs=self.highs.clamp(*limits))

    def __truediv__(self, scales: Tensor) -> "ChannelRanges":
        return ChannelRanges(self.lows / scales, self.means / scales, self.highs / scales)


Ranges = dict[Site, ChannelRanges]


class Sample(NamedTuple):
    """The tensor at a site, with the gradient of the random sum."""

    site: Site
    values: Tensor
    gradient: Tensor


@contextmanager
def observing(network: nn.Module, sites: Iterable[Site], visit: Callable[[Site, Tensor], None]) -> Iterator[None]:
    """Calls `visit` with each site and its tensor, as the network runs. Without gradients, it must not keep that."""

    def copied(tensor: Tensor) -> Tensor:
        return tensor.clone() if torch.is_grad_enabled() else tensor

    def before(site: Site, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        own = copied(inputs[0])  # Its gradient is only what passes through this layer.
        visit(site, own)
        return own

    def after(site: Site, _: nn.Module, __: object, output: Tensor) -> Tensor:
        visit(site, output)
        return copied(output)  # The activation may work in place.

    with ExitStack() as stack:
        for site in sites:
            module = network.get_submodule(site.path)
            if site.side == "input":
                stack.enter_context(module.register_forward_pre_hook(partial(before, site)))
            else:
                stack.enter_context(module.register_forward_hook(partial(after, site)))
        yield


@torch.no_grad()
def observed_ranges(network: nn.Module, sites: Iterable[Site], images: Tensor) -> Ranges:
    """Returns the ranges at the sites, on the CPU."""
    seen: dict[Site, list[Tensor]] = defaultdict(list)

    def visit(site: Site, tensor: Tensor) -> None:
        values = tensor.permute(0, 2, 3, 1).flatten(0, 2)
        seen[site].append(torch.stack([values.amin(0), values.mean(0), values.amax(0)]))

    with observing(network, sites, visit):
        for image in track(images.split(1), "Calibrating: the layers' ranges"):
            network(network_input(image))

    def summed_up(rows: list[Tensor]) -> ChannelRanges:
        table = torch.stack(rows).cpu()
        if not table.isfinite().all():
            raise UserError("The network's values are not finite: it has diverged. Use an earlier checkpoint.")
        return ChannelRanges(table[:, 0].amin(0), table[:, 1].mean(0), table[:, 2].amax(0))

    return {site: summed_up(rows) for site, rows in seen.items()}


def backward_passes(network: nn.Module, sites: Iterable[Site], images: Tensor) -> Iterator[tuple[list[Sample], Tensor]]:
    """Yields for each image the samples of the sites, in the order in which they ran, and the anchors' scores."""
    random, seen = torch.Generator().manual_seed(0), list[tuple[Site, Tensor]]()
    for image in track(images.split(1), "Calibrating: the layers' sensitivity"):
        seen.clear()
        with torch.enable_grad(), observing(network, sites, lambda site, tensor: seen.append((site, tensor))):
            values, scores = _detections(network(network_input(image).requires_grad_()))
            signs = torch.randn(values.shape, generator=random).sign().to(values.device)
            reached = [(site, tensor) for site, tensor in seen if tensor.requires_grad]
            gradients = torch.autograd.grad(values, [tensor for _, tensor in reached], signs, materialize_grads=True)
        yield [Sample(site, one.detach(), by) for (site, one), by in zip(reached, gradients, strict=True)], scores


def layer_calls(samples: list[Sample]) -> Iterator[tuple[Sample, Sample]]:
    """Yields the input and the output of each convolution that ran."""
    for before, after in pairwise(samples):
        if before.site.side == "input" and after.site == Site(before.site.path, "output"):
            yield before, after


def _detections(predictions: Predictions) -> tuple[Tensor, Tensor]:
    """Returns each anchor's score and, weighted by it, its box in shares of the box's own size; and the scores."""
    scores = predictions.scores().amax(dim=2, keepdim=True)
    offsets, log_sizes = predictions.raw_boxes.chunk(2, dim=2)
    boxes = torch.cat([offsets / log_sizes.detach().exp().clamp(min=0.5), log_sizes], dim=2)
    return torch.cat([scores, _BOX_WEIGHT * scores.detach() * boxes], dim=2), scores.detach()
