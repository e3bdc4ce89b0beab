"""Calibrating a network for int8 on the images that an Exp names."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loguru import logger
from torch import Tensor, nn

from yolox_distill.assembly import parts
from yolox_distill.assembly.datasets import find_data, overrides_loader_hooks
from yolox_distill.assembly.overrides import DATA_SETTINGS
from yolox_distill.checkpoint.contents import Checkpoint
from yolox_distill.compat.translation import HookedDataset
from yolox_distill.data.dataset import Dataset
from yolox_distill.data.loading.augment import Augmenter
from yolox_distill.data.loading.batches import TrainBatches
from yolox_distill.data.loading.source import ImageSource, Size
from yolox_distill.data.table import Annotations
from yolox_distill.data.unlabeled import read_unlabeled
from yolox_distill.errors import UserError
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy, has_own
from yolox_distill.exp.settings import is_set_by_user
from yolox_distill.inference.preparing import Model
from yolox_distill.quantisation.calibration import CALIBRATION_IMAGES, calibrate
from yolox_distill.quantisation.scheme import Scheme

SETTINGS = ("int8_float_layers", "int8_equalise", "int8_symmetric")
SCHEME_KEY = "int8_scheme"  # in a run's record


@dataclass(frozen=True)
class ExportData:
    images: Tensor  # to calibrate on, in uint8
    unlabeled: Annotations | None = None  # the images of a folder without labels
    unscored: frozenset[str] = frozenset()  # the paths that calibration takes from the scored split


def check_settings(exp: Exp, is_int8: bool) -> None:
    if not is_int8 and (given := [key for key in (*SETTINGS, "int8_max_loss") if exp.was_overridden(key)]):
        raise UserError(f"{given[0]} applies only to int8. Add --int8, or leave it out.")


def trained_scheme(checkpoint: Checkpoint | None) -> Scheme | None:
    """Returns the scheme that a checkpoint of `train --int8` was trained with."""
    record = checkpoint.contents.get("run", {}) if checkpoint and checkpoint.is_ours else {}
    return Scheme.of_record(record[SCHEME_KEY]) if SCHEME_KEY in record else None


def trained_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the settings that made the scheme of a checkpoint of `train --int8`."""
    # The scheme itself is believed where it can tell: a resumed run may have recorded a change that it never made.
    symmetric = checkpoint.contents["run"][SCHEME_KEY]["symmetric"]
    return {key: checkpoint.setting(key) for key in SETTINGS} | {"int8_symmetric": symmetric}


def names_data(exp: Exp) -> bool:
    return bool(exp.data_dir or has_own(exp, "get_data") or overrides_loader_hooks(exp, training=True))


def open_export_data(model: Model, exp: Exp) -> ExportData | None:
    """Returns the data of an int8 export: a dataset, or a folder of images. None if the Exp names neither."""
    exp = checked_copy(exp)
    if not (names_data(exp) or any(map(exp.was_overridden, DATA_SETTINGS))):
        return None
    try:
        dataset = find_data(exp, training=True)
    except UserError as error:
        if not (exp.data_dir and str(error).startswith("Found no annotations")):
            raise
        table = read_unlabeled(Path(exp.data_dir), ())
        return ExportData(calibration_images(exp, table, None, model.size), table)
    if "train" in dataset.split_names:
        # Without a val split, this leaves out the images that are held out to be scored.
        table = dataset.split("train") if "val" in dataset.split_names else dataset.for_training()[0]
        return ExportData(calibration_images(exp, table, dataset, model.size))
    scored = dataset.for_evaluation()
    if trained_scheme(model.checkpoint) or len(scored) < 2:
        return ExportData(calibration_images(exp, scored, dataset, model.size))
    table = scored.select(range(0, len(scored), 2)).spread(CALIBRATION_IMAGES)
    logger.info(f"{dataset.root} has no train split, so {len(table)} images calibrate the file and the others score it")
    return ExportData(calibration_images(exp, table, dataset, model.size), unscored=frozenset(table.paths))


def calibration_images(exp: Exp, table: Annotations, dataset: Dataset | None, size: Size) -> Tensor:
    """Returns some of the table's images as a deployed network gets them, the same ones whatever the seed."""
    source = (dataset.images if isinstance(dataset, HookedDataset) else ImageSource)(table, size)
    plain = replace(parts.augmentation(exp), hsv_prob=0.0, flip_prob=0.0)
    count = min(CALIBRATION_IMAGES, len(table))
    return TrainBatches(Augmenter(source, plain), count, 0, (size,), mosaic_steps=0)[0][0].images


def calibrated(network: nn.Module, images: Tensor, exp: Exp) -> Scheme:
    logger.info(f"Calibrating on {len(images)} images, and measuring what each layer loses in int8")
    scheme = calibrate(
        network, images, symmetric=exp.int8_symmetric, float_layers=exp.int8_float_layers, equalise=exp.int8_equalise
    )
    logger.info(str(scheme))
    return scheme


def scheme_for_export(model: Model, exp: Exp, data: ExportData | None) -> Scheme:
    """Returns the scheme that the checkpoint was trained with, or else calibrates one."""
    exp, scheme = checked_copy(exp), trained_scheme(model.checkpoint)
    if scheme and model.checkpoint:
        for key, value in trained_settings(model.checkpoint).items():
            if is_set_by_user(exp, key) and getattr(exp, key) != value:
                raise UserError(
                    f"{model.path} was trained with {key} {value}. "
                    "Leave the setting out here, or give it to train --int8."
                )
        logger.info(f"Using the ranges that {model.path} was trained with. {scheme}")
        return scheme
    if data is None:
        raise UserError("--int8 calibrates on images. Pass --data PATH: the training data, or a folder of such images.")
    return calibrated(model.network, data.images, exp)
