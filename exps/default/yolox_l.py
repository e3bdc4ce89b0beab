"""YOLOX-L as published: 300 epochs of COCO. The same as `-n yolox-l`."""

from yolox_distill.exp import YoloxL


class Exp(YoloxL):
    pass
