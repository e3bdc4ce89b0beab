"""Scoring against a teacher's detections, where nobody has drawn boxes."""

from dataclasses import replace

from loguru import logger

from yolox_distill.distributed import ALONE, World
from yolox_distill.evaluators.evaluator import Evaluator
from yolox_distill.inference.postprocess import Predict
from yolox_distill.precision import Precision

REFERENCE_SCORE = 0.3


def against_teacher(evaluator: Evaluator, teacher: Predict, precision: Precision, world: World = ALONE) -> Evaluator:
    """An evaluator of the same images, whose truth is what the teacher is fairly sure of."""
    found = replace(evaluator, confidence=REFERENCE_SCORE).detect(teacher, precision, world)
    if not len(found):
        logger.warning(
            f"The teacher finds nothing with a score of {REFERENCE_SCORE} on the {len(evaluator.annotations)} held-out "
            "images, so agreement cannot be measured, and the last epoch will count as the best. Look at what it sees "
            "with `yolox-distill predict`."
        )
    return replace(evaluator, annotations=evaluator.annotations.with_boxes(found[:, 0], found[:, 1:5], found[:, 6]))
