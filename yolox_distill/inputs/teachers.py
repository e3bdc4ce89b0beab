"""Opening a run's teachers, and lining their classes up with the student's."""

import hashlib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from loguru import logger
from torch import nn

from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.checkpoint.releases import SHA256
from yolox_distill.config.options import TrainOptions, is_hub_name
from yolox_distill.data.classes import COCO_CLASSES, distinct_names, merged_names
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.relabelling import network_names
from yolox_distill.distill.teachers.ensemble import Ensemble
from yolox_distill.distill.teachers.foreign import FeatureTeacher, load_hub_teacher
from yolox_distill.distill.teachers.frozen import BaseTeacher, Teacher
from yolox_distill.errors import UserError, first_line
from yolox_distill.exp import Exp, get_exp
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.costs import parameter_count
from yolox_distill.inputs.networks import architecture_of, configured_model
from yolox_distill.models.network import YOLOX, Architecture
from yolox_distill.precision.pins import pin_matching
from yolox_distill.release_names import named_release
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
    has_assumed_names: bool = False  # `classes` come from the data, not from the file or the user

    @property
    def is_nameless(self) -> bool:
        return self.has_assumed_names or not self.classes

    @property
    def names(self) -> list[str]:
        return [name for name in self.classes or () if name is not None]


def has_teacher(config: RunConfig, options: TrainOptions) -> bool:
    return not options.is_baseline and bool(options.teachers or config.has_own("get_teacher"))


def open_teachers(config: RunConfig, options: TrainOptions) -> list[TeacherSource]:
    """Returns the teachers of the flags in their order, then the Exp's own."""
    if options.is_baseline:
        return []
    if config.is_overridden("distill") and not has_teacher(config, options):
        raise UserError("Distillation would never run without a teacher. Pass --teacher FILE, or drop --distill.")
    files = [name for name in options.teachers if not is_hub_name(name)]
    if len(options.teacher_exps) > len(files):
        raise UserError("--teacher-exp only builds a teacher's network. Pass its weights with --teacher FILE.")
    exps = map(get_exp, options.teacher_exps)
    sources = [
        _from_module(name, load_hub_teacher(name))
        if is_hub_name(name)
        else file_teacher(Path(name), RunConfig.of(next(exps, Exp())), options.legacy)
        for name in options.teachers
    ]
    return _with_given_names([*sources, *_from_exp(config)], config.teacher_classes)


def file_teacher(path: Path, config: RunConfig, legacy: bool) -> TeacherSource:
    """Returns the teacher in a checkpoint or a release, whose network the configuration builds if it is custom."""
    model = configured_model(path, config, legacy=legacy and not named_release(path), exp_flag="--teacher-exp")
    if model.checkpoint is None:
        raise UserError(f"{path} is an export, which cannot teach. Pass the checkpoint that it was exported from.")
    count = model.checkpoint.class_count or config.num_classes or len(model.classes or ()) or None
    sha256, architecture = file_hash(model.path), architecture_of(model, config)
    return TeacherSource(str(path), model.network, sha256, model.classes, count, model.checkpoint, architecture)


def _from_exp(config: RunConfig) -> list[TeacherSource]:
    returned = config.exp().get_teacher()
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


def under_class_map(
    sources: Sequence[TeacherSource], config: RunConfig, dataset: Dataset | None
) -> list[TeacherSource]:
    """Returns the teachers with their classes dropped, merged and renamed as the data's are, if need be."""
    class_map = config.class_map
    unmapped, classes = (dataset.unmapped_classes, dataset.classes) if dataset else ((), ())

    def mapped(source: TeacherSource) -> TeacherSource:
        was_trained_so = source.checkpoint and source.checkpoint.setting("class_map") == class_map
        if not (class_map and source.class_count) or was_trained_so:
            return source
        names = network_names(source.names, source.class_count, unmapped, classes, class_map)
        return replace(source, classes=names, has_assumed_names=source.is_nameless)

    return list(map(mapped, sources))


def teachers_hash(sources: Sequence[TeacherSource]) -> str:
    joined = "".join(source.sha256 for source in sources)
    return joined if len(sources) == 1 else hashlib.sha256(joined.encode()).hexdigest()


def build_teacher(
    sources: Sequence[TeacherSource],
    config: RunConfig,
    classes: Sequence[str],
    device: torch.device,
    strides: tuple[int, ...],
    needed: Sequence[bool],
) -> BaseTeacher:
    """Returns the frozen teacher of a student with these classes and strides; of several, their ensemble.

    `needed` says which of the classes it has to know.
    """
    teacher = _as_one([_freeze(source, config, classes, device, strides, needed) for source in sources])
    pin_matching(teacher.network, config.teacher_fp32_modules, "teacher_fp32_modules")
    return teacher


def in_orders(
    teacher: BaseTeacher, sources: Sequence[TeacherSource], orders: Mapping[int, Sequence[int]], classes: Sequence[str]
) -> tuple[BaseTeacher, list[TeacherSource]]:
    """Returns the teacher and its sources with these class orders, by index, and logs what each member teaches."""
    named = list(sources)
    for index, labels in orders.items():
        teacher.members[index].line_up(labels)
        names = [classes[label] if label >= 0 else None for label in labels]
        named[index] = replace(sources[index], classes=names, has_assumed_names=True)
    teacher = _as_one(teacher.members) if orders else teacher
    for index, (member, source) in enumerate(zip(teacher.members, named, strict=True)):
        if member.class_count and index not in teacher.predictors:
            logger.info(f"Only features can be distilled from {member.name}: {_lacking(member, source, classes)}")
        elif member.class_count and source.is_nameless:
            order = listed([name or "(none)" for name in source.classes or classes])
            logger.info(f"{member.name} names no classes. Its outputs are taken as: {order}")
    return teacher, named


def _as_one(members: Sequence[Teacher]) -> BaseTeacher:
    return members[0] if len(members) == 1 else Ensemble(members)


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
    if count == len(COCO_CLASSES):
        return COCO_CLASSES
    logger.info(f"The teacher's {count} classes have no names, so they are numbered. Name them in teacher_classes.")
    return tuple(map(str, range(count)))


def refuse_guessed_names(sources: Sequence[TeacherSource], classes: Sequence[str]) -> None:
    """Stops where a nameless teacher would get names that no labels can confirm: COCO's, or another teacher's."""
    are_numbers = all(name == str(label) for label, name in enumerate(classes))
    for source in sources:
        is_release = source.sha256 in SHA256.values() and tuple(classes) == COCO_CLASSES
        if source.is_nameless and source.class_count == len(classes) and not (are_numbers or is_release):
            raise UserError(
                f"{source.name} does not name its {len(classes)} classes, and without labels nothing shows what they "
                'are. Name them in teacher_classes ("coco" for the 80 of COCO).'
            )


def _freeze(
    source: TeacherSource,
    config: RunConfig,
    classes: Sequence[str],
    device: torch.device,
    strides: tuple[int, ...],
    needed: Sequence[bool],
) -> Teacher:
    parameters, key = parameter_count(source.network), "crop_size" if config.crop_size else "input_size"
    height, width = getattr(config, key)
    try:
        teacher = Teacher(
            source.network,
            device,
            (height, width),
            strides,
            name=source.name,
            classes=source.classes,
            student_classes=classes,
            needed=needed,
        )
    except (RuntimeError, ValueError, AssertionError) as error:
        if source.class_count or isinstance(error, torch.OutOfMemoryError):
            raise
        raise UserError(
            f"{source.name} fails on images of {height}x{width} px: {first_line(error)}. "
            f"Choose a model that takes any size, or set {key} to its own and multiscale_range to 0."
        ) from error
    count = teacher.class_count
    if teacher.spec.strides != strides:
        raise UserError(f"The student's strides are {strides}, the teacher's {teacher.spec.strides}. They must agree.")
    gives = f"{count} classes" if count else f"feature maps of {teacher.spec.widths} channels"
    logger.info(f"Teacher: {source.name}, {parameters / 1e6:.2f} M parameters, {gives}")
    if source.classes and len(source.classes) != count:
        raise UserError(f"{source.name} has {count} classes and {len(source.classes)} names. Set teacher_classes.")
    return teacher


def _lacking(member: Teacher, source: TeacherSource, classes: Sequence[str]) -> str:
    if source.classes:
        flags = zip(classes, member.needed, member.known_classes, strict=True)
        return f"it lacks these classes: {listed([name for name, needed, known in flags if needed and not known])}"
    return f"it has {member.class_count} nameless classes, and the student has {len(classes)}"
