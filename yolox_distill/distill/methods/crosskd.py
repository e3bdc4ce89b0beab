"""Cross-head distillation (Wang et al. 2024)."""

import torch
from torch import Tensor, nn

from yolox_distill.distill.base import DistillContext, DistillLoss
from yolox_distill.distill.features import EPSILON, Adapters, standardise
from yolox_distill.distill.methods.objectness import objectness_scaled_terms
from yolox_distill.structures import NetworkSpec

# The two paths round differently, and a plain L1 would turn that into a full-size gradient.
_BOX_SMOOTHING = 0.1


class CrossHeadLoss(DistillLoss):
    """The student's maps halfway through its head are finished by the teacher's head, and must give its output.

    The student's own last layers then answer to the labels alone.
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
        return objectness_scaled_terms("crosskd", crossed, context.teacher, _BOX_SMOOTHING)


def _unless_equal(narrow: int, wide: int) -> nn.Module:
    return nn.Identity() if narrow == wide else nn.Conv2d(narrow, wide, 1)
