"""Choosing the distillation losses that an Exp asks for and its teacher can serve."""

from collections.abc import Mapping

from loguru import logger
from torch import nn

from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.ensemble import ForEachTeacher
from yolox_distill.distill.recipes import LAD, method_weights
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.model import DETECTION, TrainingModel
from yolox_distill.workflows.run_data import RunData
from yolox_distill.workflows.teachers import LoadedTeacher

_NEVER = "Distillation would never run"
_CLASSES = "a teacher that knows the student's classes"


def with_distillation(exp: Exp, student: nn.Module, spec: NetworkSpec, loaded: LoadedTeacher) -> TrainingModel:
    if not exp.distill_stop:
        raise UserError(f"{_NEVER}: distill_stop is 0. Raise it, or leave --teacher out.")
    if exp.distill_share and not exp.distill_share_interval:
        raise UserError("distill_share is adjusted every distill_share_interval steps, which is 0. Raise that.")
    losses, lacking = _for_all_teachers(exp, spec, loaded)
    lad = bool(method_weights(exp.distill).get(LAD)) if exp.lad is None else exp.lad
    if lad and not loaded.knows_every_class:
        lad, lacking[LAD] = False, _CLASSES
    if not (losses or lad or lacking):
        raise UserError(f"{_NEVER}: distill names no method with a weight above 0. Name one, or leave --teacher out.")
    left_out = [f"{name} needs {what}" for name, what in lacking.items()]
    if not (losses or lad):
        naming = ", or name the teacher's classes in teacher_classes" * (_CLASSES in lacking.values())
        raise UserError(f"{_NEVER}: {'; '.join(left_out)}. Choose another method, as in --distill pkd{naming}.")
    chosen = ", ".join([f"{name} (weight {loss.loss_weight:g})" for name, loss in losses.items()] + [LAD] * lad)
    logger.info(f"Distilling with {chosen}" + (f". Left out: {'; '.join(left_out)}" if left_out else ""))
    return TrainingModel(student, losses, teacher_assigns=lad, distill_share=exp.distill_share)


def check_supervision(exp: Exp, model: TrainingModel, data: RunData) -> None:
    """Refuses a run in which unlabelled images would teach nothing, or in which nothing would train the head."""
    if data.unlabeled and not model.losses:
        raise UserError("lad teaches nothing on unlabelled images. Add a method, as in --distill objectness,lad.")
    if data.labelled:
        return
    if not any(loss.needs_predictions for loss in model.losses.values()):
        raise UserError(
            "Without labels, only the teacher's predictions can teach the student to detect. Use a teacher that knows "
            "its classes, and a method such as objectness; or add labels with --data PATH."
        )
    if exp.distill_stop < 1 or exp.distill_share:
        setting = "distill_share" if exp.distill_share else "distill_stop"
        raise UserError(f"{setting} leaves a part to the labels, and this run has none. Leave it out.")


def _for_all_teachers(
    exp: Exp, student: NetworkSpec, loaded: LoadedTeacher
) -> tuple[dict[str, DistillLoss], dict[str, str]]:
    """The losses with a weight, and what those lack that no teacher can serve.

    Of several teachers, each gets a copy of the losses that read its feature maps.
    """
    copies: dict[str, dict[int, DistillLoss]] = {}
    lacking = {}
    for place, member in enumerate(loaded.members):
        for name, loss in _build(exp, student, member.teacher.spec).items():
            lacks = _CLASSES if loss.needs_predictions and place not in loaded.voters else loss.lacks
            if loss.loss_weight and lacks:
                lacking[name] = lacks
            elif loss.loss_weight:
                copies.setdefault(name, {})[place] = loss
    losses = {}
    for name, of_teacher in copies.items():
        first = next(iter(of_teacher.values()))
        losses[name] = ForEachTeacher(name, of_teacher) if len(loaded.members) > 1 and first.needs_features else first
    return losses, {name: what for name, what in lacking.items() if name not in losses}


def _build(exp: Exp, student: NetworkSpec, teacher: NetworkSpec) -> Mapping[str, DistillLoss]:
    built = exp.get_distill_losses(student, teacher)
    if not isinstance(built, Mapping | list | tuple):
        raise UserError(f"get_distill_losses() returned a {type(built).__name__}. Return a dict or a list of losses.")
    if not isinstance(built, Mapping):
        kinds = [type(loss).__name__ for loss in built]
        names = [f"{kind}_{place}" if kinds.count(kind) > 1 else kind for place, kind in enumerate(kinds)]
        built = dict(zip(names, built, strict=True))
    for name, loss in built.items():
        if not isinstance(loss, DistillLoss):
            raise UserError(f"get_distill_losses() gave a {type(loss).__name__} as {name!r}. Subclass DistillLoss.")
        if name == DETECTION or not str(name).isidentifier() or hasattr(nn.ModuleDict(), name):
            raise UserError(f"get_distill_losses() cannot call a loss {name!r}. Give it another plain name.")
    return built
