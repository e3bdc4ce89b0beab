"""Calibrating a network for int8 on the images that a configuration names."""

from dataclasses import replace
from typing import Any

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
from yolox_distill.inputs.datasets import augmentation, training_images
from yolox_distill.quantisation.calibration import CALIBRATION_IMAGES, calibrate
from yolox_distill.quantisation.scheme import Scheme

_SCHEME_SETTINGS = ("int8_float_layers", "int8_equalise", "int8_symmetric")
SCHEME_KEY = "int8_scheme"  # in a run's record


def refuse_int8_settings(config: RunConfig) -> None:
    """Stops a command without --int8 that was given an override for it."""
    if given := list(filter(config.is_overridden, (*_SCHEME_SETTINGS, "int8_max_loss"))):
        raise UserError(f"{given[0]} applies only to int8. Add --int8, or leave it out.")


def trained_scheme(checkpoint: Checkpoint | None) -> Scheme | None:
    """Returns the scheme that a checkpoint of `train --int8` was trained with."""
    record = checkpoint.contents.get("run", {}) if checkpoint and checkpoint.is_ours else {}
    return Scheme.of_record(record[SCHEME_KEY]) if SCHEME_KEY in record else None


def trained_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the settings that made the scheme of a checkpoint of `train --int8`."""
    # The scheme itself is believed where it can tell: a resumed run may have recorded a change that it never made.
    symmetric = checkpoint.contents["run"][SCHEME_KEY]["symmetric"]
    return {key: checkpoint.setting(key) for key in _SCHEME_SETTINGS} | {"int8_symmetric": symmetric}


def calibration_images(config: RunConfig, table: Annotations, dataset: Dataset | None, size: Size) -> Tensor:
    """Returns some of the table's images as a deployed network gets them, the same ones whatever the seed."""
    source = training_images(table, dataset, size)
    plain = replace(augmentation(config), hsv_prob=0.0, flip_prob=0.0)
    count = min(CALIBRATION_IMAGES, len(table))
    return TrainBatches(Augmenter(source, plain), count, 0, (size,), mosaic_steps=0)[0][0].images


def calibrated(network: nn.Module, images: Tensor, config: RunConfig) -> Scheme:
    logger.info(f"Calibrating on {len(images)} images, and measuring what each layer loses in int8")
    scheme = calibrate(
        network,
        images,
        symmetric=config.int8_symmetric,
        float_layers=config.int8_float_layers,
        equalise=config.int8_equalise,
    )
    logger.info(str(scheme))
    return scheme
