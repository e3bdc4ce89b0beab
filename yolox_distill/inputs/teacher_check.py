"""Holding a run's teachers against the user's data before they teach: their class order, and their score."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from statistics import mean

import numpy as np
from loguru import logger

from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.distill.teachers.frozen import BaseTeacher, Teacher
from yolox_distill.distributed import World
from yolox_distill.errors import UserError
from yolox_distill.evaluators.class_evidence import Labels, merges
from yolox_distill.evaluators.evaluator import REFERENCE_SCORE, Evaluator, against_teacher
from yolox_distill.evaluators.scores import NEAR_ZERO_AP
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inputs.class_order import ClassProbe
from yolox_distill.inputs.teachers import TeacherSource, in_orders
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.progress import briefly
from yolox_distill.text import listed

_FINDS_NOTHING = (
    "Check that it was trained on such images, near this input size (else set teacher_size), and with SiLU (else "
    "pass --teacher-exp). Weights from before August 2021 need --legacy, and later ones must not have it."
)


@dataclass(frozen=True)
class Teachers:
    """A run's teachers, if it has any, and what the data has shown of them."""

    frozen: BaseTeacher | None  # of several, their ensemble
    sources: Sequence[TeacherSource]
    orders: dict[int, Labels] = field(default_factory=dict)  # by index, where the order is not the assumed one
    ap: float | None = None


def checked_teachers(
    teachers: Teachers,
    config: RunConfig,
    evaluator: Evaluator,
    probe: ClassProbe | None,
    world: World,
    must_find: bool,
    predictors_only: bool,
) -> tuple[Teachers, Evaluator]:
    """Returns the teachers in the class order that the data shows and with their score, and the run's evaluator.

    Without labels, and so without a `probe`, that evaluator takes the teacher's detections for the truth. If they
    `must_find`, teachers that find next to nothing stop the run.
    """
    teacher, orders, ap = teachers.frozen, {}, None
    assert teacher
    device = teacher.members[0].device
    for_teacher, float32 = replace(evaluator, size=config.teacher_size or evaluator.size), Precision(device)
    with random_state_kept(device):
        if probe and world.is_main:
            orders = _shown_orders(teacher, teachers.sources, replace(probe, evaluator=for_teacher), predictors_only)
        orders = world.gather(orders)[0]
        teacher, sources = in_orders(teacher, teachers.sources, orders, evaluator.annotations.classes)
        if probe:
            images = config.teacher_check_images if world.is_main else 0
            ap = world.gather(_teaching_ap(teacher, for_teacher, float32, images, must_find))[0]
        elif teacher.knows_every_class:
            evaluator = replace(against_teacher(for_teacher, teacher.predict, float32, world), size=evaluator.size)
            if must_find and config.teacher_check_images and not len(evaluator.annotations.labels):
                raise UserError(
                    f"The teacher finds nothing on the held-out images, so it cannot teach. {_FINDS_NOTHING}"
                )
            if not len(evaluator.annotations.labels):
                logger.warning(
                    f"The teacher finds nothing with a score of {REFERENCE_SCORE} on the {len(evaluator.annotations)} "
                    "held-out images, so agreement cannot be measured. Look at what it sees with "
                    "`yolox-distill predict`."
                )
    return Teachers(teacher, sources, orders, ap), evaluator


def _shown_orders(
    teacher: BaseTeacher, sources: Sequence[TeacherSource], probe: ClassProbe, predictors_only: bool
) -> dict[int, Labels]:
    """Returns the order that the data shows for each nameless teacher, by index, where it is not the assumed one.

    It stops where the data contradicts a teacher's names, or shows only a part of another order.
    """
    found = {}
    for index, (member, source) in enumerate(zip(teacher.members, sources, strict=True)):
        predicts, count = index in teacher.predictors, member.class_count
        if not (predicts or (count and source.is_nameless and not predictors_only)):
            continue
        orders = [member.labels] * (member.knows_a_class and bool(source.classes or predictors_only))
        orders += probe.usual_orders(count) if source.is_nameless else []
        # What a COCO detector takes other objects for does not make it know them.
        if not orders and (count == len(COCO_CLASSES) or count < sum(probe.needed)):
            continue
        labels, is_whole = probe.read(member.network, count, orders, is_named=not source.is_nameless)
        if orders and not (is_whole and (source.is_nameless or labels in orders)):
            raise _contradiction(member, source, probe, labels)
        if is_whole and labels != member.labels:
            found[index] = labels
    return found


def _contradiction(member: Teacher, source: TeacherSource, probe: ClassProbe, labels: Labels) -> UserError:
    names, missing = probe.names(labels), probe.missing(labels)
    setting = f"teacher_classes = {tuple(name or f'unknown_{row}' for row, name in enumerate(names))!r}"
    if source.classes and not source.is_nameless:
        moved = (row for row, label in enumerate(labels) if 0 <= label != member.labels[row])
        example = next((f": its {source.classes[row]!r} finds the data's {names[row]!r}" for row in moved), "")
        return UserError(
            f"The class names of {member.name} contradict the data{example}. Correct the data's names, or leave this "
            f"teacher out. If its own names are wrong and it is the only teacher, set this in the Exp:\n    {setting}"
        )
    unclear = f"which output is {listed(missing)}" if missing else "all of that order"
    return UserError(
        f"{member.name} names no classes and has them in another order than the data, which does not show "
        f"{unclear}. Complete this line, and set it in the Exp:\n    {setting}"
    )


def _teaching_ap(
    teacher: BaseTeacher, evaluator: Evaluator, precision: Precision, images: int, must_find: bool
) -> float | None:
    """Scores each detector on at most `images` validation images. Returns the AP of what will teach, if it has one.

    If they `must_find`, it stops where predictions that would teach score near zero.
    """
    if not images:
        return None
    evaluator = evaluator.on_some_images(images)
    several, aps = len(teacher.members) > 1, []
    for index, member in enumerate(teacher.members):
        if member.knows_a_class:
            title = f"The teacher {member.name}" if several else "The teacher"
            aps.append(_score(member, title, evaluator, precision, must_find and index in teacher.predictors))
    if len(aps) > 1 and teacher.knows_every_class:
        scores = evaluator.evaluate(teacher.predict, precision)
        logger.info(f"The teachers averaged, on {len(evaluator.annotations)} validation images: {scores.headline}")
        return scores.ap
    return aps[0] if len(aps) == 1 else None


def _score(member: Teacher, title: str, evaluator: Evaluator, precision: Precision, must_find: bool) -> float:
    truth = evaluator.annotations
    if merges(member.labels):  # before NMS, so that it sees merged classes as one
        detections = replace(evaluator, labels=member.labels).detect(member.network, precision)
    else:
        found = evaluator.detect(member.network, precision)
        labels = np.array(member.labels)[found.labels]
        detections = replace(found, labels=labels)[labels >= 0]
    scores = evaluator.score(detections)
    headline = f"{title} on {len(truth)} validation images: {scores.headline}"
    briefly(headline).info(f"{headline}\n{scores.class_table()}")

    # At IoU 0.5, since a useful teacher of tiny objects can have a very low AP.
    of_known = (scores.per_class[name]["AP50"] for name in compress(truth.classes, member.known_classes))
    ap50s = [ap50 for ap50 in of_known if ap50 is not None]
    if must_find and ap50s and mean(ap50s) < NEAR_ZERO_AP:
        raise UserError(
            f"{title} scores only AP50 {100 * mean(ap50s):.2f} on this data, so it has nothing to teach. "
            f"{_FINDS_NOTHING} If it was trained on other classes, name them in teacher_classes."
        )
    return scores.ap
