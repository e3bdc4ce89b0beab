"""Opening the teachers that the flags name and the Exp returns."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from loguru import logger
from torch import nn

from yolox_distill.checkpoint.contents import load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.data.classes import distinct_names
from yolox_distill.data.coco_classes import COCO_CLASSES
from yolox_distill.distill.foreign import FeatureTeacher
from yolox_distill.distill.hub_teachers import load_hub_teacher
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp, get_exp
from yolox_distill.models.network import YOLOX
from yolox_distill.workflows.networks import load_network
from yolox_distill.workflows.options import TrainOptions, is_hub_name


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
