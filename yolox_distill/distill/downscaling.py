"""Teaching from a larger input than the student's, after Qi et al. (2021), Multi-scale aligned distillation.

A batch is built at the teacher's size and shrunk for the student. The teacher's output is then moved onto the student's
grid, so that the losses see two networks of one size.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn import functional as F

from yolox_distill.boxes import centres_and_sizes
from yolox_distill.data.loading.source import Size
from yolox_distill.distill.teachers.frozen import TeacherOutput
from yolox_distill.errors import UserError
from yolox_distill.losses.assignment import take
from yolox_distill.structures import NetworkSpec, Predictions, Targets

_BACKGROUND = -1e4  # an objectness logit
_LARGE_BOX = 4.0  # in strides of a level that is coarser than any of the teacher's
_SMALLEST_SIDE = 1e-3  # in strides


@dataclass(frozen=True)
class Downscaling:
    """Shrinks a batch for the student, and moves the teacher's output for the whole batch onto the student's grid."""

    student_sizes: Mapping[Size, Size]  # by the size of a batch
    ratio: float  # of the teacher's side to the student's

    def batch(self, images: Tensor, targets: Targets) -> tuple[Tensor, Targets]:
        """Returns the student's images and labels, resized bilinearly as a deployed network's input is."""
        given = (images.shape[2], images.shape[3])
        size = self.student_sizes[given]
        boxes = _scaled(targets.boxes, given, size)
        return F.interpolate(images, size, mode="bilinear"), replace(targets, boxes=boxes)

    def spec(self, teacher: NetworkSpec, student: NetworkSpec) -> NetworkSpec:
        """Returns what the losses will see of the teacher."""
        widths, stages = dict(zip(teacher.strides, teacher.widths, strict=True)), teacher.stage_widths
        return NetworkSpec(
            tuple(widths[self._counterpart(stride, widths)] for stride in student.strides),
            student.strides,
            teacher.num_classes,
            stage_widths={own: stages[self._counterpart(own, stages)] for own in student.stage_widths if stages},
        )

    def output(self, taught: TeacherOutput, given: Size, student: Predictions) -> TeacherOutput:
        """Returns the teacher's output for a batch of size `given`, on the student's grid."""
        maps = dict(zip(student.level_strides, taught.features, strict=True))
        features = self._maps(maps, dict(zip(student.level_strides, student.features, strict=True)))
        stages = self._maps(taught.stages, student.stage_features) if taught.stages else {}
        neck = tuple(features.values())
        predictions = taught.predictions and replace(
            self._predictions(taught.predictions, given, student), features=neck, stage_features=stages
        )
        members = tuple(self.output(member, given, student) for member in taught.members)
        return TeacherOutput(neck, predictions, _no_head, stages, members)

    def _counterpart(self, stride: int, strides: Iterable[int]) -> int:
        """Returns the teacher's stride whose cells come nearest in size to the student's."""
        return min(strides, key=lambda other: abs(math.log(other / self.ratio / stride)))

    def _maps(self, teacher: Mapping[int, Tensor], student: Mapping[int, Tensor]) -> dict[int, Tensor]:
        return {
            stride: F.interpolate(teacher[self._counterpart(stride, teacher)].float(), own.shape[2:], mode="bilinear")
            for stride, own in student.items()
        }

    def _predictions(self, teacher: Predictions, given: Size, student: Predictions) -> Predictions:
        """Gives each of the student's anchors the most confident of the teacher's anchors over its cell."""
        centres, sizes = centres_and_sizes(_scaled(teacher.boxes(), given, self.student_sizes[given]))
        shapes, strides = teacher.level_shapes, teacher.level_strides
        counts = [rows * columns for rows, columns in shapes]
        objectness, coarsest = teacher.objectness.split(counts, dim=1), len(counts) - 1
        goes_to = [min(strides, key=lambda own: abs(math.log(other / self.ratio / own))) for other in strides]
        logits, anchors = [], []
        for stride, shape in zip(student.level_strides, student.level_shapes, strict=True):
            sources = {level: objectness[level] for level, own in enumerate(goes_to) if own == stride}
            if not sources:
                is_large = sizes[:, -counts[-1] :].prod(2) > (_LARGE_BOX * stride) ** 2
                sources = {coarsest: objectness[coarsest].where(is_large, _BACKGROUND)}
            pooled = {
                level: F.adaptive_max_pool2d(values.unflatten(1, shapes[level]), shape, return_indices=True)
                for level, values in sources.items()
            }
            best, source = torch.stack([values for values, _ in pooled.values()]).max(0, keepdim=True)
            rows = torch.stack([cells + sum(counts[:level]) for level, (_, cells) in pooled.items()])
            logits.append(best[0].flatten(1))
            anchors.append(rows.gather(0, source)[0].flatten(1))
        chosen = torch.cat(anchors, dim=1)
        offsets = take(centres, chosen) / student.strides - student.cells
        log_sizes = (take(sizes, chosen) / student.strides).clamp(min=_SMALLEST_SIDE).log()
        raw_boxes, classes = torch.cat([offsets, log_sizes], dim=2), take(teacher.classes, chosen)
        return Predictions(raw_boxes, torch.cat(logits, dim=1), classes, (), student.level_strides)


def _scaled(boxes: Tensor, given: Size, size: Size) -> Tensor:
    xs, ys = boxes.unflatten(2, (2, 2)).unbind(3)
    return torch.stack([xs * (size[1] / given[1]), ys * (size[0] / given[0])], dim=3).flatten(2)


def _no_head(_: Sequence[Tensor]) -> NoReturn:
    raise UserError(
        "A distillation loss calls finish_with_teacher_head, which cannot work across input sizes. "
        "Leave that loss out, or set teacher_size to the input size."
    )
