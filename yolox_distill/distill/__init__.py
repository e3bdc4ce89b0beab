"""The frozen teacher, and the losses that pass what it knows to the student."""

from yolox_distill.distill.base import AdaptedFeatureLoss, Adapters, DistillContext, DistillLoss, standardise
from yolox_distill.distill.teachers.foreign import FeatureTeacher

__all__ = ["AdaptedFeatureLoss", "Adapters", "DistillContext", "DistillLoss", "FeatureTeacher", "standardise"]
