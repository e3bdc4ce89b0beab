"""YOLOX's mosaic wrapper, samplers, loader and evaluators, which here mostly carry settings.

They run only inside a loader of the user's own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch

from yolox_distill.compat.datasets import Dataset, StockDataset
from yolox_distill.compat.helpers import get_rank, get_world_size
from yolox_distill.compat.transforms import fresh_generator
from yolox_distill.compat.user_data import OwnImages, training_table
from yolox_distill.data.limits import MAX_CLASSES
from yolox_distill.data.loading.augment import Augmentation, Augmenter, Range
from yolox_distill.data.loading.source import ImageSource, Size
from yolox_distill.errors import UserError

NO_PERSPECTIVE = "perspective is not supported, and YOLOX has dropped it too. Set it to 0."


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
        sample = self._augmenter.sample(index, fresh_generator(), self.input_dim, self.enable_mosaic)
        image, labels = self.preproc(sample.image, np.column_stack(sample[1:]), self.input_dim)
        return image, labels, self.input_dim, np.array([index])

    def _build_augmenter(self) -> Augmenter:
        """Returns the geometric augmentation. `preproc` does colour and flip, and `OwnLoader` checks the classes."""
        dataset = self._dataset
        if isinstance(dataset, StockDataset) and dataset.reads_as_usual:
            source = ImageSource(dataset.table, self.input_dim)
        else:
            source = OwnImages(dataset, training_table(dataset, ("",) * MAX_CLASSES), self.input_dim)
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
