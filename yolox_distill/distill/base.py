"""The extension point for distillation methods."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from yolox_distill.errors import UserError
from yolox_distill.structures import Assignment, NetworkSpec, Predictions, Targets


@dataclass(frozen=True, kw_only=True)
class DistillContext:
    """All that a loss may look at, in float32. It can gain fields, so losses never build or unpack one."""

    student: Predictions
    teacher_features: tuple[Tensor, ...]
    teacher_predictions: Predictions | None  # None where no loss needs the teacher's head
    targets: Targets
    assignment: Assignment
    # Runs maps shaped as the teacher's `branch_features` through the rest of its frozen head, with gradient.
    finish_with_teacher_head: Callable[[Sequence[Tensor]], Predictions]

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
    loss_weight: float = 1.0

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__()

    def forward(self, context: DistillContext) -> Mapping[str, Tensor | float]:
        raise UserError(f"{type(self).__name__} has no forward(self, context). Add one that returns named terms.")
