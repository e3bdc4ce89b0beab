"""Choosing the distillation losses that an Exp asks for and its teacher can serve."""

from collections.abc import Collection, Mapping, Sequence

from loguru import logger
from torch import nn

from yolox_distill.assembly.data import RunData
from yolox_distill.assembly.start import Start
from yolox_distill.assembly.teacher_size import downscaling
from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.features import keep_raw_maps
from yolox_distill.distill.methods import LAD, METHODS, method_weights
from yolox_distill.distill.teachers.ensemble import ForEachTeacher
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.model import DETECTION, TrainingModel

_NEVER = "Distillation would never run"
_CLASSES = "a teacher that knows the student's classes"

RecipeTable = Mapping[tuple[bool, str], Sequence[str]]

# By whether the teacher knows the student's classes, and how the student starts. docs/distillation.md has the figures.
DEFAULT_RECIPE: RecipeTable = {
    (True, "scratch"): ("objectness", "cwd", "backbone", LAD),
    (True, "pruned"): ("objectness", "cwd", "backbone", LAD),
    (True, "trained"): ("objectness", "cwd"),
    (False, "scratch"): ("backbone",),
    (False, "pruned"): (),
    (False, "trained"): (),
}


def with_distillation(
    exp: Exp,
    student: nn.Module,
    spec: NetworkSpec,
    teacher: BaseTeacher,
    default: RecipeTable | None,
    start: Start,
    data: RunData,
    *,
    strict: bool = True,
    on_raw_maps: Collection[str] = (),
) -> TrainingModel:
    """Returns the student together with the distillation losses that will run, and logs them.

    `default` is the table that chooses among the methods, or None where the user has named them. If `strict`, it
    stops where a teacher or a named method would go unused. The losses `on_raw_maps` are of a run that began before
    their maps were standardised, and go on as they were.
    """

    def refuse(cause: str, remedy: str) -> None:
        if strict:
            raise UserError(f"{cause}. {remedy}")
        logger.warning(f"{cause}. The run goes on as it began.")

    _check_settings(exp, teacher, data)
    shrunk = downscaling(exp)
    built = [_build(exp, spec, shrunk.spec(one.spec, spec) if shrunk else one.spec) for one in teacher.members]
    for loss in (loss for of_member in built for name, loss in of_member.items() if name in on_raw_maps):
        keep_raw_maps(loss)
    named = method_weights(exp.distill)
    methods = tuple(METHODS[name] for name in named if name != LAD)
    replaced = bool(methods) and not any(isinstance(loss, methods) for loss in built[0].values())
    lad = bool(named.get(LAD))
    is_named = default is None
    if default:
        cells = [default[index in teacher.predictors, start.kind] for index in range(len(built))]
        lad = not replaced and any(LAD in cell for cell in cells)
        if not replaced:
            built = [
                {name: loss for name, loss in of_member.items() if name in cell or name not in named}
                for of_member, cell in zip(built, cells, strict=True)
            ]
    elif (ignored := _not_built(named, built[0])) and (replaced or exp.was_overridden("distill")):
        refuse(
            f"distill names {', '.join(ignored)}, which the Exp's get_distill_losses() does not return",
            "Add super().get_distill_losses(student, teacher) to what it returns, or leave that out of distill.",
        )
    lad = lad if exp.lad is None else exp.lad
    losses, lacking = _for_all_teachers(built, teacher.predictors)
    if lad and not teacher.knows_every_class:
        lad, lacking[LAD] = False, _CLASSES
    detects = any(member.detects for member in teacher.members)
    if not (losses or lad or is_named or replaced):
        refuse(
            f"{_NEVER}: {teacher.name} lacks the student's classes, and the default recipe has no method by which "
            f"such a teacher helps a student {start}",
            "Use a detector trained on this data, distil its features with --distill backbone, or leave --teacher out."
            + " If it has the classes under other names or none, name them in teacher_classes." * detects,
        )
        return TrainingModel(student)
    if not (losses or lad or lacking):
        raise UserError(f"{_NEVER}: distill names no method with a weight above 0. Name one, or leave --teacher out.")
    left_out = [f"{name} needs {what}" for name, what in lacking.items()]
    naming = ", or name the teacher's classes in teacher_classes" * (_CLASSES in lacking.values() and detects)
    if not (losses or lad):
        raise UserError(f"{_NEVER}: {'; '.join(left_out)}. Choose another method, as in --distill pkd{naming}.")
    for name, what in lacking.items():
        # A loss of the user's own may bow out through `lacks`, and the default recipe takes what it can get.
        is_asked_for = is_named if name in named else what == _CLASSES
        if is_asked_for or (name == LAD and exp.lad):
            refuse(f"{name} needs {what}, so it would not run", f"Leave it out{naming}.")
    if not (is_named or replaced) and (spared := [name for name in named if not any(name in cell for cell in cells)]):
        left_out.append(f"{', '.join(spared)}, by the default recipe for this teacher and a student {start}")
    held = [name for name, loss in losses.items() if loss.gradient_ratio]
    if held and not exp.distill_share_interval:
        raise UserError(
            f"The weight of {held[0]} is adjusted every distill_share_interval steps, which is 0. Raise that, or "
            f"give it a weight, as in {held[0]}=1."
        )
    weights = {name: "adjusted" if name in held else f"{loss.loss_weight:g}" for name, loss in losses.items()}
    chosen = ", ".join([f"{name} (weight {weight})" for name, weight in weights.items()] + [LAD] * lad)
    logger.info(f"Distilling with {chosen}" + (f". Left out: {'; '.join(left_out)}" if left_out else ""))
    stands_in = bool(exp.unlabeled_dir) and teacher.knows_every_class
    model = TrainingModel(
        student, losses, teacher_assigns=lad, uses_pseudo_labels=stands_in, distill_share=exp.distill_share
    )
    if len(teacher.members) > 1 and (idle := _idle_teachers(teacher, model)):
        refuse(f"No method would learn from {idle[0]}", "Name one on features in --distill, such as pkd, or drop it.")
    return model


def _check_settings(exp: Exp, teacher: BaseTeacher, data: RunData) -> None:
    if not exp.distill_stop:
        raise UserError(f"{_NEVER}: distill_stop is 0. Raise it, or leave --teacher out.")
    if exp.distill_share and not exp.distill_share_interval:
        raise UserError("distill_share is adjusted every distill_share_interval steps, which is 0. Raise that.")
    if data.labelled:
        return
    if not teacher.knows_every_class:
        raise UserError(
            "Without labels, only the teacher's predictions can teach the student to detect. Use a teacher that knows "
            "all its classes, or add labels with --data PATH."
        )
    if exp.distill_stop < 1:
        raise UserError("distill_stop leaves the end of the run to the labels, and this run has none. Leave it out.")


def _not_built(named: Mapping[str, float], built: Mapping[str, DistillLoss]) -> list[str]:
    """Returns the named methods that are among the built losses neither by name nor by class."""
    wanted = [name for name, weight in named.items() if weight and name != LAD and name not in built]
    return [name for name in wanted if not any(isinstance(loss, METHODS[name]) for loss in built.values())]


def _idle_teachers(teacher: BaseTeacher, model: TrainingModel) -> list[str]:
    teaching = {index for loss in model.losses.values() if isinstance(loss, ForEachTeacher) for index in loss.by_index}
    teaching |= set(teacher.predictors if model.needs_teacher_head else ())
    return [member.name for index, member in enumerate(teacher.members) if index not in teaching]


def _for_all_teachers(
    built: Sequence[Mapping[str, DistillLoss]], predictors: Sequence[int]
) -> tuple[dict[str, DistillLoss], dict[str, str]]:
    """Returns the losses with a weight, and what those lack that no teacher can serve.

    Of several teachers, each gets a copy of the losses that read its feature maps.
    """
    copies: dict[str, dict[int, DistillLoss]] = {}
    lacking = {}
    for index, of_one_teacher in enumerate(built):
        for name, loss in of_one_teacher.items():
            lacks = _CLASSES if loss.needs_predictions and index not in predictors else loss.lacks
            if loss.loss_weight and lacks:
                lacking[name] = lacks
            elif loss.loss_weight:
                copies.setdefault(name, {})[index] = loss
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
        names = [f"{kind}_{index}" if kinds.count(kind) > 1 else kind for index, kind in enumerate(kinds)]
        built = dict(zip(names, built, strict=True))
    for name, loss in built.items():
        if not isinstance(loss, DistillLoss):
            raise UserError(f"get_distill_losses() gave a {type(loss).__name__} as {name!r}. Subclass DistillLoss.")
        if name == DETECTION or not str(name).isidentifier() or hasattr(nn.ModuleDict(), name):
            raise UserError(f"get_distill_losses() cannot call a loss {name!r}. Give it another plain name.")
    return built
