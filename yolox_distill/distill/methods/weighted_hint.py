"""Hints (Romero et al. 2015) weighted by the teacher's score, as Ultralytics distils its detectors."""

import torch
from torch import Tensor, nn

from yolox_distill.distill.base import DistillContext
from yolox_distill.distill.features import Adapters, RescaledFeatureLoss, adapter_activation
from yolox_distill.structures import NetworkSpec


class WeightedHintLoss(RescaledFeatureLoss):
    """Standardised maps are matched where the teacher sees objects."""

    loss_weight = 6.0

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student.widths, teacher.widths, _two_layers)

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        teacher = context.teacher
        scores, count = teacher.scores().amax(2), len(teacher.level_shapes)
        weights = scores.split([rows * columns for rows, columns in teacher.level_shapes], dim=1)
        levels = zip(self.adapters(context.student.features), context.teacher_features, weights, strict=True)
        errors = []
        for adapted, target, weight in levels:
            error = (self.standardise(adapted) - self.standardise(target)).square().mean(1).flatten(1)
            # Over its own sum, a level on which the teacher sees nothing would give a few stray positions a full say.
            total = weight.sum() if self.is_as_published else scores.sum() / count
            errors.append((weight * error).sum() / total.clamp(min=1e-6))
        return {"weighted_hint": torch.stack(errors).sum()}


def _two_layers(narrow: int, wide: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(narrow, wide, 1), adapter_activation(), nn.Conv2d(wide, wide, 1))
