"""YOLOX networks (Ge et al. 2021). They predict and do nothing else, and carry YOLOX's parameter names."""

from yolox_distill.models.backbone import YOLOPAFPN, CSPDarknet
from yolox_distill.models.blocks import (
    BaseConv,
    Bottleneck,
    CSPLayer,
    DWConv,
    Focus,
    ResLayer,
    SiLU,
    SPPBottleneck,
    get_activation,
)
from yolox_distill.models.darknet import YOLOFPN, Darknet
from yolox_distill.models.head import YOLOXHead
from yolox_distill.models.network import YOLOX

__all__ = [
    "YOLOFPN",
    "YOLOPAFPN",
    "YOLOX",
    "BaseConv",
    "Bottleneck",
    "CSPDarknet",
    "CSPLayer",
    "DWConv",
    "Darknet",
    "Focus",
    "ResLayer",
    "SPPBottleneck",
    "SiLU",
    "YOLOXHead",
    "get_activation",
]
