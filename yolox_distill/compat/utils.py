"""What Exp files take from `yolox.utils`. As there, the box converters change their argument and return it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.ops import batched_nms

from yolox_distill.boxes import corners, iou

Boxes = TypeVar("Boxes", Tensor, NDArray[Any])


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main_process() -> bool:
    return get_rank() == 0


@contextmanager
def wait_for_the_master(local_rank: int | None = None) -> Iterator[None]:
    """Lets each machine's first rank run the block before the others do."""
    first = (get_local_rank() if local_rank is None else local_rank) == 0
    if dist.is_initialized() and not first:
        dist.barrier()
    yield
    if dist.is_initialized() and first:
        dist.barrier()


def freeze_module(module: nn.Module, name: str | None = None) -> nn.Module:
    """Freezes the weights and statistics whose path contains `name`, or all of them. No `.train()` undoes it."""
    for path, parameter in module.named_parameters():
        if name is None or name in path:
            parameter.requires_grad = False
    for path, part in module.named_modules():
        if name is None or name in path:
            vars(part)["train"] = partial(_stay_in_eval_mode, part)
            part.eval()
    return module


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return type(module).train(module, False)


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
