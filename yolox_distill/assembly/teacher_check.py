"""Scoring a run's teachers on the user's data, before they teach."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from loguru import logger

from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.distill.teachers.frozen import Teacher, Teaching
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.matching import apparent_class_rows
from yolox_distill.evaluators.scores import NEAR_ZERO_AP
from yolox_distill.inference.detections import DetectionTable
from yolox_distill.precision import Precision

_BANNER = "!" * 80


def check_teacher(teacher: Teaching, evaluator: Evaluator, precision: Precision, images: int) -> float | None:
    """Scores each detector on at most `images` validation images. Returns the AP of what will teach, if it has one."""
    if not images:
        return None
    evaluator = evaluator.on_some_images(images)
    several = len(teacher.members) > 1
    aps = [
        _check_member(member, f"The teacher {member.name}" if several else "The teacher", evaluator, precision)
        for member in teacher.members
        if member.class_count
    ]
    if len(aps) > 1 and teacher.knows_every_class:
        scores = evaluator.evaluate(teacher.predict, precision)
        logger.info(f"The teachers averaged, on {len(evaluator.annotations)} validation images: {scores.headline}")
        return scores.ap
    return aps[0] if len(aps) == 1 else None


def _check_member(member: Teacher, title: str, evaluator: Evaluator, precision: Precision) -> float | None:
    truth = evaluator.annotations
    # The bare network, in its own classes, so that a wrong order can be seen.
    detections = evaluator.detect(member.network, precision)

    ap, merges = None, len(member.labels) - member.labels.count(-1) > sum(member.known_classes)
    if any(member.known_classes):
        # Anew where classes merge, so that NMS sees them as one.
        scored = replace(evaluator, labels=member.labels).detect(member.network, precision) if merges else None
        scores = evaluator.score(_relabelled(detections, member.labels) if scored is None else scored)
        logger.info(f"{title} on {len(truth)} validation images: {scores.headline}\n{scores.class_table()}")
        ap = scores.ap

    apparent = apparent_class_rows(truth, detections, member.class_count)
    other_ap = 0.0
    if apparent and any(member.labels[row] != label for label, row in apparent.items()):
        label_of = {row: label for label, row in apparent.items()}
        other_ap = evaluator.score(
            _relabelled(detections, [label_of.get(row, -1) for row in range(member.class_count)])
        ).ap
    if other_ap > max(1.2 * (ap or 0.0), NEAR_ZERO_AP):
        _warn_loudly(
            f"{title}'s classes seem to be in another order: it would score AP {100 * other_ap:.2f}. Set this "
            f"in the Exp:\n    teacher_classes = {_names_for(apparent, truth.classes, member.class_count)!r}"
        )
    elif ap is not None and ap < NEAR_ZERO_AP and member.knows_every_class:
        _warn_loudly(
            f"{title} scores only AP {100 * ap:.2f} on this data, so it is likely to harm the student. Check that "
            "it was trained on these classes, near this input size, and with SiLU (else pass --teacher-exp). "
            "Weights from before August 2021 need --legacy, and later ones must not have it."
        )
    return ap


def _relabelled(detections: DetectionTable, label_of_row: Sequence[int]) -> DetectionTable:
    labels = np.array(label_of_row)[detections.labels]
    return replace(detections, labels=labels)[labels >= 0]


def _names_for(apparent: Mapping[int, int], classes: Sequence[str], class_count: int) -> str | tuple[str, ...]:
    names = {row: classes[label] for label, row in apparent.items()}
    if class_count == len(COCO_CLASSES) and all(COCO_CLASSES[row] == name for row, name in names.items()):
        return "coco"
    free_rows = [row for row in range(class_count) if row not in names]
    unplaced = [name for label, name in enumerate(classes) if label not in apparent]
    if len(free_rows) == len(unplaced) == 1:
        names[free_rows[0]] = unplaced[0]
    return tuple(names.get(row, f"unknown_{row}") for row in range(class_count))


def _warn_loudly(message: str) -> None:
    logger.warning(f"\n{_BANNER}\n{message}\n{_BANNER}")
