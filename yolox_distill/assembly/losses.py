"""Choosing the distillation losses that an Exp asks for and its teacher can serve."""

from collections.abc import Mapping, Sequence

from loguru import logger
from torch import nn

from yolox_distill.assembly.teachers import LoadedTeacher
from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.methods import LAD, METHODS, method_weights
from yolox_distill.distill.teachers.ensemble import ForEachTeacher
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.model import DETECTION, TrainingModel

_NEVER = "Distillation would never run"
_CLASSES = "a teacher that knows the student's classes"


def with_distillation(
    exp: Exp, student: nn.Module, spec: NetworkSpec, loaded: LoadedTeacher, fine_tuning: bool
) -> TrainingModel:
    if not exp.distill_stop:
        raise UserError(f"{_NEVER}: distill_stop is 0. Raise it, or leave --teacher out.")
    if exp.distill_share and not exp.distill_share_interval:
        raise UserError("distill_share is adjusted every distill_share_interval steps, which is 0. Raise that.")
    built = [_build(exp, spec, member.teacher.spec) for member in loaded.members]
    if _has_default_recipe(exp):
        for place, of_one_teacher in enumerate(built):
            _fit_default_recipe(of_one_teacher, place in loaded.voters, fine_tuning)
    losses, lacking = _for_all_teachers(built, loaded.voters)
    lad = _wants_lad(exp, built[0], fine_tuning)
    if lad and not loaded.knows_every_class:
        lad, lacking[LAD] = False, _CLASSES
    if not (losses or lad or lacking):
        raise UserError(f"{_NEVER}: distill names no method with a weight above 0. Name one, or leave --teacher out.")
    left_out = [f"{name} needs {what}" for name, what in lacking.items()]
    if not (losses or lad):
        naming = ", or name the teacher's classes in teacher_classes" * (
            _CLASSES in lacking.values() and loaded.teacher.detects
        )
        raise UserError(f"{_NEVER}: {'; '.join(left_out)}. Choose another method, as in --distill pkd{naming}.")
    chosen = ", ".join([f"{name} (weight {loss.loss_weight:g})" for name, loss in losses.items()] + [LAD] * lad)
    logger.info(f"Distilling with {chosen}" + (f". Left out: {'; '.join(left_out)}" if left_out else ""))
    stands_in = bool(exp.unlabeled_dir) and loaded.knows_every_class
    model = TrainingModel(
        student, losses, teacher_assigns=lad, teacher_stands_in=stands_in, distill_share=exp.distill_share
    )
    _check_that_each_teaches(loaded, model)
    return model


def check_that_the_teacher_suffices(exp: Exp, loaded: LoadedTeacher) -> None:
    """For a run without labels."""
    if not loaded.knows_every_class:
        raise UserError(
            "Without labels, only the teacher's predictions can teach the student to detect. Use a teacher that knows "
            "all its classes, or add labels with --data PATH."
        )
    if exp.distill_stop < 1:
        raise UserError("distill_stop leaves the end of the run to the labels, and this run has none. Leave it out.")


def _has_default_recipe(exp: Exp) -> bool:
    """A recipe that the user names runs as it is."""
    return exp.distill == Exp.distill and not exp.was_overridden("distill")


def _fit_default_recipe(losses: Mapping[str, DistillLoss], knows_classes: bool, fine_tuning: bool) -> None:
    """Two things did harm: the neck of a teacher of other classes, and hints to a backbone that is already trained."""
    if not {"cwd", "backbone"} <= losses.keys() or losses["backbone"].lacks:
        return
    if not knows_classes:
        losses["cwd"].lacks = f"{_CLASSES}, unless --distill names it"
    elif fine_tuning:
        losses["backbone"].lacks = "a student that starts untrained, unless --distill names it"


def _wants_lad(exp: Exp, built: Mapping[str, DistillLoss], fine_tuning: bool) -> bool:
    """The default recipe's lad is not for a trained student, nor for an Exp that returns other losses in its place."""
    recipe = method_weights(exp.distill)
    methods = tuple(METHODS[name] for name in recipe if name != LAD)
    replaced = bool(methods) and not any(isinstance(loss, methods) for loss in built.values())
    if replaced and not _has_default_recipe(exp):
        logger.warning(
            "The Exp's get_distill_losses() returns none of the methods that distill names, so they do not run"
        )
    if exp.lad is not None:
        return exp.lad
    return not (replaced or fine_tuning) if _has_default_recipe(exp) else bool(recipe.get(LAD))


def _check_that_each_teaches(loaded: LoadedTeacher, model: TrainingModel) -> None:
    teaching = {place for loss in model.losses.values() if isinstance(loss, ForEachTeacher) for place in loss.by_place}
    teaching |= set(loaded.voters if model.needs_teacher_head else ())
    idle = [member.name for place, member in enumerate(loaded.members) if place not in teaching]
    if idle and len(loaded.members) > 1:
        raise UserError(f"No method would learn from {idle[0]}. Add one on features, such as pkd, or leave it out.")


def _for_all_teachers(
    built: Sequence[Mapping[str, DistillLoss]], voters: Sequence[int]
) -> tuple[dict[str, DistillLoss], dict[str, str]]:
    """The losses with a weight, and what those lack that no teacher can serve.

    Of several teachers, each gets a copy of the losses that read its feature maps.
    """
    copies: dict[str, dict[int, DistillLoss]] = {}
    lacking = {}
    for place, of_one_teacher in enumerate(built):
        for name, loss in of_one_teacher.items():
            lacks = _CLASSES if loss.needs_predictions and place not in voters else loss.lacks
            if loss.loss_weight and lacks:
                lacking[name] = lacks
            elif loss.loss_weight:
                copies.setdefault(name, {})[place] = loss
    losses = {}
    for name, of_teacher in copies.items():
        first = next(iter(of_teacher.values()))
        losses[name] = ForEachTeacher(name, of_teacher) if len(built) > 1 and first.needs_features else first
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
