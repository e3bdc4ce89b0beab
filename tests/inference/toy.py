"""A custom network of so few layers that it exports in a moment, and whose output depends on its input."""

import torch
from torch import nn

from yolox_distill.checkpoint.contents import ModelInfo, save_checkpoint
from yolox_distill.exp import Exp as Base
from yolox_distill.structures import Predictions

CLASSES = ("猫", "$x^$", "_hidden")
SIZE = (64, 96)


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.Tanh())
        self.head = nn.Conv2d(8, 5 + len(CLASSES), 1)

    def forward(self, images):
        features = self.backbone(images)
        rows = self.head(features).flatten(2).transpose(1, 2)
        return Predictions(rows[..., :4], rows[..., 4], rows[..., 5:], (features,), (8,))


class Exp(Base):
    depth, width = 0.33, 1 / 64  # of the standard network that a custom one is compared with

    def get_model(self):
        return Toy()


def toy_network(pixel_scale=100.0):
    torch.manual_seed(0)
    network = Toy().eval()
    network.backbone[1].running_var.fill_(pixel_scale**2)
    network.head.bias.data[2:4] = 1.2  # boxes wide enough to overlap their neighbours
    return network


def toy_checkpoint(path, network=None):
    save_checkpoint(path, network or toy_network(), ModelInfo(None, CLASSES, SIZE, SIZE), optimizer={"unwanted": 1})
    return path
