"""Changing a network's activation gradually, over the first part of its run."""

import torch
from torch import Tensor, nn

from yolox_distill.models.blocks import BaseConv, get_activation

_SHARE_OF_RUN = 0.5


class ActivationFade:
    """Blends each block's activation with the one that its weights were made for, less and less of that.

    A pruned network that loses its activation at the same time starts as good as from scratch.
    """

    def __init__(self, network: nn.Module, former: str) -> None:
        self.former = get_activation(former, inplace=False)
        # On the device, so that a CUDA graph reads it anew at each replay.
        self.own_share = torch.zeros((), device=next(network.parameters()).device)
        self.is_over = False
        for block in [block for block in network.modules() if isinstance(block, BaseConv)]:
            block.act = _Blend(block.act, self)

    def advance_to(self, step: int, steps: int) -> None:
        share = min(step / (_SHARE_OF_RUN * steps), 1.0)
        self.own_share.fill_(share)
        self.is_over = share == 1


class _Blend(nn.Module):
    """An activation that is purely the network's own in eval mode, so that what is scored is what is saved."""

    def __init__(self, own: nn.Module, fade: ActivationFade) -> None:
        super().__init__()
        self.own, self._fade = own, fade

    def forward(self, x: Tensor) -> Tensor:
        fade = self._fade
        blends = self.training and not fade.is_over
        own: Tensor = self.own(x.clone() if blends else x)  # It may work in place.
        return torch.lerp(fade.former(x), own, fade.own_share.to(x.dtype)) if blends else own
