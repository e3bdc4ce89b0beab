"""The processes that share one run, and the cores and the memory that each may use."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")
_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By the controller's name, which is empty in version 2 of cgroups.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


@dataclass(frozen=True)
class World:
    """One process's place among those of a run, and its exchanges with them. Alone, every exchange is a no-op."""

    rank: int = 0
    size: int = 1
    local_size: int = 1  # the processes on this machine
    # A gloo group, so that agreeing on something never makes a host wait for its GPU.
    hosts: Any = None
    local_rank: int = 0  # among the processes on this machine

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def average_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor.div_(self.size))
        return tensor

    def copy_from_main_(self, tensor: Tensor) -> None:
        if self.size > 1:
            packed = tensor.contiguous()
            dist.broadcast(packed, 0)
            tensor.copy_(packed)

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, on every rank. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def highest(self, *numbers: int) -> list[int]:
        """Returns each number's maximum over the ranks. It waits for the slowest host, but for no GPU."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.hosts)
        return tensor.tolist()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> int:
    """Returns the bytes that can still be taken. psutil alone would miss a container's or a scheduler's limit."""
    taken = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(limit - taken, 0) for limit in _memory_limits())])


def _memory_limits() -> list[int]:
    """Returns the limits of this process's control group and of those above it."""
    limits = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for level in (group, *group.parents) if controller in _LIMIT_FILES else ():
            with suppress(OSError, ValueError):  # A container hides the levels above it, and "max" is no limit.
                limits.append(int((_GROUPS / controller / level / _LIMIT_FILES[controller]).read_text()))
    return limits


ALONE = World()
