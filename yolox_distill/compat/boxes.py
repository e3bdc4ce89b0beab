"""The box helpers of `yolox.utils`. As there, the converters change their argument and return it."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import batched_nms

from yolox_distill.boxes import corners, iou

Boxes = TypeVar("Boxes", Tensor, NDArray[Any])


def xyxy2xywh(bboxes: Boxes) -> Boxes:
    """Turns rows of corners into top left corner and size."""
    bboxes[:, 2:4] -= bboxes[:, :2]
    return bboxes


def xyxy2cxcywh(bboxes: Boxes) -> Boxes:
    """Turns rows of corners into centre and size."""
    bboxes[:, :2] = bboxes[:, :2] + xyxy2xywh(bboxes)[:, 2:4] / 2
    return bboxes


def cxcywh2xyxy(bboxes: Boxes) -> Boxes:
    """Turns rows of centre and size into corners."""
    bboxes[:, :2] = bboxes[:, :2] - bboxes[:, 2:4] / 2
    bboxes[:, 2:4] += bboxes[:, :2]
    return bboxes


def adjust_box_anns(
    bbox: NDArray[Any], scale_ratio: float, padw: float, padh: float, w_max: float, h_max: float
) -> NDArray[Any]:
    """Scales and shifts rows of corners, and clips them to an image of `w_max` by `h_max`."""
    for axis, (shift, limit) in enumerate(((padw, w_max), (padh, h_max))):
        bbox[:, axis::2] = (bbox[:, axis::2] * scale_ratio + shift).clip(0, limit)
    return bbox


def filter_box(output: Boxes, scale_range: tuple[float, float]) -> Boxes:
    """Returns the rows whose box has an area strictly between the squares of the two sides in `scale_range`."""
    areas = (output[:, 2:4] - output[:, :2]).prod(1)
    return output[(scale_range[0] ** 2 < areas) & (areas < scale_range[1] ** 2)]


def bboxes_iou(bboxes_a: Tensor, bboxes_b: Tensor, xyxy: bool = True) -> Tensor:
    """Returns the IoU of every pair, as [a, b]. Without `xyxy`, the rows hold centre and size."""
    first, second = (rows if xyxy else corners(rows[:, :2], rows[:, 2:]) for rows in (bboxes_a, bboxes_b))
    return iou(first[:, None], second[None])


def matrix_iou(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Returns the IoU of every pair of NumPy's rows of corners, as [a, b]."""
    first, second = (torch.from_numpy(np.array(rows, dtype=np.float64)) for rows in (a, b))
    return bboxes_iou(first, second).numpy()


def postprocess(
    prediction: Tensor, num_classes: int, conf_thre: float = 0.7, nms_thre: float = 0.45, class_agnostic: bool = False
) -> list[Tensor | None]:
    """Returns each image's detections after NMS, best first, or None where there are none.

    `prediction` is [images, anchors, 5 + classes]: centre, size, objectness and class probabilities. Its boxes
    become corners. A detection is a row of corners, objectness, class probability and class.
    """
    results = []
    for index in range(len(prediction)):
        anchors = cxcywh2xyxy(prediction[index])
        rows = torch.column_stack([anchors[:, :5], *anchors[:, 5 : 5 + num_classes].max(1)])
        rows = rows[rows[:, 4] * rows[:, 5] >= conf_thre]
        groups = torch.zeros_like(rows[:, 6]) if class_agnostic else rows[:, 6]
        results.append(rows[batched_nms(rows[:, :4], rows[:, 4] * rows[:, 5], groups, nms_thre)] if len(rows) else None)
    return results
