"""Telling training images that were damaged all along, which are skipped, from those that broke during the run."""

import os
from collections.abc import Sequence

import numpy as np
from loguru import logger

from yolox_distill.data.images import UnreadableImage
from yolox_distill.data.limits import too_many_lost
from yolox_distill.data.table import TextColumn
from yolox_distill.errors import UserError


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
            raise stopped_by(fault)
        source, image = self._positions[fault.path]
        paths, met = self._sources[source], self._met[source]
        if image in met:
            return
        if _stamp(paths[image]) != self._stamps[source][image]:
            raise stopped_by(fault)
        met.add(image)
        if too_many_lost(len(met), len(paths)):
            raise UserError(
                f"At least {len(met):,} of {len(paths):,} training images are unreadable; check-data lists them all. "
                f"{fault}"
            )
        logger.bind(every_rank=True).warning(f"{fault} Training goes on with another image in its place.")


def stopped_by(fault: UnreadableImage) -> UserError:
    """The error that ends a run which has lost an image."""
    return UserError(f"A training image has vanished or become unreadable. {fault} Then continue with --resume.")


def _stamp(path: str) -> int:
    """A number that changes when the file is written or replaced."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files would take seconds)
    except OSError:
        return 0
    return hash((status.st_size, status.st_mtime_ns))
