"""Reading and writing videos with OpenCV."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from loguru import logger
from numpy.typing import NDArray
from PIL import Image

from yolox_distill.errors import UserError

# FFmpeg would open much else: text as a video of its letters, and playlists that lead elsewhere.
VIDEO_SUFFIXES = tuple(f".{name}" for name in "mp4 m4v mov avi mkv webm mpg mpeg ts mts m2ts wmv flv ogv 3gp".split())  # noqa: SIM905
_USUAL_RATE = 25.0
# Some containers only let the count be estimated, from the duration.
_COUNT_TOLERANCE = 0.02


class VideoReader:
    """Reads a video's frames, upright and in BGR. It can be iterated once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._capture = cv2.VideoCapture(_for_opencv(path))
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        has_frame, self._first = self._capture.read()
        if not has_frame:
            raise UserError(
                f"Cannot read the video {path}: it is empty, damaged or in a codec that OpenCV lacks. "
                "Convert it to H.264 in an .mp4 file."
            )
        count, rate = self._capture.get(cv2.CAP_PROP_FRAME_COUNT), self._capture.get(cv2.CAP_PROP_FPS)
        self.announced = int(count) if 0 < count < math.inf else None
        self.rate = rate if 0 < rate <= 1000 else _USUAL_RATE
        if self.rate != rate:
            logger.warning(f"{path} does not state its frame rate, so {_USUAL_RATE:g} a second is used.")

    def __iter__(self) -> Iterator[NDArray[Any]]:
        count, has_frame, frame = 0, True, self._first
        while has_frame:
            yield frame
            count += 1
            has_frame, frame = self._capture.read()
        if self.announced and self.announced - count > max(2, _COUNT_TOLERANCE * self.announced):
            logger.warning(f"{self.path} ends after {count} of its {self.announced} frames. It may be cut short.")

    def close(self) -> None:
        self._capture.release()


class VideoWriter:
    """Writes MPEG-4 video, the one codec for .mp4 files that every OpenCV wheel can write."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path, self._rate = _for_opencv(path), rate
        self._writer: cv2.VideoWriter | None = None
        self._count = 0

    def write(self, picture: Image.Image) -> None:
        # The codec needs even sides, and OpenCV would cut the odd row off.
        padding = ((0, picture.height % 2), (0, picture.width % 2), (0, 0))
        frame = np.pad(np.asarray(picture)[..., ::-1], padding, mode="edge")
        if self._writer is None:
            self._writer = cv2.VideoWriter(self._path, cv2.VideoWriter.fourcc(*"mp4v"), self._rate, frame.shape[1::-1])
            if not self._writer.isOpened():
                raise UserError(
                    f"OpenCV cannot write a video of {picture.width}x{picture.height} px into "
                    f"{Path(self._path).parent}. Check the folder's permissions, or pass --no-pictures."
                )
        self._writer.write(frame)
        self._count += 1

    def close(self) -> None:
        if self._writer is not None:
            self._writer.release()

    def check(self) -> None:
        """Stops unless the closed file holds every frame, since OpenCV raises nothing when a write fails."""
        capture = cv2.VideoCapture(self._path)
        stored = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        capture.release()
        if stored != self._count:
            raise UserError(f"The video could not be written in full. Make room in {Path(self._path).parent}.")


def _for_opencv(path: Path) -> str:
    """Returns the path as absolute text, so that OpenCV cannot take a file's name for a URL."""
    text = str(path.absolute())
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"OpenCV cannot open {text}, since that path is not valid UTF-8. Rename it.") from None
    return text
