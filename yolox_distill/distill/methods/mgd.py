"""Masked generative distillation (Yang et al. 2022)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from yolox_distill.distill.base import DistillContext
from yolox_distill.distill.features import Adapters, RescaledFeatureLoss, adapter_activation
from yolox_distill.structures import NetworkSpec


class MaskedGenerativeLoss(RescaledFeatureLoss):
    """The teacher's standardised map must be generated from a part of the student's."""

    needs_predictions = False
    loss_weight = 2e-5
    masked_share = 0.65

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student.widths, teacher.widths)
        self.generators = Adapters(teacher.widths, teacher.widths, _generator)

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        masked = [
            level * (torch.rand(len(level), 1, *level.shape[2:], device=level.device) >= self.masked_share)
            for level in map(self.standardise, self.adapters(context.student.features))
        ]
        levels = zip(
            *(map(self.standardise, maps) for maps in (self.generators(masked), context.teacher_features)), strict=True
        )
        errors = [mse_loss(generated, target, reduction="sum") / len(target) for generated, target in levels]
        return {"mgd": torch.stack(errors).sum()}


def _generator(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), adapter_activation(), nn.Conv2d(outputs, outputs, 3, padding=1)
    )
