"""Mosaic (Bochkovskiy et al. 2020) and mixup (Zhang et al. 2018)."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from yolox_distill.data.source import PADDING, ImageSource, Sample, Size, resized

Matrix = NDArray[Any]  # 3×3, on coordinates in which pixel (0, 0) spans 0 to 1


def scaling(x: float, y: float) -> Matrix:
    return np.diag([x, y, 1.0])


def shift(x: float, y: float) -> Matrix:
    return np.array([[1.0, 0, x], [0, 1, y], [0, 0, 1]])


def mirror(width: int) -> Matrix:
    return shift(width, 0) @ scaling(-1, 1)


def warp_boxes(boxes: NDArray[Any], matrix: Matrix, size: Size) -> NDArray[Any]:
    """The upright boxes around the warped ones, clipped to `size`."""
    points = boxes[:, [0, 1, 2, 1, 0, 3, 2, 3]].reshape(-1, 4, 2) @ matrix[:2, :2].T + matrix[:2, 2]
    return np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1).clip(0, size[::-1] * 2)


def mosaic(source: ImageSource, tiles: Sequence[int], centre: tuple[int, int], matrix: Matrix, size: Size) -> Sample:
    """Four images that meet at `centre` (x, y) of a canvas of twice the input size, warped by `matrix`.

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
    return Sample(image, warp_boxes(on_canvas[real], matrix, size), np.concatenate(labels)[real])


def mixup(sample: Sample, source: ImageSource, partner: int, matrix: Matrix) -> Sample:
    """An even blend of `sample` with one more image, letterboxed and placed on black by `matrix`.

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
        np.concatenate([sample.boxes, warp_boxes(boxes, matrix, size)]),
        np.concatenate([sample.labels, labels]),
    )


def _whole_pixels(extent: Size, matrix: Matrix, size: Size) -> list[int]:
    """The corners of the part of the output that an image of `extent` covers."""
    return [round(edge) for edge in warp_boxes(np.array([[0, 0, extent[1], extent[0]]]), matrix, size)[0].tolist()]
