"""The built-in distillation losses that compare the student's predictions with the teacher's."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss

from yolox_distill.boxes import generalised_iou, iou
from yolox_distill.distill.base import EPSILON, Adapters, DistillContext, DistillLoss, standardise
from yolox_distill.losses.detection import IOU_WEIGHT
from yolox_distill.structures import NetworkSpec, Predictions

_BCKD_BOX_WEIGHT = 4.0
# The two paths round differently, and a plain L1 would turn that into a full-size gradient.
_CROSSKD_BOX_SMOOTHING = 0.1


class ObjectnessLoss(DistillLoss):
    """Objectness-scaled distillation (Mehta and Ozturk 2018).

    The student copies the teacher's objectness everywhere, and its classes and boxes where it sees objects. YOLOX
    trains classes and boxes on positives only, so on background the teacher's mean nothing.
    """

    needs_features = False

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        return _objectness_scaled_terms("kd", context.student, context.teacher)


def _objectness_scaled_terms(
    prefix: str, student: Predictions, teacher: Predictions, box_smoothing: float = 0.0
) -> dict[str, Tensor]:
    presence = teacher.objectness.sigmoid()
    objects = presence.sum().clamp(min=1)
    box_distance = smooth_l1_loss(student.raw_boxes, teacher.raw_boxes, reduction="none", beta=box_smoothing)
    return {
        f"{prefix}_obj": divergence(student.objectness, teacher.objectness).sum() / objects,
        f"{prefix}_cls": (presence * divergence(student.classes, teacher.classes).sum(2)).sum() / objects,
        f"{prefix}_box": (presence * box_distance.sum(2)).sum() / objects,
    }


def divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """Returns the KL divergence between the yes-or-no distributions of two logits, which is 0 where they agree."""
    target = teacher.sigmoid()
    entropy = binary_cross_entropy_with_logits(teacher, target, reduction="none")
    return binary_cross_entropy_with_logits(student, target, reduction="none") - entropy


class BinaryClassificationLoss(DistillLoss):
    """BCKD (Yang et al. 2023), adapted to objectness: each output counts by how far student and teacher disagree."""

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
            "bckd_box": _BCKD_BOX_WEIGHT * box_loss.sum() / positives,
        }


def _positives(context: DistillContext) -> Tensor:
    """Returns the number of positive anchors. Unlabelled images count as many as the teacher expects."""
    assigned, labelled = context.assignment.positive.sum(), context.targets.labelled
    if labelled is None:
        return assigned
    return assigned + (context.teacher.objectness.sigmoid().sum(1) * ~labelled).sum()


def _gap_weighted(student: Tensor, teacher: Tensor) -> Tensor:
    target = teacher.sigmoid()
    return (student.sigmoid() - target).abs() * binary_cross_entropy_with_logits(student, target, reduction="none")


class CrossHeadLoss(DistillLoss):
    """CrossKD (Wang et al. 2024): the teacher's head finishes the student's maps from halfway through its head.

    The result must match the teacher's output, so the student's own last layers learn from the labels alone.
    """

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        if student.branch_widths and teacher.branch_widths:
            self.adapters = Adapters(student.branch_widths, teacher.branch_widths, _unless_equal)
        else:
            self.lacks = "a YOLOXHead in both student and teacher, and both at one input size"

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        rescaled = []
        adapted = self.adapters(context.student.branch_features)
        for student, teacher in zip(adapted, context.teacher.branch_features, strict=True):
            variance, mean = torch.var_mean(teacher.float(), dim=(0, 2, 3), correction=0, keepdim=True)
            rescaled.append(standardise(student) * (variance + EPSILON).sqrt() + mean)
        crossed = context.finish_with_teacher_head(rescaled)
        return _objectness_scaled_terms("crosskd", crossed, context.teacher, _CROSSKD_BOX_SMOOTHING)


def _unless_equal(narrow: int, wide: int) -> nn.Module:
    return nn.Identity() if narrow == wide else nn.Conv2d(narrow, wide, 1)


def with_pseudo_labels(
    detection: Mapping[str, Tensor], student: Predictions, teacher: Predictions, labelled: Tensor
) -> dict[str, Tensor]:
    """Returns the detection terms, with terms for the unlabelled images that take the teacher's output as labels.

    The teacher's objectness is read as the chance that an anchor is a positive. The labelled and the unlabelled images
    each count by their share of the batch.
    """
    unlabelled = (~labelled).float()[:, None]
    presence, share = teacher.objectness.sigmoid() * unlabelled, unlabelled.mean()
    scale = share / presence.sum().clamp(min=1)
    return {name: (1 - share) * term for name, term in detection.items()} | {
        "unlabeled_iou": IOU_WEIGHT * scale * (presence * (1 - iou(student.boxes(), teacher.boxes()).square())).sum(),
        "unlabeled_obj": scale * (unlabelled * divergence(student.objectness, teacher.objectness)).sum(),
        "unlabeled_cls": scale * (presence * divergence(student.classes, teacher.classes).sum(2)).sum(),
    }
