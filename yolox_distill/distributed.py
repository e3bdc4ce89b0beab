"""The processes that share one run. With a single process, every exchange is a no-op."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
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


ALONE = World()
