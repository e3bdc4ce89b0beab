"""Fixed-shape stand-ins for boolean indexing, which would make the host wait for the device."""

import torch
from torch import Tensor


def take(values: Tensor, index: Tensor) -> Tensor:
    """Each image's rows of `values` [images, rows, channels] at `index` [images, ...]."""
    images, rows, channels = values.shape
    first_rows = torch.arange(0, images * rows, rows, device=index.device)
    flat_index = (index.flatten(1) + first_rows[:, None]).flatten()
    return values.reshape(-1, channels).index_select(0, flat_index).view(*index.shape, channels)


def pack(mask: Tensor, slots: int) -> tuple[Tensor, Tensor, Tensor]:
    """Lists each image's True positions of `mask` [images, anchors], of which there are at most `slots`.

    Returns the position in each slot, which slots are filled, and the slot of each True position.
    """
    count = mask.cumsum(1)
    slot = torch.where(mask, count - 1, slots)
    positions = torch.arange(mask.shape[1], device=mask.device).expand_as(mask)
    # The False positions all land in one spare slot.
    packed = slot.new_zeros(len(mask), slots + 1).scatter_(1, slot, positions)[:, :slots]
    filled = torch.arange(slots, device=mask.device) < count[:, -1:]
    return packed, filled, slot
