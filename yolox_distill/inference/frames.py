"""The frames of any source, one after another, and image files as such a source."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.data.images import UnreadableImage, read_image
from yolox_distill.errors import UserError

_PIXELS_IN_BATCH = 16_000_000  # eight frames of full HD


@dataclass(frozen=True, eq=False)
class Frame:
    """One image of a folder, or one frame of a video, a stream or a camera."""

    image: NDArray[np.uint8] = field(repr=False)  # [height, width, 3], BGR: upright, and with square pixels
    index: int  # from 0, among the frames that were delivered
    seconds: float | None = None  # since the start of the video
    path: Path | None = None  # of the image's file


class Frames(ABC):
    """A source that is being read. It can be iterated once, and is then to be closed."""

    unit = "frame"
    total: int | None = None  # as far as it is known beforehand
    is_live = False
    is_cut_short = False  # known once it has been read
    rate = 0.0  # frames a second, as a video states it

    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()  # by what they were, such as "damaged frame"

    @abstractmethod
    def __iter__(self) -> Iterator[Frame]: ...

    def close(self) -> None:  # noqa: B027
        """Releases the file, the connection or the camera."""

    def batches(self, most: int) -> Iterator[list[Frame]]:
        """Yields at most so many frames at a time: fewer where they take much memory, and live ones singly."""
        batch = []
        for frame in self:
            batch.append(frame)
            pixels = sum(one.image.shape[0] * one.image.shape[1] for one in batch)
            if self.is_live or len(batch) == most or pixels >= _PIXELS_IN_BATCH:
                yield batch
                batch = []
        if batch:
            yield batch


class ImageFiles(Frames):
    """Image files, of which the unreadable ones are skipped with a warning."""

    unit = "image"

    def __init__(self, files: Sequence[Path]) -> None:
        super().__init__()
        self.files, self.total = files, len(files)
        self.unreadable: list[Path] = []

    def __iter__(self) -> Iterator[Frame]:
        for at, file in enumerate(self.files):
            try:
                image = read_image(str(file))
            except UnreadableImage as error:
                if len(self.files) == 1:
                    raise
                logger.warning(str(error))
                self.unreadable.append(file)
                self.skipped["unreadable file"] += 1
            else:
                yield Frame(image, at - len(self.unreadable), path=file)
        if len(self.unreadable) == len(self.files):
            raise UserError(f"None of the {len(self.files)} images can be read. Replace them.")
