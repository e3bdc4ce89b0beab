"""Hints (Romero et al. 2015): the student's adapted maps regress the teacher's."""

from torch import Tensor
from torch.nn.functional import mse_loss

from yolox_distill.distill.features import AdaptedFeatureLoss


class HintLoss(AdaptedFeatureLoss):
    term = "hint"

    def distance(self, student: Tensor, teacher: Tensor) -> Tensor:
        return mse_loss(student, teacher)
