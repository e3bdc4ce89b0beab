"""A dataset class or a loader of the user's own, behind our annotation table, image source and `BatchLoader`."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from torch.nn.functional import interpolate

from yolox_distill.boxes import corners
from yolox_distill.compat.helpers import get_rank
from yolox_distill.compat.transforms import NO_NORMALISING
from yolox_distill.data.images import UnreadableImage, read_image
from yolox_distill.data.loading.batches import STEPS_PER_SIZE
from yolox_distill.data.loading.source import Image, ImageSource, Size, fit_scale, fitted_size, resized
from yolox_distill.data.table import Annotations, TextColumn
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.structures import Batch, Targets
from yolox_distill.user_code import naming_the_users_line

_FORM = "(images [n, 3, height, width], labels [n, boxes, 5] of class, centre and size, ...)"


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


@dataclass(frozen=True)
class OwnImageReader:
    """Stands in for `read_image`, on the paths of `scoring_table`."""

    dataset: Any
    class_count: int

    def __call__(self, path: str, size: Size) -> Image:
        return resized(_read_item(self.dataset, _index_of(path), self.class_count).image, size)


def read_own_item(datasets: Mapping[str, Any], class_count: int, path: str) -> Image:
    """Returns the pixels behind a path of `training_table` or `scoring_table`, given the user's datasets by split."""
    split = path.partition(" item ")[0]
    return _read_item(datasets[split], _index_of(path), class_count).image if split in datasets else read_image(path)


def _index_of(path: str) -> int:
    return int(path.rpartition(" ")[2])


def training_table(dataset: Any, classes: tuple[str, ...]) -> Annotations:
    """Returns the boxes, for counting and for choosing mixup partners. Image sizes would need decoding, and are 0."""
    if hasattr(dataset, "load_anno"):
        where = f"{type(dataset).__name__}.load_anno"
        rows = [_checked(dataset.load_anno(index), f"{where}({index})", len(classes)) for index in range(len(dataset))]
    else:
        rows = [_read_item(dataset, index, len(classes)).rows for index in range(len(dataset))]
    return _table(dataset, "train", classes, rows, np.zeros((len(rows), 2)), np.ones(len(rows)))


def scoring_table(dataset: Any, classes: tuple[str, ...]) -> Annotations:
    rows, sizes, zooms = [], [], []
    for index in range(len(dataset)):
        item = _read_item(dataset, index, len(classes))
        rows.append(item.rows)
        sizes.append(item.size)
        zooms.append(item.original_height / item.size[0])
    return _table(dataset, "val", classes, rows, np.array(sizes), np.array(zooms))


def _table(
    dataset: Any,
    split: str,
    classes: tuple[str, ...],
    rows: Sequence[NDArray[Any]],
    sizes: NDArray[Any],
    zooms: NDArray[Any],
) -> Annotations:
    counts = [len(image) for image in rows]
    if not sum(counts):
        raise UserError(f"{type(dataset).__name__} gives no boxes for {split}. Check its paths.")
    flat, images = np.concatenate(rows), np.repeat(np.arange(len(rows)), counts)
    paths = TextColumn(f"{split} item {index}" for index in range(len(rows)))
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


class OwnLoader:
    """Runs a loader that yields YOLOX's batches, over and over, and resizes them for multi-scale training."""

    def __init__(
        self, loader: Any, class_count: int, seed: int, sizes: tuple[Size, ...], mosaic_steps: int, device: torch.device
    ) -> None:
        self.loader, self.class_count, self.seed = loader, class_count, seed
        self.sizes, self.mosaic_steps, self.device = sizes, mosaic_steps, device

    def trial_batch(self) -> Batch:
        return self._convert(next(self._batches(0)), max(self.sizes))

    def some_images(self, size: Size, count: int) -> torch.Tensor:
        """Returns the first `count` images that the loader yields, at one size."""
        images = (image for batch in self._batches(0) for image in self._convert(batch, size).images)
        return torch.stack(list(islice(images, count)))

    def load(self, steps: range) -> Generator[Batch]:
        if steps.start and steps:
            logger.warning("The Exp's own loader starts afresh, so the data order may differ from an unbroken run's")
        close_mosaic: Callable[[], None] | None = getattr(self.loader, "close_mosaic", None)
        batches = self._batches(steps.start)
        for step in steps:
            if close_mosaic and step >= self.mosaic_steps:
                close_mosaic()
                # Workers hold copies of the dataset, and batches made ahead.
                close_mosaic, batches = None, self._batches(step)
            choice = np.random.default_rng([self.seed, step // STEPS_PER_SIZE]).integers(len(self.sizes))
            yield self._convert(next(batches), self.sizes[choice])

    def cache(self, file: Path | None, asked: bool = True) -> None:
        if asked:
            logger.warning("Nothing is cached, because the Exp's own loader reads the images itself")

    def fingerprint(self) -> str:
        return f"{len(self.loader)} batches of the Exp's own loader"

    def _batches(self, step: int) -> Iterator[Any]:
        np.random.seed(np.random.SeedSequence([self.seed, step, get_rank()]).generate_state(1))
        while True:
            empty = True
            try:
                with naming_the_users_line():
                    for batch in self.loader:
                        empty = False
                        yield batch
            except Exception as error:
                # A worker's exception arrives as text, with the user's line in it.
                if "Original Traceback" not in str(error):
                    raise
                raise UserError(f"The Exp's own loader failed. {error}") from error
            if empty:
                raise UserError(
                    "The loader from get_data_loader() yields no batches. Return one that can be restarted."
                )

    def _convert(self, batch: Any, size: Size) -> Batch:
        pair = batch[:2] if isinstance(batch, tuple | list) else ()
        if [getattr(part, "ndim", 0) for part in pair] != [4, 3] or (pair[0].shape[1], pair[1].shape[2]) != (3, 5):
            raise UserError(f"The loader from get_data_loader() must yield {_FORM}.")
        images, labels = (torch.as_tensor(part).cpu().float() for part in pair)
        if images.min() < 0 or 0 < images.max() <= 1:
            raise UserError(f"Normalising images in the loader from get_data_loader() {NO_NORMALISING}")
        valid = (labels[..., 3:] > 0).all(dim=2)
        classes = labels[..., 0].long() * valid
        if ((classes < 0) | (classes >= self.class_count)).any():
            raise UserError(
                f"The Exp's own loader gives a class outside 0 to {self.class_count - 1}. Check num_classes."
            )
        zoom = torch.tensor([size[1] / images.shape[3], size[0] / images.shape[2]])
        boxes = corners(labels[..., 1:3] * zoom, labels[..., 3:] * zoom)
        counts = valid.sum(1).tolist()
        targets = Targets.padded(*([rows.numpy() for rows in part[valid].split(counts)] for part in (boxes, classes)))
        images = images.to(self.device)
        if images.shape[2:] != size:
            images = interpolate(images, size, mode="bilinear")
        return Batch(images.round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous(), targets).to(self.device)
