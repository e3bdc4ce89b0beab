"""What `train --int8` changes about a run: its recipe, its teacher, and a student that rounds as its file will."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger
from torch.nn.modules.batchnorm import _BatchNorm

from yolox_distill.assembly.data import RunData
from yolox_distill.assembly.evaluation import relabel_as_in_training, sample_of_data
from yolox_distill.assembly.int8 import (
    SCHEME_KEY,
    calibrated,
    calibration_images,
    check_settings,
    names_data,
    trained_settings,
)
from yolox_distill.assembly.networks import architecture_of, input_size_of, open_model, overridden_size
from yolox_distill.assembly.options import TrainOptions
from yolox_distill.assembly.parts import run_folder, set_unless_overridden
from yolox_distill.assembly.resume import find_resume_checkpoint
from yolox_distill.assembly.start import share_loaded
from yolox_distill.assembly.teachers import TeacherSource, has_teacher
from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.files import file_hash
from yolox_distill.checkpoint.weights import read_architecture
from yolox_distill.data.classes import match_names
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy, has_own
from yolox_distill.exp.settings import is_set_by_user, setting
from yolox_distill.inference.preparing import unknown_size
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
    if exp.was_overridden("int8_max_loss"):
        raise UserError("int8_max_loss limits what export --int8 accepts. Give it there.")
    if has_own(exp, "get_optimizer", "get_lr_scheduler"):
        logger.warning("The Exp's own optimizer or schedule is used. For --int8 it must keep to a low learning rate.")
    exp = checked_copy(exp)
    # Not the float run's folder, which would be moved aside with the checkpoint in it.
    set_unless_overridden(exp, {"exp_name": f"{exp.exp_name}_int8" if exp.exp_name else "int8", **_RECIPE})
    rate = _PEAK_LEARNING_RATE / exp.batch_size
    set_unless_overridden(exp, {"basic_lr_per_img": rate, "fine_tune_lr_per_img": None})
    resumed = find_resume_checkpoint(run_folder(exp), options) if options.resume else None
    path = _float_checkpoint(resumed, options)
    checkpoint = load_checkpoint(path)
    _follow_network(exp, checkpoint, resumed)
    if resumed:
        _follow_run(exp, resumed)
    else:
        _follow_classes(exp, checkpoint, path, options.legacy)
    if has_teacher(exp, options):
        return exp, options
    set_unless_overridden(exp, _SELF_TEACHING)
    return exp, replace(options, teacher=[path], teaches_itself=True)


def _float_checkpoint(resumed: Checkpoint | None, options: TrainOptions) -> Path:
    if resumed is None:
        if options.checkpoint is None:
            raise UserError("--int8 adapts a network that was trained in float. Name its checkpoint with -c FILE.")
        return options.checkpoint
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


def _follow_network(exp: Exp, checkpoint: Checkpoint, resumed: Checkpoint | None) -> None:
    """Gives the Exp the checkpoint's architecture and size."""
    if not has_own(exp, "get_model"):
        with suppress(UserError):  # Opening it as the teacher or the start says what is wrong.
            given = read_architecture(checkpoint, "-f")
            keys = ("depth", "width", "depthwise", *["act"] * bool(checkpoint.info.architecture))
            set_unless_overridden(exp, {key: getattr(given, key) for key in keys})
    size = input_size_of(checkpoint, exp)
    if resumed and not (checkpoint.info.test_size or overridden_size(exp)):
        size = resumed.info.test_size
    if size is None:
        raise unknown_size(checkpoint.path)
    set_unless_overridden(exp, {"input_size": size, "test_size": size})


def _follow_classes(exp: Exp, checkpoint: Checkpoint, path: Path, legacy: bool) -> None:
    """Gives the Exp the checkpoint's classes in their order, and the relabelling that it was trained with."""
    names = checkpoint.info.classes
    if not names_data(exp):
        _take_unless_set(exp, checkpoint, "class_map", "use_crowds")  # for scoring the result later
    elif names:
        relabel_as_in_training(exp, checkpoint)
    else:
        names = sample_of_data(open_model(path, exp, legacy=legacy), exp, 1)[0]
    if not names:
        return
    set_unless_overridden(exp, {"class_names": names})
    if -1 in match_names([name for name in (setting(exp, "class_map") or {}).values() if name], names):
        raise _another_network(checkpoint)


def _follow_run(exp: Exp, resumed: Checkpoint) -> None:
    """Gives the Exp the classes of the run that it resumes, whose rounding cannot change any more."""
    _take_unless_set(exp, resumed, "class_map", "use_crowds")
    if names := resumed.setting("class_names"):
        set_unless_overridden(exp, {"class_names": names})
    for key, value in trained_settings(resumed).items():
        if getattr(exp, key) != value:
            raise UserError(
                f"{resumed.path} was calibrated with {key} {value}, which even --allow-changes cannot change. Resume "
                "with that value, or leave --resume out to calibrate anew."
            )


def _take_unless_set(exp: Exp, checkpoint: Checkpoint, *keys: str) -> None:
    for key in keys:
        if checkpoint.setting(key) and not is_set_by_user(exp, key):
            setattr(exp, key, checkpoint.setting(key))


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
        _check_classes(plan.resumed, plan)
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
    _check_classes(weights, plan)
    own, recorded = plan.info.architecture, weights.info.architecture
    if share_loaded(plan.model.student, weights.weights) < 1 or (own and recorded and own.act != recorded.act):
        raise _another_network(weights)


def _check_classes(checkpoint: Checkpoint, plan: "Plan") -> None:
    if checkpoint.info.classes not in (None, plan.data.classes):
        raise _another_network(checkpoint)


def _another_network(checkpoint: Checkpoint) -> UserError:
    return UserError(
        f"--int8 keeps the network and the classes of {checkpoint.path} in their order, and this run has others. Give "
        "it the Exp, the data and the class_map of the float run, or only images with --unlabeled DIR."
    )
