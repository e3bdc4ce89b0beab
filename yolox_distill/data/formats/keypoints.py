"""Telling a YOLO row of a box and keypoints from that of a polygon, where the YAML file does not say."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from yolox_distill.errors import UserError

_MARGIN = 0.1  # of a box's side, by which its keypoints may lie outside it


def are_keypoints(rows: Mapping[str, list[float]]) -> bool:
    """Whether these rows, given by their location and without their class, are boxes followed by keypoints.

    Visibility flags prove it. Without them, rows that look more like keypoints than outlines stop the run.
    """
    if all(len(row) % 3 == 1 and set(row[6::3]) <= {0, 1, 2} for row in rows.values()):
        return True
    if len({len(row) for row in rows.values()}) > 1:  # only outlines differ in length
        return False
    values = np.array(list(rows.values())).clip(-1e6, 1e6)
    extra = values.shape[1] - 4
    for width in (width for width in (2, 3) if extra % width == 0 and extra >= 2 * width):
        points = values[:, 4:].reshape(len(values), -1, width)[..., :2]
        if _box_holds(values[:, :4], points).mean() >= 0.8 and _is_convex(values).mean() <= 0.5:
            raise UserError(
                f"{next(iter(rows))}: these rows look like a box followed by keypoints, and could also be polygons. "
                f"Add 'kpt_shape: [{extra // width}, {width}]' to the dataset's YAML file, or 'task: segment'."
            )
    return False


def _box_holds(boxes: NDArray[np.float64], points: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each row, whether the box lies in the image and the points in the box. Absent points are 0 or -1."""
    centres, halves = boxes[:, None, :2], boxes[:, None, 2:] / 2
    in_image = (np.abs(centres - 0.5) + halves <= 0.51).all(axis=(1, 2))
    in_box = (np.abs(points - centres) <= halves * (1 + 2 * _MARGIN)).all(axis=2) | (points <= 0).all(axis=2)
    return np.asarray(in_image & (in_box.mean(axis=1) >= 0.8))


def _is_convex(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each row, whether as a polygon it always turns the same way, as rotated boxes and simple outlines do."""
    if values.shape[1] % 2:
        return np.zeros(len(values), dtype=bool)
    points = values.reshape(len(values), -1, 2)
    edges = np.roll(points, -1, axis=1) - points
    following = np.roll(edges, -1, axis=1)
    turns = edges[..., 0] * following[..., 1] - edges[..., 1] * following[..., 0]
    return np.asarray((turns >= -1e-6).all(axis=1) | (turns <= 1e-6).all(axis=1))
