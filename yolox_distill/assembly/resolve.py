"""Settling everything about a run once: its seed, classes, sizes, start, learning rate and methods."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from loguru import logger
from torch import nn

from yolox_distill.assembly import first_release, int8_training, parts
from yolox_distill.assembly.class_order import ClassProbe
from yolox_distill.assembly.data import RunData, build_loader, open_run_data
from yolox_distill.assembly.datasets import image_reader
from yolox_distill.assembly.losses import DEFAULT_RECIPE, with_distillation
from yolox_distill.assembly.networks import build_network, standard_architecture
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.parts import run_folder
from yolox_distill.assembly.resume import (
    continues_in,
    find_resume_checkpoint,
    recorded_settings,
    refuse_changes,
    with_moved_teachers,
)
from yolox_distill.assembly.start import Start, Student, choose_start
from yolox_distill.assembly.teacher_check import FINDS_NOTHING, check_teacher, shown_orders
from yolox_distill.assembly.teacher_size import downscaling, settle_teacher_size
from yolox_distill.assembly.teachers import (
    build_teacher,
    in_orders,
    open_teachers,
    refuse_guessed_names,
    teachers_hash,
    under_class_map,
)
from yolox_distill.checkpoint.contents import Checkpoint, ModelInfo
from yolox_distill.data.loading.loader import BatchLoader
from yolox_distill.data.loading.source import Size, fingerprint
from yolox_distill.distill.features import Standardise
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator, against_teacher
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy, has_own
from yolox_distill.exp.settings import is_set_by_user, setting
from yolox_distill.inference.latency import parameter_count
from yolox_distill.models.network import Architecture, describe
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.model import TrainingModel
from yolox_distill.training.schedule import Schedule
from yolox_distill.training.trackers import check_installed
from yolox_distill.user_code import naming_the_users_line


@dataclass(frozen=True)
class Plan:
    """A run with nothing left to decide. Its student has not been given its weights yet."""

    exp: Exp  # a copy, with all that it left to the run filled in
    options: TrainOptions
    precision: Precision
    world: World
    resumed: Checkpoint | None
    start: Start
    data: RunData
    model: TrainingModel
    info: ModelInfo
    teacher: BaseTeacher | None
    teacher_ap: float | None
    teacher_test_size: Size
    loader: BatchLoader
    schedule: Schedule
    evaluator: Evaluator
    record: dict[str, Any]  # how the run is made, in plain values, as its checkpoints hold it

    @property
    def normalises_filters(self) -> bool:
        """Whether trained weights are brought to one scale first. Other optimizers are tuned on weights as they are."""
        is_new = not first_release.is_first_release(self.record)
        return (
            is_new
            and self.start.kind != "scratch"
            and self.exp.optimizer_name == "adamw"
            and not has_own(self.exp, "get_optimizer")
        )

    @property
    def stops_when_overtaken(self) -> bool:
        """Whether distillation ends once the student is the better network."""
        return bool(self.record["stops_when_overtaken"])


@naming_the_users_line()
def resolve(exp: Exp, options: TrainOptions, world: World = ALONE, like: Mapping[str, Any] | None = None) -> Plan:
    """Returns the plan of a run, and logs what it chose. It writes no file, and leaves `exp` as it was.

    `like` is the record of a run whose release's defaults this one must share, as a resumed run shares its own.
    """
    exp = checked_copy(exp)
    check_installed(options.tracker)
    precision = options.precision()
    if options.legacy and not (options.teacher or options.checkpoint):
        raise UserError("--legacy describes old weights. Pass them with --teacher or -c, or leave it out.")
    images_at_once = _images_at_once(exp.batch_size, world.size, options.accumulate)
    resumed = find_resume_checkpoint(run_folder(exp), options) if options.resume else None
    saved = resumed.contents["run"] if resumed and resumed.is_ours else {}
    if resumed:
        int8_training.check_resumable(resumed, options)
    is_old = first_release.is_first_release(saved or like or {})
    if is_old:
        first_release.restore_defaults(exp, saved or like or {})
    else:
        parts.follow_input_size(exp)
    if exp.seed is None:
        exp.seed = saved["settings"]["seed"] if saved else secrets.randbelow(2**31)
    seed = exp.seed = world.gather(exp.seed)[0]
    precision.activate()
    logger.info(f"Training in {precision}, with seed {seed}" + (f", on {world.size} ranks" if world.size > 1 else ""))

    torch.manual_seed(seed)  # Whatever a teacher leaves to chance is then the same on every rank and restart.
    named = with_moved_teachers(options, run_folder(exp), saved)
    sources = int8_training.float_self(exp, named) if options.teaches_itself else open_teachers(exp, named)
    data = open_run_data(exp, options, sources, resumed, saved or like)
    if options.int8:
        int8_training.fit_length(exp, data)
    sources = under_class_map(sources, exp, data.dataset)
    # A run that an earlier release began keeps the use that it made of its teacher, so that it stays the same run.
    strict = not (is_old or _was_taught_by_earlier_rules(saved, teachers_hash(sources)))
    if data.dataset:
        logger.info(data.dataset.summary())
    elif strict and not (exp.class_names or options.teaches_itself):
        refuse_guessed_names(sources, data.classes)
    logger.info(f"Sizes in px: {parts.describe_sizes(exp)}")
    if images_at_once == 1 and min(parts.training_sizes(exp)) == (32, 32) and len(parts.training_sizes(exp)) > 1:
        raise UserError("BatchNorm cannot train on one image of 32x32 px. Raise -b, or the sizes in random_size.")
    evaluator = parts.evaluator(exp, data.val, images_at_once, image_reader(data.dataset))

    torch.manual_seed(seed)  # Again, so that a teacher does not change the student's initial weights.
    student, spec, info = _build_student(exp, data.classes, precision.device)
    needed = _classes_with_boxes(data) if strict else [True] * len(data.classes)
    teacher = build_teacher(sources, exp, data.classes, precision.device, spec.strides, needed) if sources else None
    default = (
        first_release.default_recipe(exp) if is_old else None if is_set_by_user(exp, "distill") else DEFAULT_RECIPE
    )
    # A recipe that is named runs as it is.
    is_default = default is DEFAULT_RECIPE and not has_own(exp, "get_distill_losses")
    settle_teacher_size(exp, sources, teacher, saved, may_choose=is_default and not data.has_own_loader)
    teacher_ap, float32 = None, Precision(precision.device)
    for_teacher = replace(evaluator, size=setting(exp, "teacher_size") or evaluator.size)
    orders, must_find = {}, strict and not options.teaches_itself
    with random_state_kept(precision.device):
        if teacher:
            if data.dataset and world.is_main:
                teacher_probe = ClassProbe(data.dataset, for_teacher, float32, needed)
                orders = shown_orders(teacher, sources, teacher_probe, predictors_only=not strict)
            orders = world.gather(orders)[0]
            teacher, sources = in_orders(teacher, sources, orders, data.classes)
        if teacher and data.dataset:
            images = exp.teacher_check_images if world.is_main else 0
            teacher_ap = world.gather(check_teacher(teacher, for_teacher, float32, images, must_find))[0]
        elif teacher and teacher.knows_every_class:
            evaluator = replace(against_teacher(for_teacher, teacher.predict, float32, world), size=evaluator.size)
            if must_find and exp.teacher_check_images and not len(evaluator.annotations.labels):
                raise UserError(
                    f"The teacher finds nothing on the held-out images, so it cannot teach. {FINDS_NOTHING}"
                )

    if resumed:
        start = Start.of_record(saved)
    elif is_old and not options.checkpoint:
        start = Start()
    else:
        # On rank 0 alone, since another machine may have another cache, or be offline.
        base = Architecture(exp.depth, exp.width, exp.depthwise, len(data.classes))
        fitted = Student(student, info.architecture, base)
        probe = ClassProbe(data.dataset, evaluator, float32, needed) if data.dataset else None
        start = choose_start(exp, options, fitted, sources, teacher, teacher_ap, probe) if world.is_main else Start()
        chosen = world.gather(start.as_record())[0]
        start = start if world.is_main else Start(**chosen)
    _settle_learning_rate(exp, start)
    if saved or not resumed:
        logger.info(
            f"The student starts {start}, with a peak learning rate of {exp.basic_lr_per_img * exp.batch_size:g}"
        )
    if teacher:
        earlier = saved or like or {}
        on_raw_maps = () if earlier.get("standardised") else earlier.get("losses", ())
        model = with_distillation(
            exp, student, spec, teacher, default, start, data, strict=strict, on_raw_maps=on_raw_maps
        )
    else:
        model = TrainingModel(student)
    model.learns_labels, model.downscaling = not options.teaches_itself, downscaling(exp)
    if data.unlabeled and not model.distils:  # Only where it is not `strict`.
        logger.warning("The unlabelled images are left out too, since only a teacher can supervise them")
        data = replace(data, unlabeled=None)
    loader, schedule = build_loader(exp, data, seed, precision.device, world)

    stops = bool(is_default and data.labelled and teacher and teacher.knows_every_class and teacher_ap is not None)
    started_from = str(options.checkpoint.resolve()) if options.checkpoint else None
    record = recorded_settings(exp) | {
        "accumulate": options.accumulate,
        "precision": precision.name,
        "ranks": world.size,
        "started_from": saved["started_from"] if continues_in(run_folder(exp), resumed) else started_from,
        "fine_tuning": start.kind != "scratch",
        **({} if is_old else {"start": start.as_record()}),
        "stops_when_overtaken": stops,
        **({"int8": True} if options.int8 else {}),
        "legacy_teacher": bool(teacher and options.legacy),
        "teacher": {"path": teacher.name, "sha256": teachers_hash(sources)} if teacher else None,
        **({"teacher_orders": orders} if teacher and strict else {}),
        "losses": {name: float(loss.loss_weight) for name, loss in model.losses.items()},
        "standardised": any(isinstance(layer, Standardise) and layer.enabled for layer in model.distill.modules()),
        "train_data": loader.fingerprint(),
        "val_data": fingerprint(data.val),
        **data.record,
    }
    if resumed and saved:
        if is_old and data.dataset and data.dataset.has_new_corrections:
            saved = first_release.with_corrected_data(saved, record)
        refuse_changes(saved, record, resumed.path, options.allow_changes)
    return Plan(
        exp=exp,
        options=options,
        precision=precision,
        world=world,
        resumed=resumed,
        start=start,
        data=data,
        model=model,
        info=info,
        teacher=teacher,
        teacher_ap=teacher_ap,
        teacher_test_size=for_teacher.size,
        loader=loader,
        schedule=schedule,
        evaluator=evaluator,
        record=record,
    )


def _was_taught_by_earlier_rules(record: Mapping[str, Any], sha256: str) -> bool:
    """Returns whether the record is of a run with this teacher, begun before teachers had to prove of use."""
    return bool(record.get("teacher")) and record["teacher"]["sha256"] == sha256 and "teacher_orders" not in record


def _classes_with_boxes(data: RunData) -> list[bool]:
    """Returns which classes the labels hold, or all where those cannot be counted. Only they need a teacher."""
    if data.has_own_loader or not data.dataset:
        return [True] * len(data.classes)
    table = data.labelled.for_training()[0] if data.labelled else data.val
    return [bool(count) for count in np.bincount(table.labels[table.learnt], minlength=len(data.classes))]


def _settle_learning_rate(exp: Exp, start: Start) -> None:
    if start.kind != "scratch" and exp.fine_tune_lr_per_img and not exp.was_overridden("basic_lr_per_img"):
        exp.basic_lr_per_img = exp.fine_tune_lr_per_img


def _images_at_once(batch_size: int, ranks: int, accumulate: int) -> int:
    if accumulate < 1 or batch_size % (ranks * accumulate):
        raise UserError(
            f"The batch of {batch_size} images does not divide into {ranks} devices × {accumulate} accumulated parts. "
            "-b is the whole batch of one optimizer step; make it a multiple of both."
        )
    return batch_size // (ranks * accumulate)


def _build_student(
    exp: Exp, classes: tuple[str, ...], device: torch.device
) -> tuple[nn.Module, NetworkSpec, ModelInfo]:
    student = build_network(exp).float()
    # A part that get_model() put in eval mode stays in it for the whole run.
    if not student.training:
        student.train()
    logger.info(f"Student: {parameter_count(student) / 1e6:.2f} M parameters, {len(classes)} classes")
    info = ModelInfo(standard_architecture(exp, student), classes, exp.input_size, exp.test_size or exp.input_size)
    spec = describe(student.to(device), exp.input_size)
    if spec.num_classes != len(classes):
        raise UserError(
            f"get_model() built a network for {spec.num_classes} classes, and the data has {len(classes)}. "
            "Give its head self.num_classes."
        )
    return student, spec, info
