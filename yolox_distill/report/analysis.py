"""What the detections say about the delivered model: its figures, its threshold and its mistakes."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from yolox_distill.data.table import Annotations
from yolox_distill.evaluators.scores import OperatingPoint, Scores
from yolox_distill.evaluators.thresholds import condensed, confusions, shown_threshold, study_thresholds
from yolox_distill.inference import CONFIDENCE
from yolox_distill.report.charts import Chart, threshold_charts
from yolox_distill.report.contents import SplitDetections
from yolox_distill.report.pictures import Picture, worst_pictures

_MATRIX_CLASSES = 12
_MIX_UPS = 5
# The weight of recall against precision, for each aim.
_AIMS = {"Miss fewer objects": 2.0, "Balanced": 1.0, "Draw fewer false boxes": 0.5}
# COCO's ranges, as the side of a square of the same area.
_SIZES = {"small": (0, 32), "medium": (32, 96), "large": (96, math.inf)}


class ClassRow(NamedTuple):
    name: str
    boxes: int
    ap: float | None
    ap50: float | None
    point: OperatingPoint  # at the threshold to use
    own_threshold: float | None  # with the class's best F1 on val


class SizeRow(NamedTuple):
    name: str
    sides: tuple[float, float]
    boxes: int
    ap: float | None


class Confusion(NamedTuple):
    """The confusion matrix of the most frequent classes, and the most frequent mix-ups among all of them."""

    names: list[str]
    others: int  # the classes that share the next row and column
    counts: list[list[int]]
    mix_ups: list[tuple[str, str, int]]  # labelled as, detected as, and how often
    totals: Counter[str]  # of "found", "mixed up", "missed" and "false"


@dataclass(frozen=True)
class Analysis:
    """The figures on the test split, or without one on val. Every threshold is chosen on val."""

    split: str
    truth: Annotations
    scores: Scores
    point: OperatingPoint  # at the threshold to use, which is the default of `predict` if there are no `choices`
    choices: dict[str, OperatingPoint]  # by their aims; none where nothing is found on val
    nms_iou: float
    charts: list[Chart]
    classes: list[ClassRow]  # those that have boxes, the weakest first
    sizes: list[SizeRow]
    confusion: Confusion
    pictures: list[Picture]


def analyse(val: SplitDetections, test: SplitDetections | None) -> Analysis:
    """Returns all that the page says about these detections."""
    scored = test or val
    truth, detections = scored.evaluator.annotations, scored.detections
    scores = scored.scores or scored.evaluator.score(detections)
    on_val = study_thresholds(val.evaluator.annotations, val.detections)
    study = study_thresholds(truth, detections) if test else on_val
    # Rounded first, so that the figures are those that a reader gets who types the threshold in.
    best = {aim: on_val.overall.best(beta) for aim, beta in _AIMS.items()}
    choices = {aim: study.overall.at(float(shown_threshold(one.threshold))) for aim, one in best.items() if one}
    point = choices.get("Balanced") or study.overall.at(CONFIDENCE)

    own_best = {on_val.classes[label]: curve.best() for label, curve in on_val.per_class.items()}
    classes = []
    for label, curve in study.per_class.items():
        name = truth.classes[label]
        figures, own = scores.per_class[name], own_best.get(name)
        own_threshold = float(shown_threshold(own.threshold)) if own else None
        classes.append(
            ClassRow(name, curve.boxes, figures["AP"], figures["AP50"], curve.at(point.threshold), own_threshold)
        )
    return Analysis(
        "test" if test else "validation",
        truth,
        scores,
        point,
        choices,
        val.evaluator.nms_iou,
        threshold_charts(on_val.overall, point.threshold) if choices else [],
        sorted(classes, key=lambda row: (row.ap or 0.0, -row.boxes)),
        _sizes(truth, scores),
        _confusion(truth.classes, confusions(truth, detections[detections.scores >= point.threshold])),
        worst_pictures(val.evaluator, val.detections[val.detections.scores >= point.threshold]),
    )


def _sizes(truth: Annotations, scores: Scores) -> list[SizeRow]:
    """Returns a row for each of COCO's sizes. VOC's metrics have none."""
    sides = np.sqrt(truth.areas[~(truth.crowd | truth.difficult)].clip(min=0))
    return [
        SizeRow(name, (low, high), int(((sides >= low) & (sides < high)).sum()), scores.figures[f"AP_{name}"])
        for name, (low, high) in _SIZES.items()
        if f"AP_{name}" in scores.figures
    ]


def _confusion(classes: tuple[str, ...], pairs: Counter[tuple[int, int]]) -> Confusion:
    none, totals, mix_ups = len(classes), Counter[str](), []
    for (labelled, detected), count in pairs.most_common():
        if none in (labelled, detected):
            totals["false" if labelled == none else "missed"] += count
        elif labelled == detected:
            totals["found"] += count
        else:
            totals["mixed up"] += count
            mix_ups.append((classes[labelled], classes[detected], count))
    repeated = [mix_up for mix_up in mix_ups[:_MIX_UPS] if mix_up[2] > 1]
    named, others, counts = condensed(pairs, none, _MATRIX_CLASSES)
    return Confusion([classes[label] for label in named], others, counts.tolist(), repeated, totals)
