"""Settling everything about a run once: its seed, classes, sizes, start, learning rate and methods."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import nn

from yolox_distill.assembly import parts
from yolox_distill.assembly.data import RunData, build_loader, open_run_data
from yolox_distill.assembly.datasets import image_reader
from yolox_distill.assembly.losses import with_distillation
from yolox_distill.assembly.networks import build_network, standard_architecture
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.resume import continues_in, find_resume_checkpoint, recorded_settings, refuse_changes
from yolox_distill.assembly.start import Start, choose_start
from yolox_distill.assembly.teacher_check import check_teacher
from yolox_distill.assembly.teachers import build_teacher, open_teachers, teachers_hash
from yolox_distill.checkpoint.contents import Checkpoint, ModelInfo
from yolox_distill.data.loading.loader import BatchLoader
from yolox_distill.data.loading.source import fingerprint
from yolox_distill.distill.teachers.frozen import Teacher
from yolox_distill.distributed import ALONE, World
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator, against_teacher
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.inference.latency import parameter_count
from yolox_distill.models.network import describe
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import random_state_kept
from yolox_distill.structures import NetworkSpec
from yolox_distill.training.folder import RunFolder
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
    teacher: Teacher | None
    teacher_ap: float | None
    loader: BatchLoader
    schedule: Schedule
    evaluator: Evaluator
    record: dict[str, Any]  # how the run is made, in plain values, as its checkpoints hold it


def run_folder(exp: Exp) -> RunFolder:
    return RunFolder(Path(exp.output_dir).expanduser() / (exp.exp_name or type(exp).__name__.lower()))


@naming_the_users_line()
def resolve(exp: Exp, options: TrainOptions, world: World = ALONE) -> Plan:
    """Returns the plan of a run, and logs what it chose. It writes no file, and leaves `exp` as it was."""
    exp = checked_copy(exp)
    check_installed(options.tracker)
    precision = Precision.choose(options.device, fp16=options.fp16, bf16=options.bf16)
    if options.legacy and not (options.teacher or options.checkpoint):
        raise UserError("--legacy describes old weights. Pass them with --teacher or -c, or leave it out.")
    images_at_once = _images_at_once(exp.batch_size, world.size, options.accumulate)
    resumed = find_resume_checkpoint(run_folder(exp), options) if options.resume else None
    saved = resumed.contents["run"] if resumed and resumed.is_ours else {}
    if exp.seed is None:
        exp.seed = saved["settings"]["seed"] if saved else secrets.randbelow(2**31)
    seed = exp.seed = world.gather(exp.seed)[0]
    precision.activate()
    logger.info(f"Training in {precision}, with seed {seed}" + (f", on {world.size} ranks" if world.size > 1 else ""))

    torch.manual_seed(seed)  # Whatever a teacher leaves to chance is then the same on every rank and restart.
    sources = open_teachers(exp, options)
    data = open_run_data(exp, options, sources)
    if data.dataset:
        logger.info(data.dataset.summary())
    evaluator = parts.evaluator(exp, data.val, images_at_once, image_reader(data.dataset))

    torch.manual_seed(seed)  # Again, so that a teacher does not change the student's initial weights.
    student, spec, info = _build_student(exp, data.classes, precision.device)
    teacher = build_teacher(sources, exp, data.classes, precision.device, spec.strides) if sources else None
    teacher_ap, float32 = None, Precision(precision.device)
    with random_state_kept(precision.device):
        if teacher and data.dataset:
            images = exp.teacher_check_images if world.is_main else 0
            teacher_ap = world.gather(check_teacher(teacher, evaluator, float32, images))[0]
        elif teacher and teacher.knows_every_class:
            evaluator = against_teacher(evaluator, teacher.predict, float32, world)

    start = choose_start(options, resumed)
    if start.is_trained and exp.fine_tune_lr_per_img and not exp.was_overridden("basic_lr_per_img"):
        exp.basic_lr_per_img = exp.fine_tune_lr_per_img
        logger.info(
            f"Fine-tuning at fine_tune_lr_per_img: a learning rate of {exp.basic_lr_per_img * exp.batch_size:g}"
        )
    model = with_distillation(exp, student, spec, teacher, start, data) if teacher else TrainingModel(student)
    loader, schedule = build_loader(exp, data, seed, precision.device, world)

    started_from = str(options.checkpoint.resolve()) if options.checkpoint else None
    record = recorded_settings(exp) | {
        "accumulate": options.accumulate,
        "precision": precision.name,
        "ranks": world.size,
        "started_from": saved["started_from"] if continues_in(run_folder(exp), resumed) else started_from,
        "fine_tuning": start.is_trained,
        "legacy_teacher": bool(teacher and options.legacy),
        "teacher": {"path": teacher.name, "sha256": teachers_hash(sources)} if teacher else None,
        "losses": {name: float(loss.loss_weight) for name, loss in model.losses.items()},
        "train_data": loader.fingerprint(),
        "val_data": fingerprint(data.val),
    }
    if resumed and saved:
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
        loader=loader,
        schedule=schedule,
        evaluator=evaluator,
        record=record,
    )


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
