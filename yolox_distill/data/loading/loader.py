"""Delivering whole batches on the device, from torch's worker processes."""

import gc
import math
import shutil
import signal
from collections.abc import Generator, Sequence
from contextlib import closing
from multiprocessing import active_children
from pathlib import Path
from traceback import clear_frames
from typing import Any, Protocol

import cv2
import torch
from torch.utils.data import DataLoader

from yolox_distill.data.images import UnreadableImage
from yolox_distill.data.loading.batches import DamagedImages, TrainBatches
from yolox_distill.data.loading.source import fingerprint
from yolox_distill.distributed import ALONE, World, free_memory, usable_cores
from yolox_distill.errors import UserError
from yolox_distill.progress import details
from yolox_distill.structures import Batch

_SHARED_MEMORY = Path("/dev/shm")
_PREFETCHED = 2
_USUAL_WORKERS, _MOST_WORKERS = 4, 16


def load_in_order(dataset: Any, keys: Sequence[int], workers: int, pin_memory: bool) -> Generator[Any]:
    """Yields `dataset[key]` for each key. Closing the generator ends the workers."""
    loader = DataLoader(
        _ErrorsAsItems(dataset),
        batch_size=None,
        sampler=keys,
        num_workers=min(workers, len(keys)),
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=_prepare_worker,
        # Its own generator, or starting the workers would use up the run's random numbers.
        generator=torch.Generator(),
    )
    others = set(active_children())
    items = iter(loader)
    processes = set(active_children()) - others
    try:
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item
    except BaseException as error:
        clear_frames(error.__traceback__)  # torch's frames would keep `items` alive
        raise
    finally:
        # Dropping the iterator stops its workers. At exit, Python would wait for ever on any that ignores SIGTERM.
        del items
        for process in processes:
            process.kill()


def choose_workers(local_ranks: int, batch_bytes: int) -> int:
    """Returns one rank's number of workers: its share of the cores, as far as their batches leave memory to spare."""
    room = min(_free_shared_memory() / 2, free_memory() / 8)
    affordable = int(room / local_ranks / batch_bytes / _PREFETCHED)
    # Fewer than the usual number would starve a GPU in silence, where the check of shared memory gives the remedy.
    return max(min(usable_cores() // local_ranks, max(affordable, _USUAL_WORKERS), _MOST_WORKERS), 1)


def check_shared_memory(workers: int, batch_bytes: int) -> None:
    """Refuses too little shared memory, for lack of which workers would die of a bus error."""
    needed = (workers * _PREFETCHED + 2) * batch_bytes
    if workers and (free := _free_shared_memory()) < needed:
        raise UserError(
            f"{workers} loader workers need {needed / 1e6:,.0f} MB of shared memory, and {_SHARED_MEMORY} has "
            f"{free / 1e6:,.0f} MB free. In Docker, pass --shm-size=8g or --ipc=host; or lower data_num_workers."
        )


def _free_shared_memory() -> float:
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else math.inf


class _ErrorsAsItems(torch.utils.data.Dataset[Any]):
    """Returns a UserError as the item, since torch would bury it in the text of a worker's traceback."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, key: int) -> Any:
        try:
            return self.dataset[key]
        except UserError as error:
            return UserError(str(error))


def _unchanged(item: Any) -> Any:
    return item


def _prepare_worker(_: int) -> None:
    # The collector writes to every object it visits, which would copy the pages that a forked worker shares.
    gc.freeze()
    # Terminals and schedulers signal every process of a job. The trainer still has a step to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    cv2.setNumThreads(0)


class BatchLoader(Protocol):
    """Delivers the batches of any range of steps, on the device."""

    def trial_batch(self) -> Batch:
        """Returns a batch for the check before the first step. It does not advance the data."""

    def load(self, steps: range) -> Generator[Batch]: ...

    def cache(self, file: Path | None, asked: bool = True) -> None:
        """Decodes every image once, into memory or into files whose names start as `file`. Every rank must call it.

        If it was not `asked` for, it does so only where the images plainly fit.
        """

    def fingerprint(self) -> str:
        """Returns a text that changes when the training data does."""


class TrainLoader:
    """The `BatchLoader` of our own datasets."""

    def __init__(self, batches: TrainBatches, workers: int | None, device: torch.device, world: World = ALONE) -> None:
        """Prepares to load `batches`. With `workers` None, their number is chosen from the machine."""
        height, width = max(batches.sizes)
        batch_bytes = batches.batch_size // world.size * height * width * 3
        if workers is None:
            workers = choose_workers(world.local_size, batch_bytes)
            details.info(f"Loader workers for each device: {workers}; data_num_workers sets another number")
        check_shared_memory(workers * world.local_size, batch_bytes)
        self.batches = batches
        self.workers = workers
        self.device = device
        self._world = world
        self._damaged = DamagedImages([source.annotations.paths for source in batches.sources])

    def trial_batch(self) -> Batch:
        """Returns the first batch; on CUDA at the largest size, so that memory runs out at once or never."""
        size = max(self.batches.sizes) if self.device.type == "cuda" else self.batches.size_at(0)
        return self._deliver(*self.batches.build(0, size))

    def cache(self, file: Path | None, asked: bool = True) -> None:
        for number, source in enumerate(self.batches.sources):
            source.cache(file and file.with_name(f"{file.name}_{number}"), self._world, asked)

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

    def _deliver(self, batch: Batch, faults: list[UnreadableImage]) -> Batch:
        for fault in faults:
            self._damaged.report(fault)
        return batch.to(self.device)
