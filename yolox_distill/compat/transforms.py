"""YOLOX's transforms. Mostly they only carry settings; a user's own `__getitem__` may also call them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.loading.augment import recoloured
from yolox_distill.data.loading.source import Image, Sample, Size, fit_scale, letterbox
from yolox_distill.errors import UserError

NO_NORMALISING = (
    "is not supported: networks here take BGR pixels from 0 to 255, as YOLOX has since August 2021. Remove it, "
    "and pass --legacy with weights that expect normalised input."
)


class TrainTransform:
    def __init__(
        self,
        max_labels: int = 50,
        flip_prob: float = 0.5,
        hsv_prob: float = 1.0,
        *,
        rgb_means: object = None,
        std: object = None,
    ) -> None:
        _refuse_normalising("TrainTransform", rgb_means=rgb_means, std=std)
        self.max_labels, self.flip_prob, self.hsv_prob = max_labels, flip_prob, hsv_prob

    def __call__(self, image: Image, targets: NDArray[Any], input_dim: Size) -> tuple[NDArray[Any], NDArray[Any]]:
        """Recolours, flips and letterboxes `image`. `targets` is [n, 5]: corners and class."""
        rng = fresh_generator()
        rows = np.array(targets, dtype=np.float32).reshape(-1, 5)
        image = recoloured(np.ascontiguousarray(image, dtype=np.uint8), self.hsv_prob, rng)
        if rng.random() < self.flip_prob:
            image = np.ascontiguousarray(image[:, ::-1])
            rows[:, [0, 2]] = image.shape[1] - rows[:, [2, 0]]
        boxes = rows[:, :4] * fit_scale((image.shape[0], image.shape[1]), input_dim)
        return _as_item(Sample(letterbox(image, input_dim), boxes, rows[:, 4]), self.max_labels)


class ValTransform:
    def __init__(self, *, legacy: bool = False, rgb_means: object = None, std: object = None) -> None:
        _refuse_normalising("ValTransform", legacy=legacy or None, rgb_means=rgb_means, std=std)

    def __call__(self, image: Image, _: object, input_size: Size) -> tuple[NDArray[Any], NDArray[Any]]:
        return _as_item(Sample(letterbox(image, input_size), np.zeros((0, 4)), np.zeros(0)), 1)


def _as_item(sample: Sample, max_labels: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns [3, height, width] pixels, and [max_labels, 5] rows of class, centre and size, padded with zeros."""
    low, high = sample.boxes[:, :2], sample.boxes[:, 2:]
    rows = np.column_stack([sample.labels, (low + high) / 2, high - low])[(high - low).min(axis=1) > 1]
    if len(rows) > max_labels:
        raise UserError(
            f"A sample has {len(rows)} boxes, and TrainTransform's max_labels is {max_labels}, so the rest would be "
            "learnt as background. Raise max_labels."
        )
    labels = np.zeros((max_labels, 5), dtype=np.float32)
    labels[: len(rows)] = rows
    return np.ascontiguousarray(sample.image.transpose(2, 0, 1), dtype=np.float32), labels


def fresh_generator() -> np.random.Generator:
    """Returns a generator drawn from NumPy's global state, which is what YOLOX's loaders and their users seed."""
    return np.random.default_rng(np.random.randint(2**31))


def _refuse_normalising(owner: str, **arguments: object) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    if given:
        raise UserError(f"{owner}'s {' with '.join(given)} {NO_NORMALISING}")
