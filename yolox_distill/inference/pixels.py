"""Images as Python users hold them, to BGR pixels."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from yolox_distill.data.images import read_image
from yolox_distill.errors import UserError

ImageLike = str | os.PathLike[str] | NDArray[Any] | Image.Image


def to_bgr(image: ImageLike, *, rgb: bool = False) -> NDArray[np.uint8]:
    """[height, width, 3], upright and without alpha. `rgb` states an array's order; files and PIL know their own."""
    if isinstance(image, str | os.PathLike):
        return read_image(str(Path(image).expanduser()))
    if isinstance(image, Image.Image):
        return _from_array(_from_pil(image), rgb=True)
    if isinstance(image, np.ndarray):
        return _from_array(image, rgb=rgb)
    hint = " cv2.imread returns None for a file that it cannot read." if image is None else ""
    raise UserError(f"An image must be a path, a NumPy array or a PIL image, not {type(image).__name__}.{hint}")


def _from_pil(image: Image.Image) -> NDArray[Any]:
    if image.mode in ("I", "F"):
        raise UserError(f"A PIL image of mode {image.mode} has no fixed range. Scale it to 0 to 255, as mode L or RGB.")
    try:
        upright = ImageOps.exif_transpose(image) or image
    except OSError as error:
        raise UserError(f"The PIL image cannot be decoded: {error}. Replace its file.") from error
    if upright.mode.startswith("I;16"):
        # As OpenCV reads such a file. Pillow's conversion would clip it to white.
        return (np.asarray(upright) >> 8).astype(np.uint8)
    return np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))


def _from_array(array: NDArray[Any], *, rgb: bool) -> NDArray[np.uint8]:
    if array.dtype != np.uint8:
        raise UserError(
            f"An image array must be uint8, from 0 to 255, not {array.dtype}. "
            "Scale it to that range, then convert it with .astype('uint8')."
        )
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size:
        raise UserError(
            f"An image array must be [height, width], or [height, width, 1, 3 or 4 channels], not {list(array.shape)}. "
            "Put the channels last, and pass several images as a list."
        )
    if pixels.shape[2] == 1:
        return np.repeat(pixels, 3, axis=2)
    return np.ascontiguousarray(pixels[..., 2::-1] if rgb else pixels[..., :3])
