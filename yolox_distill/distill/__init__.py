"""The frozen teacher, and the losses that pass what it knows to the student."""

from yolox_distill.distill.base import DistillContext, DistillLoss
from yolox_distill.distill.features import AdaptedFeatureLoss, Adapters, standardise

__all__ = ["AdaptedFeatureLoss", "Adapters", "DistillContext", "DistillLoss", "standardise"]
