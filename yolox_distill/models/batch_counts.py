"""Sparing a step the kernel in which each BatchNorm adds one to `num_batches_tracked`."""

from torch import Tensor, nn
from torch.nn import functional as F


def stop_counting_batches(network: nn.Module) -> None:
    """Makes each plain BatchNorm leave its counter as it is, which only one without a momentum reads.

    The layers keep their class, since users' code finds them by it, and their state-dict keys.
    """
    for norm in network.modules():
        if type(norm) is nn.BatchNorm2d and "forward" not in vars(norm):
            norm.forward = _UncountedForward(norm)  # type: ignore[method-assign,assignment]


class _UncountedForward:
    """A BatchNorm's `forward`. It is no closure, so that deepcopy and pickle bind it to the layer's copy."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        self.norm = norm

    def __call__(self, x: Tensor) -> Tensor:
        norm = self.norm
        if not (norm.training and norm.track_running_stats) or norm.momentum is None:
            return nn.BatchNorm2d.forward(norm, x)
        return F.batch_norm(
            x, norm.running_mean, norm.running_var, norm.weight, norm.bias, True, norm.momentum, norm.eps
        )
