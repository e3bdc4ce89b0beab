"""The teacher as a training step sees it: a frozen network whose classes are matched to the student's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from yolox_distill.data.classes import labels_of
from yolox_distill.distill.teachers.foreign import maps_at_strides, own_stages
from yolox_distill.models.blocks import fold_batch_norm
from yolox_distill.models.network import YOLOX, spec_of, to_channels_last
from yolox_distill.models.winograd import use_winograd
from yolox_distill.precision.modes import half_region
from yolox_distill.precision.pins import is_float32_island
from yolox_distill.structures import NetworkSpec, Predictions

# For a class that the teacher lacks: next to no chance, yet a size that a loss on the logits themselves can bear.
UNKNOWN_CLASS_LOGIT = -16.0


class TeacherOutput(NamedTuple):
    """What a teacher computes for one batch."""

    features: tuple[Tensor, ...]
    predictions: Predictions | None
    finish_head: Callable[[Sequence[Tensor]], Predictions]
    stages: Mapping[int, Tensor]  # the backbone's maps by stride, in the type that they were computed in
    members: tuple["TeacherOutput", ...] = ()  # of an ensemble


class BaseTeacher(Protocol):
    """The interface that a single teacher and an ensemble share."""

    name: str
    network: nn.Module
    spec: NetworkSpec
    knows_every_class: bool  # of those that the student is to learn

    @property
    def members(self) -> Sequence["Teacher"]: ...

    def __call__(self, images: Tensor, *, with_head: bool = True) -> TeacherOutput: ...

    @property
    def predictors(self) -> Sequence[int]:
        """The indices of the members whose predictions teach; the others give only features."""
        knowing = [index for index, member in enumerate(self.members) if member.knows_a_class]
        return knowing if self.knows_every_class else []

    def cast_weights(self, dtype: torch.dtype, paths: Iterable[str]) -> None:
        """Casts the weights of these layers once. Autocast would on every step, since they need no gradient."""
        for layer in map(self.network.get_submodule, paths):
            if type(layer) in (nn.Conv2d, nn.Linear) and not is_float32_island(layer):
                layer.to(dtype)

    def predict(self, images: Tensor) -> Predictions:
        """Returns predictions in the student's classes. It is only for a teacher that knows them."""
        predictions = self(images).predictions
        assert predictions is not None
        return predictions


class Teacher(BaseTeacher):
    """A frozen network, prepared once for speed, whose classes are lined up with the student's.

    The network is a detector, which returns `Predictions`, or gives feature maps alone, which are then matched
    to `strides`. This is not a module on purpose: no `.train()`, optimizer, EMA or checkpoint can reach it.
    Without `classes`, its own are taken to be the student's if there are as many. `needed` says which of the
    student's classes it has to know; by default, all.
    """

    def __init__(
        self,
        network: nn.Module,
        device: torch.device,
        input_size: tuple[int, int],
        strides: tuple[int, ...] = (8, 16, 32),
        *,
        name: str = "the teacher",
        classes: Sequence[str | None] | None = None,
        student_classes: Sequence[str] | None = None,
        needed: Sequence[bool] | None = None,
    ) -> None:
        self.name, self.device = name, device
        fold_batch_norm(network.float())
        self.network = network.eval().requires_grad_(False)
        to_channels_last(network.to(device))
        if device.type == "cpu":
            use_winograd(network)
        output = network(torch.zeros(1, 3, *input_size, device=device))
        self.detects = isinstance(output, Predictions)
        if self.detects:
            self.spec = spec_of(output, input_size)
        else:
            widths = tuple(level.shape[1] for level in maps_at_strides(output, input_size, strides))
            stage_widths = {stride: stage.shape[1] for stride, stage in own_stages(output, input_size).items()}
            self.spec = NetworkSpec(widths, strides, num_classes=0, stage_widths=stage_widths)
        self.class_count = self.spec.num_classes  # its own; 0 for a teacher of features alone
        count = len(student_classes) if student_classes else self.class_count
        self.needed = list(needed or [True] * count)
        if student_classes and classes:
            self.line_up(labels_of(classes, student_classes))
        else:
            self.line_up(list(range(count)) if count == self.class_count else [-1] * self.class_count)

    def line_up(self, labels: Sequence[int]) -> None:
        """Maps the teacher's class i to the student's class `labels[i]`, or to none for -1. Several may map to one."""
        self.labels = list(labels)
        rows = [[row for row, given in enumerate(labels) if given == label] for label in range(len(self.needed))]
        self.known_classes = [bool(own) for own in rows]
        known = list(compress(self.known_classes, self.needed))
        self.knows_a_class, self.knows_every_class = any(known), self.detects and all(known)
        self._selection: Tensor | None = None
        if any(rows) and rows != [[row] for row in range(self.class_count)]:
            most = max(map(len, rows))
            filled = [((own or [self.class_count]) * most)[:most] for own in rows]
            self._selection = torch.tensor(filled, device=self.device)
        self.spec = replace(self.spec, num_classes=len(rows) if any(rows) else self.class_count)

    @property
    def members(self) -> Sequence["Teacher"]:
        return (self,)

    # Not inference_mode: its tensors cannot be saved for a loss's backward pass.
    @torch.no_grad()
    def __call__(self, images: Tensor, *, with_head: bool = True) -> TeacherOutput:
        """Returns float32 features and predictions. Call it inside the run's autocast."""
        predictions = None
        stages: Mapping[int, Tensor]
        if not self.detects:
            output, size = self.network(images), images.shape[2:]
            features, stages = maps_at_strides(output, size, self.spec.strides), own_stages(output, size)
        elif not with_head and self._head_is_separable():
            neck, stages = cast(YOLOX, self.network).maps(images)
            features = tuple(level.float() for level in neck)
        else:
            predictions = self._in_student_classes(self.network(images).float())
            features, stages = predictions.features, predictions.stage_features
        return TeacherOutput(features, predictions if with_head else None, partial(self._finish_head, features), stages)

    def _finish_head(self, features: Sequence[Tensor], midway: Sequence[Tensor]) -> Predictions:
        head: Any = self.network.head
        with half_region():
            predictions = head.finish(features, midway)
        return self._in_student_classes(predictions.float())

    def _head_is_separable(self) -> bool:
        return type(self.network).forward is YOLOX.forward and not is_float32_island(self.network)

    def _in_student_classes(self, predictions: Predictions) -> Predictions:
        if self._selection is None:
            return predictions
        own, objectness = predictions.classes, predictions.objectness
        padded = own if all(self.known_classes) else nn.functional.pad(own, (0, 1), value=UNKNOWN_CLASS_LOGIT)
        classes = padded.index_select(2, self._selection.flatten()).unflatten(2, self._selection.shape).amax(3)
        if -1 in self.labels:
            # An object of a class that the student lacks is background to the student.
            log_kept = logsigmoid(classes.amax(2)) - logsigmoid(own.amax(2))
            objectness = (logsigmoid(objectness) + log_kept).exp().logit(eps=1e-7)
        return replace(predictions, classes=classes, objectness=objectness)
