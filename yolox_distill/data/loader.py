"""Delivering training batches on the device."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Protocol

import torch
from loguru import logger

from yolox_distill.data.batches import TrainBatches
from yolox_distill.data.source import fingerprint
from yolox_distill.data.workers import check_shared_memory, load_in_order
from yolox_distill.distributed import ALONE, World
from yolox_distill.structures import Batch


class BatchLoader(Protocol):
    """Delivers the batches of any range of steps, on the device."""

    def trial_batch(self) -> Batch:
        """A batch for the check before the first step. It does not advance the data."""

    def load(self, steps: range) -> Generator[Batch]: ...

    def cache(self, file: Path | None) -> None:
        """Decodes every image once, into memory or into files whose names start as `file`."""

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
        for number, source in enumerate(self.batches.sources):
            source.cache(file and file.with_name(f"{file.name}_{number}"), copies=self._world.local_size)

    def fingerprint(self) -> str:
        return " and ".join(fingerprint(source.annotations) for source in self.batches.sources)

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
