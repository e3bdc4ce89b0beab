"""The check before the first step, and the diagnosis when steps keep failing. Neither changes any state."""

import math
import platform
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torchvision
from loguru import logger
from torch import Tensor, nn

from yolox_distill import __version__
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.errors import UserError, batch_norm_failure
from yolox_distill.inference.opening import island_warning
from yolox_distill.precision import Precision
from yolox_distill.precision.islands import largest_magnitude, make_islands, new_graph_nodes, state_kept, watch_pass
from yolox_distill.structures import Batch, network_input
from yolox_distill.text import table
from yolox_distill.training.compiling import eagerly
from yolox_distill.training.model import DETECTION, TOTAL, Terms, TrainingModel, all_terms
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.trainer import compute_losses

_LOSS_SCALES = [2.0**power for power in range(17, -7, -1)]
_COMPARED_IMAGES = 4
_COPIES_OF_WEIGHTS = 3  # that a run holds and the check does not: Adam's two averages and the EMA
_EVERY_TERM = StepPlan(0.0, use_l1=True, distill_scale=1.0)
_FLOAT16_LIMIT = torch.finfo(torch.float16).max
_ISLAND_SETTINGS = {"teacher": "teacher_fp32_modules", "student": "fp32_modules", "network": "fp32_modules"}


@dataclass(frozen=True)
class Preflight:
    """The findings of the check before the first step."""

    precision: Precision
    float32_terms: Mapping[str, float]
    half_terms: Mapping[str, float]
    peaks: Mapping[str, float]  # each layer's largest magnitude in float32
    islands: Mapping[str, str]  # why each was made, by path
    loss_scale: float

    def report(self) -> str:
        columns = {"float32": self.float32_terms, self.precision.name: self.half_terms}
        terms = [[term, *(f"{values[term]:.4f}" for values in columns.values())] for term in self.float32_terms]
        nearest = sorted(self.peaks.items(), key=lambda item: -item[1])[:5]
        layers = [[path, f"{peak:.4g}", f"{peak / _FLOAT16_LIMIT:.2%}"] for path, peak in nearest]
        cuda = f", CUDA {torch.version.cuda}" if self.precision.device.type == "cuda" else ""
        lines = [
            f"yolox_distill {__version__}, Python {platform.python_version()}, torch {torch.__version__}, "
            f"torchvision {torchvision.__version__}{cuda}; {self.precision}",
            table(["term on the first images", *columns], terms),
            table(["layer nearest float16's limit", "peak", "of 65,504"], layers),
        ]
        if self.precision.is_half:
            lines.append(f"Float32 islands made by this check: {', '.join(self.islands) or 'none'}")
        if self.precision.dtype == torch.float16:
            lines.append(f"Starting loss scale: {self.loss_scale:g}")
        return "\n".join(lines)


class _Trial:
    """A trial pass of one batch through teacher, student and losses, forward and backward. It sets no `.grad`."""

    def __init__(self, model: TrainingModel, teacher: BaseTeacher | None, batch: Batch, plan: StepPlan) -> None:
        self.model, self.teacher, self.batch, self.plan = model, teacher, batch, plan
        # Messages name a layer by its path in here. Without a teacher there is no student to speak of.
        roles = {"teacher": teacher.network, **dict(model.named_children())} if teacher else {"network": model.student}
        self.root = nn.ModuleDict(roles)
        self.terms: dict[torch.dtype, dict[str, float]] = {}

    def __call__(self, precision: Precision) -> None:
        # At the lowest scale, so that only an overflow that no scale can fix is blamed on a layer.
        self.gradients_fit(self.total(precision), _LOSS_SCALES[-1])

    def losses(self, precision: Precision) -> dict[str, Terms]:
        try:
            losses = compute_losses(self.model, self.teacher, self.batch, self.plan, precision)
        except ValueError as error:
            if message := batch_norm_failure(error):
                raise UserError(message) from error
            raise
        if self.plan.measure_shares:
            losses.at_neck(torch.ones((), device=precision.device))
        return losses.terms

    def total(self, precision: Precision) -> Tensor:
        if self.teacher and not self.model.needs_teacher_head:
            # Training skips the head, but scoring the teacher runs it.
            with precision.autocast():
                self.teacher(network_input(self.batch.images[:1]))
        terms = all_terms(self.losses(precision))
        self.terms[precision.dtype] = {name: value.item() for name, value in terms.items()}
        return terms[TOTAL]

    def gradients_fit(self, total: Tensor, scale: float) -> bool:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(total * scale, trained, retain_graph=True, allow_unused=True)
        return math.isfinite(largest_magnitude(gradient for gradient in gradients if gradient is not None))


def preflight(
    model: TrainingModel,
    teacher: BaseTeacher | None,
    batch: Batch,
    precision: Precision,
    *,
    steps_per_size: float = 0,
    measures_shares: bool = False,
) -> Preflight:
    """Checks the terms, makes the islands that `precision` needs, and casts the teacher's other weights.

    With `measures_shares`, the memory must also hold a step that measures the gradient's shares. Gradients are not
    compared between the precisions: an untrained network's can point far apart, and both be healthy.
    """
    # A batch that fills the memory in half would not fit in float32.
    compared = batch.split(math.ceil(len(batch.images) / _COMPARED_IMAGES))[0]
    trial, float32 = _Trial(model, teacher, compared, _EVERY_TERM), Precision(precision.device)
    with state_kept(trial.root, precision.device):
        losses = trial.losses(float32)
        _check_connected(losses, model.student)
        healthy = bool(all_terms(losses)[TOTAL].isfinite())
        del losses
    if not healthy:
        raise UserError(
            f"The first batch fails even in float32. {diagnose(model, teacher, compared, _EVERY_TERM, float32)}"
        )

    search = make_islands(trial.root, trial, precision)
    _warn_of_islands(search.islands)
    if teacher and precision.is_half:
        under_autocast = [path for path, cast in search.half.saw_autocast.items() if cast]
        prefix = "teacher."
        teacher.cast_weights(precision.dtype, (p.removeprefix(prefix) for p in under_autocast if p.startswith(prefix)))
    precision.autotune(steps_per_size)  # The passes so far had shapes of their own, and the next has training's.
    fullest = replace(_EVERY_TERM, measure_shares=measures_shares)
    loss_scale = _try_whole_batch(_Trial(model, teacher, batch, fullest), precision)
    float32_terms, half_terms = trial.terms[torch.float32], trial.terms[precision.dtype]
    return Preflight(precision, float32_terms, half_terms, search.float32.peaks, search.islands, loss_scale)


def diagnose(
    model: TrainingModel, teacher: BaseTeacher | None, batch: Batch, plan: StepPlan, precision: Precision
) -> str:
    """Returns a message that says which term fails on `batch`, which layer first, and what to try."""
    trial = _Trial(model, teacher, batch, replace(plan, measure_shares=False))
    with eagerly():
        watch, error = watch_pass(trial.root, trial, precision)
    if error:
        raise error
    terms = [name for name, value in trial.terms[precision.dtype].items() if name != TOTAL and not math.isfinite(value)]
    findings = f"Terms that are not finite: {', '.join(terms) or 'none'}. "
    if not watch.non_finite and not terms:
        return (
            f"{findings}The last batch passes when run again here, so the fault lies with another rank or with "
            "gradients too large for float32's square. Lower basic_lr_per_img or the losses' weights."
        )
    first = watch.non_finite[0] if watch.non_finite else None
    findings += f"The first layer with a NaN or an infinity is {first}. " if first else ""
    return findings + _remedy(first, precision)


def _remedy(layer: str | None, precision: Precision) -> str:
    role, _, path = (layer or "").partition(".")
    if role == "distill" and path and "." not in path:
        return f"Look in the loss {path!r} for a division by zero, or the log or root of a value that can be 0."
    if role == "teacher" and not precision.is_half:
        return "The teacher's weights are at fault; use another checkpoint."
    lower_rate = "lower basic_lr_per_img or max_grad_norm"
    if precision.is_half and role in _ISLAND_SETTINGS and path:
        wider = "--bf16" if precision.dtype == torch.float16 else "float32"
        also = f", or {lower_rate}" if role != "teacher" else ""
        return f"Add {path!r} to {_ISLAND_SETTINGS[role]}, or use {wider}{also}."
    return f"Check that layer's arithmetic, or {lower_rate}."


def _check_connected(losses: Mapping[str, Terms], student: nn.Module) -> None:
    trained = {id(parameter) for parameter in student.parameters() if parameter.requires_grad}
    if not trained:
        raise UserError("Every weight of the network is frozen, so there is nothing to train. Freeze fewer.")

    def reaches_student(term: Tensor) -> bool:
        return any(id(getattr(node, "variable", None)) in trained for node in new_graph_nodes([term], set()))

    for name, terms in losses.items():
        cut_off = [term for term, value in terms.items() if name != DETECTION and not reaches_student(value)]
        if len(cut_off) == len(terms):
            raise UserError(
                f"The loss {name!r} sends no gradient to the student (terms: {', '.join(cut_off)}). Compute it from "
                "context.student without .detach() or .item(); if those layers are frozen, leave the loss out."
            )
        if cut_off:
            logger.warning(f"The loss {name!r} has terms that are logged but train nothing: {', '.join(cut_off)}")


def _try_whole_batch(trial: _Trial, precision: Precision) -> float:
    """Shows that the batch fits the memory. Returns half of the highest loss scale that its gradients survive."""
    count = _COPIES_OF_WEIGHTS * sum(parameter.numel() for parameter in trial.model.parameters())
    _held = torch.empty(count, device=precision.device)
    with state_kept(trial.root, precision.device):
        if precision.dtype != torch.float16:
            trial(precision)
            return 1.0
        total = trial.total(precision)
        highest = bisect_left(_LOSS_SCALES, True, key=lambda scale: trial.gradients_fit(total, scale))
    return _LOSS_SCALES[min(highest + 1, len(_LOSS_SCALES) - 1)]


def _warn_of_islands(islands: Mapping[str, str]) -> None:
    if not islands:
        return
    settings = []
    for role, setting in _ISLAND_SETTINGS.items():
        paths = [path.removeprefix(f"{role}.") for path in islands if path.startswith(f"{role}.")]
        if paths:
            settings.append(f"{setting} = {tuple(paths)!r}")
    remedy = f" To make that explicit, set {' and '.join(settings)}." if settings else ""
    logger.warning(f"{island_warning(islands)}{remedy}")
