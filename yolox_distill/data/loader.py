"""Training batches as a pure function of the seed and the step number."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.data.augment import Augmenter
from yolox_distill.data.images import UnreadableImage
from yolox_distill.data.source import Sample, Size, fingerprint
from yolox_distill.data.workers import check_shared_memory, load_in_order
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.structures import Batch, Targets

_STEPS_PER_SIZE = 10
_REPLACEMENTS = 50
# Separate streams, so that no draw of one kind repeats a draw of another.
_ORDER, _SIZE, _SAMPLE = range(3)


def steps_per_epoch(images: int, batch_size: int) -> int:
    """The last batch of an epoch is filled up from its first images."""
    return math.ceil(images / batch_size)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, images: int) -> NDArray[Any]:
    return np.random.default_rng([seed, _ORDER, epoch]).permutation(images)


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

    def size_at(self, step: int) -> Size:
        return self.sizes[np.random.default_rng([self.seed, _SIZE, step // _STEPS_PER_SIZE]).integers(len(self.sizes))]

    def __getitem__(self, step: int) -> tuple[Batch, list[str]]:
        return self.build(step, self.size_at(step))

    def build(self, step: int, size: Size) -> tuple[Batch, list[str]]:
        """The batch, and a message for each unreadable image that had to be replaced."""
        image_count = len(self.augmenter.source)
        epoch, step_in_epoch = divmod(step, steps_per_epoch(image_count, self.batch_size))
        order = _epoch_order(self.seed, epoch, image_count)
        first = step_in_epoch * self.batch_size
        positions = range(first + self.rank, first + self.batch_size, self.ranks)

        images = _batch_memory((len(positions), *size, 3))
        boxes, labels, faults = [], [], list[str]()
        for image, position in zip(images.numpy(), positions, strict=True):
            rng = np.random.default_rng([self.seed, _SAMPLE, epoch, position])
            sample = self._readable_sample(int(order[position % image_count]), rng, size, step, faults)
            image[:] = sample.image
            boxes.append(sample.boxes)
            labels.append(sample.labels)
        return Batch(images, Targets.padded(boxes, labels)), faults

    def _readable_sample(
        self, index: int, rng: np.random.Generator, size: Size, step: int, faults: list[str]
    ) -> Sample:
        for _ in range(_REPLACEMENTS):
            try:
                return self.augmenter.sample(index, rng, size, step < self.mosaic_steps)
            except UnreadableImage as error:
                faults.append(str(error))
                index = int(rng.integers(len(self.augmenter.source)))
        raise UserError(f"{_REPLACEMENTS} training images in a row are unreadable. Is their disk there? {faults[-1]}")


def _batch_memory(shape: tuple[int, ...]) -> torch.Tensor:
    images = torch.empty(shape, dtype=torch.uint8)
    # Sharing untouched pages is cheaper than letting the worker's queue copy the finished batch.
    return images.share_memory_() if torch.utils.data.get_worker_info() else images


class BatchLoader(Protocol):
    """Delivers the batches of any range of steps, on the device."""

    def trial_batch(self) -> Batch:
        """A batch for the check before the first step. It does not advance the data."""

    def load(self, steps: range) -> Generator[Batch]: ...

    def cache(self, file: Path | None) -> None:
        """Decodes every image once, into memory or into `file`."""

    def fingerprint(self) -> str:
        """Changes when the training data does."""


class TrainLoader:
    """The `BatchLoader` of our own datasets."""

    def __init__(self, batches: TrainBatches, workers: int, device: torch.device, world: World = ALONE) -> None:
        self.batches = batches
        self.workers = workers
        self.device = device
        self._world = world
        self._reported: set[str] = set()
        height, width = max(batches.sizes)
        check_shared_memory(workers * world.local_size, batches.batch_size // world.size * height * width * 3)

    def trial_batch(self) -> Batch:
        """The first batch; on CUDA at the largest size, so that memory runs out at once or never."""
        size = max(self.batches.sizes) if self.device.type == "cuda" else self.batches.size_at(0)
        return self._deliver(*self.batches.build(0, size))

    def cache(self, file: Path | None) -> None:
        self.batches.augmenter.source.cache(file, copies=self._world.local_size)

    def fingerprint(self) -> str:
        return fingerprint(self.batches.augmenter.source.annotations)

    def load(self, steps: range) -> Generator[Batch]:
        on_gpu = self.device.type == "cuda"
        copies = torch.cuda.Stream(self.device) if on_gpu else None
        with closing(load_in_order(self.batches, steps, self.workers, pin_memory=on_gpu)) as items:
            for item in items:
                if copies is None:
                    yield self._deliver(*item)
                    continue
                # The host runs ahead of the GPU, so a copy on its own stream overlaps the previous step.
                with torch.cuda.stream(copies):
                    batch = self._deliver(*item)
                compute = torch.cuda.current_stream(self.device)
                compute.wait_stream(copies)
                for tensor in batch.tensors():
                    tensor.record_stream(compute)
                yield batch

    def _deliver(self, batch: Batch, faults: list[str]) -> Batch:
        for fault in faults:
            if fault not in self._reported:
                self._reported.add(fault)
                logger.bind(every_rank=True).warning(f"{fault} Training goes on with another image in its place.")
        return batch.to(self.device)
