"""YOLOX networks (Ge et al. 2021). They predict and do nothing else, and carry YOLOX's parameter names."""

from yolox_distill.models.backbone import YOLOPAFPN, CSPDarknet
from yolox_distill.models.blocks import BaseConv, Bottleneck, CSPLayer, DWConv
from yolox_distill.models.head import YOLOXHead
from yolox_distill.models.network import YOLOX

__all__ = ["YOLOPAFPN", "YOLOX", "BaseConv", "Bottleneck", "CSPDarknet", "CSPLayer", "DWConv", "YOLOXHead"]
