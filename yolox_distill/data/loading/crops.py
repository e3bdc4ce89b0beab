"""Training on crops of large images, at the scale at which the whole images are deployed (Akyon et al. 2022)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.loading.source import Image, ImageSource, Size
from yolox_distill.data.table import Annotations
from yolox_distill.structures import LARGEST_STRIDE

# Less of an object is hard to tell from its surroundings, and a box around it would teach false detections.
LEAST_VISIBLE = 0.25
# The others fall anywhere, so that the background far from any object is learnt too.
_AROUND_AN_OBJECT = 2 / 3
_SMALLEST_SIDES = (192, 160, 128)  # The first is taken that leaves the crop a small part of the image.
_CONTEXT = 2.5  # a crop's side over that of a class's large boxes
_LARGE_BOX = 90  # the percentile
_LARGEST_SHARE = 0.3  # of an image's pixels; a larger crop saves too little


def suitable_crop(table: Annotations, input_size: Size) -> Size | None:
    """Returns the `crop_size` for these images at this input size, or None where whole images train better.

    Crops suit where one that holds the objects of every class, with their surroundings, is a small part of an image.
    """
    learnt = table.learnt
    if not learnt.any():
        return None
    scales = (input_size / table.sizes).min(axis=1, keepdims=True)
    sides = ((table.boxes[:, [3, 2]] - table.boxes[:, [1, 0]]) * scales[table.owners])[learnt]
    labels = table.labels[learnt]
    large = np.max([np.percentile(sides[labels == one], _LARGE_BOX, axis=0) for one in np.unique(labels)], axis=0)
    image = np.median(table.sizes * scales, axis=0)
    for side in _SMALLEST_SIDES:
        cells = np.ceil(np.minimum(np.maximum(_CONTEXT * large, side), image.round()) / LARGEST_STRIDE)
        height, width = (LARGEST_STRIDE * int(count) for count in cells)
        if height * width <= _LARGEST_SHARE * image.prod():
            return height, width
    return None


def clipped(boxes: NDArray[Any], size: Size, least_visible: float = 0.0) -> NDArray[Any]:
    """Returns the boxes clipped to `size`. One that shows less than this share of what could fit is left no area."""
    inside = boxes.clip(0, size[::-1] * 2)
    if least_visible:
        could_fit = np.minimum(boxes[:, 2:] - boxes[:, :2], size[::-1]).prod(axis=1)
        inside[(inside[:, 2:] - inside[:, :2]).prod(axis=1) < least_visible * could_fit] = 0
    return inside


class Crops:
    """One random crop of each image of a source, for one sample. It stands in for that source in the augmentation."""

    def __init__(self, source: ImageSource, crop_size: Size, rng: np.random.Generator) -> None:
        self.input_size = crop_size
        self._source, self._rng = source, rng
        self._corners: dict[int, tuple[int, int]] = {}

    def size(self, index: int) -> Size:
        height, width = self._source.size(index)
        return min(height, self.input_size[0]), min(width, self.input_size[1])

    def boxes(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        boxes, labels = self._source.boxes(index)
        boxes = clipped(boxes - self._corner(index) * 2, self.size(index), LEAST_VISIBLE)
        shown = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        return boxes[shown], labels[shown]

    def image(self, index: int) -> Image:
        (left, top), (height, width) = self._corner(index), self.size(index)
        return self._source.image(index)[top : top + height, left : left + width]

    def _corner(self, index: int) -> tuple[int, int]:
        if index not in self._corners:
            self._corners[index] = self._drawn_corner(index)
        return self._corners[index]

    def _drawn_corner(self, index: int) -> tuple[int, int]:
        """Returns a crop's left and top. Most hold a whole object, of a class drawn evenly (Isensee et al. 2021)."""
        rng, (boxes, labels) = self._rng, self._source.boxes(index)
        image, crop = np.array(self._source.size(index)[::-1]), np.array(self.size(index)[::-1])
        if len(boxes) and rng.random() < _AROUND_AN_OBJECT:
            box = rng.choice(boxes[labels == rng.choice(np.unique(labels))])
            first, last = box[2:] - crop, box[:2]
        else:
            # By its centre, or the image's borders would hardly ever be shown.
            first, last = -crop / 2, image - crop / 2
        left, top = (first + rng.random(2) * (last - first)).round().clip(0, image - crop).astype(int).tolist()
        return left, top
