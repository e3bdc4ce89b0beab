"""The decoupled, anchor-free head."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError
from yolox_distill.models.backbone import NECK_CHANNELS
from yolox_distill.models.blocks import BaseConv, conv3x3, scaled_width
from yolox_distill.structures import Predictions

Layer = Callable[[Tensor], Tensor]


class YOLOXHead(nn.Module):
    """Maps the neck's feature maps to raw boxes, objectness and class logits."""

    n_anchors = 1  # in each cell; users' subclasses of YOLOX's head size their outputs by it

    def __init__(
        self,
        num_classes: int,
        width: float = 1.0,
        strides: Sequence[int] = (8, 16, 32),
        in_channels: Sequence[int] = NECK_CHANNELS,
        act: str = "silu",
        depthwise: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.strides = tuple(strides)
        hidden = scaled_width(256, width)

        def branches() -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(*(conv3x3(hidden, hidden, 1, depthwise, act) for _ in range(2))) for _ in strides
            )

        def outputs(channels: int) -> nn.ModuleList:
            return nn.ModuleList(nn.Conv2d(hidden, channels, 1) for _ in strides)

        # This order is the order of the parameters, on which a saved optimizer's state depends.
        self.cls_convs = branches()
        self.reg_convs = branches()
        self.cls_preds = outputs(num_classes)
        self.reg_preds = outputs(4)
        self.obj_preds = outputs(1)
        self.stems = nn.ModuleList(BaseConv(scaled_width(level, width), hidden, 1, act=act) for level in in_channels)
        self.initialize_biases(0.01)

    def initialize_biases(self, prior_prob: float) -> None:
        """Starts every class and objectness output at this probability."""
        for output in (*self.cls_preds, *self.obj_preds):
            nn.init.constant_(output.get_parameter("bias"), math.log(prior_prob / (1 - prior_prob)))

    def forward(self, features: Sequence[Tensor]) -> Predictions:
        if not len(features) == len(self.strides) <= min(len(self.stems), len(self.cls_preds)):
            raise UserError(
                f"The head gets {len(features)} maps, but has {len(self.strides)} strides and {len(self.stems)} "
                "in_channels. Give it one of each for every map."
            )
        midway = []
        for level, feature in enumerate(features):
            shared = self.stems[level](feature)
            midway += [_halves(branches[level])[0](shared) for branches in (self.cls_convs, self.reg_convs)]
        return self.finish(features, midway)

    def finish(self, features: Sequence[Tensor], midway: Sequence[Tensor]) -> Predictions:
        """Runs the second half of the head, from maps laid out as `Predictions.branch_features`."""
        boxes, objectness, classes = [], [], []
        for level in range(len(features)):
            classes.append(self.cls_preds[level](_halves(self.cls_convs[level])[1](midway[2 * level])))
            regression = _halves(self.reg_convs[level])[1](midway[2 * level + 1])
            boxes.append(self.reg_preds[level](regression))
            objectness.append(self.obj_preds[level](regression))
        outputs = _by_anchor(boxes), _by_anchor(objectness).squeeze(2), _by_anchor(classes)
        return Predictions(*outputs, tuple(features), tuple(self.strides), tuple(midway))


def _halves(branch: nn.Module) -> tuple[Layer, Layer]:
    """Returns a branch's two layers. One that a user has replaced or pinned to a precision stays whole."""
    if type(branch) is nn.Sequential and len(branch) == 2 and "forward" not in branch.__dict__:
        return branch[0], branch[1]
    return (lambda features: features), branch


def _by_anchor(levels: Sequence[Tensor]) -> Tensor:
    """Joins one [images, channels, rows, columns] a level into [images, anchors, channels]."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)
