"""Covering an image with overlapping tiles, and merging their boxes across the seams (SAHI: Akyon et al. 2022).

SAHI merges any two boxes that overlap much, which also joins neighbours in a crowd. Here two boxes are one object only
if they agree on the strip that both tiles see, and any other box counts only on its own tile's half of that strip.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from yolox_distill.boxes import iou
from yolox_distill.data.loading.source import PADDING, Size
from yolox_distill.errors import UserError
from yolox_distill.structures import LARGEST_STRIDE

_OVERLAP = 0.2  # of a tile's side, rounded to whole cells of the coarsest map
_SAME_OBJECT = 0.5  # the IoU within the strip


def check_tile(tile: Size, size: Size) -> None:
    """Stops unless images that are fitted to `size` take several tiles of this size, and those can overlap."""
    if min(tile) <= LARGEST_STRIDE:
        raise UserError(f"Tiles must overlap, so each side needs {2 * LARGEST_STRIDE} px or more. Raise --tile.")
    if tile[0] >= size[0] and tile[1] >= size[1]:
        raise UserError(
            "One tile of {}x{} px holds the whole image, which is scaled to fit {}x{} px. ".format(*tile, *size)
            + "Give that image a larger size with --tsize (in Python, test_size=, or size= in Detector.load)."
        )


def size_in_words(size: Size, tile: Size | None) -> str:
    return "{}x{} px".format(*size) + (" in tiles of {}x{}".format(*tile) if tile else "")


@dataclass(frozen=True)
class Tiling:
    """The tiles of one image, in reading order."""

    tile: Size
    tops: tuple[int, ...]
    lefts: tuple[int, ...]

    @classmethod
    def covering(cls, size: Size, tile: Size) -> "Tiling":
        return cls(tile, _starts(size[0], tile[0]), _starts(size[1], tile[1]))

    def __len__(self) -> int:
        return len(self.tops) * len(self.lefts)

    def cut(self, image: Tensor) -> Tensor:
        """Returns the tiles of a letterboxed image, as [tiles, height, width, 3]."""
        height, width = self.tile
        below, right = max(height - image.shape[0], 0), max(width - image.shape[1], 0)
        image = F.pad(image, (0, 0, 0, right, 0, below), value=PADDING)
        corners = product(self.tops, self.lefts)
        return torch.stack([image[top : top + height, left : left + width] for top, left in corners])

    def merged(self, found: Sequence[Tensor], class_agnostic: bool) -> Tensor:
        """Returns the image's detections, given each tile's as [n, 6]: corners, score and class."""
        corners, columns = product(self.tops, self.lefts), len(self.lefts)
        moved = [rows + rows.new_tensor([x, y, x, y, 0, 0]) for rows, (y, x) in zip(found, corners, strict=True)]
        by_row = (moved[first : first + columns] for first in range(0, len(moved), columns))
        bands = [_joined_along(0, row, self.lefts, self.tile[1], class_agnostic) for row in by_row]
        return _joined_along(1, bands, self.tops, self.tile[0], class_agnostic)


def _starts(length: int, side: int) -> tuple[int, ...]:
    """Returns where the fewest tiles start that cover a length. They lie on the grid of a whole-image pass."""
    room = max(-(-(length - side) // LARGEST_STRIDE), 0)
    longest_step = side // LARGEST_STRIDE - max(round(_OVERLAP * side / LARGEST_STRIDE), 1)
    cells = np.linspace(0, room, -(-room // longest_step) + 1).round().astype(int)
    return tuple((LARGEST_STRIDE * cells).tolist())


def _joined_along(axis: int, parts: Sequence[Tensor], starts: Sequence[int], side: int, class_agnostic: bool) -> Tensor:
    joined = parts[0]
    for part, (earlier, start) in zip(parts[1:], pairwise(starts), strict=True):
        joined = _joined(joined, part, axis, start, earlier + side, class_agnostic)
    return joined


def _joined(before: Tensor, after: Tensor, axis: int, start: int, end: int, class_agnostic: bool) -> Tensor:
    """Returns the detections of two neighbours, which both see the strip from `start` to `end` along `axis`."""
    low, high = axis, axis + 2
    firsts, seconds = _pairs(before, after, axis, start, end, class_agnostic)
    before, after = before.clone(), after.clone()
    # Each box of a pair gets any edge that lies beyond its own tile.
    lows, highs = before[firsts, low], after[seconds, high]
    before[firsts, high] = highs.where(highs > end, before[firsts, high])
    after[seconds, low] = lows.where(lows < start, after[seconds, low])
    keeps_before = before[:, low] + before[:, high] < start + end
    keeps_after = after[:, low] + after[:, high] >= start + end
    keeps_after[seconds] = ~keeps_before[firsts]
    return torch.cat([before[keeps_before], after[keeps_after]])


def _pairs(
    before: Tensor, after: Tensor, axis: int, start: int, end: int, class_agnostic: bool
) -> tuple[list[int], list[int]]:
    """Returns the rows on each side that show the same objects. The most confident choose their partners first."""
    near = (before[:, axis + 2] > start).nonzero()[:, 0], (after[:, axis] < end).nonzero()[:, 0]
    first, second = before[near[0]], after[near[1]]
    for rows in (first, second):
        rows[:, axis:4:2].clamp_(start, end)
    same = iou(first[:, None, :4], second[:, :4]) > _SAME_OBJECT
    ones, others = (same if class_agnostic else same & (first[:, None, 5] == second[:, 5])).nonzero().T
    order = (first[ones, 4] * second[others, 4]).argsort(descending=True, stable=True)
    partners, taken = dict[int, int](), set()
    for one, other in zip(near[0][ones[order]].tolist(), near[1][others[order]].tolist(), strict=True):
        if one not in partners and other not in taken:
            partners[one] = other
            taken.add(other)
    return list(partners), list(partners.values())
