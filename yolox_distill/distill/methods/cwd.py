"""Channel-wise distillation (Shu et al. 2021), on standardised maps."""

import torch
from torch import Tensor

from yolox_distill.distill.base import DistillContext, DistillLoss
from yolox_distill.distill.features import Adapters, standardise
from yolox_distill.structures import NetworkSpec


class ChannelWiseLoss(DistillLoss):
    """Each channel is read as a distribution over positions, and the student's must match the teacher's."""

    needs_predictions = False
    loss_weight = 2.0

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec, temperature: float = 1.0) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student, teacher)
        self.temperature = temperature

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        divergences = []
        for student, teacher in zip(self.adapters(context.student.features), context.teacher_features, strict=True):
            log_student, log_teacher = self._log_distribution(student), self._log_distribution(teacher)
            divergences.append((log_teacher.exp() * (log_teacher - log_student)).sum(1).mean())
        return {"cwd": self.temperature**2 * torch.stack(divergences).sum()}

    def _log_distribution(self, features: Tensor) -> Tensor:
        by_position = standardise(features).flatten(2).transpose(1, 2)  # [images, positions, channels]
        return (by_position / self.temperature).log_softmax(1)
