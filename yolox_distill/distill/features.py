"""What the losses on feature maps share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from yolox_distill.precision import half_function
from yolox_distill.structures import NetworkSpec


class Adapters(nn.Module):
    """A trained 1×1 convolution a level, from the student's width to the teacher's; float32 in and out."""

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__()
        widths = zip(student.widths, teacher.widths, strict=True)
        self.levels = nn.ModuleList(half_function(nn.Conv2d(narrow, wide, 1)) for narrow, wide in widths)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [adapter(level).float() for adapter, level in zip(self.levels, features, strict=True)]


def standardise(features: Tensor) -> Tensor:
    """Gives each channel mean 0 and variance 1 over batch and space.

    The epsilon is inside the root: added to the deviation, it gives huge gradients on a constant channel.
    """
    if features.numel() == features.shape[1]:
        return features * 0
    # One fused kernel each way, where the formula written out would take a dozen passes.
    return torch.nn.functional.batch_norm(features, None, None, training=True, eps=1e-5)
