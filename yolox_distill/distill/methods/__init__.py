"""The built-in methods, by the names that `--distill` and `Exp.distill` use."""

from yolox_distill.distill.base import DistillLoss
from yolox_distill.distill.methods.cwd import ChannelWiseLoss
from yolox_distill.distill.methods.objectness import ObjectnessLoss

METHODS: dict[str, type[DistillLoss]] = {
    "cwd": ChannelWiseLoss,
    "objectness": ObjectnessLoss,
}
