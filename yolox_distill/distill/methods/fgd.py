"""Focal and global distillation (Yang et al. 2022), on the neck's standardised maps."""

import functools

import torch
from torch import Tensor, nn

from yolox_distill.distill.base import DistillContext
from yolox_distill.distill.features import Adapters, RescaledFeatureLoss
from yolox_distill.structures import NetworkSpec, Targets

_TEMPERATURE = 0.5
# On standardised maps the published weights leave four fifths of the gradient to the few foreground cells.
_WEIGHTS = {"fgd_fg": 2e-4, "fgd_bg": 1e-3, "fgd_attention": 5e-4, "fgd_global": 4e-5}
_PUBLISHED_WEIGHTS = {"fgd_fg": 2e-3, "fgd_bg": 1e-3, "fgd_attention": 1e-3, "fgd_global": 1e-5}
_MAX_MASK_VALUES_AT_ONCE = 2**24


class FocalGlobalLoss(RescaledFeatureLoss):
    """Foreground and background are matched apart, under the teacher's attention, and so is their context."""

    needs_predictions = False

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student.widths, teacher.widths)
        self.student_contexts = nn.ModuleList(map(GlobalContext, teacher.widths))
        self.teacher_contexts = nn.ModuleList(map(GlobalContext, teacher.widths))

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        levels = []
        for level, adapted in enumerate(self.adapters(context.student.features)):
            student, teacher = self.standardise(adapted), self.standardise(context.teacher_features[level])
            where, which = _attention(teacher)
            student_where, student_which = _attention(student)
            error = ((student - teacher).square() * which).sum(1) * where

            foreground = _foreground(context.targets, context.student.level_strides[level], *teacher.shape[2:])
            empty = foreground == 0
            background = empty / empty.sum((1, 2), keepdim=True).clamp(min=1)
            attention = (student_where - where).abs().sum() + (student_which - which).abs().sum()
            # At a detector's learning rate, the blocks' undamped offsets soon outweigh the maps that they are added to.
            gain = 1.0 if self.is_as_published else 1 / teacher.shape[1]
            in_context = self.student_contexts[level](student, gain) - self.teacher_contexts[level](teacher, gain)
            terms = [(error * foreground).sum(), (error * background).sum(), attention, in_context.square().sum()]
            levels.append(torch.stack(terms) / len(teacher))
        totals, weights = torch.stack(levels).sum(0), _PUBLISHED_WEIGHTS if self.is_as_published else _WEIGHTS
        return {name: weight * total for (name, weight), total in zip(weights.items(), totals, strict=True)}


class GlobalContext(nn.Module):
    """Pools a map by attention, and adds a transform of the result back everywhere (Cao et al. 2019)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attention = nn.Conv2d(channels, 1, 1)
        self.squeeze = nn.Linear(channels, channels // 2)
        self.norm = nn.LayerNorm(channels // 2)
        self.expand = nn.Linear(channels // 2, channels)
        nn.init.zeros_(self.expand.weight)
        nn.init.zeros_(self.expand.bias)

    def forward(self, features: Tensor, gain: float) -> Tensor:
        pooled = (features.flatten(2) * self.attention(features).flatten(2).softmax(2)).sum(2)
        return features + gain * self.expand(self.norm(self.squeeze(pooled)).relu())[..., None, None]


def _attention(features: Tensor) -> tuple[Tensor, Tensor]:
    """Over positions, [images, rows, columns], and over channels, [images, channels, 1, 1]; each averages 1."""
    images, channels, rows, columns = features.shape
    magnitude = features.abs() / _TEMPERATURE
    where = rows * columns * magnitude.mean(1).flatten(1).softmax(1)
    return where.view(images, rows, columns), channels * magnitude.mean((2, 3), keepdim=True).softmax(1)


def _foreground(targets: Targets, stride: int, rows: int, columns: int) -> Tensor:
    """[images, rows, columns]: one over the cell count of the smallest box that touches each cell, or 0."""
    x1, y1, x2, y2 = (targets.boxes / stride)[..., None].unbind(2)

    def touched(low: Tensor, high: Tensor, count: int) -> Tensor:
        cells = torch.arange(count, device=low.device)
        return ((cells + 1 > low) & (cells < high) & targets.valid[..., None]).float()

    down, across = touched(y1, y2, rows), touched(x1, x2, columns)
    down = down / (down.sum(2, keepdim=True) * across.sum(2, keepdim=True)).clamp(min=1)
    boxes_at_once = max(_MAX_MASK_VALUES_AT_ONCE // (len(down) * rows * columns), 1)
    chunks = zip(down.split(boxes_at_once, dim=1), across.split(boxes_at_once, dim=1), strict=True)
    return functools.reduce(torch.maximum, ((ys[..., None] * xs[..., None, :]).amax(1) for ys, xs in chunks))
