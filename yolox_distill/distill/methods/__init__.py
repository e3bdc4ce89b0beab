"""The built-in methods, by the names that `--distill` and `Exp.distill` use."""

from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.methods.backbone import BackboneLoss
from yolox_distill.distill.methods.bckd import BinaryClassificationLoss
from yolox_distill.distill.methods.crosskd import CrossHeadLoss
from yolox_distill.distill.methods.cwd import ChannelWiseLoss
from yolox_distill.distill.methods.fgd import FocalGlobalLoss
from yolox_distill.distill.methods.hint import HintLoss
from yolox_distill.distill.methods.mgd import MaskedGenerativeLoss
from yolox_distill.distill.methods.objectness import ObjectnessLoss
from yolox_distill.distill.methods.pkd import PearsonLoss
from yolox_distill.distill.methods.weighted_hint import WeightedHintLoss

METHODS: dict[str, type[DistillLoss]] = {
    "objectness": ObjectnessLoss,
    "bckd": BinaryClassificationLoss,
    "backbone": BackboneLoss,
    "cwd": ChannelWiseLoss,
    "pkd": PearsonLoss,
    "hint": HintLoss,
    "weighted_hint": WeightedHintLoss,
    "mgd": MaskedGenerativeLoss,
    "fgd": FocalGlobalLoss,
    "crosskd": CrossHeadLoss,
}
