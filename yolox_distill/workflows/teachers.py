"""Loading a teacher, lining its classes up with the student's, and checking it on the user's data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray

from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.data.classes import distinct_names, match_names
from yolox_distill.data.coco_classes import COCO_CLASSES
from yolox_distill.distill.teacher import Teacher
from yolox_distill.errors import UserError
from yolox_distill.evaluators.class_order import apparent_class_rows
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.evaluators.scores import NEAR_ZERO_AP
from yolox_distill.exp import Exp, get_exp
from yolox_distill.precision import Precision
from yolox_distill.precision.pins import pin_matching
from yolox_distill.workflows.datasets import listed
from yolox_distill.workflows.networks import load_network
from yolox_distill.workflows.options import TrainOptions

_BANNER = "!" * 80


@dataclass(frozen=True)
class LoadedTeacher:
    teacher: Teacher
    class_count: int  # its own, before any selection
    class_rows: Mapping[int, int]  # the teacher's class for each class of the student that it knows
    knows_every_class: bool


def load_teacher(options: TrainOptions, exp: Exp, classes: Sequence[str], device: torch.device) -> LoadedTeacher:
    path, exp_file = options.teacher, options.teacher_exp
    assert path is not None
    checkpoint = load_checkpoint(path)
    teacher_exp = get_exp(exp_file) if exp_file else None
    if teacher_exp:
        teacher_exp.check()
    network = load_network(checkpoint, teacher_exp, "--teacher-exp", legacy=options.legacy)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    teacher = Teacher(network, device, exp.input_size)
    pin_matching(network, exp.teacher_fp32_modules, "teacher_fp32_modules")
    count = teacher.spec.num_classes
    logger.info(f"Teacher: {path}, {parameters / 1e6:.2f} M parameters, {count} classes")

    names = exp.teacher_classes or checkpoint.info.classes or (teacher_exp.class_names if teacher_exp else None)
    names = COCO_CLASSES if names == ("coco",) else names
    if names and len(names) != count:
        raise UserError(f"teacher_classes names {len(names)} classes, but {path} has {count}. Name each, in its order.")
    if names:
        rows = {label: row for label, row in enumerate(match_names(classes, distinct_names(names))) if row >= 0}
    elif count == len(classes):
        rows = dict(enumerate(range(count)))
        logger.info("The teacher's file names no classes, so they are taken to be the data's, in the same order")
    else:
        rows = {}

    knows_every_class = len(rows) == len(classes)
    if knows_every_class:
        teacher.select_classes(list(rows.values()))
    elif names:
        unknown = [name for label, name in enumerate(classes) if label not in rows]
        logger.warning(
            f"Only features are distilled, because the teacher lacks these classes: {listed(unknown)}. One that has "
            "no boxes, like Roboflow's category 0, can be left out of class_names."
        )
    else:
        logger.warning(
            f"Only features are distilled, because the teacher has {count} nameless classes and the student has "
            f"{len(classes)}. If the student's are among them, name the teacher's in teacher_classes "
            '("coco" for the 80 of COCO).'
        )
    return LoadedTeacher(teacher, count, rows, knows_every_class)


def check_teacher(loaded: LoadedTeacher, evaluator: Evaluator, precision: Precision, images: int) -> float | None:
    """Scores the teacher on at most `images` validation images. Returns its AP, if it knows the classes."""
    if not images:
        return None
    truth = evaluator.annotations
    truth = truth.select(np.unique(np.linspace(0, len(truth) - 1, images).round().astype(int)).tolist())
    evaluator = replace(evaluator, annotations=truth, workers=0)
    # The bare network, in its own classes, so that a wrong order can be seen.
    detections = evaluator.detect(loaded.teacher.network, precision)

    ap = None
    if loaded.class_rows:
        scores = evaluator.score(_relabelled(detections, loaded.class_rows, loaded.class_count))
        logger.info(f"The teacher on {len(truth)} validation images: {scores.headline}\n{scores.class_table()}")
        ap = scores.ap

    apparent = apparent_class_rows(truth, detections, loaded.class_count)
    other_ap = 0.0
    if apparent and any(loaded.class_rows.get(label) != row for label, row in apparent.items()):
        other_ap = evaluator.score(_relabelled(detections, apparent, loaded.class_count)).ap
    if other_ap > max(1.2 * (ap or 0.0), NEAR_ZERO_AP):
        _warn_loudly(
            f"The teacher's classes seem to be in another order: it would score AP {100 * other_ap:.2f}. Set this "
            f"in the Exp:\n    teacher_classes = {_names_for(apparent, truth.classes, loaded)!r}"
        )
    elif ap is not None and ap < NEAR_ZERO_AP and loaded.knows_every_class:
        _warn_loudly(
            f"The teacher scores only AP {100 * ap:.2f} on this data, so it is likely to harm the student. Check that "
            "it was trained on these classes, near this input size, and with SiLU (else pass --teacher-exp). "
            "Weights from before August 2021 need --legacy, and later ones must not have it."
        )
    return ap


def _relabelled(detections: NDArray[Any], class_rows: Mapping[int, int], class_count: int) -> NDArray[Any]:
    label_of_row = np.full(class_count, -1)
    label_of_row[list(class_rows.values())] = list(class_rows)
    labels = label_of_row[detections[:, 6].astype(int)]
    return np.column_stack([detections[:, :6], labels])[labels >= 0]


def _names_for(apparent: Mapping[int, int], classes: Sequence[str], loaded: LoadedTeacher) -> str | tuple[str, ...]:
    names = {row: classes[label] for label, row in apparent.items()}
    if loaded.class_count == len(COCO_CLASSES) and all(COCO_CLASSES[row] == name for row, name in names.items()):
        return "coco"
    free_rows = [row for row in range(loaded.class_count) if row not in names]
    unplaced = [name for label, name in enumerate(classes) if label not in apparent]
    if len(free_rows) == len(unplaced) == 1:
        names[free_rows[0]] = unplaced[0]
    return tuple(names.get(row, f"unknown_{row}") for row in range(loaded.class_count))


def _warn_loudly(message: str) -> None:
    logger.warning(f"\n{_BANNER}\n{message}\n{_BANNER}")
