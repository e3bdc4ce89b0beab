"""What `train --int8` changes about a run: its recipe, its teacher, and a student that rounds as its file will."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger
from torch.nn.modules.batchnorm import _BatchNorm

from yolox_distill.assembly.data import RunData
from yolox_distill.assembly.int8 import SCHEME_KEY, calibrated, calibration_images, check_settings
from yolox_distill.assembly.networks import architecture_of, open_model
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.parts import run_folder, set_unless_overridden
from yolox_distill.assembly.resume import find_resume_checkpoint
from yolox_distill.assembly.start import share_loaded
from yolox_distill.assembly.teachers import TeacherSource, has_teacher
from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.checkpoint.weights import read_architecture
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy, has_own
from yolox_distill.quantisation.scheme import Scheme
from yolox_distill.quantisation.simulation import simulate

if TYPE_CHECKING:
    from yolox_distill.assembly.resolve import Plan

_STEPS, _VALIDATIONS = 200, 4
_PEAK_LEARNING_RATE = 1e-4
# An Exp's own recipe is for float training, so only overrides change these.
_RECIPE = {
    "batch_size": 8,
    "optimizer_name": "adamw",
    "momentum": 0.9,
    "weight_decay": 0.0,
    "scheduler": "warmcos",
    "warmup_lr": 0.0,
    "no_aug_epochs": 0,
    "ema": True,
    "ema_decay": 0.97,
    "ema_ramp_steps": 50,
    "patience": None,
    "mosaic_prob": 0.0,
    "enable_mixup": False,
    "multiscale_range": 0,
    "random_size": None,
}
_SELF_TEACHING = {
    "distill": ("objectness",),
    "lad": False,
    "distill_schedule": "constant",
    "distill_ramp": 0.0,
    "distill_stop": 1.0,
    "distill_share": None,
    "distill_share_interval": 0,
}


def prepared(exp: Exp, options: TrainOptions) -> tuple[Exp, TrainOptions]:
    """Returns the Exp and the options of a run as --int8 changes them, or without that flag as they are."""
    check_settings(exp, options.int8)
    if not options.int8:
        return exp, options
    if has_own(exp, "get_optimizer", "get_lr_scheduler"):
        logger.warning("The Exp's own optimizer or schedule is used. For --int8 it must keep to a low learning rate.")
    exp = checked_copy(exp)
    # Not the float run's folder, which would be moved aside with the checkpoint in it.
    set_unless_overridden(exp, {"exp_name": f"{exp.exp_name}_int8" if exp.exp_name else "int8", **_RECIPE})
    rate = _PEAK_LEARNING_RATE / exp.batch_size
    set_unless_overridden(exp, {"basic_lr_per_img": rate, "fine_tune_lr_per_img": None})
    path = _float_checkpoint(exp, options)
    _follow(exp, load_checkpoint(path))
    if has_teacher(exp, options):
        return exp, options
    set_unless_overridden(exp, _SELF_TEACHING)
    return exp, replace(options, teacher=[path], teaches_itself=True)


def _float_checkpoint(exp: Exp, options: TrainOptions) -> Path:
    if not options.resume:
        if options.checkpoint is None:
            raise UserError("--int8 adapts a network that was trained in float. Name its checkpoint with -c FILE.")
        return options.checkpoint
    resumed = find_resume_checkpoint(run_folder(exp), options)
    check_resumable(resumed, options)
    if options.checkpoint and options.checkpoint.is_file() and not options.checkpoint.samefile(resumed.path):
        return options.checkpoint
    return Path(resumed.contents["run"]["started_from"])


def check_resumable(resumed: Checkpoint, options: TrainOptions) -> None:
    was_int8 = resumed.is_ours and SCHEME_KEY in resumed.contents["run"]
    if was_int8 and not options.int8:
        raise UserError(f"{resumed.path} is of a run with --int8. Resume it with that flag.")
    if options.int8 and not was_int8:
        raise UserError(f"{resumed.path} is of a float run. To adapt its weights to int8, leave --resume out.")


def _follow(exp: Exp, checkpoint: Checkpoint) -> None:
    """Gives the Exp the checkpoint's architecture and size."""
    if not has_own(exp, "get_model"):
        with suppress(UserError):  # Opening it as the teacher or the start says what is wrong.
            given = read_architecture(checkpoint, "-f")
            keys = ("depth", "width", "depthwise", *["act"] * bool(checkpoint.info.architecture))
            set_unless_overridden(exp, {key: getattr(given, key) for key in keys})
    typed = [getattr(exp, key) for key in ("test_size", "input_size") if exp.was_overridden(key)]
    size = next(filter(None, (*typed, checkpoint.info.test_size, exp.test_size, exp.input_size)))
    set_unless_overridden(exp, {"input_size": size, "test_size": size})


def float_self(exp: Exp, options: TrainOptions) -> list[TeacherSource]:
    """Returns the float checkpoint as the run's one teacher. The student's Exp builds it, if it needs one."""
    model = open_model(Path(options.teachers[0]), exp, legacy=options.legacy)
    names = model.recorded.classes or exp.class_names
    source = TeacherSource(str(model.path), model.network, file_hash(model.path), names, model.class_count)
    return [replace(source, checkpoint=model.checkpoint, architecture=architecture_of(model, exp))]


def fit_length(exp: Exp, data: RunData) -> None:
    """Sets the epochs, so that the run takes about the same steps on any data."""
    steps_per_epoch = math.ceil(len(_training_images(data)) / exp.batch_size)
    set_unless_overridden(exp, {"max_epoch": max(round(_STEPS / steps_per_epoch), 1)})
    by_length = {"warmup_epochs": exp.max_epoch / 20, "eval_interval": math.ceil(exp.max_epoch / _VALIDATIONS)}
    set_unless_overridden(exp, by_length)


def _training_images(data: RunData) -> Annotations:
    table = data.labelled.for_training()[0] if data.labelled else data.unlabeled
    assert table is not None
    return table


def start_rounding(plan: "Plan") -> None:
    """Calibrates the loaded student, unless the run resumes, and makes it round. The scheme joins the run's record."""
    student, exp = plan.model.student, plan.exp
    if plan.resumed:
        record = plan.resumed.contents["run"][SCHEME_KEY]
    else:
        record = None
        if plan.world.is_main:
            _check_start(plan)
            size = exp.test_size or exp.input_size
            images = calibration_images(exp, _training_images(plan.data), plan.data.labelled, size)
            record = calibrated(student, images, exp).as_record()
        record = plan.world.gather(record)[0]
    plan.record[SCHEME_KEY] = record
    simulate(student, Scheme.of_record(record))
    for layer in student.modules():
        if isinstance(layer, _BatchNorm):
            layer.eval()  # The ranges hold for these statistics.


def _check_start(plan: "Plan") -> None:
    weights = plan.start.weights
    assert weights
    same_classes = weights.info.classes is None or set(weights.info.classes) == set(plan.data.classes)
    if share_loaded(plan.model.student, weights.weights) < 1 or not same_classes:
        raise UserError(
            f"--int8 keeps the network and the classes of {weights.path}, and this run has others. Give it the Exp, "
            "the data and the class_map of the float run, or only images with --unlabeled DIR."
        )
