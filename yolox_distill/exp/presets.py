"""YOLOX's six published configurations, for 300 epochs of COCO."""

from yolox_distill.exp.base import Exp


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


PRESETS: dict[str, type[Exp]] = {
    "yolox-nano": YoloxNano,
    "yolox-tiny": YoloxTiny,
    "yolox-s": YoloxS,
    "yolox-m": YoloxM,
    "yolox-l": YoloxL,
    "yolox-x": YoloxX,
}
