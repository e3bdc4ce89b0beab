"""The teacher in place of the labels, on unlabelled images."""

from collections.abc import Mapping

from torch import Tensor

from yolox_distill.boxes import iou
from yolox_distill.distill.methods.objectness import divergence
from yolox_distill.losses.detection import IOU_WEIGHT
from yolox_distill.structures import Predictions


def with_pseudo_labels(
    detection: Mapping[str, Tensor], student: Predictions, teacher: Predictions, labelled: Tensor
) -> dict[str, Tensor]:
    """Adds the detection loss that the teacher expects, reading its objectness as the chance of a positive.

    The labelled and the unlabelled images each count by their share of the batch.
    """
    unlabelled = (~labelled).float()[:, None]
    presence, share = teacher.objectness.sigmoid() * unlabelled, unlabelled.mean()
    scale = share / presence.sum().clamp(min=1)
    return {name: (1 - share) * term for name, term in detection.items()} | {
        "unlabeled_iou": IOU_WEIGHT * scale * (presence * (1 - iou(student.boxes(), teacher.boxes()).square())).sum(),
        "unlabeled_obj": scale * (unlabelled * divergence(student.objectness, teacher.objectness)).sum(),
        "unlabeled_cls": scale * (presence * divergence(student.classes, teacher.classes).sum(2)).sum(),
    }
