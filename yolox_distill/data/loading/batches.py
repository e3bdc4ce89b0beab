"""Training batches as a pure function of the seed and the step number, with damaged images replaced."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.data.images import InaccessibleImage, UnreadableImage, too_many_lost
from yolox_distill.data.loading.augment import Augmenter
from yolox_distill.data.loading.source import ImageSource, Sample, Size
from yolox_distill.data.table import TextColumn
from yolox_distill.errors import UserError
from yolox_distill.structures import Batch, Targets

STEPS_PER_SIZE = 10
_REPLACEMENTS = 50
# Separate streams, so that no draw of one kind repeats a draw of another.
_ORDER, _SIZE, _SAMPLE, _UNLABELED_ORDER, _UNLABELED_SLOTS = range(5)


def steps_per_epoch(images: int, batch_size: int) -> int:
    """Returns the number of batches in an epoch. The last is filled up from the epoch's first images."""
    return math.ceil(images / batch_size)


@lru_cache(maxsize=4)
def _epoch_order(seed: int, stream: int, epoch: int, images: int) -> NDArray[Any]:
    return np.random.default_rng([seed, stream, epoch]).permutation(images)


@dataclass(frozen=True)
class UnlabeledMix:
    """Unlabelled images, which take the place of a share of the samples. Mosaic and mixup never mix the two kinds."""

    augmenter: Augmenter
    share: float
    steps: int  # later batches are all labelled, since no teacher is there to supervise

    def images_at(self, step: int, batch_size: int, seed: int) -> dict[int, int]:
        """Returns the unlabelled image for each slot of the batch that gets one. All are shown before any repeats."""
        if step >= self.steps:
            return {}
        shown = range(*(int(done * batch_size * self.share) for done in (step, step + 1)))
        slots = np.random.default_rng([seed, _UNLABELED_SLOTS, step]).permutation(batch_size).tolist()
        count = len(self.augmenter.source)
        images = (_epoch_order(seed, _UNLABELED_ORDER, number // count, count)[number % count] for number in shown)
        return dict(zip(slots, map(int, images), strict=False))


@dataclass(frozen=True)
class TrainBatches:
    """One rank's share of each step's batch. No worker count, cache or restart changes a sample."""

    augmenter: Augmenter
    batch_size: int  # of all ranks together
    seed: int
    sizes: tuple[Size, ...]  # multi-scale training draws from these
    mosaic_steps: int
    rank: int = 0
    ranks: int = 1
    unlabeled: UnlabeledMix | None = None

    @property
    def sources(self) -> list[ImageSource]:
        """Each source of images once: in a run without labels, both augmenters have the same."""
        mixed_in = [self.unlabeled.augmenter.source] if self.unlabeled else []
        return list(dict.fromkeys([self.augmenter.source, *mixed_in]))

    def size_at(self, step: int) -> Size:
        return self.sizes[np.random.default_rng([self.seed, _SIZE, step // STEPS_PER_SIZE]).integers(len(self.sizes))]

    def __getitem__(self, step: int) -> tuple[Batch, list[UnreadableImage]]:
        return self.build(step, self.size_at(step))

    def build(self, step: int, size: Size) -> tuple[Batch, list[UnreadableImage]]:
        """Returns the batch, and the fault of each damaged image that had to be replaced."""
        image_count = len(self.augmenter.source)
        epoch, step_in_epoch = divmod(step, steps_per_epoch(image_count, self.batch_size))
        order = _epoch_order(self.seed, _ORDER, epoch, image_count)
        first = step_in_epoch * self.batch_size
        positions = range(first + self.rank, first + self.batch_size, self.ranks)
        unlabeled = self.unlabeled.images_at(step, self.batch_size, self.seed) if self.unlabeled else {}

        images = _batch_memory((len(positions), *size, 3))
        boxes, labels, faults = [], [], list[UnreadableImage]()
        for image, position in zip(images.numpy(), positions, strict=True):
            rng = np.random.default_rng([self.seed, _SAMPLE, epoch, position])
            augmenter, index = self.augmenter, int(order[position % image_count])
            if self.unlabeled and position - first in unlabeled:
                augmenter, index = self.unlabeled.augmenter, unlabeled[position - first]
            sample = _readable_sample(augmenter, index, rng, size, step < self.mosaic_steps, faults)
            image[:] = sample.image
            boxes.append(sample.boxes)
            labels.append(sample.labels)
        targets = Targets.padded(boxes, labels)
        if self.unlabeled:
            targets = replace(targets, labelled=torch.tensor([at - first not in unlabeled for at in positions]))
        return Batch(images, targets), faults


class DamagedImages:
    """The unreadable images that a run has met. It notes each file's size and date when it is made."""

    def __init__(self, sources: Sequence[TextColumn]) -> None:
        self._sources = sources
        self._stamps = [np.fromiter(map(_stamp, paths), np.int64, len(paths)) for paths in sources]
        self._positions: dict[str | None, tuple[int, int]] = {}
        self._met: list[set[int]] = [set() for _ in sources]

    def report(self, fault: UnreadableImage) -> None:
        """Warns once of a file that is as it was at the start. Stops for any other, and for too many."""
        # Built at the first fault, since most runs have none.
        self._positions = self._positions or {
            path: (source, image) for source, paths in enumerate(self._sources) for image, path in enumerate(paths)
        }
        if fault.path not in self._positions:  # the user's own code reads it, so nothing shows since when it fails
            raise _stopped_by(fault)
        source, image = self._positions[fault.path]
        paths, met = self._sources[source], self._met[source]
        if image in met:
            return
        if _stamp(paths[image]) != self._stamps[source][image]:
            raise _stopped_by(fault)
        met.add(image)
        if too_many_lost(len(met), len(paths)):
            raise UserError(
                f"At least {len(met):,} of {len(paths):,} training images are unreadable; check-data lists them all. "
                f"{fault}"
            )
        logger.bind(every_rank=True).warning(f"{fault} Training goes on with another image in its place.")


def _stopped_by(fault: UnreadableImage) -> UserError:
    """Returns the error that ends a run which has lost an image."""
    return UserError(f"A training image has vanished or become unreadable. {fault} Then continue with --resume.")


def _stamp(path: str) -> int:
    """Returns a number that changes when the file is written or replaced."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files would take seconds)
    except OSError:
        return 0
    return hash((status.st_size, status.st_mtime_ns))


def _readable_sample(
    augmenter: Augmenter,
    index: int,
    rng: np.random.Generator,
    size: Size,
    allow_mosaic: bool,
    faults: list[UnreadableImage],
) -> Sample:
    for _ in range(_REPLACEMENTS):
        try:
            return augmenter.sample(index, rng, size, allow_mosaic)
        except InaccessibleImage as error:
            raise _stopped_by(error) from error
        except UnreadableImage as error:
            faults.append(error.with_traceback(None))
            index = int(rng.integers(len(augmenter.source)))
    raise UserError(f"{_REPLACEMENTS} training images in a row are unreadable. {faults[-1]}")


def _batch_memory(shape: tuple[int, ...]) -> torch.Tensor:
    images = torch.empty(shape, dtype=torch.uint8)
    # Sharing untouched pages is cheaper than letting the worker's queue copy the finished batch.
    return images.share_memory_() if torch.utils.data.get_worker_info() else images
