"""YOLOX-Tiny as published: 300 epochs of COCO. The same as `-n yolox-tiny`."""

from yolox_distill.exp import YoloxTiny


class Exp(YoloxTiny):
    pass
