"""The student and its losses as one trainable module."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolox_distill.distill.base import DistillContext, DistillLoss, checked_terms
from yolox_distill.distill.downscaling import Downscaling
from yolox_distill.distill.prediction_losses import with_pseudo_labels
from yolox_distill.distill.teachers.frozen import TeacherOutput
from yolox_distill.errors import UserError
from yolox_distill.losses import detection_loss, simota
from yolox_distill.models.batch_norm import stop_counting_batches
from yolox_distill.precision import float32_region
from yolox_distill.structures import Assignment, Predictions, Targets
from yolox_distill.training.shares import NeckGradients, ShareKeeper, neck_gradients

DETECTION = "detection"
TOTAL = "total"

Terms = dict[str, Tensor]


class Losses(NamedTuple):
    """The loss terms of one forward pass, and the student's maps at which their gradients can be compared."""

    terms: dict[str, Terms]  # weighted 0-d float32 tensors on the device, by the name of their loss
    neck: tuple[Tensor, ...]  # the student's maps
    stages: tuple[Tensor, ...]  # and its backbone's

    def at_neck(self, loss_scale: Tensor) -> NeckGradients | None:
        """Returns each term's gradient at those maps, or None if the neck is frozen."""
        if not all(level.requires_grad for level in self.neck):
            return None
        maps = [*self.neck, *(stage for stage in self.stages if stage.requires_grad)]
        return neck_gradients(self.terms, maps, loss_scale)


class TrainingModel(nn.Module):
    """All that the optimizer sees: the student, and the distillation losses with their adapters."""

    def __init__(
        self,
        student: nn.Module,
        distill_losses: Mapping[str, DistillLoss] | None = None,
        *,
        teacher_assigns: bool = False,
        uses_pseudo_labels: bool = False,
        distill_share: float | None = None,
    ) -> None:
        super().__init__()
        self.student = student
        stop_counting_batches(student)
        self.losses = dict(distill_losses or {})
        self.distill = nn.ModuleDict(self.losses)
        self.teacher_assigns, self.uses_pseudo_labels = teacher_assigns, uses_pseudo_labels
        self.learns_labels = True  # False leaves the detection loss out while there is a teacher
        self.downscaling: Downscaling | None = None  # where the batches are larger than the student's input
        ratios = [
            distill_share / (1 - distill_share) / len(self.losses) if distill_share else loss.gradient_ratio
            for loss in self.losses.values()
        ]
        self.share_keeper = ShareKeeper(ratios) if any(ratios) else None

    @property
    def distils(self) -> bool:
        return bool(self.losses) or self.needs_teacher_head

    @property
    def needs_teacher_head(self) -> bool:
        by_losses = any(loss.needs_predictions for loss in self.losses.values())
        return by_losses or self.teacher_assigns or self.uses_pseudo_labels

    def forward(
        self,
        images: Tensor,
        targets: Targets,
        teacher: TeacherOutput | None,
        *,
        use_l1: bool = False,
        distill_scale: float | Tensor = 1.0,
    ) -> Losses:
        given = (images.shape[2], images.shape[3])
        if self.downscaling:
            images, targets = self.downscaling.batch(images, targets)
        predictions = self.student(images)
        with float32_region():
            if teacher and self.downscaling:
                teacher = self.downscaling.output(teacher, given, predictions)
            assigner = teacher.predictions if teacher and self.teacher_assigns else None
            assignment = simota(assigner or predictions, targets)
            terms = {DETECTION: detection_loss(predictions, targets, assignment, use_l1=use_l1)}
            if teacher:
                context = _context(predictions.float(), teacher, targets, assignment)
                terms |= self._distillation_terms(context, distill_scale)
                if not self.learns_labels:
                    del terms[DETECTION]
                elif self.uses_pseudo_labels and targets.labelled is not None:
                    terms[DETECTION] = with_pseudo_labels(
                        terms[DETECTION], context.student, context.teacher, targets.labelled
                    )
        return Losses(terms, predictions.features, tuple(predictions.stage_features.values()))

    def _distillation_terms(self, context: DistillContext, scale: float | Tensor) -> dict[str, Terms]:
        # A copy, because the backward pass must see the factors that the forward pass used.
        factors: Any = self.share_keeper.factors.clone() if self.share_keeper else [1.0] * len(self.losses)
        weighted = {}
        for (name, loss), factor in zip(self.losses.items(), factors, strict=True):
            terms = checked_terms(name, loss, context)
            weighted[name] = {term: value * (loss.loss_weight * scale * factor) for term, value in terms.items()}
        return weighted


def _context(student: Predictions, teacher: TeacherOutput, targets: Targets, assignment: Assignment) -> DistillContext:
    return DistillContext(
        student=student,
        teacher_features=teacher.features,
        teacher_predictions=teacher.predictions,
        targets=targets,
        assignment=assignment,
        finish_with_teacher_head=teacher.finish_head,
        teacher_stage_features=teacher.stages,
        for_each_teacher=tuple(_context(student, member, targets, assignment) for member in teacher.members),
    )


def all_terms(losses: Mapping[str, Terms]) -> Terms:
    """Returns the terms of all losses in one dict, with their sum first, under `TOTAL`."""
    terms: Terms = {}
    owners = {TOTAL: "the sum of all terms"}
    for name, own_terms in losses.items():
        for term, value in own_terms.items():
            if term in owners:
                raise UserError(f"The loss {name!r} returns a term {term!r}, as does {owners[term]}. Rename it.")
            owners[term], terms[term] = f"the loss {name!r}", value
    return {TOTAL: torch.stack(list(terms.values())).sum(), **terms}
