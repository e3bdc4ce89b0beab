"""Taking back what a bad step's forward pass did to BatchNorm's statistics and other buffers."""

from itertools import groupby

import torch
from torch import Tensor, nn


class _FlatCopies:
    """Two flat copies of buffers of one dtype, so that any number of them costs a few operator calls."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.buffers = buffers
        self.before, self.before_views = self._allocate()
        self.after, self.after_views = self._allocate()

    def _allocate(self) -> tuple[Tensor, list[Tensor]]:
        sizes = [buffer.numel() for buffer in self.buffers]
        flat = self.buffers[0].new_empty(sum(sizes))
        return flat, [part.view_as(buffer) for part, buffer in zip(flat.split(sizes), self.buffers, strict=True)]


class BufferGuard:
    """Undoes what a skipped step wrote to a module's buffers.

    Call `save` before the forward pass, `still_finite` after it, and `restore_unless` last.
    """

    def __init__(self, module: nn.Module) -> None:
        by_dtype = sorted(module.buffers(), key=lambda buffer: str(buffer.dtype))
        self._groups = [_FlatCopies(list(group)) for _, group in groupby(by_dtype, key=lambda buffer: buffer.dtype)]

    def save(self) -> None:
        for group in self._groups:
            torch._foreach_copy_(group.before_views, group.buffers)

    def still_finite(self, otherwise_good: Tensor) -> Tensor:
        """Returns `otherwise_good`, unless a buffer has overflowed, as a variance can while the loss stays finite."""
        good = otherwise_good
        for group in self._groups:
            torch._foreach_copy_(group.after_views, group.buffers)
            if group.after.is_floating_point():
                good = good & (is_finite(group.after) | (group.after == group.before)).all()
        return good

    def restore_unless(self, good: Tensor) -> None:
        for group in self._groups:
            torch.where(good, group.after, group.before, out=group.after)
            torch._foreach_copy_(group.buffers, group.after_views)


def is_finite(tensor: Tensor) -> Tensor:
    """Returns what `Tensor.isfinite` does, in half the kernel launches."""
    return tensor.abs() < torch.inf
