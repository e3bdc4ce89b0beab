"""Hints (Romero et al. 2015) weighted by the teacher's score, as Ultralytics distils its detectors."""

import torch
from torch import Tensor, nn

from yolox_distill.distill.base import DistillContext, DistillLoss
from yolox_distill.distill.features import Adapters
from yolox_distill.structures import NetworkSpec


class WeightedHintLoss(DistillLoss):
    loss_weight = 6.0

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student.widths, teacher.widths, _two_layers)

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        teacher = context.teacher
        weights = teacher.scores().amax(2).split([rows * columns for rows, columns in teacher.level_shapes], dim=1)
        levels = zip(self.adapters(context.student.features), context.teacher_features, weights, strict=True)
        errors = [
            (weight * (adapted - target).square().mean(1).flatten(1)).sum() / weight.sum().clamp(min=1e-6)
            for adapted, target, weight in levels
        ]
        return {"weighted_hint": torch.stack(errors).sum()}


def _two_layers(narrow: int, wide: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(narrow, wide, 1), nn.ReLU(), nn.Conv2d(wide, wide, 1))
