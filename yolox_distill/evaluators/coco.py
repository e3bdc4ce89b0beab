"""COCO scoring (Lin et al. 2014): pycocotools, or hotcoco where that is installed."""

import contextlib
import importlib.util
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yolox_distill.data.table import Annotations
from yolox_distill.evaluators.scores import Scores
from yolox_distill.inference.detections import DetectionTable

_AT_50, _AT_75 = 0, 5  # rows of the IoU thresholds 0.50, 0.55 ... 0.95
_SIZES = ("small", "medium", "large")


def coco_scores(
    truth: Annotations, detections: DetectionTable, max_dets: int = 100, backend: str | None = None
) -> Scores:
    """COCO's twelve figures, and three for each class."""
    backend = backend or ("hotcoco" if importlib.util.find_spec("hotcoco") else "pycocotools")
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = (_hotcoco if backend == "hotcoco" else _pycocotools)(_ground_truth(truth), detections)
        evaluation.params.maxDets = [1, 10, max_dets]
        evaluation.evaluate()
        evaluation.accumulate()
    # Read from the arrays, because pycocotools' own summary gives AP -1 unless max_dets is 100.
    curves = evaluation.eval
    precision = np.asarray(curves["precision"])[..., -1]  # [IoU, recall, class, size]
    recall = np.asarray(curves["recall"])  # [IoU, class, size, detections]
    figures = {
        "AP": precision[..., 0],
        "AP50": precision[_AT_50, ..., 0],
        "AP75": precision[_AT_75, ..., 0],
        **{f"AP_{size}": precision[..., column] for column, size in enumerate(_SIZES, 1)},
        **{f"AR{most}": recall[..., 0, column] for column, most in enumerate((1, 10, max_dets))},
        **{f"AR_{size}": recall[..., column, -1] for column, size in enumerate(_SIZES, 1)},
    }
    per_class = {
        name: {
            "AP": _mean(precision[:, :, label, 0]),
            "AP50": _mean(precision[_AT_50, :, label, 0]),
            "AR": _mean(recall[:, label, 0, -1]),
        }
        for label, name in enumerate(truth.classes)
    }
    return Scores({name: _mean(values) for name, values in figures.items()}, per_class)


def _mean(values: NDArray[Any]) -> float | None:
    measured = values[values > -1]
    return float(measured.mean()) if measured.size else None


def _corner_and_size(boxes: NDArray[Any]) -> NDArray[np.float64]:
    corners = boxes.astype(np.float64)
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)


def _records(**columns: NDArray[Any]) -> list[dict[str, Any]]:
    # Ids start at 1, because pycocotools counts a match with annotation 0 as a miss.
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), id=number) for number, row in enumerate(rows, 1)]


def _ground_truth(truth: Annotations) -> dict[str, Any]:
    return {
        "info": {},
        "images": _records(height=truth.sizes[:, 0], width=truth.sizes[:, 1]),
        "categories": [{"id": label, "name": name} for label, name in enumerate(truth.classes, 1)],
        "annotations": _records(
            image_id=np.repeat(np.arange(len(truth)), np.diff(truth.offsets)) + 1,
            category_id=truth.labels + 1,
            bbox=_corner_and_size(truth.boxes),
            # COCO ignores a box whose area is in no size range, which is just what "difficult" means.
            area=np.where(truth.difficult, -1.0, truth.areas),
            iscrowd=truth.crowd.astype(int),
        ),
    }


def _pycocotools(ground_truth: dict[str, Any], detections: DetectionTable) -> Any:
    def indexed(dataset: dict[str, Any]) -> COCO:
        coco = COCO()
        coco.dataset = dataset
        coco.createIndex()
        return coco

    boxes = _corner_and_size(detections.boxes)
    # Not through loadRes, which raises when there are no detections.
    found = _records(
        image_id=detections.images + 1,
        category_id=detections.labels + 1,
        bbox=boxes,
        area=boxes[:, 2] * boxes[:, 3],
        score=detections.scores,
    )
    return COCOeval(indexed(ground_truth), indexed(ground_truth | {"annotations": found}), "bbox")


def _hotcoco(ground_truth: dict[str, Any], detections: DetectionTable) -> Any:
    import hotcoco

    truth = hotcoco.COCO(ground_truth)
    boxes = _corner_and_size(detections.boxes)
    rows = np.column_stack([detections.images + 1, boxes, detections.scores, detections.labels + 1])
    return hotcoco.COCOeval(truth, truth.loadRes(rows), "bbox")
