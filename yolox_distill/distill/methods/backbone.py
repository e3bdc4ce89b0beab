"""Hints on the backbone's stages (Romero et al. 2015), compared by correlation (Cao et al. 2022)."""

import torch
from torch import Tensor

from yolox_distill.distill.base import DistillContext, DistillLoss
from yolox_distill.distill.features import Adapters
from yolox_distill.distill.methods.pkd import uncorrelated
from yolox_distill.structures import NetworkSpec


class BackboneLoss(DistillLoss):
    """Each stage learns from the teacher's stage of the same stride.

    A neck's maps serve the classes that it was trained on. A backbone's are general, so any teacher's help.
    """

    needs_predictions = False
    loss_weight = 4.0

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.strides = sorted(student.stage_widths.keys() & teacher.stage_widths.keys())
        narrow, wide = ([one.stage_widths[stride] for stride in self.strides] for one in (student, teacher))
        self.adapters = Adapters(narrow, wide)
        if not self.strides:
            self.lacks = "a backbone that is not frozen, in networks that keep the forward of YOLOX and YOLOPAFPN"

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        adapted = self.adapters([context.student.stage_features[stride] for stride in self.strides])
        taught = (context.teacher_stage_features[stride].float() for stride in self.strides)
        return {"backbone": torch.stack([uncorrelated(*pair) for pair in zip(adapted, taught, strict=True)]).sum()}
