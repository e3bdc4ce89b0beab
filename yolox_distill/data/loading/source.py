"""A split's images, scaled to fit the input size, with their boxes."""

import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.images import Size, read_image
from yolox_distill.data.loading.cache import ImageCache, filled_cache
from yolox_distill.data.table import Annotations
from yolox_distill.distributed import ALONE, World

Image = NDArray[Any]  # [height, width, 3]: BGR in uint8
PADDING = 114


class Sample(NamedTuple):
    image: Image
    boxes: NDArray[Any]  # [n, 4]: corners
    labels: NDArray[Any]  # [n]


def fit_scale(size: Size, bounds: Size) -> float:
    return min(bounds[0] / size[0], bounds[1] / size[1])


def fitted_size(size: Size, bounds: Size) -> Size:
    scale = fit_scale(size, bounds)
    return max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)


def resized(image: Image, size: Size) -> Image:
    return image if image.shape[:2] == size else cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)


def padded(image: Image, size: Size) -> Image:
    """Returns `image` at the top left of a grey canvas of this size."""
    below, right = size[0] - image.shape[0], size[1] - image.shape[1]
    return cv2.copyMakeBorder(image, 0, below, 0, right, cv2.BORDER_CONSTANT, value=(PADDING,) * 3)


def letterbox(image: Image, size: Size) -> Image:
    """Returns the image as YOLOX preprocesses it: scaled to fit `size`, placed top left and padded."""
    return padded(resized(image, fitted_size((image.shape[0], image.shape[1]), size)), size)


def fingerprint(table: Annotations) -> str:
    """Returns a text that identifies the table. It survives moving the dataset, but not a change to its labels."""
    digest = hashlib.sha256(repr(table.classes).encode())
    for array in (table.sizes, table.offsets, table.boxes, table.labels):
        digest.update(array.tobytes())
    return f"{len(table)} images, {len(table.labels)} boxes, hash {digest.hexdigest()[:12]}"


class ImageSource:
    """A split's images and boxes at the input size. Sizes and boxes need no decoding, so unshown images cost none."""

    def __init__(self, annotations: Annotations, input_size: Size) -> None:
        self.annotations = annotations
        self.input_size = input_size
        self._cache: ImageCache | None = None

    def __len__(self) -> int:
        return len(self.annotations)

    def size(self, index: int) -> Size:
        return fitted_size(self.annotations.size(index), self.input_size)

    def boxes(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the corners and labels to train on: no crowds, and clipped to the image."""
        table, (height, width) = self.annotations, self.annotations.size(index)
        rows = table.rows(index)
        trained = ~table.crowd[rows]
        boxes = table.boxes[rows][trained].clip(0, (width, height, width, height))
        return boxes * fit_scale((height, width), self.input_size), table.labels[rows][trained]

    def image(self, index: int) -> Image:
        """Returns the scaled pixels, the same with or without the cache. Callers must not write to them."""
        cached = self._cache.get(index) if self._cache else None
        if cached is not None:
            return cached
        size = self.size(index)
        return resized(read_image(self.annotations.paths[index], self.annotations.size(index), at_least=size), size)

    def cache(self, file: Path | None = None, world: World = ALONE, asked: bool = True) -> None:
        """Decodes every image once, into memory or into `file`; if not `asked` to, only where they plainly fit."""
        if self._cache is None:
            sizes = np.array([self.size(index) for index in range(len(self))])
            paths = (os.fsencode(self.annotations.paths[index]) for index in range(len(self)))
            key = hashlib.sha256(b"\0".join([sizes.tobytes(), *paths])).hexdigest()
            self._cache = filled_cache(sizes, self.image, key, file, world, asked)
