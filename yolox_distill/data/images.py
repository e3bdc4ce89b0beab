"""Decoding image files into BGR pixels, and explaining those that give none or nearly one colour."""

import errno
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from yolox_distill.errors import UserError

Size = tuple[int, int]  # height, width

MAX_PIXELS = 150_000_000  # in one image
DECODED_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".png", ".webp", ".avif", ".gif"}
    | {".tif", ".tiff", ".bmp", ".dib", ".ppm", ".pgm", ".pbm", ".pnm"}
)
_RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2")
_UNDECODED_FORMATS = {
    **dict.fromkeys([".heic", ".heif", ".hif"], "HEIC"),
    **dict.fromkeys([".dcm", ".dicom"], "DICOM"),
    **{suffix: f"camera raw ({suffix[1:].upper()})" for suffix in _RAW_SUFFIXES},
    **{".jxl": "JPEG XL", ".exr": "OpenEXR", ".psd": "PSD", ".tga": "TGA", ".pcx": "PCX"},
}
# Those that cannot be decoded count as images too, so that they are reported and not passed over.
IMAGE_SUFFIXES = DECODED_SUFFIXES.union(_UNDECODED_FORMATS)
# Phones and browsers save these under the name .jpg.
_SIGNATURES = {
    "HEIC": re.compile(rb".{4}ftyp(hei[cxms]|hev[cx]|mif1|msf1)", re.DOTALL),
    "JPEG XL": re.compile(rb"\xff\x0a|\0\0\0\x0cJXL "),
    "DICOM": re.compile(rb".{128}DICM", re.DOTALL),
}
_DECODED_FORMATS = ("JPEG", "MPO", "JPEG2000", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "BMP", "DIB", "PPM", "SUN")
_ONE_COLOUR = 16  # of 255 levels
# Of 255 levels, what is left of unscaled data: 14-bit values reach the first, and temperatures span the second.
_UNSCALED_PEAK, _UNSCALED_SPREAD = 64, 32
_SAMPLED_HEADERS, _SAMPLED_IMAGES = 256, 15
UNSCALED_REMEDY = (
    "Only the top 8 of the 16 bits are read, and 10-bit to 14-bit or thermal data fills little of those. Scale all "
    "images alike to 0 to 255, save them as 8-bit files, and scale a camera's frames the same way."
)
_REDUCTIONS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
# By EXIF orientation: cv2.flip's code, applied after the transposition that 5 to 8 call for.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_FEW_LOST, _LOST_SHARE = 5, 0.1


class UnreadableImage(UserError):
    """An image file that is missing, damaged or no image."""

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path  # None where the user's own code reads the image


class InaccessibleImage(UnreadableImage):
    """An image file that the system does not deliver: it is gone or forbidden, or its drive fails."""


class OversizedImage(UnreadableImage):
    """An image with more pixels than the limit."""


class Header(NamedTuple):
    """What an image file says about itself before it is decoded."""

    stored: Size  # before any EXIF rotation
    orientation: int
    is_jpeg: bool
    is_16_bit: bool

    @property
    def upright(self) -> Size:
        return (self.stored[1], self.stored[0]) if self.orientation >= 5 else self.stored


def read_header(path: str) -> Header:
    """Returns an image's size and orientation, without decoding it."""
    try:
        with Image.open(path) as image:
            if image.height * image.width > MAX_PIXELS:
                raise Image.DecompressionBombError
            bits = _bits(image)
            # A raw file opens as the TIFF of its thumbnail.
            is_raw = image.format == "TIFF" and path.lower().endswith(_RAW_SUFFIXES)
            if image.format in _DECODED_FORMATS and bits <= 16 and not is_raw:
                is_jpeg = image.format in ("JPEG", "MPO")
                return Header((image.height, image.width), _orientation(image), is_jpeg, bits == 16)
    except Image.DecompressionBombError as error:
        raise OversizedImage(f"{path} has more than {MAX_PIXELS:,} pixels. Scale it down or tile it.", path) from error
    except UnidentifiedImageError as error:
        raise _unreadable(path, "it is empty, damaged or not an image") from error
    except Exception as error:  # Pillow's plugins raise many types on damaged headers
        # A damaged offset makes Pillow seek to a place that the system calls invalid.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise _inaccessible(path, error) from error
        raise _unreadable(path, f"its header is damaged ({error})") from error
    raise _unreadable(path, f"its format, {image.format}, cannot be decoded")


def read_image(path: str, size: Size | None = None, *, at_least: Size | None = None) -> NDArray[np.uint8]:
    """Returns the image as [height, width, 3] BGR.

    `size` is the (height, width) of the frame that the boxes were drawn in. EXIF rotation is applied unless
    that frame is the unrotated one, and a file of another size is resized to it. With `at_least`, the caller
    resizes: the result covers the same frame, and a JPEG is decoded at the smallest scale that is that large.

    Unscaled 16-bit data is a `UserError` and no `UnreadableImage`, since skipping one file would not help.
    """
    header = read_header(path)
    if size is not None and header.orientation >= 5 and _lies_as_stored(size, header):
        header = header._replace(orientation=1)

    flags = _reduction(header.upright, at_least) if at_least and header.is_jpeg else cv2.IMREAD_COLOR
    image = _decode(path, flags)
    if image is None and header.is_jpeg:
        # Some cameras leave out just the end marker. cv2.imread would forgive that, but print a line at every read.
        image = _decode(path, flags, ending=b"\xff\xd9")
        image = None if image is None or (image[-1, -1] == 128).all() else image  # Missing pixels come out grey.
    if image is None:
        raise _unreadable(path, "it is cut short, damaged or of a kind that OpenCV cannot decode")
    if header.is_16_bit and _is_faint(image) and _holds_unscaled(path):
        _refuse_unscaled_folder(Path(path).parent)

    if header.orientation >= 5:
        image = cv2.transpose(image)
    if header.orientation in _FLIPS:
        image = cv2.flip(image, _FLIPS[header.orientation])
    if size is not None and at_least is None and image.shape[:2] != tuple(size):
        image = cv2.resize(image, (int(size[1]), int(size[0])))
    return cast("NDArray[np.uint8]", image)


def too_many_lost(lost: int, total: int) -> bool:
    """Returns whether too many of `total` images or objects are lost for a run to skip them and go on."""
    return 2 * lost > total or lost > max(_FEW_LOST, _LOST_SHARE * total)


def refuse_unscaled(paths: Sequence[str]) -> None:
    """Stops now where an even sample of these 16-bit files shows data that `read_image` would refuse later."""
    for path in _even_sample(paths, _SAMPLED_IMAGES):
        with suppress(UnreadableImage):
            read_image(path)


def is_unscaled(values: NDArray[Any]) -> bool:
    """Returns whether 16-bit values hold their picture in the low 8 bits, so that the top 8 show nearly nothing."""
    top, low = (values >> 8).astype(np.uint8), values & 255
    nothing_lost = not low.any() or (low == top).all() or (values == values[0, 0]).all()
    return not nothing_lost and _is_faint(top)


def why_one_colour(path: str, pixels: NDArray[np.uint8]) -> str | None:
    """Returns the likely cause and its remedy, if the file has decoded to nearly one colour."""
    if _spread(pixels) > _ONE_COLOUR:
        return None
    values = f"its values run from {pixels.min()} to {pixels.max()} of 255"
    if read_header(path).is_16_bit:
        return f"{values}. It may be a dark frame, or scaled unlike the other 16-bit images. Scale or remove it."
    return f"{values}. It may be blank, a mask of class numbers, or drawn in its alpha channel alone. Replace it."


def _spread(pixels: cv2.typing.MatLike) -> int:
    """Returns the range of values in the channel that has the widest."""
    ranges = (cv2.minMaxLoc(channel) for channel in cv2.split(pixels))
    return int(max(high - low for low, high, _, _ in ranges))


def _is_faint(pixels: cv2.typing.MatLike) -> bool:
    smooth = cv2.medianBlur(pixels, 3)  # a sensor's dead and hot pixels span the whole range
    return int(smooth.max()) <= _UNSCALED_PEAK or _spread(smooth) <= _UNSCALED_SPREAD


def _holds_unscaled(path: str) -> bool:
    values = _decode(path, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    return values is not None and is_unscaled(values)


@cache
def _refuse_unscaled_folder(folder: Path) -> None:
    """Stops, given one unscaled image in the folder, unless its other 16-bit images show it to be a dark frame."""
    files = sorted(str(file) for file in folder.glob("[!.]*") if file.suffix.lower() in DECODED_SUFFIXES)
    deep = []
    for file in _even_sample(files, _SAMPLED_HEADERS):
        with suppress(UnreadableImage):
            deep += [file] if read_header(file).is_16_bit else []
    sample = _even_sample(deep, _SAMPLED_IMAGES)
    unscaled = list(filter(_holds_unscaled, sample))
    if not sample or 2 * len(unscaled) > len(sample):
        example = f", such as {Path(unscaled[0]).name}," if unscaled else ""
        raise UserError(f"The 16-bit images in {folder}{example} decode nearly black or to one grey. {UNSCALED_REMEDY}")


def _even_sample(paths: Sequence[str], most: int) -> Sequence[str]:
    return paths[:: len(paths) // (most + 1) + 1]


def _bits(image: Image.Image) -> int:
    """Returns the bits of a channel in the file. Pillow's mode hides them for colour images, and its raw mode tells."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(np.max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, 1)))
    tiles = getattr(image, "tile", ())
    if any(tile[0] in ("ppm", "ppm_plain") and isinstance(tile[3], tuple) and tile[3][-1] > 255 for tile in tiles):
        return 16  # by the largest value that its header allows
    return 16 if image.mode.startswith("I") or any(";16B" in str(tile[3]) for tile in tiles) else 8


def _decode(path: str, flags: int, ending: bytes = b"") -> cv2.typing.MatLike | None:
    try:
        data = np.frombuffer(Path(path).read_bytes() + ending, np.uint8)
        return cv2.imdecode(data, flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except OSError as error:
        raise _inaccessible(path, error) from error
    except cv2.error:
        return None


def _lies_as_stored(size: Size, header: Header) -> bool:
    """Returns whether `size` and the unrotated file are both landscape or both portrait, as after any resize."""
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


def _unreadable(path: str, reason: str) -> UnreadableImage:
    if name := _undecoded_format(path):
        return UnreadableImage(
            f"Cannot read the image {path}: it is a {name} file, which cannot be decoded. Convert it to an 8-bit "
            "JPEG or PNG.",
            path,
        )
    return UnreadableImage(f"Cannot read the image {path}: {reason}. Replace or remove it.", path)


def _inaccessible(path: str, error: OSError) -> InaccessibleImage:
    return InaccessibleImage(f"Cannot read the image {path}: {error.strerror}. Restore it, or your access to it.", path)


def _undecoded_format(path: str) -> str | None:
    """Returns the name of the file's format, if it is one of those that are known and cannot be decoded."""
    with suppress(Exception), Path(path).open("rb") as file:  # as for Pillow's plugins
        start = file.read(132)
        signed = (name for name, signature in _SIGNATURES.items() if signature.match(start))
        if name := next(signed, None) or _UNDECODED_FORMATS.get(Path(path).suffix.lower()):
            return name
        # Pillow opens no colour TIFF of 32 bits, so its tags are read alone.
        tags = TiffImagePlugin.ImageFileDirectory_v2(start[:8])
        file.seek(tags.next)
        tags.load(file)
        bits = np.max(tags[TiffImagePlugin.BITSPERSAMPLE])
        return f"{bits}-bit TIFF" if bits > 16 else None
    return None
