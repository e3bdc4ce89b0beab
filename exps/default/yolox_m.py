"""YOLOX-M as published: 300 epochs of COCO. The same as `-n yolox-m`."""

from yolox_distill.exp import YoloxM


class Exp(YoloxM):
    pass
