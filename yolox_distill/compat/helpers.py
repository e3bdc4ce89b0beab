"""What Exp files take from `yolox.utils`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch.distributed as dist
from torch import nn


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


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return type(module).train(module, False)
