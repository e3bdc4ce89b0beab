"""Box geometry. Boxes are float32 corners, x1, y1, x2, y2, in their last dimension."""

import torch
from torch import Tensor

_EMPTY_UNION = 1e-16


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = boxes.chunk(2, dim=-1)
    return (low + high) / 2, high - low


def corners(centres: Tensor, sizes: Tensor) -> Tensor:
    half = sizes / 2
    return torch.cat([centres - half, centres + half], dim=-1)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the intersection over union, within [0, 1]. The leading dimensions broadcast."""
    overlap, union = _overlap_and_union(first, second)
    return (overlap / union).clamp(max=1)


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """Returns the IoU less the share of the enclosing box that neither covers (Rezatofighi et al. 2019)."""
    overlap, union = _overlap_and_union(first, second)
    sides = torch.maximum(first[..., 2:], second[..., 2:]) - torch.minimum(first[..., :2], second[..., :2])
    enclosing = sides[..., 0] * sides[..., 1] + _EMPTY_UNION
    return overlap / union + union / enclosing - 1


def _overlap_and_union(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    ax1, ay1, ax2, ay2 = first.unbind(-1)
    bx1, by1, bx2, by2 = second.unbind(-1)
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    overlap = width * height
    union = (ax2 - ax1) * (ay2 - ay1) + ((bx2 - bx1) * (by2 - by1) + _EMPTY_UNION) - overlap
    return overlap, union
