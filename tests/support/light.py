"""An Exp whose network has a seventh of YOLOX's layers, for tests of what a run does around its network.

Building, copying and saving a network cost by the layer, so narrowing a YOLOX does not make those much faster.
"""

from itertools import pairwise

from torch import nn

from yolox_distill.exp import Exp as Base
from yolox_distill.models import YOLOX, BaseConv, YOLOXHead


class Pyramid(nn.ModuleList):
    def forward(self, images):
        maps = [images]
        for stage in self:
            maps.append(stage(maps[-1]))
        return maps[-3:]


class Exp(Base):
    depth, width = 0.33, 1 / 64  # of the standard network that a custom one is compared with

    def get_model(self):
        stages = Pyramid(BaseConv(given, made, 3, 2) for given, made in pairwise((3, 8, 8, 16, 16, 16)))
        head = YOLOXHead(self.num_classes, 1 / 16, in_channels=(256, 256, 256))
        head.cls_convs, head.reg_convs = (nn.ModuleList(nn.Identity() for _ in head.stems) for _ in range(2))
        self.model = YOLOX(stages, head)
        return self.model
