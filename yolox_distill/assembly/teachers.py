"""Opening a run's teachers, and lining their classes up with the student's."""

import hashlib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from loguru import logger
from torch import nn

from yolox_distill.assembly.networks import load_network
from yolox_distill.assembly.options import TrainOptions, is_hub_name
from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.data.classes import COCO_CLASSES, distinct_names, match_names, merged_names
from yolox_distill.distill.teachers.ensemble import Ensemble
from yolox_distill.distill.teachers.foreign import FeatureTeacher, load_hub_teacher
from yolox_distill.distill.teachers.frozen import Teacher
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp, get_exp
from yolox_distill.inference.latency import parameter_count
from yolox_distill.models.network import YOLOX
from yolox_distill.precision.pins import pin_matching
from yolox_distill.text import listed


@dataclass(frozen=True)
class TeacherSource:
    name: str
    network: nn.Module
    sha256: str  # of the file, or else of the weights
    classes: tuple[str, ...] | None = None
    class_count: int | None = None  # None where only running the network can tell


def has_teacher(exp: Exp, options: TrainOptions) -> bool:
    return not options.alone and bool(options.teachers or type(exp).get_teacher is not Exp.get_teacher)


def open_teachers(exp: Exp, options: TrainOptions) -> list[TeacherSource]:
    """Those of the flags in their order, then the Exp's own."""
    if options.alone:
        return []
    files = [name for name in options.teachers if not is_hub_name(name)]
    if len(options.teacher_exps) > len(files):
        raise UserError("--teacher-exp only builds a teacher's network. Pass its weights with --teacher FILE.")
    exp_files = iter(options.teacher_exps)
    sources = [
        _from_module(name, load_hub_teacher(name))
        if is_hub_name(name)
        else _from_file(Path(name), next(exp_files, None), options.legacy)
        for name in options.teachers
    ]
    return _with_given_names([*sources, *_from_exp(exp)], exp.teacher_classes)


def _from_file(path: Path, exp_file: Path | None, legacy: bool) -> TeacherSource:
    checkpoint = load_checkpoint(path)
    exp = get_exp(exp_file) if exp_file else None
    if exp:
        exp.check()
    network = load_network(checkpoint, exp, "--teacher-exp", legacy=legacy)
    classes = checkpoint.info.classes or (exp.class_names if exp else None)
    count = checkpoint.class_count or (exp.num_classes if exp else None)
    return TeacherSource(str(path), network, file_hash(checkpoint.path), classes, count)


def _from_exp(exp: Exp) -> list[TeacherSource]:
    returned = exp.get_teacher()
    networks = returned if isinstance(returned, list | tuple) else [] if returned is None else [returned]
    sources = []
    for network in networks:
        if not isinstance(network, nn.Module):
            raise UserError(f"get_teacher() gave a {type(network).__name__}. Return a module, or a list of them.")
        name = f"the Exp's {type(network).__name__}"
        if not isinstance(network, FeatureTeacher | YOLOX):
            logger.info(f"{name} gets BGR images from 0 to 255. If it expects others, wrap it in FeatureTeacher.")
        # A teacher is folded, frozen and cast in place, and this module may outlive the run.
        sources.append(_from_module(name, deepcopy(network)))
    return sources


def _from_module(name: str, network: nn.Module) -> TeacherSource:
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    count = getattr(network.head, "num_classes", None) if isinstance(network, YOLOX) else None
    return TeacherSource(name, network, digest.hexdigest(), class_count=count)


def _with_given_names(sources: Sequence[TeacherSource], given: tuple[str, ...] | None) -> list[TeacherSource]:
    """`teacher_classes` renames a lone detector's classes; among several, it names those of the nameless ones."""
    if not given or not sources:
        return list(sources)
    names = COCO_CLASSES if given == ("coco",) else distinct_names(given)
    detectors = [source for source in sources if source.class_count]
    candidates = detectors if len(detectors) == 1 else [source for source in detectors if not source.classes]
    fitting = [source for source in candidates if source.class_count == len(names)]
    if not fitting:
        counts = ", and ".join(f"{source.name} has {source.class_count}" for source in candidates)
        raise UserError(
            f"teacher_classes names {len(names)} classes, but {counts}. Name each, in its order."
            if candidates
            else "teacher_classes is set, but no teacher has nameless classes. Leave it out."
        )
    return [replace(source, classes=names) if source in fitting else source for source in sources]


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
