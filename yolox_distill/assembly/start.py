"""Choosing the weights that a student starts from."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from loguru import logger
from torch import nn

from yolox_distill.assembly.datasets import runs_on_sample
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.teachers import TeacherSource
from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.checkpoint.releases import local_weights
from yolox_distill.checkpoint.weights import can_be_legacy, for_plain_input, read_architecture
from yolox_distill.distill.teachers.frozen import Teaching
from yolox_distill.errors import UserError
from yolox_distill.evaluators.scores import NEAR_ZERO_AP
from yolox_distill.exp import Exp
from yolox_distill.exp.settings import setting
from yolox_distill.models.carving import can_carve, shape_of
from yolox_distill.models.network import Architecture
from yolox_distill.release_names import named_release

LEAST_SHARE_LOADED = 0.5


@dataclass(frozen=True)
class Start:
    """What a student begins its run as."""

    kind: Literal["scratch", "trained", "carved"] = "scratch"
    name: str | None = None
    sha256: str | None = None
    # Neither is there in a resumed run.
    weights: Checkpoint | None = None
    architecture: Architecture | None = None  # of `weights`, where they are a standard YOLOX's

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "Start":
        if "start" in record:
            return cls(**record["start"])
        return cls("trained", record.get("started_from")) if record.get("fine_tuning") else cls()

    def as_record(self) -> dict[str, Any]:
        return {"kind": self.kind, "name": self.name, "sha256": self.sha256}

    def __str__(self) -> str:
        return {"scratch": "from scratch", "trained": f"from {self.name}", "carved": f"carved from {self.name}"}[
            self.kind
        ]


@dataclass(frozen=True)
class Student:
    """The network that a start must fit. A custom one has no `architecture`, and cannot be carved."""

    network: nn.Module
    architecture: Architecture | None

    def start_from(self, name: str, weights: Checkpoint, given: Architecture | None = None) -> Start:
        """Returns the start from these weights: carved out of them if they are larger, else as they are.

        `given` is their architecture, where more than the file tells it.
        """
        own, given, sha256 = self.architecture, given or _standard_architecture(weights), file_hash(weights.path)
        if own and given and can_carve(given, own) and shape_of(given) != shape_of(own):
            return Start("carved", name, sha256, weights, given)
        return Start("trained", name, sha256, weights, given)

    def can_use(self, start: Start) -> bool:
        assert start.weights
        return start.kind == "carved" or share_loaded(self.network, start.weights.weights) >= LEAST_SHARE_LOADED


def choose_start(
    exp: Exp,
    options: TrainOptions,
    student: Student,
    sources: Sequence[TeacherSource],
    teacher: Teaching | None,
    teacher_ap: float | None,
) -> Start:
    """Returns -c, else the best of `pretrained` and the teachers, in the order that docs/fine-tuning.md gives."""
    if options.checkpoint:
        return student.start_from(str(options.checkpoint), _plain(load_checkpoint(options.checkpoint), options))
    if setting(exp, "pretrained") is None:
        return Start()
    pretrained = _pretrained(exp, student)
    if pretrained and pretrained.kind == "trained":
        return pretrained

    preferred, others = list[Start](), list[Start]()
    finds_nothing = teacher_ap is not None and teacher_ap < NEAR_ZERO_AP
    for source, member in zip(sources, teacher.members if teacher else (), strict=True):
        if not (source.checkpoint and source.architecture) or (member.knows_every_class and finds_nothing):
            continue
        named = replace(source.checkpoint.info, classes=tuple(name or "" for name in source.classes or ()) or None)
        start = student.start_from(
            source.name, _plain(replace(source.checkpoint, info=named), options), source.architecture
        )
        if student.architecture and student.can_use(start):
            # A teacher that began from scratch, or has the other kind of convolution, passes on less than COCO does.
            was_fine_tuned = source.checkpoint.contents.get("run", {}).get("fine_tuning", True)
            same_kind = source.architecture.depthwise == student.architecture.depthwise
            is_preferred = member.knows_every_class and was_fine_tuned and same_kind and start.kind == "carved"
            (preferred if is_preferred else others).append(start)
    return next(filter(None, (*preferred, pretrained, *others)), Start())


def _pretrained(exp: Exp, student: Student) -> Start | None:
    """Returns the start that `pretrained` names, or says why there is none."""
    name = str(setting(exp, "pretrained"))
    if named_release(name) and runs_on_sample(exp) and not exp.was_overridden("pretrained"):
        logger.info(f"The generated sample does without {name}, so nothing is downloaded")
        return None
    try:
        local_weights(name)
    except UserError as error:
        if not named_release(name):
            raise UserError(f"pretrained names a release or a file, or is None. {error}") from None
        logger.warning(f"{error}\nThe run goes on without it, and is likely to end far worse.")
        return None
    start = student.start_from(name, load_checkpoint(name))
    if student.can_use(start):
        return start
    shape = f" ({start.architecture})" if start.architecture else ""
    logger.warning(
        f"The student cannot start from {name}{shape}, being larger or of another kind. "
        "Set pretrained to a release or a file that is at least as wide and deep, or to None."
    )
    return None


def share_loaded(network: nn.Module, weights: Mapping[str, Any]) -> float:
    """Returns the share of the network's parameters that `weights` has under the same name and in the same shape."""
    parameters = dict(network.named_parameters())
    fitting = [own for name, own in parameters.items() if name in weights and weights[name].shape == own.shape]
    return sum(own.numel() for own in fitting) / sum(own.numel() for own in parameters.values())


def _plain(weights: Checkpoint, options: TrainOptions) -> Checkpoint:
    return for_plain_input(weights) if options.legacy and can_be_legacy(weights) else weights


def _standard_architecture(weights: Checkpoint) -> Architecture | None:
    """Returns the standard YOLOX that has just these tensors, if there is one."""
    with suppress(UserError), torch.device("meta"):
        architecture = read_architecture(weights, "-f")
        network = architecture.build()
        if weights.weights.keys() <= network.state_dict().keys() and share_loaded(network, weights.weights) == 1:
            return architecture
    return None
