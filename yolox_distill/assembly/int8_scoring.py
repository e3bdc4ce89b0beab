"""Scoring an int8 file against its float network, and refusing one that has lost too much."""

from dataclasses import replace
from pathlib import Path

import torch
from loguru import logger

from yolox_distill.assembly import parts
from yolox_distill.assembly.evaluation import prepare_evaluation
from yolox_distill.assembly.int8 import ExportData, trained_scheme
from yolox_distill.errors import UserError
from yolox_distill.evaluators.evaluator import REFERENCE_SCORE, Evaluator
from yolox_distill.exp import Exp
from yolox_distill.exp.base import checked_copy
from yolox_distill.inference.onnx_model import OnnxModel
from yolox_distill.inference.preparing import Model
from yolox_distill.precision import Precision

_CPU = Precision(torch.device("cpu"))
_NOISE = 0.01  # of AP, which is never refused
_WORTH_TRAINING = 0.03  # as a share of the AP
_UNLABELED_IMAGES, _BATCH_SIZE = 128, 16


def int8_evaluator(path: Path, model: Model, exp: Exp, data: ExportData, *, legacy: bool) -> Evaluator | None:
    """Returns what will score the file: the data's labels, or else the float network's own detections, if any."""
    exp = checked_copy(exp)
    exp.override("test_size", model.size)
    if data.unlabeled is None:
        evaluator = prepare_evaluation(path, exp, _CPU, legacy=legacy).evaluator
        scored = [row for row, file in enumerate(evaluator.annotations.paths) if file not in data.unscored]
        return replace(evaluator, annotations=evaluator.annotations.select(scored))
    images = replace(data.unlabeled.spread(_UNLABELED_IMAGES), classes=tuple(map(str, range(model.class_count))))
    evaluator = parts.evaluator(exp, images, _BATCH_SIZE)
    found = replace(evaluator, confidence=REFERENCE_SCORE).detect(model.network, _CPU)
    truth = images.with_boxes(found.images, found.boxes, found.labels)
    return replace(evaluator, annotations=truth) if len(found) else None


def score_int8(
    model: Model, file: Path, evaluator: Evaluator | None, max_loss: float, *, has_labels: bool
) -> tuple[float, float] | tuple[None, None]:
    """Returns the AP of the float network and of its int8 file, or stops if that has lost more than `max_loss` of it.

    Without labels there is no AP. The limit then holds for AP50 against the float network's detections, since at
    stricter overlaps that figure falls far more than accuracy does.
    """
    if evaluator is None:
        logger.warning(
            "The file is not scored. That takes --data PATH, with images in which the network finds objects."
        )
        return None, None
    rounded = OnnxModel(file, _CPU)
    if nms := rounded.info.nms:  # Both get the file's thresholds.
        evaluator = replace(evaluator, confidence=nms.confidence, nms_iou=nms.iou)
    key, name = ("AP", "AP") if has_labels else ("AP50", "agreement with the float network")
    before, after = (evaluator.evaluate(network, _CPU).figures[key] or 0.0 for network in (model.network, rounded))
    images = len(evaluator.annotations)
    logger.info(f"On {images} images, {name} is {100 * before:.2f} in float and {100 * after:.2f} in int8")
    loss, remedy = before - after, f"Win it back by training: yolox-distill train --int8 -c {model.path} --data PATH"
    if trained_scheme(model.checkpoint):
        remedy = "Train with --int8 for longer (max_epoch), or with more layers in int8_float_layers."
    if loss > max(_NOISE, max_loss * before):
        raise UserError(
            f"In int8, {name} falls from {100 * before:.1f} to {100 * after:.1f}, so nothing was written. {remedy}\n"
            f"To accept a loss of {loss / before:.0%}, raise int8_max_loss, which is {max_loss:g}."
        )
    if has_labels and loss > max(_NOISE, _WORTH_TRAINING * before):
        logger.warning(f"int8 loses {100 * loss:.1f} AP of {100 * before:.1f}. {remedy}")
    return (before, after) if has_labels else (None, None)
