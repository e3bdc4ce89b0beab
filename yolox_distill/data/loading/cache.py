"""Decoded images in one block of bytes, which all ranks of a machine and all their workers share."""

import math
import os
import shutil
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.data.images import UnreadableImage
from yolox_distill.distributed import World, free_memory, usable_cores
from yolox_distill.errors import UserError
from yolox_distill.progress import details, track

# The share of what is free that a cache may take when it was asked for, and when it was not.
_IF_ASKED, _IF_UNASKED = 0.8, 0.25
# Linux has files without a name. /dev/shm's size does not limit them, and they end with their processes.
_HAS_MEMORY_FILES = hasattr(os, "memfd_create")


class ImageCache:
    """Images of known sizes, end to end, after one byte for each that says whether it is stored."""

    def __init__(self, sizes: NDArray[Any]) -> None:
        self._sizes = sizes
        self._offsets = np.cumsum([len(sizes), *sizes.prod(axis=1, dtype=np.int64) * 3])
        self.bytes = int(self._offsets[-1])
        self.path: Path | None = None  # by which other processes map the block
        self._block: Any = None

    def allocate(self, file: Path | None) -> None:
        """Makes the empty block, in `file` or else in memory."""
        if file:
            self.path, self._block = file, np.memmap(file, np.uint8, "w+", shape=self.bytes)
        elif _HAS_MEMORY_FILES:
            descriptor = os.memfd_create("image_cache")
            weakref.finalize(self, os.close, descriptor)
            self.path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
            with os.fdopen(descriptor, "r+b", closefd=False) as opened:
                self._block = np.memmap(opened, np.uint8, "w+", shape=self.bytes)
        else:
            # A tensor, because torch hands tensors to spawned workers through shared memory.
            self._block = torch.zeros(self.bytes, dtype=torch.uint8)

    def attach(self, path: Path) -> None:
        """Maps the block that another process has made."""
        self.path, self._block = path, np.memmap(path, np.uint8, "r+")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_block": None} if self.path else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.path:
            self.attach(self.path)

    def put(self, index: int, image: NDArray[Any]) -> None:
        self._view(index)[:] = image
        self._block[index] = 1

    def get(self, index: int) -> NDArray[Any] | None:
        return self._view(index) if self._block[index] else None

    def _view(self, index: int) -> NDArray[Any]:
        return np.asarray(self._block)[self._offsets[index] : self._offsets[index + 1]].reshape(*self._sizes[index], 3)


def filled_cache(
    sizes: NDArray[Any], decode: Callable[[int], NDArray[Any]], key: str, file: Path | None, world: World, asked: bool
) -> ImageCache | None:
    """Returns the cache of these images; None if it was not `asked` for and they do not plainly fit.

    Every rank must call it. Those of one machine whose images have the same `key` share a cache, and the decoding.
    """
    machine = world.rank - world.local_rank if file or _HAS_MEMORY_FILES else world.rank
    sharers = [rank for rank, other in enumerate(world.gather((machine, key))) if other == (machine, key)]
    cache, is_first = ImageCache(sizes), world.rank == sharers[0]
    fits = is_first and _fits(cache.bytes * math.ceil(world.local_size / len(sharers)), file, asked)
    if fits:
        details.info(
            f"Caching {len(sizes)} images {'on disk' if file else 'in memory'} ({cache.bytes / 1e6:,.0f} MB)"
            + ("" if asked else "; --cache off does without")
        )
        cache.allocate(file)
    fits, path = world.gather((fits, cache.path))[sharers[0]]

    def store(index: int) -> None:
        with suppress(UnreadableImage):  # The loader reports it, when training first needs it.
            cache.put(index, decode(index))

    if fits:
        if path and not is_first:
            cache.attach(path)
        with ThreadPoolExecutor(max(usable_cores() // world.local_size, 1)) as pool:
            own = range(sharers.index(world.rank), len(sizes), len(sharers))
            list(track(pool.map(store, own), "Caching the images", len(own)))
    world.gather(None)
    return cache if fits else None


def _fits(needed: int, file: Path | None, asked: bool) -> bool:
    free = shutil.disk_usage(file.parent).free if file else free_memory()
    if needed <= free * (_IF_ASKED if asked else _IF_UNASKED):
        return True
    where, remedy = ("disk", "Leave --cache off") if file else ("memory", "Use --cache disk, or no cache")
    room = f"{needed / 1e9:.1f} GB of {where}, and {free / 1e9:.1f} GB are free"
    if asked:
        raise UserError(f"--cache needs {room}. {remedy}.")
    logger.info(f"The images are not cached, since that would take {room}")
    return False
