"""The few types that networks, losses and the trainer pass to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from yolox_distill.boxes import corners

__all__ = ["Assignment", "NetworkSpec", "Predictions", "Targets"]

LARGEST_STRIDE = 32  # of which an input's sides are multiples
# Far past any image, yet a box's area still fits float32.
_MAX_LOG_SIZE = 30.0


@dataclass(frozen=True)
class NetworkSpec:
    """What a distillation loss needs to know of a network in order to build its adapters."""

    widths: tuple[int, ...]  # channels of the neck's maps, finest first
    strides: tuple[int, ...]
    num_classes: int
    branch_widths: tuple[int, ...] = ()  # channels of `Predictions.branch_features`
    # Channels of `Predictions.stage_features`, by stride. A student's leave out the stages that are frozen.
    stage_widths: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Predictions:
    """All that a network returns, in train and eval mode alike.

    Anchors run through the levels, finest first, row by row.
    """

    raw_boxes: Tensor  # [images, anchors, 4]: offset from the cell, and log size, both in strides
    objectness: Tensor  # [images, anchors], logits
    classes: Tensor  # [images, anchors, classes], logits
    features: tuple[Tensor, ...]  # the neck's maps, [images, channels, rows, columns] a level
    level_strides: tuple[int, ...]
    # The maps halfway through the head, each level's class branch then its box branch. `float()` leaves them.
    branch_features: tuple[Tensor, ...] = ()
    # The backbone's maps by stride, which `float()` also leaves. A neck with a forward of its own shows none.
    stage_features: Mapping[int, Tensor] = field(default_factory=dict)

    @property
    def level_shapes(self) -> list[tuple[int, int]]:
        return [(level.shape[2], level.shape[3]) for level in self.features]

    @cached_property
    def _grid(self) -> Tensor:
        levels = []
        for (rows, columns), stride in zip(self.level_shapes, self.level_strides, strict=True):
            index = torch.arange(rows * columns, device=self.raw_boxes.device)
            levels.append(torch.stack([index % columns, index // columns, torch.full_like(index, stride)], 1))
        return torch.cat(levels).float()

    @property
    def cells(self) -> Tensor:
        """[anchors, 2]: each anchor's column and row in its level."""
        return self._grid[:, :2]

    @property
    def strides(self) -> Tensor:
        """[anchors, 1]"""
        return self._grid[:, 2:]

    def boxes(self) -> Tensor:
        """Returns [images, anchors, 4]: corners in input pixels, in float32 under every precision."""
        return decode_boxes(self.raw_boxes, self.cells, self.strides)

    def scores(self) -> Tensor:
        """Returns [images, anchors, classes]: objectness times class probability, in float32."""
        return self.objectness.float().sigmoid()[..., None] * self.classes.float().sigmoid()

    def float(self) -> "Predictions":
        return replace(
            self,
            raw_boxes=self.raw_boxes.float(),
            objectness=self.objectness.float(),
            classes=self.classes.float(),
            features=tuple(level.float() for level in self.features),
        )


def decode_boxes(raw_boxes: Tensor, cells: Tensor, strides: Tensor) -> Tensor:
    offsets, log_sizes = raw_boxes.float().chunk(2, dim=-1)
    return corners((offsets + cells) * strides, log_sizes.clamp(max=_MAX_LOG_SIZE).exp() * strides)


@dataclass(frozen=True)
class Targets:
    """A batch's labels, padded to its fullest image and to at least one row."""

    boxes: Tensor  # [images, rows, 4]: corners in input pixels, float32 under every precision
    classes: Tensor  # [images, rows], int64
    valid: Tensor  # [images, rows], False on padding
    labelled: Tensor | None = None  # [images], False where nobody drew boxes; None in a run without such images

    @classmethod
    def padded(cls, boxes: Sequence[ArrayLike], classes: Sequence[ArrayLike]) -> "Targets":
        """Builds the batch from each image's [n, 4] corners and [n] classes."""
        counts = np.array([np.size(labels) for labels in classes])
        valid = np.arange(max(counts.max(), 1)) < counts[:, None]
        padded_boxes = np.zeros((*valid.shape, 4), dtype=np.float32)
        padded_classes = np.zeros(valid.shape, dtype=np.int64)
        padded_boxes[valid] = np.concatenate([np.reshape(image, (-1, 4)) for image in boxes])
        padded_classes[valid] = np.concatenate([np.reshape(image, -1) for image in classes])
        return cls(torch.from_numpy(padded_boxes), torch.from_numpy(padded_classes), torch.from_numpy(valid))


@dataclass(frozen=True)
class Assignment:
    """Which box each anchor must predict. It carries no gradient."""

    matched_box: Tensor  # [images, anchors]: a row of the targets, or -1 for background
    matched_iou: Tensor  # [images, anchors]: the IoU with that box, or 0

    @property
    def positive(self) -> Tensor:
        return self.matched_box >= 0


@dataclass(frozen=True)
class Batch:
    """The images and labels of one training step."""

    images: Tensor  # [images, height, width, 3]: BGR in uint8, a quarter of float32's bytes to move
    targets: Targets

    def tensors(self) -> tuple[Tensor, ...]:
        targets = self.targets
        tensors = (self.images, targets.boxes, targets.classes, targets.valid)
        return tensors if targets.labelled is None else (*tensors, targets.labelled)

    def split(self, parts: int) -> list["Batch"]:
        pieces = zip(*(tensor.tensor_split(parts) for tensor in self.tensors()), strict=True)
        return [Batch(images, Targets(*targets)) for images, *targets in pieces]

    def pin_memory(self) -> "Batch":
        """Returns the batch in pinned memory. torch's DataLoader calls it."""
        images, *targets = (tensor.pin_memory() for tensor in self.tensors())
        return Batch(images, Targets(*targets))

    def to(self, device: torch.device) -> "Batch":
        images, *targets = (tensor.to(device, non_blocking=True) for tensor in self.tensors())
        return Batch(images, Targets(*targets))


def network_input(images: Tensor) -> Tensor:
    """Returns [images, height, width, 3] in uint8 as networks take it: float32, 0 to 255, channels last."""
    return images.permute(0, 3, 1, 2).float()
