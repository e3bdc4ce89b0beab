"""Choosing the distillation losses that an Exp asks for and its teacher can serve."""

from collections.abc import Mapping, Sequence

from loguru import logger
from torch import nn

from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.feature_losses import Standardise, keep_raw_maps
from yolox_distill.distill.methods import LAD, METHODS, method_weights
from yolox_distill.distill.teachers.ensemble import ForEachTeacher
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.errors import UserError
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.run.data import RunData
from yolox_distill.run.plan import DefaultRecipe, Methods, Plan, Start
from yolox_distill.run.sizes import downscaling
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.model import DETECTION

_NEVER = "Distillation would never run"
_CLASSES = "a teacher that knows the student's classes"

Losses = Mapping[str, DistillLoss]

# By how the student starts. docs/results.md has the figures.
_DEFAULT_RECIPES: dict[str, DefaultRecipe] = {
    "scratch": (("objectness", "cwd", "backbone", LAD), ("backbone",)),
    "pruned": (("objectness", "cwd", "backbone", LAD), ()),
    "trained": (("objectness", "cwd"), ()),
}


def uses_default_recipe(config: RunConfig) -> bool:
    """Returns whether the user has left the methods to us. A recipe that is named runs as it is."""
    return not (config.is_set("distill") or config.has_own("get_distill_losses"))


def default_recipe(config: RunConfig, start: Start, saved: Plan | None) -> DefaultRecipe | None:
    """Returns the recipe that chooses among the methods in `distill`, or None where the user has named them."""
    is_unchanged = saved and saved.settings["distill"] == config.distill and not config.is_overridden("distill")
    if saved and saved.default_recipe and is_unchanged:
        return saved.default_recipe
    # Another activation leaves as much to relearn as pruning does.
    return None if config.is_set("distill") else _DEFAULT_RECIPES["pruned" if start.activation_change else start.kind]


def offered_losses(config: RunConfig, spec: NetworkSpec, teacher: BaseTeacher, saved: Plan | None) -> list[Losses]:
    """Returns what the Exp's `get_distill_losses` gives for each teacher."""
    shrunk = downscaling(config)
    offered = [_build(config, spec, shrunk.spec(one.spec, spec) if shrunk else one.spec) for one in teacher.members]
    on_raw_maps = saved.methods.weights if saved and not saved.standardised else {}
    for loss in (loss for of_member in offered for name, loss in of_member.items() if name in on_raw_maps):
        keep_raw_maps(loss)
    return offered


def choose_methods(
    config: RunConfig,
    offered: Sequence[Losses],
    teacher: BaseTeacher,
    default: DefaultRecipe | None,
    start: Start,
    *,
    strict: bool,
) -> Methods:
    """Returns the methods that will run: those of the offered losses that the recipe has and a teacher can serve.

    If `strict`, it stops where a teacher or a named method would go unused.
    """

    def refuse(cause: str, remedy: str) -> None:
        if strict:
            raise UserError(f"{cause}. {remedy}")
        logger.warning(f"{cause}. The run goes on as it began.")

    named = method_weights(config.distill)
    methods = tuple(METHODS[name] for name in named if name != LAD)
    replaced = bool(methods) and not any(isinstance(loss, methods) for loss in offered[0].values())
    lad = bool(named.get(LAD))
    is_named = default is None
    if default:
        recipes = [default[index not in teacher.predictors] for index in range(len(offered))]
        lad = not replaced and any(LAD in recipe for recipe in recipes)
        if not replaced:
            offered = [
                {name: loss for name, loss in of_member.items() if name in recipe or name not in named}
                for of_member, recipe in zip(offered, recipes, strict=True)
            ]
    elif (ignored := _not_built(named, offered[0])) and (replaced or config.is_overridden("distill")):
        refuse(
            f"distill names {', '.join(ignored)}, which the Exp's get_distill_losses() does not return",
            "Add super().get_distill_losses(student, teacher) to what it returns, or leave that out of distill.",
        )
    lad = lad if config.lad is None else config.lad
    teachers, lacking = _serving_teachers(offered, teacher.predictors)
    losses = planned_losses(offered, teachers)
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
        return Methods()
    if not (losses or lad or lacking):
        raise UserError(f"{_NEVER}: distill names no method with a weight above 0. Name one, or leave --teacher out.")
    left_out = [f"{name} needs {what}" for name, what in lacking.items()]
    naming = ", or name the teacher's classes in teacher_classes" * (_CLASSES in lacking.values() and detects)
    if not (losses or lad):
        raise UserError(f"{_NEVER}: {'; '.join(left_out)}. Choose another method, as in --distill pkd{naming}.")
    for name, what in lacking.items():
        # A loss of the user's own may bow out through `lacks`, and the default recipe takes what it can get.
        is_asked_for = is_named if name in named else what == _CLASSES
        if is_asked_for or (name == LAD and config.lad):
            refuse(f"{name} needs {what}, so it would not run", f"Leave it out{naming}.")
    if not (is_named or replaced) and (
        spared := [name for name in named if not any(name in recipe for recipe in recipes)]
    ):
        left_out.append(f"{', '.join(spared)}, by the default recipe for this teacher and a student {start}")
    held = [name for name, loss in losses.items() if loss.gradient_ratio]
    if held and not config.distill_share_interval:
        raise UserError(
            f"The weight of {held[0]} is adjusted every distill_share_interval steps, which is 0. Raise that, or "
            f"give it a weight, as in {held[0]}=1."
        )
    uses_pseudo_labels = bool(config.unlabeled_dir) and teacher.knows_every_class
    reads_predictions = lad or uses_pseudo_labels or any(loss.needs_predictions for loss in losses.values())
    if len(offered) > 1 and (idle := _idle_teachers(teacher, losses, reads_predictions)):
        refuse(f"No method would learn from {idle[0]}", "Name one on features in --distill, such as pkd, or drop it.")
    weights = {name: float(loss.loss_weight) for name, loss in losses.items()}
    return Methods(weights, teachers, tuple(held), lad, uses_pseudo_labels, tuple(left_out))


def planned_losses(offered: Sequence[Losses], teachers: Mapping[str, Sequence[int]]) -> dict[str, DistillLoss]:
    """Returns the losses that these teachers serve. Of several teachers, each has its copy of a loss on features."""
    losses: dict[str, DistillLoss] = {}
    for name, indices in teachers.items():
        first, copies = offered[indices[0]][name], {index: offered[index][name] for index in indices}
        losses[name] = ForEachTeacher(name, copies) if len(offered) > 1 and first.needs_features else first
    return losses


def standardises(offered: Sequence[Losses], methods: Methods) -> bool:
    """Returns whether any of the methods standardises its feature maps."""
    layers = nn.ModuleDict(planned_losses(offered, methods.teachers)).modules()
    return any(isinstance(layer, Standardise) and layer.enabled for layer in layers)


def check_settings(config: RunConfig, teacher: BaseTeacher, data: RunData) -> None:
    """Stops at settings under which this teacher could not teach."""
    if not config.distill_stop:
        raise UserError(f"{_NEVER}: distill_stop is 0. Raise it, or leave --teacher out.")
    if config.distill_share and not config.distill_share_interval:
        raise UserError("distill_share is adjusted every distill_share_interval steps, which is 0. Raise that.")
    if data.labelled:
        return
    if not teacher.knows_every_class:
        raise UserError(
            "Without labels, only the teacher's predictions can teach the student to detect. Use a teacher that knows "
            "all its classes, or add labels with --data PATH."
        )
    if config.distill_stop < 1:
        raise UserError("distill_stop leaves the end of the run to the labels, and this run has none. Leave it out.")


def _not_built(named: Mapping[str, float], built: Losses) -> list[str]:
    """Returns the named methods that are among the built losses neither by name nor by class."""
    wanted = [name for name, weight in named.items() if weight and name != LAD and name not in built]
    return [name for name in wanted if not any(isinstance(loss, METHODS[name]) for loss in built.values())]


def _idle_teachers(teacher: BaseTeacher, losses: Losses, reads_predictions: bool) -> list[str]:
    teaching = {index for loss in losses.values() if isinstance(loss, ForEachTeacher) for index in loss.by_index}
    teaching |= set(teacher.predictors if reads_predictions else ())
    return [member.name for index, member in enumerate(teacher.members) if index not in teaching]


def _serving_teachers(
    offered: Sequence[Losses], predictors: Sequence[int]
) -> tuple[dict[str, tuple[int, ...]], dict[str, str]]:
    """Returns the teachers that can serve each loss with a weight, and what the losses lack that none can."""
    teachers, lacking = dict[str, tuple[int, ...]](), {}
    for index, of_one_teacher in enumerate(offered):
        for name, loss in of_one_teacher.items():
            lacks = _CLASSES if loss.needs_predictions and index not in predictors else loss.lacks
            if loss.loss_weight and lacks:
                lacking[name] = lacks
            elif loss.loss_weight:
                teachers[name] = (*teachers.get(name, ()), index)
    return teachers, {name: what for name, what in lacking.items() if name not in teachers}


def _build(config: RunConfig, student: NetworkSpec, teacher: NetworkSpec) -> Losses:
    built = config.exp().get_distill_losses(student, teacher)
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
