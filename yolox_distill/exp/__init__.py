"""Experiments: the settings of a run, and the hooks that build its parts."""

from yolox_distill.exp.base import Exp
from yolox_distill.exp.loading import get_exp
from yolox_distill.exp.presets import YoloxL, YoloxM, YoloxNano, YoloxS, YoloxTiny, YoloxX

__all__ = ["Exp", "YoloxL", "YoloxM", "YoloxNano", "YoloxS", "YoloxTiny", "YoloxX", "get_exp"]
