"""Average precision and recall, by the rules of COCO (Lin et al. 2014) and of Pascal VOC (Everingham et al. 2010)."""

import contextlib
import importlib.util
import io
import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yolox_distill.data.table import Annotations
from yolox_distill.evaluators.scores import COCO_MAX_DETS, Scores
from yolox_distill.inference.detections import NO_ROWS, DetectionTable, grouped

SAME_OBJECT = 0.5  # the IoU at which a detection has found a box, wherever one threshold is used
_THRESHOLDS = np.arange(10, 20) / 20  # of the IoU
_AT_50, _AT_75 = 0, 5
_SIZES = ("small", "medium", "large")
# pycocotools visits every image for every class that it is given. hotcoco's curves take 0.2 MB a class.
_CLASSES_AT_ONCE = {"pycocotools": 1, "hotcoco": 128}


def detection_cap(truth: Annotations) -> int:
    """Returns how many detections count for each image and class: COCO's 100, unless some have more boxes than that.

    The cap is then twice the most boxes, in whole hundreds, so that false alarms do not push the hits out.
    """
    pairs = truth.labels.astype(np.int64) * len(truth) + truth.owners
    most = int(np.unique(pairs[~truth.crowd], return_counts=True)[1].max(initial=0))
    return COCO_MAX_DETS if most <= COCO_MAX_DETS else 100 * math.ceil(2 * most / 100)


def coco_scores(
    truth: Annotations, detections: DetectionTable, max_dets: int = COCO_MAX_DETS, backend: str | None = None
) -> Scores:
    """Returns COCO's twelve figures, the recall at `max_dets`, and three figures for each class.

    The backend is hotcoco where that is installed, and else pycocotools. It is handed the classes that have boxes, a
    few at a time, with only the images where they occur.
    """
    backend = backend or ("hotcoco" if importlib.util.find_spec("hotcoco") else "pycocotools")
    limits = sorted({1, 10, min(COCO_MAX_DETS, max_dets), max_dets})
    # By IoU, class and size (all sizes first), and recall also by limit. COCO's -1 stands where there is no box.
    shape = (len(_THRESHOLDS), len(truth.classes), 1 + len(_SIZES))
    ap, recall = np.full(shape, -1.0), np.full((*shape, len(limits)), -1.0)
    boxes, rows = _boxes_by_label(truth), dict(grouped(detections.labels, detections.scores))
    present, step = sorted(boxes), _CLASSES_AT_ONCE[backend]
    for start in range(0, len(present), step):
        labels = present[start : start + step]
        found = detections[np.concatenate([rows.get(label, NO_ROWS) for label in labels])]
        curves = _coco_curves([box for label in labels for box in boxes[label]], found, labels, limits, backend)
        ap[:, labels] = np.asarray(curves["precision"])[..., -1].mean(axis=1)
        recall[:, labels] = curves["recall"]
    figures = {
        "AP": ap[..., 0],
        "AP50": ap[_AT_50, :, 0],
        "AP75": ap[_AT_75, :, 0],
        **{f"AP_{size}": ap[..., column] for column, size in enumerate(_SIZES, 1)},
        **{f"AR{limit}": recall[..., 0, column] for column, limit in enumerate(limits)},
        **{f"AR_{size}": recall[..., column, -1] for column, size in enumerate(_SIZES, 1)},
    }
    per_class = {
        name: {"AP": _mean(ap[:, label, 0]), "AP50": _mean(ap[_AT_50, label, :1]), "AR": _mean(recall[:, label, 0, -1])}
        for label, name in enumerate(truth.classes)
    }
    means = {name: _mean(values) for name, values in figures.items()}
    return Scores(means, per_class, max_dets=max_dets, detections=detections)


def _boxes_by_label(truth: Annotations) -> dict[int, list[dict[str, Any]]]:
    """Returns each class's boxes as COCO's annotations."""
    # COCO ignores a box whose area is in no size range, which is just what "difficult" means.
    areas = np.where(truth.difficult, -1.0, truth.areas)
    columns = (truth.labels, truth.owners, _corner_and_size(truth.boxes), areas, truth.crowd.astype(int))
    boxes = defaultdict(list)
    # Ids start at 1, because pycocotools counts a match with 0 as a miss.
    for at, (label, image, box, area, crowd) in enumerate(zip(*(one.tolist() for one in columns), strict=True), 1):
        boxes[label].append(
            {"id": at, "image_id": image, "category_id": label, "bbox": box, "area": area, "iscrowd": crowd}
        )
    return boxes


def _coco_curves(
    boxes: list[dict[str, Any]], found: DetectionTable, labels: list[int], limits: list[int], backend: str
) -> Any:
    """Returns the library's arrays of precision and recall for the boxes and detections of these classes."""
    images = {box["image_id"] for box in boxes}.union(found.images.tolist())
    dataset = {
        "info": {},
        "images": [{"id": image, "height": 0, "width": 0} for image in sorted(images)],
        "categories": [{"id": label, "name": str(label)} for label in labels],
        "annotations": boxes,
    }
    results = np.column_stack([found.images, _corner_and_size(found.boxes), found.scores, found.labels])
    with contextlib.redirect_stdout(io.StringIO()):
        if backend == "hotcoco":
            import hotcoco

            coco = hotcoco.COCO(dataset)
            evaluation = hotcoco.COCOeval(coco, coco.loadRes(results), "bbox")
        else:
            coco = COCO()
            coco.dataset = dataset
            coco.createIndex()
            # Its loadRes fails on no detections.
            evaluation = COCOeval(coco, coco.loadRes(results) if len(found) else COCO(), "bbox")
        evaluation.params.maxDets = limits
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval


def _mean(values: NDArray[Any]) -> float | None:
    measured = values[values > -1]
    return float(measured.mean()) if measured.size else None


def _corner_and_size(boxes: NDArray[Any]) -> NDArray[np.float64]:
    corners = boxes.astype(np.float64)
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)


def voc_scores(truth: Annotations, detections: DetectionTable, *, eleven_points: bool) -> Scores:
    """Returns AP, AP50 and AP75 by VOC's rule. VOC's own mAP is AP50, which in 2007 was read at eleven recalls.

    AP is the mean over COCO's ten IoU thresholds, as YOLOX reports it.
    """
    nearest, overlap = _nearest_boxes(truth, detections)
    ignored = truth.difficult | truth.crowd
    counts = np.bincount(truth.labels[~ignored], minlength=len(truth.classes))
    curves, rows_by_label = {}, dict(grouped(detections.labels, detections.scores))
    for label in np.flatnonzero(counts).tolist():
        own = rows_by_label.get(label, NO_ROWS)
        outcomes = (_hits(nearest[own], overlap[own] >= threshold, ignored) for threshold in _THRESHOLDS)
        curves[truth.classes[label]] = [_average_precision(hits, counts[label], eleven_points) for hits in outcomes]

    def figures(rows: list[list[float]]) -> dict[str, float | None]:
        columns: dict[str, Any] = {"AP": slice(None), "AP50": _AT_50, "AP75": _AT_75}
        return {name: float(np.array(rows)[:, at].mean()) if rows else None for name, at in columns.items()}

    per_class = {name: figures([curves[name]] if name in curves else []) for name in truth.classes}
    return Scores(figures(list(curves.values())), per_class, detections=detections)


def _nearest_boxes(truth: Annotations, detections: DetectionTable) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns for each detection the box of its class that it overlaps most, and that IoU."""
    nearest, overlap = np.zeros(len(detections), dtype=np.int64), np.zeros(len(detections))
    for image, found in detections.by_image():
        rows = truth.rows(image)
        if rows.start < rows.stop:
            # VOC's corners are pixels that belong to the box, so each side is one longer than their distance.
            ious = box_overlaps(detections.boxes[found], truth.boxes[rows], border=1)
            ious *= detections.labels[found, None] == truth.labels[rows]
            nearest[found], overlap[found] = rows.start + ious.argmax(axis=1), ious.max(axis=1)
    return nearest, overlap


def _hits(nearest: NDArray[Any], close: NDArray[Any], ignored: NDArray[Any]) -> NDArray[Any]:
    """Returns whether each detection, best first, is the first on its box. Those on an ignored box are left out."""
    hits = np.zeros(len(close), dtype=bool)
    hits[np.flatnonzero(close)[np.unique(nearest[close], return_index=True)[1]]] = True
    return hits[~(close & ignored[nearest])]


def _average_precision(hits: NDArray[Any], boxes: int, eleven_points: bool) -> float:
    found = np.cumsum(hits)
    best_from_here = np.maximum.accumulate((found / np.arange(1, len(hits) + 1))[::-1])[::-1]
    if not eleven_points:
        return float(best_from_here[hits].sum() / boxes)
    # In whole numbers, since 3 × 0.1 is above a recall of 3 in 10.
    reached = np.searchsorted(10 * found, boxes * np.arange(11))
    return float(np.append(best_from_here, 0.0)[reached].mean())


def box_overlaps(found: NDArray[Any], boxes: NDArray[Any], crowd: Any = False, border: int = 0) -> NDArray[Any]:
    """Returns the IoU of each detection with each box, or for a crowd the share of the detection that lies inside it.

    `border` is added to every side's length.
    """
    grown = [0, 0, border, border]
    crowds = np.broadcast_to(crowd, len(boxes)).tolist()
    overlaps = mask.iou(_corner_and_size(found) + grown, _corner_and_size(boxes) + grown, crowds)
    return np.reshape(overlaps, (len(found), len(boxes)))  # It returns a list where there is no box.
