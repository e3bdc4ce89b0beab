"""Choosing the weights that a student starts from."""

import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from loguru import logger
from torch import nn

from yolox_distill.checkpoint.contents import CLASS_OUTPUTS, Checkpoint, load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.checkpoint.releases import ARCHITECTURES
from yolox_distill.checkpoint.weights import can_be_legacy, for_plain_input, read_architecture
from yolox_distill.config.options import TrainOptions
from yolox_distill.errors import UserError
from yolox_distill.evaluators.scores import NEAR_ZERO_AP
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.inputs.class_order import ClassProbe
from yolox_distill.inputs.datasets import runs_on_sample
from yolox_distill.inputs.teacher_check import Teachers
from yolox_distill.models.network import Architecture
from yolox_distill.models.pruning import can_prune, shape_of
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.release_names import named_release
from yolox_distill.run.plan import Start
from yolox_distill.text import listed

_LEAST_SHARE_LOADED = 0.5  # of a custom network, whose own layers may start afresh
_BOTTLENECK = re.compile(r"\.m\.\d+\.")


class Misfit(UserError):
    """The weights that are asked for cannot be this network's start."""


@dataclass(frozen=True)
class StartWeights:
    """A start with its tensors."""

    start: Start
    weights: Checkpoint
    architecture: Architecture | None  # None unless they are a standard YOLOX's
    records_activation: bool  # Tensors show none, so the file, a release's name or a teacher's Exp must tell it.


@dataclass(frozen=True)
class Student:
    """The network that a start must fit. A custom one has no `architecture`, and cannot be pruned."""

    network: nn.Module
    architecture: Architecture | None
    base: Architecture  # the standard network of its Exp's settings

    def start_from(self, name: str, weights: Checkpoint, sha256: str, given: Architecture | None) -> StartWeights:
        """Returns the start from these weights: pruned out of them if they are larger, else as they are.

        `given` is their architecture, where more than the file tells it.
        """
        records_activation = bool(given or weights.info.architecture or named_release(name))
        own, given = self.architecture, given or _standard_architecture(weights)
        start = Start("trained", name, sha256)
        if own and given and can_prune(given, own) and shape_of(given) != shape_of(own):
            start = Start("pruned", name, sha256)
        # Any other file is taken to have the network's own activation, but is run with SiLU to be pruned.
        if own and given and given.act != own.act and (records_activation or start.kind == "pruned"):
            start = replace(start, activation_change=(given.act, own.act))
        return StartWeights(start, weights, given, records_activation)

    def misfit(self, offer: StartWeights) -> str | None:
        """Returns why the start cannot be used, if so. Only class outputs and custom layers may go unloaded."""
        if offer.start.kind == "pruned":
            return None
        saved, own = offer.weights.weights, dict(self.network.named_parameters())
        share = share_loaded(self.network, saved)
        if share < _LEAST_SHARE_LOADED:
            return f"it is smaller or of another kind, and holds only {share:.0%} of the network's weights"
        unloaded = [name for name in own if name not in saved or saved[name].shape != own[name].shape]
        unloaded = [name for name in unloaded if not name.startswith(CLASS_OUTPUTS)]
        if unloaded and not self.architecture:
            with torch.device("meta"):
                standard = self.base.build().state_dict()
            unloaded = [name for name in unloaded if name in standard and standard[name].shape == own[name].shape]
        if unloaded:
            return f"it does not fit the network's {listed(unloaded, 2)}"
        if any(name not in own and _BOTTLENECK.sub(".m.0.", name) in own for name in saved):
            return "it is deeper than the network, and only standard networks can be pruned"
        return None

    def require(self, offer: StartWeights, remedy: str) -> None:
        if misfit := self.misfit(offer):
            own, given = (f" ({shape})" if shape else "" for shape in (self.architecture, offer.architecture))
            raise Misfit(f"The network{own} cannot start from {offer.start.name}{given}: {misfit}. {remedy}")


def choose_start(
    config: RunConfig, options: TrainOptions, student: Student, teachers: Teachers, probe: ClassProbe | None
) -> StartWeights | None:
    """Returns the weights to start from, or None for scratch.

    The order is: -c; a teacher with another activation; `pretrained` as it is; a larger teacher, pruned; `pretrained`,
    pruned. A user who sets `pretrained` to None asks for scratch, so no teacher's weights are taken then.

    It stops if the start that is asked for cannot be used, even where a teacher could take its place: the run
    without that teacher, against which this one is judged, would have none.
    """
    if options.checkpoint:
        name, weights = str(options.checkpoint), load_checkpoint(options.checkpoint)
        sha256 = file_hash(weights.path)
        as_teacher = (one.architecture for one in teachers.sources if one.sha256 == sha256)
        offer = student.start_from(name, _plain(name, weights, options), sha256, next(as_teacher, None))
        student.require(offer, "Give the Exp its depth and width or smaller ones, or pass it as --teacher, not -c.")
        return _in_shown_order(offer, student, probe)
    if config.pretrained is None and config.is_set("pretrained"):
        return None
    pretrained = _pretrained(config.pretrained, config, student) if config.pretrained else None
    offers = _teachers_weights(teachers, options, student)

    # Another activation is learnt soonest from weights that know the task already.
    changing = (offer for offer, knows_classes in offers if knows_classes and offer.start.activation_change)
    has_own_activation = pretrained and pretrained.records_activation and not pretrained.start.activation_change
    if not has_own_activation and (from_teacher := next(changing, None)):
        return from_teacher
    if config.pretrained is None:
        return None
    if pretrained and pretrained.start.kind == "trained":
        return _in_shown_order(pretrained, student, probe)
    for offer, knows_classes in offers:
        # A teacher that began from scratch, or has the other kind of convolution, passes on less than COCO does.
        was_fine_tuned = offer.weights.contents.get("run", {}).get("fine_tuning", True)
        assert offer.architecture and student.architecture
        same_kind = offer.architecture.depthwise == student.architecture.depthwise
        if knows_classes and was_fine_tuned and same_kind and offer.start.kind == "pruned":
            return offer
    return _in_shown_order(pretrained, student, probe) if pretrained else next((offer for offer, _ in offers), None)


def _teachers_weights(teachers: Teachers, options: TrainOptions, student: Student) -> list[tuple[StartWeights, bool]]:
    """Returns the start that each fitting teacher would give, and whether that teacher knows the classes."""
    offers, finds_nothing = [], teachers.ap is not None and teachers.ap < NEAR_ZERO_AP
    for source, member in zip(teachers.sources, teachers.frozen.members if teachers.frozen else (), strict=True):
        if not (source.checkpoint and source.architecture) or (member.knows_every_class and finds_nothing):
            continue
        named = replace(source.checkpoint.info, classes=tuple(name or "" for name in source.classes or ()) or None)
        weights = _plain(source.name, replace(source.checkpoint, info=named), options)
        offer = student.start_from(source.name, weights, source.sha256, source.architecture)
        if student.architecture and not student.misfit(offer):
            offers.append((offer, member.knows_every_class))
    return offers


def _pretrained(name: str, config: RunConfig, student: Student) -> StartWeights | None:
    """Returns the start that `pretrained` names, or None on the generated sample."""
    if named_release(name) and runs_on_sample(config) and not config.is_overridden("pretrained"):
        logger.info(f"The generated sample does without {name}, so nothing is downloaded")
        return None
    try:
        weights = load_checkpoint(name)
    except UserError as error:
        cause = error if named_release(name) else f"pretrained names a release or a file. {error}"
        raise UserError(f"{cause}\nTo train from scratch instead, set pretrained None.") from None
    offer, own = student.start_from(name, weights, file_hash(weights.path), None), student.architecture
    larger = (release for release, given in ARCHITECTURES.items() if own and can_prune(given, own))
    other = next(larger, "to weights of this network")
    student.require(offer, f"Set pretrained {other}, or pretrained None to train from scratch.")
    return offer


def _in_shown_order(offer: StartWeights, student: Student, probe: ClassProbe | None) -> StartWeights:
    """Returns the start with its nameless class outputs named as the data shows. The others start anew."""
    start, weights = offer.start, offer.weights
    orders = probe.usual_orders(weights.class_count or 0) if probe and not weights.info.classes else []
    if not (probe and orders):
        return offer
    with random_state_kept(probe.precision.device):
        network = offer.architecture.build() if offer.architecture else deepcopy(student.network)
        if share_loaded(network, weights.weights) < 1:
            return offer
        network.load_state_dict(weights.weights, strict=False)
        labels = probe.read(network.to(probe.precision.device).eval(), len(orders[0]), orders).labels
    if labels == list(range(len(probe.classes))):
        return offer
    names = probe.names(labels)
    logger.info(f"{start.name} names no classes. Its outputs are taken as: {listed([n or '(none)' for n in names])}")
    named = replace(weights, info=replace(weights.info, classes=names))
    return replace(offer, start=replace(start, classes=names), weights=named)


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
