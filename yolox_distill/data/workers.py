"""Running a dataset of whole batches in torch's worker processes."""

import gc
import shutil
import signal
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader

from yolox_distill.errors import UserError

_SHARED_MEMORY = Path("/dev/shm")
_PREFETCHED = 2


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
    # The collector writes to every object it visits, which would copy the pages that forked workers share.
    freezes = loader.num_workers and not gc.get_freeze_count()
    if freezes:
        gc.freeze()
    items: Any = iter(loader)
    try:
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item
    finally:
        # Not left to the garbage collector: a traceback keeps `items` alive, and at exit Python would then
        # wait for ever on workers that ignore its SIGTERM.
        if loader.num_workers:
            items._shutdown_workers()
            for worker in items._workers:
                worker.kill()
        if freezes:
            gc.unfreeze()


def check_shared_memory(workers: int, batch_bytes: int) -> None:
    """Workers hand batches over through shared memory, and die of a bus error when it runs out."""
    needed = (workers * _PREFETCHED + 2) * batch_bytes
    if workers and _SHARED_MEMORY.is_dir() and (free := shutil.disk_usage(_SHARED_MEMORY).free) < needed:
        raise UserError(
            f"{workers} loader workers need {needed / 1e6:,.0f} MB of shared memory, and {_SHARED_MEMORY} has "
            f"{free / 1e6:,.0f} MB free. In Docker, pass --shm-size=8g or --ipc=host; or lower data_num_workers."
        )


class _ErrorsAsItems(torch.utils.data.Dataset[Any]):
    """torch would bury a worker's UserError in the text of a traceback."""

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
    # Terminals and schedulers signal every process of a job. The trainer still has a step to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    cv2.setNumThreads(0)
