"""A SiLU whose channels can be rescaled exactly, as a ReLU's can, for a device that rounds every tensor.

With x = y / s, SiLU(y) / s = x · sigmoid(s · x). So only the sigmoid needs the channel at its own size, and that is
flat beyond a few units, where a range may end. The price is one 1×1 depthwise convolution.
"""

import math

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import wrap_torch_function

from yolox_distill.quantisation.dataflow import FIXED, Site, convolutions, dataflow
from yolox_distill.quantisation.measuring import observed_ranges
from yolox_distill.quantisation.simulation import block_of

FLAT_LOGIT = 6.5  # An int8 sigmoid has steps of 1/256, and so gives its last value from 6.24 on.
_UNEVEN = 3.0  # the widest channel over the median one


@wrap_torch_function(lambda x, scales: (x,))  # so that the dataflow sees one activation
def gated_silu(x: Tensor, scales: Tensor) -> Tensor:
    return x * F.conv2d(x, scales.view(-1, 1, 1, 1), groups=x.shape[1]).sigmoid()


class GatedSiLU(nn.Module):
    """The SiLU of channels that were divided by `scales`, divided by them too."""

    scales: Tensor

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.register_buffer("scales", conv.weight.new_ones(1, conv.out_channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return gated_silu(x, self.scales)


def gate_uneven_blocks(network: nn.Module, images: Tensor) -> None:
    """Gates, in place, the SiLU of each block with folded BatchNorm in which a few channels dwarf the others."""
    found = {Site(path, "output"): block_of(network, path) for path in convolutions(network)}
    smooth = {site: block for site, block in found.items() if block and isinstance(block.act, nn.SiLU)}
    blocks, replaced = {site: block for site, block in smooth.items() if type(block.bn) is nn.Identity}, {}
    for site, seen in observed_ranges(network, blocks, images).items() if blocks else ():
        reach = seen.within((-FLAT_LOGIT, math.inf)).reach
        if reach.max() > _UNEVEN * reach.median():
            replaced[site], blocks[site].act = blocks[site].act, GatedSiLU(blocks[site].conv)
    # Channels that are added to those of a plain SiLU stay as they are, and a gate would only cost time.
    for site, role in dataflow(network, images).items() if replaced else ():
        if site in replaced and set(role.scales) == {FIXED}:
            blocks[site].act = replaced[site]
