"""The classes and helpers from which distillation losses are built, ours and users' alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

import torch
from torch import Tensor, nn

from yolox_distill.errors import UserError
from yolox_distill.precision import half_function
from yolox_distill.structures import Assignment, NetworkSpec, Predictions, Targets

EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class DistillContext:
    """The inputs of a distillation loss, in float32. It can gain fields, so losses never build or unpack one."""

    student: Predictions
    teacher_features: tuple[Tensor, ...]
    teacher_predictions: Predictions | None  # None where no loss needs the teacher's head
    targets: Targets
    assignment: Assignment
    # Runs maps shaped as the teacher's `branch_features` through the rest of its frozen head, with gradient.
    finish_with_teacher_head: Callable[[Sequence[Tensor]], Predictions]
    teacher_stage_features: Mapping[int, Tensor] = field(default_factory=dict)  # as `student.stage_features`
    for_each_teacher: tuple["DistillContext", ...] = ()  # where there are several

    @property
    def teacher(self) -> Predictions:
        """The teacher's predictions, with its classes in the student's order."""
        if self.teacher_predictions is None:
            raise UserError(
                "A distillation loss reads context.teacher, but the teacher's head was skipped. "
                "Set needs_predictions = True on its class, or read context.teacher_features."
            )
        return self.teacher_predictions


class DistillLoss(nn.Module):
    """Maps a context to named scalar terms, which are weighted, logged and added to the detection loss.

    `forward` runs with autocast off, on float32 inputs. Submodules are trained with the student, and are
    left out of the deployable weights; wrap heavy ones in `half_function`.
    """

    # False for a loss on features alone: it then works with a teacher of other classes, whose head is skipped.
    needs_predictions: bool = True
    # False for a loss on predictions alone: of several teachers, it then sees their average once, not each in turn.
    needs_features: bool = True
    loss_weight: float = 1.0
    # For a loss whose size depends too much on the networks for any one weight to suit. See `gradient_ratio`.
    default_gradient_ratio: float | None = None
    # What it needs and these two networks do not have. The run then leaves it out, or stops if `distill` names it.
    lacks: str | None = None

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__()

    @property
    def gradient_ratio(self) -> float | None:
        """The ratio to the detection loss's gradient at which this one's is held, unless it was given a weight."""
        return None if "loss_weight" in vars(self) else self.default_gradient_ratio

    def forward(self, context: DistillContext) -> Mapping[str, Tensor | float]:
        raise UserError(f"{type(self).__name__} has no forward(self, context). Add one that returns named terms.")


def checked_terms(name: str, loss: DistillLoss, context: DistillContext) -> dict[str, Tensor]:
    """Runs the loss and returns its terms as 0-d float32 tensors on the device, or says what is wrong with them."""
    returned, device = loss(context), context.targets.boxes.device
    if not isinstance(returned, Mapping) or not returned:
        what = "no terms" if isinstance(returned, Mapping | None) else f"a bare {type(returned).__name__}"
        raise UserError(f"The loss {name!r} returns {what}. Return a dict of named scalars, as in {{{name!r}: value}}.")
    terms = {}
    for term, value in returned.items():
        if isinstance(value, Real):
            value = torch.full((), float(value), device=device)
        if not isinstance(value, Tensor) or value.dim():
            what = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
            raise UserError(
                f"The term {term!r} of the loss {name!r} {what}. Reduce it to a scalar, with .mean() or .sum()."
            )
        terms[str(term)] = value.to(device, torch.float32)
    return terms


def _pointwise(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 1)


class Adapters(nn.Module):
    """One trained module for each level, by default a 1×1 convolution. They run in half and return float32."""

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
