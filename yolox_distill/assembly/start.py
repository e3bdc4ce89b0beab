"""Choosing the weights that a student starts from."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from loguru import logger
from torch import nn

from yolox_distill.assembly.class_order import ClassProbe
from yolox_distill.assembly.datasets import runs_on_sample
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.teachers import TeacherSource
from yolox_distill.checkpoint.contents import CLASS_OUTPUTS, Checkpoint, load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.checkpoint.releases import ARCHITECTURES
from yolox_distill.checkpoint.weights import can_be_legacy, for_plain_input, read_architecture
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.errors import UserError
from yolox_distill.evaluators.scores import NEAR_ZERO_AP
from yolox_distill.exp import Exp
from yolox_distill.exp.settings import setting
from yolox_distill.models.network import Architecture
from yolox_distill.models.pruning import can_prune, shape_of
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.release_names import named_release
from yolox_distill.text import listed

_LEAST_SHARE_LOADED = 0.5  # of a custom network, whose own layers may start afresh
_BOTTLENECK = re.compile(r"\.m\.\d+\.")


@dataclass(frozen=True)
class Start:
    """What a student begins its run as."""

    kind: Literal["scratch", "trained", "pruned"] = "scratch"
    name: str | None = None
    sha256: str | None = None
    classes: tuple[str, ...] | None = None  # of nameless weights, where the data shows another order than its own
    # Neither is there in a resumed run.
    weights: Checkpoint | None = None
    architecture: Architecture | None = None  # of `weights`, where they are a standard YOLOX's

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "Start":
        if "start" in record:
            return cls(**record["start"] | {"kind": record["start"]["kind"].replace("carved", "pruned")})
        return cls("trained", record.get("started_from")) if record.get("fine_tuning") else cls()

    def as_record(self) -> dict[str, Any]:
        order = {"classes": self.classes} if self.classes else {}
        return {"kind": self.kind, "name": self.name, "sha256": self.sha256} | order

    def __str__(self) -> str:
        return {"scratch": "from scratch", "trained": f"from {self.name}", "pruned": f"pruned from {self.name}"}[
            self.kind
        ]


@dataclass(frozen=True)
class Student:
    """The network that a start must fit. A custom one has no `architecture`, and cannot be pruned."""

    network: nn.Module
    architecture: Architecture | None
    base: Architecture  # the standard network of its Exp's settings

    def start_from(self, name: str, weights: Checkpoint, given: Architecture | None = None) -> Start:
        """Returns the start from these weights: pruned out of them if they are larger, else as they are.

        `given` is their architecture, where more than the file tells it.
        """
        own, given, sha256 = self.architecture, given or _standard_architecture(weights), file_hash(weights.path)
        if own and given and can_prune(given, own) and shape_of(given) != shape_of(own):
            return Start("pruned", name, sha256, weights=weights, architecture=given)
        return Start("trained", name, sha256, weights=weights, architecture=given)

    def misfit(self, start: Start) -> str | None:
        """Returns why the start cannot be used, if so. Only class outputs and custom layers may go unloaded."""
        assert start.weights
        if start.kind == "pruned":
            return None
        saved, own = start.weights.weights, dict(self.network.named_parameters())
        share = share_loaded(self.network, saved)
        if share < _LEAST_SHARE_LOADED:
            return f"it is smaller or of another kind, and holds only {share:.0%} of the student's weights"
        unloaded = [name for name in own if name not in saved or saved[name].shape != own[name].shape]
        unloaded = [name for name in unloaded if not name.startswith(CLASS_OUTPUTS)]
        if unloaded and not self.architecture:
            with torch.device("meta"):
                standard = self.base.build().state_dict()
            unloaded = [name for name in unloaded if name in standard and standard[name].shape == own[name].shape]
        if unloaded:
            return f"it does not fit the student's {listed(unloaded, 2)}"
        if any(name not in own and _BOTTLENECK.sub(".m.0.", name) in own for name in saved):
            return "it is deeper than the student, and only standard networks can be pruned"
        return None

    def require(self, start: Start, remedy: str) -> None:
        if misfit := self.misfit(start):
            own, given = (f" ({shape})" if shape else "" for shape in (self.architecture, start.architecture))
            raise UserError(f"The student{own} cannot start from {start.name}{given}: {misfit}. {remedy}")


def choose_start(
    exp: Exp,
    options: TrainOptions,
    student: Student,
    sources: Sequence[TeacherSource],
    teacher: BaseTeacher | None,
    teacher_ap: float | None,
    probe: ClassProbe | None,
) -> Start:
    """Returns -c, else the best of `pretrained` and the teachers, in the order that docs/fine-tuning.md gives.

    It stops if the start that is asked for cannot be used, even where a teacher could take its place: the run
    without that teacher, against which this one is judged, would have none.
    """
    if options.checkpoint:
        name = str(options.checkpoint)
        start = student.start_from(name, _plain(name, load_checkpoint(name), options))
        student.require(start, "Give the Exp its depth and width or smaller ones, or pass it as --teacher, not -c.")
        return _in_shown_order(start, student, probe)
    if setting(exp, "pretrained") is None:
        return Start()
    pretrained = _pretrained(exp, student)
    if pretrained and pretrained.kind == "trained":
        return _in_shown_order(pretrained, student, probe)

    preferred, others = list[Start](), list[Start]()
    finds_nothing = teacher_ap is not None and teacher_ap < NEAR_ZERO_AP
    for source, member in zip(sources, teacher.members if teacher else (), strict=True):
        if not (source.checkpoint and source.architecture) or (member.knows_every_class and finds_nothing):
            continue
        named = replace(source.checkpoint.info, classes=tuple(name or "" for name in source.classes or ()) or None)
        start = student.start_from(
            source.name, _plain(source.name, replace(source.checkpoint, info=named), options), source.architecture
        )
        if student.architecture and not student.misfit(start):
            # A teacher that began from scratch, or has the other kind of convolution, passes on less than COCO does.
            was_fine_tuned = source.checkpoint.contents.get("run", {}).get("fine_tuning", True)
            same_kind = source.architecture.depthwise == student.architecture.depthwise
            is_preferred = member.knows_every_class and was_fine_tuned and same_kind and start.kind == "pruned"
            (preferred if is_preferred else others).append(start)
    if pretrained and not preferred:
        return _in_shown_order(pretrained, student, probe)
    return next(iter((*preferred, *others)), Start())


def _pretrained(exp: Exp, student: Student) -> Start | None:
    """Returns the start that `pretrained` names, or None on the generated sample."""
    name = str(setting(exp, "pretrained"))
    if named_release(name) and runs_on_sample(exp) and not exp.was_overridden("pretrained"):
        logger.info(f"The generated sample does without {name}, so nothing is downloaded")
        return None
    try:
        weights = load_checkpoint(name)
    except UserError as error:
        cause = error if named_release(name) else f"pretrained names a release or a file. {error}"
        raise UserError(f"{cause}\nTo train from scratch instead, set pretrained None.") from None
    start, own = student.start_from(name, weights), student.architecture
    larger = (release for release, given in ARCHITECTURES.items() if own and can_prune(given, own))
    other = next(larger, "to weights of this network")
    student.require(start, f"Set pretrained {other}, or pretrained None to train from scratch.")
    return start


def _in_shown_order(start: Start, student: Student, probe: ClassProbe | None) -> Start:
    """Returns the start with its nameless class outputs named as the data shows. Those that it does not start anew."""
    weights = start.weights
    assert weights
    orders = probe.usual_orders(weights.class_count or 0) if probe and not weights.info.classes else []
    if not (probe and orders):
        return start
    with random_state_kept(probe.precision.device):
        network = start.architecture.build() if start.architecture else deepcopy(student.network)
        if share_loaded(network, weights.weights) < 1:
            return start
        network.load_state_dict(weights.weights, strict=False)
        labels = probe.read(network.to(probe.precision.device).eval(), len(orders[0]), orders).labels
    if labels == list(range(len(probe.classes))):
        return start
    names = probe.names(labels)
    logger.info(f"{start.name} names no classes. Its outputs are taken as: {listed([n or '(none)' for n in names])}")
    return replace(start, classes=names, weights=replace(weights, info=replace(weights.info, classes=names)))


def share_loaded(network: nn.Module, weights: Mapping[str, Any]) -> float:
    """Returns the share of the network's parameters that `weights` has under the same name and in the same shape."""
    parameters = dict(network.named_parameters())
    fitting = [own for name, own in parameters.items() if name in weights and weights[name].shape == own.shape]
    return sum(own.numel() for own in fitting) / sum(own.numel() for own in parameters.values())


def _plain(name: str, weights: Checkpoint, options: TrainOptions) -> Checkpoint:
    is_legacy = options.legacy and not named_release(name) and can_be_legacy(weights)
    return for_plain_input(weights) if is_legacy else weights


def _standard_architecture(weights: Checkpoint) -> Architecture | None:
    """Returns the standard YOLOX that has just these tensors, if there is one."""
    with suppress(UserError), torch.device("meta"):
        architecture = read_architecture(weights, "-f")
        network = architecture.build()
        if weights.weights.keys() <= network.state_dict().keys() and share_loaded(network, weights.weights) == 1:
            return architecture
    return None
