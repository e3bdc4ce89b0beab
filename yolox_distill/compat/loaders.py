"""YOLOX's transforms, mosaic wrapper, samplers, loader and evaluators, and the running of a user's own loader.

Put together as usual, YOLOX's classes only carry settings. They run only inside a loader of the user's own.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from torch.nn.functional import interpolate

from yolox_distill.boxes import corners
from yolox_distill.compat.datasets import Dataset, is_stock
from yolox_distill.compat.user_data import OwnImages, own_table
from yolox_distill.compat.utils import get_rank, get_world_size
from yolox_distill.data.classes import MAX_CLASSES
from yolox_distill.data.loading.augment import Augmentation, Augmenter, Range, recoloured
from yolox_distill.data.loading.batches import STEPS_PER_SIZE
from yolox_distill.data.loading.source import (
    Image,
    ImageSource,
    Sample,
    Size,
    fit_scale,
    letterbox,
)
from yolox_distill.errors import UserError, naming_the_users_line
from yolox_distill.structures import Batch, Targets

NO_PERSPECTIVE = "perspective is not supported, and YOLOX has dropped it too. Set it to 0."
NO_NORMALISING = (
    "is not supported: networks here take BGR pixels from 0 to 255, as YOLOX has since August 2021. Remove it, "
    "and pass --legacy with weights that expect normalised input."
)
_FORM = "(images [n, 3, height, width], labels [n, boxes, 5] of class, centre and size, ...)"


class TrainTransform:
    def __init__(
        self,
        max_labels: int = 50,
        flip_prob: float = 0.5,
        hsv_prob: float = 1.0,
        *,
        rgb_means: object = None,
        std: object = None,
    ) -> None:
        _refuse_normalising("TrainTransform", rgb_means=rgb_means, std=std)
        self.max_labels, self.flip_prob, self.hsv_prob = max_labels, flip_prob, hsv_prob

    def __call__(self, image: Image, targets: NDArray[Any], input_dim: Size) -> tuple[NDArray[Any], NDArray[Any]]:
        """Recolours, flips and letterboxes `image`. `targets` is [n, 5]: corners and class."""
        rng = _fresh_generator()
        rows = np.array(targets, dtype=np.float32).reshape(-1, 5)
        image = recoloured(np.ascontiguousarray(image, dtype=np.uint8), self.hsv_prob, rng)
        if rng.random() < self.flip_prob:
            image = np.ascontiguousarray(image[:, ::-1])
            rows[:, [0, 2]] = image.shape[1] - rows[:, [2, 0]]
        boxes = rows[:, :4] * fit_scale((image.shape[0], image.shape[1]), input_dim)
        return _as_item(Sample(letterbox(image, input_dim), boxes, rows[:, 4]), self.max_labels)


class ValTransform:
    def __init__(self, *, legacy: bool = False, rgb_means: object = None, std: object = None) -> None:
        _refuse_normalising("ValTransform", legacy=legacy or None, rgb_means=rgb_means, std=std)

    def __call__(self, image: Image, _: object, input_size: Size) -> tuple[NDArray[Any], NDArray[Any]]:
        return _as_item(Sample(letterbox(image, input_size), np.zeros((0, 4)), np.zeros(0)), 1)


def _as_item(sample: Sample, max_labels: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns [3, height, width] pixels, and [max_labels, 5] rows of class, centre and size, padded with zeros."""
    low, high = sample.boxes[:, :2], sample.boxes[:, 2:]
    rows = np.column_stack([sample.labels, (low + high) / 2, high - low])[(high - low).min(axis=1) > 1]
    if len(rows) > max_labels:
        raise UserError(
            f"A sample has {len(rows)} boxes, and TrainTransform's max_labels is {max_labels}, so the rest would be "
            "learnt as background. Raise max_labels."
        )
    labels = np.zeros((max_labels, 5), dtype=np.float32)
    labels[: len(rows)] = rows
    return np.ascontiguousarray(sample.image.transpose(2, 0, 1), dtype=np.float32), labels


def _fresh_generator() -> np.random.Generator:
    """Returns a generator drawn from NumPy's global state, which is what YOLOX's loaders and their users seed."""
    return np.random.default_rng(np.random.randint(2**31))


def _refuse_normalising(owner: str, **arguments: object) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    if given:
        raise UserError(f"{owner}'s {' with '.join(given)} {NO_NORMALISING}")


def around_zero(spread: float | Range) -> Range:
    return (spread[0], spread[1]) if isinstance(spread, tuple | list) else (-spread, spread)


class MosaicDetection(Dataset):
    def __init__(
        self,
        dataset: Any,
        img_size: Size,
        mosaic: bool = True,
        preproc: Any = None,
        degrees: float | Range = 10.0,
        translate: float | Range = 0.1,
        mosaic_scale: Range = (0.5, 1.5),
        mixup_scale: Range = (0.5, 1.5),
        shear: float | Range = 2.0,
        enable_mixup: bool = True,
        mosaic_prob: float = 1.0,
        mixup_prob: float = 1.0,
        *,
        perspective: float = 0.0,
    ) -> None:
        if perspective:
            raise UserError(f"MosaicDetection's {NO_PERSPECTIVE}")
        if not hasattr(dataset, "pull_item"):
            raise UserError(
                f"MosaicDetection needs a dataset with pull_item(index); {type(dataset).__name__} has none."
            )
        super().__init__(img_size, mosaic)
        self._dataset, self.preproc = dataset, preproc
        self.degrees, self.translate, self.shear = degrees, translate, shear
        self.scale, self.mixup_scale = mosaic_scale, mixup_scale
        self.enable_mixup, self.mosaic_prob, self.mixup_prob = enable_mixup, mosaic_prob, mixup_prob
        self._augmenter: Augmenter | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    @Dataset.mosaic_getitem
    def __getitem__(self, index: int) -> tuple[Any, ...]:
        self._augmenter = self._augmenter or self._build_augmenter()
        sample = self._augmenter.sample(index, _fresh_generator(), self.input_dim, self.enable_mosaic)
        image, labels = self.preproc(sample.image, np.column_stack(sample[1:]), self.input_dim)
        return image, labels, self.input_dim, np.array([index])

    def _build_augmenter(self) -> Augmenter:
        """Returns the geometric augmentation. `preproc` does colour and flip, and `OwnLoader` checks the classes."""
        dataset = self._dataset
        if is_stock(dataset):
            source = ImageSource(dataset.table, self.input_dim)
        else:
            source = OwnImages(dataset, own_table(dataset, "train", ("",) * MAX_CLASSES), self.input_dim)
        augmentation = Augmentation(
            mosaic_prob=self.mosaic_prob,
            mixup_prob=self.mixup_prob if self.enable_mixup else 0.0,
            hsv_prob=0.0,
            flip_prob=0.0,
            mosaic_scale=self.scale,
            mixup_scale=self.mixup_scale,
            **{name: around_zero(getattr(self, name)) for name in ("degrees", "translate", "shear")},
        )
        return Augmenter(source, augmentation)


class InfiniteSampler(torch.utils.data.Sampler[int]):
    def __init__(self, size: int, shuffle: bool = True, seed: int | None = 0) -> None:
        self.size, self.shuffle, self.seed = size, shuffle, seed or 0

    def __len__(self) -> int:
        return self.size // get_world_size()

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng(self.seed)
        epochs = (rng.permutation(self.size).tolist() if self.shuffle else range(self.size) for _ in count())
        return islice((index for epoch in epochs for index in epoch), get_rank(), None, get_world_size())


class YoloBatchSampler(torch.utils.data.BatchSampler):
    def __init__(self, sampler: Any, batch_size: int, drop_last: bool, mosaic: bool = True) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.mosaic = mosaic

    def __iter__(self) -> Iterator[Any]:
        return ([(self.mosaic, index) for index in batch] for batch in super().__iter__())


class DataLoader(torch.utils.data.DataLoader[Any]):
    def close_mosaic(self) -> None:
        for owner, switch in ((self.batch_sampler, "mosaic"), (self.dataset, "enable_mosaic")):
            if hasattr(owner, switch):
                setattr(owner, switch, False)


def worker_init_reset_seed(worker_id: int) -> None:
    """Seeds NumPy from the seed that torch has given this worker."""
    np.random.seed(torch.initial_seed() % 2**32)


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


@dataclass
class VOCEvaluator:
    dataloader: Any
    img_size: Size
    confthre: float
    nmsthre: float
    num_classes: int | None


@dataclass
class COCOEvaluator(VOCEvaluator):
    """Carries the same settings for COCO's metric. The table by class is always shown."""

    testdev: bool = False
    per_class_AP: bool = True
    per_class_AR: bool = True

    def __post_init__(self) -> None:
        if self.testdev:
            raise UserError("COCOEvaluator's testdev is not supported. Score a labelled split with eval --split.")
