"""What the losses on feature maps share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from yolox_distill.distill.base import DistillContext, DistillLoss
from yolox_distill.precision import half_function
from yolox_distill.structures import NetworkSpec

EPSILON = 1e-5


def _pointwise(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 1)


class Adapters(nn.Module):
    """A trained module a level, by default a 1×1 convolution. They run in the half type and return float32."""

    def __init__(
        self, inputs: Sequence[int], outputs: Sequence[int], build: Callable[[int, int], nn.Module] = _pointwise
    ) -> None:
        super().__init__()
        self.levels = nn.ModuleList(half_function(build(*widths)) for widths in zip(inputs, outputs, strict=True))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [adapter(level).float() for adapter, level in zip(self.levels, features, strict=True)]


class AdaptedFeatureLoss(DistillLoss):
    """Sums `distance` between the student's adapted map and the teacher's over the neck's levels."""

    needs_predictions = False
    term = "features"

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student.widths, teacher.widths)

    def distance(self, student: Tensor, teacher: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        levels = zip(self.adapters(context.student.features), context.teacher_features, strict=True)
        return {self.term: torch.stack([self.distance(*level) for level in levels]).sum()}


def standardise(features: Tensor) -> Tensor:
    """Gives each channel mean 0 and variance 1 over batch and space.

    The epsilon is inside the root: added to the deviation, it gives huge gradients on a constant channel.
    """
    if features.numel() == features.shape[1]:
        return features * 0
    # One fused kernel each way, where the formula written out would take a dozen passes.
    return torch.nn.functional.batch_norm(features, None, None, training=True, eps=EPSILON)


class Standardise(nn.Module):
    """`standardise` as a layer, so that a run which began on raw maps can switch it off and go on as it was."""

    enabled = True

    def forward(self, features: Tensor) -> Tensor:
        return standardise(features) if self.enabled else features


class RescaledFeatureLoss(DistillLoss):
    """A published loss on raw maps, run on standardised ones and held at a ratio to the detection loss's gradient.

    On raw maps its size follows the student's activations, so no fixed weight suits every network or a whole run.
    """

    default_gradient_ratio = 0.5

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.standardise = Standardise()

    @property
    def is_as_published(self) -> bool:
        """Whether it is of a run that began on raw maps."""
        return not self.standardise.enabled


def adapter_activation() -> nn.Module:
    """Returns the ReLU inside an adapter. On raw inputs, a high learning rate soon leaves most of its units dead."""
    return nn.Sequential(Standardise(), nn.ReLU())


def keep_raw_maps(loss: DistillLoss) -> None:
    """Switches a loss's `Standardise` layers off, and fixes its weight."""
    loss.default_gradient_ratio = None
    for layer in loss.modules():
        if isinstance(layer, Standardise):
            layer.enabled = False
