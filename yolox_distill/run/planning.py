"""Planning a run: opening and measuring its inputs once, and deciding everything about it from them."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from loguru import logger
from torch import nn

from yolox_distill.checkpoint.contents import Checkpoint, ModelInfo
from yolox_distill.config.options import TrainOptions
from yolox_distill.data.box_sizes import too_small_warning
from yolox_distill.data.loading.source import Size, fingerprint
from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError, naming_the_users_line
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.exp.base import architecture_in
from yolox_distill.exp.run_config import Layer, RunConfig
from yolox_distill.exporting.costs import parameter_count
from yolox_distill.exporting.targets import TARGETS
from yolox_distill.inputs.class_order import ClassProbe
from yolox_distill.inputs.datasets import evaluator_for
from yolox_distill.inputs.networks import build_network, refuse_ignored_shape, standard_architecture
from yolox_distill.inputs.teacher_check import Teachers, checked_teachers
from yolox_distill.inputs.teachers import (
    TeacherSource,
    build_teacher,
    open_teachers,
    refuse_guessed_names,
    teachers_hash,
    under_class_map,
)
from yolox_distill.models.network import describe
from yolox_distill.precision import Precision
from yolox_distill.progress import details
from yolox_distill.run import int8, methods, resume, sizes
from yolox_distill.run.data import RunData, open_run_data
from yolox_distill.run.plan import Methods, Plan, Start
from yolox_distill.run.start import StartWeights, Student, choose_start
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.trackers import check_installed


@dataclass(frozen=True)
class Run:
    """A plan, with what was opened to make it, so that building need not open it again."""

    plan: Plan
    config: RunConfig  # the plan's settings, with the Exp whose hooks are called
    options: TrainOptions
    precision: Precision
    world: World
    resumed: Checkpoint | None
    data: RunData
    evaluator: Evaluator
    student: nn.Module  # still without its start
    info: ModelInfo
    start_weights: StartWeights | None  # on rank 0 of a run that begins
    teacher: BaseTeacher | None
    offered_losses: Sequence[Mapping[str, DistillLoss]]  # for each teacher

    @property
    def teacher_eval_size(self) -> Size:
        return self.config.teacher_size or self.config.eval_size


@naming_the_users_line()
def plan_run(config: RunConfig, options: TrainOptions, world: World = ALONE) -> Run:
    """Returns the planned run. It writes no file."""
    _check_options(config, options, world)
    resumed = resume.find_resume_checkpoint(config.run_folder, options) if options.resume else None
    saved, precision = Plan.of(resumed), options.precision()
    config = with_activation(_with_seed_and_kept_settings(config, saved, world), options)
    precision.activate()
    ranks = f", on {world.size} ranks" * (world.size > 1)
    details.info(f"Training in {precision}, with seed {config.seed}{ranks}")

    # The teachers and the data
    torch.manual_seed(config.seed)  # Whatever a teacher leaves to chance is then the same on every rank and restart.
    float_self = int8.float_teacher(config, options, resumed)
    config, named = config.sharing_one_exp(), resume.with_moved_teachers(options, config.run_folder, saved)
    sources = float_self or open_teachers(config, named)
    data, config = open_run_data(config.after_hooks(), options, sources, resumed, saved)
    sources = under_class_map(sources, config, data.dataset)
    config = int8.with_length(config, data) if options.int8 else config
    # A run that goes on with its teacher keeps what it decided about it, and does not judge it again.
    taught = saved if saved and saved.teacher and saved.teacher["sha256"] == teachers_hash(sources) else None
    strict = not taught or options.allow_changes
    if strict and not (float_self or data.dataset or config.class_names):
        refuse_guessed_names(sources, data.classes)
    boxless = tuple(name for name in data.boxless_classes() if not taught or name in taught.boxless_classes)
    needed = [name not in boxless for name in data.classes]

    # The student, and the teachers measured at the size that they will run at
    torch.manual_seed(config.seed)  # Again, so that a teacher does not change the student's initial weights.
    student, spec, config = _build_student(config, sources, precision.device)
    info = ModelInfo(standard_architecture(config, student), data.classes, config.input_size, config.eval_size)
    teacher = build_teacher(sources, config, data.classes, precision.device, spec.strides, needed) if sources else None
    config = sizes.with_teacher_size(config, saved)
    images_at_once = config.batch_size // (world.size * options.accumulate)
    sizes.check_crops_and_tiles(config)
    # A dataset class of the user's does not tell the sizes of its training images.
    sized = data.tables[0] if data.labelled and not data.has_own_loader and data.tables[0].sizes.all() else data.val
    if small := too_small_warning(sized, config.eval_size):
        logger.warning(small)
    sizes.refuse_single_pixel_maps(config, images_at_once)
    evaluator = evaluator_for(config, data.val, data.dataset, images_at_once)
    probe = ClassProbe(data.dataset, evaluator, Precision(precision.device), needed) if data.dataset else None
    teachers = Teachers(teacher, sources)
    if teacher:
        must_find, predictors_only = strict and not float_self, bool(taught and not taught.teacher_orders)
        teachers, evaluator = checked_teachers(teachers, config, evaluator, probe, world, must_find, predictors_only)

    # The start, the learning rate and the methods
    start_weights = None
    if not resumed and world.is_main:  # On rank 0 alone, since another machine may have another cache, or be offline.
        fitted = Student(student, info.architecture, architecture_in(config))
        start_weights = choose_start(config, options, fitted, teachers, probe)
    start = saved.start if saved else world.gather(start_weights.start if start_weights else Start())[0]
    config = with_learning_rate(config, start)
    recipe, chosen, offered = methods.default_recipe(config, start, taught), Methods(), []
    if teacher := teachers.frozen:
        methods.check_settings(config, teacher, data)
        offered = methods.offered_losses(config, spec, teacher, saved)
        chosen = methods.choose_methods(config, offered, teacher, recipe, start, strict=strict)
    if data.unlabeled and not (chosen.names or chosen.uses_pseudo_labels):  # Only where it is not `strict`.
        logger.warning("The unlabelled images are left out too, since only a teacher can supervise them")
        data = replace(data, unlabeled=None)

    can_be_overtaken = bool(data.labelled and teacher and teacher.knows_every_class and teachers.ap is not None)
    # A student with another activation starts close to its teacher, and needs it to the end to get there.
    may_stop = methods.uses_default_recipe(config) and can_be_overtaken and not start.activation_change
    started_from = str(options.checkpoint.resolve()) if options.checkpoint else None
    plan = Plan(
        settings=config.values,
        own_settings={key: re.sub(r" at 0x[0-9a-fA-F]+", "", repr(one)) for key, one in config.own_values.items()},
        kept_settings=saved.kept_settings if saved else (),
        training_sizes=sizes.training_sizes(config),
        accumulate=options.accumulate,
        precision=precision.name,
        ranks=world.size,
        int8=options.int8,
        start=start,
        started_from=saved.started_from if saved and resume.continues_in(config.run_folder, resumed) else started_from,
        normalises_filters=normalises_filters(config, start) and (not saved or saved.normalises_filters),
        teacher={"path": teacher.name, "sha256": teachers_hash(sources)} if teacher else None,
        legacy_teacher=bool(teacher and options.legacy),
        teacher_ap=teachers.ap,
        teacher_orders=teachers.orders,
        boxless_classes=boxless,
        default_recipe=recipe,
        methods=chosen,
        standardised=methods.standardises(offered, chosen),
        learns_labels=not float_self,
        stops_when_overtaken=may_stop and (not taught or taught.stops_when_overtaken),
        train_data=data.fingerprint(),
        val_data=fingerprint(data.val),
        **data.record,
    )
    data.check_own_loader(config)
    if resumed and saved:
        resume.refuse_changes(saved, plan, data.dataset, resumed.path, options.allow_changes)
    opened = resumed, data, evaluator, student, info, start_weights, teacher, offered
    return Run(plan, config, options, precision, world, *opened)


def with_activation(config: RunConfig, options: TrainOptions) -> RunConfig:
    """Returns the configuration with the activation that --target asks for, if it asks for one."""
    wanted = TARGETS[options.target].activation if options.target else None
    # With --int8, the activation is the checkpoint's.
    if wanted and config.act != wanted and (options.int8 or config.is_overridden("act")):
        remedy = "Train it in float with this --target first" if options.int8 else "Leave act out, or --target"
        raise UserError(f"The target {options.target} takes {wanted}, and this network has {config.act}. {remedy}.")
    return config.with_values(Layer.OVERRIDE, act=wanted) if wanted else config


def with_learning_rate(config: RunConfig, start: Start) -> RunConfig:
    """Returns the configuration with the run's rate for one image in `basic_lr_per_img`.

    For a trained start, `fine_tune_lr_per_img` replaces an Exp's value, but as always not an override's.
    """
    if start.kind == "scratch" or config.fine_tune_lr_per_img is None:
        return config
    return config.with_values(Layer.COMMAND, basic_lr_per_img=config.fine_tune_lr_per_img)


def normalises_filters(config: RunConfig, start: Start) -> bool:
    """Returns whether trained weights are rescaled first. Other optimizers are tuned on weights as they are."""
    return start.kind != "scratch" and config.optimizer_name == "adamw" and not config.has_own("get_optimizer")


def _check_options(config: RunConfig, options: TrainOptions, world: World) -> None:
    check_installed(options.tracker)
    if options.legacy and not (options.teacher or options.checkpoint or options.int8):
        raise UserError("--legacy describes old weights. Pass them with --teacher or -c, or leave it out.")
    if config.batch_size % (world.size * options.accumulate):
        raise UserError(
            f"The batch of {config.batch_size} images does not divide into {world.size} devices × {options.accumulate} "
            "accumulated parts. -b is the whole batch of one optimizer step; make it a multiple of both."
        )


def _with_seed_and_kept_settings(config: RunConfig, saved: Plan | None, world: World) -> RunConfig:
    if saved:
        config = config.with_values(Layer.SAVED, **{key: saved.settings[key] for key in saved.kept_settings})
    drawn = saved.settings["seed"] if saved else secrets.randbelow(2**31)
    return config.replaced(seed=world.gather(drawn if config.seed is None else config.seed)[0])


def _build_student(
    config: RunConfig, sources: Sequence[TeacherSource], device: torch.device
) -> tuple[nn.Module, NetworkSpec, RunConfig]:
    student, classes = build_network(config).float(), config.num_classes
    if config.is_overridden("act"):
        refuse_ignored_shape(config, student)
    # A part that get_model() put in eval mode stays in it for the whole run.
    if not student.training:
        student.train()
    role = "Student" if sources else "Network"
    details.info(f"{role}: {parameter_count(student) / 1e6:.2f} M parameters, {classes} classes")
    spec = describe(student.to(device), config.input_size)
    if spec.num_classes != classes:
        raise UserError(
            f"get_model() built a network for {spec.num_classes} classes, and the data has {classes}. "
            "Give its head self.num_classes."
        )
    return student, spec, config.after_hooks()
