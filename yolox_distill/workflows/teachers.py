"""Preparing a run's teachers, and lining their classes up with the student's."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from loguru import logger

from yolox_distill.data.classes import distinct_names, match_names, merged_names
from yolox_distill.data.coco_classes import COCO_CLASSES
from yolox_distill.distill.ensemble import Ensemble
from yolox_distill.distill.teacher import Teacher
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.inference.latency import parameter_count
from yolox_distill.precision.pins import pin_matching
from yolox_distill.text import listed
from yolox_distill.workflows.teacher_sources import TeacherSource


@dataclass(frozen=True)
class Member:
    name: str
    teacher: Teacher
    class_count: int  # its own, before any selection; 0 for a feature teacher
    class_rows: Mapping[int, int]  # its class for each class of the student that it knows


@dataclass(frozen=True)
class LoadedTeacher:
    """One teacher, or the ensemble of several."""

    teacher: Teacher
    members: Sequence[Member]
    voters: Sequence[int]  # the places of the members whose predictions teach; the others give only features
    sha256: str

    @property
    def knows_every_class(self) -> bool:
        return bool(self.voters)

    @property
    def name(self) -> str:
        return " + ".join(member.name for member in self.members)


def prepare_teachers(
    sources: Sequence[TeacherSource],
    exp: Exp,
    classes: Sequence[str],
    device: torch.device,
    strides: tuple[int, ...] = (8, 16, 32),
) -> LoadedTeacher:
    members = [_member(source, exp, classes, device, strides) for source in sources]
    unknown = [name for label, name in enumerate(classes) if not any(label in one.class_rows for one in members)]
    voters = [] if unknown else [place for place, member in enumerate(members) if member.class_rows]
    for voter in (members[place] for place in voters):
        voter.teacher.select_classes([voter.class_rows.get(label, -1) for label in range(len(classes))])
    for place, (member, source) in enumerate(zip(members, sources, strict=True)):
        if member.class_count and place not in voters:
            logger.warning(_why_only_features(member, source, classes))

    if len(members) == 1:
        teacher, sha256 = members[0].teacher, sources[0].sha256
    else:
        teacher = Ensemble([member.teacher for member in members], voters)
        sha256 = hashlib.sha256("".join(source.sha256 for source in sources).encode()).hexdigest()
    pin_matching(teacher.network, exp.teacher_fp32_modules, "teacher_fp32_modules")
    return LoadedTeacher(teacher, members, voters, sha256)


def taught_classes(sources: Sequence[TeacherSource]) -> tuple[str, ...]:
    """The classes of a student that has nothing but its teachers to go by."""
    detectors = [source for source in sources if source.class_count]
    if not detectors:
        raise UserError(
            "Without labels the student learns its boxes from the teacher, and this one gives only features. "
            "Add a detector with --teacher FILE, or labels with --data PATH."
        )
    named = merged_names(distinct_names(source.classes) for source in detectors if source.classes)
    if named:
        return named
    count = detectors[0].class_count or 0
    is_coco = count == len(COCO_CLASSES)
    guess = "taken to be COCO's" if is_coco else "numbered"
    logger.warning(f"The teacher's {count} classes have no names, so they are {guess}. Name them in teacher_classes.")
    return COCO_CLASSES if is_coco else tuple(map(str, range(count)))


def _member(
    source: TeacherSource, exp: Exp, classes: Sequence[str], device: torch.device, strides: tuple[int, ...]
) -> Member:
    parameters = parameter_count(source.network)
    try:
        teacher = Teacher(source.network, device, exp.input_size, strides)
    except (RuntimeError, ValueError, AssertionError) as error:
        if source.class_count or isinstance(error, torch.OutOfMemoryError):
            raise
        height, width = exp.input_size
        raise UserError(
            f"{source.name} fails on images of {height}x{width} px: {str(error).partition(chr(10))[0]} "
            "Choose a model that takes any size, or set input_size to its own and multiscale_range to 0."
        ) from error
    count = teacher.spec.num_classes
    if teacher.spec.strides != strides:
        raise UserError(f"The student's strides are {strides}, the teacher's {teacher.spec.strides}. They must agree.")
    gives = f"{count} classes" if count else f"feature maps of {teacher.spec.widths} channels"
    logger.info(f"Teacher: {source.name}, {parameters / 1e6:.2f} M parameters, {gives}")

    rows = {}
    if source.classes:
        if len(source.classes) != count:
            raise UserError(f"{source.name} has {count} classes and {len(source.classes)} names. Set teacher_classes.")
        rows = {
            label: row for label, row in enumerate(match_names(classes, distinct_names(source.classes))) if row >= 0
        }
    elif count == len(classes):
        rows = dict(enumerate(range(count)))
        logger.info("The teacher's file names no classes, so they are taken to be the data's, in the same order")
    return Member(source.name, teacher, count, rows)


def _why_only_features(member: Member, source: TeacherSource, classes: Sequence[str]) -> str:
    start = f"Only features are distilled from {member.name}, because the teacher"
    if source.classes:
        unknown = [name for label, name in enumerate(classes) if label not in member.class_rows]
        return (
            f"{start} lacks these classes: {listed(unknown)}. One that has no boxes, like Roboflow's category 0, "
            "can be left out of class_names."
        )
    return (
        f"{start} has {member.class_count} nameless classes and the student has {len(classes)}. If the student's "
        'are among them, name the teacher\'s in teacher_classes ("coco" for the 80 of COCO).'
    )
