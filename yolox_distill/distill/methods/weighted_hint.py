"""Hints (Romero et al. 2015) weighted by the teacher's score, as Ultralytics distils its detectors."""

import torch
from torch import Tensor, nn

from yolox_distill.distill.base import DistillContext, DistillLoss
from yolox_distill.distill.features import Adapters, Standardise, adapter_activation
from yolox_distill.structures import NetworkSpec


class WeightedHintLoss(DistillLoss):
    """Standardised maps are matched where the teacher sees objects."""

    loss_weight = 6.0
    default_gradient_ratio = 0.5

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student.widths, teacher.widths, _two_layers)
        self.standardise = Standardise()

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        teacher = context.teacher
        weights = teacher.scores().amax(2).split([rows * columns for rows, columns in teacher.level_shapes], dim=1)
        levels = zip(self.adapters(context.student.features), context.teacher_features, weights, strict=True)
        errors = []
        for adapted, target, weight in levels:
            error = (self.standardise(adapted) - self.standardise(target)).square().mean(1).flatten(1)
            errors.append((weight * error).sum() / weight.sum().clamp(min=1e-6))
        return {"weighted_hint": torch.stack(errors).sum()}


def _two_layers(narrow: int, wide: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(narrow, wide, 1), adapter_activation(), nn.Conv2d(wide, wide, 1))
