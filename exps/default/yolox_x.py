"""YOLOX-X as published: 300 epochs of COCO. The same as `-n yolox-x`."""

from yolox_distill.exp import YoloxX


class Exp(YoloxX):
    pass
