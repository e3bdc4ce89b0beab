"""Learning rate, closing phase, distillation weight and validations, as functions of the step number."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

from torch import Tensor

from yolox_distill.errors import UserError, suggestion

RATE_SCHEDULES = ("yoloxwarmcos", "warmcos", "cos", "multistep")
_POINTS_IN_CURVE = 10
# Scoring an image takes about half as long as learning from one, so validation adds about a sixth at most.
_LEARNT_FOR_EACH_SCORED = 3


def _falling_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


class RateScheduler(Protocol):
    def update_lr(self, step: int) -> float:
        """Returns the learning rate of step number `step`, counted from 1."""


@dataclass
class LRScheduler:
    """YOLOX's learning-rate schedules, under its names and with its arguments. `lr` is the peak."""

    name: str
    lr: float
    iters_per_epoch: int
    total_epochs: int
    _: KW_ONLY
    warmup_epochs: float = 0.0
    warmup_lr_start: float = 0.0
    no_aug_epochs: int = 0
    min_lr_ratio: float = 0.2
    milestones: Sequence[int] = ()  # epochs
    gamma: float = 0.1

    def __post_init__(self) -> None:
        if self.name not in RATE_SCHEDULES:
            raise UserError(f"There is no scheduler {self.name!r}. {suggestion(self.name, RATE_SCHEDULES)}")
        if self.name == "multistep" and not self.milestones:
            raise UserError("The scheduler 'multistep' needs milestones: the epochs at which the learning rate drops.")

    def update_lr(self, step: int) -> float:
        steps = self.total_epochs * self.iters_per_epoch
        if self.name == "multistep":
            return self.lr * self.gamma ** sum(step >= epoch * self.iters_per_epoch for epoch in self.milestones)
        if self.name == "cos":
            return self.lr * _falling_cosine(step / steps)
        warmup_epochs, closing_epochs = fit_phases(self.total_epochs, self.warmup_epochs, self.no_aug_epochs)
        warmup_steps, closing_steps = round(warmup_epochs * self.iters_per_epoch), closing_epochs * self.iters_per_epoch
        yolox = self.name == "yoloxwarmcos"
        if step <= warmup_steps:
            progress = step / warmup_steps
            return self.warmup_lr_start + (self.lr - self.warmup_lr_start) * (progress**2 if yolox else progress)
        floor, end = (self.lr * self.min_lr_ratio, steps - closing_steps) if yolox else (0.0, steps)
        progress = min((step - warmup_steps) / max(end - warmup_steps, 1), 1.0)
        return floor + (self.lr - floor) * _falling_cosine(progress)


@dataclass(frozen=True)
class DistillSchedule:
    """The factor on every distillation weight, over the run."""

    cosine: bool = False  # falls to a tenth by the stop
    ramp: float = 0.0  # the share of the run over which it rises from zero
    stop: float = 1.0  # the share of the run after which it is zero
    share_interval: int = 0  # steps between measurements of the gradient's shares; 0 for none

    def scale(self, step: int, steps: int) -> float:
        if step >= self.stop * steps:
            return 0.0
        rise = min((step + 1) / (self.ramp * steps), 1.0) if self.ramp else 1.0
        return rise * (0.1 + 0.9 * _falling_cosine(step / (self.stop * steps)) if self.cosine else 1.0)


@dataclass(frozen=True)
class StepPlan:
    """What varies from step to step. A CUDA graph takes the two numbers as tensors on the device."""

    rate: float | Tensor
    use_l1: bool = False
    distill_scale: float | Tensor = 1.0
    measure_shares: bool = False

    @property
    def distils(self) -> bool:
        return isinstance(self.distill_scale, Tensor) or self.distill_scale > 0


@dataclass(frozen=True)
class Schedule:
    """The length and the phases of a run, with its learning rate and distillation weight at each step."""

    steps_per_epoch: int
    epochs: int
    closing_epochs: int  # without mosaic or mixup, and with the L1 term
    rates: RateScheduler
    distillation: DistillSchedule = DistillSchedule()

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def mosaic_steps(self) -> int:
        return (self.epochs - self.closing_epochs) * self.steps_per_epoch

    def epoch_of(self, step: int) -> int:
        """Returns the epoch that step number `step` belongs to; both count from 1."""
        return math.ceil(step / self.steps_per_epoch)

    def at(self, step: int) -> StepPlan:
        """Returns the plan for the step that follows `step` finished ones."""
        scale = self.distillation.scale(step, self.steps)
        interval = self.distillation.share_interval
        measure_shares = bool(scale and interval) and step % interval == 0
        return StepPlan(float(self.rates.update_lr(step + 1)), step >= self.mosaic_steps, scale, measure_shares)


def fit_eval_interval(interval: int, epochs: int, images_per_epoch: int, val_images: int) -> int:
    """Returns the epochs between validations: fewer than `interval` where a short run needs that for a curve."""
    affordable = math.ceil(_LEARNT_FOR_EACH_SCORED * val_images / images_per_epoch)
    return min(interval, max(math.ceil(epochs / _POINTS_IN_CURVE), affordable))


def fit_phases(epochs: int, warmup_epochs: float, closing_epochs: int) -> tuple[float, int]:
    """Returns the epochs of warm-up and closing phase, shrunk alike until they take at most half of the run."""
    shrink = epochs / 2 / max(warmup_epochs + closing_epochs, epochs / 2)
    keeps_one = closing_epochs > 0 and epochs > 1
    closing = max(int(closing_epochs * shrink), keeps_one)
    return warmup_epochs * shrink, int(closing)
