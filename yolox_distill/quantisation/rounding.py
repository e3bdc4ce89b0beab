"""Rounding a float network's weights to the steps that a converter will choose, so that it rounds nothing more.

The weights that are still to be rounded make up for the error of each one before (Frantar et al. 2023, GPTQ), and the
bias for the mean error that is left (Nagel et al. 2019).
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from yolox_distill.progress import track
from yolox_distill.quantisation.dataflow import Site
from yolox_distill.quantisation.measuring import observing
from yolox_distill.quantisation.scheme import HIGHEST_INT8, QUANT_MAX
from yolox_distill.structures import network_input

_LONGEST_FILTER = 600  # Longer ones round to the nearest step: they lose little, and the work grows with the square.
_POSITIONS = 1024  # that are taken from one image
_DAMPING = 0.01  # of the inputs' mean variance


@torch.no_grad()
def round_weights(network: nn.Module, inputs: list[Site], images: Tensor, symmetric: bool) -> None:
    """Rounds the convolutions at `inputs`, in place: each filter to ±127 steps, or else to 255 between its ends."""
    convs: dict[Site, Any] = {site: network.get_submodule(site.path) for site in inputs}
    moments: dict[Site, list[Any]] = defaultdict(lambda: [0, 0.0, 0.0])
    random = torch.Generator().manual_seed(0)

    def visit(site: Site, values: Tensor) -> None:
        patches, sums = _some_patches(convs[site], values[0], random), moments[site]
        sums[0] += patches.shape[2]
        sums[1] += patches.sum(2, keepdim=True)
        if patches.shape[1] <= _LONGEST_FILTER:
            sums[2] += patches @ patches.mT

    with observing(network, inputs, visit):
        for image in track(images.split(1), "Rounding weights"):
            network(network_input(image))
    for site, (count, total, products) in moments.items():
        conv, means = convs[site], total / count
        exact = conv.weight.flatten(1).unflatten(0, (conv.groups, -1)).double()
        covariance = products / count - means @ means.mT if isinstance(products, Tensor) else None
        rounded = _rounded(exact, covariance, symmetric)
        correction = ((exact - rounded) @ means).flatten().float()
        conv.weight.copy_(rounded.view(conv.weight.shape))
        conv.bias = nn.Parameter(correction if conv.bias is None else conv.bias + correction, False)


def _some_patches(conv: Any, values: Tensor, random: torch.Generator) -> Tensor:
    """Returns what the filters read at random positions of one image's map, as [groups, inputs, positions]."""
    padded = F.pad(values, conv._reversed_padding_repeated_twice)
    # Unfolding the numbers of the cells costs one channel, where unfolding the map would cost them all.
    cells = torch.arange(padded[0].numel(), dtype=torch.float64, device=values.device).view(1, 1, *padded.shape[1:])
    windows = F.unfold(cells, conv.kernel_size, conv.dilation, 0, conv.stride)[0].long()
    some = torch.randperm(windows.shape[1], generator=random)[:_POSITIONS]
    return padded.flatten(1).index_select(1, windows[:, some].flatten()).view(conv.groups, -1, len(some)).double()


def _rounded(exact: Tensor, covariance: Tensor | None, symmetric: bool) -> Tensor:
    """Returns weights as [groups, filters, inputs] in whole steps. The ends of each filter stay, as they set those."""
    low, high = exact.amin(2, keepdim=True).clamp(max=0), exact.amax(2, keepdim=True).clamp(min=0)
    if symmetric:
        high = torch.maximum(-low, high)
        low = -high
    step = ((high - low) / (2 * HIGHEST_INT8 if symmetric else QUANT_MAX)).clamp(min=1e-30)
    nearest = (exact / step).round()
    if covariance is None:
        return nearest * step
    is_end = (exact == low) | (exact == high)
    least, most = (torch.where(is_end, nearest, (end / step).round()) for end in (low, high))
    variances = covariance.diagonal(dim1=1, dim2=2)
    variances += _DAMPING * variances.mean(1, keepdim=True) + 1e-6
    spread = torch.linalg.cholesky(torch.linalg.inv(covariance), upper=True)
    steps = exact / step
    for at in range(exact.shape[2]):
        whole = steps[..., at].round().clamp(least[..., at], most[..., at])
        shares = spread[:, None, at, at:] / spread[:, None, at, at, None]
        steps[..., at:] -= (steps[..., at] - whole)[..., None] * shares
    return steps.round() * step
