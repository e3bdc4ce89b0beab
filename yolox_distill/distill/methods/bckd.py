"""Binary classification distillation with IoU-based localisation (Yang et al. 2023), adapted to objectness."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from yolox_distill.boxes import generalised_iou
from yolox_distill.distill.base import DistillContext, DistillLoss

_BOX_WEIGHT = 4.0


class BinaryClassificationLoss(DistillLoss):
    """Each output counts by how far student and teacher disagree on it."""

    needs_features = False

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        student, teacher = context.student, context.teacher
        positives = _positives(context).clamp(min=1)
        with torch.no_grad():
            score_gap = (student.scores() - teacher.scores()).abs().amax(2)
        class_loss = teacher.objectness.sigmoid() * _gap_weighted(student.classes, teacher.classes).sum(2)
        box_loss = score_gap * (1 - generalised_iou(student.boxes(), teacher.boxes()))
        return {
            "bckd_obj": _gap_weighted(student.objectness, teacher.objectness).sum() / positives,
            "bckd_cls": class_loss.sum() / positives,
            "bckd_box": _BOX_WEIGHT * box_loss.sum() / positives,
        }


def _positives(context: DistillContext) -> Tensor:
    """On unlabelled images, as many as the teacher expects."""
    assigned, labelled = context.assignment.positive.sum(), context.targets.labelled
    if labelled is None:
        return assigned
    return assigned + (context.teacher.objectness.sigmoid().sum(1) * ~labelled).sum()


def _gap_weighted(student: Tensor, teacher: Tensor) -> Tensor:
    target = teacher.sigmoid()
    return (student.sigmoid() - target).abs() * binary_cross_entropy_with_logits(student, target, reduction="none")
