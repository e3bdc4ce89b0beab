"""The exponential moving average of the student's weights and statistics."""

import copy

import torch
from torch import Tensor, nn


def _floating_state(network: nn.Module) -> list[Tensor]:
    return [tensor.detach() for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]


class Ema:
    """A copy of the student that holds the moving average of its weights and statistics.

    The decay is `decay × (1 − exp(−updates / ramp))`, so that the copy follows a young network closely.
    """

    def __init__(self, student: nn.Module, decay: float, ramp: float) -> None:
        self.network = copy.deepcopy(student).eval().requires_grad_(False)
        self.decay, self.ramp = decay, ramp
        # A constant infinity, as in an attention mask, would average to NaN.
        pairs = zip(_floating_state(self.network), _floating_state(student), strict=True)
        finite = [pair for pair in pairs if pair[0].is_meta or bool(pair[0].isfinite().all())]
        self._averages, self._sources = (list(tensors) for tensors in zip(*finite, strict=True))
        # On the device, since only the device knows whether a step counted.
        self.updates = torch.zeros((), dtype=torch.int64, device=self._averages[0].device)

    def update(self, good: Tensor) -> None:
        """Moves the average towards the student if the step was `good`. The student must be finite either way."""
        self.updates += good
        weight = (1 + self.decay * torch.expm1(self.updates / -self.ramp)) * good
        moves = torch._foreach_sub(self._sources, self._averages)
        torch._foreach_mul_(moves, weight)
        torch._foreach_add_(self._averages, moves)
