"""The training step: the same for every precision and device, with or without a teacher."""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from loguru import logger
from torch import Tensor, nn
from torch.optim import Optimizer

from yolox_distill.checkpoint.contents import on_cpu
from yolox_distill.distill.teachers.frozen import BaseTeacher
from yolox_distill.distributed import ALONE, World
from yolox_distill.precision import Precision
from yolox_distill.precision.modes import DEFAULT_LOSS_SCALE
from yolox_distill.structures import Batch, network_input
from yolox_distill.training.buffers import BufferGuard, is_finite
from yolox_distill.training.compiling import eagerly
from yolox_distill.training.ema import Ema
from yolox_distill.training.model import TOTAL, Losses, Terms, TrainingModel, all_terms
from yolox_distill.training.optimizer import lay_out_state, load_fitting_state, optimized_parameters, step_if
from yolox_distill.training.schedule import StepPlan
from yolox_distill.training.shares import NeckGradients


@dataclass(frozen=True)
class StepResult:
    """What one step reports, as 0-d tensors on the device. Reading one makes the host wait."""

    terms: Terms
    gradient_norm: Tensor
    good: Tensor
    gradient_shares: Terms  # at the neck, on the steps that measure them


class _Idle(NamedTuple):
    """A parameter without a gradient on this rank. If no rank has one it must not decay, as in a run on one rank."""

    weights: Tensor
    before: Tensor
    used_elsewhere: Tensor


def compute_losses(
    model: TrainingModel, teacher: BaseTeacher | None, batch: Batch, plan: StepPlan, precision: Precision
) -> Losses:
    """Runs teacher, student and losses on a batch, inside one autocast and without casting the batch to half."""
    images = network_input(batch.images)
    with precision.autocast():
        taught = teacher(images, with_head=model.needs_teacher_head) if teacher and plan.distils else None
        return model(images, batch.targets, taught, use_l1=plan.use_l1, distill_scale=plan.distill_scale)


class Trainer:
    """Takes optimizer steps on a student, with a frozen teacher if given. A step never reads a tensor on the host.

    A step whose loss, gradients or statistics are not finite, on any rank, changes nothing but the loss scale.
    """

    def __init__(
        self,
        model: TrainingModel,
        teacher: BaseTeacher | None,
        optimizer: Optimizer,
        precision: Precision,
        *,
        ema: Ema | None = None,
        max_grad_norm: float | None = None,
        loss_scale: float = DEFAULT_LOSS_SCALE,
        accumulate: int = 1,
        world: World = ALONE,
    ) -> None:
        self.model, self.teacher, self.optimizer, self.ema = model, teacher, optimizer, ema
        self.precision, self.world = precision, world
        self.max_grad_norm, self.accumulate = max_grad_norm, accumulate
        self.scaler = precision.scaler(loss_scale)
        self._one = torch.ones((), device=precision.device)
        self._buffers = BufferGuard(model)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # A user's optimizer may give its groups different rates; the schedule keeps their ratios.
        highest = max(float(group["lr"]) for group in optimizer.param_groups)
        self._rate_ratios = [float(group["lr"]) / highest if highest else 1.0 for group in optimizer.param_groups]
        lay_out_state(optimizer)

    def step(self, batch: Batch, plan: StepPlan) -> StepResult:
        self._buffers.save()
        with eagerly(plan.measure_shares):
            terms, at_neck = self._forward_and_backward(batch, plan)
        forward_good = self._buffers.still_finite(is_finite(terms[TOTAL]))
        idle: list[_Idle] = []
        if self.world.size > 1:
            forward_good, idle = self._average_gradients(forward_good)
        gradient_norm, good = self._update(plan.rate, forward_good)
        for weights, before, used_elsewhere in idle:
            weights.copy_(torch.where(used_elsewhere, weights, before))
        self._buffers.restore_unless(good)
        if self.ema:
            self.ema.update(good)
        if at_neck and self.model.share_keeper:
            self.model.share_keeper.adjust(self.world.average_(at_neck.of_losses), plan.distill_scale, good)
        return StepResult(terms, gradient_norm, good, at_neck.shares() if at_neck else {})

    def _forward_and_backward(self, batch: Batch, plan: StepPlan) -> tuple[Terms, NeckGradients | None]:
        for parameter in self._parameters:
            parameter.grad = None
        parts, at_neck = list[Tensor](), None
        for part in batch.split(self.accumulate):
            losses = compute_losses(self.model, self.teacher, part, plan, self.precision)
            terms = all_terms(losses.terms)
            if plan.measure_shares and self.teacher and not parts:
                at_neck = losses.at_neck(self.loss_scale)
            self.scaler.scale(terms[TOTAL] / self.accumulate).backward()
            parts.append(torch.stack(list(terms.values())).detach())
        return dict(zip(terms, torch.stack(parts).mean(0), strict=True)), at_neck

    def _average_gradients(self, forward_good: Tensor) -> tuple[Tensor, list[_Idle]]:
        """Averages gradients and the `forward_good` flag over the ranks, in one exchange whose layout never varies."""
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in self._parameters
        ]
        in_memory_order = [gradient.as_strided((gradient.numel(),), (1,)) for gradient in gradients]
        flat = self.world.average_(torch.cat([*in_memory_order, (~forward_good).float()[None]]))
        torch._foreach_copy_(in_memory_order, flat[:-1].split([len(part) for part in in_memory_order]))
        idle = []
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if parameter.grad is None:
                idle.append(_Idle(parameter.detach(), parameter.detach().clone(), gradient.any()))
            parameter.grad = gradient
        return flat[-1] == 0, idle

    def _update(self, rate: float | Tensor, forward_good: Tensor) -> tuple[Tensor, Tensor]:
        """Unscales and clips the gradients and steps the optimizer. Returns their norm, and whether it stepped."""
        self.scaler.unscale_(self.optimizer)
        gradients = [tensor.grad for tensor in optimized_parameters(self.optimizer) if tensor.grad is not None]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if self.max_grad_norm:
            torch._foreach_mul_(gradients, (self.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        good = forward_good & is_finite(norm)
        self.set_learning_rate(rate)
        step_if(self.optimizer, good)
        if self.scaler.is_enabled():
            # A bad forward pass is not the scale's fault, and a burst of them would leave it far too low.
            before = self.loss_scale
            self.scaler.update()
            self.scaler.update(torch.where(forward_good, self.loss_scale, before))
        return norm, good

    def set_learning_rate(self, rate: float | Tensor) -> None:
        for group, ratio in zip(self.optimizer.param_groups, self._rate_ratios, strict=True):
            group["lr"] = rate * ratio

    def changing_tensors(self) -> list[Tensor]:
        """Returns all the tensors that a step writes to and a later one reads. Some exist only after the first step."""
        owners = [vars(self.scaler), *self.optimizer.state.values(), self.model.state_dict()]
        owners += [self.ema.network.state_dict(), {"updates": self.ema.updates}] if self.ema else []
        return [value for owner in owners for value in owner.values() if isinstance(value, Tensor)]

    @property
    def loss_scale(self) -> Tensor:
        """The current loss scale, on the device, where the scaler's `get_scale()` would make the host wait."""
        return self.scaler.scale(self._one)

    def deployable(self) -> nn.Module:
        """Returns the network to evaluate and to save: the EMA, with its statistics averaged over the ranks."""
        if self.ema and self.world.size == 1:
            return self.ema.network
        network = copy.deepcopy(self.ema.network if self.ema else self.model.student).eval()
        for buffer in network.buffers():
            if buffer.is_floating_point():
                self.world.average_(buffer)
        return network

    def state_dict(self) -> dict[str, Any]:
        """Returns all that the next step depends on, besides `deployable()`. Every rank must call it."""
        networks = {"model": self.model, **({"ema": self.ema.network} if self.ema else {})}
        own = on_cpu({key: dict(network.named_buffers()) for key, network in networks.items()})
        return {
            "parameters": {name: parameter.detach() for name, parameter in self.model.named_parameters()},
            "rank_buffers": dict(enumerate(self.world.gather(own))),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "ema_updates": int(self.ema.updates) if self.ema else 0,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any], deployable: dict[str, Tensor]) -> None:
        """Restores a state that was saved in any precision, by any number of ranks."""
        own = state["rank_buffers"][self.world.rank % len(state["rank_buffers"])]
        _copy_by_name(self.model, state["parameters"] | own["model"])
        if self.ema:
            _copy_by_name(self.ema.network, deployable | own.get("ema", {}))
            self.ema.updates.fill_(state["ema_updates"])
        if not load_fitting_state(self.optimizer, state["optimizer"]):
            logger.warning("The saved optimizer state does not fit all of this run, and the rest starts afresh")
        # A disabled scaler saves nothing, and an enabled one refuses to load nothing.
        if state["scaler"] and self.scaler.is_enabled():
            self.scaler.load_state_dict(state["scaler"])


def _copy_by_name(module: nn.Module, values: dict[str, Tensor]) -> None:
    """Copies the values that fit by name and shape. Adapters for another method or teacher find none."""
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name in values and values[name].shape == tensor.shape:
            tensor.copy_(values[name])
