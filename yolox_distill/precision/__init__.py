"""Mixed precision. Nothing outside this package mentions torch.amp."""

from yolox_distill.precision.modes import Precision, float32_region
from yolox_distill.precision.pins import float32_function, half_function

__all__ = ["Precision", "float32_function", "float32_region", "half_function"]
