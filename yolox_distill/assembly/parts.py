"""From an Exp's settings to the plain objects that data loading and training are handed."""

import os

from loguru import logger

from yolox_distill.compat.loaders import around_zero
from yolox_distill.data.images import read_image
from yolox_distill.data.loading.augment import Augmentation
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator, ReadImage
from yolox_distill.exp.base import Exp
from yolox_distill.training.schedule import DistillSchedule, Schedule, fit_phases

_STRIDE = 32


def augmentation(exp: Exp) -> Augmentation:
    return Augmentation(
        mosaic_prob=exp.mosaic_prob,
        mixup_prob=exp.mixup_prob if exp.enable_mixup else 0.0,
        hsv_prob=exp.hsv_prob,
        flip_prob=exp.flip_prob,
        degrees=around_zero(exp.degrees),
        translate=around_zero(exp.translate),
        shear=around_zero(exp.shear),
        mosaic_scale=exp.mosaic_scale,
        mixup_scale=exp.mixup_scale,
    )


def training_sizes(exp: Exp) -> tuple[Size, ...]:
    """The sizes of multi-scale training: heights in steps of 32 px, at the input's aspect ratio."""
    rows, columns = (side // _STRIDE for side in exp.input_size)
    # YOLOX's ±5 steps would reach zero on a small input.
    reach = min(exp.multiscale_range, (rows - 1) // 2)
    low, high = exp.random_size or (rows - reach, rows + reach)
    return tuple((_STRIDE * height, _STRIDE * max(height * columns // rows, 1)) for height in range(low, high + 1))


def schedule(exp: Exp, steps_per_epoch: int) -> Schedule:
    warmup, closing = fit_phases(exp.max_epoch, exp.warmup_epochs, exp.no_aug_epochs)
    if (warmup, closing) != (exp.warmup_epochs, exp.no_aug_epochs):
        logger.info(
            f"For a run of {exp.max_epoch} epochs, warm-up shrinks from {exp.warmup_epochs:g} to {warmup:.2g} epochs "
            f"and the closing phase from {exp.no_aug_epochs} to {closing}"
        )
    rates = exp.get_lr_scheduler(exp.basic_lr_per_img * exp.batch_size, steps_per_epoch)
    if not hasattr(rates, "update_lr"):
        raise UserError(f"get_lr_scheduler() returned a {type(rates).__name__}. Return an object with update_lr(step).")
    distillation = DistillSchedule(
        exp.distill_schedule == "cosine", exp.distill_ramp, exp.distill_stop, exp.distill_share_interval
    )
    return Schedule(steps_per_epoch, exp.max_epoch, closing, rates, distillation)


def loader_workers(exp: Exp) -> int:
    """More workers than cores only get in each other's way."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(exp.data_num_workers, cores)


def evaluator(exp: Exp, annotations: Annotations, batch_size: int, read: ReadImage = read_image) -> Evaluator:
    # Starting workers costs more than they save on a few images.
    workers = loader_workers(exp) if len(annotations) > 256 else 0
    size = exp.test_size or exp.input_size
    return Evaluator(annotations, size, exp.test_conf, exp.nmsthre, exp.max_dets, batch_size, workers, exp.metric, read)
