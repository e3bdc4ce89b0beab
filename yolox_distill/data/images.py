"""Image files to BGR pixels."""

from pathlib import Path
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from yolox_distill.data.limits import MAX_PIXELS
from yolox_distill.errors import UserError

Size = tuple[int, int]  # height, width

_REDUCTIONS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
# By EXIF orientation: cv2.flip's code, applied after the transposition that 5 to 8 call for.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


class UnreadableImage(UserError):
    """An image file that is missing, damaged or no image."""


class OversizedImage(UnreadableImage):
    """An image with more pixels than the limit."""


class Header(NamedTuple):
    stored: Size  # before any EXIF rotation
    orientation: int
    is_jpeg: bool

    @property
    def upright(self) -> Size:
        return (self.stored[1], self.stored[0]) if self.orientation >= 5 else self.stored


def read_header(path: str) -> Header:
    """An image's size and orientation, without decoding it."""
    try:
        with Image.open(path) as image:
            if image.height * image.width > MAX_PIXELS:
                raise Image.DecompressionBombError
            return Header((image.height, image.width), _orientation(image), image.format in ("JPEG", "MPO"))
    except Image.DecompressionBombError as error:
        raise OversizedImage(f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down or tile it.") from error
    except UnidentifiedImageError as error:
        raise _unreadable(path, "it is empty, damaged or not an image") from error
    except Exception as error:  # Pillow's plugins raise many types on damaged headers
        raise _unreadable(path, getattr(error, "strerror", None) or f"its header is damaged ({error})") from error


def read_image(path: str, size: Size | None = None, *, at_least: Size | None = None) -> NDArray[np.uint8]:
    """The image as [height, width, 3] BGR.

    `size` is the (height, width) of the frame that the boxes were drawn in. EXIF rotation is applied unless
    that frame is the unrotated one, and a file of another size is resized to it. With `at_least`, the caller
    resizes: the result covers the same frame, and a JPEG is decoded at the smallest scale that is that large.
    """
    header = read_header(path)
    if size is not None and header.orientation >= 5 and _lies_as_stored(size, header):
        header = header._replace(orientation=1)

    flags = _reduction(header.upright, at_least) if at_least and header.is_jpeg else cv2.IMREAD_COLOR
    image = _decode(path, flags)
    if image is None and header.is_jpeg:
        # Some cameras leave out just the end marker. Where pixels are missing too, the decoder paints grey.
        image = _decode(path, flags, ending=b"\xff\xd9")
        image = None if image is None or (image[-1, -1] == 128).all() else image
    if image is None:
        raise _unreadable(path, "it is cut short, damaged or of a kind that OpenCV cannot decode")

    if header.orientation >= 5:
        image = cv2.transpose(image)
    if header.orientation in _FLIPS:
        image = cv2.flip(image, _FLIPS[header.orientation])
    if size is not None and at_least is None and image.shape[:2] != tuple(size):
        image = cv2.resize(image, (int(size[1]), int(size[0])))
    return cast("NDArray[np.uint8]", image)


def _decode(path: str, flags: int, ending: bytes = b"") -> cv2.typing.MatLike | None:
    try:
        data = np.frombuffer(Path(path).read_bytes() + ending, np.uint8)
        return cv2.imdecode(data, flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except (cv2.error, OSError):
        return None


def _lies_as_stored(size: Size, header: Header) -> bool:
    """Whether both are landscape or both portrait, which holds for a resized file too."""
    return (int(size[0]) - int(size[1])) * (header.stored[0] - header.stored[1]) > 0


def _reduction(size: Size, at_least: Size) -> int:
    for factor, flags in _REDUCTIONS.items():
        if size[0] // factor >= at_least[0] and size[1] // factor >= at_least[1]:
            return flags
    return cv2.IMREAD_COLOR


def _orientation(image: Image.Image) -> int:
    # Not image.getexif(), which decodes a whole PNG to look for a trailing chunk.
    if not image.info.get("exif"):
        return 1
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        orientation = int(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers and labelling tools show an image with damaged EXIF data as it is stored
        return 1
    return orientation if 1 <= orientation <= 8 else 1


def _unreadable(path: str, reason: str | None) -> UnreadableImage:
    return UnreadableImage(f"Cannot read the image {path}: {reason}. Replace or remove it.")
