"""The built-in distillation losses that compare the student's feature maps with the teacher's."""

import functools

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from yolox_distill.distill.base import AdaptedFeatureLoss, Adapters, DistillContext, DistillLoss, standardise
from yolox_distill.structures import NetworkSpec, Targets

_FGD_TEMPERATURE = 0.5
# On standardised maps the published weights leave four fifths of the gradient to the few foreground cells.
_FGD_WEIGHTS = {"fgd_fg": 2e-4, "fgd_bg": 1e-3, "fgd_attention": 5e-4, "fgd_global": 4e-5}
_FGD_PUBLISHED_WEIGHTS = {"fgd_fg": 2e-3, "fgd_bg": 1e-3, "fgd_attention": 1e-3, "fgd_global": 1e-5}
_MAX_MASK_VALUES_AT_ONCE = 2**24


def _squared_error(student: Tensor, teacher: Tensor, reduction: str = "mean") -> Tensor:
    # mse_loss lays its gradient out in the order of the dimensions, and layers are slow on one unlike their maps.
    return mse_loss(student.movedim(1, -1), teacher.movedim(1, -1), reduction=reduction)


class HintLoss(AdaptedFeatureLoss):
    """Hints (Romero et al. 2015): the mean squared error between the student's adapted maps and the teacher's."""

    term = "hint"

    def distance(self, student: Tensor, teacher: Tensor) -> Tensor:
        return _squared_error(student, teacher)


class ChannelWiseLoss(AdaptedFeatureLoss):
    """Channel-wise distillation (Shu et al. 2021): the KL divergence between each channel's softmax over positions."""

    term = "cwd"
    loss_weight = 2.0
    temperature = 1.0

    def distance(self, student: Tensor, teacher: Tensor) -> Tensor:
        log_student, log_teacher = self._log_distribution(student), self._log_distribution(teacher)
        return self.temperature**2 * (log_teacher.exp() * (log_teacher - log_student)).sum(1).mean()

    def _log_distribution(self, features: Tensor) -> Tensor:
        by_position = standardise(features).flatten(2).transpose(1, 2)  # [images, positions, channels]
        logits = by_position / self.temperature
        # CUDA's log_softmax over a middle dimension leaves one thread to walk all positions. A reduction shares them.
        return logits - logits.logsumexp(1, keepdim=True)


class PearsonLoss(AdaptedFeatureLoss):
    """PKD (Cao et al. 2022): one minus the Pearson correlation of each pair of channels, whatever their magnitudes."""

    term = "pkd"
    loss_weight = 6.0

    def distance(self, student: Tensor, teacher: Tensor) -> Tensor:
        return _uncorrelated(student, teacher)


def _uncorrelated(student: Tensor, teacher: Tensor) -> Tensor:
    return _squared_error(standardise(student), standardise(teacher)) / 2


class BackboneLoss(DistillLoss):
    """PKD between the stages of the two backbones that have the same stride, as hints (Romero et al. 2015).

    A neck's maps serve the classes that it was trained on. A backbone's are general, so any teacher's help.
    """

    needs_predictions = False
    loss_weight = 4.0

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.strides = sorted(student.stage_widths.keys() & teacher.stage_widths.keys())
        narrow, wide = ([one.stage_widths[stride] for stride in self.strides] for one in (student, teacher))
        self.adapters = Adapters(narrow, wide)
        if not self.strides:
            self.lacks = "a backbone that is not frozen, in networks that keep the forward of YOLOX and YOLOPAFPN"

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        adapted = self.adapters([context.student.stage_features[stride] for stride in self.strides])
        taught = (context.teacher_stage_features[stride].float() for stride in self.strides)
        return {"backbone": torch.stack([_uncorrelated(*pair) for pair in zip(adapted, taught, strict=True)]).sum()}


class Standardise(nn.Module):
    """A layer that applies `standardise`, unless `keep_raw_maps` has switched it off."""

    enabled = True

    def forward(self, features: Tensor) -> Tensor:
        return standardise(features) if self.enabled else features


class RescaledFeatureLoss(DistillLoss):
    """A loss that was published for raw maps, run here on standardised ones and with an adjusted weight.

    On raw maps its size follows the student's activations, so no fixed weight suits every network or a whole run.
    """

    default_gradient_ratio = 0.5

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.standardise = Standardise()

    @property
    def is_as_published(self) -> bool:
        """Whether `keep_raw_maps` has been applied to it."""
        return not self.standardise.enabled


def _adapter_activation() -> nn.Module:
    """Returns the ReLU inside an adapter. On raw inputs, a high learning rate soon leaves most of its units dead."""
    return nn.Sequential(Standardise(), nn.ReLU())


def keep_raw_maps(loss: DistillLoss) -> None:
    """Makes a `RescaledFeatureLoss` run as it was published: on raw maps, and with a fixed weight."""
    loss.default_gradient_ratio = None
    for layer in loss.modules():
        if isinstance(layer, Standardise):
            layer.enabled = False


class WeightedHintLoss(RescaledFeatureLoss):
    """Hints on standardised maps, weighted by the teacher's score, as Ultralytics distils its detectors."""

    loss_weight = 6.0

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student.widths, teacher.widths, _two_layers)

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        teacher = context.teacher
        scores, count = teacher.scores().amax(2), len(teacher.level_shapes)
        weights = scores.split([rows * columns for rows, columns in teacher.level_shapes], dim=1)
        levels = zip(self.adapters(context.student.features), context.teacher_features, weights, strict=True)
        errors = []
        for adapted, target, weight in levels:
            error = (self.standardise(adapted) - self.standardise(target)).square().mean(1).flatten(1)
            # Over its own sum, a level on which the teacher sees nothing would give a few stray positions a full say.
            total = weight.sum() if self.is_as_published else scores.sum() / count
            errors.append((weight * error).sum() / total.clamp(min=1e-6))
        return {"weighted_hint": torch.stack(errors).sum()}


def _two_layers(narrow: int, wide: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(narrow, wide, 1), _adapter_activation(), nn.Conv2d(wide, wide, 1))


class MaskedGenerativeLoss(RescaledFeatureLoss):
    """Masked generative distillation (Yang et al. 2022): the teacher's map is rebuilt from part of the student's."""

    needs_predictions = False
    loss_weight = 2e-5
    masked_share = 0.65

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student.widths, teacher.widths)
        self.generators = Adapters(teacher.widths, teacher.widths, _generator)

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        masked = [
            level * (torch.rand(len(level), 1, *level.shape[2:], device=level.device) >= self.masked_share)
            for level in map(self.standardise, self.adapters(context.student.features))
        ]
        levels = zip(
            *(map(self.standardise, maps) for maps in (self.generators(masked), context.teacher_features)), strict=True
        )
        errors = [_squared_error(generated, target, reduction="sum") / len(target) for generated, target in levels]
        return {"mgd": torch.stack(errors).sum()}


def _generator(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), _adapter_activation(), nn.Conv2d(outputs, outputs, 3, padding=1)
    )


class FocalGlobalLoss(RescaledFeatureLoss):
    """Focal and global distillation (Yang et al. 2022), on the neck's standardised maps.

    It compares foreground and background separately, weighted by the teacher's attention, and also the global context.
    """

    needs_predictions = False

    def __init__(self, student: NetworkSpec, teacher: NetworkSpec) -> None:
        super().__init__(student, teacher)
        self.adapters = Adapters(student.widths, teacher.widths)
        self.student_contexts = nn.ModuleList(map(_GlobalContext, teacher.widths))
        self.teacher_contexts = nn.ModuleList(map(_GlobalContext, teacher.widths))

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
        totals = torch.stack(levels).sum(0)
        weights = _FGD_PUBLISHED_WEIGHTS if self.is_as_published else _FGD_WEIGHTS
        return {name: weight * total for (name, weight), total in zip(weights.items(), totals, strict=True)}


class _GlobalContext(nn.Module):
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
    """Returns attention over positions, [images, rows, columns], and over channels; each averages 1."""
    images, channels, rows, columns = features.shape
    magnitude = features.abs() / _FGD_TEMPERATURE
    where = rows * columns * magnitude.mean(1).flatten(1).softmax(1)
    return where.view(images, rows, columns), channels * magnitude.mean((2, 3), keepdim=True).softmax(1)


def _foreground(targets: Targets, stride: int, rows: int, columns: int) -> Tensor:
    """Returns [images, rows, columns]: one over the cell count of the smallest box that touches each cell, or 0."""
    x1, y1, x2, y2 = (targets.boxes / stride)[..., None].unbind(2)

    def touched(low: Tensor, high: Tensor, count: int) -> Tensor:
        cells = torch.arange(count, device=low.device)
        return ((cells + 1 > low) & (cells < high) & targets.valid[..., None]).float()

    down, across = touched(y1, y2, rows), touched(x1, x2, columns)
    down = down / (down.sum(2, keepdim=True) * across.sum(2, keepdim=True)).clamp(min=1)
    boxes_at_once = max(_MAX_MASK_VALUES_AT_ONCE // (len(down) * rows * columns), 1)
    chunks = zip(down.split(boxes_at_once, dim=1), across.split(boxes_at_once, dim=1), strict=True)
    return functools.reduce(torch.maximum, ((ys[..., None] * xs[..., None, :]).amax(1) for ys, xs in chunks))
