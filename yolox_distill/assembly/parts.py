"""From an Exp's settings to the plain objects that data loading and training are handed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from yolox_distill.compat.loaders import around_zero
from yolox_distill.data.images import read_image
from yolox_distill.data.loading.augment import Augmentation
from yolox_distill.data.loading.machine import usable_cores
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import Evaluator, ReadImage
from yolox_distill.exp.base import Exp
from yolox_distill.exp.settings import is_set_by_user
from yolox_distill.structures import LARGEST_STRIDE
from yolox_distill.training.folder import RunFolder
from yolox_distill.training.schedule import DistillSchedule, Schedule, fit_phases


def run_folder(exp: Exp) -> RunFolder:
    return RunFolder(Path(exp.output_dir).expanduser() / (exp.exp_name or type(exp).__name__.lower()))


def set_unless_overridden(exp: Exp, settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if not exp.was_overridden(key):
            setattr(exp, key, value)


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


def follow_input_size(exp: Exp) -> None:
    """Makes the sizes that the user did not set follow an `input_size` that they did."""
    if not is_set_by_user(exp, "input_size"):
        return
    if not is_set_by_user(exp, "test_size"):
        exp.test_size = exp.input_size
    if exp.random_size and not is_set_by_user(exp, "random_size"):
        recipe = next(owner for owner in type(exp).__mro__ if "random_size" in vars(owner))
        ratio = exp.input_size[0] / recipe.input_size[0]  # type: ignore[attr-defined]
        low, high = (max(round(bound * ratio), 2) for bound in exp.random_size)
        exp.random_size = (min(low, exp.input_size[0] // LARGEST_STRIDE), high)


def describe_sizes(exp: Exp) -> str:
    sizes = training_sizes(exp)
    own, least, most, test = (
        "{}x{}".format(*size) for size in (exp.input_size, sizes[0], sizes[-1], exp.test_size or exp.input_size)
    )
    training = least if least == most else f"{least} to {most}"
    return f"input_size {own}, training at {training}, validating and exporting at {test}"


def training_sizes(exp: Exp) -> tuple[Size, ...]:
    """Returns the sizes of multi-scale training: heights in steps of 32 px, at the input's aspect ratio."""
    rows, columns = (side // LARGEST_STRIDE for side in exp.input_size)
    # YOLOX's ±5 steps would reach zero on a small input.
    reach = min(exp.multiscale_range, (rows - 1) // 2)
    low, high = exp.random_size or (rows - reach, rows + reach)
    cells = ((height, max(height * columns // rows, 1)) for height in range(low, high + 1))
    return tuple((LARGEST_STRIDE * height, LARGEST_STRIDE * width) for height, width in cells)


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


def loader_workers(exp: Exp) -> int | None:
    """Returns the number of training's loader processes, or None where the user leaves it to the loader."""
    return _set_workers(exp) if is_set_by_user(exp, "data_num_workers") else None


def _set_workers(exp: Exp) -> int:
    # More than one a core only get in each other's way.
    return min(exp.data_num_workers, usable_cores())


def evaluator(exp: Exp, annotations: Annotations, batch_size: int, read: ReadImage = read_image) -> Evaluator:
    # Starting workers costs more than they save on a few images.
    workers = _set_workers(exp) if len(annotations) > 256 else 0
    size = exp.test_size or exp.input_size
    max_dets = exp.max_dets if is_set_by_user(exp, "max_dets") else None
    return Evaluator(annotations, size, exp.test_conf, exp.nmsthre, max_dets, batch_size, workers, exp.metric, read)
