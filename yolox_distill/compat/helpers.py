"""What Exp files take from `yolox.utils`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch.distributed as dist
from torch import nn

from yolox_distill.errors import UserError, suggestion
from yolox_distill.training.schedule import RATE_SCHEDULES, RateSchedule, fit_phases


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main_process() -> bool:
    return get_rank() == 0


@contextmanager
def wait_for_the_master(local_rank: int | None = None) -> Iterator[None]:
    """Lets each machine's first rank run the block before the others do."""
    first = (get_local_rank() if local_rank is None else local_rank) == 0
    if dist.is_initialized() and not first:
        dist.barrier()
    yield
    if dist.is_initialized() and first:
        dist.barrier()


def freeze_module(module: nn.Module, name: str | None = None) -> nn.Module:
    """Freezes the weights and statistics whose path contains `name`, or all of them. No `.train()` undoes it."""
    for path, parameter in module.named_parameters():
        if name is None or name in path:
            parameter.requires_grad = False
    for path, part in module.named_modules():
        if name is None or name in path:
            vars(part)["train"] = partial(_stay_in_eval_mode, part)
            part.eval()
    return module


def rate_schedule(
    name: str,
    lr: float,
    iters_per_epoch: int,
    total_epochs: int,
    *,
    warmup_epochs: float = 0.0,
    warmup_lr_start: float = 0.0,
    no_aug_epochs: int = 0,
    min_lr_ratio: float = 0.2,
    milestones: Sequence[int] = (),
    gamma: float = 0.1,
) -> RateSchedule:
    """Takes the arguments of YOLOX's `LRScheduler`, which count in epochs."""
    if name not in RATE_SCHEDULES:
        raise UserError(f"There is no scheduler {name!r}. {suggestion(name, RATE_SCHEDULES)}")
    if name == "multistep" and not milestones:
        raise UserError("The scheduler 'multistep' needs milestones: the epochs at which the rate drops.")
    warmup_epochs, closing_epochs = fit_phases(total_epochs, warmup_epochs, no_aug_epochs)
    return RateSchedule(
        name,
        peak=lr,
        steps=total_epochs * iters_per_epoch,
        warmup_steps=round(warmup_epochs * iters_per_epoch),
        warmup_start=warmup_lr_start,
        closing_steps=closing_epochs * iters_per_epoch,
        floor_ratio=min_lr_ratio,
        milestones=tuple(epoch * iters_per_epoch for epoch in milestones),
        gamma=gamma,
    )


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return type(module).train(module, False)
