"""Distillation by Pearson correlation (Cao et al. 2022)."""

from torch import Tensor
from torch.nn.functional import mse_loss

from yolox_distill.distill.features import AdaptedFeatureLoss, standardise


class PearsonLoss(AdaptedFeatureLoss):
    """One minus the correlation of each pair of channels, whatever their magnitudes."""

    term = "pkd"
    loss_weight = 6.0

    def distance(self, student: Tensor, teacher: Tensor) -> Tensor:
        return uncorrelated(student, teacher)


def uncorrelated(student: Tensor, teacher: Tensor) -> Tensor:
    return mse_loss(standardise(student), standardise(teacher)) / 2
