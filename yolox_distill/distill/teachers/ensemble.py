"""An ensemble of teachers, and distilling from each of its members."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from yolox_distill.distill.base import DistillContext, DistillLoss, checked_terms
from yolox_distill.distill.teachers.frozen import UNKNOWN_CLASS_LOGIT, BaseTeacher, Teacher, TeacherOutput
from yolox_distill.precision import float32_region
from yolox_distill.structures import Predictions

_NEVER = -1e4  # a log-probability; minus infinity would give NaN where it meets itself
_EPSILON = 1e-7


class Ensemble(BaseTeacher):
    """Several teachers whose predictions are averaged, if together they know all the student's classes.

    Each member keeps its own feature maps. Their layers' paths start with the member's index, from 0.
    """

    def __init__(self, members: Sequence[Teacher]) -> None:
        self._members, self.name = tuple(members), " + ".join(member.name for member in members)
        self.network = nn.ModuleList(member.network for member in members)
        known = map(any, zip(*(member.known_classes for member in members), strict=True))
        self.knows_every_class = all(compress(known, members[0].needed))
        self._lead = self.predictors[0] if self.predictors else 0
        self.spec = members[self._lead].spec
        self._knows = torch.tensor(
            [members[index].known_classes for index in self.predictors], device=members[0].device
        )

    @property
    def members(self) -> Sequence[Teacher]:
        return self._members

    @torch.no_grad()
    def __call__(self, images: Tensor, *, with_head: bool = True) -> TeacherOutput:
        outputs = [
            member(images, with_head=with_head and index in self.predictors)
            for index, member in enumerate(self._members)
        ]
        if predictions := [output.predictions for output in outputs if output.predictions]:
            with float32_region():
                mean = average_predictions(predictions, self._knows)
            for index, one in zip(self.predictors, predictions, strict=True):
                with_own_maps = replace(mean, features=one.features, branch_features=one.branch_features)
                outputs[index] = outputs[index]._replace(predictions=with_own_maps)
        return outputs[self._lead]._replace(members=tuple(outputs))


def average_predictions(predictions: Sequence[Predictions], knows: Tensor) -> Predictions:
    """Returns predictions whose score for each class is the mean score of the teachers that know it.

    `knows` is [teachers, classes]. A teacher's classes and boxes mean nothing where it sees no object, so each
    counts by its objectness. Where all teachers know all classes, the objectness is their mean.
    """
    log_objectness = logsigmoid(torch.stack([one.objectness for one in predictions]))[..., None]
    classes = torch.stack([one.classes for one in predictions])  # [teachers, images, anchors, classes]
    log_class_weights = torch.where(knows, -knows.sum(0).log(), _NEVER)[:, None, None]
    log_scores = (log_class_weights + log_objectness + logsigmoid(classes)).logsumexp(0)

    # The teachers that know the likeliest class say whether there is an object, and where.
    likeliest = log_scores.argmax(2, keepdim=True).expand(len(predictions), -1, -1, -1)
    log_weights = log_class_weights.expand_as(classes).gather(3, likeliest) + log_objectness
    log_presence = log_weights.logsumexp(0)
    return replace(
        predictions[0],
        raw_boxes=(log_weights.softmax(0) * torch.stack([one.raw_boxes for one in predictions])).sum(0),
        objectness=_logit(log_presence.squeeze(2)),
        classes=_logit(log_scores - log_presence).where(knows.any(0), UNKNOWN_CLASS_LOGIT),
    )


def _logit(log_probability: Tensor) -> Tensor:
    return log_probability - (-log_probability.expm1()).clamp(min=_EPSILON).log()


class ForEachTeacher(DistillLoss):
    """The mean of one loss over the members of an ensemble, each with a copy, and so adapters, of its own."""

    def __init__(self, name: str, copies: Mapping[int, DistillLoss]) -> None:
        nn.Module.__init__(self)
        self.name, self.by_index = name, dict(copies)
        self.copies = nn.ModuleList(copies.values())
        self.needs_predictions = any(copy.needs_predictions for copy in copies.values())
        self.loss_weight = sum(copy.loss_weight for copy in copies.values()) / len(copies)
        self._parts = [copy.loss_weight / self.loss_weight / len(copies) for copy in copies.values()]

    @property
    def gradient_ratio(self) -> float | None:
        return next(iter(self.by_index.values())).gradient_ratio

    def forward(self, context: DistillContext) -> dict[str, Tensor]:
        mean: dict[str, Tensor] = {}
        for (index, copy), part in zip(self.by_index.items(), self._parts, strict=True):
            for term, value in checked_terms(self.name, copy, context.for_each_teacher[index]).items():
                mean[term] = mean.get(term, 0) + part * value
        return mean
