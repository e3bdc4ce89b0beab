"""Objectness-scaled distillation, after Mehta and Ozturk (2018)."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, smooth_l1_loss

from yolox_distill.distill.base import DistillContext, DistillLoss
from yolox_distill.structures import Predictions


class ObjectnessLoss(DistillLoss):
    """The student copies the teacher's objectness everywhere, and its classes and boxes where it sees objects.

    YOLOX trains classes and boxes on positives only, so on background the teacher's mean nothing.
    """

    needs_features = False

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        return objectness_scaled_terms("kd", context.student, context.teacher)


def objectness_scaled_terms(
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
    """The cross-entropy of two logits less the teacher's entropy, so that it reads 0 at agreement."""
    target = teacher.sigmoid()
    entropy = binary_cross_entropy_with_logits(teacher, target, reduction="none")
    return binary_cross_entropy_with_logits(student, target, reduction="none") - entropy
