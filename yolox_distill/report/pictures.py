"""The validation images with the most mistakes, scaled down to be embedded, with the boxes to draw over them."""

import base64
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from yolox_distill.data.images import UnreadableImage
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.thresholds import outcomes
from yolox_distill.inference.detections import DetectionTable

_PICTURES = 6
_SIDE = 960
_QUALITY = 75
_MOST_BOXES = 300  # of one kind in one picture, since a network that has learnt nothing draws thousands


class Box(NamedTuple):
    corners: list[float]  # in the image's own pixels
    name: str
    score: float | None = None


class Picture(NamedTuple):
    name: str
    size: tuple[int, int]  # the height and width in which the boxes lie
    jpeg: str  # in Base64
    boxes: dict[str, list[Box]]  # "found", "false" and "missed", in the order of drawing
    counts: dict[str, Counter[str]]  # for each of those, by class


def worst_pictures(evaluator: Evaluator, detections: DetectionTable) -> list[Picture]:
    """Returns the images with the most missed objects and false boxes, the worst first."""
    truth = evaluator.annotations
    hits, false, missed = outcomes(truth, detections)
    owners = truth.owners
    mistakes = np.bincount(np.concatenate([owners[missed], detections.images[false]]), minlength=len(truth))
    pictures = []
    for image in np.argsort(-mistakes, kind="stable")[: min(_PICTURES, np.count_nonzero(mistakes))].tolist():
        try:
            pixels = evaluator.read(truth.paths[image], truth.size(image))
        except UnreadableImage:
            continue  # It has gone since it was scored.
        own, lost = detections.images == image, np.flatnonzero(missed & (owners == image))
        boxes = {
            "found": _detected(detections[hits & own], truth.classes),
            "false": _detected(detections[false & own], truth.classes),
            "missed": [Box(truth.boxes[row].tolist(), truth.classes[truth.labels[row]]) for row in lost],
        }
        counts = {kind: Counter(box.name for box in some) for kind, some in boxes.items()}
        drawn = {kind: some[:_MOST_BOXES] for kind, some in boxes.items()}
        pictures.append(Picture(Path(truth.paths[image]).name, truth.size(image), _encoded(pixels), drawn, counts))
    return pictures


def _detected(detections: DetectionTable, classes: tuple[str, ...]) -> list[Box]:
    names = [classes[label] for label in detections.labels]
    return list(map(Box, detections.boxes.tolist(), names, detections.scores.tolist()))


def _encoded(pixels: cv2.typing.MatLike) -> str:
    height, width = pixels.shape[:2]
    if (scale := _SIDE / max(height, width)) < 1:
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return base64.b64encode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].tobytes()).decode()
