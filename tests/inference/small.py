"""A network with each of YOLOX's operators, in so few layers that it exports in a moment."""

import torch
from torch import nn

from yolox_distill.checkpoint.contents import ModelInfo, save_checkpoint
from yolox_distill.exp import Exp as Base
from yolox_distill.models.blocks import BaseConv, Bottleneck, DWConv, Focus, SPPBottleneck
from yolox_distill.models.head import YOLOXHead
from yolox_distill.models.network import YOLOX

CLASSES = ("circle", "square", "star", "triangle")
SIZE = (64, 64)
CONVOLUTIONS = 15
WIDE = ["backbone.0.conv.conv", "backbone.1.dconv.conv"]


class Backbone(nn.Sequential):
    def forward(self, images):
        return [super().forward(images)]


class Exp(Base):
    depth, width = 0.33, 1 / 64  # of the standard network that a custom one is compared with

    def get_model(self):
        act = self.act
        layers = [Focus(3, 8, 3, act=act), DWConv(8, 8, 3, 2, act), Bottleneck(8, 8, act=act)]
        layers += [SPPBottleneck(8, 8, activation=act), nn.MaxPool2d(4)]
        backbone = Backbone(*layers, nn.Upsample(scale_factor=2))
        head = YOLOXHead(len(CLASSES), 1 / 32, strides=(8,), in_channels=(256,), act=act)
        head.reg_convs[0] = nn.Sequential(BaseConv(8, 8, 1, act="relu"), BaseConv(8, 8, 1, act="lrelu"))
        return YOLOX(backbone, head)


class ReluExp(Exp):
    act = "relu"


@torch.no_grad()
def small_network(images, wide=False, exp=Exp):
    """With the statistics of `images`. If `wide`, one channel between the layers in WIDE dwarfs the others."""
    torch.manual_seed(0)
    network = exp().get_model()
    network.head.initialize_biases(0.5)
    network.head.reg_preds[0].bias[2:] = 1.2  # boxes wide enough to overlap their neighbours
    if wide:
        network.backbone[0].conv.bn.weight[0] = 300
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    network(images)
    return network.eval()


def small_checkpoint(path, network):
    save_checkpoint(path, network, ModelInfo(None, CLASSES, SIZE, SIZE))
    return path
