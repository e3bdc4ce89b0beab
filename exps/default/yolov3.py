"""YOLOX-Darknet53 as published: 300 epochs of COCO. The same as `-n yolov3`."""

from yolox_distill.exp.presets import YoloxDarknet53


class Exp(YoloxDarknet53):
    pass
