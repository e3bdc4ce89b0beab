"""A distillation method of your own is one class: here, attention transfer (Zagoruyko and Komodakis 2017).

python tools/train.py -f exps/example/custom_loss.py --teacher ckpt.pth --data PATH
"""

from torch import Tensor
from torch.nn.functional import normalize

from yolox_distill.distill import DistillContext, DistillLoss
from yolox_distill.exp import YoloxNano
from yolox_distill.structures import NetworkSpec


class AttentionLoss(DistillLoss):
    needs_predictions = False  # features are enough, so a teacher of other classes serves too
    loss_weight = 10.0

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        def attention(features: Tensor) -> Tensor:
            return normalize(features.square().mean(1).flatten(1))

        levels = zip(context.student.features, context.teacher_features, strict=True)
        return {"attention": sum((attention(s) - attention(t)).square().sum(1).mean() for s, t in levels)}


class Exp(YoloxNano):
    def get_distill_losses(self, student: NetworkSpec, teacher: NetworkSpec) -> dict[str, DistillLoss]:
        return {**super().get_distill_losses(student, teacher), "attention": AttentionLoss(student, teacher)}
