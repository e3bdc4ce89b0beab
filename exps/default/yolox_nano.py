"""YOLOX-Nano as published: 300 epochs of COCO. The same as `-n yolox-nano`."""

from yolox_distill.exp import YoloxNano


class Exp(YoloxNano):
    pass
