"""Opening a run's teachers, and lining their classes up with the student's."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from loguru import logger
from torch import nn

from yolox_distill.assembly.networks import architecture_of, open_model
from yolox_distill.assembly.options import TrainOptions, is_hub_name
from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.data.classes import COCO_CLASSES, distinct_names, merged_names
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.relabelling import network_names
from yolox_distill.distill.teachers.ensemble import Ensemble
from yolox_distill.distill.teachers.foreign import FeatureTeacher, load_hub_teacher
from yolox_distill.distill.teachers.frozen import Teacher, Teaching
from yolox_distill.errors import UserError, first_line
from yolox_distill.exp import Exp, get_exp
from yolox_distill.exp.base import has_own
from yolox_distill.exp.settings import setting
from yolox_distill.inference.latency import parameter_count
from yolox_distill.models.network import YOLOX, Architecture
from yolox_distill.precision.pins import pin_matching
from yolox_distill.text import listed


@dataclass(frozen=True)
class TeacherSource:
    """A teacher as it was named, before the student and its classes are known."""

    name: str
    network: nn.Module
    sha256: str  # of the file, or else of the weights
    classes: Sequence[str | None] | None = None  # None for one that `class_map` drops
    class_count: int | None = None  # None where only running the network can tell
    checkpoint: Checkpoint | None = None  # for a student to start from
    architecture: Architecture | None = None  # None for a custom network

    @property
    def names(self) -> list[str]:
        return [name for name in self.classes or () if name is not None]


def has_teacher(exp: Exp, options: TrainOptions) -> bool:
    return not options.alone and bool(options.teachers or has_own(exp, "get_teacher"))


def open_teachers(exp: Exp, options: TrainOptions) -> list[TeacherSource]:
    """Returns the teachers of the flags in their order, then the Exp's own."""
    if options.alone:
        return []
    if exp.was_overridden("distill") and not has_teacher(exp, options):
        raise UserError("Distillation would never run without a teacher. Pass --teacher FILE, or drop --distill.")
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
    exp = get_exp(exp_file) if exp_file else None
    model = open_model(path, exp, legacy=legacy, exp_flag="--teacher-exp")
    if model.checkpoint is None:
        raise UserError(f"{path} is an ONNX file, which cannot teach. Pass the checkpoint that it was exported from.")
    count = model.checkpoint.class_count or (exp.num_classes if exp else None) or len(model.classes or ()) or None
    return TeacherSource(
        str(path),
        model.network,
        file_hash(model.path),
        model.classes,
        count,
        model.checkpoint,
        architecture_of(model, exp or Exp()),
    )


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


def under_class_map(sources: Sequence[TeacherSource], exp: Exp, dataset: Dataset | None) -> list[TeacherSource]:
    """Returns the teachers with their classes dropped, merged and renamed as the data's are, if need be."""
    class_map = setting(exp, "class_map")
    unmapped, classes = (dataset.unmapped_classes, dataset.classes) if dataset else ((), ())

    def mapped(source: TeacherSource) -> TeacherSource:
        was_trained_so = source.checkpoint and source.checkpoint.setting("class_map") == class_map
        if not (class_map and source.class_count) or was_trained_so:
            return source
        return replace(source, classes=network_names(source.names, source.class_count, unmapped, classes, class_map))

    return list(map(mapped, sources))


def teachers_hash(sources: Sequence[TeacherSource]) -> str:
    joined = "".join(source.sha256 for source in sources)
    return joined if len(sources) == 1 else hashlib.sha256(joined.encode()).hexdigest()


def build_teacher(
    sources: Sequence[TeacherSource],
    exp: Exp,
    classes: Sequence[str],
    device: torch.device,
    strides: tuple[int, ...] = (8, 16, 32),
) -> Teaching:
    """Returns the finished teacher of a student with these classes and strides; of several, their ensemble."""
    members = [_freeze(source, exp, classes, device, strides) for source in sources]
    teacher: Teaching = members[0] if len(members) == 1 else Ensemble(members)
    for index, (member, source) in enumerate(zip(members, sources, strict=True)):
        if member.class_count and index not in teacher.voters:
            logger.warning(_why_only_features(member, source, classes))
    pin_matching(teacher.network, exp.teacher_fp32_modules, "teacher_fp32_modules")
    return teacher


def taught_classes(sources: Sequence[TeacherSource]) -> tuple[str, ...]:
    """Returns the classes of a student that has nothing but its teachers to go by."""
    detectors = [source for source in sources if source.class_count]
    if not detectors:
        raise UserError(
            "Without labels the student learns its boxes from the teacher, and this one gives only features. "
            "Add a detector with --teacher FILE, or labels with --data PATH."
        )
    named = merged_names(tuple(dict.fromkeys(source.names)) for source in detectors if source.classes)
    if named:
        return named
    count = detectors[0].class_count or 0
    is_coco = count == len(COCO_CLASSES)
    guess = "taken to be COCO's" if is_coco else "numbered"
    logger.warning(f"The teacher's {count} classes have no names, so they are {guess}. Name them in teacher_classes.")
    return COCO_CLASSES if is_coco else tuple(map(str, range(count)))


def _freeze(
    source: TeacherSource, exp: Exp, classes: Sequence[str], device: torch.device, strides: tuple[int, ...]
) -> Teacher:
    parameters = parameter_count(source.network)
    try:
        teacher = Teacher(
            source.network,
            device,
            exp.input_size,
            strides,
            name=source.name,
            classes=source.classes,
            student_classes=classes,
        )
    except (RuntimeError, ValueError, AssertionError) as error:
        if source.class_count or isinstance(error, torch.OutOfMemoryError):
            raise
        height, width = exp.input_size
        raise UserError(
            f"{source.name} fails on images of {height}x{width} px: {first_line(error)}. "
            "Choose a model that takes any size, or set input_size to its own and multiscale_range to 0."
        ) from error
    count = teacher.class_count
    if teacher.spec.strides != strides:
        raise UserError(f"The student's strides are {strides}, the teacher's {teacher.spec.strides}. They must agree.")
    gives = f"{count} classes" if count else f"feature maps of {teacher.spec.widths} channels"
    logger.info(f"Teacher: {source.name}, {parameters / 1e6:.2f} M parameters, {gives}")
    if source.classes and len(source.classes) != count:
        raise UserError(f"{source.name} has {count} classes and {len(source.classes)} names. Set teacher_classes.")
    if any(teacher.known_classes) and not source.classes:
        logger.info("The teacher's file names no classes, so they are taken to be the data's, in the same order")
    return teacher


def _why_only_features(member: Teacher, source: TeacherSource, classes: Sequence[str]) -> str:
    start = f"Only features are distilled from {member.name}, because the teacher"
    if source.classes:
        unknown = [name for name, known in zip(classes, member.known_classes, strict=True) if not known]
        return (
            f"{start} lacks these classes: {listed(unknown)}. One that has no boxes, like Roboflow's category 0, "
            "can be left out of class_names."
        )
    return (
        f"{start} has {member.class_count} nameless classes and the student has {len(classes)}. If the student's "
        'are among them, name the teacher\'s in teacher_classes ("coco" for the 80 of COCO).'
    )
