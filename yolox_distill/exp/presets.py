"""YOLOX's published configurations, for 300 epochs of COCO."""

from torch import nn

from yolox_distill.data.classes import COCO_CLASSES
from yolox_distill.exp.base import Exp
from yolox_distill.models.network import Architecture


class YoloxS(Exp):
    depth, width = 0.33, 0.50


class YoloxM(Exp):
    depth, width = 0.67, 0.75


class YoloxL(Exp):
    depth, width = 1.0, 1.0


class YoloxX(Exp):
    depth, width = 1.33, 1.25


class YoloxTiny(Exp):
    depth, width = 0.33, 0.375
    input_size = (416, 416)
    test_size = (416, 416)
    random_size = (10, 20)
    mosaic_scale = (0.5, 1.5)
    enable_mixup = False


class YoloxNano(YoloxTiny):
    width = 0.25
    depthwise = True
    mosaic_prob = 0.5


class YoloxDarknet53(Exp):
    """YOLOX on YOLOv3's backbone and neck, which `depth`, `width`, `depthwise` and `act` do not change."""

    def get_model(self) -> nn.Module:
        self.model = Architecture.darknet53(self.num_classes or len(COCO_CLASSES)).build()
        return self.model


PRESETS: dict[str, type[Exp]] = {
    "yolox-nano": YoloxNano,
    "yolox-tiny": YoloxTiny,
    "yolox-s": YoloxS,
    "yolox-m": YoloxM,
    "yolox-l": YoloxL,
    "yolox-x": YoloxX,
    "yolov3": YoloxDarknet53,
}
