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


def with_distillation(exp: Exp, student: nn.Module, spec: NetworkSpec, loaded: LoadedTeacher) -> TrainingModel:
    if not exp.distill_stop:
        raise UserError(f"{_NEVER}: distill_stop is 0. Raise it, or leave --teacher out.")
    if exp.distill_share and not exp.distill_share_interval:
        raise UserError("distill_share is adjusted every distill_share_interval steps, which is 0. Raise that.")
    wanted = _for_all_teachers(exp, spec, loaded)
    wants_lad = exp.lad or bool(method_weights(exp.distill).get(LAD))
    if not (wanted or wants_lad):
        raise UserError(f"{_NEVER}: distill names no method with a weight above 0. Name one, or leave --teacher out.")

    served = loaded.knows_every_class
    losses = {name: loss for name, loss in wanted.items() if served or not loss.needs_predictions}
    lad = wants_lad and served
    left_out = ", ".join([name for name in wanted if name not in losses] + [LAD] * (wants_lad and not served))
    if not (losses or lad):
        raise UserError(
            f"{_NEVER}: {left_out} needs a teacher that knows the student's classes. "
            "Add a feature method, as in --distill cwd, or name the teacher's classes in teacher_classes."
        )
    chosen = ", ".join([f"{name} (weight {loss.loss_weight:g})" for name, loss in losses.items()] + [LAD] * lad)
    logger.info(f"Distilling with {chosen}" + (f"; left out, for want of the classes: {left_out}" if left_out else ""))
    if not served:
        logger.warning(
            "A teacher that never saw these classes can make the student worse. Fine-tune it on this data first "
            "(train with -c), or measure its effect with `yolox-distill compare`."
        )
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


def _for_all_teachers(exp: Exp, student: NetworkSpec, loaded: LoadedTeacher) -> dict[str, DistillLoss]:
    """The losses with a weight. Of several teachers, each gets a copy of those that read its feature maps."""
    copies: dict[str, dict[int, DistillLoss]] = {}
    for place, member in enumerate(loaded.members):
        for name, loss in _build(exp, student, member.teacher.spec).items():
            # Where no teacher votes, such a loss is kept so that it can be named as left out.
            if loss.loss_weight and (place in loaded.voters or not loaded.voters or not loss.needs_predictions):
                copies.setdefault(name, {})[place] = loss
    losses = {}
    for name, of_teacher in copies.items():
        first = next(iter(of_teacher.values()))
        losses[name] = ForEachTeacher(name, of_teacher) if len(loaded.members) > 1 and first.needs_features else first
    return losses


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
