"""COCO scoring (Lin et al. 2014): pycocotools, or hotcoco where that is installed.

Both libraries lay out every image against every class. They are handed only what occurs, with the same figures.
"""

import contextlib
import importlib.util
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from yolox_distill.data.table import Annotations
from yolox_distill.evaluators.scores import COCO_MAX_DETS, Scores
from yolox_distill.inference.detections import NO_ROWS, DetectionTable, grouped

_PARAMS = Params("bbox")
_AT_50, _AT_75 = 0, 5  # indices of the IoU thresholds 0.50, 0.55 ... 0.95
_SIZES = ("small", "medium", "large")
_CLASSES_AT_ONCE = 128  # for hotcoco, whose curves take 0.2 MB a class


@dataclass(frozen=True)
class _Figures:
    """AP and recall for every class, or -1 where it has no box. Sizes are all, small, medium and large."""

    ap: NDArray[Any]  # [IoU, class, size]
    recall: NDArray[Any]  # [IoU, class, size, limit on detections]

    @classmethod
    def unmeasured(cls, classes: int, limits: int) -> "_Figures":
        shape = (len(_PARAMS.iouThrs), classes, len(_PARAMS.areaRng))
        return cls(np.full(shape, -1.0), np.full((*shape, limits), -1.0))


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
    """COCO's twelve figures, the recall at a higher cap than COCO's, and three figures for each class."""
    backend = backend or ("hotcoco" if importlib.util.find_spec("hotcoco") else "pycocotools")
    limits = sorted({1, 10, min(COCO_MAX_DETS, max_dets), max_dets})
    with contextlib.redirect_stdout(io.StringIO()):
        measured = (_with_hotcoco if backend == "hotcoco" else _with_pycocotools)(truth, detections, limits)
    ap, recall = measured.ap, measured.recall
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
    return Scores({name: _mean(values) for name, values in figures.items()}, per_class, max_dets=max_dets)


def _with_hotcoco(truth: Annotations, detections: DetectionTable, limits: list[int]) -> _Figures:
    """Scores the classes that have boxes, some at a time, on the images where they occur."""
    import hotcoco

    figures = _Figures.unmeasured(len(truth.classes), len(limits))
    present, images = np.unique(truth.labels), truth.owners
    for start in range(0, len(present), _CLASSES_AT_ONCE):
        labels = present[start : start + _CLASSES_AT_ONCE]
        rows, found = np.isin(truth.labels, labels), detections[np.isin(detections.labels, labels)]
        annotations = _truth_records(truth, rows, images, truth.labels)
        coco = hotcoco.COCO(_dataset(np.union1d(images[rows], found.images), labels, annotations))
        results = np.column_stack([found.images + 1, _corner_and_size(found.boxes), found.scores, found.labels + 1])
        evaluation = hotcoco.COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.params.maxDets = limits
        evaluation.evaluate()
        evaluation.accumulate()
        curves: Any = evaluation.eval
        figures.ap[:, labels] = np.asarray(curves["precision"])[..., -1].mean(axis=1)
        figures.recall[:, labels] = curves["recall"]
    return figures


def _with_pycocotools(truth: Annotations, detections: DetectionTable, limits: list[int]) -> _Figures:
    """pycocotools matches. Its own accumulation is a Python loop over every class, size, limit and threshold."""
    found = detections[np.lexsort((-detections.scores, detections.images, detections.labels))]
    pairs = found.labels * len(truth) + found.images
    ranks = np.arange(len(found)) - np.searchsorted(pairs, pairs)
    kept = ranks < limits[-1]
    found, pairs, ranks = found[kept], pairs[kept], ranks[kept]
    hits, ignored = _match(truth, found, pairs, limits)

    figures = _Figures.unmeasured(len(truth.classes), len(limits))
    rows_by_label = dict(grouped(found.labels, found.scores))
    for size, counted in enumerate(_in_size_ranges(_truth_areas(truth)) & ~truth.crowd):
        for label, boxes in zip(*np.unique(truth.labels[counted], return_counts=True), strict=True):
            rows = rows_by_label.get(label, NO_ROWS)
            scored = ~ignored[size][:, rows]
            right = hits[size][:, rows] & scored
            figures.ap[:, label, size] = _average_precision(right, scored, boxes)
            figures.recall[:, label, size] = right.astype(float) @ (ranks[rows, None] < limits) / boxes
    return figures


def _match(
    truth: Annotations, found: DetectionTable, pairs: NDArray[Any], limits: list[int]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Whether each detection hit a box, and whether it is ignored, as [size, IoU, detection].

    Each pair of an image and a class that has both boxes and detections is handed over as an image of one class.
    """
    boxes = _corner_and_size(found.boxes)
    areas = boxes[:, 2] * boxes[:, 3]
    ignored = np.repeat(~_in_size_ranges(areas)[:, None], len(_PARAMS.iouThrs), axis=1)
    hits = np.zeros_like(ignored)
    truth_pairs = truth.labels.astype(np.int64) * len(truth) + truth.owners
    shared = np.intersect1d(pairs, truth_pairs)
    rows = np.flatnonzero(np.isin(pairs, shared))

    def indexed(annotations: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = _dataset(shared, np.zeros(1, dtype=int), annotations)
        coco.createIndex()
        return coco

    expected = _truth_records(truth, np.isin(truth_pairs, shared), truth_pairs, np.zeros_like(truth_pairs))
    results = _records(rows, pairs, np.zeros_like(pairs), bbox=boxes, area=areas, score=found.scores)
    evaluation = COCOeval(indexed(expected), indexed(results), "bbox")
    evaluation.params.maxDets = limits
    evaluation.evaluate()
    for cell in evaluation.evalImgs:
        size, matched = _PARAMS.areaRng.index(cell["aRng"]), rows[np.array(cell["dtIds"]) - 1]
        hits[size][:, matched], ignored[size][:, matched] = cell["dtMatches"] > 0, cell["dtIgnore"]
    return hits, ignored


def _average_precision(right: NDArray[Any], scored: NDArray[Any], boxes: int) -> NDArray[Any]:
    """For each IoU threshold, the mean of the best precision at or beyond each of 101 recalls."""
    found = right.cumsum(axis=1)
    precision = np.column_stack([found / scored.cumsum(axis=1).clip(min=1), np.zeros(len(found))])
    best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    reached = np.array([recalls.searchsorted(_PARAMS.recThrs) for recalls in found / boxes])
    return np.take_along_axis(best_from_here, reached, axis=1).mean(axis=1)


def _mean(values: NDArray[Any]) -> float | None:
    measured = values[values > -1]
    return float(measured.mean()) if measured.size else None


def _corner_and_size(boxes: NDArray[Any]) -> NDArray[np.float64]:
    corners = boxes.astype(np.float64)
    return np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)


def _truth_areas(truth: Annotations) -> NDArray[Any]:
    """COCO ignores a box whose area is in no size range, which is just what "difficult" means."""
    return np.where(truth.difficult, -1.0, truth.areas)


def _in_size_ranges(areas: NDArray[Any]) -> NDArray[Any]:
    return np.array([(low <= areas) & (areas <= high) for low, high in _PARAMS.areaRng])


def _dataset(images: NDArray[Any], labels: NDArray[Any], annotations: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "info": {},
        "images": [{"id": image + 1, "height": 0, "width": 0} for image in images.tolist()],
        "categories": [{"id": label + 1, "name": str(label)} for label in labels.tolist()],
        "annotations": annotations,
    }


def _truth_records(
    truth: Annotations, rows: NDArray[Any], images: NDArray[Any], labels: NDArray[Any]
) -> list[dict[str, Any]]:
    boxes, crowd = _corner_and_size(truth.boxes), truth.crowd.astype(int)
    return _records(rows, images, labels, bbox=boxes, area=_truth_areas(truth), iscrowd=crowd)


def _records(
    rows: NDArray[Any], images: NDArray[Any], labels: NDArray[Any], **columns: NDArray[Any]
) -> list[dict[str, Any]]:
    """These rows as COCO's annotations. Ids start at 1, because pycocotools counts a match with 0 as a miss."""
    columns |= {"image_id": images + 1, "category_id": labels + 1}
    values = zip(*(column[rows].tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True), id=number) for number, row in enumerate(values, 1)]
