"""A split's images, scaled to fit the input size, with their boxes."""

import hashlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import psutil
import torch
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.data.images import Size, UnreadableImage, read_image
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError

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
    """`image` at the top left of a grey canvas."""
    below, right = size[0] - image.shape[0], size[1] - image.shape[1]
    return cv2.copyMakeBorder(image, 0, below, 0, right, cv2.BORDER_CONSTANT, value=(PADDING,) * 3)


def letterbox(image: Image, size: Size) -> Image:
    """YOLOX's preprocessing: scaled to fit, placed top left and padded."""
    return padded(resized(image, fitted_size((image.shape[0], image.shape[1]), size)), size)


def fingerprint(table: Annotations) -> str:
    """A text that identifies the table. It survives moving the dataset, but not a change to its labels."""
    digest = hashlib.sha256(repr(table.classes).encode())
    for array in (table.sizes, table.offsets, table.boxes, table.labels):
        digest.update(array.tobytes())
    return f"{len(table)} images, {len(table.labels)} boxes, hash {digest.hexdigest()[:12]}"


class ImageSource:
    """Gives sizes and boxes without decoding, so that augmentation can leave out images it will not show."""

    def __init__(self, annotations: Annotations, input_size: Size) -> None:
        self.annotations = annotations
        self.input_size = input_size
        self._cache: _ImageCache | None = None

    def __len__(self) -> int:
        return len(self.annotations)

    def size(self, index: int) -> Size:
        return fitted_size(self.annotations.size(index), self.input_size)

    def boxes(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The corners and labels to train on: no crowds, and clipped to the image."""
        table, (height, width) = self.annotations, self.annotations.size(index)
        rows = table.rows(index)
        trained = ~table.crowd[rows]
        boxes = table.boxes[rows][trained].clip(0, (width, height, width, height))
        return boxes * fit_scale((height, width), self.input_size), table.labels[rows][trained]

    def image(self, index: int) -> Image:
        """The scaled pixels, the same with or without the cache. Callers must not write to them."""
        cached = self._cache.get(index) if self._cache else None
        if cached is not None:
            return cached
        size = self.size(index)
        return resized(read_image(self.annotations.paths[index], self.annotations.size(index), at_least=size), size)

    def cache(self, file: Path | None = None, copies: int = 1) -> None:
        """Decodes every image once, into memory or into `file`. `copies` processes here do the same."""
        cache = _ImageCache(np.array([self.size(index) for index in range(len(self))]), file, copies)

        def store(index: int) -> None:
            try:
                cache.put(index, self.image(index))
            except UnreadableImage:
                return  # The loader reports it, when training first needs it.

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(store, range(len(self))))
        self._cache = cache


class _ImageCache:
    """One block of bytes that all loader workers share, whether they are forked or spawned."""

    def __init__(self, sizes: NDArray[Any], file: Path | None, copies: int) -> None:
        self._sizes, self._file = sizes, file
        self._offsets = np.concatenate([[0], np.cumsum(sizes.prod(axis=1, dtype=np.int64) * 3)])
        self._stored = np.zeros(len(sizes), dtype=bool)
        needed = int(self._offsets[-1])
        free = shutil.disk_usage(file.parent).free if file else psutil.virtual_memory().available
        if needed * copies > 0.8 * free:
            where, remedy = ("disk", "Leave --cache off") if file else ("memory", "Use --cache disk, or no cache")
            raise UserError(
                f"--cache needs {needed * copies / 1e9:.1f} GB of {where}, and {free / 1e9:.1f} GB are free. {remedy}."
            )
        logger.info(f"Caching {len(sizes)} images {'on disk' if file else 'in memory'} ({needed / 1e6:,.0f} MB)")
        # A tensor, because torch hands tensors to spawned workers through shared memory.
        self._bytes: Any = (
            np.memmap(file, np.uint8, "w+", shape=needed) if file else torch.empty(needed, dtype=torch.uint8)
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_bytes": None} if self._file else {})

    def put(self, index: int, image: Image) -> None:
        self._view(index)[:] = image
        self._stored[index] = True

    def get(self, index: int) -> Image | None:
        return self._view(index) if self._stored[index] else None

    def _view(self, index: int) -> Image:
        if self._bytes is None and self._file:
            self._bytes = np.memmap(self._file, np.uint8, "r")
        block = np.asarray(self._bytes)[self._offsets[index] : self._offsets[index + 1]]
        return block.reshape(*self._sizes[index], 3)
