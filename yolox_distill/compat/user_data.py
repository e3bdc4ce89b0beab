"""A dataset class of the user's own, behind our annotation table and image source."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.data.images import UnreadableImage, read_image
from yolox_distill.data.loading.source import Image, ImageSource, Size, fit_scale, fitted_size, resized
from yolox_distill.data.table import Annotations, TextColumn
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError, naming_the_users_line


class _Item(NamedTuple):
    image: Image
    rows: NDArray[Any]  # [n, 5]: corners in `image`, and class
    original_height: int

    @property
    def size(self) -> Size:
        return self.image.shape[0], self.image.shape[1]


class OwnImages(ImageSource):
    """The images of a user's dataset. Pixels and boxes come from one call of `pull_item`, which may draw at random."""

    def __init__(self, dataset: Any, annotations: Annotations, input_size: Size) -> None:
        super().__init__(annotations, input_size)
        self.dataset = dataset
        self._last: dict[int, _Item] = {}

    def size(self, index: int) -> Size:
        return fitted_size(self._item(index).size, self.input_size)

    def boxes(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        item = self._item(index)
        boxes = item.rows[:, :4].clip(0, item.size[::-1] * 2)
        return boxes * fit_scale(item.size, self.input_size), item.rows[:, 4].astype(np.int32)

    def image(self, index: int) -> Image:
        return resized(self._item(index).image, self.size(index))

    def cache(self, file: Path | None = None, world: World = ALONE, asked: bool = True) -> None:
        if asked:
            logger.warning(f"Nothing is cached, because {type(self.dataset).__name__} reads its images itself")

    def _item(self, index: int) -> _Item:
        if index not in self._last:
            table = self.annotations
            self._last = {index: _read_item(self.dataset, _index_of(table.paths[index]), len(table.classes))}
        return self._last[index]


def read_own_image(datasets: Mapping[str, Any], class_count: int, path: str, size: Size | None = None) -> Image:
    """Returns the pixels behind a path of `own_table`, as `read_image` does. `datasets` are the user's, by split."""
    split = path.partition(" item ")[0]
    if split not in datasets:
        return read_image(path, size)
    image = _read_item(datasets[split], _index_of(path), class_count).image
    return resized(image, size) if size else image


def _index_of(path: str) -> int:
    return int(path.rpartition(" ")[2])


def own_table(dataset: Any, split: str, classes: tuple[str, ...]) -> Annotations:
    """Returns the boxes of a user's dataset. Those of train come from `load_anno`, if it is there to spare decoding.

    Train's are only for counting and for choosing mixup partners, so its image sizes are left at 0.
    """
    owner, count = type(dataset).__name__, len(dataset)
    rows, sizes, zooms = [], np.zeros((count, 2)), np.ones(count)
    for index in range(count):
        if split == "train" and hasattr(dataset, "load_anno"):
            rows.append(_checked(dataset.load_anno(index), f"{owner}.load_anno({index})", len(classes)))
            continue
        item = _read_item(dataset, index, len(classes))
        rows.append(item.rows)
        if split != "train":
            sizes[index], zooms[index] = item.size, item.original_height / item.size[0]
    if not any(map(len, rows)):
        raise UserError(f"{owner} gives no boxes for {split}. Check its paths.")
    flat, images = np.concatenate(rows), np.repeat(np.arange(count), list(map(len, rows)))
    paths = TextColumn(f"{split} item {index}" for index in range(count))
    table = Annotations.without_boxes(classes, paths, sizes).with_boxes(images, flat[:, :4], flat[:, 4])
    return replace(table, areas=(table.areas * zooms[images] ** 2).astype(np.float32))


def _read_item(dataset: Any, index: int, class_count: int) -> _Item:
    where = f"{type(dataset).__name__}.pull_item({index})"
    with naming_the_users_line():
        try:
            item = dataset.pull_item(index)
        except UnreadableImage as error:
            item = error
    if isinstance(item, UnreadableImage):
        raise item
    if not (isinstance(item, tuple | list) and len(item) == 4 and np.size(item[2]) >= 2):
        raise UserError(f"{where} must return (image, boxes, (height, width), id).")
    image, rows, size, _ = item
    if image is None:
        raise UnreadableImage(f"{where} gives no image.")
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,)):
        raise UserError(f"{where} must give its image as [height, width, 3] BGR in uint8.")
    return _Item(np.ascontiguousarray(image), _checked(rows, where, class_count), int(size[0]))


def _checked(given: Any, where: str, class_count: int) -> NDArray[Any]:
    rows = np.array(given, dtype=np.float64)
    if rows.size and (rows.shape[1:] != (5,) or not np.isfinite(rows).all()):
        raise UserError(f"{where} must give [n, 5] finite numbers: x1, y1, x2, y2 and class. It gives {rows.shape}.")
    rows = rows.reshape(-1, 5)
    strays = rows[(rows[:, 4] < 0) | (rows[:, 4] >= class_count) | (rows[:, 4] % 1 > 0), 4]
    if len(strays):
        raise UserError(f"{where} gives the class {strays[0]:g}, outside 0 to {class_count - 1}. Check num_classes.")
    return rows
