"""YOLOX-S as published: 300 epochs of COCO. The same as `-n yolox-s`."""

from yolox_distill.exp import YoloxS


class Exp(YoloxS):
    pass
