"""The configuration of `train --int8`, which adapts a float checkpoint to the rounding of its int8 file."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from loguru import logger

from yolox_distill.checkpoint.contents import Checkpoint, load_checkpoint
from yolox_distill.checkpoint.weights import read_architecture
from yolox_distill.config.options import TrainOptions
from yolox_distill.data.classes import match_names
from yolox_distill.data.loading.batches import steps_per_epoch
from yolox_distill.errors import UserError
from yolox_distill.exp.base import shape_settings
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.targets import TARGETS
from yolox_distill.inference.opening import unknown_size
from yolox_distill.inputs.calibration import check_target, refuse_int8_settings, trained_scheme
from yolox_distill.inputs.datasets import names_data
from yolox_distill.inputs.evaluation import relabelled_as_in_training, sample_of_data
from yolox_distill.inputs.networks import configured_model, input_size_of, overridden_size
from yolox_distill.inputs.teachers import TeacherSource, file_teacher, has_teacher
from yolox_distill.run.data import RunData
from yolox_distill.run.plan import Plan
from yolox_distill.run.resume import find_resume_checkpoint, with_moved_teachers

_STEPS, _VALIDATIONS = 200, 4
_PEAK_LEARNING_RATE = 1e-4
# An Exp's own settings are for float training, so only overrides change these.
_DEFAULTS = {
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


def settle(config: RunConfig, options: TrainOptions) -> RunConfig:
    """Returns the configuration as --int8 changes it, or without that flag as it is."""
    if not options.int8:
        refuse_int8_settings(config)
        return config
    if config.is_overridden("int8_max_loss"):
        raise UserError("int8_max_loss limits what export --int8 accepts. Give it there.")
    if options.target and TARGETS[options.target].quantises_by_converter:
        raise UserError(
            f"--int8 adapts a network to the ranges of an ONNX file, and the converter of {options.target} chooses its "
            "own. Leave --int8 off: export prepares a float checkpoint for that converter."
        )
    if config.has_own("get_optimizer", "get_lr_scheduler"):
        logger.warning("The Exp's own optimizer or schedule is used. For --int8 it must keep to a low learning rate.")
    # Not the float run's folder, which would be moved aside with the checkpoint in it.
    config = config.with_values(exp_name=f"{config.exp_name}_int8" if config.exp_name else "int8", **_DEFAULTS)
    config = config.with_values(basic_lr_per_img=_PEAK_LEARNING_RATE / config.batch_size, fine_tune_lr_per_img=None)
    resumed = find_resume_checkpoint(config.run_folder, options) if options.resume else None
    if resumed and options.target and (scheme := trained_scheme(resumed)):
        check_target(scheme, resumed.path, TARGETS[options.target])
    path = _float_path(resumed, options)
    checkpoint = load_checkpoint(path)
    config = _with_network_of(config, checkpoint, resumed)
    config = _as_in_run(config, resumed) if resumed else _with_classes_of(config, checkpoint, path, options.legacy)
    return config if has_teacher(config, options) else config.with_values(**_SELF_TEACHING)


def float_teacher(config: RunConfig, options: TrainOptions, resumed: Checkpoint | None) -> list[TeacherSource]:
    """Returns the float checkpoint as the one teacher of an int8 run that names no other, and else no teacher."""
    if not options.int8 or has_teacher(config, options):
        return []
    named = replace(options, teacher=_float_path(resumed, options))
    path = Path(with_moved_teachers(named, config.run_folder, Plan.of(resumed)).teachers[0])
    source = file_teacher(path, config, options.legacy)
    return [replace(source, classes=(source.checkpoint and source.checkpoint.info.classes) or config.class_names)]


def with_length(config: RunConfig, data: RunData) -> RunConfig:
    """Returns the configuration with such epochs that the run takes about the same steps on any data."""
    epochs = max(round(_STEPS / steps_per_epoch(len(data.tables[0]), config.batch_size)), 1)
    config = config.with_values(max_epoch=epochs)
    interval = math.ceil(config.max_epoch / _VALIDATIONS)
    return config.with_values(warmup_epochs=config.max_epoch / 20, eval_interval=interval)


def another_network(checkpoint: Checkpoint) -> UserError:
    return UserError(
        f"--int8 keeps the network and the classes of {checkpoint.path} in their order, and this run has others. Give "
        "it the Exp, the data and the class_map of the float run, or only images with --unlabeled DIR."
    )


def _float_path(resumed: Checkpoint | None, options: TrainOptions) -> Path:
    if resumed is None:
        if options.checkpoint is None:
            raise UserError("--int8 adapts a network that was trained in float. Name its checkpoint with -c FILE.")
        return options.checkpoint
    if options.checkpoint and options.checkpoint.is_file() and not options.checkpoint.samefile(resumed.path):
        return options.checkpoint
    return Path(resumed.contents["run"]["started_from"])


def _with_network_of(config: RunConfig, checkpoint: Checkpoint, resumed: Checkpoint | None) -> RunConfig:
    """Returns the configuration with the checkpoint's architecture and size."""
    if not config.has_own("get_model"):
        with suppress(UserError):  # Opening it as the teacher or the start says what is wrong.
            # Tensors show no activation.
            given = checkpoint.info.architecture or replace(read_architecture(checkpoint, "-f"), act=config.act)
            config = config.with_values(**shape_settings(given))
    size = input_size_of(checkpoint, config)
    if resumed and not (checkpoint.info.test_size or overridden_size(config)):
        size = resumed.info.test_size
    if size is None:
        raise unknown_size(checkpoint.path)
    return config.with_values(input_size=size, test_size=size)


def _with_classes_of(config: RunConfig, checkpoint: Checkpoint, path: Path, legacy: bool) -> RunConfig:
    """Returns the configuration with the checkpoint's classes in their order, and the relabelling that it learnt."""
    names = checkpoint.info.classes
    if not names_data(config):
        config = _with_relabelling_of(config, checkpoint)  # for scoring the result later
    elif names:
        config = relabelled_as_in_training(config, checkpoint)
    else:
        names = sample_of_data(configured_model(path, config, legacy=legacy), config, 1)[0]
    if names and -1 in match_names([name for name in (config.class_map or {}).values() if name], names):
        raise another_network(checkpoint)
    return config.with_values(class_names=names) if names else config


def _as_in_run(config: RunConfig, resumed: Checkpoint) -> RunConfig:
    """Returns the configuration with the classes of the run that it resumes."""
    config, names = _with_relabelling_of(config, resumed), resumed.setting("class_names")
    return config.with_values(class_names=names) if names else config


def _with_relabelling_of(config: RunConfig, checkpoint: Checkpoint) -> RunConfig:
    unset = (key for key in ("class_map", "use_crowds") if checkpoint.setting(key) and not config.is_set(key))
    return config.with_values(**{key: checkpoint.setting(key) for key in unset})
