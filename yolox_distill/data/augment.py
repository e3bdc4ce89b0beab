"""YOLOX's augmentation recipe: draws one training sample from a random generator."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from yolox_distill.data.mosaic import Matrix, mirror, mixup, mosaic, scaling, shift, warp_boxes
from yolox_distill.data.source import Image, ImageSource, Sample, Size, padded, resized

Range = tuple[float, float]
_HSV_SHIFTS = (5, 30, 30)
_HUES = 180
_MIN_SIDE = 1.0


@dataclass(frozen=True)
class Augmentation:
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
    def __init__(self, source: ImageSource, recipe: Augmentation) -> None:
        self.source = source
        self.recipe = recipe
        table = source.annotations
        image_of_row = np.repeat(np.arange(len(table)), np.diff(table.offsets))
        self._mixup_partners = np.unique(image_of_row[~table.crowd]) if len(table.boxes) else np.arange(len(table))

    def sample(self, index: int, rng: np.random.Generator, size: Size, allow_mosaic: bool) -> Sample:
        """Image `index`, augmented, at `size`. The flip and the resize from the input size cost no extra pass."""
        height, width = self.source.input_size
        zoom = scaling(size[1] / width, size[0] / height)
        flip = rng.random() < self.recipe.flip_prob
        if allow_mosaic and rng.random() < self.recipe.mosaic_prob:
            image, boxes, labels = self._composite(index, rng, size, mirror(size[1]) @ zoom if flip else zoom)
        else:
            image, boxes, labels = self._single(index, rng, size, zoom, flip)
        large_enough = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > _MIN_SIDE
        return Sample(image, boxes[large_enough], labels[large_enough])

    def _single(self, index: int, rng: np.random.Generator, size: Size, zoom: Matrix, flip: bool) -> Sample:
        height, width = self.source.size(index)
        shown = (max(round(height * zoom[1, 1]), 1), max(round(width * zoom[0, 0]), 1))
        image = recoloured(resized(self.source.image(index), shown), self.recipe.hsv_prob, rng)
        boxes, labels = self.source.boxes(index)
        if flip:
            image, zoom = cv2.flip(image, 1), mirror(shown[1]) @ zoom
        return Sample(padded(image, size), warp_boxes(boxes, zoom, size), labels)

    def _composite(self, index: int, rng: np.random.Generator, size: Size, finish: Matrix) -> Sample:
        height, width = self.source.input_size
        tiles = [index, *rng.integers(len(self.source), size=3).tolist()]
        centre = (int(rng.uniform(0.5, 1.5) * width), int(rng.uniform(0.5, 1.5) * height))
        sample = mosaic(self.source, tiles, centre, finish @ self._affine(rng), size)
        if rng.random() < self.recipe.mixup_prob and len(self._mixup_partners):
            partner = int(rng.choice(self._mixup_partners))
            sample = mixup(sample, self.source, partner, finish @ self._partner_placement(rng))
        return sample._replace(image=recoloured(sample.image, self.recipe.hsv_prob, rng))

    def _affine(self, rng: np.random.Generator) -> Matrix:
        """Rotation and scale about the origin, then shear, then a shift."""
        recipe, (height, width) = self.recipe, self.source.input_size
        angle, scale = math.radians(rng.uniform(*recipe.degrees)), rng.uniform(*recipe.mosaic_scale)
        cos, sin = scale * math.cos(angle), scale * math.sin(angle)
        lean_x, lean_y = np.tan(np.radians(rng.uniform(*recipe.shear, size=2)))
        move_x, move_y = rng.uniform(*recipe.translate, size=2)
        rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        shear = np.array([[1, lean_x, 0], [lean_y, 1, 0], [0, 0, 1]])
        return shift(move_x * width, move_y * height) @ shear @ rotation

    def _partner_placement(self, rng: np.random.Generator) -> Matrix:
        """Flipped half the time and scaled; where that outgrows the input size, a random crop of it."""
        height, width = self.source.input_size
        scale = rng.uniform(*self.recipe.mixup_scale)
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
