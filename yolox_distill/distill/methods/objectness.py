"""Objectness-scaled distillation, after Mehta and Ozturk (2018)."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from yolox_distill.distill.base import DistillContext, DistillLoss


class ObjectnessLoss(DistillLoss):
    """The student copies the teacher's objectness everywhere, and its classes and boxes where it sees objects.

    YOLOX trains classes and boxes on positives only, so on background the teacher's mean nothing.
    """

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        student, teacher = context.student, context.teacher
        presence = teacher.objectness.sigmoid()
        objects = presence.sum().clamp(min=1)
        return {
            "kd_obj": binary_divergence(student.objectness, teacher.objectness).sum() / objects,
            "kd_cls": (presence * binary_divergence(student.classes, teacher.classes).sum(2)).sum() / objects,
            "kd_box": (presence * (student.raw_boxes - teacher.raw_boxes).abs().sum(2)).sum() / objects,
        }


def binary_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """The cross-entropy of two logits less the teacher's entropy, so that it reads 0 at agreement."""
    target = teacher.sigmoid()
    entropy = binary_cross_entropy_with_logits(teacher, target, reduction="none")
    return binary_cross_entropy_with_logits(student, target, reduction="none") - entropy
