"""YOLOX's augmentation of one training sample, with mosaic (Bochkovskiy et al. 2020) and mixup (Zhang et al. 2018)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.loading.crops import LEAST_VISIBLE, Crops, clipped
from yolox_distill.data.loading.source import PADDING, Image, ImageSource, Sample, Size, padded, resized

Matrix = NDArray[Any]  # 3×3, on coordinates in which pixel (0, 0) spans 0 to 1
Range = tuple[float, float]
Source = ImageSource | Crops
_HSV_SHIFTS = (5, 30, 30)
_HUES = 180
_MIN_SIDE = 1.0


def scaling(x: float, y: float) -> Matrix:
    return np.diag([x, y, 1.0])


def shift(x: float, y: float) -> Matrix:
    return np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


def mirror(width: int) -> Matrix:
    return shift(width, 0) @ scaling(-1, 1)


def warp_boxes(boxes: NDArray[Any], matrix: Matrix, size: Size, least_visible: float = 0.0) -> NDArray[Any]:
    """Returns the upright boxes around the warped ones, `clipped` to `size`."""
    points = boxes[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2) @ matrix[:2, :2].T + matrix[:2, 2]
    return clipped(np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1), size, least_visible)


def _least_visible(source: Source) -> float:
    """Returns the share of a box that must show. YOLOX keeps any sliver, but a crop's edges cut far more boxes."""
    return LEAST_VISIBLE if isinstance(source, Crops) else 0.0


def mosaic(source: Source, tiles: Sequence[int], centre: tuple[int, int], matrix: Matrix, size: Size) -> Sample:
    """Returns four images that meet at `centre` (x, y) of a canvas of twice the input size, warped by `matrix`.

    Only the part of the canvas that the warp shows is built, and tiles outside it are never decoded.
    """
    canvas_size = (2 * source.input_size[0], 2 * source.input_size[1])
    frame = np.array([[0, 0, size[1], size[0]]])
    shown = warp_boxes(frame, np.linalg.inv(matrix), canvas_size)[0]
    # Interpolation reaches a little past the exact bounds.
    left, top, right, bottom = np.add(shown, (-2, -2, 3, 3)).clip(0, canvas_size[::-1] * 2).astype(int)
    # OpenCV warps four channels in little more than half the time of three.
    canvas = np.full((bottom - top, right - left, 4), PADDING, dtype=np.uint8)

    boxes, labels = [], []
    for corner, index in enumerate(tiles):
        height, width = source.size(index)
        x = centre[0] if corner % 2 else centre[0] - width
        y = centre[1] if corner // 2 else centre[1] - height
        x1, y1, x2, y2 = max(x, left), max(y, top), min(x + width, right), min(y + height, bottom)
        if x1 < x2 and y1 < y2:
            part = source.image(index)[y1 - y : y2 - y, x1 - x : x2 - x]
            cv2.cvtColor(part, cv2.COLOR_BGR2BGRA, dst=canvas[y1 - top : y2 - top, x1 - left : x2 - left])
        tile_boxes, tile_labels = source.boxes(index)
        boxes.append(np.add(tile_boxes, (x, y, x, y)))
        labels.append(tile_labels)

    on_canvas = np.concatenate(boxes).clip(0, canvas_size[::-1] * 2)
    # A box with no area would gain one from the rotation, around nothing.
    real = (on_canvas[:, 2:] > on_canvas[:, :2]).all(axis=1)
    # OpenCV puts whole numbers on pixel centres; boxes put them on pixel edges.
    on_centres = shift(-0.5, -0.5) @ matrix @ shift(left + 0.5, top + 0.5)
    warped = cv2.warpAffine(canvas, on_centres[:2], size[::-1], borderValue=(PADDING,) * 4)
    image = cv2.cvtColor(warped, cv2.COLOR_BGRA2BGR)
    moved = warp_boxes(on_canvas[real], matrix, size, _least_visible(source))
    return Sample(image, moved, np.concatenate(labels)[real])


def mixup(sample: Sample, source: Source, partner: int, matrix: Matrix) -> Sample:
    """Returns an even blend of `sample` with one more image, letterboxed and placed on black by `matrix`.

    The matrix only scales, mirrors and shifts, so a resize of the part that shows does the work of a warp.
    """
    size = (sample.image.shape[0], sample.image.shape[1])
    image = np.zeros_like(sample.image)
    left, top, right, bottom = _whole_pixels(source.input_size, matrix, size)
    image[top:bottom, left:right] = PADDING

    left, top, right, bottom = _whole_pixels(source.size(partner), matrix, size)
    shown = warp_boxes(np.array([[left, top, right, bottom]]), np.linalg.inv(matrix), source.size(partner))
    x1, y1, x2, y2 = shown[0].round().astype(int)
    if left < right and top < bottom and x1 < x2 and y1 < y2:
        part = resized(source.image(partner)[y1:y2, x1:x2], (bottom - top, right - left))
        image[top:bottom, left:right] = cv2.flip(part, 1) if matrix[0, 0] < 0 else part

    boxes, labels = source.boxes(partner)
    return Sample(
        cv2.addWeighted(sample.image, 0.5, image, 0.5, 0, dst=image),
        np.concatenate([sample.boxes, warp_boxes(boxes, matrix, size, _least_visible(source))]),
        np.concatenate([sample.labels, labels]),
    )


def _whole_pixels(extent: Size, matrix: Matrix, size: Size) -> list[int]:
    """Returns the corners of the part of the output that an image of `extent` covers."""
    return [round(edge) for edge in warp_boxes(np.array([[0, 0, extent[1], extent[0]]]), matrix, size)[0].tolist()]


@dataclass(frozen=True)
class Augmentation:
    """The probabilities and ranges from which a sample's augmentation is drawn."""

    mosaic_prob: float = 1.0
    mixup_prob: float = 1.0
    hsv_prob: float = 1.0
    flip_prob: float = 0.5
    degrees: Range = (-10.0, 10.0)
    translate: Range = (-0.1, 0.1)
    shear: Range = (-2.0, 2.0)
    mosaic_scale: Range = (0.1, 2.0)
    mixup_scale: Range = (0.5, 1.5)


class Augmenter:
    """Makes augmented training samples from a source of images, or from crops of `crop_size` out of them."""

    def __init__(self, source: ImageSource, settings: Augmentation, crop_size: Size | None = None) -> None:
        self.source = source
        self.settings = settings
        self.crop_size = crop_size
        table = source.annotations
        self._mixup_partners = np.unique(table.owners[~table.crowd]) if len(table.boxes) else np.arange(len(table))

    def sample(self, index: int, rng: np.random.Generator, size: Size, allow_mosaic: bool) -> Sample:
        """Returns image `index`, augmented, at `size`. The flip and the resize to that size cost no extra pass."""
        source = Crops(self.source, self.crop_size, rng) if self.crop_size else self.source
        height, width = source.input_size
        zoom = scaling(size[1] / width, size[0] / height)
        flip = rng.random() < self.settings.flip_prob
        if allow_mosaic and rng.random() < self.settings.mosaic_prob:
            image, boxes, labels = self._composite(source, index, rng, size, mirror(size[1]) @ zoom if flip else zoom)
        else:
            image, boxes, labels = self._single(source, index, rng, size, zoom, flip)
        large_enough = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > _MIN_SIDE
        return Sample(image, boxes[large_enough], labels[large_enough])

    def _single(
        self, source: Source, index: int, rng: np.random.Generator, size: Size, zoom: Matrix, flip: bool
    ) -> Sample:
        height, width = source.size(index)
        shown = (max(round(height * zoom[1, 1]), 1), max(round(width * zoom[0, 0]), 1))
        image = recoloured(resized(source.image(index), shown), self.settings.hsv_prob, rng)
        boxes, labels = source.boxes(index)
        if flip:
            image, zoom = cv2.flip(image, 1), mirror(shown[1]) @ zoom
        return Sample(padded(image, size), warp_boxes(boxes, zoom, size), labels)

    def _composite(self, source: Source, index: int, rng: np.random.Generator, size: Size, finish: Matrix) -> Sample:
        height, width = source.input_size
        tiles = [index, *rng.integers(len(self.source), size=3).tolist()]
        centre = (int(rng.uniform(0.5, 1.5) * width), int(rng.uniform(0.5, 1.5) * height))
        sample = mosaic(source, tiles, centre, finish @ self._affine(rng, source.input_size), size)
        if rng.random() < self.settings.mixup_prob and len(self._mixup_partners):
            partner = int(rng.choice(self._mixup_partners))
            sample = mixup(sample, source, partner, finish @ self._partner_placement(rng, source.input_size))
        return sample._replace(image=recoloured(sample.image, self.settings.hsv_prob, rng))

    def _affine(self, rng: np.random.Generator, input_size: Size) -> Matrix:
        """Returns a random warp: rotation and scale about the origin, then shear, then a shift."""
        settings, (height, width) = self.settings, input_size
        angle, scale = math.radians(rng.uniform(*settings.degrees)), rng.uniform(*settings.mosaic_scale)
        cos, sin = scale * math.cos(angle), scale * math.sin(angle)
        lean_x, lean_y = np.tan(np.radians(rng.uniform(*settings.shear, size=2)))
        move_x, move_y = rng.uniform(*settings.translate, size=2)
        rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        shear = np.array([[1, lean_x, 0], [lean_y, 1, 0], [0, 0, 1]])
        return shift(move_x * width, move_y * height) @ shear @ rotation

    def _partner_placement(self, rng: np.random.Generator, input_size: Size) -> Matrix:
        """Returns the warp of mixup's second image: flipped half the time, scaled, and cropped to the input size."""
        height, width = input_size
        scale = rng.uniform(*self.settings.mixup_scale)
        crop_x, crop_y = rng.random(2) * max(scale - 1, 0)
        placement = shift(-crop_x * width, -crop_y * height) @ scaling(scale, scale)
        return placement @ mirror(width) if rng.random() < 0.5 else placement


def recoloured(image: Image, probability: float, rng: np.random.Generator) -> Image:
    if rng.random() >= probability:
        return image
    # As Python's own numbers, since OpenCV refuses a tuple of NumPy's.
    return shift_hsv(image, *(rng.uniform(-1, 1, 3) * _HSV_SHIFTS * rng.integers(2, size=3)).astype(int).tolist())


def shift_hsv(image: Image, hue: int, saturation: int, value: int) -> Image:
    if not (hue or saturation or value):
        return image
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV)
    if hue:
        turned = ((np.arange(256) + hue) % _HUES).astype(np.uint8)
        cv2.insertChannel(cv2.LUT(cv2.extractChannel(hsv, 0), turned), hsv, 0)
    # Saturating arithmetic is many times faster than a table, as long as the operand is not negative.
    for operation, sign in ((cv2.add, 1), (cv2.subtract, -1)):
        amounts: Any = (0, max(sign * saturation, 0), max(sign * value, 0), 0)
        operation(hsv, amounts, dst=hsv)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR, dst=hsv)
