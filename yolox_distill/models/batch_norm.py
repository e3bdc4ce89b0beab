"""A BatchNorm `forward` that does not count its batches.

The layers keep their class, since users' code finds them by it, and their state-dict keys. The replacement is no
closure, so that deepcopy and pickle bind it to the layer's copy.
"""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F


def stop_counting_batches(network: nn.Module) -> None:
    """Makes each plain BatchNorm leave `num_batches_tracked` as it is, which only one without a momentum reads.

    Counting takes a kernel launch for each layer, and launches are what a small network's step on a GPU waits for.
    """
    for norm in network.modules():
        if type(norm) is nn.BatchNorm2d and "forward" not in vars(norm):
            norm.forward = partial(_uncounted_forward, norm)  # type: ignore[method-assign]


def _uncounted_forward(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    if not (norm.training and norm.track_running_stats) or norm.momentum is None:
        return nn.BatchNorm2d.forward(norm, x)
    return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, True, norm.momentum, norm.eps)
