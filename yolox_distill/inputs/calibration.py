"""Calibrating a network for int8 on the images that a configuration names."""

from dataclasses import replace
from pathlib import Path

from loguru import logger
from torch import Tensor, nn

from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loading.augment import Augmenter
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.data.loading.source import Size
from yolox_distill.data.table import Annotations
from yolox_distill.errors import UserError
from yolox_distill.exp.run_config import RunConfig
from yolox_distill.exporting.targets import TARGETS, Target
from yolox_distill.inputs.datasets import augmentation, training_images
from yolox_distill.progress import details
from yolox_distill.quantisation.calibration import CALIBRATION_IMAGES, calibrate
from yolox_distill.quantisation.scheme import Scheme

SCHEME_KEY = "int8_scheme"  # in a run's record


def refuse_int8_settings(config: RunConfig) -> None:
    """Stops a command without --int8 that was given an override for it."""
    if config.is_overridden("int8_max_loss"):
        raise UserError("int8_max_loss applies only to int8. Add --int8, or leave it out.")


def trained_scheme(checkpoint: Checkpoint | None) -> Scheme | None:
    """Returns the scheme that a checkpoint of `train --int8` was trained with."""
    record = checkpoint.contents.get("run", {}) if checkpoint and checkpoint.is_ours else {}
    return Scheme.of_record(record[SCHEME_KEY]) if SCHEME_KEY in record else None


def calibration_images(config: RunConfig, table: Annotations, dataset: Dataset | None, size: Size) -> Tensor:
    """Returns some of the table's images as a deployed network gets them, whole or as tiles, whatever the seed."""
    source, tile = training_images(table, dataset, size), config.tile_size
    plain = replace(augmentation(config), hsv_prob=0.0, flip_prob=0.0)
    count = min(CALIBRATION_IMAGES, len(table))
    return TrainBatches(Augmenter(source, plain, tile), count, 0, (tile or size,), mosaic_steps=0)[0][0].images


def calibrated(network: nn.Module, images: Tensor, target: Target) -> Scheme:
    details.info(f"Equalising and calibrating on {len(images)} images")
    scheme = calibrate(network, images, symmetric=target.symmetric)
    logger.info(str(scheme))
    return scheme


def check_target(scheme: Scheme, path: Path, target: Target) -> None:
    """Stops unless the checkpoint at `path` was trained with the rounding of this target."""
    if scheme.symmetric != target.symmetric:
        own = next(one.name for one in TARGETS.values() if one.symmetric == scheme.symmetric)
        raise UserError(
            f"{path} was trained with the rounding of --target {own}, and {target.name} has another. Give that target, "
            f"or start from the float checkpoint: yolox-distill train --int8 --target {target.name} -c FILE --data PATH"
        )
